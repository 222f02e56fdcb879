"""A model's layers, as its author counts them: unlike ones too, and never a repeating group of several."""

import re
from itertools import pairwise
from typing import NamedTuple

from autoshard_cli.graph.model import Graph, Op
from autoshard_cli.graph.repeats import tensors_crossing

_IN_A_STACK = re.compile(r"(?:.*?\.)??(?:layers?|blocks?|h)\.\d+(?=\.)")
_NUMBERED = re.compile(r".*?\.\d+(?=\.)")


class LayerSpan(NamedTuple):
    path: str  # of its module, such as `model.layers.3`; empty where the graph names none
    first: int  # the positions of its operators
    last: int


def named_layers(graph: Graph) -> list[LayerSpan]:
    """From the module paths of operators and parameters. There are none if the paths do not follow one another."""
    positions = [at for at in range(len(graph.ops)) if at not in graph.constant_ops]
    ops = [graph.ops[at] for at in positions]
    weighted = [index for index, op in enumerate(ops) if not graph.parameters.keys().isdisjoint(op.inputs)]
    members: dict[str, list[int]] = {}
    for index, op in enumerate(ops):
        if path := _layer_path(graph, op):
            members.setdefault(path, []).append(index)
    has_weights = set(weighted)
    spans = {path: (found[0], found[-1]) for path, found in members.items() if not has_weights.isdisjoint(found)}
    if not spans or any(first <= last for (_, last), (first, _) in pairwise(spans.values())):
        return []

    # An exporter leaves residual sums and views unnamed, so a layer reaches to where the fewest tensors are in flight.
    crossing = tensors_crossing(graph, positions)
    anchors = sorted({-1, len(ops), *weighted, *(edge for span in spans.values() for edge in span)})
    before = {later: earlier for earlier, later in pairwise(anchors)}
    after = dict(pairwise(anchors))
    layers: list[LayerSpan] = []
    end = 0
    for path, (first, last) in spans.items():
        start = end
        if not layers or end <= before[first]:
            start = min(range(first, before[first], -1), key=crossing.__getitem__)
        end = min(range(last + 1, after[last] + 1), key=crossing.__getitem__)
        if end == len(ops) and last + 1 < end:  # with nothing in flight the graph has ended, loss and all
            end = min(range(last + 1, end), key=crossing.__getitem__)
        layers.append(LayerSpan(path, positions[start], positions[end - 1]))
    return layers


def _layer_path(graph: Graph, op: Op) -> str | None:
    if found := _IN_A_STACK.match(op.name):
        return found[0]
    for name in op.inputs:
        if name in graph.parameters and len(graph.consumers[name]) == 1 and (found := _IN_A_STACK.match(name)):
            return found[0]
    # A graph file's block may have any name, which its operators and parameters both carry.
    found = _NUMBERED.match(op.name)
    return found[0] if found else None
