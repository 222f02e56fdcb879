"""Cost tables: a cost model's figures for every choice, or pair of choices, that a term depends on."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, lru_cache

import numpy as np
from msgspec import Struct

from autoshard_cli.cost.channels import Channel, Costs
from autoshard_cli.cost.model import CostModel, Edge, Replicas
from autoshard_cli.sharding.candidates import Candidates
from autoshard_cli.sharding.layout import Floats, Ints
from autoshard_cli.sharding.matrices import Matrices
from autoshard_cli.sharding.moves import (
    moves_among,
    moves_in_pairs,
    moves_on_meshes,
)
from autoshard_cli.sharding.site import Site, Stored, Use
from autoshard_cli.sharding.storage import Storage

_CACHED = 8192
_PAIR_WORK = 10_000  # for the moves between two families of placements
_QUESTION_WORK = 100_000  # asking the models takes about as long as eliminating this many table entries


class Table(Struct, eq=False, dict=True):
    values: Floats  # [entry, channel]
    index: Ints  # the entry of each choice, or of each pair of choices

    @cached_property
    def least(self) -> Floats:
        """Of each channel."""
        least: Floats = self.values.min(0)
        return least

    @cached_property
    def most_working(self) -> float:
        return float(self.values[:, Channel.WORKING].max())

    def total(self, channels: list[Channel]) -> Floats:
        """Of each entry."""
        total: Floats = self.values[:, channels].sum(1)
        return total


class Tabulator:
    def __init__(self, models: Sequence[CostModel], all_to_all: bool) -> None:
        self.work = 0
        self._models = models
        self._all_to_all = all_to_all
        self.operator: Callable[[Candidates], Table] = lru_cache(_CACHED)(self._operator)
        self.arrival = lru_cache(_CACHED)(self._arrival)
        self.edge: Callable[[Use, Candidates, Candidates], Table] = lru_cache(_CACHED)(self._edge)
        self._parameter = lru_cache(_CACHED)(self._each_storage)
        self._settled_parameters: dict[Hashable, Table] = {}

    def parameter(self, stored: Stored, storages: tuple[Storage, ...], user: Candidates) -> Table:
        """Its user matters only by the layout that it gives the parameter, which many recipes have in common."""
        if user.count > 1:
            return self._parameter(stored, storages, user)
        key = (stored, storages, int(user.passes), user.layouts(stored.port)[0].coarsest())
        if key not in self._settled_parameters:
            self._settled_parameters[key] = self._each_storage(stored, storages, user)
        return self._settled_parameters[key]

    def in_pairs(self, subject: Site | Use | Replicas, *ends: Candidates) -> Costs:
        """A term under many recipes: each has the candidate in one row of each of its `ends`."""
        first, last = ends[0], ends[-1]
        if isinstance(subject, Site):
            return self._costs(lambda model: model.operator(first))
        if isinstance(subject, Replicas):
            return self._costs(lambda model: model.parameter(subject, first, slice(None)))
        if len(ends) == 1:
            return self._costs(lambda model: model.arrival(subject, first, subject.arrival_port))
        (sources,), (targets,) = first.families, last.families
        roles = first.roles(sources, subject.source_port), last.roles(targets, subject.target_port)
        moves = moves_in_pairs(*roles, self._all_to_all)
        edge = Edge(subject, targets.matrices, moves, last.whole_bytes[subject.target_port])
        return self._costs(lambda model: model.edge(edge))

    def on_meshes(self, use: Use, sources: Ints, targets: Ints, matrices: Matrices, passes: Ints) -> tuple[Costs, Ints]:
        """An edge between two sets of roles: figures for [move, mesh], and the move of each pair."""
        moves = moves_on_meshes(sources, targets, self._all_to_all)
        edge = Edge(use, matrices, moves, use.target.bytes_under(passes)[use.target_port])
        return self._costs(lambda model: model.edge(edge)), moves.index

    def _operator(self, candidates: Candidates) -> Table:
        if candidates.replica:
            return self.operator(candidates.replica)
        return _table([self._ask(lambda model: model.operator(candidates), candidates.count)], _row(candidates.count))

    def _arrival(self, use: Use, source: Candidates) -> Table:
        port = use.arrival_port
        return _table([self._ask(lambda model: model.arrival(use, source, port), source.count)], _row(source.count))

    def _edge(self, use: Use, source: Candidates, target: Candidates) -> Table:
        if source.replica and target.replica and use.batched:
            return self.edge(use, source.replica, target.replica)
        layouts = tuple(source.layouts(use.source_port)), tuple(target.layouts(use.target_port))
        edge = Edge(use, *moves_among(*layouts, self._all_to_all), target.whole_bytes[use.target_port])
        self.work += 10 * edge.moves.index.size + _PAIR_WORK * (len(layouts[0]) * len(layouts[1]) - 1)
        return _table([self._ask(lambda model: model.edge(edge), len(edge.moves.phases.cut))], edge.moves.index)

    def _each_storage(self, stored: Stored, storages: tuple[Storage, ...], user: Candidates) -> Table:
        parts = []
        for storage in storages:
            start = 0
            for family in user.families:
                replicas = Replicas(stored, storage, family, accumulates=bool(user.passes > 1))
                rows = slice(start, start := start + len(family.factors))
                parts.append(self._ask(lambda m: m.parameter(replicas, user, rows), len(family.factors)))  # noqa: B023
        return _table(parts, _row(len(storages) * user.count).reshape(-1, user.count))

    def _ask(self, question: Callable[[CostModel], Costs], count: int) -> tuple[Costs, int]:
        self.work += _QUESTION_WORK + 300 * count
        return self._costs(question), count

    def _costs(self, question: Callable[[CostModel], Costs]) -> Costs:
        costs: dict[Channel, Floats | float] = {}
        for model in self._models:
            costs.update(question(model))
        return costs


@cache
def _row(count: int) -> Ints:
    return np.arange(count)


def _table(parts: Sequence[tuple[Costs, int]], index: Ints) -> Table:
    values = np.zeros((len(Channel), sum([count for _, count in parts])))
    start = 0
    for costs, count in parts:
        block = values[:, start : (start := start + count)]
        for channel, figures in costs.items():
            block[channel] = figures
    return Table(values.T, index)
