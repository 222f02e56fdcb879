"""Make an executable smaller in ways that can be stated exactly: fewer passes and shorter axes."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from math import prod
from typing import Any

from msgspec.structs import replace

from autoshard_cli.graph.model import Graph
from autoshard_cli.verify.executable import Executable, WorkerAxis, count


def with_passes(executable: Executable, passes: int) -> Executable:
    devices = len(executable.ranks)
    return replace(
        _mapped(executable, lambda a: WorkerAxis(devices, passes) if a.stride == devices else a), passes=passes
    )


def finest_axes(executable: Executable) -> list[WorkerAxis]:
    """The axes of which all the executable's are made, minor first. Empty if its device matrices do not nest."""
    edges = {1, len(executable.ranks)}

    def note(axis: WorkerAxis) -> WorkerAxis:
        if axis.stride < len(executable.ranks):
            edges.update((axis.stride, axis.stride * axis.size))
        return axis

    _mapped(executable, note)
    if any(high % low for low, high in pairwise(sorted(edges))):
        return []
    return [WorkerAxis(low, high // low) for low, high in pairwise(sorted(edges))]


def with_axes(graph: Graph, executable: Executable, sizes: Mapping[WorkerAxis, int]) -> Executable:
    """The executable with each of its finest axes, minor first, cut down to its first few devices."""
    edges, ranks = {1: 1}, [0]
    for axis, size in sizes.items():
        edges[axis.stride * axis.size] = edges[axis.stride] * size
        ranks = [place * axis.stride + rank for place in range(size) for rank in ranks]
    edges[executable.workers] = len(ranks) * executable.passes
    smaller = _mapped(executable, lambda a: WorkerAxis(edges[a.stride], edges[a.stride * a.size] // edges[a.stride]))
    smaller = replace(smaller, ranks=tuple(ranks))
    if executable.divisor is None:
        return smaller
    # Each remaining copy of the loss stands for those that went, so the plan's own divisor is still what is tested.
    return replace(smaller, divisor=executable.divisor * _loss_copies(graph, smaller) / _loss_copies(graph, executable))


def _loss_copies(graph: Graph, executable: Executable) -> int:
    position, slot = graph.producers[graph.objective]
    layout = executable.instructions[graph.ops[position].name].outputs[slot].layout
    return executable.workers // (prod(layout.cuts) * count(layout.partial))


def _mapped(executable: Executable, change: Callable[[WorkerAxis], WorkerAxis]) -> Executable:
    def visit(part: Any) -> Any:
        if isinstance(part, WorkerAxis):
            return change(part)
        if isinstance(part, dict):
            return {key: visit(each) for key, each in part.items()}
        if isinstance(part, tuple) and part:
            return getattr(part, "_make", tuple)(map(visit, part))
        return part

    return replace(executable, instructions=visit(executable.instructions), leaves=visit(executable.leaves))
