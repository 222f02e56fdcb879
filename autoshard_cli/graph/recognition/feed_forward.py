"""Recognise an MLP, or a mixture of experts."""

from msgspec.structs import replace

from autoshard_cli.graph.architecture import Activation, Experts, Mlp, Router
from autoshard_cli.graph.recognition.walk import Linear, Walk

_ACTIVATIONS: dict[str, Activation] = {
    "SquaredReLU": "relu2",
    "SiLU": "silu",
    "ReLU": "relu",
    "GeLU": "gelu",
    "FastGeLU": "quick_gelu",
}


def read_feed_forward(walk: Walk, tensor: str) -> tuple[Mlp | Experts, str]:
    if _is_routed(walk, tensor):
        return _experts(walk, tensor)
    terms = walk.operands(tensor) if walk.type_of(tensor) == "Add" else ()
    if len(terms) != 2 or not any(_is_routed(walk, term) for term in terms):
        return _mlp(walk, tensor)
    walk.take(tensor, "", "Add")
    always, routed = sorted(terms, key=lambda term: _is_routed(walk, term))
    (experts, normed), (shared, shared_input) = _experts(walk, routed), _mlp(walk, always)
    walk.require_same([shared_input], normed, "one input for the routed and the shared experts")
    return replace(experts, shared=shared), normed


def _mlp(walk: Walk, tensor: str, copies: int = 1) -> tuple[Mlp, str]:
    down = walk.linear(tensor, "the MLP's last projection")
    inner, ups = down.input, []
    if walk.type_of(inner) == "Mul":
        up, inner = walk.pair(walk.take(inner, "", "Mul"), "the MLP's gate")
        if walk.type_of(up) in _ACTIVATIONS:
            up, inner = inner, up
        ups.append(walk.linear(up, "the MLP's first projection"))
    activation, inner = _activation(walk, inner)
    ups.append(walk.linear(inner, "the MLP's first projection"))
    walk.require_same([each.input for each in ups], ups[0].input, "one input for the MLP's gate and projection")
    if any((each.size, each.bias) != (down.size, down.bias) for each in ups):
        raise walk.mismatch(tensor, "an MLP whose projections are alike in size and bias")
    width = down.size // walk.hidden // copies
    return Mlp(width=width, activation=activation, gated=len(ups) > 1, bias=down.bias), ups[0].input


def _activation(walk: Walk, tensor: str) -> tuple[Activation, str]:
    if walk.type_of(tensor) == "Square":
        return "relu2", walk.take(walk.take(tensor, "", "Square").inputs[0], "a ReLU", "ReLU").inputs[0]
    op = walk.take(tensor, "the MLP's activation", *_ACTIVATIONS)
    return "gelu_tanh" if op.attrs.get("approximate") == "tanh" else _ACTIVATIONS[op.type], op.inputs[0]


def _is_routed(walk: Walk, tensor: str) -> bool:
    return walk.type_of(tensor) in ("ExpertCombine", "ReduceSum")


def _experts(walk: Walk, tensor: str) -> tuple[Experts, str]:
    """Tokens go into slots and out again, or each is repeated for its experts and the results are summed."""
    role = "the experts' weighted sum"
    op = walk.take(tensor, role, "ExpertCombine", "ReduceSum")
    if op.type == "ExpertCombine":
        results, _, shares = op.inputs
    else:
        shares, results = walk.pair(walk.take(op.inputs[0], role, "Mul"), role)
    router, top_k, scores = _router(walk, shares)
    count = scores.size // walk.hidden
    expert, routed = _mlp(walk, results, count)
    if op.type == "ExpertCombine":
        routed, _, *scales = walk.take(routed, "the dispatch to experts", "ExpertDispatch").inputs
        if scales:
            raise walk.mismatch(scales[0], "no scale on what enters an expert")
    walk.require_same([routed], scores.input, "one input for the router and the experts")
    return Experts(count=count, top_k=top_k, expert=expert, router=router), scores.input


def _router(walk: Walk, shares: str) -> tuple[Router, int, Linear]:
    role = "the router's softmax and choice"
    shares, scale = walk.scaled(shares)
    if walk.type_of(shares) == "TopKRouter":
        op = walk.take(shares, role, "TopKRouter")
        scores = walk.linear(op.inputs[0], "the router's projection")
        settings = {name: value for name, value in op.attrs.items() if name != "k"}
        settings["scale"] *= scale
        return Router(bias=scores.bias, selection_bias=len(op.inputs) > 1, **settings), op.attrs["k"], scores
    is_normalized = walk.type_of(shares) != "TopK"
    if walk.type_of(shares) == "Softmax":
        choice = walk.take(walk.take(shares, role, "Softmax").inputs[0], role, "TopK")
        logits = choice.inputs[0]
    else:
        if is_normalized:
            shares, total = walk.pair(walk.take(shares, role, "Div"), role)
            walk.require_same([walk.take(total, role, "ReduceSum").inputs[0]], shares, role)
        choice = walk.take(shares, role, "TopK")
        logits = walk.take(choice.inputs[0], role, "Softmax").inputs[0]
    scores = walk.linear(logits, "the router's projection")
    return Router(normalized=is_normalized, scale=scale, bias=scores.bias), choice.attrs["k"], scores
