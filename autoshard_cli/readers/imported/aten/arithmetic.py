"""Elementwise operators, reductions and new tensors."""

import math
from typing import Any

from autoshard_cli.ops.call import require
from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.readers.imported.aten.node import Out
from autoshard_cli.readers.imported.converters import Converter, Converters
from autoshard_cli.readers.imported.lowering import elementwise as ew
from autoshard_cli.readers.imported.lowering.constants import arange, full
from autoshard_cli.readers.imported.lowering.draft import Value
from autoshard_cli.readers.imported.lowering.elementwise import Operand, add, binary, divide, multiply, subtract, unary
from autoshard_cli.readers.imported.lowering.indexing import sort, top
from autoshard_cli.readers.imported.lowering.slices import concat, split, take
from autoshard_cli.readers.imported.lowering.views import broadcast, reshape, sparingly

_UNARY = {
    "abs": "Abs", "acos": "ACos", "acosh": "Acosh", "asin": "Asin", "asinh": "Asinh", "atan": "Atan", "atanh": "Atanh",
    "ceil": "Ceil", "cos": "Cos", "cosh": "Cosh", "erf special_erf": "Erf", "erfc": "Erfc", "exp": "Exp",
    "expm1": "Expm1", "floor": "Floor", "hardsigmoid": "HSigmoid", "hardswish": "HSwish", "isinf": "IsInf",
    "isnan": "IsNan", "log": "Log", "log1p": "Log1p", "logical_not": "LogicalNot", "neg negative": "Neg",
    "reciprocal": "Reciprocal", "relu": "ReLU", "relu6": "ReLU6", "round": "Round", "rsqrt": "Rsqrt",
    "sigmoid special_expit": "Sigmoid", "sign sgn": "Sign", "silu": "SiLU", "sin": "Sin", "sinh": "Sinh",
    "sqrt": "Sqrt", "square": "Square", "tan": "Tan", "tanh": "Tanh",
}  # fmt: skip
_BINARY = {
    "mul multiply": "Mul", "true_divide": "Div", "floor_divide": "FloorDiv", "fmod": "Mod", "remainder": "FloorMod",
    "pow": "Pow", "atan2": "Atan2", "maximum max.other clamp_min": "Maximum", "minimum min.other clamp_max": "Minimum",
    "eq": "Equal", "ne not_equal": "NotEqual", "gt greater": "Greater", "ge greater_equal": "GreaterEqual",
    "lt less": "Less", "le less_equal": "LessEqual", "logical_and": "LogicalAnd", "logical_or": "LogicalOr",
}  # fmt: skip
_BITWISE = {"bitwise_and __and__ __iand__": "LogicalAnd", "bitwise_or __or__ __ior__": "LogicalOr"}
_REDUCTIONS = {
    "sum": "ReduceSum", "mean": "ReduceMean", "prod": "ReduceProd", "amax max": "ReduceMax", "amin min": "ReduceMin",
    "any": "ReduceAny", "all": "ReduceAll",
}  # fmt: skip


def _unary(type_name: str) -> Converter:
    return lambda out, x: unary(type_name, x)


def _binary(type_name: str) -> Converter:
    return lambda out, x, y: binary(type_name, x, y)


def _on_booleans(converter: Converter) -> Converter:
    def convert(out: Out, *operands: Operand) -> Any:
        require(out.dtype == "bool", "only booleans have a rule")
        return converter(out, *operands)

    return convert


