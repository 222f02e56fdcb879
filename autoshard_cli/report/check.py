"""The gate for CI: a plan against its budgets and against the committed plan."""

from msgspec import Struct

from autoshard_cli.figures import MANY_TIMES, change, duration, size
from autoshard_cli.plan.schema import Plan
from autoshard_cli.report.background import fits
from autoshard_cli.report.diff import Difference, compare
from autoshard_cli.report.diff_tables import difference_sections, extent
from autoshard_cli.report.document import Cell, Report, ReportTable, Section, Toned


class Gates(Struct, frozen=True):
    max_step_seconds: float | None = None
    max_memory: int | None = None
    against: Plan | None = None


class Finding(Struct, frozen=True):
    check: str
    passed: bool
    detail: str


class Verdict(Struct, frozen=True):
    passed: bool
    checks: list[Finding]
    step_seconds: float | None = None
    memory_bytes: int | None = None
    drift: Difference | None = None


def no_plan(reason: str) -> Verdict:
    return Verdict(False, [Finding("fits", False, " ".join(reason.split()))])


def judge(plan: Plan, gates: Gates) -> Verdict:
    cost = plan.cost
    limit = f"of {size(cost.memory_limit)}" if cost.memory_limit else "with no limit"
    checks = [Finding("fits", fits(plan), f"{size(cost.memory_bytes)} {limit}")]
    for name, value, budget, show in (
        ("step time", cost.step_seconds, gates.max_step_seconds, duration),
        ("memory", cost.memory_bytes, gates.max_memory, size),
    ):
        if budget is not None:
            detail = f"{show(value)} is {_relation(value, budget)} the budget of {show(budget)}"
            checks.append(Finding(name, value <= budget, detail))
    drift = compare(gates.against, plan) if gates.against else None
    if drift:
        checks.append(
            Finding("drift", not drift.differ, f"changed: {extent(drift)}" if drift.differ else "the same plan")
        )
    return Verdict(all(each.passed for each in checks), checks, cost.step_seconds, cost.memory_bytes, drift)


def _relation(value: float, budget: float) -> str:
    if value <= budget:
        return "within"
    if budget and value / budget >= MANY_TIMES:
        return change(budget, value)
    return f"{change(budget, value).lstrip('+')} over".strip()


def check_report(name: str, verdict: Verdict, gates: Gates, plan: Plan | None) -> Report:
    rows: list[list[Cell]] = [
        [each.check, Toned("ok", "good") if each.passed else Toned("FAILED", "bad"), each.detail]
        for each in verdict.checks
    ]
    title = f"Check of {name} {'passed' if verdict.passed else 'failed'}"
    sections = [Section(title, [ReportTable(["Check", "Result", "Detail"], rows)], is_answer=True)]
    if plan and gates.against and verdict.drift and verdict.drift.differ:
        sections += difference_sections(verdict.drift, gates.against, plan)
    return sections
