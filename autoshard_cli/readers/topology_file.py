"""Read a topology file or a preset."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from autoshard_cli.cluster.topology import Device, Level, Topology
from autoshard_cli.cluster.tuning import StackTuning, Tuning
from autoshard_cli.errors import InputError, Location, did_you_mean
from autoshard_cli.ops.dtypes import parse_float_dtype
from autoshard_cli.readers import limits
from autoshard_cli.readers.document import Document, read_document
from autoshard_cli.readers.fields import FileSection
from autoshard_cli.readers.hardware_format import DeviceEntry, LevelEntry
from autoshard_cli.readers.presets import LEFT_OUT, PRESETS, SOURCES

DEFAULT_PRESET = "h100-sxm"


class _PresetTopology(FileSection):
    device: DeviceEntry
    levels: list[LevelEntry]
    tuning: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults


class _PresetEntry(FileSection):
    sources: list[str]
    note: str = ""
    devices: int = 8
    kernels_of: str | None = None  # the relative whose fitted constants it borrows
    links_of: str | None = None
    wraps_at: int | None = None  # a slice of a multiple of this many devices has twice the bandwidth
    topology: _PresetTopology


class Checked(FileSection):
    """Measured runs of one kind."""

    runs: int
    range: tuple[float, float]  # of measured over predicted time, for four runs in five
    devices: list[str]
    precisions: list[str]
    most_devices: int
    longest_sequence: int


class Fitted(FileSection):
    """Constants of `Tuning` by preset, as tests/benchmarks/fit.py writes them."""

    kernels: dict[str, dict[str, Any]]
    links: dict[str, dict[str, Any]]  # and the innermost level's `latency`
    frameworks: dict[str, dict[str, Any]]  # constants of `StackTuning`
    checked: dict[str, Checked]


class Preset(NamedTuple):
    topology: Topology  # at its default device count
    sources: tuple[str, ...]
    note: str  # where the sources disagree, and what was assumed
    kernels_of: str  # the preset whose fitted kernels it has


@cache
def fitted() -> Fitted:
    return read_document(Path(__file__).parent / "data" / "fitted.json", Fitted)


def presets() -> Mapping[str, Preset]:
    return {
        name: Preset(
            _from_preset(name, None),
            tuple(SOURCES[source] for source in entry.sources),
            entry.note,
            entry.kernels_of or name,
        )
        for name, entry in ((name, _preset(name)) for name in PRESETS)
    }


def read_topology(source: str | None, devices: int | None) -> Topology:
    """`source` is a preset's name or a path. Without `devices`, all of a file's are used, or a preset's default."""
    if devices is not None and not 1 <= devices <= limits.DEVICES:
        raise InputError(f"--devices must be from 1 to the limit of {limits.DEVICES:,}, not {devices}")
    source = DEFAULT_PRESET if source is None else source
    is_path = os.path.exists(source) or "." in source or Path(source).name != source  # noqa: PTH110 - never raises
    if source.casefold() in PRESETS or not is_path:
        return _from_preset(source, devices)
    return _from_file(Document.open(source), devices)


def _preset(name: str) -> _PresetEntry:
    if name in LEFT_OUT:
        fix = "Describe it in a topology file, with your own figures."
        raise InputError(f"there is no preset for {name!r}: {LEFT_OUT[name]}", fix)
    if name not in PRESETS:
        near = [each for each in PRESETS if name and name in each]
        hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else did_you_mean(name, PRESETS)
        raise InputError(f"no preset is named {name!r}", hint or f"The presets are {', '.join(PRESETS)}.")
    return _PresetEntry.model_validate(PRESETS[name])


