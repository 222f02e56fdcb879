"""What a calibration changed, and how well it then predicts."""

from collections.abc import Sequence
from statistics import mean

from autoshard_cli.calibration.calibrate import Adjustment, Calibration, Measurement
from autoshard_cli.figures import change, counted, duration, names, percent, size
from autoshard_cli.report.document import Aside, Block, Cell, Facts, Report, ReportTable, Section, Toned


def calibration_report(calibration: Calibration, written: str | None) -> Report:
    measurements = calibration.measurements
    timed = [each for each in measurements if each.unit == "seconds"]
    unexplained = [each for each in measurements if not each.explained]
    facts: list[tuple[str, str | Toned]] = []
    if timed:
        before, after = (_mean_error(timed, when) for when in ("before", "after"))
        facts.append(("Mean error", f"{before} before and {after} after, on the {counted(len(timed), 'time')} fitted"))
    places = list(dict.fromkeys(each.source for each in unexplained))
    verdict = Aside(f"{counted(len(unexplained), 'measurement')}, at {names(places)}", "warning")
    facts.append(("Unexplained", verdict if unexplained else "none"))
    facts.append(("File", f"give --topology {written}" if written else "not written: give -o cluster.yaml"))
    changes: Block = ReportTable(["Constant", ">Before", ">After", ">Change"], list(map(_changed, calibration.changes)))
    headings = ["Source", "What", ">Measured", ">Before", ">After", ">Error", ""]
    sections = [
        Section("Calibration", [Facts(facts), changes if calibration.changes else "No constant had to move."], True),
        Section("Measurements", [ReportTable(headings, list(map(_row, measurements)), ["Source"])]),
    ]
    if unexplained:
        advice = "The fit gave these little weight. Check their settings, or measure them again."
        sections.append(Section("Not explained", [ReportTable(headings, list(map(_row, unexplained))), advice]))
    if calibration.left_out:
        sections.append(Section("Left out", calibration.left_out))
    return sections


def _mean_error(timed: Sequence[Measurement], when: str) -> str:
    return percent(mean(abs(getattr(each, when) / each.measured - 1) for each in timed if each.measured))


def _changed(each: Adjustment) -> list[Cell]:
    def text(value: float) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        if each.name.endswith("bandwidth"):
            return f"{value / 1e9:.3g} GB/s"
        return duration(value) if each.name.endswith(("latency", "seconds")) else f"{value:.3g}"

    return [each.name, text(each.before), text(each.after), change(each.before, each.after) if each.before else ""]


def _row(each: Measurement) -> list[Cell]:
    text = duration if each.unit == "seconds" else size
    return [
        each.source.rpartition("/")[2],
        each.what,
        text(each.measured) if each.measured else "out of memory",
        text(each.before),
        text(each.after),
        change(each.measured, each.after) if each.measured else "",
        "" if each.explained else Toned("?", "warning"),
    ]
