"""Move data between workers. A value is one array whose first dimension lists every worker's slice."""

from collections.abc import Iterable
from functools import reduce
from math import prod
from operator import mul

import autograd.numpy as np

from autoshard_cli.ops.kernel import Array
from autoshard_cli.ops.rule import Shape
from autoshard_cli.verify.executable import Axes, Transfer, Transfers, WorkerAxis, WorkerLayout, count


class _Grid:
    """The workers, unfolded so that each of some axes is a dimension."""

    def __init__(self, workers: int, axes: Iterable[WorkerAxis]) -> None:
        self.workers = workers
        self.shape: list[int] = []
        self.place: dict[WorkerAxis, int] = {}
        for axis in sorted(set(axes), reverse=True):
            self.shape += [workers // (axis.stride * axis.size), axis.size]
            self.place[axis] = len(self.shape) - 1
            workers = axis.stride
        self.shape.append(workers)

    def fold(self, value: Array) -> Array:
        piece = value.shape[len(self.shape) :]
        return np.reshape(np.broadcast_to(value, (*self.shape, *piece)), (self.workers, *piece))

    def combine(self, value: Array, axis: WorkerAxis, how: str) -> Array:
        place = self.place[axis]
        if how == "prod":  # the gradient of np.prod divides by its terms, which may be zero
            return reduce(mul, (value[(slice(None),) * place + (slice(i, i + 1),)] for i in range(axis.size)))
        return getattr(np, how)(value, axis=place, keepdims=True)

    def join(self, value: Array, axis: WorkerAxis, dim: int) -> Array:
        at = len(self.shape) + dim
        value = np.swapaxes(np.expand_dims(value, at), self.place[axis], at)
        return np.reshape(value, (*value.shape[:at], axis.size * value.shape[at + 1], *value.shape[at + 2 :]))

    def part(self, value: Array, axis: WorkerAxis, dim: int) -> Array:
        at, place, shape = len(self.shape) + dim, self.place[axis], value.shape
        value = np.reshape(value, (*shape[:at], axis.size, shape[at] // axis.size, *shape[at + 1 :]))
        if shape[place] == 1:
            return np.squeeze(np.swapaxes(value, place, at), at)
        own = np.arange(axis.size)
        return np.moveaxis(np.moveaxis(value, (place, at), (0, 1))[own, own], 0, place)


def deal(whole: Array, layout: WorkerLayout, workers: int) -> Array:
    """Every worker's slice of a whole tensor."""
    grid = _Grid(workers, (axis for axes in layout.dims for axis in axes))
    value = np.reshape(whole, (1,) * len(grid.shape) + np.shape(whole))
    for dim, axes in enumerate(layout.dims):
        for axis in axes:
            value = grid.part(value, axis, dim)
    return grid.fold(value)


def apply(value: Array, transfer: Transfer) -> Array:
    grid = _Grid(len(value), (*transfer.group, *(axis for axis, _ in transfer.split)))
    value = np.reshape(value, (*grid.shape, *value.shape[1:]))
    joined = {axis for axis, _ in transfer.concat}
    for axis in transfer.group:
        if transfer.reduce and axis not in joined:
            value = grid.combine(value, axis, transfer.reduce)
    for axis, dim in reversed(transfer.concat):
        value = grid.join(value, axis, dim)
    for axis, dim in transfer.split:
        value = grid.part(value, axis, dim)
    return grid.fold(value)


def apply_all(value: Array, transfers: Transfers, piece: Shape = ()) -> Array:
    """`piece` is the shape of the slice that flat transfers flatten, pad and restore."""
    for transfer in transfers:
        if transfer.flat:
            value = np.reshape(value, (len(value), -1))
            padding = -value.shape[1] % count(axis for axis, _ in transfer.split)
            value = np.concatenate([value, np.zeros((len(value), padding), value.dtype)], axis=1)
        value = apply(value, transfer)
        if transfer.flat and not transfer.split and value.shape[1] >= prod(piece):
            value = np.reshape(value[:, : prod(piece)], (len(value), *piece))
    return value


def total(value: Array, axes: Axes) -> Array:
    return apply(value, Transfer(axes, "sum")) if axes else value


def coordinates(axes: Axes, workers: int) -> Array:
    """Each worker's position along several axes together, major first."""
    position = np.zeros(workers, "int64")
    for axis in axes:
        position = position * axis.size + np.arange(workers) // axis.stride % axis.size
    return position


def shifted(value: Array, axes: Axes, by: int, fill: float) -> Array:
    """What the worker `by` places further along `axes` holds, or `fill` where there is none."""
    workers, position = np.arange(len(value)), coordinates(axes, len(value))
    wanted, source = position + by, workers
    exists = (wanted >= 0) & (wanted < count(axes))
    for axis in reversed(axes):
        source = source + (wanted % axis.size - workers // axis.stride % axis.size) * axis.stride
        wanted = wanted // axis.size
    exists = np.broadcast_to(np.reshape(exists, (-1,) + (1,) * (value.ndim - 1)), value.shape)
    return np.where(exists, value[source], np.full(value.shape, fill))
