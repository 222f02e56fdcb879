"""A plan's report, section by section."""

from collections.abc import Iterable, Sequence

from autoshard_cli import figures
from autoshard_cli.figures import counted, duration, percent, size
from autoshard_cli.plan.schema import Plan, PlannedOp, PlannedParameter, Step
from autoshard_cli.report.background import baselines, model_and_search, refusals
from autoshard_cli.report.document import Bar, Block, Cell, LazyRows, Report, ReportTable, Section, Toned
from autoshard_cli.report.folding import (
    fold,
    fold_ops,
    fold_parameters,
    fold_steps,
    folded_name,
    folded_names,
    layer_scope,
    tensor_places,
)
from autoshard_cli.report.phrases import collective, cuts_with_remarks, label, members
from autoshard_cli.report.stages import stage_table
from autoshard_cli.report.summary import summary

_MOST_LIVE = 24
_ROLES = {"redistribution": "reshard"}


def plan_report(plan: Plan, export_command: str | None = None) -> Report:
    details = (strategies, parameters, communication, live_at_peak, loss, model_and_search, refusals)
    tables = [section(plan) for section in (*details, stages, time, memory, baselines)]
    return [summary(plan, export_command), *(section for section in tables if section.blocks)]


def time(plan: Plan) -> Section:
    shares = [(kind, part, part / plan.cost.step_seconds) for kind, part in plan.cost.time.items() if part > 0]
    rows: list[list[Cell]] = [[label(kind), duration(part), percent(share), Bar(share)] for kind, part, share in shares]
    return Section("Time of one step", [ReportTable(["Spent on", ">Time", ">Share", ""], rows)] if rows else [])


def memory(plan: Plan) -> Section:
    """A full bar is the limit or, with none, the device."""
    stages, full = plan.cost.stages, plan.cost.memory_limit or plan.hardware.memory
    of_full = f">Of {size(full)}"
    if len(stages) == 1:
        parts = {**stages[0].memory, "total": sum(stages[0].memory.values())}.items()
        rows: list[list[Cell]] = [
            [label(kind), size(part), percent(part / full), Bar(part / full)] for kind, part in parts if part
        ]
        return Section("Memory of one device", [ReportTable(["Holds", ">Size", of_full, ""], rows)])
    kinds = list(dict.fromkeys(kind for stage in stages for kind, count in stage.memory.items() if count))
    totals = [sum(stage.memory.values()) for stage in stages]
    cells = [
        (size(total), percent(total / full), *(size(stage.memory.get(kind, 0)) for kind in kinds))
        for stage, total in zip(stages, totals, strict=True)
    ]
    alike = fold(range(len(stages)), cells.__getitem__)
    rows = [[figures.runs(same), Bar(totals[same[0]] / full), *cells[same[0]]] for same in alike]
    headings = ["Stage", "", ">Total", of_full, *(f">{label(kind).capitalize()}" for kind in kinds)]
    return Section("Memory of one device, by stage", [ReportTable(headings, rows, ["", ">Temporaries"])])


def stages(plan: Plan) -> Section:
    if plan.schedule.stages == 1:
        return Section("Pipeline stages", [])
    return Section("Pipeline stages", [stage_table(plan)])


def strategies(plan: Plan) -> Section:
    def row(ops: Sequence[PlannedOp]) -> list[str]:
        return [
            folded_name([op.name for op in ops]),
            ops[0].type,
            figures.runs(op.stage for op in ops) if plan.schedule.stages > 1 else "",
            figures.strategy(ops[0].strategy),
            cuts_with_remarks(ops),
        ]

    rows = LazyRows(row, fold_ops(op for op in plan.ops if not op.constant))
    blocks: list[Block] = [ReportTable(["Operator", "Type", "Stage", "Strategy", "Cuts"], rows, ["Type", "Strategy"])]
    if constants := [op.name for op in plan.ops if op.constant]:
        text = f"Every device computes {counted(len(constants), 'constant')} whole: {figures.names(constants, 3)}."
        blocks.append(Toned(text, "faint"))
    return Section("Strategies", blocks)


def parameters(plan: Plan) -> Section:
    def row(group: Sequence[PlannedParameter]) -> list[str]:
        first = group[0]
        stored = f"ZeRO {first.zero}" if first.zero else "" if first.trainable else "frozen"
        if first.shard_size:
            stored = f"{figures.product(first.stored_slice)}: {first.shard_size} shards, step {first.shard_step}"
        shapes = [figures.product(first.shape), figures.product(first.slice)]
        return [folded_name([each.name for each in group]), *shapes, stored, size(first.memory_bytes)]

    rows = LazyRows(row, fold_parameters(plan))
    table = ReportTable(["Parameter", "Shape", "Slice", "Stored", ">Memory each"], rows, ["Shape"])
    return Section("Parameters", [table] if rows else [])


def subject(steps: Sequence[Step]) -> str:
    """The tensor that like steps move, and for a redistribution to whom."""
    tensor, op = folded_name([step.tensor for step in steps]), folded_name([step.op for step in steps])
    if steps[0].role != "redistribution" or steps[0].shared or op == tensor:
        return tensor
    return f"{tensor} -> {op}"


def step_table(plan: Plan, folded: Iterable[Sequence[Step]]) -> ReportTable:
    def row(steps: Sequence[Step]) -> list[str]:
        return [
            subject(steps),
            _ROLES.get(steps[0].role, steps[0].role),
            collective(steps[0]),
            size(steps[0].bytes) if steps[0].bytes else "",
            duration(max(step.seconds for step in steps)) if steps[0].seconds else "",
            steps[0].when if plan.schedule.microbatches > 1 else "",
            members(plan, steps[0]),
        ]

    rows = LazyRows(row, folded)
    return ReportTable(
        ["Tensor", "Role", "Step", ">Size", ">Time", "Once a", "Ranks"], rows, ["Role", ">Time", "Once a"]
    )


def communication(plan: Plan) -> Section:
    if not plan.comm:
        return Section("Communication", ["None."])
    place = " or, on other stages, the rank in its place" if plan.schedule.stages > 1 else ""
    note = (
        f"Groups are those of rank {plan.rank}{place}. Sizes and times are for one use, so an activation's are for one "
        "microbatch. Times include backward, and no overlap."
    )
    return Section("Communication", [step_table(plan, fold_steps(plan)), Toned(note, "faint")])


def live_at_peak(plan: Plan) -> Section:
    live = folded_names(plan.cost.live_at_peak, tensor_places(plan, plan.cost.live_at_peak))
    lines = [
        (f"In {scope}: " if (scope := layer_scope(names[0])) else "")
        + figures.names([name.removeprefix(f"{scope}.") if scope else name for name in names], _MOST_LIVE)
        for names in fold(live, layer_scope)
    ]
    return Section("Tensors held at the memory peak", lines[:_MOST_LIVE])


def loss(plan: Plan) -> Section:
    if plan.loss is None:
        return Section("Loss", [])
    return Section(
        "Loss",
        [f"The loss divisor is {plan.loss.divisor}: each device divides its gradient of {plan.loss.tensor!r} by it."],
    )
