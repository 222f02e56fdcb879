"""A run's layers as the chunks of its pipeline, and the microbatches that each chunk holds as the schedule goes by."""

from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from operator import gt
from typing import NamedTuple

from msgspec import Struct

from autoshard_cli.frameworks.torch.units import Parts
from autoshard_cli.schedule.order import Schedule


class LayerSort(NamedTuple):
    kind: int  # the first layer that is of its kind
    has_gradient: bool
    is_recomputed: bool


class Chunk(Struct, frozen=True, eq=False):
    """Consecutive layers. Equal chunks are one object, whichever cut of the model they come from."""

    layers: tuple[tuple[LayerSort, int], ...]  # with how many of that sort follow each other
    recomputes: bool
    also_recomputed: int
    is_first: bool
    is_last: bool


_chunk = lru_cache(maxsize=16384)(Chunk)


@lru_cache(maxsize=16384)
def chunks_of(parts: Parts, counts: tuple[int, ...], recomputed: int, also_recomputed: int) -> tuple[Chunk, ...]:
    layers, chunks = layers_in(parts), []
    for at, (start, stop) in enumerate(pairwise([0, *accumulate(counts)])):
        sorts = _sorts(layers[start:stop], recomputed)
        chunks.append(_chunk(sorts, recomputed > 0, also_recomputed, at == 0, at == len(counts) - 1))
    return tuple(chunks)


@lru_cache(maxsize=4096)
def _sorts(layers: tuple[tuple[int, bool], ...], recomputed: int) -> tuple[tuple[LayerSort, int], ...]:
    sorts = (LayerSort(*layer, place < recomputed) for place, layer in enumerate(layers))
    return tuple((sort, len(list(alike))) for sort, alike in groupby(sorts))


@lru_cache(maxsize=8)
def layers_in(parts: Parts) -> tuple[tuple[int, bool], ...]:
    """The first layer of each one's kind, and whether a gradient reaches it."""
    has_gradient, first, found = any(weight.trained for weight in parts.embedding + parts.root), dict[int, int](), []
    for at, kind in enumerate(parts.kinds):
        has_gradient = has_gradient or kind.is_trained or kind.trains_vectors or kind.adapted > 0
        found.append((first.setdefault(id(kind), at), has_gradient))
    return tuple(found)


@lru_cache(maxsize=4096)
def backward_passes(
    stages: int, interleave: int, microbatches: int, stage: int
) -> list[tuple[int, tuple[int, ...], tuple[bool, ...]]]:
    """As each begins: which of the stage's chunks it is in, the microbatches that each holds, and which have gradients.

    One is left out if the pass before it in that chunk held no less.
    """
    held, begun, found = [0] * interleave, [False] * interleave, []
    latest: dict[tuple[int, tuple[bool, ...]], tuple[int, ...]] = {}
    for backward, _, chunk in Schedule(stages, interleave, microbatches).order(stage):
        at = chunk // stages
        if backward:
            key = at, tuple(begun)
            if key not in latest or any(map(gt, held, latest[key])):
                latest[key] = tuple(held)
                found.append((at, latest[key], key[1]))
            begun[at] = True
        held[at] += -1 if backward else 1
    return list(dict.fromkeys(found))
