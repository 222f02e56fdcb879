"""The search in which each operator has its own cuts, and in which recipes and baselines compete."""

from collections.abc import Callable
from functools import cached_property
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from autoshard_cli.errors import InputError
from autoshard_cli.planner.baselines import data_parallel, perfect_sharing
from autoshard_cli.planner.overflow import no_plan_fits
from autoshard_cli.planner.result import Result
from autoshard_cli.planner.schedules import Schedules
from autoshard_cli.planner.setup import Setup
from autoshard_cli.planner.spaces import Spaces, is_quickly_solved
from autoshard_cli.planner.tolerance import Tolerance
from autoshard_cli.search.agenda import BUDGET, Progress
from autoshard_cli.search.branch import Goal
from autoshard_cli.search.joint import JointSearch
from autoshard_cli.search.least_memory import smallest
from autoshard_cli.search.recipes import RecipeSearch
from autoshard_cli.search.solution import Solution
from autoshard_cli.search.sparing import with_memory_to_spare
from autoshard_cli.search.tasks import ScheduleChoice


class _FirstRun(NamedTuple):
    """It may have ended without a plan."""

    joint: JointSearch
    bound: float
    baselines: dict[str, Solution] | None


class LayoutSearch:
    def __init__(
        self,
        setup: Setup,
        schedules: Schedules,
        spaces: Spaces,
        recipe_search: Callable[[], RecipeSearch],
        tolerance: Tolerance,
        progress: Progress | None,
    ) -> None:
        self.request, self.setup, self.schedules, self.spaces = setup.request, setup, schedules, spaces
        self._recipe_search, self._tolerance, self._progress = recipe_search, tolerance, progress

    def lacks_a_plan(self) -> bool:
        return bool(self.choices) and self._first_run.bound == inf

    @cached_property
    def choices(self) -> list[ScheduleChoice]:
        return self.schedules.of(self.spaces.of, self.schedules.stage_counts)

    @property
    def _has_rivals(self) -> bool:
        """Recipes and baselines compete unless the user has narrowed the search to something that excludes them."""
        request, options = self.request, self.request.options
        is_narrowed = options.search != "dp" or options.mesh or (request.workload.free_layouts and not request.plain)
        return request.framework.layouts == "meshes" and not is_narrowed

    @property
    def _recipes_compete(self) -> bool:
        return self._has_rivals and not self.request.plain

    @cached_property
    def _first_run(self) -> _FirstRun:
        limit = self.request.limit
        baselines = data_parallel(self.setup, self._tolerance.gap) if self._has_rivals else None
        rivals = [each for each in (baselines or {}).values() if each.outcome.memory <= limit]
        rival = min(filter(None, [self._fastest_recipe, *rivals]), key=_seconds, default=None)
        goal = Goal(limit, self._tolerance.gap, rival, defended=rival is not None)
        joint = JointSearch(self.setup.searched, self.choices, goal, self._progress)
        return _FirstRun(joint, joint.run(BUDGET), baselines)

    def result(self) -> Result:
        options, (joint, bound, baselines) = self.request.options, self._first_run
        goal, recipe = joint.goal, self._fastest_recipe
        if goal.best is None:
            joint.challenge(self._smallest_that_fits())
            bound = joint.run(BUDGET)
        best = goal.best
        assert best is not None
        if options.search != "dp":
            bound = min(self._bound_for_heuristics(), _seconds(best))  # a heuristic has placements of its own
        # An odd mesh must earn its place: a recipe wins wherever that keeps the gap within the slack.
        if recipe and (
            simplest := self._recipe_search().simplest(max(_seconds(best), bound * (1 + self._tolerance.slack)))
        ):
            best = recipe = simplest
        elif not self._tolerance.is_exact and options.search == "dp" and options.cost_model == "time":
            best = with_memory_to_spare(best, bound * (1 + self._tolerance.slack))
        return Result(best, bound, recipe, baselines)

    @cached_property
    def _fastest_recipe(self) -> Solution | None:
        return self._recipe_search().fastest() if self._recipes_compete else None

    def _bound_for_heuristics(self) -> float:
        """The exact search's, on graphs so small that it costs next to nothing."""
        cost_graph, request = self.setup.cost_graph, self.request
        loose = request.framework.fixed_order(request.workload, request.devices).loosened()
        if not is_quickly_solved(cost_graph, loose):
            return perfect_sharing(self.setup)
        schedules = self.schedules.of(lambda n: [replace(loose, devices=n)], self.schedules.stage_counts)
        bound = JointSearch(self.setup.searched, schedules, Goal(request.limit, self._tolerance.gap)).run(BUDGET // 16)
        return bound if bound < inf else perfect_sharing(self.setup)

    def _smallest_that_fits(self) -> Solution:
        """It has tables of its own, so that the least that it names is found again under that limit."""
        request, setup = self.request, Setup(self.request)
        schedules = Schedules(request, setup.timed)
        choices = schedules.of(self.spaces.of, schedules.stage_counts)
        recipe = self._recipe_search().smallest() if self._recipes_compete else None
        least = smallest(
            setup.searched, choices, BUDGET if self._tolerance.is_exact else BUDGET // 3, recipe, enough=request.limit
        )
        if least is None:
            raise InputError(
                "no strategies give equal layouts where MindSpore's search demands them",
                "It does between the users of one parameter, and under elementwise_follow. Change or add pins there.",
            )
        if least.outcome.memory > request.limit:
            raise no_plan_fits(request, least)
        return least


def _seconds(solution: Solution) -> float:
    return solution.outcome.seconds
