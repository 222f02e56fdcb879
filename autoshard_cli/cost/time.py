"""The time model: a roofline for compute, latency plus bandwidth for collectives, less what overlaps."""

from collections import defaultdict

import numpy as np

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.cost.channels import COMPUTE, Channel, Costs
from autoshard_cli.cost.compute import ATTENTION_BACKWARD, roofline_of
from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.links import ALL_TO_ALL, GATHER, REDUCE, Links, Price
from autoshard_cli.cost.model import Edge, Policy, Replicas, forward_bytes, forward_group
from autoshard_cli.cost.parameter_state import state_seconds
from autoshard_cli.cost.profile import Profile
from autoshard_cli.sharding.candidates import Candidates, Placements
from autoshard_cli.sharding.collectives import forward_steps
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.matrices import Matrices, while_alive
from autoshard_cli.sharding.moves import Moves
from autoshard_cli.sharding.site import Use
from autoshard_cli.sharding.storage import Action, Event

_SUMS, _EXCHANGES, _GATHERS = range(3)
_PHASES = ((GATHER, _SUMS), (REDUCE, _SUMS), (ALL_TO_ALL, _EXCHANGES), (GATHER, _GATHERS))  # a move's pattern and job


class TimeModel:
    def __init__(self, topology: Topology, habits: Habits, policy: Policy, profile: Profile) -> None:
        self.profile = profile
        self.habits = habits
        self.policy = policy
        self.links = Links(topology, habits.bucket_bytes)
        self.roofline = roofline_of(topology, habits, profile)
        self._move_terms = while_alive(self._terms)
        self._between_stages = while_alive(lambda matrices: self.links.between_stages(matrices.devices))

    def operator(self, candidates: Candidates) -> Costs:
        site = candidates.site
        costs: dict[Channel, Floats | float] = {}
        if not site.rule.view:
            costs.update(
                zip(COMPUTE, self.roofline.seconds(candidates) + self.roofline.launch_seconds(site), strict=True)
            )
        if not any(forward_steps(site, family.finish) for family in candidates.families):
            return costs

        def exchanges(family: Placements) -> Floats:
            seconds = np.zeros((2, len(family.factors)))
            for step in forward_steps(site, family.finish):
                if step.kind != "RealDiv":
                    price = self.links.price_on(family.matrices, forward_group(site, family, step))
                    size = forward_bytes(site, candidates.passes, family, step)
                    # A kernel waits for its own exchanges; only the sum that completes its output can overlap.
                    exposed = 1 - self.habits.activation_overlap * (step.exchange is None)
                    seconds[: 1 + step.backward] += exposed * price.seconds(step.kind, size)
            return seconds

        there, back = candidates.each(exchanges)
        return costs | {Channel.EXCHANGE_FORWARD: there, Channel.EXCHANGE_BACKWARD: back}

    def arrival(self, use: Use, source: Candidates, port: int) -> Costs:
        """Only the bytes hide behind compute. Starting a send and its latency are paid for every chunk."""
        price = self._between_stages(source.families[0].matrices)
        seconds, fixed = (price.seconds("NeighborExchange", size) for size in (source.slice_bytes[port], 0.0))
        return {Channel.SEND: seconds - self.habits.pipeline_overlap * (seconds - fixed)}

    def edge(self, edge: Edge) -> Costs:
        use, habits, routed = edge.use, self.habits, edge.is_routed
        terms = self._move_terms(edge.matrices, edge.moves, routed)
        if terms is None:
            return {}
        summing, exchanging, gathering = terms[0] + terms[1] * np.sqrt(edge.bytes) + terms[2] * edge.bytes
        if self._is_ring(use):
            # Keys and values each pass round while half of the attention runs. Backward sends their gradients too.
            attention = self._seconds_beside(edge, use.target.rule.flops / 4)
            blocking = summing + exchanging
            forward = self._exposed(gathering, attention)
            backward = self._exposed(2 * gathering, ATTENTION_BACKWARD * attention)
            return {
                Channel.MOVE_FORWARD: blocking + forward,
                Channel.MOVE_BACKWARD: (blocking + backward) * edge.gradient,
            }

        # A layer gathers and reduces four times, and sends to its experts and back: each has its share of the products.
        layer = self._seconds_beside(edge, self.profile.layer_flops)
        if routed:
            forward = _less_hidden(summing + exchanging + gathering, habits.dispatch_overlap, layer / 2)
        else:
            reductions = (summing + gathering) * (1 - habits.activation_overlap)
            forward = exchanging + _less_hidden(reductions, habits.pipelined_overlap, layer / 4)
        backward = forward * edge.gradient
        if use.saves and habits.regathers_activations and not routed:
            backward = backward + (1 - habits.parameter_overlap) * gathering
        return {Channel.MOVE_FORWARD: forward, Channel.MOVE_BACKWARD: backward}

    def _is_ring(self, use: Use) -> bool:
        """The keys or values of attention, which a cut of the sequence leaves whole."""
        target, habits = use.target, self.habits
        if not (habits.balances_context and habits.passes_context_round and target.mixes and use.target_port in (1, 2)):
            return False
        return target.sequence is not None and not target.incidence[target.sequence, use.target_port]

    def _seconds_beside(self, edge: Edge, flops: float) -> Floats | float:
        """One device's, in the microbatch, for its share of `flops` over the whole batch."""
        target = edge.use.target
        if not flops or target.batch is None:
            return 0.0
        microbatch = edge.bytes / target.port_bytes(1)[edge.use.target_port]
        return flops * microbatch / (edge.matrices.devices * self.roofline.matmul_rate(target))

    def _terms(self, matrices: Matrices, moves: Moves, routed: bool) -> Floats | None:
        """[power; sum, exchange or gather; move]: `Price.seconds` by powers of the root of the whole's bytes."""
        p, terms = moves.phases, None
        copies = self.profile.top_k if routed and self.habits.dispatches_by_node else 1
        for (pattern, job), groups, buffers in zip(_PHASES, p.groups, p.buffers, strict=True):
            if groups.any():
                if routed and self.habits.packs_experts:
                    # Tokens are gathered and summed over `etp`, and exchanged over `ep`.
                    within = matrices.sizes(p.scatter | p.reduce | p.gather) if job == _EXCHANGES else 1
                    price = self.links.strided(within, matrices.sizes(groups), copies)
                else:
                    price = self.links.price_on(matrices, groups, copies)
                pieces = matrices.sizes(buffers)
                own = price.table[pattern].take(price.groups, 1)
                own[1] /= np.sqrt(pieces)
                own[2] /= pieces
                terms = np.zeros((3, *own.shape)) if terms is None else terms
                terms[:, job] += own
        return terms

    def parameter(self, replicas: Replicas, user: Candidates, rows: slice) -> Costs:
        """Parameter traffic is prefetched, so it hides behind its share of one microbatch's compute."""
        stored, elements, width = replicas.stored, replicas.elements, replicas.width
        forward = stored.cover / (user.devices * user.passes * self.roofline.matmul_rate(stored.site))
        gradient, share = elements * self.sync_width(width), 1 / stored.bucket
        gatherers, mirrors = self._groups(replicas)
        traffic: defaultdict[tuple[bool, bool], Floats | float] = defaultdict(float)
        costs: defaultdict[Channel, Floats | float] = defaultdict(float)
        costs.update(state_seconds(replicas, self.links.topology, self.habits, self.roofline))
        for event in replicas.events(self.policy):
            when = (event.backward, event.every_microbatch)
            if (blocking := self._blocking(event, replicas)) and (group := gatherers or mirrors):
                size = elements * width if event.action is Action.GATHER else gradient
                costs[Channel.SYNC] += group.seconds(blocking, size, share)
            elif event.action is Action.MIRROR and mirrors:
                traffic[when] += mirrors.seconds("AllReduce", gradient / replicas.shards, share)
            elif event.action in (Action.GATHER, Action.SCATTER) and gatherers:
                size = elements * self.gather_width(replicas) if event.action is Action.GATHER else gradient
                traffic[when] += gatherers.seconds("AllGather", size, share)
                if event.every_microbatch and replicas.storage.zero and self.habits.copies_shards:
                    # Flat shards are copied between the collective's buffer and the tensors. Nothing hides that.
                    copied = (size + elements * replicas.held_width) * (replicas.shards > 1)
                    costs[_parameter_channel(*when)] += copied / self.roofline.bandwidth
        for (backward, often), seconds in traffic.items():
            costs[_parameter_channel(backward, often)] += self._exposed(seconds, 2 * forward if backward else forward)
        if stored.trained and stored.tied:
            costs[Channel.TIE] = self._between_stages(replicas.family.matrices).seconds("NeighborExchange", gradient)
        return costs

    def gather_width(self, replicas: Replicas) -> float:
        work = replicas.stored.site.rule.work
        is_cast = (
            self.habits.gathers_float8 and work and work.dtype and replicas.stored.site.weights[replicas.stored.port]
        )
        return 1 if is_cast else replicas.held_width

    def sync_width(self, width: int) -> int:
        return max(width, self.habits.sync_bytes)

    def _blocking(self, event: Event, replicas: Replicas) -> str | None:
        """The collective that an event is, where the framework waits for it between backward and the next step."""
        zero = replicas.storage.zero
        if event.action is Action.GATHER:
            return "AllGather" if self.habits.gathers_after_step and zero in (1, 2) else None
        sums = event.action is (Action.SCATTER if zero else Action.MIRROR)
        highest = self.habits.sums_after_backward
        return "AllReduce" if sums and highest is not None and zero <= highest else None

    def _exposed(self, traffic: Floats | float, compute: Floats | float) -> Floats | float:
        return _less_hidden(traffic, self.habits.parameter_overlap, compute)

    def _groups(self, replicas: Replicas) -> tuple[Price | None, Price | None]:
        """Of the devices that gather a parameter's shards, and of those that mirror them."""
        (matrices, gatherers, mirrors), storage = replicas.sharing, replicas.storage
        has_mirrors = not storage.zero or replicas.is_grouped
        if replicas.stored.site.expert is not None and self.habits.packs_experts:
            grid, shards = matrices.devices // replicas.count, replicas.shards
            return (
                self.links.strided(grid, shards) if storage.is_sharded else None,
                self.links.strided(grid * shards, replicas.count // shards) if has_mirrors else None,
            )
        return (
            self.links.price_on(matrices, gatherers) if storage.is_sharded else None,
            self.links.price_on(matrices, mirrors) if has_mirrors else None,
        )


def _parameter_channel(backward: bool, every_microbatch: bool) -> Channel:
    if not every_microbatch:
        return Channel.SYNC
    return Channel.PARAMETER_BACKWARD if backward else Channel.PARAMETER_FORWARD


def _less_hidden(traffic: Floats | float, share: float, compute: Floats | float) -> Floats | float:
    """A share of the traffic hides, as far as the compute beside it lasts."""
    return traffic - np.minimum(share * traffic, compute) if share else traffic
