"""Arithmetic, casts and reductions. Each result is offered to the fusions."""

from collections.abc import Sequence
from math import inf, pi
from typing import Any

from autoshard_cli.ops.dtypes import is_float, widest
from autoshard_cli.readers.imported.lowering.constants import Number, arange, compact, emit, full, number
from autoshard_cli.readers.imported.lowering.draft import EMPTY, Draft, Value
from autoshard_cli.readers.imported.lowering.fusions import fused
from autoshard_cli.readers.imported.lowering.views import broadcast, common_shape, reshape, sparingly, with_extent

Operand = Value | Number

_COMMUTATIVE = {"Add", "Mul", "Maximum", "Minimum", "Equal", "NotEqual", "LogicalAnd", "LogicalOr"}
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "LogicalAnd": True, "LogicalOr": False}
_POWERS = {2: "Square", 0.5: "Sqrt", -0.5: "Rsqrt", -1: "Reciprocal"}


def _operands(*values: Value) -> list[Value]:
    """Without the broadcasts and leading extents of 1 that an elementwise operator supplies by itself."""
    sources = list(map(compact, values))
    for slot, x in enumerate(sources):
        rank = max(each.rank for each in sources[:slot] + sources[slot + 1 :])
        if x.type == "Reshape" and rank >= x.rank and x.shape == (1,) * (x.rank - x.inputs[0].rank) + x.inputs[0].shape:
            sources[slot] = x.inputs[0]
    return sources


def unary(type_name: str, x: Value, **attrs: Any) -> Value:
    return broadcast(fused(emit(type_name, compact(x), **attrs)), x.shape)


def binary(type_name: str, left: Operand, right: Operand) -> Value:
    tensors = [each for each in (left, right) if isinstance(each, Value)]
    shape = common_shape(*(each.shape for each in tensors))
    if 0 in shape:
        return full(tensors[0].draft, shape, 0, tensors[0].dtype)
    for x, other, reverse in ((left, right, False), (right, left, type_name not in _COMMUTATIVE)):
        scalar = number(other)
        if isinstance(x, Value) and scalar is not None:
            if isinstance(other, Value) and is_float(other.dtype) and not is_float(x.dtype):
                x = cast(x, other.dtype)
            return broadcast(_with_scalar(type_name, compact(x), scalar, reverse), shape)
    return broadcast(fused(emit(type_name, *_operands(*tensors))), shape)


def _with_scalar(type_name: str, x: Value, scalar: Number, reverse: bool) -> Value:
    if type_name == "Pow" and not reverse and scalar in _POWERS:
        return unary(_POWERS[scalar], x)
    if type_name == "Div" and reverse and scalar == 1:
        return unary("Reciprocal", x)
    result = emit(type_name, x, scalar=scalar, reverse=reverse)
    return x if not reverse and _NEUTRAL.get(type_name) == scalar and result.dtype == x.dtype else fused(result)


def add(left: Operand, right: Operand) -> Value:
    return binary("Add", left, right)


def subtract(left: Operand, right: Operand) -> Value:
    return binary("Sub", left, right)


def multiply(left: Operand, right: Operand) -> Value:
    return binary("Mul", left, right)


def divide(left: Operand, right: Operand) -> Value:
    return binary("Div", left, right)


def divide_towards_zero(left: Operand, right: Operand) -> Value:
    return binary("FloorDiv", subtract(left, binary("Mod", left, right)), right)


def cast(x: Value, dtype: str) -> Value:
    """A change between integer types is skipped, since it alters no value."""
    dtype = x.draft.dtype(dtype)
    if dtype == x.dtype or ("int" in dtype and "int" in x.dtype):
        return x
    if x.type == EMPTY:
        return full(x.draft, x.shape, 0, dtype)
    if x.type == "Cast" and x.inputs[0].dtype == dtype and widest([dtype, x.dtype]) == x.dtype and "int" not in dtype:
        return x.inputs[0]
    return unary("Cast", x, dtype=dtype)


def select(condition: Value, chosen: Operand, other: Operand, dtype: str) -> Value:
    """`dtype` is that of an operand given as a number."""
    pair = [each if isinstance(each, Value) else full(condition.draft, (), each, dtype) for each in (chosen, other)]
    shape = common_shape(condition.shape, *(each.shape for each in pair))
    if (always := number(condition)) is not None:
        return broadcast(pair[not always], shape)
    return broadcast(emit("Select", *_operands(condition, *pair)), shape)


