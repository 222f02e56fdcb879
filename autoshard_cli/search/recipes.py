"""The search over recipes. Each has one layout, so nothing is solved: they are costed, best bound first.

A task is a recipe with its microbatches and storage, and stands for all its rows: the ways to cut it into stages and to
recompute. Each time that it heads the queue, its best row is tried. The first finished plan to head it is the best.
"""

import heapq
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from autoshard_cli.search.drafts import RecipeSpace, Setting
from autoshard_cli.search.pipeline_table import Bounds, PipelineTable, figures_of
from autoshard_cli.search.recipe_bounds import RecipeBounds
from autoshard_cli.search.sieve import Sieve, Sieved
from autoshard_cli.search.solution import Solution
from autoshard_cli.sharding.layout import Bools, Floats
from autoshard_cli.sharding.recipe import layout_of

_HOPELESS = 1.05  # of the limit. A checkpoint or a buffer can make a frugal plan a little larger than another.
_ROUNDING = 1 + 1e-12  # a bound adds the same figures as the evaluator, in another order


class RecipeTask(NamedTuple):
    recipe: Sieved
    bounds: Bounds | None = None  # None until it first heads the queue. A row that has been tried takes for ever.
    solution: Solution | None = None


Key = tuple[float, ...]
Ranking = Callable[[RecipeTask, Bounds], tuple[Key, int] | None]  # a task's best key and its row, unless it has none
Entry = tuple[Key, int, RecipeTask]


