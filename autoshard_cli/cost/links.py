"""What a collective costs on the levels of the topology that its group spans."""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from math import inf, log2, prod, sqrt
from operator import mul
from typing import NamedTuple

import numpy as np

from autoshard_cli.cluster.groups import Axis, aligned_unit, axes_of, reach
from autoshard_cli.cluster.topology import LARGEST_SERVER, Topology
from autoshard_cli.sharding.layout import Floats, Ints, Matrix, bits
from autoshard_cli.sharding.matrices import Matrices, matrices_of, while_alive

GATHER, REDUCE, ALL_TO_ALL, NEIGHBOUR = _PATTERNS = range(4)
_PATTERN = {
    "AllGather": GATHER,
    "ReduceScatter": GATHER,
    "AllReduce": REDUCE,
    "AllToAll": ALL_TO_ALL,
    "Permute": ALL_TO_ALL,
    "NeighborExchange": NEIGHBOUR,
}


class Price(NamedTuple):
    """Of a group, or of one group for each element of a mask array. A group of one is free.

    A message takes a fixed time, a time that grows as the root of its bytes, and one in proportion to them. The second
    fills and drains the pipeline of chunks. The bytes are the larger of one device's input and output.
    """

    table: Floats  # [pattern, power of that root, group]
    groups: Ints
    bucket_bytes: float

    def seconds(self, kind: str, size: Floats | float, latency_share: float = 1.0) -> Floats:
        """A fused message pays its share of one latency, or of one for each bucket that it fills."""
        terms = self.table[_PATTERN[kind]].take(self.groups, 1)
        fixed, filling, rate = terms[0], terms[1], terms[2]  # unpacking an array is slower
        if latency_share < 1:
            share = np.minimum(np.maximum(size / self.bucket_bytes, latency_share), 1)
            seconds: Floats = fixed * share + filling * np.sqrt(size * share) + rate * size
        else:
            seconds = fixed + filling * np.sqrt(size) + rate * size
        return seconds


