"""The top of a plan's report: what was chosen, what it costs, and what to beware of."""

import json
from collections.abc import Iterator

from autoshard_cli import figures
from autoshard_cli.figures import counted, duration, percent, size
from autoshard_cli.plan.schema import Baseline, Plan, PlannedOp, TensorUse
from autoshard_cli.report.document import Bar, Block, Cell, Code, Facts, Section, Table, Toned
from autoshard_cli.report.folding import fold, folded_names, tensor_places

_SAME = 1e-9


def summary(plan: Plan) -> Section:
    title = f"Plan for {plan.model.name} on {counted(plan.devices, 'device')}"
    return Section(title, [Facts([fact for fact in _facts(plan) if fact[1]]), *_cautions(plan)])


def _facts(plan: Plan) -> Iterator[tuple[str, str | Toned]]:
    model, cost, hardware = plan.model, plan.cost, plan.hardware
    yield "Mesh", mesh_text(plan)
    yield "Schedule", schedule_text(plan)
    yield "Recipe", _recipe(plan)
    yield "Step time", Toned(", ".join([duration(cost.step_seconds), *_rates(plan)]), "strong")
    yield "Memory", _memory(plan)
    yield "Gain", ", ".join(_gain(plan, baseline) for baseline in plan.baselines)
    bounded = f"{percent(cost.gap)} above the proven lower bound"
    yield "Gap", bounded if cost.gap > _SAME else "0%: proven the best of those searched"
    yield "Searched", plan.space
    if plan.origin.options.cost_model == "bytes":
        yield "Objective", f"{cost.objective:,.0f} in MindSpore's byte cost"
    levels = ", ".join(f"{name} of {count}" for name, count in hardware.levels)
    device = "" if hardware.device == hardware.topology else f" with {hardware.device} devices"
    yield "Hardware", f"assumed {hardware.topology}{device} ({size(hardware.memory)} each; {levels})"
    parameters = counted(model.parameters, "parameter")
    if dtypes := sorted({each.dtype for each in plan.parameters if each.trainable}):
        parameters += f" in {' and '.join(dtypes)}"
    yield "Model", f"{counted(model.operators, 'operator')}, {parameters}, {figures.flops(model.forward_flops)} forward"
    yield "Sizes", " ".join(f"{name}={extent}" for name, extent in model.dims.items())
    yield from (("Note", note) for note in model.notes)


def mesh_text(plan: Plan) -> str:
    mesh, stages = plan.schedule.mesh, plan.schedule.stages
    text = "each operator has its own device matrix" if mesh is None else figures.product(mesh or [1])
    return text + (f" in each of {stages} pipeline stages" if stages > 1 else "")


def schedule_text(plan: Plan) -> str:
    schedule = plan.schedule
    passes = counted(schedule.microbatches, "microbatch", "microbatches")
    parts: list[str] = [plan.origin.options.phase]
    if schedule.microbatches > 1:
        parts.append(passes + (f" of {schedule.microbatch} per replica" if schedule.microbatch else ""))
    if schedule.interleave > 1:
        parts.append(f"{schedule.interleave} interleaved chunks per stage")
    if schedule.recompute != "none":
        layers = f" of {counted(schedule.recomputed_layers, 'layer')}" if schedule.recomputed_layers else ""
        parts.append(f"{schedule.recompute} recomputation{layers}")
    if levels := sorted({each.zero for each in plan.parameters if each.trainable} - {0}):
        parts.append(f"ZeRO {'/'.join(map(str, levels))}" + " by parameter" * (len(levels) > 1))
    if any(each.shard_size for each in plan.parameters):
        parts.append("optimizer sharding")
    return ", ".join(parts)


def _recipe(plan: Plan) -> str:
    if plan.recipe is None:
        return ""
    times = [each.step_seconds for each in plan.baselines if each.recipe == plan.recipe]
    same = plan.origin.options.recipe or any(abs(time / plan.cost.step_seconds - 1) < _SAME for time in times if time)
    return f"this plan is {'' if same else 'within 1% of '}the plain recipe {plan.recipe}"


def _rates(plan: Plan) -> Iterator[str]:
    cost = plan.cost
    if cost.tokens_per_second:
        yield f"{figures.amount(cost.tokens_per_second)} tokens/s"
    elif cost.samples_per_second:
        yield f"{figures.amount(cost.samples_per_second)} samples/s"
    if cost.mfu:
        yield f"MFU {percent(cost.mfu)}"


def fits(plan: Plan) -> bool:
    return plan.cost.memory_limit is None or plan.cost.memory_bytes <= plan.cost.memory_limit


def _memory(plan: Plan) -> str | Toned:
    used, limit = plan.cost.memory_bytes, plan.cost.memory_limit
    if not limit:
        return f"{size(used)} per device, with no limit"
    text = f"{size(used)} of {size(limit)} per device ({percent(used / limit)})"
    if plan.origin.options.memory is None and limit < plan.hardware.memory:
        text += f"; the rest of its {size(plan.hardware.memory)} is left to the allocator"
    return text if fits(plan) else Toned(f"{text}: does not fit", "bad")


def _gain(plan: Plan, baseline: Baseline) -> str:
    if not baseline.fits:
        return f"{baseline.name} does not fit"
    speed = baseline.step_seconds / plan.cost.step_seconds if baseline.step_seconds and plan.cost.step_seconds else 1
    if round(speed, 2) == 1:
        return f"level with {baseline.name}"
    return f"{max(speed, 1 / speed):.2f}x {'faster' if speed > 1 else 'slower'} than {baseline.name}"


def _cautions(plan: Plan) -> Iterator[Block]:
    if plan.model.opaque:
        listed = set(plan.model.opaque)
        by_type = fold((op for op in plan.ops if op.name in listed), lambda op: op.type)
        yield Toned(
            f"Kept whole on every device, for want of a rule: {figures.names(plan.model.opaque)}. To let them be cut, "
            "write the graph with `autoshard import` and replace their entries, dropping ^ wherever a cut is safe:",
            "warning",
        )
        yield Code(["rules:", *(f"  {_rule_entry(ops[0])}" for ops in by_type)])
    scaled = [each for each in plan.parameters if abs(each.gradient_scale - 1) > _SAME]
    places = tensor_places(plan) if scaled else {}
    for alike in fold(scaled, lambda each: each.gradient_scale):
        names = figures.names(folded_names([each.name for each in alike], places))
        yield Toned(f"Gradient scale {alike[0].gradient_scale:g}, not 1, for {names}.", "warning")
    if own := figures.names([op.name for op in plan.ops if op.keeps_own_result]):
        yield Toned(f"Each device keeps its own result of {own}: cross_batch skips the reduction.", "warning")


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


def baselines(plan: Plan) -> Section:
    own = Baseline(
        name="this plan", step_seconds=plan.cost.step_seconds, memory_bytes=plan.cost.memory_bytes, fits=fits(plan)
    )
    slowest = max(each.step_seconds for each in (own, *plan.baselines)) or 1
    rows: list[list[Cell]] = [
        [
            Toned(each.name, "strong") if each is own else f"{each.name} {each.recipe or ''}".strip(),
            duration(each.step_seconds),
            Bar(each.step_seconds / slowest),
            size(each.memory_bytes),
            Toned("yes", "good") if each.fits else Toned("no", "bad"),
        ]
        for each in (own, *plan.baselines)
    ]
    return Section("Baselines", [Table(["Plan", ">Step time", "", ">Memory", "Fits"], rows)])
