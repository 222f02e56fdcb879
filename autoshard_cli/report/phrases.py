"""A plan's choices in words, as every report gives them."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from math import prod
from operator import itemgetter

from autoshard_cli import figures
from autoshard_cli.figures import counted, size
from autoshard_cli.plan.options import Recipe
from autoshard_cli.plan.schema import (
    REPEAT_AXIS,
    Configuration,
    Hardware,
    Plan,
    PlannedOp,
    PlannedSchedule,
    Step,
    map_axes,
)
from autoshard_cli.readers.topology_file import DEFAULT_PRESET


def axis_names(op: PlannedOp) -> list[str | None]:
    """What each axis of the device matrix cuts, from the left: a named dimension, else the rule's factor."""
    named: dict[int, str] = {}
    for use in (*reversed(op.inputs), *op.outputs):
        named |= {
            axis: name for entry, name in zip(use.map, use.dim_names, strict=False) if name for axis in map_axes(entry)
        }
    return [factor and named.get(len(op.factors) - 1 - at, factor) for at, factor in enumerate(op.factors)]


def layout_text(plan: Plan) -> str:
    recipe = plan.configuration and plan.configuration.recipe
    return recipe_text(recipe) if recipe else mesh_text(named_schedule(plan))


def named_schedule(plan: Plan) -> PlannedSchedule:
    """Where a plan does not name the axes of its mesh, each is named by the dimension that it cuts for longest."""
    schedule = plan.schedule
    if schedule.axes or not schedule.mesh:
        return schedule
    seconds: list[dict[str, float]] = [{} for _ in schedule.mesh]
    for op in plan.ops:
        if op.device_matrix == schedule.mesh:
            for by_name, name in zip(seconds, axis_names(op), strict=False):
                by_name[name or REPEAT_AXIS] = by_name.get(name or REPEAT_AXIS, 0) + op.forward_seconds
    names = [max(each, key=each.__getitem__, default=REPEAT_AXIS) for each in seconds]
    return schedule.model_copy(update={"axes": names})


def recipe_text(recipe: Recipe) -> str:
    degrees = [("data", recipe.dp), ("context", recipe.cp), ("tensor", recipe.tp), ("pipeline", recipe.pp)]
    parts = [_grid(degrees)]
    if recipe.ep > 1:
        parts.append(f"experts over {recipe.ep}")
    if recipe.etp > 1:
        parts.append(f"each expert cut in {recipe.etp}")
    if recipe.fsdp:
        parts.append(f"sharded over {counted(recipe.fsdp, 'replica')}")
    if recipe.tp > 1 and not recipe.sp:
        parts.append("no sequence parallelism")
    return ", ".join(parts)


def mesh_text(schedule: PlannedSchedule) -> str:
    if schedule.mesh is None:
        stages = f", in {schedule.stages} pipeline stages" if schedule.stages > 1 else ""
        return f"each operator has its own device matrix{stages}"
    return _grid([*zip(schedule.axes, schedule.mesh, strict=False), ("pipeline", schedule.stages)])


def _grid(degrees: Sequence[tuple[str, int]]) -> str:
    """Neighbouring axes that do the same read as one."""
    merged = [(name, prod(degree for _, degree in alike)) for name, alike in groupby(degrees, itemgetter(0))]
    return " x ".join(f"{name} {degree}" for name, degree in merged if degree > 1) or "one device"


def microbatch_text(plan: Plan) -> str:
    schedule = plan.schedule
    passes = counted(schedule.microbatches, "microbatch", "microbatches")
    samples = f" of {schedule.microbatch:,} per replica" if schedule.microbatch else ""
    chunks = f", {schedule.interleave} interleaved chunks per stage" if schedule.interleave > 1 else ""
    return passes + samples + chunks


