"""In-place operators. A write through a view changes its base, and with it every other view of that base."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from autoshard_cli.errors import InputError
from autoshard_cli.readers.imported.aten.node import Out
from autoshard_cli.readers.imported.aten.shapes import RESHAPES, SAME, SHAPES
from autoshard_cli.readers.imported.converters import Converters
from autoshard_cli.readers.imported.lowering.draft import Value
from autoshard_cli.readers.imported.lowering.slices import overwrite
from autoshard_cli.readers.imported.lowering.views import move, reshape, unsqueeze


def _unsplit(out: Out, base: Value, part: Value, slot: int, _: Any, dim: int = 0) -> Value:
    return overwrite(base, part, dim, sum(shape[dim] for shape, _ in out.results[:slot]))


def _no_rule(*_: Any, **__: Any) -> Value:
    raise InputError("a write through this view cannot be followed", "Export it after run_decompositions({}).")


# For each view, its base with the view's new value in place. After `slot` come the view's own arguments.
WRITE_BACK = Converters(
    {
        f"{RESHAPES} {SAME} detach": lambda out, base, new, *_, **__: reshape(new, base.shape),
        "transpose swapaxes swapdims t mT": lambda out, base, new, slot, *dims: SHAPES[
            "transpose" if dims else "mT" if base.rank > 1 else "t"
        ](out, new, *dims),
        "permute": lambda out, base, new, slot, dims: move(new, range(base.rank), dims),
        "slice": lambda out, base, new, slot, *rest: SHAPES["slice_scatter"](out, base, new, *rest),
        "select": lambda out, base, new, slot, *rest: SHAPES["select_scatter"](out, base, new, *rest),
        "narrow": lambda out, base, new, slot, dim, start, _: overwrite(base, new, dim, start % base.shape[dim]),
        "split split_with_sizes chunk tensor_split": _unsplit,
        "unbind": lambda out, base, new, slot, dim=0: overwrite(base, unsqueeze(new, base.axis(dim)), dim, slot),
        "expand expand_as broadcast_to movedim moveaxis unfold as_strided diagonal numpy_T": _no_rule,
    }
)


def is_view(key: str, source: Mapping[str, Any], result: Mapping[str, Any]) -> bool:
    """`source` and `result` are the file's records of the two tensors. Some operators copy only when they must."""
    if key in SAME.split():
        return all(source[field] == result[field] for field in ("dtype", "strides"))
    if key in ("reshape", "reshape_as", "flatten", "ravel"):
        return _is_row_major(source) or not _is_row_major(result)
    return key in WRITE_BACK


def _is_row_major(meta: Mapping[str, Any]) -> bool:
    pairs = zip(meta["sizes"], meta["strides"], strict=True)
    steps = [stride.get("as_int") or stride for size, stride in pairs if size.get("as_int") != 1]
    hints = [
        step if isinstance(step, int) else (step.get("as_expr", {}).get("hint") or {}).get("as_int", 0)
        for step in steps
    ]
    return hints == sorted(hints, reverse=True) and hints[-1:] in ([], [1])


class View(Struct):
    base: str
    seen: Value  # the base's value when the view was last taken
    take: Callable[[], Sequence[Value]]
    slot: int
    write_back: Callable[[Value, Value, int], Value]


class Tensors:
    """The value that each name has now."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        self.values = dict(values)
        self.views: dict[str, View] = {}
        self.synonyms: dict[str, str] = {}  # an in-place operator returns the tensor that it wrote to

    def read(self, name: str) -> Value:
        name = self.synonyms.get(name, name)
        if (view := self.views.get(name)) and (base := self.read(view.base)) is not view.seen:
            self.values[name], view.seen = view.take()[view.slot], base
        return self.values[name]

    def write(self, name: str, value: Value) -> None:
        name = self.synonyms.get(name, name)
        self.values[name] = value
        if view := self.views.get(name):
            view.seen = view.write_back(self.read(view.base), value, view.slot)
            self.write(view.base, view.seen)
