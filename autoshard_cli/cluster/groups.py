"""Rank groups: who is in them, what they are called, and how far they reach."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import lcm, prod

import numpy as np
from numpy.typing import NDArray

Axis = tuple[int, int]
"""A stride and a size: a rank's coordinate on it is `rank // stride % size`."""


def axes_of(matrix: Sequence[int], indices: Iterable[int]) -> tuple[Axis, ...]:
    """Neighbours are joined, so that a group has the same axes however finely its matrix is written."""
    axes: list[Axis] = []
    for index in sorted(indices):
        stride, size = prod(matrix[index + 1 :]), matrix[index]
        if axes and axes[-1][0] == stride * size:
            size *= axes.pop()[1]
        if size > 1:
            axes.append((stride, size))
    return tuple(axes)


def members(axes: Sequence[Axis], rank: int) -> list[int]:
    """The ranks that differ from `rank` only on `axes`, ascending."""
    first = rank - sum(rank // stride % size * stride for stride, size in axes)
    return [int(member) for member in first + _offsets(axes)]


def group_name(ranks: Sequence[int]) -> str:
    digest = hashlib.sha256("-".join(map(str, ranks)).encode()).hexdigest()
    return f"{len(ranks)}-{digest[:8]}"


@lru_cache(maxsize=1 << 16)
def reach(axes: tuple[Axis, ...], unit: int, devices: int) -> tuple[int, int]:
    """Over all groups on `axes`: the most blocks of `unit` ranks that one spans, and its fewest members in a block."""
    edges = [edge for stride, size in axes for edge in (stride, stride * size)]
    if all(unit % edge == 0 or edge % unit == 0 for edge in edges):
        blocks = prod(min(size, max(1, stride * size // unit)) for stride, size in axes)
        return blocks, prod(size for _, size in axes) // blocks
    firsts = np.arange(min(devices, lcm(unit, *edges)))
    for stride, size in axes:
        firsts = firsts[firsts // stride % size == 0]
    blocks_of = (np.flatnonzero(np.bincount(firsts % unit))[:, None] + _offsets(axes)) // unit  # [group, member]
    is_first = np.diff(blocks_of, prepend=-1) > 0
    return int(is_first.sum(1).max()), int(np.diff(np.flatnonzero(is_first), append=is_first.size).min())


def aligned_unit(axes: tuple[Axis, ...], most: int) -> int:
    """The largest block of ranks, up to `most`, that holds whole groups on `axes` or equal parts of one."""
    edges = [edge for stride, size in axes for edge in (stride, stride * size)]
    return next(unit for unit in range(most, 0, -1) if all(unit % edge == 0 or edge % unit == 0 for edge in edges))


def _offsets(axes: Sequence[Axis]) -> NDArray[np.int64]:
    offsets = np.zeros(1, np.int64)
    for stride, size in axes:
        offsets = (offsets[:, None] + stride * np.arange(size)).ravel()
    return offsets
