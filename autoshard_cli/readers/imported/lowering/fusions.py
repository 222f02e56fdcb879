"""Recognise a library operator in the steps that an exporter spelled it out with."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.readers.imported.lowering.constants import emit, run
from autoshard_cli.readers.imported.lowering.draft import Value, redo
from autoshard_cli.readers.imported.lowering.slices import span
from autoshard_cli.readers.imported.lowering.views import reshape

_ANALYTIC = {"Add", "Sub", "Mul", "Div", "Neg", "Pow", "Square", "Tanh", "Erf", "Sigmoid"}
_ACTIVATIONS: tuple[tuple[str, dict[str, str]], ...] = (
    ("SiLU", {}),
    ("GeLU", {"approximate": "none"}),
    ("GeLU", {"approximate": "tanh"}),
    ("FastGeLU", {}),
)
_PROBES = np.linspace(-6.1, 5.9, 25)
_WIDENS_INSIDE = {"RMSNorm", "LayerNorm", "Softmax", "SiLU", "GeLU"}


def uncast(x: Value) -> Value:
    """`x` before any change of float width."""
    return uncast(x.inputs[0]) if x.type == "Cast" and is_float(x.dtype) and is_float(x.inputs[0].dtype) else x


def _pairs(value: Value) -> list[tuple[Value, Value]]:
    """The two inputs of a commutative operator, both ways round."""
    return [(value.inputs[0], value.inputs[1]), (value.inputs[1], value.inputs[0])] if len(value.inputs) == 2 else []


def _square(value: Value) -> Value | None:
    return next((emit("Square", x) for x, other in _pairs(value) if x is other), None)


def _rsqrt(value: Value) -> Value | None:
    return emit("Rsqrt", *value.inputs[0].inputs) if value.inputs[0].type == "Sqrt" else None


def _is_function_of(value: Value, x: Value, depth: int = 10) -> bool:
    if value is x:
        return True
    return depth > 0 and value.type in _ANALYTIC and all(_is_function_of(each, x, depth - 1) for each in value.inputs)


def _probe(value: Value, x: Value) -> Any:
    return _PROBES if value is x else run(value, [_probe(each, x) for each in value.inputs])


def _activation(value: Value) -> Value | None:
    """GeLU has many spellings. They are analytic, so their values at a few points tell them apart."""
    factors = [inner for x in value.inputs for inner in (x, *(x.inputs if x.type == "Mul" else ()))]
    if value.is_known or not any(each.type in ("Sigmoid", "Add") for each in factors):
        return None
    for x in factors:
        if is_float(x.dtype) and _is_function_of(value, x):
            found = _probe(value, x)
            for type_name, attrs in _ACTIVATIONS:
                candidate = value.draft.add(type_name, x, **attrs)
                if np.allclose(found, run(candidate, [_PROBES]), rtol=0, atol=2e-6):
                    return candidate
    return None


def _mean_of(value: Value) -> Value | None:
    is_last = value.type == "ReduceMean" and value.attrs["keep_dims"] and value.attrs["axis"] == [value.rank - 1]
    return value.inputs[0] if is_last else None


def _centred(value: Value) -> Value | None:
    """The x of `x - mean(x)`."""
    is_centred = value.type == "Sub" and len(value.inputs) == 2 and _mean_of(value.inputs[1]) is value.inputs[0]
    return value.inputs[0] if is_centred else None


def _norm(value: Value) -> Value | None:
    for x, root in _pairs(value)[: 2 if value.type == "Mul" else 1]:
        if root.type != ("Rsqrt" if value.type == "Mul" else "Sqrt"):
            continue
        shifted = root.inputs[0]
        epsilon = shifted.attrs["scalar"] if shifted.type == "Add" else None
        squares = _mean_of(shifted.inputs[0]) if epsilon and epsilon > 0 else None
        if squares and squares.type == "Square" and uncast(squares.inputs[0]) is uncast(x):
            x = x if x.dtype == value.dtype else squares.inputs[0]
            if source := _centred(x):
                return value.draft.add("LayerNorm", source, begin_norm_axis=-1, begin_params_axis=-1, epsilon=epsilon)
            return value.draft.add("RMSNorm", x, epsilon=epsilon)
    return None


def _affine(value: Value) -> Value | None:
    """A norm's gain and bias, and a projection's bias."""
    takers = {("RMSNorm", 1), ("LayerNorm", 1)} if value.type == "Mul" else {("LayerNorm", 2), ("Dense", 2)}
    for x, vector in _pairs(value):
        is_last = x.attrs.get("begin_params_axis", -1) == -1
        fits = vector.shape == x.shape[-1:] and not vector.is_data and x.dtype == value.dtype
        if (x.type, len(x.inputs)) in takers and is_last and fits:
            if x.type == "Dense":
                return redo(x, [*x.inputs, vector], value)
            return value.draft.add(x.type, *x.inputs, vector, **x.attrs)
    return None


def _group_affine(value: Value) -> Value | None:
    for x, column in _pairs(value):
        vector = column.inputs[0] if column.type == "Reshape" else column
        is_next = x.type == "GroupNorm" and len(x.inputs) == (1 if value.type == "Mul" else 2)
        if is_next and column.shape == (x.shape[1], *[1] * (x.rank - 2)) and not vector.is_data:
            return value.draft.add("GroupNorm", *x.inputs, reshape(vector, [-1]), **x.attrs)
    return None


def _narrowed(value: Value) -> Value | None:
    """Kernels of these operators compute in float32 by themselves, and keep only the narrow tensors."""
    inner = value.inputs[0]
    if inner.type in _WIDENS_INSIDE and (source := uncast(inner.inputs[0])).dtype == value.dtype:
        return value.draft.add(inner.type, source, *inner.inputs[1:], **inner.attrs)
    return None


def _is_rotation(turned: Value, x: Value) -> bool:
    """Whether `turned` is `cat(-x[half:], x[:half])` on the last dimension."""
    last, half = x.rank - 1, x.shape[-1] // 2
    if turned.type != "Concat" or turned.attrs["axis"] != last or [p.type for p in turned.inputs] != ["Neg", "Slice"]:
        return False
    halves = [turned.inputs[1], turned.inputs[0].inputs[0]]
    spans = [span(part) for part in halves if part.type == "Slice" and part.inputs[0] is x]
    return spans == [(last, 0, half), (last, half, 2 * half)] and turned.shape == x.shape


def _rotary(value: Value) -> Value | None:
    for straight, crossed in _pairs(value):
        if straight.type == crossed.type == "Mul":
            for (x, cos), (turned, sin) in ((a, b) for a in _pairs(straight) for b in _pairs(crossed)):
                fits = x.rank and x.shape[-1:] == cos.shape[-1:] == sin.shape[-1:] and x.dtype == value.dtype
                if fits and _is_rotation(turned, x):
                    return value.draft.add("RotaryPositionEmbedding", x, cos, sin)
    return None


_FUSIONS: dict[str, tuple[Callable[[Value], Value | None], ...]] = {
    "Mul": (_square, _norm, _affine, _group_affine, _activation),
    "Div": (_norm,),
    "Add": (_affine, _group_affine, _rotary),
    "Reciprocal": (_rsqrt,),
    "Cast": (_narrowed,),
}


def fused(value: Value) -> Value:
    """An equal value with fewer operators, or `value` itself."""
    return next(filter(None, (fusion(value) for fusion in _FUSIONS.get(value.type, ()))), value)
