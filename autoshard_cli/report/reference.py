"""The operator types and the device presets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autoshard_cli.cluster.topology import Device, Level
from autoshard_cli.ops.library import apply
from autoshard_cli.ops.registry import Definition, Example
from autoshard_cli.ops.rule import Rule
from autoshard_cli.readers.topology_file import DEFAULT_PRESET, Preset
from autoshard_cli.report import figures
from autoshard_cli.report.document import Block, Facts, Report, Section, Table, Toned
from autoshard_cli.report.folding import fold

NOTATION = Toned(
    "A rule lists the factors of each tensor. A cut of k+ leaves partial sums, a cut of k~ is completed inside the "
    "operator, k^ is never cut, and (h d) is one dimension made of two factors.",
    "faint",
)


@dataclass(frozen=True)
class RuleExample:
    inputs: list[list[int]]
    attrs: Mapping[str, Any]
    outputs: list[list[int]]
    rule: str
    exchanges: list[str]
    flops: int


@dataclass(frozen=True)
class OperatorEntry:
    name: str
    family: str
    attributes: dict[str, str]
    examples: list[RuleExample]


def operator_entry(definition: Definition) -> OperatorEntry:
    attributes = {
        name: kind.wanted
        + ("; required" if kind.required else "; optional" if kind.default is None else f"; default {kind.default}")
        for name, kind in definition.kinds.items()
    }
    return OperatorEntry(
        definition.name, definition.family, attributes, [_example(definition, each) for each in definition.examples]
    )


def _example(definition: Definition, example: Example) -> RuleExample:
    rule, _ = apply(definition, example.shapes, example.dtypes, example.attrs, "float32")
    inputs, outputs = (list(map(list, shapes)) for shapes in (example.shapes, rule.output_shapes))
    return RuleExample(inputs, example.attrs, outputs, str(rule), exchanges(rule), rule.flops)


def exchanges(rule: Rule) -> list[str]:
    found = []
    for each in rule.exchanges:
        kind = f"{each.kind}({each.reduce})" if each.reduce else each.kind
        found.append(f"{kind} over {' '.join(rule.factors[factor].name for factor in each.over)}")
    return found


def operators_report(entries: Sequence[OperatorEntry]) -> Report:
    hint = "`autoshard ops NAME` shows a type's attributes and more of its rules."
    sections = [Section(figures.counted(len(entries), "operator type"), [NOTATION, Toned(hint, "faint")])]
    for family in fold(entries, lambda entry: entry.family):
        rows = [
            [", ".join(entry.name for entry in alike), alike[0].examples[0].rule]
            for alike in fold(family, lambda entry: entry.examples[0].rule)
        ]
        sections.append(Section(family[0].family.capitalize(), [Table(["Type", "Rule"], rows)]))
    return sections


def operator_report(entry: OperatorEntry) -> Report:
    rows = [
        [
            ", ".join(map(figures.product, example.inputs)),
            " ".join(f"{name}={value}" for name, value in example.attrs.items()),
            example.rule,
            ", ".join(example.exchanges),
        ]
        for example in entry.examples
    ]
    blocks: list[Block] = [Facts(list(entry.attributes.items())) if entry.attributes else "No attributes."]
    rules = Section("Rules", [Table(["Inputs", "Attributes", "Rule", "Exchanges"], rows), NOTATION])
    return [Section(f"{entry.name} ({entry.family})", blocks), rules]


@dataclass(frozen=True)
class PresetEntry:
    name: str
    devices: int
    grows: bool
    device: Device
    levels: tuple[Level, ...]
    sources: tuple[str, ...]


def preset_entry(name: str, preset: Preset) -> PresetEntry:
    topology = preset.topology
    return PresetEntry(name, topology.devices, preset.grows, topology.device, topology.levels, preset.sources)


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
                f"{device.memory / 2**30:g} GiB",
                f"{device.memory_bandwidth / 1e9:,.0f}",
                f"{speed / 1e12:,.0f}" if speed else "",
                ", ".join(links),
            ]
        )
    table = Table(["Preset", ">Memory", ">Memory GB/s", ">16-bit TFLOP/s", "Links, GB/s one way"], rows)
    note = f"The default is {DEFAULT_PRESET}. A last level without a size grows to hold --devices."
    return [Section("Topology presets", [table, Toned(note, "faint")])]
