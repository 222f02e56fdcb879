"""Find the stretches of a graph that one repeated block can stand for exactly."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise

from msgspec import Struct

from autoshard_cli.graph import repeats
from autoshard_cli.graph.model import Graph, Op


class Stretch(Struct, frozen=True):
    """Consecutive operators. Equal `form`s mean that the lists below correspond, entry by entry."""

    positions: range
    made: list[str]
    parameters: list[str]  # those that nothing else uses
    arguments: list[str]  # all else that it reads
    form: object


class Repeat(Struct, frozen=True):
    layers: list[Stretch]
    carried: dict[int, int]  # for an argument that changes, which tensor of the layer before it is


def find_repeats(graph: Graph, settings: Callable[[Op], object]) -> Iterator[Repeat]:
    """`settings` gives all that a file says of an operator, apart from names of tensors."""
    taken = 0
    for run in repeats.find_repeats(graph):
        # Constants belong to the layer that follows them.
        ends = [copy[-1] + 1 for copy in run.copies]
        bounds = [max(taken, 2 * ends[0] - ends[1]), *ends]
        layers = [_layer(graph, range(*span), settings) for span in pairwise(bounds)]
        for carried, links in groupby(pairwise(layers), key=lambda pair: _carried(*pair)):
            pairs = list(links)
            chain = [layer for layer in (pairs[0][0], *(after for _, after in pairs)) if layer.positions.start >= taken]
            if carried and len(chain) > 1:
                taken = chain[-1].positions.stop
                yield Repeat(chain, carried)


def _layer(graph: Graph, positions: range, settings: Callable[[Op], object]) -> Stretch:
    ops: Sequence[Op] = graph.ops[positions.start : positions.stop]
    made = [name for op in ops for name in op.outputs]
    inside = set(made)
    read = list(dict.fromkeys(name for op in ops for name in op.inputs if name not in inside))
    own = {n for n in read if n in graph.parameters and all(at in positions for at, _ in graph.consumers[n])}
    parameters, arguments = [name for name in read if name in own], [name for name in read if name not in own]
    numbers = {name: number for number, name in enumerate([*made, *parameters, *arguments])}
    weights = [graph.tensors[name] for name in parameters]
    form = (
        [(settings(op), len(op.outputs), [numbers[name] for name in op.inputs]) for op in ops],
        [(each.shape, each.dtype, each.dim_names, graph.parameters[each.name]) for each in weights],
    )
    return Stretch(positions, made, parameters, arguments, form)


def _carried(before: Stretch, after: Stretch) -> dict[int, int] | None:
    if before.form != after.form:
        return None
    made = {name: number for number, name in enumerate(before.made)}
    changed = {slot: name for slot, name in enumerate(after.arguments) if name != before.arguments[slot]}
    return {slot: made[name] for slot, name in changed.items()} if made.keys() >= set(changed.values()) else None