def clamp(x: Value, low: Operand | None, high: Operand | None) -> Value:
    bounds = tuple(None if each is None else number(each) for each in (low, high))
    if bounds == (0, 6):
        return unary("ReLU6", x)
    x = x if low is None or bounds[0] == -inf else binary("Maximum", x, low)
    return x if high is None or bounds[1] == inf else binary("Minimum", x, high)


def selu(x: Value, alpha: float = 1.6732632423543772, gain: float = 1.0507009873554805) -> Value:
    return multiply(unary("Elu", x, alpha=alpha), gain)


def celu(x: Value, alpha: float = 1.0) -> Value:
    return multiply(unary("Elu", divide(x, alpha)), alpha)


def mish(x: Value) -> Value:
    return multiply(x, unary("Tanh", unary("Softplus", x)))


def triangle(x: Value, diagonal: int, is_upper: bool) -> Value:
    rows, columns = reshape(arange(x.draft, x.shape[-2], diagonal), (-1, 1)), arange(x.draft, x.shape[-1])
    kept = binary("GreaterEqual" if is_upper else "LessEqual", columns, rows)
    return binary("LogicalAnd", x, kept) if x.dtype == "bool" else select(kept, x, 0, x.dtype)


def reduce(type_name: str, x: Value, axes: Sequence[int] | int | None, keep: bool) -> Value:
    """No axes mean all of them."""
    chosen = [axes] if isinstance(axes, int) else axes or range(x.rank)
    if not x.rank:
        return x
    return sparingly(type_name, x, axis=sorted(map(x.axis, chosen)), keep_dims=bool(keep))


def norm(x: Value, power: float, axes: Sequence[int] | int | None, keep: bool) -> Value:
    size = x if power == 2 else unary("Abs", x)
    if abs(power) == inf:
        return reduce("ReduceMax" if power > 0 else "ReduceMin", size, axes, keep)
    if power == 0:
        return reduce("ReduceSum", binary("NotEqual", x, 0), axes, keep)
    return binary("Pow", reduce("ReduceSum", binary("Pow", size, power), axes, keep), 1 / power)


def log_sum_exp(x: Value, axes: Sequence[int] | int | None, keep: bool) -> Value:
    peak = unary("StopGradient", reduce("ReduceMax", x, axes, True))
    total = unary("Log", reduce("ReduceSum", unary("Exp", subtract(x, peak)), axes, keep))
    return add(total, reshape(peak, total.shape))


def extreme(type_name: str, x: Value, axis: int, keep: bool) -> tuple[Value, Value]:
    """The largest or smallest elements, and their positions."""
    positions = x.draft.add(type_name, x, axis=x.axis(axis), keep_dims=bool(keep))
    return x.draft.output(positions, 1), positions


def softmax(type_name: str, x: Value, axis: int) -> Value:
    return sparingly(type_name, x, axis=x.axis(axis))


def layer_norm(x: Value, rank: int, weight: Value | None, bias: Value | None, epsilon: float) -> Value:
    """Over the last `rank` dimensions."""
    vectors = [each for each in (weight, bias) if each]
    options = {"begin_norm_axis": -rank, "begin_params_axis": -rank, "epsilon": epsilon}
    if (weight or not bias) and all(each.shape == x.shape[-rank:] for each in vectors):
        return x.draft.add("LayerNorm", x, *vectors, **options)
    return add(multiply(x.draft.add("LayerNorm", x, **options), weight or 1), bias or 0)


def rms_norm(x: Value, rank: int, weight: Value | None, epsilon: float) -> Value:
    rows = reshape(x, with_extent(x.shape[: x.rank - rank + 1], x.rank - rank, -1))
    return multiply(reshape(x.draft.add("RMSNorm", rows, epsilon=epsilon), x.shape), weight or 1)


def dropout(x: Value, rate: float, is_training: bool) -> Value:
    return x.draft.add("Dropout", x, keep_prob=1 - rate) if is_training and rate else x


def stop_gradient(x: Value) -> Value:
    return unary("StopGradient", x) if x.is_learned and is_float(x.dtype) else x


def uniform(draft: Draft, shape: Sequence[int]) -> Value:
    return draft.add("UniformReal", shape=list(shape))


def normal(draft: Draft, shape: Sequence[int]) -> Value:
    """By the Box-Muller transform."""
    radius = unary("Sqrt", multiply(unary("Log", uniform(draft, shape)), -2))
    return multiply(radius, unary("Cos", multiply(uniform(draft, shape), 2 * pi)))
