"""Trace the batch and the sequence through the rules, since exported graphs do not name them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from autoshard_cli.graph.model import Graph, Tensor
from autoshard_cli.ops.rule import Cut, Dims, Role, Rule

Spot = tuple[int, int]
"""A dimension or a factor, and the stride of the traced axis within it."""

Crossing = tuple[int, list[tuple[int, Spot]]]
"""The factor that holds the axis, and the operator's ports that have it, each with where it lies."""


class Trace(NamedTuple):
    size: int  # of the part that was followed: all of the input's dimension, unless a reshape splits that
    extent: int  # of the input's dimension
    dims: Mapping[str, int]  # the dimension of each tensor that carries the axis
    factors: Mapping[int, int]  # the factor that carries it, by operator position


def trace_axis(graph: Graph, name: str, position: int) -> Trace:
    """Follow the input dimension called `name`, or else dimension `position` of the first input, both ways."""
    inputs = [graph.tensors[each] for each in graph.inputs if graph.consumers[each]]
    seeds = [(tensor, tensor.dim_names.index(name)) for tensor in inputs if name in tensor.dim_names]
    seeds = seeds or [(tensor, position) for tensor in inputs[:1] if position < len(tensor.shape)]
    return _trace(graph, seeds)


def trace_experts(graph: Graph) -> Trace:
    """Follow the experts from the operators that route tokens to them."""
    routed = {rule: rule.with_role(Role.EXPERTS) for rule in {op.rule for op in graph.ops}}
    seeds = [
        (graph.tensors[name], dims.index((factor,)))
        for op in graph.ops
        for factor in routed[op.rule]
        for name, dims in zip(op.inputs + op.outputs, op.rule.ports, strict=True)
        if (factor,) in dims
    ]
    return _trace(graph, seeds)


def follow_into_blocks(graph: Graph, trace: Trace, positions: Iterable[int]) -> Trace:
    """Go on through operators that hold the axis in whole blocks, as experts hold tokens routed together."""
    dims, factors = dict(trace.dims), dict(trace.factors)
    for at in sorted(positions):
        op = graph.ops[at]
        held = [each[dims[name]] for name, each in zip(op.inputs, op.rule.inputs, strict=True) if name in dims]
        if at in factors or not held or not held[0] or op.rule.factors[held[0][0]].cut is Cut.WHOLE:
            continue
        factors[at] = held[0][0]
        for name, each in zip(op.outputs, op.rule.outputs, strict=True):
            if spot := _find(op.rule, each, factors[at], 1):
                dims[name] = spot[0]
    return Trace(trace.size, trace.extent, dims, factors)


def _trace(graph: Graph, seeds: Sequence[tuple[Tensor, int]], size: int | None = None) -> Trace:
    """Follow the major `size` parts of the seeds' dimension."""
    if not seeds:
        return Trace(1, 1, {}, {})
    whole = seeds[0][0].shape[seeds[0][1]]
    size = size or whole
    spots: dict[str, Spot] = {tensor.name: (dim, whole // size) for tensor, dim in seeds}
    factors: dict[int, int] = {}
    cross = cache(_cross)
    crossed: set[tuple[int, int]] = set()
    queue = list(spots)
    for tensor in queue:
        for at, port in graph.ports[tensor]:
            op = graph.ops[at]
            crossing = cross(op.rule, port, spots[tensor], size)
            if crossing is None:
                continue
            if isinstance(crossing, int):
                return _trace(graph, seeds, crossing)
            factor, held = crossing
            if (at, factor) in crossed:
                continue
            crossed.add((at, factor))
            # In attention both queries and keys carry the sequence: the first factor, the queries', stands for it.
            if factor <= factors.get(at, factor):
                factors[at] = factor
            names = op.inputs + op.outputs
            for other, spot in held:
                if names[other] not in spots:
                    spots[names[other]] = spot
                    queue.append(names[other])
    return Trace(size, whole, {tensor: dim for tensor, (dim, _) in spots.items()}, factors)


def _cross(rule: Rule, port: int, spot: Spot, size: int) -> Crossing | int | None:
    """Where a reshape splits the axis, as tokens into samples and positions, the size of its major part instead."""
    dim, stride = spot
    for factor in reversed(rule.ports[port][dim]):
        extent = rule.factors[factor].size
        if stride * size <= extent:
            return factor, [
                (at, found) for at, dims in enumerate(rule.ports) if (found := _find(rule, dims, factor, stride))
            ]
        if stride % extent:
            major, left = divmod(stride * size, extent)
            return None if left or extent % stride or rule.factors[factor].cut is Cut.WHOLE else major
        stride //= extent
    return None


def _find(rule: Rule, dims: Dims, factor: int, stride: int) -> Spot | None:
    for dim, members in enumerate(dims):
        if factor in members:
            return dim, stride * prod(rule.factors[minor].size for minor in members[members.index(factor) + 1 :])
    return None


def microbatch_obstacle(graph: Graph, batch: Trace) -> str | None:
    """Why passes over parts of the batch would not add up to one pass over all of it; None if they would."""
    if not batch.factors:
        return "the graph has no batch dimension"
    if weights := [name for name in graph.parameters if name in batch.dims]:
        return f"parameter {weights[0]!r} has a batch dimension"
    summed: set[str] = set()  # of these, each pass computes one term
    keeps_apart = cache(_keeps_samples_apart)
    for position, op in enumerate(graph.ops):
        rule, factor = op.rule, batch.factors.get(position)
        if not summed.isdisjoint(op.inputs):
            if not (rule.linear and summed.issuperset(op.inputs)):
                return f"operator {op.name!r} needs a sum over the whole batch"
            summed.update(op.outputs)
            continue
        if not keeps_apart(rule, factor, *map(batch.dims.get, op.inputs + op.outputs)):
            return f"operator {op.name!r} mixes samples"
        if factor is None:
            continue
        cut = rule.factors[factor].cut
        dropped = [name for name in op.outputs if name not in batch.dims]
        if cut is Cut.SUM or (cut is Cut.EXCHANGE and rule.linear):
            summed.update(dropped)
        elif cut is not Cut.FREE:
            return f"operator {op.name!r} mixes samples"
    if graph.objective not in summed and graph.objective not in batch.dims:
        return "the loss does not depend on the batch"
    return None


def _keeps_samples_apart(rule: Rule, factor: int | None, *batch_dims: int | None) -> bool:
    """`factor` leads the batch's dimension in each tensor that has one, and is nowhere else."""
    for dims, batch_dim in zip(rule.ports, batch_dims, strict=True):
        carried = [(dim, members[0]) for dim, members in enumerate(dims) if factor in members]
        if carried != ([] if batch_dim is None else [(batch_dim, factor)]):
            return False
    return True
