"""How a framework runs a plan: what it overlaps, fuses and keeps."""

from autoshard_cli.cluster.tuning import StackTuning
from autoshard_cli.plan.options import Offload, Optimizer


class Habits(StackTuning, frozen=True):
    """The defaults describe a well-tuned stack. A topology file may override those of `StackTuning`."""

    optimizer: Optimizer = "adamw"
    offload: Offload = "none"
    sync_bytes: int = 4  # for each element of a gradient on the wire, at the least
    master_bytes: int = 4  # for each element of a narrower weight's float32 copy; 0 keeps none
    dispatch_overlap: float = 0.0  # the share of an AllToAll of routed tokens hidden behind compute
    dispatches_by_node: bool = True  # a token crosses to each node once, however many of its experts are there
    packs_experts: bool = False  # their groups take consecutive ranks, whatever `tp` and `cp` are
    copies_shards: bool = True  # what ZeRO 2 and 3 send is copied between a flat buffer and the tensors
    gathers_float8: bool = False  # the weights of 8-bit products are gathered in 8 bits
    fuses_elementwise: bool = True  # a chain of elementwise operators is one kernel
    balances_context: bool = True  # each device takes early and late queries, so causal attention is shared evenly
    passes_context_round: bool = True  # under `context=ring`; or else keys and values are gathered before attention
    sums_after_backward: int | None = None  # up to this ZeRO level, whole gradients are summed once backward is over
    gathers_after_step: bool = False  # ZeRO 1 and 2 wait for the new weights, and do not gather them ahead of use
    regathers_activations: bool = True  # outside the experts, a tensor is saved as its shard and gathered again
    fill_drain: bool = False  # the caller computes the loss, so backward waits for the whole batch's results
    keeps_expert_outputs: bool = True  # or else the router's weights are applied before the experts' last product
