"""Read the output of nccl-tests, with whatever a launcher put before and between its lines."""

import re
from collections import Counter
from math import isclose
from pathlib import Path
from statistics import median
from typing import NamedTuple

from msgspec import Struct, field

from autoshard_cli.calibration.text import read_lines
from autoshard_cli.errors import InputError, Location, did_you_mean

# By the name of its program, less `_perf`. None: no plan has it.
COLLECTIVES = {
    "all_reduce": "AllReduce",
    "all_gather": "AllGather",
    "reduce_scatter": "ReduceScatter",
    "alltoall": "AllToAll",
    "sendrecv": "NeighborExchange",
    "broadcast": None,
    "reduce": None,
    "gather": None,
    "scatter": None,
    "hypercube": None,
}
_ROW = re.compile(
    r"(?<![\w.])(\d{1,15}) +\d+ +(?:b?float\d*|half|double|u?int\d*|char|f8e\w+|fp8\w*) +"
    r"(?:(sum|prod|max|min|avg|mulsum)|none)? *(.*)"
)
_RANK = re.compile(r"# +Rank +(\d+) +(?:Group +(\d+) +)?Pid +\d+ +on +(\S+) +device +\d+ +\[\S+\] +(.*)")
_PROGRAM = re.compile(rf"(?<![a-z_])({'|'.join(COLLECTIVES)})_perf")
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?(e[-+]?[0-9]{1,2})?")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class _Timing(NamedTuple):
    size: int  # bytes
    seconds: float
    bus_factor: float | None  # bus bandwidth over plain bandwidth, where they have digits enough to tell
    reduces: bool


class _Printout(Struct):
    """One run of one program, as the log has it."""

    line: int = 0
    program: str | None = None
    hosts: dict[int, str] = field(default_factory=dict)  # by rank, in the first group
    device: str | None = None
    rows: list[_Timing] = field(default_factory=list)


class Sweep(NamedTuple):
    """One collective over one group, at several sizes."""

    where: Location
    program: str
    ranks: int
    per_host: int | None  # None: hosts are taken to be full
    device: str | None
    seconds: dict[int, float]  # by size


def read_log(given: str, devices: int | None) -> list[Sweep]:
    """`given` is a path, and then what the log leaves out, as in `run.log,ranks=16,collective=all_gather`."""
    name, *extras = [given] if Path(given).is_file() else re.split(r",(?=\w+=)", given)
    stated = dict(each.split("=", 1) for each in extras)
    if unknown := sorted(stated.keys() - {"ranks", "collective"}):
        raise InputError(f"--nccl: unknown key {unknown[0]!r}", "Write it like run.log,ranks=16,collective=all_gather.")
    tables = [table for table in _tables(read_lines(Path(name))) if table.rows]
    if not tables:
        raise InputError("no results of nccl-tests were found", "Give the program's whole output.", Location(name))
    return [_sweep(table, name, stated, devices) for table in tables]


def _tables(lines: list[str]) -> list[_Printout]:
    tables = [_Printout()]
    for number, line in enumerate(lines, 1):
        line = _COLOUR.sub("", line[:1000]).replace("\t", " ")
        row, rank, program = _row(line), _RANK.search(line), _PROGRAM.search(line)
        table = tables[-1]
        starts_over = rank or (program and "concluded" not in line) or re.search(r"# +(nThread|size +count)", line)
        if table.rows and starts_over:
            tables.append(table := _Printout())
        if row:
            table.line = table.line or number
            table.rows += [row] if row.size else []
        elif rank and int(rank[2] or 0) == 0:
            table.hosts[int(rank[1])], table.device = rank[3], rank[4].strip()
        elif program and not table.rows:
            table.program = program[1]
    return tables