class RecipeSearch:
    def __init__(self, bounds: RecipeBounds, space: RecipeSpace, limit: float) -> None:
        self._bounds = bounds
        self._context = bounds.context
        self._space = space
        self._limit = limit
        self._numbers = count(step=-1)  # of equal tasks the newest goes first, since it is nearest to a plan
        self._queue: list[Entry] = []
        self._sieve = Sieve(bounds, space, limit * _ROUNDING, by_memory=False)
        self._is_too_large = cache(self._counts_over)
        self._fits = cache(self._stays_within)
        self._ceiling = np.inf  # just under the least memory of any plan so far, since many tie with it
        self._solution = lru_cache(maxsize=16)(self._solution_of)

    def fastest(self) -> Solution | None:
        """Of those that fit."""

        def by_time(_: RecipeTask, bounds: Bounds) -> tuple[Key, int] | None:
            return _least_row(bounds.seconds, bounds.memory <= self._limit * _ROUNDING)

        return self._first_plan(self._queue, self._sieve, by_time, self._limit)

    def simplest(self, seconds: float) -> Solution | None:
        """Of those that fit within `seconds`; then by chunks, memory and ZeRO level. It follows `fastest`."""

        def by_simplicity(task: RecipeTask, bounds: Bounds) -> tuple[Key, int] | None:
            table = self._table(task)
            rows = np.flatnonzero((bounds.memory <= self._limit * _ROUNDING) & (bounds.seconds <= seconds * _ROUNDING))
            if not len(rows):
                return None
            row = int(rows[np.lexsort((bounds.memory[rows], table.interleaves[rows], table.techniques[rows]))[0]])
            techniques = _techniques(task.recipe) + int(table.techniques[row])
            return (techniques, int(table.interleaves[row]), float(bounds.memory[row]), task.recipe.storage.zero), row

        while self._sieve.lowest <= seconds * _ROUNDING:
            self._add(self._queue, self._sieve.advance(seconds * _ROUNDING))
        near = [task for key, _, task in sorted(self._queue, reverse=True) if key[0] <= seconds * _ROUNDING]
        queue: list[Entry] = []
        for task in near:
            self._push(queue, task, by_simplicity, (_techniques(task.recipe),))
        return self._first_plan(queue, None, by_simplicity, self._limit)

    def smallest(self, most: float = np.inf) -> Solution | None:
        """The plan of least memory, whatever its time; None if the framework admits none within `most` bytes."""

        def by_memory(_: RecipeTask, bounds: Bounds) -> tuple[Key, int] | None:
            return _least_row(bounds.memory, (bounds.seconds < np.inf) & (bounds.memory <= most * _ROUNDING))

        self._ceiling = most
        return self._first_plan([], Sieve(self._bounds, self._space, most * _ROUNDING, by_memory=True), by_memory, None)

    def _first_plan(
        self, queue: list[Entry], sieve: Sieve | None, rank: Ranking, limit: float | None
    ) -> Solution | None:
        """With no `limit` at all, memory is what is ranked."""
        while True:
            while sieve and sieve.lowest < (queue[0][0][0] if queue else np.inf):
                self._add(queue, sieve.advance())
            if not queue:
                return None
            if solution := queue[0][2].solution:
                return solution
            key, _, task = heapq.heappop(queue)
            if task.bounds is None:
                following = self._bounded(task)
            else:
                ranked = rank(task, task.bounds)
                assert ranked
                following = self._with_row_tried(task, task.bounds, ranked[1], limit or self._ceiling)
            for each in reversed(following):
                self._push(queue, each, rank, key)

    def _add(self, queue: list[Entry], recipes: list[Sieved]) -> None:
        for recipe in reversed(recipes):
            heapq.heappush(queue, ((recipe.bound,), next(self._numbers), RecipeTask(recipe)))

    def _push(self, queue: list[Entry], task: RecipeTask, rank: Ranking, key: Key) -> None:
        """A task that has no bounds yet waits under the `key` that is given."""
        if task.bounds is not None:
            ranked = rank(task, task.bounds)
            if ranked is None:
                return
            key = ranked[0]
        heapq.heappush(queue, (key, next(self._numbers), task))

    def _bounded(self, task: RecipeTask) -> list[RecipeTask]:
        """With each row's bounds, unless the framework cannot run it."""
        _, degrees, storage, passes, figures = task.recipe
        if not self._space.admits(degrees, storage, passes > 1):
            return []
        return [task._replace(bounds=self._table(task).bounds(figures(), passes))]

    def _with_row_tried(self, task: RecipeTask, bounds: Bounds, row: int, limit: float) -> list[RecipeTask]:
        """That row's plan, and the task without it. Rows that turn out too large go as well."""
        table, seconds = self._table(task), bounds.seconds.copy()
        seconds[row] = np.inf
        rest = task._replace(bounds=Bounds(seconds, bounds.memory))
        if limit < np.inf and self._is_hopeless(self._setting(task, table.frugal[row]), limit):
            seconds[table.frugal == table.frugal[row]] = np.inf
            return [rest]
        series = next(rows for rows in table.series if row in rows)
        if not self._space.admits_plan(self._setting(task, row)):
            if not any(self._space.admits_plan(self._setting(task, at)) for at in (series[0], series[-1]) if at != row):
                seconds[series] = np.inf  # it is the cut that the framework objects to
            return [rest]
        if limit < np.inf and not self._fits(self._setting(task, row), limit):
            seconds[self._too_large(task, series, row, limit)] = np.inf
            return [rest]
        solution = self._solution(self._setting(task, row))
        self._ceiling = min(self._ceiling, solution.outcome.memory / _ROUNDING)
        exact = Bounds(np.full(len(seconds), np.inf), np.full(len(seconds), solution.outcome.memory))
        exact.seconds[row] = solution.outcome.seconds
        # The other rows have the same terms, and so can now be bounded by the true figures.
        figures = np.maximum(task.recipe.figures(), figures_of(self._context.cost_graph.least_by_kind(solution.values)))
        tighter = Bounds(*np.maximum(table.bounds(figures, task.recipe.passes), (seconds, bounds.memory)))
        return [task._replace(bounds=exact, solution=solution), task._replace(bounds=tighter)]

    def _too_large(self, task: RecipeTask, series: range, row: int, limit: float) -> range:
        """Rows around one that is. Memory falls along a series, but may rise a little before its end."""

        def fits(at: int, most: float) -> bool:
            return self._fits(self._setting(task, at), most)

        most = limit if fits(series[-1], limit) else _HOPELESS * limit
        if not fits(series[-1], most):
            return series
        later = series[series.index(row) + 1 :]
        end = row + 1 + bisect_left(later[:-1], True, key=lambda at: fits(at, most))
        return range(row if fits(row, _HOPELESS * limit) else series[0], end)

    def _table(self, task: RecipeTask) -> PipelineTable:
        table = self._space.table(task.recipe.degrees.pp)
        assert table
        return table

    def _setting(self, task: RecipeTask, row: int) -> Setting:
        return Setting(task.recipe.degrees, task.recipe.storage, task.recipe.passes, *self._table(task).rows[row])

    def _is_hopeless(self, setting: Setting, limit: float) -> bool:
        """By the framework's own count, at the smallest microbatch. That count may be far above the bounds."""
        passes = (
            setting.passes if setting.passes == 1 else self._space.most_passes(setting.degrees.dp, setting.degrees.pp)
        )
        return self._is_too_large(setting._replace(passes=passes), _HOPELESS * limit)

    def _counts_over(self, setting: Setting, limit: float) -> bool:
        return any(sum(stage.values()) > limit for stage in self._space.stage_memory(setting) or ())

    def _stays_within(self, setting: Setting, limit: float) -> bool:
        if (stages := self._space.stage_memory(setting)) is None:
            return self._solution(setting).outcome.memory <= limit
        return all(sum(stage.values()) <= limit for stage in stages)

    def _solution_of(self, setting: Setting) -> Solution:
        context, (degrees, storage, passes, partition, amount) = self._context, setting
        layout = layout_of(degrees, context.analysis.structure.head_groups)
        problem = context.problem(layout, context.devices // degrees.pp, passes, storage)
        solution = Solution.of(layout, problem, context.evaluator(partition, amount), [0] * len(problem.domains))
        return solution.with_memory(self._space.stage_memory(setting))


def _least_row(figures: Floats, is_open: Bools) -> tuple[Key, int] | None:
    figures = np.where(is_open, figures, np.inf)
    row = int(figures.argmin())
    return ((float(figures[row]),), row) if figures[row] < np.inf else None


def _techniques(recipe: Sieved) -> int:
    """How many a run has to get right."""
    (_, tp, pp, cp, ep, etp, _, _), storage = recipe.degrees, recipe.storage
    return [*(degree > 1 for degree in (tp, pp, cp, ep, etp)), storage.zero > 1, storage.group > 0].count(True)