class Links:
    def __init__(self, topology: Topology, bucket_bytes: float = 0) -> None:
        self.bucket_bytes = bucket_bytes
        self.topology = topology
        self.tuning = topology.tuning
        self._units = [1, *accumulate((level.size for level in topology.levels), mul)]
        self._table, self._prices = _known(topology)

    def price(self, matrix: Matrix, masks: Ints, copies: int = 1) -> Price:
        """`copies` is for an AllToAll of routed tokens: its buffer holds each token so many times."""
        return self.price_on(matrices_of(matrix), masks, copies)

    def price_on(self, matrices: Matrices, masks: Ints, copies: int = 1) -> Price:
        table = self._table(matrices.listed, copies)
        groups = matrices.groups(masks)
        is_new = np.isnan(table[0, 0].take(groups))
        if is_new.any():
            new = np.flatnonzero(np.bincount(groups[is_new])).tolist()
            prices = [self._group(_axes(*matrices.listed.group(group)), copies) for group in new]
            table[..., new] = np.array(prices).transpose(1, 2, 0)
        return Price(table, groups, self.bucket_bytes or np.inf)

    def strided(self, strides: int | Ints, sizes: int | Ints, copies: int = 1) -> Price:
        """Of groups of so many ranks, that lie so far apart."""
        keys = np.left_shift(strides, 32) | sizes
        distinct, which = np.unique(keys, return_inverse=True)
        found = [self._group(axes_of((key & 0xFFFFFFFF, key >> 32), [0]), copies) for key in distinct.tolist()]
        return Price(np.stack(found, -1), which.reshape(keys.shape), self.bucket_bytes or np.inf)

    def between_stages(self, stage_devices: int | Ints) -> Price:
        """Of ranks at the same place in neighbouring stages, on the slowest link between any two."""
        return self.strided(stage_devices, self.topology.devices // stage_devices)

    def _group(self, axes: tuple[Axis, ...], copies: int = 1) -> Floats:
        if (axes, copies) not in self._prices:
            self._prices[axes, copies] = self._measure(axes, copies)
        return self._prices[axes, copies]

    def _measure(self, axes: tuple[Axis, ...], copies: int) -> Floats:
        """A ring runs at the pace of its slowest level, where the members inside one unit share their links out."""
        tuning, size = self.tuning, prod(extent for _, extent in axes)
        spans = [*self._spans(axes), (1, size)]
        start = ring = tree = gather = reduce = exchange = neighbour = 0.0
        for depth, level in enumerate(self.topology.levels):
            (units, sharers), (outer_units, _) = spans[depth : depth + 2]
            if units <= outer_units:
                continue
            joined, hop = units / outer_units, level.latency * tuning.hop_latency
            start = max(start, level.latency)
            crossing = 1 / outer_units - 1 / units  # the share of an AllToAll's bytes that takes this level
            switch = 0.0
            if depth:
                per_byte = to_one = level.oversubscription / (level.bandwidth * tuning.network_efficiency)
                ring += hop * (units - outer_units)
                tree += level.latency * log2(joined)
                # Of a token's copies, one crosses to each node that any is bound for.
                nodes = spans[1][0]
                crossing *= nodes * (1 - (1 - 1 / nodes) ** copies) / copies
            else:
                efficiency = tuning.link_efficiency * (1 - (1 - tuning.pair_efficiency) * min(1, 2 / joined) ** 2)
                per_byte = to_one = level.oversubscription / (level.bandwidth * efficiency)
                switch = level.bandwidth * tuning.switch_reduction / level.oversubscription
                torus_axes = max(1, tuning.torus_axes)
                if tuning.direct_links:
                    to_one *= level.size - 1
                    per_byte = to_one / (joined - 1)
                elif level.per_axis:
                    spanned = self._axes_spanned(joined)
                    per_byte /= spanned
                    # Half of the bytes cross the middle of the torus, whose links grow more slowly than the group.
                    crossing = max(crossing, spanned * joined ** (1 / spanned) / 4)
                if copies > 1:
                    crossing = max(crossing, 1 - 1 / joined)  # what arrives at a node is passed on inside it
                tree = hop * torus_axes * (joined ** (1 / torus_axes) - 1)
                ring = tree * outer_units
            ring_rate = per_byte * (size - 1) / size / sharers
            gather = max(gather, ring_rate)
            # A switch that sums takes the buffer from each member once, and one shard more.
            reduce = max(reduce, min(2 * ring_rate, (1 + 1 / joined) / switch if switch else np.inf))
            exchange = max(exchange, per_byte * crossing)
            neighbour = max(neighbour, to_one)
        latencies = start + ring, start + 2 * min(ring, tree), start + ring, start
        # Across nodes the host posts every step to the network card. An AllReduce goes up and down a tree.
        nodes = spans[1][0] if self.topology.levels else 1
        posts = (size - 1, 2 * log2(nodes), size - 1, 1) if nodes > 1 else (0, 0, 0, 0)
        rows = []
        for latency, rate, count in zip(latencies, (gather, reduce, exchange, neighbour), posts, strict=True):
            launch = tuning.collective_seconds * (latency > 0) + tuning.network_post_seconds * count
            rows.append((latency + launch, tuning.fill_share * sqrt(latency * rate), rate))
        return np.array(rows)

    def _spans(self, axes: tuple[Axis, ...]) -> list[tuple[int, int]]:
        """By level: how many of the units that it joins a group spans, and the group's fewest members in one."""
        topology, units = self.topology, self._units[:-1]
        rack = topology.levels[0].size
        if LARGEST_SERVER < rack < topology.devices:
            # A job leaves some of each rack's servers out, so that its groups do not straddle racks.
            racks = inf if topology.grows else topology.capacity // rack
            taken = aligned_unit(axes, rack)
            fewer_racks = reach(axes, taken, topology.devices)[0] <= reach(axes, rack, topology.devices)[0]
            if fewer_racks and topology.devices <= taken * racks:
                units = [1, *(unit // rack * taken for unit in units[1:])]
        return [reach(axes, unit, topology.devices) for unit in units]

    def _axes_spanned(self, members: float) -> float:
        """A slice is as near a cube as can be, and a group fills one axis before the next."""
        in_slice = min(self.topology.devices, self.topology.levels[0].size)
        return max(1.0, min(log2(members), self.tuning.torus_axes * log2(members) / log2(in_slice)))


@lru_cache(maxsize=2)
def _known(topology: Topology) -> tuple[Callable[..., Floats], dict[tuple[tuple[Axis, ...], int], Floats]]:
    """Prices by a group's number and by its axes. They are the hardware's, so the frameworks share them."""
    return while_alive(lambda listed, copies: np.full((len(_PATTERNS), 3, len(listed.sizes)), np.nan)), {}


@lru_cache(maxsize=1 << 16)
def _axes(matrix: Matrix, mask: int) -> tuple[Axis, ...]:
    return axes_of(matrix, bits(mask))
