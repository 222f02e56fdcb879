"""What lies on each stage of a pipeline."""

from itertools import accumulate, pairwise

from autoshard_cli import figures
from autoshard_cli.plan.schema import Plan, PlannedOp
from autoshard_cli.report.document import ReportTable
from autoshard_cli.report.folding import fold, without_indices


def stage_table(plan: Plan) -> ReportTable:
    """By layers, counted from 0, where stages end between them; else by operators."""
    stages = plan.schedule.stages
    per_stage = plan.devices // stages
    counts = plan.configuration.layers if plan.configuration else []
    chunk_layers = [range(*ends) for ends in pairwise([0, *accumulate(counts)])]
    stage_ops = {ops[0].stage: ops for ops in fold((op for op in plan.ops if not op.constant), lambda op: op.stage)}
    rows = []
    for stage in range(stages):
        ops = stage_ops.get(stage, [])
        if counts:
            operators = figures.names([op.name for op in ops if not _is_in_a_layer(op)], 3)
        else:
            operators = "; ".join(map(_span, fold(ops, lambda op: op.chunk)))
        layers = ", ".join(figures.runs(each) for each in chunk_layers[stage::stages] if each)
        rows.append([str(stage), figures.runs(range(stage * per_stage, (stage + 1) * per_stage)), layers, operators])
    return ReportTable(["Stage", "Ranks", "Layers", "Other operators" if counts else "Operators"], rows)


def _is_in_a_layer(op: PlannedOp) -> bool:
    """A layer that is like no other is known by the number in its path."""
    return op.layer is not None or ".".join(without_indices(op.name)) != op.name


def _span(ops: list[PlannedOp]) -> str:
    return f"{ops[0].name} to {ops[-1].name}" if len(ops) > 1 else ops[0].name