def _reduction(type_name: str) -> Converter:
    def convert(out: Out, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
        return ew.reduce(type_name, ew.cast(x, out.dtype) if is_float(out.dtype) else x, dim, keepdim)

    return convert


def _extreme(type_name: str, slot: int | slice) -> Converter:
    def convert(out: Out, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        found = ew.extreme(type_name, reshape(x, [-1]) if dim is None else x, dim or 0, keepdim)
        return [reshape(each, out.shape) for each in found][slot]

    return convert


def _scaled(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else multiply(x, factor) if isinstance(x, Value) else x * factor


def _filled(value: float) -> Converter:
    return lambda out, *_: full(out.draft, out.shape, value, out.dtype)


def _random_integers(out: Out, low: int, high: int) -> Value:
    return unary("Floor", add(multiply(ew.uniform(out.draft, out.shape), high - low), low))


def _variance(x: Value, dim: Any, keepdim: bool, correction: float | None) -> tuple[Value, Value]:
    mean = ew.reduce("ReduceMean", x, dim, True)
    spread = ew.reduce("ReduceMean", unary("Square", subtract(x, mean)), dim, keepdim)
    count = x.size // mean.size
    return multiply(spread, count / max(count - (1 if correction is None else correction), 1)), reshape(
        mean, spread.shape
    )


def _statistic(finish: Converter) -> Converter:
    def convert(
        out: Out, x: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
    ) -> Any:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        return finish(*_variance(x, dim, keepdim, correction if unbiased else 0))

    return convert


def _vector_norm(out: Out, x: Value, power: float | str | None = None, dim: Any = None, keepdim: bool = False) -> Value:
    require(power in (None, "fro") or (len(dim) if dim else x.rank) == 1, "this matrix norm has no rule")
    return ew.norm(x, power if isinstance(power, int | float) else 2, dim, keepdim)


ARITHMETIC = Converters(
    {
        **{names: _unary(type_name) for names, type_name in _UNARY.items()},
        **{names: _binary(type_name) for names, type_name in _BINARY.items()},
        **{names: _on_booleans(_binary(type_name)) for names, type_name in _BITWISE.items()},
        **{names: _reduction(type_name) for names, type_name in _REDUCTIONS.items()},
        "bitwise_not": _on_booleans(_unary("LogicalNot")),
        "bitwise_xor __xor__ logical_xor": _on_booleans(
            lambda out, x, y: binary("NotEqual", ew.cast(x, "bool"), ew.cast(y, "bool"))
        ),
        "add": lambda out, x, y, alpha=1: add(x, _scaled(y, alpha)),
        "sub subtract": lambda out, x, y, alpha=1: subtract(x, _scaled(y, alpha)),
        "rsub": lambda out, x, y, alpha=1: subtract(y, _scaled(x, alpha)),
        "addcmul": lambda out, x, y, z, value=1: add(x, multiply(multiply(y, z), value)),
        "addcdiv": lambda out, x, y, z, value=1: add(x, multiply(divide(y, z), value)),
        "lerp": lambda out, x, end, weight: add(x, multiply(subtract(end, x), weight)),
        "log2": lambda out, x: divide(unary("Log", x), math.log(2)),
        "log10": lambda out, x: divide(unary("Log", x), math.log(10)),
        "exp2": lambda out, x: binary("Pow", 2.0, x),
        "logit": lambda out, x, eps=None: unary(
            "Neg", unary("Log", subtract(divide(1, ew.clamp(x, eps, eps and 1 - eps)), 1))
        ),
        "logaddexp": lambda out, x, y: add(
            binary("Maximum", x, y), unary("Softplus", unary("Neg", unary("Abs", subtract(x, y))))
        ),
        "frac": lambda out, x: binary("Mod", x, 1),
        "hardshrink": lambda out, x, lambd=0.5: ew.select(binary("Greater", unary("Abs", x), lambd), x, 0, out.dtype),
        "softshrink": lambda out, x, lambd=0.5: subtract(x, ew.clamp(x, -lambd, lambd)),
        "trunc": lambda out, x: ew.divide_towards_zero(x, 1),
        "isfinite": lambda out, x: binary("Less", unary("Abs", x), math.inf),
        "clamp clip": lambda out, x, min=None, max=None: ew.clamp(x, min, max),
        "hardtanh": lambda out, x, min_val=-1, max_val=1: ew.clamp(x, min_val, max_val),
        "threshold": lambda out, x, limit, value: ew.select(binary("Greater", x, limit), x, value, out.dtype),
        "gelu": lambda out, x, approximate="none": unary("GeLU", x, approximate=approximate),
        "leaky_relu": lambda out, x, negative_slope=0.01: unary("LeakyReLU", x, alpha=negative_slope),
        "elu": lambda out, x, alpha=1, scale=1, input_scale=1: multiply(
            ew.select(binary("Greater", x, 0), x, ew.selu(multiply(x, input_scale), alpha, 1), out.dtype)
            if input_scale != 1
            else unary("Elu", x, alpha=alpha),
            scale,
        ),
        "selu": lambda out, x: ew.selu(x),
        "celu": lambda out, x, alpha=1.0: ew.celu(x, alpha),
        "mish": lambda out, x: ew.mish(x),
        "softplus": lambda out, x, beta=1, threshold=20: divide(unary("Softplus", multiply(x, beta)), beta),
        "log_sigmoid": lambda out, x: unary("Neg", unary("Softplus", unary("Neg", x))),
        "where": lambda out, condition, x, y: ew.select(condition, x, y, out.dtype),
        "masked_fill": lambda out, x, mask, value: ew.select(mask, value, x, out.dtype),
        "tril": lambda out, x, diagonal=0: ew.triangle(x, diagonal, False),
        "triu": lambda out, x, diagonal=0: ew.triangle(x, diagonal, True),
        "softmax _softmax _safe_softmax": lambda out, x, dim, *_: ew.softmax("Softmax", ew.cast(x, out.dtype), dim),
        "log_softmax _log_softmax": lambda out, x, dim, *_: ew.softmax("LogSoftmax", ew.cast(x, out.dtype), dim),
        "cumsum": lambda out, x, dim: sparingly("CumSum", x, axis=dim),
        "logsumexp": lambda out, x, dim, keepdim=False: ew.log_sum_exp(x, dim, keepdim),
        "linalg_vector_norm norm": lambda out, x, ord=2, dim=None, keepdim=False: ew.norm(
            x, 2 if ord is None else ord, dim, keepdim
        ),
        "linalg_norm": _vector_norm,
        "max.dim": _extreme("ArgMaxWithValue", slice(None)),
        "min.dim": _extreme("ArgMinWithValue", slice(None)),
        "argmax": _extreme("ArgMaxWithValue", 1),
        "argmin": _extreme("ArgMinWithValue", 1),
        "var": _statistic(lambda variance, mean: variance),
        "std": _statistic(lambda variance, mean: unary("Sqrt", variance)),
        "var_mean": _statistic(lambda variance, mean: (variance, mean)),
        "std_mean": _statistic(lambda variance, mean: (unary("Sqrt", variance), mean)),
        "topk": lambda out, x, k, dim=-1, largest=True, sorted=True: top(x, k, dim, largest),
        "sort": lambda out, x, dim=-1, descending=False, stable=None: sort(x, dim, descending),
        "argsort": lambda out, x, dim=-1, descending=False, stable=None: sort(x, dim, descending)[1],
        "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided empty_permuted": _filled(0),
        "ones ones_like new_ones": _filled(1),
        "full full_like new_full scalar_tensor": lambda out, *given: full(out.draft, out.shape, given[-1], out.dtype),
        "rand rand_like": lambda out, *_: ew.uniform(out.draft, out.shape),
        "randn randn_like": lambda out, *_: ew.normal(out.draft, out.shape),
        "randint": lambda out, *given: _random_integers(out, *[0, *given][-3:-1]),
        "bernoulli": lambda out, x, p=None: binary("Less", ew.uniform(out.draft, out.shape), x if p is None else p),
        "arange": lambda out, end: arange(out.draft, out.shape[0], dtype=out.dtype),
        "arange.start arange.start_step": lambda out, start, end, step=1: arange(
            out.draft, out.shape[0], start, step, out.dtype
        ),
        "linspace": lambda out, start, end, steps: arange(
            out.draft, steps, start, (end - start) / max(steps - 1, 1), out.dtype
        ),
        "eye": lambda out, *_: binary(
            "Equal", reshape(arange(out.draft, out.shape[0]), (-1, 1)), arange(out.draft, out.shape[1])
        ),
    }
)


@ARITHMETIC.of("div divide")
def _divide(out: Out, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "trunc":
        return ew.divide_towards_zero(x, y)
    return binary("FloorDiv" if rounding_mode else "Div", x, y)


@ARITHMETIC.of("fill copy")
def _fill(out: Out, x: Value, value: Operand, non_blocking: bool = False) -> Value:
    return broadcast(value, out.shape) if isinstance(value, Value) else full(out.draft, out.shape, value, out.dtype)


@ARITHMETIC.of("glu")
def _glu(out: Out, x: Value, dim: int = -1) -> Value:
    value, gate = split(x, dim, [out.shape[dim]] * 2)
    return multiply(value, unary("Sigmoid", gate))


@ARITHMETIC.of("diff")
def _difference(
    out: Out, x: Value, n: int = 1, dim: int = -1, prepend: Value | None = None, append: Value | None = None
) -> Value:
    x = concat([each for each in (prepend, x, append) if each], dim)
    for _ in range(min(n, x.shape[dim], 16)):
        x = binary("NotEqual" if x.dtype == "bool" else "Sub", take(x, dim, 1, None), take(x, dim, 0, -1))
    return x


@ARITHMETIC.of("nan_to_num")
def _nan_to_num(
    out: Out, x: Value, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Value:
    x = ew.select(unary("IsNan", x), nan or 0, x, out.dtype)
    largest = 65504.0 if out.dtype == "float16" else 3.4028234663852886e38
    for limit, given, default in ((math.inf, posinf, largest), (-math.inf, neginf, -largest)):
        x = ew.select(binary("Equal", x, limit), default if given is None else given, x, out.dtype)
    return x
