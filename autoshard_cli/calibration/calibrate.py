"""From logs and runs to a topology file, with each measurement beside its prediction before and after."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from autoshard_cli.calibration.constants import Constant, constants_of, with_values
from autoshard_cli.calibration.fit import fit
from autoshard_cli.calibration.nccl_log import COLLECTIVES, Sweep, read_log
from autoshard_cli.calibration.observations import Observation, of_run, of_sweep
from autoshard_cli.calibration.runs_file import MeasuredRun, read_runs
from autoshard_cli.cluster.topology import LARGEST_SERVER, Topology
from autoshard_cli.errors import InputError
from autoshard_cli.readers.topology_file import read_topology

_UNEXPLAINED_RUN = 0.15  # an error past this, after the fit
_UNEXPLAINED_COLLECTIVE = 0.5  # NCCL changes its algorithm with the size, in steps that no smooth curve has
_UNEXPLAINED_MEMORY = 0.1
_LEAST_USABLE = 0.7  # of the device; a run that was out of memory below this had another cause


class Measurement(Struct, frozen=True):
    source: str  # the file and line
    what: str
    unit: str  # "seconds" or "bytes"
    measured: float | None  # None: out of memory
    before: float
    after: float
    explained: bool


class Adjustment(Struct, frozen=True):
    name: str
    before: float
    after: float


class Calibration(Struct, frozen=True):
    topology: dict[str, Any]  # the keys of the file
    changes: list[Adjustment]
    measurements: list[Measurement]
    left_out: list[str]


def calibrate(source: str | None, devices: int | None, logs: Sequence[str], runs_files: Sequence[str]) -> Calibration:
    sweeps = [sweep for log in logs for sweep in read_log(log, devices)]
    runs = [run for file in runs_files for run in read_runs(Path(file))]
    named = {run.arguments.topology for run in runs} - {None}
    if source is None and len(named) > 1:
        raise InputError("the runs are on several topologies", "Give the one to calibrate with --topology.")
    source = source or next(iter(named), None)
    observations, left_out = _observe(source, devices, sweeps, runs)
    if not observations:
        raise InputError("there is nothing to fit", " ".join(left_out) or "Give --nccl LOG or --runs FILE.")
    topology = read_topology(source, max([devices or 1, *(each.topology.devices for each in observations)]))
    timed = [each for each in observations if each.seconds]
    constants = constants_of(topology, [each.habits for each in timed if each.habits])
    values = fit(timed, constants) if timed else {}
    usable = _usable_memory(topology, observations)
    if usable < topology.tuning.usable_memory:
        values[Constant("tuning", "usable_memory", topology.tuning.usable_memory)] = usable
    changes = [Adjustment(_name(each, topology), each.first, value) for each, value in values.items()]
    measurements = [row for each in observations for row in _compared(each, with_values(each.topology, values))]
    return Calibration(_file(topology, values), changes, measurements, left_out)


def _observe(
    source: str | None, devices: int | None, sweeps: Sequence[Sweep], runs: Sequence[MeasuredRun]
) -> tuple[list[Observation], list[str]]:
    observations, left_out = [], []
    base = read_topology(source, devices)
    for sweep in sweeps:
        if COLLECTIVES[sweep.program] is None:
            left_out.append(f"{sweep.where}: no plan has a {sweep.program}.")
            continue
        model = re.match(r"[a-z]*[0-9]+", base.device.name)
        if (
            sweep.device
            and model
            and base.name == base.device.name
            and base.device.platform
            and model[0] not in sweep.device.casefold().replace(" ", "")
        ):
            cause = f"the log is of the device {sweep.device!r}, and the topology's is {base.device.name!r}"
            raise InputError(cause, "Give that device's preset, or your own file, with --topology.", sweep.where)
        hosts = sweep.ranks // sweep.per_host if sweep.per_host else 1
        spread = hosts > 1 and sweep.per_host and sweep.per_host < base.levels[0].size <= LARGEST_SERVER
        try:
            observations += of_sweep(
                sweep, read_topology(source, hosts * base.levels[0].size if spread else sweep.ranks)
            )
        except InputError as error:
            raise error.within("the log", sweep.where) from None
    for run in runs:
        arguments, own = run.arguments, run.arguments.topology
        if own and not _is_same(own, source or base.name, base):
            left_out.append(f"{run.where}: it ran on {own}.")
            continue
        recipe = arguments.options.recipe
        count = next(iter(arguments.devices), None) or (recipe.devices if recipe else devices)
        try:
            observations.append(of_run(run, read_topology(source, count)))
        except InputError as error:
            raise InputError.of(replace(each, where=run.where) for each in error.problems) from None
    return observations, left_out


def _is_same(given: str, source: str, topology: Topology) -> bool:
    """A row may name the preset that the user's file starts from."""
    return (
        given.casefold() in (source.casefold(), topology.device.name) or Path(given).resolve() == Path(source).resolve()
    )


