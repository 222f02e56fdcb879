"""What a cost model is asked, and the facts about edges and parameters that it is given."""

from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from autoshard_cli.cost.channels import Costs
from autoshard_cli.ops.dtypes import WIDTHS
from autoshard_cli.sharding.candidates import Candidates, Placements
from autoshard_cli.sharding.collectives import Forward, Shards, shard_replicas
from autoshard_cli.sharding.layout import Bools, Floats, Ints
from autoshard_cli.sharding.matrices import Matrices, MatrixList, distinct_rows, while_alive
from autoshard_cli.sharding.moves import Moves
from autoshard_cli.sharding.site import Site, Stored, Use
from autoshard_cli.sharding.storage import Event, Storage, Usage, events


class Policy(NamedTuple):
    """The user's choices that change what a placement costs."""

    training: bool = True
    all_to_all: bool = True
    regather_shards: bool = False  # an optimizer-sharded parameter is gathered again for backward


class Edge(NamedTuple):
    """The distinct moves of one use of a tensor."""

    use: Use
    matrices: Matrices
    moves: Moves
    bytes: Floats  # of the whole tensor, in one microbatch

    @property
    def gradient(self) -> bool:
        return self.use.target.gradients[self.use.target_port]

    @property
    def is_routed(self) -> bool:
        """Its tokens are on their way to the experts, among them, or on their way back."""
        source = self.use.source
        return source is not None and None not in (source.expert, self.use.target.expert)

    def slice_bytes(self, cut: Ints) -> Floats:
        return self.bytes / self.matrices.sizes(cut)


class Sharing(NamedTuple):
    """The replicas that gather a parameter's shards, and those that mirror them, as masks."""

    matrices: Matrices
    gatherers: Ints
    mirrors: Ints


class Replicas(Struct, frozen=True, eq=False, dict=True):
    """One parameter under one storage, for each placement of a family."""

    stored: Stored
    storage: Storage
    family: Placements
    accumulates: bool | Bools  # the step has several microbatches
    groups: Ints | None = None  # for each placement, in place of the storage's own `group`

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
        return cut ^ self.family.matrices.everything

    @cached_property
    def count(self) -> Ints:
        return self.family.matrices.sizes(self.mask)

    @cached_property
    def elements(self) -> Floats:
        """In one slice."""
        site = self.stored.site
        return site.elements(site.ports[self.stored.port], 1) / (self.family.matrices.devices // self.count)

    @cached_property
    def shards(self) -> Ints:
        """Into how many parts the storage cuts a slice."""
        return self.sharing.matrices.sizes(self.sharing.gatherers)

    @property
    def is_grouped(self) -> bool:
        return self.groups is not None or self.group > 0

    @cached_property
    def sharing(self) -> Sharing:
        family, site, nobody = self.family, self.stored.site, np.zeros_like(self.mask)
        if not self.storage.is_sharded:
            return Sharing(family.matrices, nobody, self.mask)
        found = Sharing(family.matrices, self.mask, nobody)
        if self.is_grouped:
            sizes = nobody + self.group if self.groups is None else self.groups
            found = _in_groups(family.matrices, self.mask.tobytes(), sizes.tobytes())
        if not self.storage.by_rows:
            return found
        rows = (site.ports[self.stored.port] or [()])[0]
        divides = site.elements((rows,), 1) // family.pieces(rows) % found.matrices.sizes(found.gatherers) == 0
        return Sharing(found.matrices, found.gatherers * divides, found.mirrors | found.gatherers * ~divides)

    def events(self, policy: Policy) -> tuple[Event, ...]:
        usage = Usage(
            training=policy.training,
            trained=self.stored.trained,
            read_in_backward=any(self.stored.site.gradients),
            accumulates=bool(np.any(self.accumulates)) if self.storage.by_rows else False,
            regathers_rows=policy.regather_shards,
        )
        return events(self.storage, usage)


@while_alive
def _in_groups(matrices: Matrices, masks: bytes, sizes: bytes) -> Sharing:
    """Where replicas cannot form groups of that size, each keeps the whole."""
    groups, size = matrices.groups(np.frombuffer(masks, np.int64)), np.frombuffer(sizes, np.int64)
    first, sort = distinct_rows(groups, size)
    found = []
    for group, each in zip(groups[first].tolist(), size[first].tolist(), strict=True):
        matrix, mask = matrices.listed.group(group)
        found.append(shard_replicas(matrix, mask, each) or Shards(matrix, 0, mask))
    finer, gatherers, mirrors = zip(*found, strict=True)
    return Sharing(Matrices(MatrixList(finer), sort), np.array(gatherers).take(sort), np.array(mirrors).take(sort))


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
        group = group * (family.masks[:, site.rule.cross_batch] != family.matrices.everything)
    return group


def forward_bytes(site: Site, passes: int | Ints, family: Placements, step: Forward) -> Floats:
    """The larger of one device's input and output."""
    factors = [factor for dim in step.payload for factor in dim]
    size: Floats = site.sizes_under(passes)[factors].prod(0) * step.element_bytes / family.pieces(factors)
    return size
