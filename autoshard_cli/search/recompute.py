"""Which operators run again in backward instead of keeping their tensors."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from autoshard_cli.search.analysis import GraphAnalysis
from autoshard_cli.search.pipeline import Partition, layer_spans
from autoshard_cli.sharding.layout import Ints

Mode = Literal["none", "selective", "full"]
KEPT = -1  # in an array of segments: the operator is in none
_MOST_AMOUNTS = 128  # a chunk with more layers than this recomputes them in steps of several
_FEW_LAYERS, _FEW_TRANSFORMER_LAYERS = 8, 3  # up to these, no amount is assumed to need less memory than another


class Amount(NamedTuple):
    mode: Mode
    layers: int = 0  # under `full`, how many of each chunk's layers, from its first

    @classmethod
    def of(cls, recomputed: "Recomputation", partition: Partition) -> "Amount":
        operators = np.flatnonzero(recomputed.segments != KEPT)
        firsts = operators[np.unique(recomputed.segments[operators], return_index=True)[1]]
        return cls(recomputed.mode, int(np.bincount(partition.chunks[firsts]).max(initial=0)))


Series = tuple[Amount, ...]  # along it, time only rises and memory only falls


class Recomputation(Struct, frozen=True, eq=False):
    mode: Mode
    segments: Ints  # of each operator, or KEPT. Only a segment's inputs are kept.


@lru_cache(maxsize=512)
def amounts(analysis: GraphAnalysis, partition: Partition, wanted: Mode | Literal["auto"]) -> Sequence[Series]:
    if wanted == "none" or not analysis.training:
        return [(Amount("none"),)]
    most = int(np.bincount(partition.chunks[[first for first, _ in layer_spans(analysis)]]).max())
    if wanted != "auto":
        return [(Amount(wanted, most),)]
    # A checkpoint can outweigh what it frees: in a thin layer, and in the last, whose backward pass comes at once.
    some = tuple(Amount("full", layers) for layers in range(1, most, 1 + most // _MOST_AMOUNTS))
    is_short = most <= (_FEW_TRANSFORMER_LAYERS if analysis.structure.mixers else _FEW_LAYERS)
    found = [(Amount("none"),), *([(each,) for each in some] if is_short else [some]), (Amount("full", most),)]
    # Fused attention keeps no scores, so recomputing it alone gains nothing.
    if any(len(core) > 1 for core in analysis.structure.attention_cores):
        found.append((Amount("selective", most),))
    return found


def recomputation(analysis: GraphAnalysis, partition: Partition, amount: Amount) -> Recomputation:
    segments = segments_of(analysis, partition, amount.mode)
    if amount.mode == "full":
        segments = np.where(places_in_chunk(analysis, partition) < amount.layers, segments, KEPT)
    return Recomputation(amount.mode, segments)


@lru_cache(maxsize=512)
def places_in_chunk(analysis: GraphAnalysis, partition: Partition) -> Ints:
    """For each operator, how many layers of its chunk come before its own; past any count if it is in none."""
    segments = segments_of(analysis, partition, "full")
    numbers, firsts, _ = _stretches(analysis, "full")
    # Segments are numbered in order, so a chunk's first one is its lowest.
    lowest = np.full(partition.stages * partition.interleave, len(numbers))
    np.minimum.at(lowest, partition.chunks[firsts], np.arange(len(firsts)))
    return np.where(segments == KEPT, np.iinfo(np.int64).max, segments - lowest[partition.chunks])


def segments_of(analysis: GraphAnalysis, partition: Partition, mode: Mode) -> Ints:
    """All that a mode may recompute. No segment spans two chunks."""
    numbers, _, starts = _stretches(analysis, mode)
    return np.where(partition.chunks == partition.chunks[starts], numbers, KEPT)


@lru_cache(maxsize=16)
def _stretches(analysis: GraphAnalysis, mode: Mode) -> tuple[Ints, Ints, Ints]:
    """The stretch of each operator, the first operator of each stretch, and that of each operator's stretch."""
    stretches: list[list[int]] = []
    if mode == "full":
        stretches = [list(range(first, last + 1)) for first, last in layer_spans(analysis)]
    elif mode == "selective":
        stretches = analysis.structure.attention_cores
    numbers, starts = np.full(len(analysis.sites), KEPT), np.arange(len(analysis.sites))
    for number, positions in enumerate(stretches):
        numbers[positions], starts[positions] = number, positions[0]
    return numbers, np.array([positions[0] for positions in stretches], np.int64), starts
