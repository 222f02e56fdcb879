"""The reference of built-in operators. `python -m autoshard_cli.ops.catalogue docs/operators.md` renews its table."""

import json
import sys
from itertools import groupby
from pathlib import Path

from msgspec import Struct

from autoshard_cli.ops.library import apply
from autoshard_cli.ops.registry import BUILT_IN, Definition, Example
from autoshard_cli.ops.rule import Exchange, Rule

HEADING = "## Built-in operators\n"


class CatalogueRow(Struct, frozen=True):
    name: str
    family: str
    rule: str  # at the example
    example: str
    attrs: tuple[str, ...]  # "axis=-1" with a default, "scale?" if it may be left out, "depth" if it is required
    exchanges: tuple[str, ...]  # what the kernel exchanges when its factors marked ~ are cut


def _exchange(rule: Rule, exchange: Exchange) -> str:
    detail = exchange.reduce or (f"{exchange.halo[0]}, {exchange.halo[1]}" if any(exchange.halo) else None)
    over = " ".join(rule.factors[factor].name for factor in exchange.over)
    return f"{exchange.kind}({detail}) over {over}" if detail else f"{exchange.kind} over {over}"


def _value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def row(definition: Definition, example: Example) -> CatalogueRow:
    rule, _ = apply(definition, example.shapes, example.dtypes, example.attrs, "float32")
    given = [*(str(list(shape)) for shape in example.shapes), *(f"{k}={_value(v)}" for k, v in example.attrs.items())]
    attrs = tuple(
        name if kind.required else f"{name}?" if kind.default is None else f"{name}={_value(kind.default)}"
        for name, kind in definition.kinds.items()
    )
    exchanges = tuple(_exchange(rule, exchange) for exchange in rule.exchanges)
    return CatalogueRow(definition.name, definition.family, str(rule), ", ".join(given), attrs, exchanges)


def rows() -> list[CatalogueRow]:
    """Every built-in operator at its first example, by family and name."""
    ordered = sorted(BUILT_IN.values(), key=lambda definition: (definition.family, definition.name.casefold()))
    return [row(definition, definition.examples[0]) for definition in ordered]


def markdown() -> str:
    """A table for each family. Operators that differ only in name share a row."""
    lines = []
    for family, members in groupby(rows(), key=lambda each: each.family):
        shared: dict[str, list[str]] = {}
        for each in members:
            cells = f"`{each.rule}`", f"`{each.example}`", ", ".join(f"`{attr}`" for attr in each.attrs)
            shared.setdefault(" | ".join([*cells, "; ".join(each.exchanges)]), []).append(each.name)
        lines += ["", f"### {family.capitalize()}", "", "| Type | Rule | Example | Attributes | Exchanges |"]
        lines += ["|---" * 5 + "|", *(f"| {', '.join(types)} | {cells} |" for cells, types in shared.items())]
    return "\n".join(lines) + "\n"


def renewed(page: str) -> str:
    """The manual's page with the current tables under its last heading."""
    return page[: page.index(HEADING)] + HEADING + markdown()


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(renewed(path.read_text(encoding="utf-8")), encoding="utf-8")
