"""Fold the rows of identical layers into one."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import TypeVar

from autoshard_cli import figures
from autoshard_cli.plan.schema import Plan, PlannedOp, PlannedParameter, Step

Item = TypeVar("Item")
_INDEX = re.compile(r"(?<![^.])[0-9]+(?=\.)")
_NUMBER = re.compile(r"([0-9]{1,18})")


def fold(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Items with equal keys together, in order of first appearance."""
    groups: dict[Hashable, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def place_in_run(op: PlannedOp) -> Hashable:
    """Equal for the copies of one operator in a run that repeats exactly."""
    return op.name if op.layer is None else (op.layer[0], op.layer[2])


def place(op: PlannedOp) -> Hashable:
    """Equal for the operators that do one job in each layer. Paths, as `layers.3.up`, show it in unlike layers too."""
    path = _without_index(op.name)
    return place_in_run(op) if path == op.name else (path, op.type)


@lru_cache(maxsize=1 << 15)
def _without_index(name: str) -> str:
    return _INDEX.sub("#", name)


def tensor_places(plan: Plan, names: Iterable[str] | None = None) -> dict[str, Hashable]:
    """`place` for these tensors, or for all: that of the producer, or else of the first consumer, with the slot."""
    wanted = None if names is None else set(names)
    places: dict[str, Hashable] = {}
    for op in plan.ops:
        for slot, use in enumerate(op.inputs + op.outputs):
            if (wanted is None or use.tensor in wanted) and use.tensor not in places:
                places[use.tensor] = place(op), slot
    return places


def fold_ops(ops: Iterable[PlannedOp]) -> list[list[PlannedOp]]:
    def key(op: PlannedOp) -> Hashable:
        output = op.outputs[0]
        cuts = map(tuple, (op.device_matrix, output.slice, output.partial, *op.strategy))
        return place(op), op.pinned, op.forward_seconds, tuple(op.factors), *cuts

    return fold(ops, key)


def fold_parameters(plan: Plan) -> list[list[PlannedParameter]]:
    places = tensor_places(plan, (each.name for each in plan.parameters))

    def key(each: PlannedParameter) -> Hashable:
        shapes = map(tuple, (each.shape, each.slice, each.stored_slice))
        return places.get(each.name, each.name), each.zero, each.trainable, each.gradient_scale, *shapes

    return fold(plan.parameters, key)


def fold_steps(plan: Plan) -> list[list[Step]]:
    places = {op.name: place(op) for op in plan.ops}
    seen: dict[str, list[Hashable]] = defaultdict(list)

    def key(step: Step) -> Hashable:
        group = tuple(step.device_matrix), tuple(step.axes)
        what = (step.role, step.kind, step.reduce, step.input, step.bytes, step.when, group)
        seen[step.op].append(what)  # two like steps of one operator stay two rows
        return places.get(step.op, step.op), what, seen[step.op].count(what)

    return fold(plan.comm, key)


def folded_name(names: Sequence[str]) -> str:
    """One name for many: `layers.{0-31}.up`."""
    return _folded_name(tuple(dict.fromkeys(names)))


@lru_cache(maxsize=256)
def _folded_name(distinct: tuple[str, ...]) -> str:
    if len(distinct) == 1:
        return distinct[0]
    pieces = list(map(_NUMBER.split, distinct))
    columns = list(zip(*pieces, strict=False))
    if len(set(map(len, pieces))) > 1 or any(len(set(words)) > 1 for words in columns[::2]):
        return f"{distinct[0]} ... {distinct[-1]}"
    return "".join(column[0] if len(set(column)) == 1 else _numbers(column) for column in columns)


def first_of(folded: str) -> str:
    """The first name that a folded one stands for."""
    return re.sub(r"\{([0-9]+)[-0-9,.]*\}", r"\1", folded)


def without_indices(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if not part.isdecimal())


def folded_names(names: Iterable[str], places: Mapping[str, Hashable]) -> list[str]:
    return [folded_name(group) for group in fold(names, lambda name: places.get(name, name))]


@lru_cache(maxsize=64)
def _numbers(column: tuple[str, ...]) -> str:
    numbers = sorted(set(map(int, column)))
    text = figures.runs(numbers)
    if "..." in text and len({after - before for before, after in pairwise(numbers)}) > 1:
        text = f"{numbers[0]},...,{numbers[-1]}"  # no step is shown, since there is none
    return f"{{{text}}}"


def layer_scope(name: str) -> str:
    """The start of a folded name that says which layers it stands for: `layers.{0-31}`. Else nothing."""
    return "".join(name.partition("}.")[:2]).removesuffix(".") if "}." in name else ""
