"""What a collective costs on the levels of the topology that its group spans."""

from itertools import accumulate
from math import log2, prod
from operator import mul
from typing import NamedTuple

import numpy as np

from autoshard_cli.cluster.groups import Axis, axes_of, reach
from autoshard_cli.cluster.topology import Topology
from autoshard_cli.sharding.layout import Floats, Ints, Matrix, bits


class Price(NamedTuple):
    """Of a group, or of one group for each element of a mask array. A group of one is free."""

    latency: Floats
    gather: Floats  # seconds per byte of the whole buffer, for an AllGather or a ReduceScatter
    reduce: Floats  # the same for an AllReduce
    exchange: Floats  # seconds per byte on one device, for an AllToAll
    neighbour: Floats  # seconds per byte sent to one other member

    def seconds(self, kind: str, size: Floats | float, latency_share: float = 1.0) -> Floats:
        return latency_share * self.latency + size * self[_RATE[kind]]


_RATE = {"AllGather": 1, "ReduceScatter": 1, "AllReduce": 2, "AllToAll": 3, "Permute": 3, "NeighborExchange": 4}


class Links:
    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self._units = [1, *accumulate((level.size for level in topology.levels), mul)]
        self._tables: dict[Matrix, Floats] = {}
        self._prices: dict[tuple[Axis, ...], tuple[float, ...]] = {}

    def price(self, matrix: Matrix, masks: Ints) -> Price:
        if matrix not in self._tables:
            self._tables[matrix] = np.full((len(Price._fields), 1 << len(matrix)), np.nan)
        table = self._tables[matrix]
        for mask in set(masks[np.isnan(table[0, masks])].tolist()):
            table[:, mask] = self._group(axes_of(matrix, bits(mask)))
        return Price(*table[:, masks])

    def between_stages(self, stage_devices: int) -> Price:
        """Of ranks at the same place in neighbouring stages, on the slowest link between any two."""
        stages = self.topology.devices // stage_devices
        _, *rates = self._group(axes_of((stages, stage_devices), [0]))
        crossed = [
            level
            for level, unit in zip(self.topology.levels, self._units, strict=False)
            if unit < stages * stage_devices
        ]
        return Price(*np.array([crossed[-1].latency if stages > 1 else 0.0, *rates]))

    def _group(self, axes: tuple[Axis, ...]) -> tuple[float, ...]:
        if axes not in self._prices:
            self._prices[axes] = self._measure(axes)
        return self._prices[axes]

    def _measure(self, axes: tuple[Axis, ...]) -> tuple[float, ...]:
        """A ring runs at the pace of its slowest level, where the members inside one unit share their links out."""
        size = prod(extent for _, extent in axes)
        spans = [reach(axes, unit, self.topology.devices) for unit in self._units[:-1]] + [(1, size)]
        latency = gather = exchange = neighbour = 0.0
        for level, (units, sharers), (outer_units, _) in zip(self.topology.levels, spans, spans[1:], strict=False):
            if units > outer_units:
                per_byte = 1 / (level.bandwidth * self.topology.tuning.link_efficiency)
                latency += level.latency * log2(2 * units / outer_units) / 2
                gather = max(gather, per_byte * (size - 1) / size / sharers)
                exchange = max(exchange, per_byte * (1 / outer_units - 1 / units))
                neighbour = max(neighbour, per_byte)
        return latency, gather, 2 * gather, exchange, neighbour
