"""The commands that need no model: `diff`, and the reference."""

from pathlib import Path
from typing import Annotated

import typer

from autoshard_cli.cli.flags import Format, Output
from autoshard_cli.cli.output import Destination
from autoshard_cli.errors import InputError, did_you_mean

_SCHEMAS = {
    "graph": "autoshard_cli.readers.graph_format:GraphFile",
    "topology": "autoshard_cli.readers.topology_format:TopologyFile",
    "options": "autoshard_cli.api.request:OptionsFile",
    "plan": "autoshard_cli.plan.schema:Plan",
}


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
    from autoshard_cli.plan.saved import read_plan
    from autoshard_cli.report.diff import compare, difference_report

    destination = Destination.of(output, format, old, new)
    plans = read_plan(Path(old)), read_plan(Path(new))
    difference = compare(*plans)
    destination.show({"format_version": 1, **vars(difference)}, lambda: difference_report(difference, *plans))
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
    from autoshard_cli.ops.library import lookup
    from autoshard_cli.ops.registry import BUILT_IN
    from autoshard_cli.report.reference import operator_entry, operator_report, operators_report

    entries = list(map(operator_entry, BUILT_IN.values() if name is None else [lookup(name, {})]))
    data = {"format_version": 1, "operators": entries}
    Destination.of(output, format).show(
        data, lambda: operator_report(entries[0]) if name else operators_report(entries)
    )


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
    from pkgutil import resolve_name

    if kind.casefold() not in _SCHEMAS:
        raise InputError(f"no schema is named {kind!r}", did_you_mean(kind, _SCHEMAS) or f"Use {', '.join(_SCHEMAS)}.")
    found = resolve_name(_SCHEMAS[kind.casefold()]).model_json_schema()
    text = json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **found}, indent=2)
    Destination.of(output, "json").write(text + "\n")
