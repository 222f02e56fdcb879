"""What a cost model is asked, and the facts about edges and parameters that it is given."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from autoshard_cli.cost.channels import Costs
from autoshard_cli.ops.dtypes import WIDTHS
from autoshard_cli.sharding.candidates import Candidates, Placements
from autoshard_cli.sharding.collectives import Forward, shard_replicas
from autoshard_cli.sharding.layout import Floats, Ints, Matrix, group_sizes
from autoshard_cli.sharding.moves import Moves
from autoshard_cli.sharding.site import Site, Stored, Use
from autoshard_cli.sharding.storage import Event, Storage, Usage, events


@dataclass(frozen=True)
class Policy:
    """The user's choices that change what a placement costs."""

    training: bool = True
    all_to_all: bool = True
    regather_shards: bool = False  # an optimizer-sharded parameter is gathered again for backward


class Edge(NamedTuple):
    """The distinct moves of one use of a tensor."""

    use: Use
    matrix: Matrix
    moves: Moves
    bytes: int  # of the whole tensor, in one microbatch

    @property
    def gradient(self) -> bool:
        return self.use.target.gradients[self.use.target_port]

    @property
    def is_routed(self) -> bool:
        """Its tokens are on their way to the experts, among them, or on their way back."""
        source = self.use.source
        return source is not None and None not in (source.expert, self.use.target.expert)

    def slice_bytes(self, cut: Ints) -> Floats:
        return self.bytes / group_sizes(self.matrix)[cut]


@dataclass(frozen=True, eq=False)
class Replicas:
    """One parameter under one storage, for each placement of a family."""

    stored: Stored
    storage: Storage
    family: Placements
    passes: int

    @property
    def width(self) -> int:
        return WIDTHS[self.stored.site.dtypes[self.stored.port]]

    @property
    def held_width(self) -> float:
        """As it is kept and gathered."""
        return self.stored.quantised_bytes or self.width

    @property
    def group(self) -> int:
        """So many replicas share its shards out; 0 means all of them."""
        if self.stored.site.expert is None:
            return self.storage.group
        return self.storage.expert_group or self.storage.group

    @cached_property
    def mask(self) -> Ints:
        """The axes along which devices hold the same slice."""
        cut: Ints = self.family.masks @ self.stored.site.incidence[:, self.stored.port]
        return cut ^ ((1 << len(self.family.matrix)) - 1)

    @cached_property
    def count(self) -> Ints:
        return group_sizes(self.family.matrix)[self.mask]

    @cached_property
    def elements(self) -> Floats:
        """In one slice."""
        site = self.stored.site
        return site.elements(site.ports[self.stored.port], 1) / (prod(self.family.matrix) // self.count)

    @cached_property
    def shards(self) -> Ints:
        """Into how many parts the storage cuts a slice."""
        if not self.storage.is_sharded:
            return np.ones_like(self.count)
        site, size, matrix = self.stored.site, self.group, self.family.matrix
        wanted = self.count
        if size:
            possible = np.array([shard_replicas(matrix, mask, size) is not None for mask in self.mask.tolist()])
            wanted = np.where(possible, np.where(self.count % size, self.count, size), 1)
        if not self.storage.by_rows:
            return wanted
        rows = list((site.ports[self.stored.port] or [()])[0])
        extent = site.elements((tuple(rows),), 1) // group_sizes(matrix)[self.family.masks[:, rows].sum(1)]
        return np.where(extent % wanted == 0, wanted, 1)

    def events(self, policy: Policy) -> tuple[Event, ...]:
        usage = Usage(
            training=policy.training,
            trained=self.stored.trained,
            read_in_backward=any(self.stored.site.gradients),
            accumulates=self.passes > 1,
            regathers_rows=policy.regather_shards,
        )
        return events(self.storage, usage)


class CostModel(Protocol):
    """Each method gives arrays with one element for each candidate, move or placement."""

    def operator(self, candidates: Candidates) -> Costs: ...

    def arrival(self, use: Use, source: Candidates, port: int) -> Costs:
        """What depends only on the layout that a tensor comes in."""

    def edge(self, edge: Edge) -> Costs: ...

    def parameter(self, replicas: Replicas, user: Candidates, rows: slice) -> Costs:
        """`rows` are the candidates of `user` that `replicas` covers."""


def forward_group(site: Site, family: Placements, step: Forward) -> Ints:
    """The axes of a forward step's group, for each placement; none where the step does not happen."""
    group: Ints = family.masks[:, step.over].sum(1)
    if site.rule.cross_batch is not None:
        group = group * (family.masks[:, site.rule.cross_batch] != (1 << len(family.matrix)) - 1)
    return group


def forward_bytes(site: Site, passes: int, family: Placements, step: Forward) -> Floats:
    """The larger of one device's input and output."""
    factors = [f for dim in step.payload for f in dim]
    pieces = group_sizes(family.matrix)[family.masks[:, factors].sum(1)]
    size: Floats = site.elements(step.payload, passes) * step.element_bytes / pieces
    return size
