"""The report of what changed between two plans."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from autoshard_cli import figures
from autoshard_cli.figures import counted, duration, size
from autoshard_cli.plan.schema import Plan
from autoshard_cli.report.diff import Change, Difference, is_close
from autoshard_cli.report.document import Cell, Facts, Report, ReportTable, Section, Toned
from autoshard_cli.report.folding import fold, folded_name, place, tensor_places
from autoshard_cli.report.phrases import label

_FIRST = ("framework", "layout")


def difference_sections(difference: Difference, old: Plan, new: Plan) -> list[Section]:
    op_places = {op.name: place(op) for plan in (old, new) for op in plan.ops}
    tables = {
        "Overview": _table(
            "", [*difference.overview, *(Change(f"option {c.name}", c.old, c.new) for c in difference.options)], {}
        ),
        "Cost": ReportTable(["Figure", ">Old", ">New", ">Change"], list(map(_cost_row, difference.cost))),
        "Strategies": _table("Operator", difference.strategies, op_places),
        "Parameters": _table("Parameter", difference.parameters, tensor_places(old) | tensor_places(new)),
        "Communication": _table("Operator", difference.communication, op_places),
    }
    return [Section(title, [table]) for title, table in tables.items() if table.rows]


def difference_report(difference: Difference, old: Plan, new: Plan) -> Report:
    if not difference.differ:
        return [Section(f"Plans for {new.model.name}", [Toned("The plans are the same.", "good")])]
    facts = [
        *((each.name.capitalize(), f"{each.old} -> {each.new}") for each in difference.overview if each.name in _FIRST),
        ("Step time", _movement(old.cost.step_seconds, new.cost.step_seconds, duration)),
        ("Memory", _movement(old.cost.memory_bytes, new.cost.memory_bytes, size)),
        ("Changed", extent(difference)),
    ]
    return [
        Section(f"Plans for {new.model.name} differ", [Facts(facts)], is_answer=True),
        *difference_sections(difference, old, new),
    ]


def extent(difference: Difference) -> str:
    parts = [change.name for change in difference.overview]
    if difference.strategies:
        parts.append(counted(len(difference.strategies), "strategy", "strategies"))
    if difference.parameters:
        parts.append(counted(len(difference.parameters), "parameter"))
    if difference.communication:
        parts.append(f"communication of {counted(len(difference.communication), 'operator')}")
    if difference.cost:
        parts.append("cost")
    return ", ".join(parts)


def _movement(old: float, new: float, show: Callable[[float], str]) -> str:
    return f"{show(new)}, unchanged" if is_close(old, new) else f"{show(old)} -> {show(new)} {figures.change(old, new)}"


def _table(heading: str, changes: Sequence[Change], places: Mapping[str, Hashable]) -> ReportTable:
    rows = [
        [
            folded_name([each.name for each in group]),
            *("none" if side is None else str(side) for side in (group[0].old, group[0].new)),
        ]
        for group in fold(changes, lambda change: (places.get(change.name, change.name), change.old, change.new))
    ]
    return ReportTable([heading, "Old", "New"], rows)


def _cost_row(change: Change) -> list[Cell]:
    old, new = change.old or 0, change.new or 0
    show = size if change.name.startswith("memory") else "{:,.0f}".format if change.name == "objective" else duration
    name = {"step_seconds": "step time", "memory_bytes": "peak memory"}.get(change.name, label(change.name))
    return [
        name.replace(".", ": "),
        show(old),
        show(new),
        Toned(figures.change(old, new) or "new", "good" if new < old else "warning"),
    ]
