"""What to beware of in a plan."""

import json
from collections.abc import Iterator
from math import prod

from autoshard_cli import figures
from autoshard_cli.plan.schema import NO_PIPELINE, REPEAT_AXIS, Plan, PlannedOp, TensorUse
from autoshard_cli.report.document import Block, Code, Toned
from autoshard_cli.report.folding import fold, folded_names, tensor_places
from autoshard_cli.report.phrases import named_schedule

_ROUNDING = 1e-9
_MUCH = 1 / 3  # of a step


def cautions(plan: Plan) -> Iterator[Block]:
    if plan.model.opaque:
        listed = set(plan.model.opaque)
        by_type = fold((op for op in plan.ops if op.name in listed), lambda op: op.type)
        yield Toned(
            f"Kept whole on every device, for want of a rule: {figures.names(plan.model.opaque)}. To let them be cut, "
            "write the graph with `autoshard import` and replace their entries, dropping ^ wherever a cut is safe:",
            "warning",
        )
        yield Code(["rules:", *(f"  {_rule_entry(ops[0])}" for ops in by_type)])
    scaled = [each for each in plan.parameters if abs(each.gradient_scale - 1) > _ROUNDING]
    places = tensor_places(plan) if scaled else {}
    for alike in fold(scaled, lambda each: each.gradient_scale):
        names = figures.names(folded_names([each.name for each in alike], places))
        yield Toned(f"Gradient scale {alike[0].gradient_scale:g}, not 1, for {names}.", "warning")
    if own := figures.names([op.name for op in plan.ops if op.keeps_own_result]):
        yield Toned(f"Each device keeps its own result of {own}: cross_batch skips the reduction.", "warning")
    has_no_rival = plan.alternatives and not any(each.step_seconds for each in plan.alternatives)
    if has_no_rival and NO_PIPELINE in plan.space and (waste := _saved_by_pipeline(plan)):
        advice = "A pipeline may save that, but no framework here runs one of this graph: --target any searches them."
        yield Toned(f"{waste}. {advice}", "warning")
    if plan.cost.unchecked:
        yield Toned(f"The time is unchecked: no comparable run had {', or '.join(plan.cost.unchecked)}.", "warning")


def _saved_by_pipeline(plan: Plan) -> str | None:
    schedule = named_schedule(plan)
    axes = zip(schedule.axes, schedule.mesh or (), strict=False)
    repeats = prod(extent for name, extent in axes if name == REPEAT_AXIS)
    syncing = plan.cost.time.get("gradient_sync", 0.0)
    if syncing > _MUCH * plan.cost.step_seconds:
        return f"Adding up gradients takes {figures.percent(syncing / plan.cost.step_seconds)} of a step"
    if repeats > 1:
        return f"Groups of {repeats} devices repeat the same work"
    return None


def _rule_entry(op: PlannedOp) -> str:
    """A rule to start from, in which dimensions of one position and extent are the same factor."""
    factors: dict[tuple[int, int], str] = {}

    def side(uses: list[TensorUse]) -> str:
        tensors = [[factors.setdefault(dim, f"f{len(factors)}") for dim in enumerate(use.shape)] for use in uses]
        return ", ".join(" ".join(f"{name}^" for name in names) or "()" for names in tensors)

    inputs, known = side(op.inputs), len(factors)
    rule = f"{inputs} -> {side(op.outputs)}".strip()
    sizes = ", ".join(f"{name}: {extent}" for (_, extent), name in list(factors.items())[known:])
    keys = [
        f'rule: "{rule}"',
        sizes and f"sizes: {{{sizes}}}",
        f"dtypes: [{', '.join(use.dtype for use in op.outputs)}]",
    ]
    return f"{json.dumps(op.type, ensure_ascii=False)}: {{{', '.join(filter(None, keys))}}}"
