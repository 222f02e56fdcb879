"""Recognise runs of identical layers from the operators alone, so that written and imported graphs fold alike."""

from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autoshard_cli.graph.model import Graph

_PERIODS_TRIED = 48
_CHANCE = 1000  # where the longest repeat is under one part in this many, it is there by chance


class Run(NamedTuple):
    copies: tuple[tuple[int, ...], ...]  # each layer's operator positions, in order; constant operators are left out


def find_repeats(graph: Graph) -> list[Run]:
    """The runs of two or more layers that have parameters, in execution order."""
    positions = [position for position in range(len(graph.ops)) if position not in graph.constant_ops]
    ops = [graph.ops[position] for position in positions]
    numbers: dict[object, int] = {}
    kinds = [(op.rule, op.strategy, tuple(map(graph.parameters.get, op.inputs))) for op in ops]
    signature = np.array([numbers.setdefault(kind, len(numbers)) for kind in kinds], np.int64)
    weighted = np.cumsum([0, *(any(kind[2]) for kind in kinds)])
    crossing = tensors_crossing(graph, positions)

    runs = []
    stretches = [(0, len(ops))]
    while stretches:
        low, high = stretches.pop()
        repeat = _longest_repeat(signature[low:high], weighted[low:])
        if repeat is None:
            continue
        begin, length, period = repeat
        # The repeat may start mid-layer: a layer ends where the fewest tensors are in flight.
        starts = range(low + begin, low + begin + length % period + 1)
        start = min(starts, key=lambda at: crossing[at + period])
        end = start + length // period * period
        made = {name for op in ops[start : start + period] for name in op.outputs}
        # Twins side by side, such as key and value projections, are not layers.
        if any(not made.isdisjoint(op.inputs) for op in ops[start + period : start + 2 * period]):
            runs.append(Run(tuple(tuple(positions[at : at + period]) for at in range(start, end, period))))
        stretches += [(low, start), (end, high)]
    return sorted(runs, key=lambda run: run.copies[0])


def _longest_repeat(signature: NDArray[np.int64], weighted: NDArray[np.int64]) -> tuple[int, int, int] | None:
    """The start, length and period of the stretch in which most operators repeat an earlier copy."""
    order = np.argsort(signature, kind="stable")
    gaps = np.diff(order)[np.diff(signature[order]) == 0]
    pairs = (order[2:] - order[:-2])[signature[order[2:]] == signature[order[:-2]]]
    best, most = None, len(signature) // _CHANCE
    for period in sorted(gap for gap, _ in Counter([*gaps.tolist(), *pairs.tolist()]).most_common(_PERIODS_TRIED)):
        if 2 * period > len(signature):
            break
        breaks = np.flatnonzero(np.concatenate([[True], signature[period:] != signature[:-period], [True]]))
        longest = int(np.diff(breaks).argmax())
        begin, matched = int(breaks[longest]), int(breaks[longest + 1] - breaks[longest] - 1)
        saved = matched // period * period
        if saved > most and weighted[begin + period] > weighted[begin]:
            best, most = (begin, matched + period, period), saved
    return best


def tensors_crossing(graph: Graph, positions: list[int]) -> list[int]:
    """How many computed tensors are alive just before each of `positions`, and after the last."""
    index = {position: at for at, position in enumerate(positions)}
    change = [0] * (len(positions) + 2)
    for at, position in enumerate(positions):
        for name in graph.ops[position].outputs:
            if uses := graph.consumers[name]:
                change[at + 1] += 1
                change[index[uses[-1][0]] + 1] -= 1
    return list(accumulate(change))
