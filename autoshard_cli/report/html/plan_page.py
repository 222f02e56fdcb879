"""A plan as a page: its report, with the graph, the devices, a timeline and a table to filter."""

from msgspec import Struct

from autoshard_cli import figures
from autoshard_cli.plan.schema import Plan
from autoshard_cli.report import background, phrases, plan_tables
from autoshard_cli.report.folding import fold_ops, fold_steps, folded_name
from autoshard_cli.report.html.diagram import HEIGHT, PITCH, draw_diagram
from autoshard_cli.report.html.page import MOST_ROWS, render_template
from autoshard_cli.report.html.timeline import draw_timeline
from autoshard_cli.report.html.views import Views
from autoshard_cli.report.summary import summary


class OperatorRow(Struct, frozen=True):
    cells: list[tuple[str, str]]  # two lines each
    names: str  # of every operator that the row stands for, so that the filter finds them
    view: int


def render_plan_page(plan: Plan, export_command: str | None = None) -> str:
    views = Views(plan)
    diagram = draw_diagram(plan, views)
    step_views = [views.of_step(steps[0]) if steps[0].group else None for steps in fold_steps(plan)[:MOST_ROWS]]
    operators, hidden = _operators(plan, views)
    last = (plan_tables.parameters, plan_tables.live_at_peak, plan_tables.loss)
    node_name, node = next((level for level in plan.hardware.levels if level[1] > 1), ("node", 1))
    return render_template(
        "plan.html",
        report=[summary(plan, export_command)],
        baselines=background.baselines(plan),
        time=plan_tables.time(plan),
        memory=plan_tables.memory(plan),
        stages=plan_tables.stages(plan),
        communication=plan_tables.communication(plan),
        step_views=step_views,
        rest=[background.model_and_search(plan), *(section(plan) for section in last)],
        diagram=diagram,
        pitch=PITCH,
        height=HEIGHT,
        operators=operators,
        hidden_operators=hidden,
        timeline=draw_timeline(plan),
        devices={
            "count": plan.devices,
            "stages": plan.schedule.stages,
            "node": node,
            "nodeName": node_name,
            "rank": plan.rank,
            "views": views.listed,
        },
    )


def _operators(plan: Plan, views: Views) -> tuple[list[OperatorRow], int]:
    folded = fold_ops(plan.ops)
    weights = {each.name for each in plan.parameters}
    rows = []
    for ops in folded[:MOST_ROWS]:
        op = ops[0]
        cells = [
            (folded_name([each.name for each in ops]), op.type),
            ("all" if op.constant else figures.runs(each.stage for each in ops), ""),
            (phrases.cuts_with_remarks(ops), figures.strategy(op.strategy)),
            (figures.product(op.outputs[0].slice), ""),
            (figures.duration(op.forward_seconds + op.backward_seconds), figures.size(max(o.saved_bytes for o in ops))),
        ]
        rows.append(OperatorRow(cells, " ".join(each.name for each in ops), views.of_output(op)))
        for slot, use in enumerate(op.inputs):
            if use.tensor in weights:
                views.of_parameter(op, slot)
    return rows, sum(map(len, folded[MOST_ROWS:]))
