"""The report of a verification."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

from autoshard_cli.figures import counted
from autoshard_cli.plan.schema import Plan
from autoshard_cli.report.document import Cell, Facts, Report, ReportTable, Section, Toned
from autoshard_cli.report.folding import fold, folded_name, tensor_places

if TYPE_CHECKING:
    from autoshard_cli.verify.result import TensorError, Verification


def verdict_section(title: str, result: "Verification", proven: str) -> Section:
    """What ran, and last of all how it ended."""
    facts: list[tuple[str, str | Toned]] = [("Ran", sentence) for sentence in result.ran]
    facts += [("Not run", sentence) for sentence in result.not_run]
    if result.divergence:
        facts.append(("Diverges", f"first at {result.divergence}"))
    facts.append(("Result", Toned(f"passed: {proven}", "good") if result.passed else Toned("FAILED", "bad")))
    return Section(title, [Facts(facts)], is_answer=True)


def error_mark(error: "TensorError") -> Toned:
    return Toned("ok", "good") if error.passed else Toned("WRONG", "bad")


def verification_report(plan: Plan, result: "Verification") -> Report:
    places = tensor_places(plan)

    def key(error: "TensorError") -> Hashable:
        return error.kind, error.passed, places.get(error.name, error.name)

    rows: list[list[Cell]] = [
        [
            folded_name([error.name for error in errors]),
            errors[0].kind,
            f"{max(error.absolute for error in errors):.1e}",
            f"{max(error.relative for error in errors):.1e}",
            error_mark(errors[0]),
        ]
        for errors in fold(sorted(result.errors, key=lambda error: error.passed), key)
    ]
    title = f"Verification of {plan.model.name} on {counted(plan.devices, 'simulated device')}"
    table = ReportTable(["Tensor", "Kind", ">Absolute", ">Relative", "Result"], rows, [">Absolute"])
    verdict = verdict_section(title, result, "the plan computes what one device does")
    return [verdict, *([Section("Largest errors", [table])] if rows else [])]
