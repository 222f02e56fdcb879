"""Memory operator by operator, as PyTorch's autograd keeps it."""

import numpy as np
from msgspec.structs import replace

from autoshard_cli.cost.channels import Channel, Costs
from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.memory import MemoryModel
from autoshard_cli.cost.model import Edge, Policy, Replicas
from autoshard_cli.frameworks.base import Workload
from autoshard_cli.frameworks.torch.eager import MASKED_TOKENS, is_unfused, scan_elements, score_bytes
from autoshard_cli.graph.architecture import Architecture, Attention, GatedDeltaNet, Mamba2
from autoshard_cli.ops.dtypes import WIDTHS
from autoshard_cli.ops.registry import Family
from autoshard_cli.plan.options import Switches
from autoshard_cli.sharding.candidates import Candidates
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.site import Use

# Of its input, that a kernel which is written out in steps holds during its backward pass.
_FLOAT32_COPIES = {Family.LOSS: 2, Family.NORM: 3}
_UNDER_WAY = 3  # copies of a tensor or its gradient that a stage is sending, or has received ahead of their use


class OperatorMemory(MemoryModel):
    """That of the operator-level runtime. Its kernels keep what the operators' rules say."""

    def operator(self, candidates: Candidates) -> Costs:
        costs, site = dict(super().operator(candidates)), candidates.site
        if self.policy.training and Channel.WORKING in costs and site.family in _FLOAT32_COPIES:
            elements = candidates.slice_bytes[0] / WIDTHS[site.dtypes[0]]
            costs[Channel.WORKING] = (
                costs[Channel.WORKING] + elements * WIDTHS["float32"] * _FLOAT32_COPIES[site.family]
            )
        return costs

    def arrival(self, use: Use, source: Candidates, port: int) -> Costs:
        costs = super().arrival(use, source, port)
        return {**costs, Channel.SEND_BUFFERS: costs.get(Channel.HELD, 0.0) * np.minimum(source.passes, _UNDER_WAY)}

    def parameter(self, replicas: Replicas, user: Candidates, rows: slice) -> Costs:
        """There is no buffer for gradients: autograd makes each as it passes, in place of the weight's narrow copy."""
        costs = dict(super().parameter(replicas, user, rows))
        if not (self.policy.training and replicas.stored.trained and Channel.GRADIENTS in costs):
            return costs
        shard = np.ceil(replicas.elements / replicas.shards)
        master = self.habits.master_bytes if replicas.width < 4 else 0
        stored = shard * (master or replicas.width)
        is_one_pass = np.logical_not(replicas.accumulates)
        waiting = replicas.elements * replicas.width * replicas.stored.tied  # one use's gradient, for the other's
        costs[Channel.GRADIENTS] = (costs[Channel.GRADIENTS] + waiting) * replicas.accumulates
        unbuffered = replicas.elements * replicas.width * (is_one_pass & (replicas.shards == 1))
        costs[Channel.WORKING] = costs[Channel.WORKING] - unbuffered
        # Beside what is stored, there is the copy that its operator reads. A lookup keeps none for backward.
        copies = costs[Channel.WEIGHTS] - shard * replicas.width * ((replicas.shards > 1) | (master == 0))
        if replicas.stored.site.family is Family.GATHER:
            copies = copies * replicas.accumulates
        costs[Channel.WEIGHTS] = copies + stored * (master == 0)
        # AdamW's step has the gradient, and the root of the second moment, for all weights at once.
        costs[Channel.LATE] = np.maximum(2 * stored - copies - costs[Channel.GRADIENTS], 0.0)
        return costs


class LeastMemory(MemoryModel):
    """No more than the native runtime needs, for the search's bounds."""

    def __init__(self, habits: Habits, policy: Policy, devices: int, keeps_logits: bool) -> None:
        # The float32 weight is the only one that is stored, so it adds two bytes to a narrow one.
        super().__init__(replace(habits, master_bytes=habits.master_bytes // 2), policy)
        self._devices = devices
        self._left_out = {Channel.WORKING} if keeps_logits else {Channel.WORKING, Channel.SAVED}

    def operator(self, candidates: Candidates) -> Costs:
        return self._least(super().operator(candidates))

    def arrival(self, use: Use, source: Candidates, port: int) -> Costs:
        """A pipeline's schedule has a buffer for what each microbatch receives, forward and backward."""
        costs = super().arrival(use, source, port)
        return {**costs, Channel.SEND_BUFFERS: costs.get(Channel.HELD, 0.0) * source.passes}

    def edge(self, edge: Edge) -> Costs:
        return self._least(super().edge(edge))

    def parameter(self, replicas: Replicas, user: Candidates, rows: slice) -> Costs:
        costs = self._least(super().parameter(replicas, user, rows))
        # With fewer than two microbatches for each stage, gradients come only as activations go.
        are_held = np.multiply(user.passes, user.devices) >= 2 * self._devices
        return {**costs, Channel.GRADIENTS: costs.get(Channel.GRADIENTS, 0.0) * are_held}

    def _least(self, costs: Costs) -> Costs:
        return {channel: each for channel, each in costs.items() if channel not in self._left_out}


class LeastEagerMemory(LeastMemory):
    """With the largest of what transformers' own layers keep besides: masks, scores, and float32 copies."""

    def __init__(self, workload: Workload, habits: Habits, policy: Policy, switches: Switches) -> None:
        super().__init__(habits, policy, workload.topology.devices, keeps_logits=not switches.fused_loss)
        model = workload.graph.architecture
        self._model = model if model and model.vision is None else None  # the count of a tower is rough
        self._mixers = self._model.distinct_mixers() if self._model else set()
        # The operators of experts may repeat tokens that the runtime does not.
        self._is_plain = not workload.structure.experts.factors
        self._is_compiled = switches.compile

    def operator(self, candidates: Candidates) -> Costs:
        costs = super().operator(candidates)
        if not (self._model and Channel.SAVED in costs and candidates.site.gradients[-1]):
            return costs
        return {**costs, Channel.SAVED: costs[Channel.SAVED] + self._also_saved(self._model, candidates)}

    def _also_saved(self, model: Architecture, candidates: Candidates) -> Floats | float:
        """A site does not say which layer it is in, so it gets the least of any layer."""
        site, work = candidates.site, candidates.site.rule.work
        width = WIDTHS[site.dtypes[0]]
        saved: Floats | float = 0.0
        if site.family is Family.NORM:
            if self._is_plain and model.norm.kind == "rms" and not self._is_compiled and any(site.trainable):
                saved = candidates.slice_bytes[0] / width * WIDTHS["float32"]
        elif site.family is Family.ATTENTION and site.batch is not None and site.sequence is not None:
            tokens = site.rule.factors[site.sequence].size
            if all(is_unfused(model, each) for each in self._mixers):
                attentions = (each for each in self._mixers if isinstance(each, Attention))
                of_query = min(score_bytes(each, width).saved / each.head_dim for each in attentions)
                saved = candidates.slice_bytes[0] / width * tokens * of_query
            elif self._is_plain and tokens <= MASKED_TOKENS:
                saved = candidates.local_sizes[site.batch] * tokens**2 * width
        elif work and work.unit == "attention":  # a scan
            scans = [scan_elements(each) for each in self._mixers if isinstance(each, GatedDeltaNet | Mamba2)]
            copies = min((each.wide / each.inner for each in scans), default=0.0)
            saved = candidates.slice_bytes[-1] / width * copies * WIDTHS["float32"]
        return saved
