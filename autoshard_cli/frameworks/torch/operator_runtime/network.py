"""The mesh, and collectives whose gradients are their adjoints."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from autoshard_cli.frameworks.torch.adjoint import _Linear
from autoshard_cli.frameworks.torch.operator_runtime.records import Axes, MeshMove, Pairs
from autoshard_cli.frameworks.torch.operator_runtime.settings import (
    DATA_AXES,
    MESH,
    MICROBATCHES,
    PARAMETERS,
    STAGES,
)

Place = tuple[int, ...]  # a device's coordinates in the mesh
Box = list[tuple[int, int]]  # a range of each dimension

SIZES = (*MESH.values(), MICROBATCHES)
STAGE_RANKS = math.prod(MESH.values())


def make_mesh(device_type: str | None = None) -> DeviceMesh:
    """The DeviceMesh of this rank's stage: on the accelerator if there is one, and else on the CPU."""
    devices = STAGES * STAGE_RANKS
    if dist.get_world_size() != devices:
        raise ValueError(f"the plan is for {devices} processes, but there are {dist.get_world_size()}")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_type = device_type or (accelerator.type if accelerator else "cpu")
    axes = {"stage": STAGES} | MESH if STAGES > 1 else MESH
    return init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))[tuple(MESH)]


def stage() -> int:
    """Which of the STAGES this rank belongs to."""
    return int(dist.get_rank() // STAGE_RANKS)


def _ranks() -> Tensor:
    """By stage, and by place in the mesh."""
    return torch.arange(STAGES * STAGE_RANKS, device="cpu").view(STAGES, *MESH.values())


def _count(axes: Iterable[int]) -> int:
    return math.prod(SIZES[axis] for axis in axes)


def _index(axes: Iterable[int], place: Place) -> int:
    """Which of the parts that `axes` cut belongs to the device at `place`."""
    return functools.reduce(lambda index, axis: index * SIZES[axis] + place[axis], axes, 0)


def replica() -> int:
    """Which of the REPLICAS parts of the data this rank reads."""
    return _index(DATA_AXES, list(itertools.product(*map(range, MESH.values())))[dist.get_rank() % STAGE_RANKS])


def _along(pairs: Pairs, dim: int) -> list[int]:
    return [axis for axis, each in pairs if each == dim]


def _box(shape: Sequence[int], pairs: Pairs, place: Place) -> Box:
    """The range of each dimension that the device at `place` holds, of a tensor that `pairs` cut."""
    parts = [(_index(_along(pairs, dim), place), n // _count(_along(pairs, dim))) for dim, n in enumerate(shape)]
    return [(index * size, (index + 1) * size) for index, size in parts]


def _overlap(own: Box, other: Box) -> tuple[slice, ...]:
    """The subscript, within the box `own`, of what it shares with `other`."""
    return tuple(slice(max(c - a, 0), max(min(b, d) - a, 0)) for (a, b), (c, d) in zip(own, other, strict=True))


def _slice(x: Tensor, pairs: Pairs, place: Place) -> Tensor:
    return x[tuple(slice(*span) for span in _box(x.shape, pairs, place))] if pairs else x


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _own_group(ranks: Tensor, dims: list[int]) -> dist.ProcessGroup:
    """Every rank makes all the groups that lie along `dims`, and keeps the one that it is in."""
    groups = ranks.movedim(dims, list(range(-len(dims), 0))).reshape(-1, math.prod(ranks.shape[dim] for dim in dims))
    if groups.shape[1] == dist.get_world_size():
        return dist.group.WORLD
    return dist.new_subgroups_by_enumeration(groups.tolist())[0]


class Network:
    """The collectives of one rank."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.place = tuple(mesh.get_coordinate())
        self.groups: dict[Axes, dist.ProcessGroup] = {(axis,): mesh.get_group(axis) for axis in range(mesh.ndim)}
        for count in range(2, mesh.ndim + 1):
            for axes in itertools.combinations(range(mesh.ndim), count):
                self.groups[axes] = _own_group(_ranks(), [axis + 1 for axis in axes])
        # The ranks at this place in several stages.
        joined = {tuple(range(STAGES)), *(each.stages for each in PARAMETERS.values())}
        self.across = {each: _own_group(_ranks()[list(each)], [0]) for each in sorted(joined) if len(each) > 1}

    def members(self, axes: Axes) -> list[Place]:
        """The places of a group's ranks, in order."""
        spans = [range(SIZES[axis]) if axis in axes else [at] for axis, at in enumerate(self.place)]
        return list(itertools.product(*spans))

    def reduce(self, x: Tensor, axes: Axes, op: dist.ReduceOp = dist.ReduceOp.SUM) -> Tensor:
        if axes:
            x = x.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(x, op, self.groups[axes])
        return x

    def gather(self, x: Tensor, axes: Axes, pairs: Pairs) -> Tensor:
        stacked = x.new_empty(_count(axes) * x.numel())
        dist.all_gather_single(stacked, x.contiguous().view(-1), self.groups[axes])
        stacked = stacked.view(*(SIZES[axis] for axis in axes), *x.shape)
        shape = [extent * _count(_along(pairs, dim)) for dim, extent in enumerate(x.shape)]
        return stacked.permute(self._interleaving(axes, pairs, x.ndim)).contiguous().view(shape)

    def scatter(self, x: Tensor, axes: Axes, pairs: Pairs) -> Tensor:
        part = x.new_empty([extent // _count(_along(pairs, dim)) for dim, extent in enumerate(x.shape)])
        order, extents = self._interleaving(axes, pairs, x.ndim), (*(SIZES[axis] for axis in axes), *part.shape)
        stacked = x.reshape([extents[at] for at in order]).permute([order.index(at) for at in range(len(order))])
        dist.reduce_scatter_single(part.view(-1), stacked.contiguous().view(-1), group=self.groups[axes])
        return part

    @staticmethod
    def _interleaving(axes: Axes, pairs: Pairs, rank: int) -> list[int]:
        """From [*axes, *dimensions] to each dimension after the axes that cut it."""
        return [at for dim in range(rank) for at in (*map(axes.index, _along(pairs, dim)), len(axes) + dim)]

    def transfer(self, x: Tensor, axes: Axes, held: Callable[[Place], Box], wanted: Callable[[Place], Box]) -> Tensor:
        """One all-to-all. `held` and `wanted` give a member's box, and values that meet in one element add up."""
        own, target, members = held(self.place), wanted(self.place), self.members(axes)
        result = x.new_zeros([stop - start for start, stop in target])
        sent = [x[_overlap(own, wanted(member))].reshape(-1) for member in members]
        parts = [result[_overlap(target, held(member))] for member in members]
        counts = [part.numel() for part in parts]
        received = x.new_empty(sum(counts))
        dist.all_to_all_single(received, torch.cat(sent), counts, [len(each) for each in sent], self.groups[axes])
        for part, values in zip(parts, received.split(counts), strict=True):
            part += values.view(part.shape)
        return result

    def exchange(self, x: Tensor, axes: Axes, held: Callable[[Place], Box], wanted: Callable[[Place], Box]) -> Tensor:
        there, back = (axes, held, wanted), (axes, wanted, held)
        return _Linear.apply(x, lambda x: self.transfer(x, *there), lambda g: self.transfer(g, *back))

    def total(self, x: Tensor, axes: Axes) -> Tensor:
        reduce = functools.partial(self.reduce, axes=axes)
        return _Linear.apply(x, reduce, reduce) if axes else x

    def move(self, x: Tensor, move: MeshMove, gradient_dtype: torch.dtype | None = None) -> Tensor:
        kind, axes, concat, split, _ = move
        gather = functools.partial(self.gather, axes=axes, pairs=concat or split)
        scatter = functools.partial(self.scatter, axes=axes, pairs=concat or split)
        if kind == "Slice":
            return _slice(x, split, self.place)
        if kind == "AllReduce":
            return self.total(x, axes)
        if kind == "AllGather":
            return _Linear.apply(x, gather, lambda gradient: scatter(gradient.to(gradient_dtype or gradient.dtype)))
        if kind == "ReduceScatter":
            return _Linear.apply(x, scatter, gather)
        joined = [extent * _count(_along(concat, dim)) for dim, extent in enumerate(x.shape)]
        return self.exchange(x, axes, functools.partial(_box, joined, concat), functools.partial(_box, joined, split))