def _from_preset(name: str, devices: int | None) -> Topology:
    name = name.casefold()
    entry = _preset(name)
    devices = devices or entry.devices
    levels = _levels(entry.topology.levels, devices)
    if entry.wraps_at and min(devices, levels[0].size) % entry.wraps_at == 0:
        levels = (replace(levels[0], bandwidth=2 * levels[0].bandwidth), *levels[1:])
    constants = fitted().kernels.get(entry.kernels_of or name, {}) | fitted().links.get(entry.links_of or name, {})
    levels = (replace(levels[0], latency=constants.pop("latency", levels[0].latency)), *levels[1:])
    topology = Topology(
        name,
        _device(name, entry.topology.device),
        levels,
        devices,
        Tuning(**constants | entry.topology.tuning),
        stated={"device": name},
        grows=entry.topology.levels[-1].size == "auto",
    )
    if topology.capacity < devices:
        fix = f"For more nodes, write a topology file with 'device: {name}' and the levels of your network."
        raise InputError(f"the preset {name!r} is one node of {topology.capacity} devices, not {devices}", fix)
    return topology


def _from_file(document: Document, devices: int | None) -> Topology:
    from autoshard_cli.readers.topology_format import TopologyFile

    file = document.validate(TopologyFile)
    name = file.name or Path(document.file).stem
    if name in PRESETS:  # a saved plan finds its preset again by this name
        name += " (from a file)"
    for index, level in enumerate(file.levels[:-1]):
        if level.size == "auto":
            document.report("only the last level's size may be 'auto'", None, document.where("levels", index, "size"))
            document.raise_problems()
    capacity = prod(level.size for level in file.levels if level.size != "auto")
    if capacity > limits.DEVICES:
        document.report(
            f"{capacity:,} devices are past the limit of {limits.DEVICES:,}", None, document.where("levels")
        )
    try:
        if isinstance(file.device, str):
            base = _from_preset(file.device, None if file.levels else devices)
        else:
            base = Topology(name, _device(name, file.device), (), devices or 1)
    except InputError as error:
        document.report_error(error, document.where("device"))
    if not file.levels and not isinstance(file.device, str):
        document.report("missing key 'levels'", "List the links, innermost first.", Location(document.file))
    if file.levels and file.levels[-1].size != "auto" and capacity < (devices or 0):
        cause = f"the topology has {capacity} devices, fewer than the {devices} asked for"
        document.report(cause, "Lower --devices, or give the last level 'size: auto'.", document.where("levels"))
    document.raise_problems()
    if file.levels:
        levels = _levels(file.levels, devices or capacity)
        base = replace(base, tuning=replace(base.tuning, collective_seconds=0))  # a stated latency is all of it
        base = replace(base, levels=levels, devices=devices or capacity, grows=file.levels[-1].size == "auto")
    stated = file.model_dump(mode="json", exclude_unset=True, exclude={"format_version", "name"})
    given = stated.get("tuning") or {}
    stack = {key: value for key, value in given.items() if hasattr(StackTuning, key)}
    if "activation_overlap" in stack:
        stack.setdefault("pipelined_overlap", 0.0)  # a stated share is all that hides
    hardware = {key: value for key, value in given.items() if key not in stack}
    return replace(base, name=name, tuning=replace(base.tuning, **hardware), stack=stack, stated=stated)


def _device(name: str, entry: DeviceEntry) -> Device:
    flops = {parse_float_dtype(dtype): speed for dtype, speed in entry.flops.items()}
    if len(flops) < len(entry.flops):
        raise InputError("'flops' gives one type twice, in two spellings")
    return Device(entry.name or name, entry.memory, entry.memory_bandwidth, flops, entry.platform, entry.host_bandwidth)


def _levels(entries: Sequence[LevelEntry], devices: int) -> tuple[Level, ...]:
    levels: list[Level] = []
    for index, entry in enumerate(entries):
        size = -(-devices // prod(level.size for level in levels)) if entry.size == "auto" else entry.size
        name = entry.name or f"level {index}"
        levels.append(Level(name, size, entry.bandwidth, entry.latency, entry.oversubscription, entry.per_axis))
    return tuple(levels)
