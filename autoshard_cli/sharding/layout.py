"""How a tensor lies on the devices of one stage."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod
from operator import floordiv, mod, mul
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Matrix = tuple[int, ...]
Bools = NDArray[np.bool_]
Ints = NDArray[np.int64]
Floats = NDArray[Any]  # numpy's own annotations lose float64 through most arithmetic

REPLICATED = -1
PARTIAL = -2


class Layout(NamedTuple):
    """Each axis of the device matrix cuts a dimension, replicates, or holds terms of a sum.

    Axes that cut the same dimension do so from left to right, the leftmost being major.
    """

    matrix: Matrix
    roles: tuple[int, ...]

    def axes(self, role: int) -> list[int]:
        return [axis for axis, each in enumerate(self.roles) if each == role]

    def pieces(self, role: int) -> int:
        return prod(self.matrix[axis] for axis in self.axes(role))

    def slice(self, shape: Sequence[int]) -> list[int]:
        return [extent // self.pieces(dim) for dim, extent in enumerate(shape)]


def bits(mask: int) -> list[int]:
    return [axis for axis in range(mask.bit_length()) if mask >> axis & 1]


@lru_cache(maxsize=1 << 16)
def common_matrix(first: Matrix, second: Matrix) -> Matrix | None:
    """The coarsest matrix that refines both, if there is one: [8, 4] and [2, 16] give [2, 4, 4]."""
    edges = sorted({1, *accumulate(first, mul), *accumulate(second, mul)})
    if any(map(mod, edges[1:], edges)):
        return None
    return tuple(map(floordiv, edges[1:], edges))


@lru_cache(maxsize=1 << 14)
def parent_axes(coarse: Matrix, fine: Matrix) -> list[int]:
    """For each axis of a refinement, the coarse axis that it is part of."""
    edges = list(accumulate(coarse, mul))
    return [bisect_left(edges, top) for top in accumulate(fine, mul)]


def coarsen(matrix: Matrix, rows: Ints) -> tuple[Matrix, Ints]:
    """Drop axes of size 1, and merge neighbours that every row treats alike."""
    sizes: list[int] = []
    kept: list[int] = []
    for axis, size in enumerate(matrix):
        if size > 1 and kept and np.array_equal(rows[:, axis], rows[:, kept[-1]]):
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            kept.append(axis)
    return tuple(sizes), rows[:, kept]
