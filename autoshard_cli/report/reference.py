"""The operator types and the device presets."""

from collections.abc import Sequence

from msgspec import Struct

from autoshard_cli import figures
from autoshard_cli.cluster.topology import Device, Level
from autoshard_cli.ops.catalogue import CatalogueRow
from autoshard_cli.ops.registry import Definition
from autoshard_cli.readers.topology_file import DEFAULT_PRESET, Preset
from autoshard_cli.report.document import Facts, Report, ReportTable, Section, Toned
from autoshard_cli.report.folding import fold

NOTATION = Toned(
    "A rule lists the factors of each tensor. A cut of k+ leaves partial sums, a cut of k~ is completed inside the "
    "operator, k^ is never cut, and (h d) is one dimension made of two factors.",
    "faint",
)


def operators_report(rows: Sequence[CatalogueRow]) -> Report:
    hint = "`autoshard ops NAME` shows a type's attributes and more of its rules."
    sections = [Section(figures.counted(len(rows), "operator type"), [NOTATION, Toned(hint, "faint")])]
    for family in fold(rows, lambda row: row.family):
        cells = [[", ".join(row.name for row in alike), alike[0].rule] for alike in fold(family, lambda row: row.rule)]
        sections.append(Section(family[0].family.capitalize(), [ReportTable(["Type", "Rule"], cells)]))
    return sections


def operator_report(definition: Definition, rows: Sequence[CatalogueRow]) -> Report:
    attributes = [
        [spelling, kind.wanted] for spelling, kind in zip(rows[0].attrs, definition.kinds.values(), strict=True)
    ]
    labels = ("Example", "Rule", "Exchanges")
    texts = [(row.example, row.rule, ", ".join(row.exchanges)) for row in rows]
    rules = [Facts([fact for fact in zip(labels, each, strict=True) if fact[1]]) for each in texts]
    sections = [Section(f"{definition.name} ({definition.family})", [*rules, NOTATION])]
    if attributes:
        key = Toned("`=` gives a default, and `?` marks one that may be left out.", "faint")
        sections.append(Section("Attributes", [ReportTable(["Attribute", "Takes"], attributes), key]))
    return sections


class PresetEntry(Struct, frozen=True):
    name: str
    devices: int
    grows: bool
    device: Device
    levels: tuple[Level, ...]
    sources: tuple[str, ...]
    note: str
    kernels_of: str


def preset_entry(name: str, preset: Preset) -> PresetEntry:
    topology = preset.topology
    return PresetEntry(
        name,
        topology.devices,
        topology.grows,
        topology.device,
        topology.levels,
        preset.sources,
        preset.note,
        preset.kernels_of,
    )


def presets_report(entries: Sequence[PresetEntry]) -> Report:
    rows = []
    for entry in entries:
        device, levels = entry.device, entry.levels
        speed = device.flops.get("bfloat16") or device.flops.get("float16")
        sizes = [f" of {level.size}" for level in levels[: -1 if entry.grows else None]] + [""]
        links = [f"{level.name}{size}: {level.bandwidth / 1e9:g}" for level, size in zip(levels, sizes, strict=False)]
        rows.append(
            [
                entry.name,
                f"{device.memory / 2**30:.4g} GiB",
                f"{device.memory_bandwidth / 1e9:,.0f}",
                f"{speed / 1e12:,.0f}" if speed else "",
                ", ".join(links),
            ]
        )
    table = ReportTable(["Preset", ">Memory", ">Memory GB/s", ">16-bit TFLOP/s", "Links, GB/s one way"], rows)
    note = f"The default is {DEFAULT_PRESET}. A last level without a size grows to hold --devices."
    return [Section("Topology presets", [table, Toned(note, "faint")])]
