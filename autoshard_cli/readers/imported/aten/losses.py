"""Losses and distances."""

from autoshard_cli.ops.call import require
from autoshard_cli.readers.imported.aten.node import Out
from autoshard_cli.readers.imported.converters import Converter, Converters
from autoshard_cli.readers.imported.lowering import elementwise as ew
from autoshard_cli.readers.imported.lowering.draft import Value
from autoshard_cli.readers.imported.lowering.elementwise import add, binary, divide, multiply, subtract, unary
from autoshard_cli.readers.imported.lowering.indexing import negative_log_likelihood
from autoshard_cli.readers.imported.lowering.views import broadcast, common_shape

_REDUCTIONS = ("none", "mean", "sum")
_LEAST_LOG = -100  # of binary_cross_entropy


def _reduced(losses: Value, reduction: int) -> Value:
    return ew.reduce(("", "ReduceMean", "ReduceSum")[reduction], losses, None, False) if reduction else losses


def _likelihood(are_logits: bool) -> Converter:
    def convert(
        out: Out, x: Value, target: Value, weight: Value | None = None, reduction: int = 1, ignore_index: int = -100,
        label_smoothing: float = 0,
    ) -> Value:  # fmt: skip
        require(weight is None or not (label_smoothing or target.shape == x.shape), "weighted soft labels have no rule")
        if target.shape == x.shape:
            axis = min(1, x.rank - 1)
            shares = add(multiply(target, 1 - label_smoothing), label_smoothing / x.shape[axis])
            terms = multiply(ew.softmax("LogSoftmax", x, axis), shares)
            return _reduced(unary("Neg", ew.reduce("ReduceSum", terms, axis, False)), reduction)
        how = _REDUCTIONS[reduction]
        return negative_log_likelihood(x, target, weight, how, ignore_index, are_logits, label_smoothing)

    return convert


def _huber(x: Value, y: Value, delta: float) -> Value:
    gap = unary("Abs", subtract(x, y))
    near = binary("Minimum", gap, delta)
    return multiply(near, subtract(gap, multiply(near, 0.5)))


LOSSES = Converters(
    {
        "cross_entropy_loss": _likelihood(True),
        "nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward": _likelihood(False),
        "mse_loss": lambda out, x, y, reduction=1: _reduced(unary("Square", subtract(x, y)), reduction),
        "l1_loss": lambda out, x, y, reduction=1: _reduced(unary("Abs", subtract(x, y)), reduction),
        "huber_loss": lambda out, x, y, reduction=1, delta=1.0: _reduced(_huber(x, y, delta), reduction),
        "smooth_l1_loss": lambda out, x, y, reduction=1, beta=1.0: _reduced(
            divide(_huber(x, y, beta), beta) if beta else unary("Abs", subtract(x, y)), reduction
        ),
        "pairwise_distance": lambda out, x, y, p=2, eps=1e-6, keepdim=False: ew.norm(
            add(subtract(x, y), eps), p, -1, keepdim
        ),
    }
)


@LOSSES.of("binary_cross_entropy_with_logits")
def _logistic(
    out: Out, x: Value, target: Value, weight: Value | None = None, pos_weight: Value | None = None, reduction: int = 1
) -> Value:
    losses = binary("SigmoidCrossEntropyWithLogits", x, target)
    if pos_weight:
        losses = add(losses, multiply(multiply(subtract(pos_weight, 1), target), unary("Softplus", unary("Neg", x))))
    return _reduced(multiply(losses, weight or 1), reduction)


@LOSSES.of("binary_cross_entropy")
def _binary_entropy(out: Out, x: Value, target: Value, weight: Value | None = None, reduction: int = 1) -> Value:
    yes, no = (binary("Maximum", unary("Log", each), _LEAST_LOG) for each in (x, subtract(1, x)))
    losses = subtract(multiply(subtract(target, 1), no), multiply(target, yes))
    return _reduced(multiply(losses, weight or 1), reduction)


@LOSSES.of("kl_div")
def _divergence(out: Out, x: Value, target: Value, reduction: int = 1, log_target: bool = False) -> Value:
    if log_target:
        return _reduced(multiply(unary("Exp", target), subtract(target, x)), reduction)
    logs = unary("Log", ew.select(binary("Equal", target, 0), 1, target, out.dtype))
    return _reduced(multiply(target, subtract(logs, x)), reduction)


@LOSSES.of("cosine_similarity")
def _cosine(out: Out, x: Value, y: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    pair = [broadcast(each, common_shape(x.shape, y.shape)) for each in (x, y)]
    units = [divide(each, binary("Maximum", ew.norm(each, 2, dim, True), eps)) for each in pair]
    return ew.reduce("ReduceSum", multiply(*units), dim, False)
