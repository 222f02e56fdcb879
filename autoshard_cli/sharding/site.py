"""Operators, edges and parameters as the cost models see them: without names, so that equal ones share a table."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from autoshard_cli.graph.model import Strategy
from autoshard_cli.ops.dtypes import WIDTHS
from autoshard_cli.ops.registry import Family
from autoshard_cli.ops.rule import Dims, Rule
from autoshard_cli.sharding.layout import Bools, Floats, Ints


class Site(Struct, frozen=True, eq=False, dict=True):
    """An operator in its setting. Ports number its inputs, then its outputs."""

    rule: Rule
    family: Family
    dtypes: tuple[str, ...]  # by port
    gradients: tuple[bool, ...]  # by port: the tensor gets a gradient
    weights: tuple[bool, ...]  # by input: made of parameters alone
    trainable: tuple[bool, ...]  # by input: is itself a trainable parameter
    saved_outputs: tuple[int, ...]  # those kept for backward that no consumer accounts for
    batch: int | None  # the factors that carry the traced axes
    sequence: int | None
    expert: int | None
    model: tuple[int, ...]  # those that carry its heads, MLP width or vocabulary, major first
    mixes: bool  # it relates tokens, head by head
    gathers: bool  # it is a layout shared by consumers, of which one needs the whole sequence for its part of the model
    on_ids: bool  # it has only the ids and labels that come with the batch, or whole numbers made of them
    unbound: bool  # a mesh's data axis may cut it anywhere: it is a lookup, or one of a few around the layers
    completes: bool  # it may not leave a partial sum to its edges
    pin: Strategy | None

    @cached_property
    def ports(self) -> tuple[Dims, ...]:
        return self.rule.inputs + self.rule.outputs

    @cached_property
    def incidence(self) -> Ints:
        """[factor, port]: 1 where the port's tensor has the factor."""
        table = np.zeros((len(self.rule.factors), len(self.ports)), np.int64)
        for port, dims in enumerate(self.ports):
            table[[factor for dim in dims for factor in dim], port] = 1
        return table

    def sizes(self, passes: int) -> tuple[int, ...]:
        """Of each factor, in one of `passes` microbatches."""
        return _scaled(self, passes)[0]

    def port_bytes(self, passes: int) -> tuple[int, ...]:
        return _scaled(self, passes)[1]

    def sizes_under(self, passes: int | Ints) -> Floats:
        """`sizes`, with a last axis for the counts of microbatches."""
        return self._under(passes, self._factor_sizes)

    def bytes_under(self, passes: int | Ints) -> Floats:
        """`port_bytes`, likewise."""
        return self._under(passes, self._port_sizes)

    @cached_property
    def _factor_sizes(self) -> tuple[Floats, Floats]:
        return self._in_samples(self.sizes(1), np.arange(len(self.rule.factors)) == self.batch)

    @cached_property
    def _port_sizes(self) -> tuple[Floats, Floats]:
        return self._in_samples(self.port_bytes(1), self.batch is not None and self.incidence[self.batch] > 0)

    def _in_samples(self, figures: Sequence[int], has_batch: Bools | bool) -> tuple[Floats, Floats]:
        """As two columns: the figures that have no batch, and those of one sample."""
        whole = np.array(figures, float)
        return (whole * np.logical_not(has_batch))[:, None], (whole * has_batch / self._samples)[:, None]

    def _under(self, passes: int | Ints, figures: tuple[Floats, Floats]) -> Floats:
        fixed, of_sample = figures
        return fixed if self.batch is None else fixed + of_sample * np.maximum(1, self._samples // passes)

    @cached_property
    def _samples(self) -> int:
        return 1 if self.batch is None else self.rule.factors[self.batch].size

    def elements(self, dims: Dims, passes: int) -> int:
        sizes = self.sizes(passes)
        return prod([sizes[factor] for dim in dims for factor in dim])


@lru_cache(maxsize=1 << 14)
def _scaled(site: Site, passes: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes = [max(1, each.size // passes) if f == site.batch else each.size for f, each in enumerate(site.rule.factors)]
    ports = zip(site.ports, site.dtypes, strict=True)
    return tuple(sizes), tuple(WIDTHS[dtype] * prod(sizes[f] for dim in dims for f in dim) for dims, dtype in ports)


class Use(NamedTuple):
    """A tensor on its way to one input. With no source it arrives as wanted: a graph input or a constant."""

    source: Site | None
    source_port: int
    target: Site
    target_port: int
    saves: bool = False  # the target keeps it for backward
    first: bool = False  # and is the first to keep it
    source_saves: bool = False
    parameter: bool = False  # a later use of a parameter, whose source is the first use

    @property
    def arrival_port(self) -> int:
        """Whose layout the tensor comes in: the source's, or else the target's."""
        return self.target_port if self.source is None else self.source_port

    @property
    def batched(self) -> bool:
        """Both ends have their batch in the same dimension of the tensor."""
        ends = (self.source, self.source_port), (self.target, self.target_port)
        dims = [[dim[:1] == (site.batch,) for dim in site.ports[port]] for site, port in ends if site]
        return dims[0] == dims[-1] and any(dims[0])


class Stored(NamedTuple):
    """A parameter, at its first use."""

    site: Site
    port: int
    trained: bool
    bucket: int  # how many parameters share its collective's latency
    cover: int  # the forward FLOPs, over the whole batch, that its traffic can hide behind
    quantised_bytes: float | None = None  # for each element, where it is not held in its own type
    tied: bool = False  # other operators read it too