def _usable_memory(topology: Topology, observations: Sequence[Observation]) -> float:
    """It only falls: where peaks are higher than predicted, and below any run that was out of memory."""
    usable, memories = topology.tuning.usable_memory, [each.memory for each in observations if each.memory]
    ratios = [predicted / measured for predicted, measured in memories if isinstance(measured, int)]
    if ratios and median(ratios) < 0.98:
        usable *= median(ratios)
    shares = [predicted / topology.device.memory - 0.01 for predicted, measured in memories if measured == "oom"]
    usable = min([usable, *(share for share in shares if share >= _LEAST_USABLE)])
    return round(usable, 3)


def _compared(observation: Observation, fitted: Topology) -> list[Measurement]:
    source, rows = str(observation.where), []
    if observation.seconds:
        before, after = observation.predict(observation.topology), observation.predict(fitted)
        allowed = _UNEXPLAINED_RUN if observation.habits else _UNEXPLAINED_COLLECTIVE
        explained = abs(after / observation.seconds - 1) <= allowed
        rows.append(Measurement(source, observation.label, "seconds", observation.seconds, before, after, explained))
    if observation.memory:
        predicted, measured = observation.memory
        peak = measured if isinstance(measured, int) else None
        limit = fitted.device.memory * fitted.tuning.usable_memory
        explained = abs(predicted / peak - 1) <= _UNEXPLAINED_MEMORY if peak else predicted > limit
        rows.append(Measurement(source, observation.label, "bytes", peak, predicted, predicted, explained))
    return rows


def _name(constant: Constant, topology: Topology) -> str:
    if isinstance(constant.holder, int):
        return f"{topology.levels[constant.holder].name} {constant.name}"
    return constant.name


def _file(topology: Topology, values: Mapping[Constant, float]) -> dict[str, Any]:
    """What the user stated, with the fitted figures over it."""
    fitted, stated = with_values(topology, values), dict(topology.stated)
    device = stated["device"]
    if isinstance(device, dict):
        rates = {"memory_bandwidth", "host_bandwidth"} & device.keys()
        device = device | {name: f"{device[name] / 1e9:.10g} GB/s" for name in sorted(rates)}
        device["flops"] = {dtype: f"{peak / 1e12:.10g} TFLOP/s" for dtype, peak in device["flops"].items()}
    levels = []
    for level in fitted.levels:
        entry: dict[str, Any] = {
            "name": level.name,
            "size": "auto" if level is fitted.levels[-1] and fitted.grows else level.size,
        }
        entry |= {"bandwidth": f"{level.bandwidth / 1e9:.6g} GB/s", "latency": f"{level.latency * 1e6:.6g} us"}
        entry |= {"oversubscription": level.oversubscription} if level.oversubscription > 1 else {}
        levels.append(entry | ({"per_axis": True} if level.per_axis else {}))
    # A file with levels of its own would otherwise lose the host's time to start a collective.
    tuning = (stated.get("tuning") or {}) | {"collective_seconds": fitted.tuning.collective_seconds}
    tuning |= {each.name: value for each, value in values.items() if not isinstance(each.holder, int)}
    tuning = {name: f"{value * 1e6:.6g} us" if name.endswith("_seconds") else value for name, value in tuning.items()}
    return {"device": device, "levels": levels, "tuning": tuning}
