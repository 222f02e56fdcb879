"""Elementwise operators, reductions and new tensors."""

import math
from functools import partial, reduce

from autoshard_cli.ops.call import require
from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.readers.imported.converters import Converter, Converters
from autoshard_cli.readers.imported.lowering import elementwise as ew
from autoshard_cli.readers.imported.lowering.constants import arange, full, listed, number
from autoshard_cli.readers.imported.lowering.draft import Value
from autoshard_cli.readers.imported.lowering.elementwise import add, binary, cast, divide, multiply, unary
from autoshard_cli.readers.imported.lowering.indexing import top
from autoshard_cli.readers.imported.lowering.slices import take
from autoshard_cli.readers.imported.lowering.spatial import leaky
from autoshard_cli.readers.imported.lowering.views import reshape, sparingly
from autoshard_cli.readers.imported.onnx_ops.node import OnnxNode, dtype_of

_SAME_NAME = (
    "Abs Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg Reciprocal Round Sigmoid "
    "Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh"
)
_UNARY = {name: name for name in _SAME_NAME.split()} | {
    "Acos": "ACos", "Relu": "ReLU", "Not": "LogicalNot", "IsNaN": "IsNan", "HardSwish": "HSwish",
}  # fmt: skip
_BINARY = {
    "Add Sum": "Add", "Sub": "Sub", "Mul": "Mul", "Max": "Maximum", "Min": "Minimum", "Equal": "Equal", "Less": "Less",
    "Greater": "Greater", "LessOrEqual": "LessEqual", "GreaterOrEqual": "GreaterEqual", "And": "LogicalAnd",
    "Or": "LogicalOr", "Xor": "NotEqual",
}  # fmt: skip
_REDUCTIONS: dict[str, Converter] = {
    **{name: partial(ew.reduce, name) for name in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")},
    "ReduceL1": lambda x, *rest: ew.norm(x, 1, *rest),
    "ReduceL2": lambda x, *rest: ew.norm(x, 2, *rest),
    "ReduceSumSquare": lambda x, *rest: ew.reduce("ReduceSum", unary("Square", x), *rest),
    "ReduceLogSum": lambda x, *rest: unary("Log", ew.reduce("ReduceSum", x, *rest)),
    "ReduceLogSumExp": ew.log_sum_exp,
}


def _unary(type_name: str) -> Converter:
    return lambda node, x: unary(type_name, x)


def _binary(type_name: str) -> Converter:
    return lambda node, *operands: reduce(partial(binary, type_name), operands)


def _reduction(function: Converter) -> Converter:
    def convert(node: OnnxNode, x: Value, given: Value | None = None) -> Value:
        axes = node.numbers("axes", given)
        if not axes and node.get("noop_with_empty_axes"):
            return cast(function(reshape(x, (*x.shape, 1)), [-1], False), x.dtype)
        return cast(function(x, axes, node.get("keepdims", 1)), x.dtype)

    return convert


def _position(type_name: str) -> Converter:
    def convert(node: OnnxNode, x: Value) -> Value:
        axis, is_last = node.get("axis", 0), node.get("select_last_index")
        found = ew.extreme(type_name, take(x, axis, None, None, -1 if is_last else 1), axis, node.get("keepdims", 1))[1]
        return ew.subtract(x.shape[axis] - 1, found) if is_last else found

    return convert


def _softmax(type_name: str) -> Converter:
    def convert(node: OnnxNode, x: Value) -> Value:
        axis = x.axis(node.get("axis", -1 if node.opset >= 13 else 1))
        if node.opset >= 13 or math.prod(x.shape[axis + 1 :]) == 1:
            return ew.softmax(type_name, x, axis)
        return sparingly(type_name, x, axis=list(range(axis, x.rank)))

    return convert


ARITHMETIC = Converters(
    {
        **{names: _unary(type_name) for names, type_name in _UNARY.items()},
        **{names: _binary(type_name) for names, type_name in _BINARY.items()},
        **{name: _reduction(function) for name, function in _REDUCTIONS.items()},
        "Div": lambda node, x, y: divide(x, y) if is_float(x.dtype) else ew.divide_towards_zero(x, y),
        "Pow": lambda node, x, y: cast(binary("Pow", x, y), x.dtype),
        "Mod": lambda node, x, y: binary("Mod" if node.get("fmod") else "FloorMod", x, y),
        "Mean": lambda node, *parts: divide(reduce(add, parts), len(parts)),
        "Cast": lambda node, x: cast(x, dtype_of(node.attrs["to"])),
        "CastLike": lambda node, x, other: cast(x, other.dtype),
        "Where": lambda node, condition, x, y: ew.select(condition, x, y, x.dtype),
        "Clip": lambda node, x, low=None, high=None: ew.clamp(x, low or node.get("min"), high or node.get("max")),
        "Gelu": lambda node, x: unary("GeLU", x, approximate=node.get("approximate", "none")),
        "LeakyRelu": lambda node, x: unary("LeakyReLU", x, alpha=node.get("alpha", 0.01)),
        "PRelu": lambda node, x, slope: leaky(x, slope),
        "Elu": lambda node, x: unary("Elu", x, alpha=node.get("alpha", 1.0)),
        "Selu": lambda node, x: ew.selu(x, node.get("alpha", 1.67326319), node.get("gamma", 1.05070102)),
        "Celu": lambda node, x: ew.celu(x, node.get("alpha", 1.0)),
        "Mish": lambda node, x: ew.mish(x),
        "Swish": lambda node, x: multiply(x, unary("Sigmoid", multiply(x, node.get("alpha", 1.0)))),
        "HardSigmoid": lambda node, x: ew.clamp(add(multiply(x, node.get("alpha", 0.2)), node.get("beta", 0.5)), 0, 1),
        "ThresholdedRelu": lambda node, x: ew.select(binary("Greater", x, node.get("alpha", 1.0)), x, 0, x.dtype),
        "Trilu": lambda node, x, k=None: ew.triangle(x, node.number("k", k, 0), node.get("upper", 1)),
        "Softmax": _softmax("Softmax"),
        "LogSoftmax": _softmax("LogSoftmax"),
        "ArgMax": _position("ArgMaxWithValue"),
        "ArgMin": _position("ArgMinWithValue"),
        "TopK": lambda node, x, k=None: top(x, node.number("k", k), node.get("axis", -1), node.get("largest", 1)),
        "CumSum": lambda node, x, axis: sparingly(
            "CumSum",
            x,
            axis=node.number("axis", axis),
            **{key: bool(node.get(key)) for key in ("exclusive", "reverse")},
        ),
    }
)


@ARITHMETIC.of("IsInf")
def _is_infinite(node: OnnxNode, x: Value) -> Value:
    above = binary("LogicalAnd", binary("Equal", x, math.inf), bool(node.get("detect_positive", 1)))
    below = binary("LogicalAnd", binary("Equal", x, -math.inf), bool(node.get("detect_negative", 1)))
    return binary("LogicalOr", above, below)


@ARITHMETIC.of("Dropout")
def _dropout(node: OnnxNode, x: Value, ratio: Value | None = None, training: Value | None = None) -> list[Value]:
    y = ew.dropout(x, node.number("ratio", ratio, 0.5), node.number("training_mode", training, False))
    return [y, full(node.draft, x.shape, True, "bool") if y is x else node.draft.output(y, 1)]


@ARITHMETIC.of("Range")
def _range(node: OnnxNode, *bounds: Value) -> Value:
    start, limit, delta = (listed(each, "bound")[0] for each in bounds)
    return arange(node.draft, math.ceil((limit - start) / delta), start, delta, bounds[0].dtype)


@ARITHMETIC.of("ConstantOfShape")
def _fill(node: OnnxNode, shape: Value) -> Value:
    filler = node.get("value") or full(node.draft, (), 0, "float32")
    value = number(filler)
    require(value is not None, "its value is not one number")
    return full(node.draft, listed(shape, "shape"), value or 0, filler.dtype)


@ARITHMETIC.of("EyeLike")
def _eye(node: OnnxNode, x: Value) -> Value:
    rows = reshape(arange(node.draft, x.shape[0], node.get("k", 0)), (-1, 1))
    dtype = dtype_of(node.attrs["dtype"]) if "dtype" in node.attrs else x.dtype
    return cast(binary("Equal", rows, arange(node.draft, x.shape[1])), dtype)


@ARITHMETIC.of("RandomUniform RandomUniformLike")
def _uniform(node: OnnxNode, like: Value | None = None) -> Value:
    low, high = node.get("low", 0.0), node.get("high", 1.0)
    return add(multiply(ew.uniform(node.draft, like.shape if like else node.attrs["shape"]), high - low), low)


@ARITHMETIC.of("RandomNormal RandomNormalLike")
def _normal(node: OnnxNode, like: Value | None = None) -> Value:
    draws = ew.normal(node.draft, like.shape if like else node.attrs["shape"])
    return add(multiply(draws, node.get("scale", 1.0)), node.get("mean", 0.0))
