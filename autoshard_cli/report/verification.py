"""The report of a verification."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

from autoshard_cli.figures import counted
from autoshard_cli.plan.schema import Plan
from autoshard_cli.report.document import Cell, Facts, Report, ReportTable, Section, Toned
from autoshard_cli.report.folding import fold, folded_name, tensor_places

if TYPE_CHECKING:
    from autoshard_cli.verify.result import TensorError, Verification


def verification_report(plan: Plan, result: "Verification") -> Report:
    facts: list[tuple[str, str | Toned]] = [
        (
            "Result",
            Toned("passed: the plan computes what one device does", "good")
            if result.passed
            else Toned("FAILED", "bad"),
        )
    ]
    if result.divergence:
        facts.append(("Diverges", f"first at {result.divergence}"))
    facts += [("Ran", sentence) for sentence in result.ran] + [("Not run", sentence) for sentence in result.not_run]
    places = tensor_places(plan)

    def key(error: "TensorError") -> Hashable:
        return error.kind, error.passed, places.get(error.name, error.name)

    rows: list[list[Cell]] = [
        [
            folded_name([error.name for error in errors]),
            errors[0].kind,
            f"{max(error.absolute for error in errors):.1e}",
            f"{max(error.relative for error in errors):.1e}",
            Toned("ok", "good") if errors[0].passed else Toned("WRONG", "bad"),
        ]
        for errors in fold(sorted(result.errors, key=lambda error: error.passed), key)
    ]
    title = f"Verification of {plan.model.name} on {counted(plan.devices, 'simulated device')}"
    table = ReportTable(["Tensor", "Kind", ">Absolute", ">Relative", "Result"], rows, [">Absolute"])
    return [Section(title, [Facts(facts)]), *([Section("Largest errors", [table])] if rows else [])]