def _row(line: str) -> _Timing | None:
    """Some releases put a root before the time, so the time is the figure that agrees with the bandwidth."""
    found = _ROW.search(line)
    if found is None:
        return None
    size, words = int(found[1]), found[3].split()
    for start in (0, 1):
        figures = words[start : start + 3]
        if len(figures) == 3 and all(_NUMBER.fullmatch(each) for each in figures):
            microseconds, plain, bus = map(float, figures)
            if microseconds and isclose(size / microseconds / 1e3, plain, rel_tol=0.03, abs_tol=0.011):
                return _Timing(size, microseconds * 1e-6, bus / plain if plain > 2 else None, found[2] is not None)
    return None


def _sweep(table: _Printout, name: str, stated: dict[str, str], devices: int | None) -> Sweep:
    where = Location(name, table.line)
    factors = [row.bus_factor for row in table.rows if row.bus_factor]
    factor = median(factors) if factors else None
    if "ranks" in stated and not (stated["ranks"].isdecimal() and len(stated["ranks"]) < 8):
        raise InputError(f"ranks must be a count, not {stated['ranks']!r}", None, where)
    ranks = int(stated.get("ranks", 0)) or len(table.hosts) or devices
    if ranks is None:
        raise InputError("the log does not say how many ranks ran", _say_ranks(name, factor), where)
    if ranks < 2:
        raise InputError("one rank sends nothing", "Run the test on two devices or more.", where)
    program = _program(table, name, stated.get("collective"), ranks, factor, where)
    expected = _bus_factor(program, ranks)
    if COLLECTIVES[program] and factor and not isclose(factor, expected, rel_tol=0.004):
        cause = f"the bus bandwidths are not those of {program} over {ranks} ranks"
        raise InputError(cause, _say_ranks(name, factor), where)
    per_host = max(Counter(table.hosts.values()).values()) if len(table.hosts) == ranks else None
    sizes = sorted({row.size for row in table.rows})
    seconds = {size: median(row.seconds for row in table.rows if row.size == size) for size in sizes}
    return Sweep(where, program, ranks, per_host, table.device, seconds)


def _program(table: _Printout, name: str, stated: str | None, ranks: int, factor: float | None, where: Location) -> str:
    """As the user or the log says; else as the columns show, with the file's name to choose among what they allow."""
    by_letters = {each.replace("_", ""): each for each in COLLECTIVES}
    if stated:
        if program := by_letters.get(re.sub(r"[^a-z]|perf$", "", stated.casefold())):
            return program
        fix = did_you_mean(stated, COLLECTIVES) or f"Use {', '.join(COLLECTIVES)}."
        raise InputError(f"unknown collective {stated!r}", fix, where)
    if table.program:
        return table.program
    reduces = table.rows[0].reduces
    possible = ["all_reduce", "reduce_scatter", "reduce"] if reduces else ["all_gather", "alltoall", "broadcast"]
    possible.append("sendrecv")
    if factor:
        possible = [each for each in possible if isclose(_bus_factor(each, ranks), factor, rel_tol=0.004)]
        if not possible:
            raise InputError(f"the bus bandwidths are not those of {ranks} ranks", _say_ranks(name, factor), where)
    letters = re.sub(r"[^a-z]", "", Path(name).name.casefold())
    named = [each for each in possible if each.replace("_", "") in letters]
    if named or len(possible) == 1:
        return max(named or possible, key=len)
    fix = f"It is {' or '.join(possible)}. Say which, as in --nccl {name},collective={possible[0]}"
    raise InputError("the log does not say which collective ran", fix, where)


def _bus_factor(program: str, ranks: int) -> float:
    if program in ("sendrecv", "broadcast", "reduce"):
        return 1.0
    return (ranks - 1) / ranks * (2 if program == "all_reduce" else 1)


def _say_ranks(name: str, factor: float | None) -> str:
    if factor is None or isclose(factor, 1, rel_tol=0.004) or factor >= 2:
        return f"Give --devices N, or --nccl {name},ranks=N"
    likely = round(1 / (1 - (factor / 2 if factor > 1 else factor)))
    return f"Its bandwidths suggest {likely}. If so, give --nccl {name},ranks={likely}"
