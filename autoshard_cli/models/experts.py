"""A mixture of experts: tokens are routed into equal slots for each expert, a block of the sequence at a time."""

from math import gcd

from autoshard_cli.factoring import divisors
from autoshard_cli.graph.architecture import Experts, Mlp
from autoshard_cli.models.mlp import gate_halves, mlp
from autoshard_cli.models.scope import Scope, whole_if_possible

_SEQUENCE_CUTS = 64
_LONGEST_BLOCK = 64  # tokens, so that a long sequence can be cut further
_TOLERATED_SPARE = 0.05  # of the slots


def routing_block(seq: int, count: int, top_k: int, capacity_percent: int) -> int:
    """A block that leaves no slot spare and lets the sequence be cut 64 ways or more, or the nearest to that."""
    unit = 100 * count // gcd(100 * count, top_k * capacity_percent)
    if seq % unit == 0:
        units = seq // unit
        in_a_cut = units // gcd(units, _SEQUENCE_CUTS)
        return unit * gcd(in_a_cut, max(1, _LONGEST_BLOCK // unit))
    for block in divisors(seq):
        filled = block * top_k * capacity_percent / (100 * count)
        if -filled % 1 <= filled * _TOLERATED_SPARE:
            return block
    return seq


def experts(scope: Scope, x: str, spec: Experts) -> str:
    """It reads the dims `routing_block` and `capacity_percent`."""
    stack, routed = scope.stack, x
    block, capacity = stack.dims["routing_block"], whole_if_possible(stack.dims["capacity_percent"] / 100)
    shares, ids = _route(scope, x, spec)
    width = spec.latent or stack.hidden
    if spec.latent:
        routed = scope.linear("fc1_latent_proj", x, width, stack.hidden, spec.shared is not None and spec.shared.bias)
    scales = [shares] if spec.router.scales_input else []
    slots = scope.op(
        "dispatch", "ExpertDispatch", routed, ids, *scales, experts=spec.count, block=block, capacity_factor=capacity,
        names=("batch", "experts", "slots", None if spec.latent else "hidden"),
    )  # fmt: skip
    slots = _expert_mlps(scope.within("experts"), slots, spec.expert, scope.size("experts", spec.count), width)
    if scales:
        shares = scope.op("ones", "OnesLike", shares)
    y = scope.op("combine", "ExpertCombine", slots, ids, shares, block=block)
    if spec.latent:
        y = scope.linear("fc2_latent_proj", y, stack.hidden, width, spec.shared is not None and spec.shared.bias)
    if spec.shared is None:
        return y
    shared = mlp(scope.within(stack.names.shared_expert), x, spec.shared, "shared_ffn")
    if spec.shared_gate:
        gate = scope.op("shared_share", "Sigmoid", scope.linear("shared_expert_gate", x, 1, stack.hidden, bias=False))
        shared = scope.op("shared_gated", "Mul", shared, gate)
    return scope.op("sum", "Add", y, shared)


def _route(scope: Scope, x: str, spec: Experts) -> tuple[str, ...]:
    """Each token's shares, and the experts that they go to."""
    router, stack = spec.router, scope.stack
    logits = scope.linear(stack.names.router, x, scope.size("experts", spec.count), stack.hidden, router.bias)
    if router.scoring != "softmax" or router.groups > 1 or router.scale != 1:
        return scope.outputs(
            "top", "TopKRouter", logits, k=spec.top_k, scoring=router.scoring, normalized=router.normalized,
            scale=router.scale, groups=router.groups, top_groups=router.top_groups,
            group_score_top=router.group_score_top,
        )  # fmt: skip
    if router.normalized:  # a softmax over the chosen logits equals the chosen probabilities, renormalised
        top, ids = scope.outputs("top", "TopK", logits, k=spec.top_k)
        return scope.op("shares", "Softmax", top), ids
    return scope.outputs("top", "TopK", scope.op("shares", "Softmax", logits), k=spec.top_k)


def _expert_mlps(scope: Scope, x: str, spec: Mlp, count: int, hidden: int) -> str:
    width = scope.size("expert_ffn", spec.width)

    def product(name: str, x: str, inputs: int, *outputs: int) -> str:
        letters = "pn"[-len(outputs) :]
        if scope.stack.names.transposed_experts:
            shape, equation = (inputs, *outputs), f"besk,ek{letters}->bes{letters}"
        else:
            shape, equation = (*outputs, inputs), f"besk,e{letters}k->bes{letters}"
        y = scope.op(name, "Einsum", x, scope.weight(f"{name}_proj", count, *shape), equation=equation)
        if spec.bias:
            return scope.op(f"{name}_biased", "Add", y, scope.weight(f"{name}_proj_bias", count, 1, *outputs))
        return y

    if spec.clamp is not None:  # gate and up alternate
        y = product("gate_up", x, hidden, 2 * width)
        y = scope.op("gated", "ClampedSwiGLU", y, limit=spec.clamp, alpha=spec.gate_slope)
    elif spec.gated:  # the halves get a dimension of their own, so that one cut takes matching rows of both
        y = gate_halves(scope, scope.split("halves", product("gate_up", x, hidden, 2, width), 3, 1, 1), 3, spec)
    else:
        y = scope.activation(scope.stack.names.activation, product("up", x, hidden, width), spec.activation)
    return product("down", y, width, hidden)
