"""Array routines that kernels share."""

import importlib
from collections.abc import Generator, Sequence
from typing import Any

from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.ops.kernel import Array, Shard, Share, np
from autoshard_cli.ops.rule import Dims, Shape

Steps = Generator[Share, Array, Any]
"""A kernel with exchanges."""


def plain(x: Array) -> Array:
    """The value of `x`, through which no gradient flows."""
    return np.asarray(importlib.import_module("autograd.tracer").getval(x))


def conform(x: Array, dtype: str) -> Array:
    """`x` in the type that stands for `dtype` in a simulation: float64, int64 or bool."""
    wide = "float64" if is_float(dtype) else "bool" if dtype == "bool" else "int64"
    return x if hasattr(x, "astype") and x.dtype == wide else plain(x).astype(wide)


def spread(x: Array, shape: Shape) -> Array:
    """`broadcast_to`, whose own gradient cannot add dimensions."""
    return x + np.zeros(shape, plain(x).dtype)


def select(condition: Array, chosen: Array, other: Array) -> Array:
    shape = np.broadcast_shapes(np.shape(condition), np.shape(chosen), np.shape(other))
    return np.where(spread(plain(condition) != 0, shape), spread(chosen, shape), spread(other, shape))


def along(vector: Array, axis: int, rank: int) -> Array:
    """A vector shaped to broadcast along one axis."""
    return np.reshape(vector, [-1 if at == axis % rank else 1 for at in range(rank)])


def at_axis(axis: int, index: Any) -> tuple[Any, ...]:
    """A subscript for one non-negative axis."""
    return (*[slice(None)] * axis, index)


def positions(shard: Shard, factor: str) -> Array:
    """Where this device's part of a factor lies in the whole."""
    return shard.offset(factor) + np.arange(shard.size(factor))


def flat_positions(shard: Shard, dims: Dims) -> Array:
    """For each local element of a tensor, its row-major position in the whole."""
    flat = np.zeros((), "int64")
    for factor in (shard.rule.factors[index] for dim in dims for index in dim):
        flat = flat[..., None] * factor.size + positions(shard, factor.name)
    return flat.reshape(shard.shape(dims))


def uniform(shard: Shard, dims: Dims) -> Array:
    """Draws from [0, 1) that depend only on the seed and the position in the whole, by the SplitMix64 mixer."""
    bits = flat_positions(shard, dims).reshape(-1).astype("uint64") + np.uint64(shard.seed * 0xD1342543DE82EF95 % 2**64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return ((bits >> np.uint64(11)) / 2.0**53).reshape(shard.shape(dims))


def local_indices(shard: Shard, factor: str, indices: Array) -> tuple[Array, Array]:
    """Indices into this device's part of a factor, and which of them it owns. They wrap around the whole."""
    local = plain(indices) % shard.full(factor) - shard.offset(factor)
    owned = (local >= 0) & (local < shard.size(factor))
    return local * owned, owned


def once(shard: Shard, factor: str, term: Array) -> Array:
    """A term that must enter a sum over `factor` on one device only."""
    return term * (shard.offset(factor) == 0)


def wrapped(axes: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """Non-negative axes. None at all means every one."""
    return (axes % rank,) if isinstance(axes, int) else tuple(axis % rank for axis in axes or range(rank))
