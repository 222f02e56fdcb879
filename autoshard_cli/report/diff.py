"""What changed between two plans. Nothing here depends on whose groups a plan shows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import isclose, prod
from typing import Any, TypeVar

from msgspec import Struct
from pydantic import BaseModel

from autoshard_cli import figures
from autoshard_cli.figures import counted, size
from autoshard_cli.plan.schema import Plan, PlannedOp, PlannedParameter, Step
from autoshard_cli.report import phrases
from autoshard_cli.report.folding import fold
from autoshard_cli.report.phrases import collective, cuts, label, remarks
from autoshard_cli.report.topology_changes import topology_facts

Item = TypeVar("Item", bound=BaseModel)

_ROUNDING = 1e-9
_LABELS = {"layers": "layers by chunk"}
# Estimates are compared as costs; the rest tells how a plan was found, or depends on --rank.
_NOT_DECISIONS = {
    "candidates", "forward_seconds", "backward_seconds", "saved_bytes", "memory_bytes", "seconds", "group", "rank_list",
}  # fmt: skip
_NO_ESTIMATES = dict.fromkeys(_NOT_DECISIONS)
# The keys of a configuration that the overview gives under other names.
_IN_WORDS = {
    "recipe", "zero", "microbatch", "microbatches", "stages", "interleave", "recompute", "recomputed_layers",
    "switches",
}  # fmt: skip


class Change(Struct, frozen=True):
    name: str
    old: Any  # None where one plan lacks the thing
    new: Any


class Difference(Struct, frozen=True):
    differ: bool
    overview: list[Change]
    cost: list[Change]
    strategies: list[Change]
    parameters: list[Change]
    communication: list[Change]  # by operator
    options: list[Change]  # for context only: other options may well give the same plan


def compare(old: Plan, new: Plan) -> Difference:
    found = {
        "overview": [*_choice_changes(old, new), *_changes(*topology_facts(old, new))],
        "cost": [each for each in _changes(_costs(old), _costs(new)) if not is_close(each.old, each.new)],
        "strategies": _record_changes(old.ops, new.ops, _op_text),
        "parameters": _record_changes(old.parameters, new.parameters, _parameter_text),
        "communication": list(_step_changes(old, new)),
    }
    differ = any(found.values())
    # A plan without a configuration was bound to no framework by default, so a framework alone is no change to it.
    if old.target != new.target and (differ or (old.configuration and new.configuration)):
        found["overview"].insert(0, Change("framework", old.target, new.target))
    return Difference(any(found.values()), **found, options=_changes(_options(old), _options(new)))


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    return [Change(name, old.get(name), new.get(name)) for name in {**new, **old} if old.get(name) != new.get(name)]


def is_close(old: float | None, new: float | None) -> bool:
    return isclose(old or 0, new or 0, rel_tol=_ROUNDING)


def _choice_changes(old: Plan, new: Plan) -> list[Change]:
    """Only of what both plans state, since a key that one of them lacks is no change."""
    configured = bool(old.configuration and new.configuration)
    changes = _changes(_choices(old, configured), _choices(new, configured))
    meshes = [(plan.schedule.mesh, plan.schedule.stages) for plan in (old, new)]
    recipes = [plan.configuration.recipe if plan.configuration and configured else None for plan in (old, new)]
    if meshes[0] != meshes[1] or recipes[0] != recipes[1]:
        changes.insert(0, Change("layout", phrases.layout_text(old), phrases.layout_text(new)))
    return changes


def _choices(plan: Plan, configured: bool) -> dict[str, Any]:
    found: dict[str, Any] = {
        "microbatch": phrases.microbatch_text(plan),
        "ZeRO": phrases.zero_text(plan),
        "recomputation": phrases.recomputation_text(plan),
    }
    if plan.configuration and configured:
        rest = plan.configuration.model_dump(mode="json", exclude=_IN_WORDS)
        rest["layers"] = ",".join(map(str, rest["layers"])) if plan.schedule.stages > 1 else None
        rest |= dict(plan.configuration.switches)
        found |= {_LABELS.get(name, name): None if value is None else str(value) for name, value in rest.items()}
        found |= {f"padded {axis}": extent for axis, extent in plan.model.padded.items()}
    return found | {
        "phase": plan.origin.options.phase,
        "devices": plan.devices,
        "loss": plan.loss and f"{plan.loss.tensor}, divisor {plan.loss.divisor}",
        "graph": f"{counted(plan.model.operators, 'operator')}, digest {plan.origin.graph}",
    }


def _costs(plan: Plan) -> dict[str, float]:
    cost = plan.cost
    found: dict[str, float] = {"step_seconds": cost.step_seconds, "memory_bytes": cost.memory_bytes}
    if plan.origin.options.cost_model == "bytes":
        found["objective"] = cost.objective
    fullest = max((stage.memory for stage in cost.stages), key=lambda memory: sum(memory.values()), default={})
    found |= {f"time.{kind}": seconds for kind, seconds in cost.time.items()}
    return found | {f"memory.{kind}": count for kind, count in fullest.items()}


def _options(plan: Plan) -> dict[str, Any]:
    """Without those that the overview compares."""
    options = dict(plan.origin.options) | dict(plan.origin.options.settings)
    options |= {f"dim {name}": extent for name, extent in plan.model.dims.items()}
    left_out = ("rank", "settings", "target", "phase")
    return {name: str(value) for name, value in options.items() if name not in left_out and value is not None}


def _decisions(record: BaseModel) -> dict[str, Any]:
    return vars(record) | _NO_ESTIMATES


def _texts(old: Item, new: Item, describe: Callable[[Item], str]) -> tuple[str, str]:
    """Two descriptions that differ: by the raw fields, when the usual one hides the change."""
    if (was := describe(old)) != (now := describe(new)):
        return was, now
    fields = _changes(*(each.model_dump(exclude=_NOT_DECISIONS) for each in (old, new)))[0]
    while (
        isinstance(fields.old, list) and isinstance(fields.new, list) and fields.old and isinstance(fields.old[0], dict)
    ):
        inner = [each for pair in zip(fields.old, fields.new, strict=False) for each in _changes(*pair)]
        if not inner:
            break
        fields = Change(f"{fields.name} {inner[0].name}", inner[0].old, inner[0].new)
    return f"{label(fields.name)} {fields.old}", f"{label(fields.name)} {fields.new}"


def _record_changes(old: Sequence[Any], new: Sequence[Any], describe: Callable[[Any], str]) -> list[Change]:
    before, after = ({record.name: record for record in records} for records in (old, new))
    changes = []
    for name in after | before:
        if name not in before or name not in after:
            changes.append(Change(name, *(describe(side[name]) if name in side else None for side in (before, after))))
        elif _decisions(before[name]) != _decisions(after[name]):
            changes.append(Change(name, *_texts(before[name], after[name], describe)))
    return changes


def _op_text(op: PlannedOp) -> str:
    stage = f"stage {op.stage}" if op.stage else ""
    return ", ".join(filter(None, [f"{figures.strategy(op.strategy)} {cuts(op)}", remarks([op]), stage]))


def _parameter_text(parameter: PlannedParameter) -> str:
    shards = f", {parameter.shard_size} shards" if parameter.shard_size else ""
    zero = f", ZeRO {parameter.zero}" if parameter.zero else ""
    return f"{figures.product(parameter.slice)} of {figures.product(parameter.shape)}{zero}{shards}"


def _step_text(step: Step) -> str:
    members = prod(count for axis, count in enumerate(reversed(step.device_matrix)) if axis in step.axes)
    return f"{step.role} {collective(step)}" + (
        f" of {size(step.bytes)} among {members}" if step.group and step.axes else ""
    )


def _step_changes(old: Plan, new: Plan) -> Iterator[Change]:
    before, after = ({steps[0].op: steps for steps in fold(plan.comm, lambda step: step.op)} for plan in (old, new))
    for op in after | before:
        sides = before.get(op, []), after.get(op, [])
        if list(map(_decisions, sides[0])) == list(map(_decisions, sides[1])):
            continue
        was, now = (Counter(map(_step_text, steps)) for steps in sides)
        if was != now:
            yield Change(op, *("; ".join(only.elements()) or None for only in (was - now, now - was)))
        else:
            first, second = next(
                pair for pair in zip(*sides, strict=True) if _decisions(pair[0]) != _decisions(pair[1])
            )
            yield Change(op, *_texts(first, second, _step_text))
