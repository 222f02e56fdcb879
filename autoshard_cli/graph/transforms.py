"""Rewrites of a graph that a way of running it implies. The search and the verifier see only their result."""

from collections.abc import Mapping
from functools import cache

from msgspec.structs import replace

from autoshard_cli.errors import InputError
from autoshard_cli.graph.model import Graph
from autoshard_cli.graph.structure import structure_of
from autoshard_cli.ops.registry import Family
from autoshard_cli.ops.rule import Role, Rule


def without_loss(graph: Graph) -> Graph:
    """The result is what the first loss would have read, and all that only the losses need is dropped."""
    result = next((op.inputs[0] for op in graph.ops if op.definition.family is Family.LOSS), None)
    if result is None:
        return graph
    needed = {result, *(name for name in graph.parameters if not graph.consumers[name])}
    ops = []
    for op in reversed(graph.ops):
        if not needed.isdisjoint(op.outputs):
            needed.update(op.inputs + op.outputs)
            ops.append(op)
    return replace(
        graph,
        tensors={name: tensor for name, tensor in graph.tensors.items() if name in needed},
        inputs=tuple(name for name in graph.inputs if name in needed),
        parameters={name: parameter for name, parameter in graph.parameters.items() if name in needed},
        ops=tuple(reversed(ops)),
        outputs=(result,),
        loss=None,
    )


def retyped(graph: Graph, dtype: str) -> Graph:
    """With `dtype` wherever the graph has its own float type."""
    if dtype == graph.dtype:
        return graph

    def swap(given: object) -> object:
        return dtype if given == graph.dtype else given

    @cache
    def rule_of(rule: Rule) -> Rule:
        exchanges = tuple(each._replace(dtype=dtype) if each.dtype == graph.dtype else each for each in rule.exchanges)
        return replace(rule, dtypes=tuple(str(swap(each)) for each in rule.dtypes), exchanges=exchanges)

    ops = [replace(op, rule=rule_of(op.rule), attrs={k: swap(v) for k, v in op.attrs.items()}) for op in graph.ops]
    tensors = {name: replace(each, dtype=str(swap(each.dtype))) for name, each in graph.tensors.items()}
    return replace(graph, dtype=dtype, tensors=tensors, ops=tuple(ops))


def with_fp8_products(graph: Graph) -> Graph:
    """The layers' products with a weight run in 8 bits. Routers, the head, attention and all else keep their type."""
    structure = structure_of(graph)

    @cache
    def narrowed(rule: Rule) -> Rule:
        assert rule.work
        return replace(rule, work=rule.work._replace(dtype="float8"))

    ops = list(graph.ops)
    for at in structure.layer_products:
        # One score for each token, such as the gate of a shared expert, routes too.
        is_gate = at not in structure.model_axes.roles and ops[at].rule.output_shapes[0][-1:] == (1,)
        if at not in structure.mixers and not is_gate:
            ops[at] = replace(ops[at], rule=narrowed(ops[at].rule))
    return replace(graph, ops=tuple(ops))


def padded(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """With each axis that `sizes` names by its role grown to that size."""
    for role, size in sizes.items():
        if role != Role.VOCABULARY:
            raise InputError(f"only the vocabulary can be padded, not {role!r}")
        axes = structure_of(graph).model_axes
        if axes.vocabulary is None or not axes.vocabulary <= size <= 2 * axes.vocabulary + 2**16:
            raise InputError(f"the vocabulary cannot be padded to {size:,}")
        reach = {at: axes.factors[at][0] for at, each in axes.roles.items() if each is Role.VOCABULARY}
        graph = _resized(graph, reach, size)
    return graph


def _resized(graph: Graph, factors: Mapping[int, int], size: int) -> Graph:
    """A kernel takes its sizes from its rule, so the attributes stay as they are."""
    ops, tensors = list(graph.ops), dict(graph.tensors)
    for at, factor in factors.items():
        op = ops[at]
        grown = tuple(each._replace(size=size) if f == factor else each for f, each in enumerate(op.rule.factors))
        rule = replace(op.rule, factors=grown)
        ops[at] = replace(op, rule=rule)
        for name, dims in zip(op.inputs + op.outputs, rule.inputs + rule.outputs, strict=True):
            tensors[name] = replace(tensors[name], shape=rule.shape(dims))
    changed = {name for name, tensor in tensors.items() if tensor.shape != graph.tensors[name].shape}
    for op in ops:
        if not changed.isdisjoint(op.inputs + op.outputs):
            for name, dims in zip(op.inputs + op.outputs, op.rule.inputs + op.rule.outputs, strict=True):
                if op.rule.shape(dims) != tensors[name].shape:
                    raise InputError(f"operator {op.name!r} depends on the size of an axis that must be padded")
    return replace(graph, ops=tuple(ops), tensors=tensors)
