"""A plan in the form that is run: free of sizes, so that it serves the graph and its shrunken twin alike.

A worker is one device of a stage during one pass over the batch. Workers are numbered pass by pass, so the passes are
one more axis, above all those of a device matrix.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from math import prod
from typing import NamedTuple

from msgspec import Struct


class WorkerAxis(NamedTuple):
    """A worker's coordinate is `worker // stride % size`. Axes of size 1 are left out everywhere."""

    stride: int
    size: int


Axes = tuple[WorkerAxis, ...]
Cuts = tuple[int, ...]


def count(axes: Iterable[WorkerAxis]) -> int:
    return prod(axis.size for axis in axes)


class WorkerLayout(NamedTuple):
    dims: tuple[Axes, ...]  # what cuts each dimension, major first
    partial: Axes = ()

    @property
    def cuts(self) -> Cuts:
        return _cuts(self.dims)


@lru_cache(maxsize=4096)
def _cuts(dims: tuple[Axes, ...]) -> Cuts:
    return tuple(map(count, dims))


class Transfer(NamedTuple):
    group: Axes
    reduce: str | None = None  # over the axes of the group that are not joined
    concat: tuple[tuple[WorkerAxis, int], ...] = ()
    split: tuple[tuple[WorkerAxis, int], ...] = ()
    flat: bool = False
    divisor: int = 1  # of the gradient

    def cuts_after(self, cuts: Cuts) -> Cuts:
        return tuple(cut // _along(self.concat, dim) * _along(self.split, dim) for dim, cut in enumerate(cuts))

    def joins_too_much(self, cuts: Cuts) -> bool:
        return any(cut % _along(self.concat, dim) for dim, cut in enumerate(cuts))

    def undone(self) -> "Transfer":
        """The local cut that this gather reverses."""
        return Transfer((), split=self.concat, flat=self.flat)


def _along(pairs: tuple[tuple[WorkerAxis, int], ...], dim: int) -> int:
    return count(axis for axis, each in pairs if each == dim)


Transfers = tuple[Transfer, ...]


class InputRoute(NamedTuple):
    transfers: Transfers
    layout: WorkerLayout  # after them


class OutputRoute(NamedTuple):
    computed: WorkerLayout  # by the kernel
    transfers: Transfers
    layout: WorkerLayout  # after them
    shared: Transfers
    published: WorkerLayout  # after those


class Instruction(NamedTuple):
    """One operator's part of the plan."""

    stage: int
    constant: bool
    factors: tuple[Axes, ...]  # what cuts each factor, major first
    inputs: tuple[InputRoute, ...]
    exchanges: tuple[Transfers, ...]
    outputs: tuple[OutputRoute, ...]


class Sync(NamedTuple):
    """A step on a parameter's gradient, after the last pass."""

    stages: tuple[int, ...]  # several are added up
    transfer: Transfer


class Leaf(NamedTuple):
    """A graph input or a parameter."""

    layout: WorkerLayout
    gathers: Mapping[int, Transfers]  # from what is stored to `layout`, for each stage that holds it
    shared: Transfers
    syncs: tuple[Sync, ...] = ()

    @property
    def transfers(self) -> Transfers:
        """Those that store it and synchronise its gradient."""
        return (*(each for gathers in self.gathers.values() for each in gathers), *(s.transfer for s in self.syncs))


class Executable(Struct, frozen=True):
    ranks: tuple[int, ...]  # for each simulated device, its place in a stage of the plan
    stage_size: int  # in the plan
    passes: int
    instructions: Mapping[str, Instruction]  # by operator
    leaves: Mapping[str, Leaf]
    divisor: float | None  # of the loss; None if nothing is differentiated

    @property
    def workers(self) -> int:
        return self.passes * len(self.ranks)

    @property
    def pass_axes(self) -> Axes:
        return (WorkerAxis(len(self.ranks), self.passes),) if self.passes > 1 else ()

    def rank(self, stage: int, worker: int) -> int:
        return stage * self.stage_size + self.ranks[worker % len(self.ranks)]
