"""A plan as a page: its report, with the graph, the devices, a timeline and a table to filter."""

from dataclasses import dataclass
from typing import Any

from autoshard_cli import figures
from autoshard_cli.plan.schema import Plan
from autoshard_cli.report import plan_tables
from autoshard_cli.report.folding import fold, fold_ops, fold_steps, folded_name
from autoshard_cli.report.html.diagram import HEIGHT, PITCH, draw_diagram
from autoshard_cli.report.html.page import MOST_ROWS, render_template
from autoshard_cli.report.html.timeline import simulate
from autoshard_cli.report.html.views import Views
from autoshard_cli.report.summary import baselines, summary

_MOST_PASSES = 8000
_TIMELINE_WIDTH = 1000


@dataclass(frozen=True)
class OperatorRow:
    cells: list[str]
    names: str  # of every operator that the row stands for, so that the filter finds them


def render_plan_page(plan: Plan) -> str:
    views = Views()
    diagram = draw_diagram(plan, views)
    folded = fold_steps(plan)[:MOST_ROWS]
    step_views = [views.of_group(steps[0], steps[0].tensor) if steps[0].group else None for steps in folded]
    operators, hidden = _operators(plan, views)
    return render_template(
        "plan.html",
        report=[summary(plan)],
        baselines=baselines(plan),
        time=plan_tables.time(plan),
        memory=plan_tables.memory(plan),
        communication=plan_tables.communication(plan),
        step_views=step_views,
        rest=[section(plan) for section in (plan_tables.parameters, plan_tables.live_at_peak, plan_tables.loss)],
        diagram=diagram,
        pitch=PITCH,
        height=HEIGHT,
        operators=operators,
        hidden_operators=hidden,
        timeline=_timeline(plan),
        devices={
            "count": plan.devices,
            "stages": plan.schedule.stages,
            "node": plan.hardware.levels[0][1] if plan.hardware.levels else plan.devices,
            "rank": plan.rank,
            "views": views.listed,
        },
    )


def _operators(plan: Plan, views: Views) -> tuple[list[OperatorRow], int]:
    folded = fold_ops(plan.ops)
    weights = {each.name for each in plan.parameters}
    rows = []
    for ops in folded[:MOST_ROWS]:
        op, name = ops[0], folded_name([each.name for each in ops])
        cells = [
            name,
            op.type,
            figures.runs(each.stage for each in ops),
            figures.strategy(op.strategy),
            plan_tables.cuts_with_remarks(ops),
            figures.product(op.outputs[0].slice),
            figures.duration(op.forward_seconds + op.backward_seconds),
            figures.size(op.saved_bytes),
        ]
        rows.append(OperatorRow(cells, " ".join(each.name for each in ops)))
        views.of_slices(op, op.outputs[0], name)
        for use in op.inputs:
            if use.tensor in weights:
                views.of_slices(op, use, use.tensor)
    return rows, sum(map(len, folded[MOST_ROWS:]))


def _timeline(plan: Plan) -> dict[str, Any]:
    schedule = plan.schedule
    rounds = max(1, _MOST_PASSES // (2 * schedule.stages**2 * schedule.interleave))
    shown = min(schedule.microbatches, rounds * schedule.stages)
    times = [(stage.forward_seconds, stage.backward_seconds) for stage in plan.cost.stages]
    passes = simulate(times, schedule.interleave, shown)
    span = max((each.end for each in passes), default=0)
    scale = _TIMELINE_WIDTH / (span or 1)
    paths = {
        f"{'backward' if group[0].backward else 'forward'} {'odd' if group[0].microbatch % 2 else 'even'}": "".join(
            f"M{each.start * scale:.2f} {each.stage}.5H{each.end * scale:.2f}" for each in group
        )
        for group in fold(passes, lambda each: (each.backward, each.microbatch % 2))
    }
    part = "" if shown == schedule.microbatches else f", of the step's {schedule.microbatches:,}"
    caption = f"{figures.counted(shown, 'microbatch', 'microbatches')}{part}, shaded in turn; gaps are idle."
    ticks = [figures.duration(span * quarter / 4) for quarter in range(5)]
    return {"stages": len(times), "width": _TIMELINE_WIDTH, "paths": paths, "ticks": ticks, "caption": caption}
