"""Read a graph file."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from autoshard_cli.errors import InputError, Location, did_you_mean
from autoshard_cli.graph.builder import GraphBuilder
from autoshard_cli.graph.model import Graph
from autoshard_cli.ops.declared import declare
from autoshard_cli.ops.dtypes import parse_float_dtype
from autoshard_cli.ops.registry import Definition
from autoshard_cli.readers import limits
from autoshard_cli.readers.document import Document
from autoshard_cli.readers.expressions import evaluate_number, evaluate_size, names_in
from autoshard_cli.readers.graph_expansion import Expansion
from autoshard_cli.readers.graph_format import GraphFile
from autoshard_cli.readers.graph_scopes import CheckedScope, ScopeChecker
from autoshard_cli.readers.ordering import dependency_order, describe_cycle


def read_graph(document: Document, dims: Mapping[str, int], dtype: str | None) -> Graph:
    """`dims` and `dtype` override the file's."""
    file = document.validate(GraphFile)
    sizes = _solve_dims(document, file, dims)
    name = file.name or Path(document.file).stem.strip("<>")
    builder = GraphBuilder(name, dtype or _file_dtype(document, file), _declared(document, file, sizes))
    checker = ScopeChecker(document, file, sizes, builder.declared, dtype)
    top = checker.check(file, ())
    blocks = {name: checker.check(block, ("blocks", name)) for name, block in file.blocks.items()}
    _check_expanded_size(document, top, blocks)

    expansion = Expansion(document, builder, top, {name: (file.blocks[name], blocks[name]) for name in blocks})
    expansion.expand(expansion.top)
    loss = file.loss and expansion.resolve(expansion.top, file.loss, ("loss",))
    outputs = [expansion.resolve(expansion.top, name, ("outputs", slot)) for slot, name in enumerate(file.outputs)]
    for at, result in [(("loss",), loss), *((("outputs", slot), name) for slot, name in enumerate(outputs))]:
        if result in builder.parameters or result in builder.inputs:
            document.report(
                f"{result!r} cannot be a result, because no operator computes it", None, document.where(*at)
            )
    if not builder.ops and not document.problems:
        document.report("the graph has no operators", None, document.where("ops"))
    document.raise_problems()
    return builder.finish(loss, list(dict.fromkeys(filter(None, outputs))), sizes, file.notes)


def _file_dtype(document: Document, file: GraphFile) -> str:
    try:
        return parse_float_dtype(file.dtype)
    except InputError as error:
        document.report_error(error, document.where("dtype"))
        return "float32"


def _declared(document: Document, file: GraphFile, dims: Mapping[str, int]) -> list[Definition]:
    definitions = []
    for name, entry in file.rules.items():
        try:
            sizes = {factor: evaluate_size(size, dims) for factor, size in entry.sizes.items()}
            flops = evaluate_number(str(entry.flops), dims)
            definition = declare(name, entry.rule, like=entry.like, flops=flops, sizes=sizes, dtypes=entry.dtypes)
            definitions.append(replace(definition, opaque=entry.opaque))
        except InputError as error:
            document.report_error(error, document.where("rules", name))
    if len(definitions) < len(file.rules):
        document.raise_problems()
    return definitions


def _solve_dims(document: Document, file: GraphFile, overrides: Mapping[str, int]) -> dict[str, int]:
    for name in overrides:
        if name not in file.dims:
            listed = f"It has {', '.join(map(repr, file.dims))}." if file.dims else "Name it under 'dims' first."
            cause = f"--dim {name}: the model has no such dimension"
            document.report(cause, did_you_mean(name, file.dims) or listed, Location(document.file))
    given = {name: overrides.get(name, size) for name, size in file.dims.items()}
    needs = {
        name: [each for each in (size, *names_in(size)) if each in given] if isinstance(size, str) else []
        for name, size in given.items()
    }
    order, cycles = dependency_order(needs)
    for cycle in cycles:
        cause = f"dimensions form a cycle: {describe_cycle(cycle)}"
        document.report(cause, "Give one of them a number.", document.where("dims", cycle[0]))
    sizes = dict.fromkeys(given, 0)  # 0 until known
    for name in order:
        try:
            if all(sizes[each] for each in needs[name]):
                sizes[name] = evaluate_size(given[name], sizes)
        except InputError as error:
            flagged = name in overrides
            subject = f"--dim {name}" if flagged else f"dimension {name!r}"
            document.report_error(error, None if flagged else document.where("dims", name), subject)
    if not all(sizes.values()):
        document.raise_problems()
    return sizes


def _check_expanded_size(document: Document, top: CheckedScope, blocks: Mapping[str, CheckedScope]) -> None:
    """Count before expanding, so that a few nested repeats cannot take the machine."""
    uses = {
        name: [used for each in scope.steps if (used := each.step.block or "") in blocks]
        for name, scope in blocks.items()
    }
    order, cycles = dependency_order(uses)
    for cycle in cycles:
        cause = f"blocks form a cycle: {describe_cycle(cycle)}"
        document.report(cause, "A block cannot contain itself.", document.where("blocks", cycle[0], key=True))
        document.raise_problems()
    bounds = {
        "operators": limits.OPERATORS,
        "parameters": limits.OPERATORS,
        "copies of blocks": limits.OPERATORS,
        "inputs and attribute values": limits.OPERANDS,
    }
    totals: dict[str | None, list[int]] = {}
    depths: dict[str | None, int] = {}
    for name, scope in [*((name, blocks[name]) for name in order), (None, top)]:
        total, depths[name] = [0, len(scope.sources), 1, len(scope.owners) + scope.outputs], 0
        for each in (each for each in scope.steps if not each.broken):
            inner = [1, 0, 0, len(each.step.inputs) + len(repr(each.attrs)) // 16]
            if each.step.block:
                inner, depths[name] = totals[each.step.block], max(depths[name], depths[each.step.block] + 1)
            total = [so_far + each.copies * more for so_far, more in zip(total, inner, strict=True)]
            passed = [f"{most:,} {what}" for (what, most), n in zip(bounds.items(), total, strict=True) if n > most]
            if depths[name] > limits.BLOCK_NESTING:
                passed.append(f"{limits.BLOCK_NESTING} levels of blocks")
            if passed:
                document.report(f"with blocks expanded, the graph is past the limit of {passed[0]}", None, each.where)
                document.raise_problems()
        totals[name] = total
