"""Arrays whose rows each have a device matrix of their own, so that many recipes are costed in one call."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from autoshard_cli.sharding.layout import Ints, Matrix

Answer = TypeVar("Answer")


class MatrixList:
    """Device matrices with equally many axes. Each set of axes of each is a *group*, and has a number."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        """Axes of one device are added to the shorter ones, on the right."""
        self.axes = max(map(len, matrices))
        self.matrices = [(*matrix, *(1,) * (self.axes - len(matrix))) for matrix in matrices]
        sizes = np.ones((len(matrices), 1), np.int64)
        for extents in np.array(self.matrices, np.int64).T:
            sizes = np.concatenate([sizes, sizes * extents[:, None]], axis=1)
        self.sizes: Ints = sizes.ravel()  # of each group

    def group(self, number: int) -> tuple[Matrix, int]:
        """Its matrix and its mask."""
        place, mask = divmod(number, 1 << self.axes)
        return self.matrices[place], mask


class Matrices:
    """The device matrix of each row; usually one serves all. In an array of masks, the last axis is the row."""

    def __init__(self, listed: MatrixList, places: Ints | None = None) -> None:
        """`places` says which of the list each row has."""
        self.listed, self._places = listed, places
        self.everything = (1 << listed.axes) - 1
        self._starts = None if places is None else places << listed.axes
        self.devices: int | Ints = int(listed.sizes[-1]) if places is None else self.sizes(np.array(self.everything))

    @property
    def only(self) -> Matrix:
        (matrix,) = self.listed.matrices
        return matrix

    def groups(self, masks: Ints) -> Ints:
        return masks if self._starts is None else masks + self._starts

    def sizes(self, masks: Ints) -> Ints:
        """The devices along those axes."""
        return self.listed.sizes.take(self.groups(masks))

    def take(self, rows: Ints) -> "Matrices":
        return self if self._places is None else Matrices(self.listed, self._places.take(rows))

    def tiled(self, times: int) -> "Matrices":
        return self if self._places is None else Matrices(self.listed, np.tile(self._places, times))


def while_alive(function: Callable[..., Answer]) -> Callable[..., Answer]:
    """A cache whose answers go with their first argument. Those about many matrices are large, and soon useless."""
    known: WeakKeyDictionary[object, dict[object, Answer]] = WeakKeyDictionary()

    def ask(subject: object, *details: Hashable) -> Answer:
        if (answers := known.get(subject)) is None:
            answers = known[subject] = {}
        if details not in answers:
            answers[details] = function(subject, *details)
        return answers[details]

    return ask


@lru_cache(maxsize=1 << 14)
def matrices_of(matrix: Matrix) -> Matrices:
    return Matrices(MatrixList([matrix]))


def row_bytes(rows: Ints) -> list[bytes]:
    """Each row as a key for a dictionary."""
    keys: list[bytes] = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}").ravel().tolist()
    return keys


def distinct_rows(*columns: Ints) -> tuple[Ints, Ints]:
    """Of columns of counts: the first row of each sort, and the sort of each row."""
    key, keys = np.zeros(len(columns[0]), np.int64), 1
    for column, values in zip(columns, (np.maximum.reduce(columns, 1, initial=0) + 1).tolist(), strict=True):
        if values == 1:
            continue
        if keys * values >> 62:
            key, keys = np.unique(key, return_inverse=True)[1], len(key)
        key, keys = key * values + column, keys * values
    _, first, sort = np.unique(key, return_index=True, return_inverse=True)
    return first, sort
