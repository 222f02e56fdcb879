"""The steps that an operator's own placement calls for, and where a parameter's replicas are."""

from functools import lru_cache
from itertools import groupby
from math import gcd, prod
from typing import NamedTuple

from autoshard_cli.ops.dtypes import WIDTHS
from autoshard_cli.ops.rule import Dims, Exchange
from autoshard_cli.sharding.layout import Matrix, bits
from autoshard_cli.sharding.placement import Finish, summed_factors
from autoshard_cli.sharding.site import Site


class Forward(NamedTuple):
    """A forward step, which happens when any of the factors `over` is cut."""

    kind: str
    reduce: str | None
    over: tuple[int, ...]
    payload: Dims
    element_bytes: int  # for each element of the payload
    backward: bool  # it has an adjoint
    exchange: int | None  # its place among the rule's exchanges
    output: int  # else the output that it completes


@lru_cache(maxsize=1 << 14)
def forward_steps(site: Site, finish: Finish) -> tuple[Forward, ...]:
    rule = site.rule
    first_output = len(rule.inputs)
    trained = any(site.gradients[first_output:])

    def inside(index: int, each: Exchange) -> Forward:
        width = WIDTHS[each.dtype or site.dtypes[0]] * (sum(each.halo) if each.kind == "NeighborExchange" else 1)
        return Forward(
            each.kind, each.reduce, each.over, each.payload, width, trained and each.differentiable, index, 0
        )

    found = [inside(index, exchange) for index, exchange in enumerate(rule.exchanges)]
    kind = "ReduceScatter" if finish is Finish.SCATTER else "AllReduce"
    for slot, dims in enumerate(rule.outputs):
        if finish is not Finish.CARRY and (over := tuple(summed_factors(rule, slot))):
            port = first_output + slot
            found.append(Forward(kind, "sum", over, dims, WIDTHS[site.dtypes[port]], site.gradients[port], None, slot))
    return tuple(found)


class Shards(NamedTuple):
    """A parameter's replicas under optimizer sharding, as masks on a matrix that may split one of their axes."""

    matrix: Matrix
    gather: int
    mirror: int


@lru_cache(maxsize=1 << 14)
def shard_replicas(matrix: Matrix, replicas: int, size: int) -> Shards | None:
    """Consecutive runs of `size` replicas gather, and a mirror joins like places in the runs.

    All of them gather if `size` is 0 or, as in MindSpore, does not divide their number.
    """
    if size == 0 or prod(matrix[axis] for axis in bits(replicas)) % size:
        return Shards(matrix, replicas, 0)
    axes: list[tuple[int, str]] = []
    used = [axis for axis in reversed(range(len(matrix))) if matrix[axis] > 1]
    for replicated, run in groupby(used, key=bits(replicas).__contains__):
        extents = [matrix[axis] for axis in run]
        if not replicated:
            axes += [(extent, "cut") for extent in extents]
            continue
        # Neighbouring axes count as one, so that the groups do not depend on how the same ranks are written.
        extent = prod(extents)
        inner = gcd(size, extent)
        if inner not in (size, extent):
            return None
        size //= inner
        axes += [(inner, "gather"), (extent // inner, "mirror")]
    if size > 1:
        return None
    axes = [axis for axis in reversed(axes) if axis[0] > 1]
    gather, mirror = (sum(1 << i for i, axis in enumerate(axes) if axis[1] == job) for job in ("gather", "mirror"))
    return Shards(tuple(extent for extent, _ in axes), gather, mirror)
