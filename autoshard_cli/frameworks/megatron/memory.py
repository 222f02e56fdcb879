"""What Megatron-LM and Transformer Engine keep in memory where they differ from a well-tuned stack."""

from collections import defaultdict
from typing import NamedTuple

from autoshard_cli.cost.channels import Channel, Costs
from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.memory import MemoryModel
from autoshard_cli.cost.model import Edge, Policy, Replicas
from autoshard_cli.ops.dtypes import WIDTHS
from autoshard_cli.ops.registry import Family
from autoshard_cli.sharding.candidates import Candidates
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.site import Site

_WORKSPACES = 3 * 32 * 2**20  # of cuBLAS, for the forward and the backward thread, and of Transformer Engine
_GROUPED_WORKSPACES = 4 * 32 * 2**20  # of the streams that share a grouped product out
_FSDP_UNITS = 2  # the layer in use, and the one whose weights or gradients are on the wire


class KernelChoices(NamedTuple):
    fused_loss: bool
    fused_attention: bool  # there is none for float32, or before Ampere
    overlaps_dispatch: bool
    adds_loss: bool  # the graph ends at its logits


class MegatronMemory(MemoryModel):
    def __init__(self, habits: Habits, policy: Policy, kernels: KernelChoices) -> None:
        super().__init__(habits, policy)
        self.kernels = kernels

    def operator(self, candidates: Candidates) -> Costs:
        site, slices, costs = candidates.site, candidates.slice_bytes, _editable(super().operator(candidates))
        width = WIDTHS[site.dtypes[0]]
        if site.family is Family.LOSS and self.kernels.fused_loss:
            # Its compiled steps write the exponentials anew, where the plain loss works in place.
            costs[Channel.WORKING] += slices[0] * WIDTHS["float32"] / width
        if site.family is Family.ATTENTION:
            costs[Channel.BUFFERS] += _WORKSPACES
        if site.family is Family.ATTENTION and site.rule.work and not self.kernels.fused_attention:
            scores = candidates.local_sizes[list(site.rule.work.factors)].prod(0) * width
            costs[Channel.WORKING] += 3 * scores  # the shares, their gradient and that of the scores
        if site.rule.routes_tokens:
            costs[Channel.BUFFERS] += _GROUPED_WORKSPACES / 2  # half at the dispatch, and half at the combine
        if site.expert is not None and site.rule.work:
            # A run peaks in the microbatch in which its routers favour this device the most. The load of n experts
            # out of E spreads as the root of 1/n - 1/E.
            spread = (1 / candidates.local_sizes[site.expert] - 1 / site.rule.factors[site.expert].size) ** 0.5
            costs[Channel.BUFFERS] += self.habits.routing_imbalance * spread * (slices[0] + slices[-1])
        if _is_head(site):
            is_cut = candidates.cuts[list(site.model)].prod(0) > 1
            costs[Channel.BUFFERS] += slices[0] * is_cut  # its input is gathered into a buffer that stays
            if self.kernels.adds_loss:
                copies = 2 if self.kernels.fused_loss else 1
                costs[Channel.WORKING] += copies * slices[-1] * WIDTHS["float32"] / width
        return costs

    def edge(self, edge: Edge) -> Costs:
        use, costs = edge.use, _editable(super().edge(edge))
        if use.target_port == 0 and use.saves:
            costs[Channel.SAVED] *= self._saved_share(use.target, use.source_saves)
        if self.kernels.overlaps_dispatch and not use.target.unbound:
            # A forward layer runs beside the backward one that it follows.
            costs[Channel.BUFFERS] = costs[Channel.SAVED]
        return costs

    def _saved_share(self, site: Site, is_kept_anyway: bool) -> float:
        """What an operator keeps for its first input, over the size of that input."""
        work, width = site.rule.work, WIDTHS[site.dtypes[0]]
        if site.family is Family.LOSS:
            return WIDTHS["float32"] / width
        if site.family is Family.ATTENTION and work and not self.kernels.fused_attention:
            (*_, head_dim), (*_, keys, _) = map(site.rule.shape, site.rule.inputs[:2])
            return 1 + keys / head_dim  # the shares of the softmax
        if work and work.dtype:
            narrow_copy = WIDTHS[work.dtype] / width
            return 1 + narrow_copy if is_kept_anyway else narrow_copy
        return 1.0

    def parameter(self, replicas: Replicas, user: Candidates, rows: slice) -> Costs:
        costs, site, zero = _editable(super().parameter(replicas, user, rows)), user.site, replicas.storage.zero
        whole, work = replicas.elements * replicas.width, site.rule.work
        if zero >= 2:
            # Megatron-FSDP moves a layer at a time, and keeps the embedding and the head gathered.
            gathered = whole if zero == 3 else 0.0
            gradient = replicas.elements * max(replicas.width, self.habits.gradient_bytes)
            if site.unbound:
                costs[Channel.BUFFERS], costs[Channel.WORKING] = gathered, whole + gradient
            else:
                costs[Channel.BUFFERS], costs[Channel.WORKING] = _FSDP_UNITS * (gathered + gradient), whole
        elif work and not site.unbound:
            # A product adds its gradient straight to the buffer, and hands autograd a dummy that all layers share.
            costs[Channel.BUFFERS] += whole if site.expert is None else whole / user.local_sizes[site.expert, rows]
            costs[Channel.WORKING] = 0.0
        if work and work.dtype and not zero:
            costs[Channel.WEIGHTS] += 2 * replicas.elements * WIDTHS[work.dtype]  # an 8-bit copy, and its transpose
        return costs


def _is_head(site: Site) -> bool:
    return site.unbound and site.rule.work is not None and any(site.weights)


def _editable(costs: Costs) -> defaultdict[Channel, Floats | float]:
    """With arrays of its own, which `+=` may change."""
    return defaultdict(float, {channel: figures + 0.0 for channel, figures in costs.items()})
