"""Make a program smaller in ways that can be stated exactly: fewer passes, fewer layers, shorter axes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any

from autoshard_cli.graph.model import Graph, Op
from autoshard_cli.plan.schema import Plan
from autoshard_cli.verify.program import Axis, Program, count


def with_passes(program: Program, passes: int) -> Program:
    devices = len(program.ranks)
    return replace(_mapped(program, lambda a: Axis(devices, passes) if a.stride == devices else a), passes=passes)


def finest_axes(program: Program) -> list[Axis]:
    """The axes of which all the program's are made, minor first. Empty if its device matrices do not nest."""
    edges = {1, len(program.ranks)}

    def note(axis: Axis) -> Axis:
        if axis.stride < len(program.ranks):
            edges.update((axis.stride, axis.stride * axis.size))
        return axis

    _mapped(program, note)
    if any(high % low for low, high in pairwise(sorted(edges))):
        return []
    return [Axis(low, high // low) for low, high in pairwise(sorted(edges))]


def with_axes(graph: Graph, program: Program, sizes: Mapping[Axis, int]) -> Program:
    """The program with each of its finest axes, minor first, cut down to its first few devices."""
    edges, ranks = {1: 1}, [0]
    for axis, size in sizes.items():
        edges[axis.stride * axis.size] = edges[axis.stride] * size
        ranks = [place * axis.stride + rank for place in range(size) for rank in ranks]
    edges[program.lanes] = len(ranks) * program.passes
    smaller = _mapped(program, lambda a: Axis(edges[a.stride], edges[a.stride * a.size] // edges[a.stride]))
    smaller = replace(smaller, ranks=tuple(ranks))
    if program.divisor is None:
        return smaller
    # Each remaining copy of the loss stands for those that went, so the plan's own divisor is still what is tested.
    return replace(smaller, divisor=program.divisor * _loss_copies(graph, smaller) / _loss_copies(graph, program))


def _loss_copies(graph: Graph, program: Program) -> int:
    position, slot = graph.producers[graph.objective]
    layout = program.tasks[graph.ops[position].name].outputs[slot].layout
    return program.lanes // (prod(layout.cuts) * count(layout.partial))


def _mapped(program: Program, change: Callable[[Axis], Axis]) -> Program:
    def visit(part: Any) -> Any:
        if isinstance(part, Axis):
            return change(part)
        if isinstance(part, dict):
            return {key: visit(each) for key, each in part.items()}
        if isinstance(part, tuple) and part:
            return getattr(part, "_make", tuple)(map(visit, part))
        return part

    return replace(program, tasks=visit(program.tasks), sources=visit(program.sources))


def without_repeats(graph: Graph, program: Program, plan: Plan) -> tuple[Graph, Program, int, int]:
    """Leave out each layer whose operators, wiring, layouts and steps all equal those of the layer before it.

    Also says how many layers remain, and how many there were.
    """
    layers: dict[tuple[int, int], list[Op]] = defaultdict(list)
    for op, planned in zip(graph.ops, plan.ops, strict=True):
        if planned.layer and not planned.constant:
            layers[planned.layer[:2]].append(op)
    signatures = {
        (run, copy): _signature(graph, program, ops, layers.get((run, copy - 1), []))
        for (run, copy), ops in layers.items()
    }
    repeats = [(run, copy) for run, copy in layers if signatures[run, copy] == signatures.get((run, copy - 1))]
    alias: dict[str, str] = {}
    for run, copy in repeats:
        for op, earlier in zip(layers[run, copy], layers[run, copy - 1], strict=True):
            alias.update((new, alias.get(old, old)) for new, old in zip(op.outputs, earlier.outputs, strict=True))

    def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(alias.get(name, name) for name in names)

    ops = tuple(replace(op, inputs=renamed(op.inputs)) for op in graph.ops if op.outputs[0] not in alias)
    used = {name for op in ops for name in op.inputs + op.outputs}
    smaller = replace(
        graph,
        tensors={name: tensor for name, tensor in graph.tensors.items() if name in used},
        inputs=tuple(name for name in graph.inputs if name in used),
        parameters={name: parameter for name, parameter in graph.parameters.items() if name in used},
        ops=ops,
        outputs=tuple(dict.fromkeys(renamed(graph.outputs))),
        loss=graph.loss and alias.get(graph.loss, graph.loss),
    )
    tasks = {op.name: program.tasks[op.name] for op in ops}
    sources = {name: source for name, source in program.sources.items() if name in used}
    return smaller, replace(program, tasks=tasks, sources=sources), len(layers) - len(repeats), len(layers)


def _signature(graph: Graph, program: Program, ops: list[Op], previous: list[Op]) -> Hashable:
    """All that a layer computes and moves, without its names and its stage."""
    places = {
        name: (back, place, slot)
        for back, layer in enumerate((ops, previous))
        for place, op in enumerate(layer)
        for slot, name in enumerate(op.outputs)
    }

    def origin(name: str, stage: int) -> Hashable:
        if name in places:
            return places[name]
        if name in graph.producers:
            position, slot = graph.producers[name]
            task = program.tasks[graph.ops[position].name]
            return task.outputs[slot] if task.constant else name
        if name not in graph.parameters:
            return name
        source = program.sources[name]
        if len(source.gathers) > 1 or any(graph.ops[at] not in ops for at, _ in graph.consumers[name]):
            return name, stage
        syncs = tuple(sync.move for sync in source.syncs)
        return source.layout, *source.gathers.values(), source.shared, syncs, name in graph.differentiated

    tasks = [program.tasks[op.name] for op in ops]
    return tuple(
        (op.rule, task._replace(stage=0), tuple(origin(name, task.stage) for name in op.inputs))
        for op, task in zip(ops, tasks, strict=True)
    )
