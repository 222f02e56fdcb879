"""Arrays whose rows each have a device matrix of their own, so that many recipes are costed in one call."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from autoshard_cli.sharding.layout import Floats, Ints, Matrix


class Matrices:
    """The device matrix of each row; usually one serves all. In an array of masks, the last axis is the row."""

    def __init__(self, distinct: Sequence[Matrix], numbers: Ints | None = None) -> None:
        """`numbers` says which matrix each row has. Axes of one device are added to the shorter ones, on the right."""
        self.axes = max(map(len, distinct))
        self.distinct = [(*matrix, *(1,) * (self.axes - len(matrix))) for matrix in distinct]
        self.everything = (1 << self.axes) - 1
        self.numbers = numbers
        self._starts = None if numbers is None else numbers << self.axes

    @property
    def only(self) -> Matrix:
        (matrix,) = self.distinct
        return matrix

    def groups(self, masks: Ints) -> Ints:
        """A number for each set of axes of each matrix: the matrix's number, followed by the mask's bits."""
        return masks if self._starts is None else masks + self._starts

    def sizes(self, masks: Ints) -> Ints:
        """The devices along those axes."""
        return self._sizes.take(self.groups(masks))

    @cached_property
    def devices(self) -> int | Ints:
        return int(self._sizes[-1]) if self.numbers is None else self.sizes(np.array(self.everything))

    @cached_property
    def _sizes(self) -> Ints:
        sizes = np.ones((len(self.distinct), 1), np.int64)
        for extents in np.array(self.distinct, np.int64).T:
            sizes = np.concatenate([sizes, sizes * extents[:, None]], axis=1)
        return sizes.ravel()


@lru_cache(maxsize=1 << 14)
def matrices_of(matrix: Matrix) -> Matrices:
    return Matrices([matrix])


def distinct_rows(*columns: Ints) -> tuple[Ints, Ints]:
    """Of columns of counts: the first row of each sort, and the sort of each row."""
    key, keys = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        values = int(column.max(initial=0)) + 1
        if keys * values >> 62:
            key, keys = np.unique(key, return_inverse=True)[1], len(key)
        key, keys = key * values + column, keys * values
    _, first, sort = np.unique(key, return_index=True, return_inverse=True)
    return first, sort


def by_row(measure: Callable[[int], Any], counts: int | Ints) -> Floats:
    """With a last axis for the rows. A single count serves them all."""
    if isinstance(counts, int):
        return np.array(measure(counts), float)[..., None]
    distinct, which = np.unique(counts, return_inverse=True)
    return np.moveaxis(np.array([measure(each) for each in distinct.tolist()], float), 0, -1).take(which, -1)
