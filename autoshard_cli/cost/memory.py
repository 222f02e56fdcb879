"""The memory model, which every cost model shares."""

import numpy as np

from autoshard_cli.cost.channels import Channel, Costs
from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.model import Edge, Policy, Replicas
from autoshard_cli.cost.optimizer import state_bytes
from autoshard_cli.ops.registry import Family
from autoshard_cli.sharding.candidates import Candidates
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.matrices import Matrices, while_alive
from autoshard_cli.sharding.moves import Moves
from autoshard_cli.sharding.site import Use
from autoshard_cli.sharding.storage import Action


class MemoryModel:
    def __init__(self, habits: Habits, policy: Policy) -> None:
        self.habits = habits
        self.policy = policy

    def operator(self, candidates: Candidates) -> Costs:
        site, slices = candidates.site, candidates.slice_bytes
        inputs = len(site.rule.inputs)
        if site.rule.view:
            return {}
        if not self.policy.training:
            return {Channel.WORKING: slices[inputs:].sum(0)}
        # Backward holds the gradients of the outputs and of the inputs at once; parameters have a buffer already.
        held = [port for port, has in enumerate(site.gradients) if has and (port >= inputs or not site.weights[port])]
        return {
            Channel.SAVED: sum((slices[inputs + slot] for slot in site.saved_outputs), 0.0),
            Channel.WORKING: slices.take(held or range(inputs, len(slices)), 0).sum(0),
        }

    def arrival(self, use: Use, source: Candidates, port: int) -> Costs:
        return {} if use.target.weights[use.target_port] else {Channel.HELD: source.slice_bytes[port]}

    def edge(self, edge: Edge) -> Costs:
        use = edge.use
        regathers = self.habits.regathers_activations and not edge.is_routed
        working, held, kept, copied = edge.bytes * _shares(edge.matrices, edge.moves, regathers)
        if not use.saves or self._weighted_early(use):
            return {Channel.WORKING: working}
        if use.first and use.source_saves:
            return {Channel.WORKING: working, Channel.SAVED: held + copied}
        return {Channel.WORKING: working, Channel.SAVED: kept if use.first and not self._fused(use) else copied}

    def _weighted_early(self, use: Use) -> bool:
        """The experts' outputs are kept only for the gradient of the router's weights, if those come after them."""
        return use.target.rule.routes_tokens and use.target_port == 0 and not self.habits.keeps_expert_outputs

    def _fused(self, use: Use) -> bool:
        """A gate such as SwiGLU is one kernel, whose backward gets the activation from its saved input."""
        source = use.source
        if not (self.habits.fused_gates and source and source.family is Family.ACTIVATION):
            return False
        return source.rule.saved.inputs is None and use.target.family is Family.ARITHMETIC

    def parameter(self, replicas: Replicas, user: Candidates, rows: slice) -> Costs:
        whole, width, events = replicas.elements, replicas.width, replicas.events(self.policy)
        shard, sharded = np.ceil(whole / replicas.shards), replicas.shards > 1
        freed = any(event.action is Action.FREE for event in events)
        held, offload = replicas.held_width, self.habits.offload
        gathered = whole * sharded * held
        costs: dict[Channel, Floats | float] = {Channel.WEIGHTS: whole * held, Channel.WORKING: 0.0}
        # The next parameter is fetched while this one is in use.
        if offload == "parameters":
            costs = {Channel.WEIGHTS: 0.0, Channel.WORKING: 2 * whole * held}
        elif freed:
            costs = {Channel.WEIGHTS: shard * held, Channel.WORKING: 2 * gathered}
        elif replicas.storage.shards_weights:
            costs[Channel.WEIGHTS] = shard * held + gathered
        if replicas.stored.quantised_bytes:
            costs[Channel.WORKING] += whole * width  # it is widened for its product
        if replicas.stored.trained:
            scattered = any(event.action is Action.SCATTER and event.every_microbatch for event in events)
            gradient_width = max(width, self.habits.gradient_bytes)
            master = self.habits.master_bytes if width < 4 else 0
            if offload == "none":
                costs[Channel.GRADIENTS] = (shard if scattered else whole) * gradient_width
                costs[Channel.OPTIMIZER] = shard * (state_bytes(replicas.stored, self.habits) + master)
            # Backward writes a whole gradient before it is added to the buffer or scattered.
            costs[Channel.WORKING] += whole * np.where(sharded & scattered, gradient_width, width)
        return costs


@while_alive
def _shares(matrices: Matrices, moves: Moves, regathers: bool) -> Floats:
    """Of the whole tensor, for each move: its buffer, the source's slice, what is kept, and that if it is a copy."""
    p, sizes = moves.phases, matrices.sizes
    held = 1 / sizes(p.cut)
    kept = 1 / sizes(np.where(p.gather * regathers, p.before_gather, p.after_gather | p.late))
    working = p.travels * np.maximum(1 / sizes(p.after_gather), held)
    return np.array(
        [working, held, kept, kept * ((p.scatter | p.reduce | p.exchange | p.gather * (not regathers)) != 0)]
    )
