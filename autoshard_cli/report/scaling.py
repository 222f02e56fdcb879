"""One model on several device counts."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from autoshard_cli import figures
from autoshard_cli.figures import duration, percent, size
from autoshard_cli.plan.schema import Budget, Plan, PlannedSchedule
from autoshard_cli.report.background import fits
from autoshard_cli.report.document import Bar, Block, Cell, Facts, Report, ReportTable, Section, Toned
from autoshard_cli.report.phrases import mesh_text, named_schedule, topology_text

_EFFICIENT = 0.8


class ScalingPoint(Struct, frozen=True):
    """What the table needs of one plan, so that the plans themselves need not be kept."""

    devices: int
    fits: bool
    reason: str | None = None  # why there is no plan
    topology: str | None = None
    schedule: PlannedSchedule | None = None
    recipe: str | None = None
    step_seconds: float | None = None
    memory_bytes: int | None = None
    tokens_per_second: float | None = None
    samples_per_second: float | None = None
    mfu: float | None = None
    gap: float | None = None
    efficiency: float | None = None  # speed for each device, over that of the fewest devices that fit
    target: str | None = None
    budget: Budget | None = None
    cheapest: bool = False  # in device-hours, of the counts that were tried
    fastest: bool = False

    @classmethod
    def of(cls, plan: Plan) -> "ScalingPoint":
        names = ("step_seconds", "memory_bytes", "tokens_per_second", "samples_per_second", "mfu", "gap")
        costs = {name: getattr(plan.cost, name) for name in names}
        costs |= {"target": plan.target, "budget": plan.budget}
        recipe = str(plan.recipe) if plan.recipe else None
        return cls(plan.devices, fits(plan), None, plan.hardware.topology, named_schedule(plan), recipe, **costs)


def with_efficiency(points: Sequence[ScalingPoint]) -> list[ScalingPoint]:
    work = {point.devices: point.devices * point.step_seconds for point in points if point.fits and point.step_seconds}
    if not work:
        return list(points)
    cheapest, fastest = min(work, key=work.__getitem__), min(work, key=lambda devices: work[devices] / devices)
    marked = [replace(p, cheapest=p.devices == cheapest, fastest=p.devices == fastest) for p in points]
    return [replace(p, efficiency=work[min(work)] / work[p.devices]) if p.devices in work else p for p in marked]


def scaling_report(name: str, points: Sequence[ScalingPoint], notes: Sequence[str] = ()) -> Report:
    fitting = [point for point in points if point.fits]
    facts: list[tuple[str, str | Toned]] = [
        ("Fewest that fit", f"{fitting[0].devices:,}, of the counts tried" if fitting else Toned("none", "bad"))
    ]
    if fitting:
        slow = [point.devices for point in fitting if (point.efficiency or 1) < _EFFICIENT]
        verdict = f"drops below {_EFFICIENT:.0%} at {slow[0]:,} devices" if slow else f"stays above {_EFFICIENT:.0%}"
        facts += [
            (
                "Efficiency",
                f"{verdict}. It is speed per device, relative to {fitting[0].devices:,} at the same global batch",
            ),
            ("Hardware", topology_text(fitting[0].topology or "")),
        ]
    if notes:
        facts.append(("Note", "; ".join(notes)))
    unit = "Tokens/s" if any(point.tokens_per_second for point in points) else "Samples/s"
    headings = [">Devices", "Target", "Plan", ">Step time", ">Memory", f">{unit}", ">MFU", ">Efficiency", ""]
    blocks: list[Block] = [Facts(facts), ReportTable(headings, list(map(_row, points)), ["", ">MFU", f">{unit}"])]
    if budgets := [_budget_row(point, point.budget) for point in fitting if point.budget]:
        blocks.append(ReportTable([">Devices", ">Days", ">Device-hours", ">Cost", "Best"], budgets))
    refusals = [(f"{point.devices:,}", " ".join(point.reason.split())) for point in points if point.reason]
    return [
        Section(f"Scaling of {name}", blocks),
        *([Section("Without a plan", [Facts(refusals)])] if refusals else []),
    ]


def _row(point: ScalingPoint) -> list[Cell]:
    if point.schedule is None:
        verdict, least = ("does not fit", size(point.memory_bytes)) if point.memory_bytes else ("no plan", "")
        return [f"{point.devices:,}", "", Toned(verdict, "bad"), "", least, *[""] * 4]
    rate = point.tokens_per_second or point.samples_per_second
    return [
        f"{point.devices:,}",
        point.target or "",
        point.recipe or mesh_text(point.schedule),
        duration(point.step_seconds or 0),
        size(point.memory_bytes or 0) if point.fits else Toned(f"{size(point.memory_bytes or 0)}: over", "bad"),
        figures.amount(rate) if rate else "",
        percent(point.mfu or 0),
        f"{point.efficiency:.0%}" if point.efficiency else "",
        Bar(point.efficiency) if point.efficiency else "",
    ]


def _budget_row(point: ScalingPoint, budget: Budget) -> list[Cell]:
    marks = [name for name, holds in (("cheapest", point.cheapest), ("fastest", point.fastest)) if holds]
    counts = [
        "" if each is None else figures.rough_count(each) for each in (budget.days, budget.device_hours, budget.cost)
    ]
    return [f"{point.devices:,}", *counts, Toned(" and ".join(marks), "good") if marks else ""]