def zero_text(plan: Plan) -> str:
    levels = sorted({each.zero for each in plan.parameters} - {0})
    if not levels and plan.configuration and plan.configuration.zero:  # with no replicas, only the launch has it
        levels = [plan.configuration.zero]
    text = f"ZeRO {'/'.join(map(str, levels))} by parameter" if len(levels) > 1 else f"ZeRO {max(levels, default=0)}"
    by_rows = sum(each.stored_slice != each.slice and not each.zero for each in plan.parameters)
    if not by_rows:
        return text
    if by_rows == len(plan.parameters):
        return "optimizer sharding by rows (like ZeRO 3)"
    return f"{text}, optimizer sharding by rows of {counted(by_rows, 'parameter')}"


def recomputation_text(plan: Plan) -> str:
    schedule = plan.schedule
    if schedule.recompute == "none":
        return "no recomputation"
    layers = f" of {counted(schedule.recomputed_layers, 'layer')}" if schedule.recomputed_layers else ""
    return f"{schedule.recompute} recomputation{layers}"


def precision_text(plan: Plan) -> str:
    if plan.configuration and plan.configuration.precision:
        return plan.configuration.precision
    return " and ".join(sorted({each.dtype for each in plan.parameters}))


def configuration_flags(configuration: Configuration) -> str:
    """The options that leave the planner nothing to choose."""
    pipelined, layers, redone = configuration.stages > 1, configuration.layers, configuration.recomputed_layers
    flags = {
        "--recipe ": configuration.recipe,
        "--interleave ": configuration.interleave if pipelined else None,
        "--zero ": configuration.zero,
        "--microbatch ": configuration.microbatch,
        "--recompute ": configuration.recompute,
        "--set recompute_layers=": redone if redone and redone != max(layers, default=0) else None,
        "--set stage_layers=": ",".join(map(str, layers)) if pipelined and len(set(layers)) > 1 else None,
        "--set context=": configuration.context,
    }
    return " ".join(f"{start}{value}" for start, value in flags.items() if value is not None)


def topology_text(name: str) -> str:
    """A plan does not record whether the user named the default."""
    return f"assumed {name}" if name == DEFAULT_PRESET else name


def hardware_text(hardware: Hardware) -> str:
    device = "" if hardware.device == hardware.topology else f" with {hardware.device} devices"
    return f"{topology_text(hardware.topology)}{device} ({size(hardware.memory)} each; {levels_text(hardware.levels)})"


def levels_text(levels: Sequence[tuple[str, int]]) -> str:
    """`8 devices per node, 4 nodes per cluster`."""
    parts = [
        f"{count:,} {unit}s per {name}" if unit[-1].isalpha() else f"{count:,} of {unit} per {name}"
        for (unit, _), (name, count) in pairwise([("device", 1), *levels])
        if count > 1
    ]
    return ", ".join(parts) or "one device"


def label(kind: str) -> str:
    return kind.replace("_", " ")


def cuts(op: PlannedOp, uncut: str = "none") -> str:
    """`batch/4 heads/2`."""
    counts: dict[str | None, tuple[str | None, int]] = {}
    for factor, name, count in zip(op.factors, axis_names(op), op.device_matrix, strict=False):
        if count > 1 and factor:
            counts[factor] = (name, count * counts.get(factor, (name, 1))[1])
    return " ".join(f"{name}/{count}" for name, count in counts.values()) or uncut


def remarks(ops: Sequence[PlannedOp]) -> str:
    op, recomputed = ops[0], sum(each.recomputed for each in ops)
    said = {
        "pinned": op.pinned,
        f"repeated {op.repeated_calc}x": op.repeated_calc > 1,
        "partial": any(use.partial for use in op.outputs),
        "recomputed" if recomputed == len(ops) else f"{recomputed} recomputed": recomputed,
    }
    return ", ".join(remark for remark, holds in said.items() if holds)


def cuts_with_remarks(ops: Sequence[PlannedOp]) -> str:
    said = "constant" if ops[0].constant else remarks(ops)
    return cuts(ops[0]) + (f" ({said})" if said else "")


def collective(step: Step) -> str:
    return step.kind + (f" {step.reduce}" if step.reduce not in (None, "sum") else "")


def members(plan: Plan, step: Step) -> str:
    return figures.ranks(plan.groups.get(step.group, [])) if step.group else "local"
