"""Find the axes that tensor parallelism cuts: heads, the widths of MLPs, and the vocabulary.

Each is followed from where it is plain to see, through every dimension that it leads, until products contract it.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cache

from msgspec import Struct, field

from autoshard_cli.graph.model import Graph
from autoshard_cli.ops.rule import Cut, Role, Rule

Reach = dict[int, int]
"""The factor that carries an axis, by operator position."""


class ModelAxes(Struct):
    factors: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by operator position, major first
    roles: dict[int, Role] = field(default_factory=dict)
    vocabulary: int | None = None  # its size


def find_model_axes(
    graph: Graph, weights: Set[str], mixers: Mapping[int, tuple[int, ...]], taken: Sequence[Mapping[int, int]]
) -> ModelAxes:
    """`taken` has the factors that already have a role, such as the batch."""
    found, with_minors = ModelAxes(), cache(_with_minors)

    def adopt(reach: Reach, role: Role) -> None:
        for at, factor in reach.items():
            if at not in found.factors:
                found.factors[at], found.roles[at] = with_minors(graph.ops[at].rule, factor), role

    def follow(seeds: Iterable[tuple[int, int]]) -> Reach:
        return _flood(graph, seeds, taken)

    for at, heads in mixers.items():
        found.factors[at], found.roles[at] = heads, Role.HEADS
    adopt(follow((at, factor) for at, heads in mixers.items() for factor in heads[:1]), Role.HEADS)

    products = [at for at, op in enumerate(graph.ops) if op.rule.work and not weights.isdisjoint(op.inputs)]
    tables = [at for at, op in enumerate(graph.ops) if op.rule.lookup and op.inputs[0] in weights]
    tables = [at for at in tables if len(graph.ops[at].rule.inputs[0]) > 1 and graph.ops[at].rule.inputs[0][0]]
    if mixers and tables:
        # Tables of positions and token types stay whole.
        words = _word_table(graph, tables)
        found.vocabulary = graph.tensors[graph.ops[words].inputs[0]].shape[0]
        heads_of_model = [
            (at, factor)
            for at in products[-1:]
            for factor in _produced(graph, at, weights, taken)
            if graph.ops[at].rule.factors[factor].size == found.vocabulary
        ]
        adopt(follow([(words, graph.ops[words].rule.inputs[0][0][0]), *heads_of_model]), Role.VOCABULARY)
    elif tables:
        adopt(follow((at, graph.ops[at].rule.inputs[0][0][0]) for at in tables), Role.VOCABULARY)

    is_product, hidden = set(products), set[tuple[int, int]]()
    for at in products:
        for factor in () if at in found.factors else _produced(graph, at, weights, taken):
            if at in found.factors or (at, factor) in hidden:
                continue
            reach = follow([(at, factor)])
            if _is_width(graph, reach, is_product, weights) and found.factors.keys().isdisjoint(reach):
                adopt(reach, Role.WIDTH)
                continue
            hidden.update(reach.items())
            if not mixers:  # with no transformer's layout to keep to, a product is at least cut along its outputs
                adopt({at: factor}, Role.WIDTH)
    return found


def _word_table(graph: Graph, tables: Sequence[int]) -> int:
    """The lookup that reads the model's first input, or else the one with the most rows."""

    def rank(at: int) -> tuple[bool, int]:
        op = graph.ops[at]
        return not set(graph.inputs[:1]).isdisjoint(op.inputs), graph.tensors[op.inputs[0]].shape[0]

    return max(tables, key=rank)


def _produced(graph: Graph, at: int, weights: Set[str], taken: Sequence[Mapping[int, int]]) -> list[int]:
    """The factors that a product's weight gives to its output, the longest first."""
    op = graph.ops[at]
    rule, others = op.rule, [each.get(at) for each in taken]
    of_weights = {
        f for name, dims in zip(op.inputs, rule.inputs, strict=True) if name in weights for d in dims for f in d
    }
    found = [f for dim in rule.outputs[0] for f in dim[:1] if f in of_weights and f not in others]
    return sorted((f for f in found if rule.factors[f].cut is Cut.FREE), key=lambda f: -rule.factors[f].size)


def _is_width(graph: Graph, reach: Reach, products: Set[int], weights: Set[str]) -> bool:
    """A product contracts it, and nothing on the way there needs all of it, as a norm or a router does."""
    # The parts of a fused weight are cut after it is split.
    steps = {at: factor for at, factor in reach.items() if not set(graph.ops[at].outputs) <= weights}
    cuts = {at: graph.ops[at].rule.factors[factor].cut for at, factor in steps.items()}
    contracted = {at for at, cut in cuts.items() if cut is Cut.SUM and at in products}
    return bool(contracted) and all(cut is Cut.FREE for at, cut in cuts.items() if at not in contracted)


def _flood(graph: Graph, seeds: Iterable[tuple[int, int]], taken: Sequence[Mapping[int, int]]) -> Reach:
    reach = dict(seeds)
    queue, seen = list(reach), set[str]()
    for at in queue:
        op, factor = graph.ops[at], reach[at]
        for name, leaders in zip(op.inputs + op.outputs, op.rule.leaders, strict=True):
            if factor not in leaders or name in seen:
                continue
            seen.add(name)
            for other, port in graph.ports[name]:
                if other in reach:
                    continue
                leader = graph.ops[other].rule.leaders[port][leaders.index(factor)]
                if leader is not None and leader not in [each.get(other) for each in taken]:
                    reach[other] = leader
                    queue.append(other)
    return reach


def _with_minors(rule: Rule, factor: int) -> tuple[int, ...]:
    """A factor, and then those into which a wider cut of its dimension runs on, in every tensor that has it."""
    minors = [dim[dim.index(factor) + 1 :] for dims in rule.ports for dim in dims if factor in dim]
    return (factor, *min(minors, key=len, default=()))
