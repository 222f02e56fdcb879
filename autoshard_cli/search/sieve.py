"""All recipes, bounded as arrays, so that only the few that may be best are looked at one by one.

Drafts wait in pools, one for each step. The pool with the lowest bound hands its best drafts to the next step, which
makes one more choice for them and bounds them again. It hands over more each time, since a call costs more than a row.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np

from autoshard_cli.cost.channels import PASS
from autoshard_cli.factoring import primes
from autoshard_cli.schedule.order import stretch
from autoshard_cli.search.context import perfect_shares
from autoshard_cli.search.drafts import CONTEXTS, Decided, Drafts, RecipeSpace
from autoshard_cli.search.pipeline_table import FIGURES, Bounds, PipelineTable
from autoshard_cli.search.recipe_bounds import Known, RecipeBounds
from autoshard_cli.sharding.layout import Bools, Floats, Ints
from autoshard_cli.sharding.matrices import distinct_rows
from autoshard_cli.sharding.recipe import Degrees
from autoshard_cli.sharding.storage import Storage

_SCHEDULES, _DRAFTS, _FINISHED = 64, 256, 64  # so many leave a pool at first
_FEW = 512  # where no more drafts are left, it is quicker to finish them all than to bound them on the way
_GROWTH = 3
_MOST_DEVICES_CROSSED = 128  # on more, a bound on each recipe of such grids takes gigabytes
_OUTSIDE_EXPERTS = ("dp", "tp", "cp", "sp", "context")
_SLICE = 512  # drafts whose bounds for all rows stay in the processor's cache


class Sieved(NamedTuple):
    """A recipe with all but its row chosen."""

    bound: float
    degrees: Degrees
    storage: Storage
    passes: int
    figures: Callable[[], Floats]  # [kind, figure]


class SieveStep(NamedTuple):
    divide: Callable[[Drafts], tuple[Drafts, Ints]]
    decided: Decided  # after it


class Pool:
    def __init__(self, batch: int) -> None:
        self.drafts, self.bounds = Drafts.of_schedules(1, ()), np.zeros(0)
        self.lowest = np.inf
        self._batch = batch

    def add(self, drafts: Drafts, bounds: Floats) -> None:
        possible = np.flatnonzero(bounds < np.inf)
        self._hold(Drafts.joined([self.drafts, drafts.take(possible)]), np.append(self.bounds, bounds[possible]))

    def best(self, at_least_up_to: float) -> tuple[Drafts, Floats]:
        """They leave the pool."""
        count = min(self._batch, len(self.bounds)) - 1
        is_taken = self.bounds <= max(np.partition(self.bounds, count)[count], at_least_up_to)
        taken, left = np.flatnonzero(is_taken), np.flatnonzero(~is_taken)
        found = self.drafts.take(taken), self.bounds[taken]
        self._hold(self.drafts.take(left), self.bounds[left])
        self._batch *= _GROWTH
        return found

    def _hold(self, drafts: Drafts, bounds: Floats) -> None:
        self.drafts, self.bounds, self.lowest = drafts, bounds, float(bounds.min(initial=np.inf))


class Sieve:
    def __init__(self, bounds: RecipeBounds, space: RecipeSpace, limit: float, by_memory: bool) -> None:
        """Bounds are on time, or `by_memory`, over the rows that may stay within `limit` bytes."""
        self._bounds, self._space, self._limit, self._by_memory = bounds, space, limit, by_memory
        self._steps = [SieveStep(lambda drafts: (drafts, np.arange(len(drafts.pp))), Decided(0))]
        if bounds.has_experts:  # they cost the most, so they are chosen first
            self._steps += [
                SieveStep(self._by_grid, Decided.GRID),
                SieveStep(self._by_storage, Decided.GRID | Decided.STORAGE),
                SieveStep(self._by_recipe, Decided.GRID | Decided.STORAGE | Decided.RECIPE),
            ]
        else:
            self._steps += [
                SieveStep(self._by_recipe, Decided.RECIPE),
                SieveStep(self._by_storage, Decided.RECIPE | Decided.STORAGE),
            ]
        self._pools = [
            Pool(batch) for batch in (_SCHEDULES, _SCHEDULES, *[_DRAFTS] * (len(self._steps) - 2), _FINISHED)
        ]
        self._weights: dict[PipelineTable, Callable[[int], Bounds]] = {}
        self._recipes, self._listed = cache(self._recipes_under), cache(self._as_rows)
        schedules = Drafts.of_schedules(bounds.context.devices, space.schedules())
        is_ranked = not by_memory and len(schedules.pp) > _SCHEDULES
        self._pools[0].add(schedules, self._ideal_seconds(schedules) if is_ranked else np.zeros(len(schedules.pp)))

    @property
    def lowest(self) -> float:
        return min(pool.lowest for pool in self._pools)

    @property
    def _is_empty(self) -> bool:
        return self.lowest == np.inf

    def advance(self, at_least_up_to: float = 0.0) -> list[Sieved]:
        """By one step of the best drafts. Those that have then been through every step are returned.

        All that are bounded by `at_least_up_to` count as best, and the earliest step goes first.
        """
        depth = int(np.argmin([max(pool.lowest, at_least_up_to) for pool in self._pools]))
        drafts, bounds = self._pools[depth].best(at_least_up_to)
        if depth == len(self._steps):
            rows = np.flatnonzero(self._is_admitted(drafts))
            return list(self._sieved(drafts.take(rows), bounds[rows])) if len(rows) else []
        step = self._steps[depth]
        drafts, parents = step.divide(drafts)
        if self._is_empty and len(parents) <= _FEW and step is not self._steps[-1]:
            self._pools[depth + 1].add(drafts, bounds[parents])
        elif len(parents):
            own = self._bound(drafts, self._known(drafts, step.decided))
            if Decided.GRID in step.decided and Decided.RECIPE not in step.decided:
                own[self._may_cross(drafts)] = 0
            self._pools[depth + 1].add(drafts, np.maximum(bounds[parents], own))
        return []

    def _ideal_seconds(self, schedules: Drafts) -> Floats:
        """With every stage the mean one, and as many chunks as there can be."""
        context = self._bounds.context
        stages, passes = schedules.pp, schedules.passes
        whole = np.bincount(context.cost_graph.occurrences[0]) @ context.on_one_device
        in_pass = (whole * perfect_shares(context.devices // stages, passes))[:, PASS].sum(1)
        most = np.array([self._space.most_interleave(each) for each in stages.tolist()])
        seconds: Floats = stretch(stages, np.where(passes % stages, 1, most), passes) * in_pass
        return seconds

    def _by_grid(self, schedules: Drafts) -> tuple[Drafts, Ints]:
        """Each in its plainest recipe, since every other gives an expert as many tokens."""

        def grids(stages: int) -> list[tuple[int, ...]]:
            return [(each.tp, each.ep, each.etp, each.sp) for each in self._space.expert_grids(stages)]

        drafts, parents = schedules.divided([schedules.pp], ("tp", "ep", "etp", "sp"), grids)
        by = drafts.pp, drafts.passes, drafts.sp, drafts.tp
        drafts, rows = drafts.divided(by, _OUTSIDE_EXPERTS, lambda *key: self._recipes(*key)[:1])
        return drafts, parents[rows]

    def _may_cross(self, drafts: Drafts) -> Bools:
        """Whether `tp` and `cp` can have other primes than the grid. It then lies on other ranks in each recipe."""
        if self._bounds.context.devices > _MOST_DEVICES_CROSSED:
            return np.zeros(len(drafts.pp), bool)
        keys = drafts.pp, drafts.passes, drafts.sp, np.where(drafts.sp, 1, drafts.tp), drafts.ep * drafts.etp
        first, sort = distinct_rows(*keys)
        found = []
        for *key, grid in zip(*(each.take(first).tolist() for each in keys), strict=True):
            _, tp, cp, *_ = self._recipes(*key).T
            cuts = int(np.lcm.reduce(tp * cp))
            found.append(min(cuts, grid) > 1 and len(set(primes(cuts * grid))) > 1)
        return np.array(found).take(sort)

    def _by_recipe(self, drafts: Drafts) -> tuple[Drafts, Ints]:
        grid_tp = np.where(drafts.sp, 1, drafts.tp)
        drafts, parents = drafts.divided(
            (drafts.pp, drafts.passes, drafts.sp, grid_tp), _OUTSIDE_EXPERTS, self._recipes
        )
        return _kept(drafts, parents, _has_groups(drafts, drafts.tp))

    def _recipes_under(self, stages: int, passes: int, sp: int, tp: int) -> Ints:
        replicas = self._space.replicas(stages, passes)
        if self._by_memory:  # smaller microbatches never need more memory, once gradients accumulate at all
            replicas = {each for each in replicas if passes in (1, self._space.most_passes(each, stages))}
        recipes = self._listed(stages, sp, tp)
        return recipes[[each in replicas for each in recipes[:, 0].tolist()]]

    def _as_rows(self, stages: int, sp: int, tp: int) -> Ints:
        recipes = self._space.recipes(stages, sp, tp)
        rows = [(each.dp, each.tp, each.cp, each.sp, CONTEXTS.index(each.context)) for each in recipes]
        return np.array(rows, np.int64).reshape(-1, len(_OUTSIDE_EXPERTS))

    def _by_storage(self, drafts: Drafts) -> tuple[Drafts, Ints]:
        def storages(stages: int) -> list[tuple[int, int]]:
            return [
                (self._bounds.number(storage), devices)
                for storage in self._space.storages(stages)
                for devices in (0, *self._space.shard_devices(stages, storage))
            ]

        rows = np.arange(len(drafts.pp))
        # Asking the framework now keeps what it cannot run from going ahead of other drafts, if there are any.
        if not self._bounds.has_experts and not self._is_empty:
            drafts, rows = _kept(drafts, rows, self._is_admitted(drafts))
        if not len(rows):
            return drafts, rows
        drafts, parents = drafts.divided([drafts.pp], ("storage", "shard_devices"), storages)
        divides = drafts.shard_devices % (drafts.ep * drafts.etp) == 0
        return _kept(drafts, rows[parents], divides & _has_groups(drafts, 1 if self._bounds.has_experts else drafts.tp))

    def _is_admitted(self, drafts: Drafts) -> Bools:
        first, sort = distinct_rows(*drafts[: len(Degrees._fields)])
        return np.array([self._space.admits(each) for each in drafts.take(first).degrees()], bool).take(sort)

    def _known(self, drafts: Drafts, decided: Decided) -> list[Known]:
        tables = filter(None, map(self._space.table, set(drafts.pp.tolist())))
        return self._bounds.known(drafts, decided, {kind for table in tables for kind in table.sent_kinds.tolist()})

    def _bound(self, drafts: Drafts, known: list[Known]) -> Floats:
        found = np.full(len(drafts.pp), np.inf)
        for stages, rows in _grouped(drafts.pp):
            if table := self._space.table(stages):
                parts = [part.lines(table, columns[rows]) for part, columns in known]
                for passes, alike in _grouped(drafts.passes[rows]):
                    for start in range(0, len(alike), _SLICE):
                        some = alike[start : start + _SLICE]
                        lines = reduce(np.add, (each.take(which[some], 0) for each, which in parts))
                        found[rows[some]] = self._best_row(table, passes, lines)
        for part, columns in known:
            found[part.known.is_barred[columns]] = np.inf
        return found

    def _best_row(self, table: PipelineTable, passes: int, lines: Floats) -> Floats:
        if table not in self._weights:
            self._weights[table] = _weights_like(table, lines[0].copy())
        weights = self._weights[table](passes)
        of_time, of_memory = lines.T[: weights.seconds.shape[1]], lines.T[weights.seconds.shape[1] :]
        memory = weights.memory @ of_memory
        bounds = memory if self._by_memory else weights.seconds @ of_time
        bounds[memory > self._limit] = np.inf
        least: Floats = bounds.min(0, initial=np.inf)
        return least

    def _sieved(self, drafts: Drafts, bounds: Floats) -> Iterator[Sieved]:
        known = self._known(drafts, self._steps[-1].decided)
        columns = zip(bounds.tolist(), drafts.degrees(), *(field.tolist() for field in drafts[8:]), strict=True)
        for row, (bound, degrees, passes, number, shard_devices) in enumerate(columns):
            storage = self._bounds.storages[number]
            if shard_devices:
                experts = shard_devices // (degrees.ep * degrees.etp) if self._bounds.has_experts else 0
                storage = storage._replace(group=shard_devices // degrees.tp, expert_group=experts)
            yield Sieved(bound, degrees, storage, passes, partial(self._figures, known, row))

    def _figures(self, known: list[Known], row: int) -> Floats:
        figures = np.zeros((len(self._bounds.context.cost_graph.kinds), FIGURES))
        for part, columns in known:
            figures[part.kinds] = part.figures(int(columns[row]))
        return figures


def _weights_like(table: PipelineTable, line: Floats) -> Callable[[int], Bounds]:
    """For the rows that suit a count of microbatches."""
    time, memory = table.time_weights(line), cache(partial(table.memory_weights, line))

    def weights(passes: int) -> Bounds:
        rows = table.suited(passes)
        return Bounds((passes * time.each_pass + time.once).take(rows, 0), memory(table.filling(passes)).take(rows, 0))

    return cache(weights)


def _has_groups(drafts: Drafts, tp: Ints | int) -> Bools:
    """Whether the devices that share the shards out are several whole replicas."""
    devices = drafts.shard_devices
    has_groups: Bools = (devices == 0) | ((devices % tp == 0) & (devices > tp))
    return has_groups


def _grouped(values: Ints) -> Iterator[tuple[int, Ints]]:
    """Each value, with the places that have it."""
    return ((value, np.flatnonzero(values == value)) for value in sorted(set(values.tolist())))


def _kept(drafts: Drafts, parents: Ints, is_kept: Bools) -> tuple[Drafts, Ints]:
    rows = np.flatnonzero(is_kept)
    return drafts.take(rows), parents[rows]
