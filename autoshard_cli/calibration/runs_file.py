"""Read a CSV of measured runs."""

import csv
import re
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from autoshard_cli.api.arguments import Arguments, options_file, read_arguments
from autoshard_cli.calibration.text import read_lines
from autoshard_cli.errors import Diagnostic, InputError, Location, did_you_mean
from autoshard_cli.plan.values import pairs
from autoshard_cli.readers import limits
from autoshard_cli.readers.units import parse_duration, parse_size

_OWN_COLUMNS = ("model", "batch", "seq", "step_seconds", "peak_memory", "note")
_COLUMNS = (*_OWN_COLUMNS, *sorted(options_file().model_fields.keys() - {"plan", "format", "output", "summary"}))
_MOST_RUNS = 500


class MeasuredRun(Struct, frozen=True):
    where: Location
    model: Path
    arguments: Arguments
    step_seconds: float | None
    peak_memory: int | Literal["oom"] | None
    note: str


def read_runs(path: Path) -> list[MeasuredRun]:
    lines = read_lines(path)
    start, delimiter = _find_header(lines, path)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    runs, problems = [], list[Diagnostic]()
    try:
        columns = _columns(next(reader), Location(str(path), start + 1))
        for cells in reader:
            where = Location(str(path), start + reader.line_num)
            filled = [cell.strip() for cell in cells if cell.strip()]
            if not filled or filled[0].startswith("#") or list(map(_column, cells)) == columns:
                continue
            try:
                runs.append(_run(_by_column(columns, cells), where, path.parent, delimiter))
            except InputError as error:
                problems += [Diagnostic(each.cause, each.fix, where) for each in error.problems]
            if len(problems) >= limits.PROBLEMS:
                break
            if len(runs) > _MOST_RUNS:
                raise InputError(f"the file is past the limit of {_MOST_RUNS} runs", "A handful is enough.", where)
    except csv.Error as error:
        raise InputError(f"cannot read the row: {error}", None, Location(str(path), start + reader.line_num)) from None
    if problems:
        raise InputError.of(problems)
    if not runs:
        raise InputError("the file has no runs", None, Location(str(path)))
    return runs


def _find_header(lines: list[str], path: Path) -> tuple[int, str]:
    """A title may stand above it, and a spreadsheet may have chosen another delimiter."""
    for number, line in enumerate(lines[:100]):
        for delimiter in ",;\t|":
            names = {_column(cell.strip(' "')) for cell in line.split(delimiter)}
            if "model" in names and len(names) > 1:
                return number, delimiter
    fix = "The first row names the columns, such as: model,devices,recipe,batch,seq,step_seconds"
    raise InputError("no row has the column 'model'", fix, Location(str(path)))


def _column(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().removeprefix("--")).casefold()


def _columns(headings: list[str], where: Location) -> list[str]:
    columns = list(map(_column, headings))
    for name in filter(None, columns):
        if name not in _COLUMNS:
            fix = did_you_mean(name, _COLUMNS) or "Free text belongs in the column 'note'."
            raise InputError(f"unknown column {name!r}", fix, where)
        if columns.count(name) > 1:
            raise InputError(f"the column {name!r} stands twice", None, where)
    if {"step_seconds", "peak_memory"}.isdisjoint(columns):
        raise InputError("no column holds a measurement", "Add step_seconds or peak_memory.", where)
    return columns


def _by_column(columns: list[str], cells: list[str]) -> dict[str, str]:
    if any(cell.strip() for cell in cells[len(columns) :]):
        raise InputError(f"the row has more cells than the {len(columns)} columns", 'Quote a recipe: "dp=4,tp=2".')
    return {name: cell.strip() for name, cell in zip(columns, cells, strict=False) if name and cell.strip()}


def _run(cells: dict[str, str], where: Location, folder: Path, delimiter: str) -> MeasuredRun:
    if "model" not in cells:
        raise InputError("the row names no model")
    options: dict[str, Any] = {name: _whole(cell) for name, cell in cells.items() if name not in _OWN_COLUMNS}
    options["dim"] = pairs(cells.get("dim", "").split(), "layers=4") | {
        name: _whole(cells[name]) for name in ("batch", "seq") if name in cells
    }
    options["set"] = pairs(cells.get("set", "").split(), "tp_overlap=false")
    if "topology" in cells and (folder / cells["topology"]).is_file():
        options["topology"] = str(folder / cells["topology"])
    seconds, memory = (_decimal(cells.get(name), name, delimiter) for name in ("step_seconds", "peak_memory"))
    if seconds is None and memory is None:
        raise InputError("the row has no measurement", "Give step_seconds or peak_memory, or remove the row.")
    peak: int | Literal["oom"] | None = None
    if "oom" in (str(seconds).casefold(), str(memory).casefold()):
        seconds, peak = None, "oom"
    elif memory and not re.search("[a-zA-Z]$", memory) and len(memory.partition(".")[0]) < 7:
        raise InputError(f"peak_memory {memory!r} has no unit", f"Write it like '{memory} GiB'.")
    elif memory:
        peak = parse_size(memory)
    try:
        step = None if seconds is None else parse_duration(seconds if seconds[-1].isalpha() else f"{seconds} s")
    except InputError:
        raise InputError(f"step_seconds: cannot read {seconds!r}", "Write it like 1.25, or leave it empty.") from None
    if step == 0:
        raise InputError("step_seconds must be above 0")
    return MeasuredRun(
        where, folder / cells["model"].replace("\\", "/"), read_arguments(options), step, peak, cells.get("note", "")
    )


def _whole(cell: str) -> str:
    """A spreadsheet writes 8 as 8.0 in a column that has gaps."""
    return re.sub(r"^([0-9]+)[.,]0{1,2}$", r"\1", cell)


def _decimal(cell: str | None, column: str, delimiter: str) -> str | None:
    """A comma is a decimal point, unless it may as well separate thousands."""
    if cell and re.match(r"[1-9][0-9]{0,2},[0-9]{3}(?![0-9])", cell) and delimiter != ";":
        raise InputError(f"{column} {cell!r} could have a decimal comma or thousands", "Write it with a point.")
    return cell and cell.replace(",", ".")
