"""The commands that need no model: `diff`, and the reference."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict

from autoshard_cli.cli.flags import Format, Output
from autoshard_cli.cli.output import Destination
from autoshard_cli.errors import InputError, did_you_mean

_SCHEMAS = ("graph", "topology", "options", "plan")


def diff(
    old: Annotated[str, typer.Argument(metavar="OLD.json", help="A saved plan.", show_default=False)],
    new: Annotated[str, typer.Argument(metavar="NEW.json", help="Another.", show_default=False)],
    format: Format = None,
    output: Output = None,
) -> None:
    """Show what changed between two plans.

    Exits 1 if they differ.

    \b
    Examples:
      autoshard diff old.json new.json
      autoshard diff old.json new.json --format markdown    # for a pull request
    """
    from autoshard_cli.plan.plan_file import read_plan
    from autoshard_cli.report.diff import compare
    from autoshard_cli.report.diff_tables import difference_report

    destination = Destination.of(output, format, old, new)
    plans = read_plan(Path(old)), read_plan(Path(new))
    difference = compare(*plans)
    destination.show({"format_version": 1, **asdict(difference)}, lambda: difference_report(difference, *plans))
    raise typer.Exit(difference.differ)


def ops(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="One type, in full.", show_default=False)] = None,
    format: Format = None,
    output: Output = None,
) -> None:
    """List the operator types and their rules.

    \b
    Examples:
      autoshard ops
      autoshard ops MatMul
    """
    from autoshard_cli.ops import catalogue
    from autoshard_cli.ops.library import lookup
    from autoshard_cli.report.reference import operator_report, operators_report

    one = None if name is None else lookup(name, {})
    rows = [catalogue.row(one, example) for example in one.examples] if one else catalogue.rows()
    data = {"format_version": 1, "operators": rows}
    Destination.of(output, format).show(data, lambda: operator_report(one, rows) if one else operators_report(rows))


def topologies(format: Format = None, output: Output = None) -> None:
    """List the device presets for --topology.

    \b
    Examples:
      autoshard topologies
      autoshard topologies --format json    # with latencies and sources
    """
    from autoshard_cli.readers.topology_file import presets
    from autoshard_cli.report.reference import preset_entry, presets_report

    entries = [preset_entry(name, preset) for name, preset in presets().items()]
    Destination.of(output, format).show({"format_version": 1, "presets": entries}, lambda: presets_report(entries))


def schema(
    kind: Annotated[
        str, typer.Argument(metavar="|".join(_SCHEMAS), help="The kind of file.", autocompletion=lambda: list(_SCHEMAS))
    ],
    output: Output = None,
) -> None:
    """Print the JSON Schema of a kind of file, for editors.

    \b
    Examples:
      autoshard schema graph -o graph.schema.json
    """
    import json

    from autoshard_cli.api.arguments import options_file
    from autoshard_cli.plan.schema import Plan
    from autoshard_cli.readers.schemas import file_schema, graph_schema, topology_schema

    if kind.casefold() not in _SCHEMAS:
        raise InputError(f"no schema is named {kind!r}", did_you_mean(kind, _SCHEMAS) or f"Use {', '.join(_SCHEMAS)}.")
    makers = (graph_schema, topology_schema, lambda: file_schema(options_file()), lambda: file_schema(Plan))
    found = makers[_SCHEMAS.index(kind.casefold())]()
    Destination.of(output, "json").write(json.dumps(found, indent=2) + "\n")
