"""DeepSpeed's peak memory: its engine's buffers, beside what transformers' modules keep."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from autoshard_cli.cost.channels import Channel, Costs
from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.model import CostModel, Edge, Replicas
from autoshard_cli.frameworks.deepspeed.engine import Engine, sizes_of
from autoshard_cli.frameworks.torch.backward_walk import Held
from autoshard_cli.frameworks.torch.chunks import LayerSort, layers_in
from autoshard_cli.frameworks.torch.eager import Activations
from autoshard_cli.frameworks.torch.units import LayerKind, Weights, parts_of
from autoshard_cli.graph.model import Graph
from autoshard_cli.sharding.candidates import Candidates
from autoshard_cli.sharding.site import Use


class _Part(NamedTuple):
    """Elements of a module's weights."""

    trained: int
    largest: int
    largest_trained: int


@lru_cache(maxsize=256)
def _part(weights: Weights) -> _Part:
    trained = [prod(weight.shape) for weight in weights if weight.trained]
    return _Part(sum(trained), max((prod(weight.shape) for weight in weights), default=0), max(trained, default=0))


class _Layer(NamedTuple):
    trained: int  # elements
    kept: float  # until its backward pass
    peak: tuple[float, float] | None  # of that pass: its activations, and its temporaries
    largest: int  # elements that may be gathered beyond the limit


def peak_memory(engine: Engine, activations: Activations, recomputed: range) -> dict[str, int]:
    """Bytes by kind at the fullest moment, with those layers recomputed."""
    moments = [*_backward(engine, activations, recomputed), Held(gradients=engine.stepping)]
    return max(moments, key=sum).by_kind(engine.weights, engine.optimizer)


def _backward(engine: Engine, activations: Activations, recomputed: range) -> Iterator[Held]:
    """The moments of the step's last backward pass."""
    parts, hidden = parts_of(engine.graph), activations.hidden
    is_tied = not parts.head
    head, embedding = _part(parts.head or parts.root), _part(parts.embedding or parts.root)
    # A tied head's gradient waits for the embedding's.
    head_gradient = head.largest_trained * engine.width
    waiting = head_gradient * is_tied
    sorts = [LayerSort(*layer, at in recomputed) for at, layer in enumerate(layers_in(parts))]
    known = {sort: _layer(engine, activations, parts.kinds[sort.kind], sort) for sort in set(sorts)}
    layers = [known[sort] for sort in sorts]

    norm = activations.norm(activations.own_tokens * activations.model.hidden, _part(parts.root).trained > 0)
    product, loss = activations.head(head.trained > 0), activations.loss()
    kept = sum(layer.kept for layer in layers) + activations.masks(bool(recomputed)) + norm.saved
    made = 0

    def moment(saved: float, working: float, largest: float) -> Held:
        return Held(engine.gradients(made), saved, working + engine.gathered(largest) + engine.buckets(made > 0))

    yield moment(kept + product.saved + loss.saved, loss.working, head.largest)
    yield moment(kept + product.saved, product.working + head_gradient, head.largest)
    made += 0 if is_tied else head.trained
    yield moment(kept, hidden + max(norm.working + waiting, engine.reducing(head.largest_trained * (not is_tied))), 0)
    kept -= norm.saved
    for layer in reversed(layers):
        kept -= layer.kept
        made += layer.trained
        if layer.peak:
            yield moment(kept + layer.peak[0], waiting + layer.peak[1], layer.largest)
    made = sizes_of(engine.graph).trained
    working = max(hidden + 3 * waiting, engine.reducing(embedding.largest_trained))
    yield moment(kept, working + (embedding.largest * engine.width - engine.gathered(0)) * (engine.gathered(0) > 0), 0)


def _layer(engine: Engine, activations: Activations, kind: LayerKind, sort: LayerSort) -> _Layer:
    part, hidden = _part(kind.weights + kind.experts), activations.hidden
    blocks = activations.layer(kind) if sort.has_gradient else []
    saved = sum(block.saved for block in blocks)
    kept = hidden if sort.is_recomputed and sort.has_gradient else saved
    held, peaks = saved + hidden * (kept != saved), []
    gradient, reducing = part.largest_trained * engine.width, engine.reducing(part.largest_trained)
    for block in reversed(blocks):
        peaks.append((held, hidden + max(block.working + gradient, reducing - block.saved / 2)))
        held -= block.saved
    # Recomputation gathers a layer's weights in the order opposite to that of fetching ahead.
    return _Layer(part.trained, kept, max(peaks, key=sum, default=None), part.largest * (1 + (kept != saved)))


class EngineMemory:
    """Activations by another model, and the engine's bytes shared out among the parameters."""

    def __init__(self, activations: CostModel, graph: Graph, habits: Habits, ranks: int, is_bound: bool) -> None:
        """A bound has only what is there all the time. Otherwise the largest temporaries are taken to be."""
        self._activations, self._graph, self._habits = activations, graph, habits
        self._ranks, self._is_bound = ranks, is_bound

    def operator(self, candidates: Candidates) -> Costs:
        return self._activations.operator(candidates)

    def arrival(self, use: Use, source: Candidates, port: int) -> Costs:
        return self._activations.arrival(use, source, port)

    def edge(self, edge: Edge) -> Costs:
        return self._activations.edge(edge)

    def parameter(self, replicas: Replicas, user: Candidates, rows: slice) -> Costs:
        sizes = sizes_of(self._graph)
        engine, accumulating = (
            Engine(self._graph, self._habits, replicas.storage.zero, self._ranks, each) for each in (False, True)
        )
        weights = engine.weights + (0 if self._is_bound else engine.gathered(sizes.largest))
        costs = {Channel.WEIGHTS: replicas.elements * weights / sizes.total}
        if not replicas.stored.trained:
            return costs
        gradients = np.where(replicas.accumulates, self._gradients(accumulating), self._gradients(engine))
        share = replicas.elements / sizes.trained
        return costs | {Channel.GRADIENTS: share * gradients, Channel.OPTIMIZER: share * engine.optimizer}

    def _gradients(self, engine: Engine) -> float:
        if self._is_bound:
            return engine.gradients(0)
        sizes = sizes_of(self._graph)
        backward = engine.gradients(sizes.trained) + engine.buckets(True) + engine.reducing(sizes.largest_trained)
        return max(backward, engine.stepping)
