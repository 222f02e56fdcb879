"""Generated source. A user's text enters it only through `literal` and `quoted`, so it stays data."""

import ast
import math
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from autoshard_cli.cluster.topology import devices_in_a_server
from autoshard_cli.figures import counted, duration, size
from autoshard_cli.plan.schema import Plan

TEMPLATES = Path(__file__).parent / "templates"
_WIDTH = 120
_USUAL_WIDTH = 88  # beyond which linters, as they come, break an import into lines
_INDENT = "    "
_TEXT_WIDTH = 72


class CallSource(NamedTuple):
    """A call of one of the generated module's own names."""

    function: str
    arguments: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()


def call(function: str, /, *arguments: Any, **keywords: Any) -> CallSource:
    """Keywords that are empty or false are left to their defaults."""
    return CallSource(function, arguments, tuple((name, value) for name, value in keywords.items() if value))


def quoted(text: str) -> str:
    """On one line and in ASCII, as a Python string. It is also safe in a comment below the second line."""
    return '"' + text.encode("unicode_escape").decode().replace('"', '\\"') + '"'


def _parts(value: Any) -> tuple[str, list[tuple[str, Any]], str] | None:
    """A container's opening, its items with what precedes each, and its closing."""
    match value:
        case CallSource():
            keywords = [(f"{name}=", each) for name, each in value.keywords]
            return f"{value.function}(", [("", each) for each in value.arguments] + keywords, ")"
        case dict():
            return "{", [(f"{_flat(key)}: ", each) for key, each in value.items()], "}"
        case list():
            return "[", [("", each) for each in value], "]"
        case tuple():
            return "(", [("", each) for each in value], ",)" if len(value) == 1 else ")"
    return None


def _flat(value: Any) -> str:
    if parts := _parts(value):
        return parts[0] + ", ".join(before + _flat(each) for before, each in parts[1]) + parts[2]
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return quoted(value) if isinstance(value, str) else repr(value)


def literal(value: Any, depth: int = 0, taken: int = 30) -> str:
    """An expression that fits the line, of which `taken` columns are in use. A table gets a line for each row."""
    text, parts = _flat(value), _parts(value)
    is_table = depth == 0 and isinstance(value, dict | list) and value
    if not parts or (taken + len(text) < _WIDTH and not is_table):
        return text
    indent = _INDENT * (depth + 1)
    lines: list[str] = []
    fills = not is_table and all(isinstance(each, int | float) for _, each in parts[1])
    for before, each in parts[1]:
        item = before + literal(each, depth + 1, len(indent + before)) + ","
        if fills and lines and len(lines[-1]) + len(item) < _WIDTH:
            lines[-1] += " " + item
        else:
            lines.append(indent + item)
    return "\n".join([parts[0], *lines, _INDENT * depth + parts[2][-1]])


@cache
def _parsed(module: str) -> tuple[list[str], ast.Module]:
    """A module of this folder, such as "torch/checks". It is read, since importing it would need its framework."""
    text = (Path(__file__).parent / f"{module}.py").read_text()
    return text.splitlines(), ast.parse(text)


def _imports(module: str) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in _parsed(module)[1].body if isinstance(node, ast.Import | ast.ImportFrom)]


def copied(*modules: str) -> str:
    """All of each module after its imports, under its docstring as a heading. Their names must not collide."""
    parts = []
    for module in modules:
        lines, tree = _parsed(module)
        code = "\n".join(lines[_imports(module)[-1].end_lineno :]).strip()
        parts.append(f"# ---- {ast.get_docstring(tree)}\n\n\n{code}")
    return "\n\n\n".join(parts)


def merged_imports(modules: Iterable[str], more: str = "") -> str:
    """What the modules and the statements in `more` import, apart from each other, in isort's order."""
    whole: set[tuple[str, str]] = set()
    names: dict[str, set[str]] = defaultdict(set)
    for node in [*(node for module in modules for node in _imports(module)), *ast.parse(more).body]:
        if isinstance(node, ast.Import):
            whole |= {(alias.name, f"import {ast.unparse(alias)}") for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.module.startswith("autoshard_cli"):
            names[node.module] |= {ast.unparse(alias) for alias in node.names}
    statements = sorted(whole)
    for source, each in sorted(names.items()):
        ordered = sorted(each, key=lambda name: (not name.isupper(), not name[0].isupper(), name.lower()))
        line = f"from {source} import {', '.join(ordered)}"
        if len(line) > _USUAL_WIDTH:
            line = "\n".join([f"from {source} import (", *(f"{_INDENT}{name}," for name in ordered), ")"])
        statements.append((source, line))
    standard = [line for source, line in statements if source.partition(".")[0] in sys.stdlib_module_names]
    return "\n".join([*standard, "", *(line for _, line in statements if line not in standard)])


def table_keys(module: str) -> list[str]:
    """The keys of the dictionary with which a module ends."""
    table = _parsed(module)[1].body[-1]
    assert isinstance(table, ast.AnnAssign) and isinstance(table.value, ast.Dict)
    return [str(key.value) for key in table.value.keys if isinstance(key, ast.Constant)]


def _torchrun(plan: Plan) -> dict[str, str]:
    """The command up to its script, and where to run it. Ranks fill the servers in order, as they were costed."""
    server = devices_in_a_server(plan.hardware.levels[0][1] if plan.hardware.levels else 1)
    if plan.devices <= server:
        return {"where": "on one server", "command": f"torchrun --nproc-per-node {plan.devices}"}
    full, rest = divmod(plan.devices, server)
    servers, processes = (full + 1, f"$((NODE_RANK < {full} ? {server} : {rest}))") if rest else (full, str(server))
    return {
        "where": f"on each of {servers:,} servers, with NODE_RANK from 0 and the first as MASTER_ADDR",
        "command": f"torchrun --nnodes {servers} --nproc-per-node {processes} \\\n"
        f'{2 * _INDENT}--node-rank "${{NODE_RANK:?}}" --master-addr "${{MASTER_ADDR:?}}"',
    }


def render(template: str, plan: Plan, **values: Any) -> str:
    import jinja2  # planning alone needs no template

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["literal"] = literal
    hardware = f"{counted(plan.devices, 'device')} of {quoted(plan.hardware.topology[:_TEXT_WIDTH])}"
    cost = f"{duration(plan.cost.step_seconds)} a step, {size(plan.cost.memory_bytes)} on the fullest device"
    # Python takes "coding: NAME" in a comment on the first two lines for the file's encoding, so no name stands there.
    model = quoted(plan.model.name[:_TEXT_WIDTH])
    header = f"# Written by autoshard.\n# Estimated: {cost}.\n# For {model},\n# on {hardware}."
    return environment.get_template(template).render(plan=plan, header=header, torchrun=_torchrun(plan), **values)
