"""Bounds on hundreds of meshes at once, each under its own schedule. One more axis of each table counts the meshes.

What a mesh adds to the activations' bytes and to the sends is left out.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from autoshard_cli.cost.channels import Channel, Costs
from autoshard_cli.cost.model import Replicas
from autoshard_cli.search.branch import Goal
from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.mean_stage import PRICES, SUMS, MeanStage, MeanStages
from autoshard_cli.search.solver import least_of_each
from autoshard_cli.sharding.layout import Floats, Ints
from autoshard_cli.sharding.mesh import Mesh, Meshes
from autoshard_cli.sharding.site import Site, Stored, Use
from autoshard_cli.sharding.storage import Storage

_NOTABLE = 0.1  # the share of all parameters that is worth a table at first
_NOT_REDONE = np.array([1, 1, 1, 0])  # of the `SUMS`
_CALL_WORK, _ENTRY_WORK = 120_000, 120


class MeshBounds:
    def __init__(
        self,
        context: SearchContext,
        goal: Goal,
        terms: MeanStages,
        meshes: Sequence[Mesh],
        stages: Sequence[MeanStage],
        storage: Storage | None,
    ) -> None:
        """The meshes' axes have the same roles. With a `storage`, no parameter has another."""
        self._context, self._goal, self._stages = context, goal, stages
        self._meshes = Meshes(meshes, np.array([each.passes for each in stages]))
        _, firsts, self._stage_of = np.unique([id(each) for each in stages], return_index=True, return_inverse=True)
        self._distinct = [stages[first] for first in firsts]
        self._storages = context.storages if storage is None else context.stored_as(storage)
        self._occurrences, self._is_common = terms.occurrences, terms.is_common
        self._first_of_kind = context.cost_graph.kinds[context.cost_graph.term_keys[0]]
        self._tables: dict[int, tuple[Floats, Floats, Ints | None]] = {}

    def by_parameters(self) -> tuple[Floats, Ints]:
        """The large parameters at their cheapest, whatever their neighbours; and the price that gave each bound."""
        subjects = (term.subject for term in self._context.cost_graph.terms)
        sizes = self._occurrences * [s.site.port_bytes(1)[s.port] if isinstance(s, Stored) else 0 for s in subjects]
        is_notable = np.bincount(self._first_of_kind, sizes)[self._first_of_kind] > _NOTABLE * sizes.sum()
        weights = self._by_mesh(lambda stage: stage.weights * _NOT_REDONE)
        bounds = self._by_mesh(lambda stage: stage.starts.min(1))
        ideal = self._by_mesh(lambda stage: stage.ideal[:, is_notable].T)
        for term, shared in zip(np.flatnonzero(is_notable).tolist(), ideal, strict=True):
            (sums, barred, _), own = self._table(term), weights[:, int(self._is_common[term])]
            least = (np.einsum("psm,szcm->pzcm", own, sums) + barred).min((1, 2))
            bounds += self._occurrences[term] * least - (own * shared).sum(1)
        return bounds.max(0), bounds.argmax(0)

    def by_elimination(self, prices: Sequence[int]) -> tuple[list[Floats], Floats]:
        """All the terms together: for each mesh, a bound on each row; and its excess without recomputation."""
        price, meshes = np.array(prices), list(range(len(prices)))
        plain = self._excess(meshes, price, _NOT_REDONE)
        bounds = [each.starts[at] + excess for each, at, excess in zip(self._stages, price, plain, strict=True)]
        # The excess is concave in the weight of recomputation, so its two ends bound every row. Recomputing then costs
        # more than under perfect sharing, which makes memory dearer too.
        meshes = [mesh for mesh, each in enumerate(self._stages) if price[mesh] or each.redone[each.starts[0].argmin()]]
        for dearer in (0, 1):
            if not (meshes := [mesh for mesh in meshes if bounds[mesh].min() < self._goal.cutoff]):
                break
            own = np.minimum(price[meshes] + dearer, len(PRICES) - 1)
            least = self._excess(meshes, own, _NOT_REDONE) if dearer else plain[meshes]
            for mesh, at, low, high in zip(meshes, own, least, self._excess(meshes, own, 1), strict=True):
                stage = self._stages[mesh]
                bounds[mesh] = np.maximum(bounds[mesh], stage.starts[at] + low + stage.redone * (high - low))
        return bounds, plain

    def _by_mesh(self, figures: Callable[[MeanStage], Floats]) -> Floats:
        """With a last axis for the meshes. Many of them have one schedule."""
        return np.stack([figures(stage) for stage in self._distinct], -1).take(self._stage_of, -1)

    def _excess(self, meshes: list[int], prices: Ints, counted: Ints | int) -> Floats:
        """For some of the meshes: the least weighted sum of the terms, above that of perfect sharing."""
        stages, terms = [self._stages[mesh] for mesh in meshes], self._context.cost_graph.terms
        weights = np.stack([each.weights[price] * counted for each, price in zip(stages, prices, strict=True)], -1)
        some = meshes if len(meshes) < len(self._stages) else slice(None)

        @cache
        def weighed(term: int, is_common: bool, occurrences: int) -> Floats:
            sums, barred, index = self._table(term)
            entries: Floats = np.einsum("s...m,sm->...m", sums[..., some], weights[int(is_common)] * occurrences)
            entries += barred[..., some]
            return entries if index is None else entries.take(index, 0)

        used = np.flatnonzero(self._occurrences)
        keys = zip(
            *(each[used].tolist() for each in (self._first_of_kind, self._is_common, self._occurrences)), strict=True
        )
        least, work = least_of_each([terms[term].scope for term in used.tolist()], [weighed(*key) for key in keys])
        self._goal.work += work
        ideal = np.array([each.totals for each in stages])
        excess: Floats = least - np.einsum("msc,csm->m", ideal, weights)
        return excess

    def _table(self, term: int) -> tuple[Floats, Floats, Ints | None]:
        """Its sums, [sum, choice, mesh]; what is barred, [choice, mesh]; and for an edge, the choice of each pair."""
        first = int(self._first_of_kind[term])
        if first not in self._tables:
            subject, scope = self._context.cost_graph.terms[first]
            if isinstance(subject, Stored):
                self._tables[first] = *self._parameter(subject, self._storages[scope[0]]), None
            else:
                self._tables[first] = (
                    (*self._operator(subject), None) if isinstance(subject, Site) else self._edge(subject)
                )
        return self._tables[first]

    def _operator(self, site: Site) -> tuple[Floats, Floats]:
        invalid = self._meshes.barred(site)
        sums, barred = self._sums(
            self._context.tabulator.in_pairs(site, self._meshes.candidates(site)), (invalid.size,)
        )
        return sums.reshape(-1, *invalid.shape), barred.reshape(invalid.shape) + invalid

    def _edge(self, use: Use) -> tuple[Floats, Floats, Ints]:
        assert use.source
        meshes = self._meshes
        roles = meshes.roles(use.source, use.source_port), meshes.roles(use.target, use.target_port)
        costs, index = self._context.tabulator.on_meshes(use, *roles, meshes.matrices, meshes.passes)
        return *self._sums(costs, (int(index.max()) + 1, len(meshes.passes))), index

    def _parameter(self, stored: Stored, storages: Sequence[Storage]) -> tuple[Floats, Floats]:
        """A choice is a storage and a placement."""
        user, invalid, found = self._meshes.candidates(stored.site), self._meshes.barred(stored.site), []
        for storage in storages:
            replicas = Replicas(stored, storage, user.families[0], np.greater(user.passes, 1))
            found.append(self._sums(self._context.tabulator.in_pairs(replicas, user), (invalid.size,)))
        sums, barred = (np.stack(each, -2) for each in zip(*found, strict=True))
        return sums.reshape(len(SUMS), -1, *invalid.shape), barred.reshape(-1, *invalid.shape) + invalid

    def _sums(self, costs: Costs, shape: tuple[int, ...]) -> tuple[Floats, Floats]:
        sums = np.zeros((len(SUMS), *shape))
        for total, channels in zip(sums, SUMS, strict=True):
            for channel in channels:
                if channel in costs:
                    total += costs[channel]
        self._goal.work += _CALL_WORK + _ENTRY_WORK * sums[0].size
        return sums, np.broadcast_to(costs.get(Channel.BARRED, 0.0), shape)
