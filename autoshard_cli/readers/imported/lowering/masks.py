"""Tell whether an attention mask is causal or a window, without ever building it.

Such a mask depends only on column minus row, so its first column and first row hold all of it.
"""

from math import inf, prod
from typing import Any

import numpy as np

from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.readers.imported.lowering.constants import FOLDED, compact, elements, is_ramp, number, run
from autoshard_cli.readers.imported.lowering.draft import Value
from autoshard_cli.readers.imported.lowering.elementwise import add, binary, unary
from autoshard_cli.readers.imported.lowering.fusions import uncast

HIDDEN = -1e4  # added to a score, this leaves no weight beside a visible key
_OF_DIFFERENCE = {"Sub", "Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"}


def _diagonals(mask: Value, rows: Any, columns: Any) -> Any:
    """The mask at these rows and columns, one on each diagonal; None unless it is constant along all diagonals."""
    mask = compact(mask)
    if not mask.is_known or prod(mask.shape[:-2]) > 1:
        return None
    if mask.size <= FOLDED or mask.array is not None:
        if (array := elements(mask)) is None:
            return None
        grid = np.broadcast_to(array.reshape((1, 1, *mask.shape)[-2:]), (rows[0] + 1, columns[-1] + 1))
        return grid[rows, columns] if mask.size == 1 or (grid[1:, 1:] == grid[:-1, :-1]).all() else None
    if mask.type == "Reshape" and mask.inputs[0].shape[-2:] == mask.shape[-2:]:
        return _diagonals(mask.inputs[0], rows, columns)
    if mask.type in _OF_DIFFERENCE and all(x.size <= FOLDED and x.size < mask.size for x in mask.inputs):
        ramps = [(elements(x), rows if x.shape[-1] == 1 else columns) for x in mask.inputs]
        return run(mask, [ramp.ravel()[at] for ramp, at in ramps]) if all(is_ramp(r) for r, _ in ramps) else None
    if mask.operation and mask.operation.definition.family in ("arithmetic", "activation"):
        inputs = [_diagonals(x, rows, columns) for x in mask.inputs]
        return run(mask, inputs) if all(each is not None for each in inputs) else None
    return None


def _band(mask: Value, queries: int, keys: int) -> dict[str, Any] | None:
    """The attributes of Attention that hide the same keys."""
    if not mask.is_known or queries + keys > 2 * FOLDED:
        return None
    ahead = np.arange(1 - queries, keys)
    found = _diagonals(mask, np.maximum(-ahead, 0), np.maximum(ahead, 0))
    if found is None:
        return None
    visible = found == 0 if is_float(mask.dtype) else found != 0
    if is_float(mask.dtype) and (found[~visible] > HIDDEN).any():
        return None
    reach = int(np.abs(ahead[visible]).max(initial=0)) + 1
    for causal in (False, True):
        allowed = (ahead <= 0) | (not causal)
        if (visible == allowed).all():
            return {"causal": causal}
        if (visible == allowed & (np.abs(ahead) < reach)).all() and queries < keys + reach:
            return {"causal": causal, "window": reach}
    return None


def _terms(mask: Value) -> list[Value]:
    """Masks that together hide and add what this one does."""
    mask = uncast(compact(mask))
    if mask.type in ("LogicalAnd", "Add") and len(mask.inputs) == 2 and (mask.type == "Add") == is_float(mask.dtype):
        if all(x.dtype == mask.dtype for x in mask.inputs):
            return [term for x in mask.inputs for term in _terms(x)]
    elif mask.type == "Select" and mask.inputs[0].dtype == "bool" and is_float(mask.dtype):
        condition, fills = mask.inputs[0], tuple(map(number, mask.inputs[1:]))
        if fills in ((0, -inf), (-inf, 0)):
            return _terms(unary("LogicalNot", condition) if fills[0] else condition)
    return [mask]


def simplify(masks: list[Value], queries: int, keys: int, causal: bool) -> tuple[list[Value], dict[str, Any]]:
    """At most one boolean and one additive mask, and the attributes that stand for the rest."""
    attrs: dict[str, Any] = {"causal": causal}
    kept: dict[bool, Value] = {}
    for term in (term for mask in masks for term in _terms(mask)):
        is_additive = is_float(term.dtype)
        if (band := _band(term, queries, keys)) is not None:
            windows = [each["window"] for each in (attrs, band) if each.get("window")]
            attrs = {"causal": attrs["causal"] or band["causal"], "window": min(windows, default=None)}
        elif other := kept.get(is_additive):
            kept[is_additive] = add(other, term) if is_additive else binary("LogicalAnd", other, term)
        else:
            kept[is_additive] = term
    return [kept[key] for key in sorted(kept)], attrs
