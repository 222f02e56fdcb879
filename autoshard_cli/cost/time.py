"""The time model: a roofline for compute, latency plus bandwidth for collectives, less what overlaps."""

from functools import lru_cache

import numpy as np

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.cost.channels import COMPUTE, Channel, Costs
from autoshard_cli.cost.compute import Roofline
from autoshard_cli.cost.links import Links, Price
from autoshard_cli.cost.model import Edge, Policy, Replicas, forward_bytes, forward_group
from autoshard_cli.sharding.candidates import Candidates, Family
from autoshard_cli.sharding.collectives import forward_steps, shard_replicas
from autoshard_cli.sharding.layout import Floats, Matrix, group_sizes
from autoshard_cli.sharding.moves import Moves
from autoshard_cli.sharding.site import Use


class TimeModel:
    def __init__(self, topology: Topology, policy: Policy) -> None:
        self.tuning = topology.tuning
        self.policy = policy
        self.links = Links(topology)
        self.roofline = Roofline(topology)
        self._compute = lru_cache(maxsize=4096)(self.roofline.seconds)
        self._move_rates = lru_cache(maxsize=4096)(self._rates)
        self._between_stages = lru_cache(maxsize=None)(self.links.between_stages)

    def operator(self, candidates: Candidates) -> Costs:
        site = candidates.site
        costs = dict(zip(COMPUTE, (*self._compute(candidates), *self.roofline.launch_seconds(site)), strict=True))
        if not any(forward_steps(site, family.finish) for family in candidates.families):
            return costs

        def exchanges(family: Family) -> Floats:
            seconds = np.zeros((2, len(family.factors)))
            for step in forward_steps(site, family.finish):
                if step.kind != "RealDiv":
                    price = self.links.price(family.matrix, forward_group(site, family, step))
                    seconds[: 1 + step.backward] += price.seconds(
                        step.kind, forward_bytes(site, candidates.passes, family, step)
                    )
            return seconds * (1 - self.tuning.activation_overlap)

        there, back = candidates.each(exchanges)
        return costs | {Channel.EXCHANGE_FORWARD: there, Channel.EXCHANGE_BACKWARD: back}

    def arrival(self, use: Use, source: Candidates, port: int) -> Costs:
        seconds = self._between_stages(source.devices).seconds("NeighborExchange", source.slice_bytes[port])
        return {Channel.SEND: seconds * (1 - self.tuning.pipeline_overlap)}

    def edge(self, edge: Edge) -> Costs:
        latency, rate, gather_latency, gather_rate = self._move_rates(edge.matrix, edge.moves)
        forward = latency + edge.bytes * rate
        again = gather_latency + edge.bytes * gather_rate if edge.use.saves else 0.0
        return {Channel.MOVE_FORWARD: forward, Channel.MOVE_BACKWARD: forward * edge.gradient + again}

    def _rates(self, matrix: Matrix, moves: Moves) -> tuple[Floats, ...]:
        """Exposed latency and seconds per byte of the whole tensor: of each move, and of its gather alone."""
        p, sizes = moves.phases, group_sizes(matrix)
        price = self.links.price(matrix, np.stack([p.scatter, p.reduce, p.exchange, p.gather]))
        gather = price.gather[3] / sizes[p.after_gather]
        rate = price.gather[0] / sizes[p.before_scatter] + gather
        rate += (price.reduce[1] + price.exchange[2]) / sizes[p.before_exchange]
        exposed = 1 - self.tuning.activation_overlap
        return tuple(exposed * each for each in (price.latency.sum(0), rate, price.latency[3], gather))

    def parameter(self, replicas: Replicas, user: Candidates, rows: slice) -> Costs:
        """Parameter traffic is prefetched, so it hides behind the compute of the operator that uses the parameter."""
        stored, storage, elements = replicas.stored, replicas.storage, replicas.elements
        forward, backward = (seconds[rows] for seconds in self._compute(user))
        gatherers, mirrors = self._groups(replicas)
        share = 1 / stored.bucket
        gather = gatherers.seconds("AllGather", elements * replicas.width, share)
        if not stored.trained:
            return {Channel.PARAMETER_FORWARD: self._exposed(gather, forward)}

        gradient = elements * self.sync_width(replicas.width)
        scatter = gatherers.seconds("ReduceScatter", gradient, share)
        mirror = mirrors.seconds("AllReduce", gradient / replicas.shards, share)
        costs = {
            Channel.UPDATE: self.roofline.update_seconds(elements / replicas.shards, replicas.width),
            Channel.TIE: self._between_stages(user.devices).seconds("NeighborExchange", gradient),
        }
        if storage.zero == 3:
            costs[Channel.PARAMETER_FORWARD] = self._exposed(gather, forward)
            costs[Channel.PARAMETER_BACKWARD] = self._exposed(gather + scatter, backward)
        elif storage.zero == 2:
            costs[Channel.PARAMETER_BACKWARD] = self._exposed(scatter, backward)
            costs[Channel.SYNC] = self._exposed(gather, forward)
        else:
            again = gather if storage.shard is not None and self.policy.regather_shards else 0.0
            costs[Channel.SYNC] = self._exposed(gather, forward) + self._exposed(again + scatter + mirror, backward)
        return costs

    def sync_width(self, width: int) -> int:
        return max(width, 4) if self.policy.gradient_fp32_sync else width

    def _exposed(self, traffic: Floats, compute: Floats) -> Floats:
        return traffic - np.minimum(traffic * self.tuning.parameter_overlap, compute)

    def _groups(self, replicas: Replicas) -> tuple[Price, Price]:
        """Of the devices that gather a parameter's shards, and of those that mirror them."""
        matrix, size = replicas.family.matrix, replicas.storage.shard
        sharded = replicas.shards > 1
        if not size:
            gatherers = replicas.mask * sharded
            return self.links.price(matrix, gatherers), self.links.price(matrix, replicas.mask ^ gatherers)
        prices = []
        for mask, is_sharded in zip(replicas.mask.tolist(), sharded, strict=True):
            fine, *masks = (is_sharded and shard_replicas(matrix, mask, size)) or (matrix, 0, mask)
            prices.append(self.links.price(fine, np.array(masks)))
        table = np.array(prices)
        return Price(*table[..., 0].T), Price(*table[..., 1].T)
