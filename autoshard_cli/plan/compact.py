"""A plan in the form to commit: what repeats from layer to layer is written once, and nothing is lost.

docs/plan-format.md describes it.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from autoshard_cli.errors import InputError
from autoshard_cli.plan import abbreviations
from autoshard_cli.plan.abbreviations import Line, layer_path
from autoshard_cli.plan.schema import Plan, PlannedOp, PlannedParameter, Step
from autoshard_cli.plan.series import NUMBER, Merger, read_series, separate, write_series

_FOLDED = {"ops": PlannedOp, "parameters": PlannedParameter, "comm": Step, "live_at_peak": None}
_MOST_RECORDS = 4_000_000
_SELDOM_READ = ("device_matrix", "repeated_calc", "candidates", "loss_divisor", "dtype", "trainable", "zero")
_NAMES = ("name", "op", "tensor")
# Records that differ only in these, and in the numbers in their names, share a line.
_POSITIONAL = ("on_stage", "stages", "saved_bytes", "group")
_VARYING = {*_NAMES, *_POSITIONAL, "inputs", "outputs", "shared"}


class CompactPlan(BaseModel):
    """The keys that differ from a plan's. The others pass through."""

    model_config = ConfigDict(extra="allow")

    compact: Literal[1]
    ops: list[Line]
    parameters: list[Line]
    comm: list[Line]
    live_at_peak: list[Line]
    groups: dict[str, str]
    positions: dict[str, str]
    usual: dict[str, Line]
    series: dict[str, str]
    order: dict[str, list[tuple[str, NonNegativeInt]]]
    cost: dict[str, Any]


def compact(plan: Plan) -> dict[str, Any]:
    data = plan.model_dump(mode="json")
    layer_of: dict[str, Hashable] = {}  # of operators and tensors: by module path, or else by repetition
    for op in plan.ops:
        layer = layer_path(op.name) or (op.layer and op.layer[:2])
        for name in (op.name, *(use.tensor for use in op.outputs + op.inputs)):
            layer_of.setdefault(name, layer)
    abbreviations.shorten_steps(data["comm"], data["ops"], plan.groups)
    abbreviations.shorten_tensors(data["ops"])
    data["positions"] = abbreviations.take_positions(data["ops"])
    data["live_at_peak"] = [{"name": name} for name in data["cost"].pop("live_at_peak")]
    merger, order, usual = Merger(), {}, {}
    for key, model in _FOLDED.items():
        layers = [layer_of.get(record.get("op") or record.get("name")) for record in data[key]]
        groups, lines = _alike(data[key], layers)
        merged = [merger.merge(records, key) for records in groups]
        defaults = _defaults(model) if model else {}
        usual[key] = _usual(merged, defaults)
        omitted = defaults | usual[key]
        data[key] = [{k: v for k, v in line.items() if k not in omitted or v != omitted[k]} for line in merged]
        order[key] = _write_order(lines, layers)
    groups_text = {name: write_series(ranks) for name, ranks in plan.groups.items()}
    # What a reviewer reads first comes first.
    head = {key: data.pop(key) for key in ("format_version", "target", "configuration")}
    return {"compact": 1, **head, **data, "groups": groups_text, "usual": usual, "series": merger.named, "order": order}


def _usual(lines: Sequence[Line], defaults: Line) -> Line:
    """The values that most lines have, of the keys that a reviewer seldom needs."""
    usual = {}
    for key in _SELDOM_READ:
        if lines and key in lines[0]:
            commonest = Counter(repr(line[key]) for line in lines).most_common(1)[0][0]
            usual[key] = next(line[key] for line in lines if repr(line[key]) == commonest)
    return {key: value for key, value in usual.items() if key not in defaults or value != defaults[key]}


def expand(stored: CompactPlan) -> dict[str, Any]:
    """The data of the plan, to be validated."""
    data = dict(stored.model_extra or {})
    for key in _FOLDED:
        lines, merged = _read_order(stored.order.get(key, [])), getattr(stored, key)
        counts = Counter(lines)
        if counts.keys() != set(range(len(merged))):
            raise InputError(f"'order' does not match the {len(merged):,} lines of {key!r}")
        usual = stored.usual.get(key, {})
        records = [iter(separate(usual | line, counts[at], stored.series)) for at, line in enumerate(merged)]
        data[key] = [next(records[line]) for line in lines]
    data["groups"], room = {}, 16 * _MOST_RECORDS
    for name, text in stored.groups.items():
        data["groups"][name] = read_series(text, room)
        room -= len(data["groups"][name])
    try:
        data["cost"] = stored.cost | {"live_at_peak": [each["name"] for each in data.pop("live_at_peak")]}
        abbreviations.restore_positions(data["ops"], stored.positions)
        abbreviations.restore_tensors(data["ops"])
        abbreviations.restore_steps(data["comm"], data["ops"], data["groups"])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"a line of the compact plan is incomplete, or names what is not there: {error}") from None
    return data


def _defaults(model: type[BaseModel]) -> dict[str, Any]:
    fields = model.model_fields.items()
    return {name: each.get_default(call_default_factory=True) for name, each in fields if not each.is_required()}


def _alike(records: Sequence[Line], layers: Sequence[Hashable]) -> tuple[list[list[Line]], list[int]]:
    """The records of each line, and the line of each record. Two records of one layer never share a line."""
    seen: Counter[Hashable] = Counter()
    numbers: dict[Hashable, int] = {}
    groups: list[list[Line]] = []
    lines = []
    for record, layer in zip(records, layers, strict=True):
        pattern = repr(record | {key: _pattern(key, record[key]) for key in _VARYING.intersection(record)})
        seen[layer, pattern] += layer is not None
        lines.append(numbers.setdefault((pattern, seen[layer, pattern]), len(groups)))
        if lines[-1] == len(groups):
            groups.append([])
        groups[lines[-1]].append(record)
    return groups, lines


def _pattern(key: str, value: Any) -> Any:
    """A value without what a series can stand for."""
    if key in _NAMES:
        return NUMBER.split(value)[::2]
    if key in ("inputs", "outputs"):
        return [_pattern("name", use) if isinstance(use, str) else [_pattern("name", use[0]), use[1:]] for use in value]
    if key in _POSITIONAL and isinstance(value, list):
        return [_pattern(key, each) for each in value]
    if key in _POSITIONAL and isinstance(value, int) and 0 <= value < 10**18:
        return "any"
    if key == "shared" and isinstance(value, list):
        return [{name: _pattern(name, each) for name, each in layout.items()} for layout in value]
    return value


def _write_order(lines: Sequence[int], layers: Sequence[Hashable]) -> list[tuple[str, int]]:
    """The lines of each layer, and of what lies between layers, with how often they repeat."""
    stretches = ([line for line, _ in pairs] for _, pairs in groupby(zip(lines, layers, strict=True), itemgetter(1)))
    return [(text, len(list(same))) for text, same in groupby(map(write_series, stretches))]


def _read_order(order: Sequence[tuple[str, int]]) -> list[int]:
    lines: list[int] = []
    for text, times in order:
        stretch = read_series(text, _MOST_RECORDS)
        if len(lines) + max(len(stretch), 1) * times > _MOST_RECORDS:
            raise InputError(f"the plan is past the limit of {_MOST_RECORDS:,} records of a kind")
        lines += stretch * times
    return lines
