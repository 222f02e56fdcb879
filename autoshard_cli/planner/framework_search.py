"""The best plan that one framework can run."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import NamedTuple

from autoshard_cli.cost.channels import Channel
from autoshard_cli.errors import InputError
from autoshard_cli.plan.schema import NO_PIPELINE, Configuration, Plan
from autoshard_cli.planner.assemble import Proof, assemble
from autoshard_cli.planner.baselines import baseline_rows, data_parallel, describe
from autoshard_cli.planner.configuration import asked_configuration, configuration_of
from autoshard_cli.planner.overflow import no_plan_fits
from autoshard_cli.planner.recipes import AdmittedRecipes, Recipes
from autoshard_cli.planner.request import Request
from autoshard_cli.planner.schedules import Schedules
from autoshard_cli.planner.setup import Setup
from autoshard_cli.planner.spaces import Spaces, batch_only, beside_pins, by_heuristic, choose_spaces, is_quickly_solved
from autoshard_cli.search.agenda import BUDGET, Progress
from autoshard_cli.search.branch import EXACT, Goal
from autoshard_cli.search.joint import JointSearch
from autoshard_cli.search.least_memory import smallest
from autoshard_cli.search.recipes import RecipeSearch
from autoshard_cli.search.solution import Solution
from autoshard_cli.search.sparing import with_memory_to_spare
from autoshard_cli.search.tasks import ScheduleChoice

_TOLERANCE = 0.0009
_CLUSTER_TOLERANCE = 0.0045
_CLUSTER = 64  # devices
_SLACK = 0.00499  # predictions are far less exact than this, so within it a large problem takes the simplest plan
_NEARLY = 1.01


@dataclass(frozen=True)
class Result:
    best: Solution
    bound: float
    recipe: Solution | None  # the best recipe, where recipes were searched
    baselines: dict[str, Solution] | None = None


class FirstRun(NamedTuple):
    """Of the search over operators. It may have ended without a plan."""

    joint: JointSearch
    bound: float
    baselines: dict[str, Solution] | None


class FrameworkSearch:
    def __init__(self, request: Request, progress: Progress | None = None) -> None:
        """Refuses, before any work, what the framework cannot run."""
        options = request.options
        # MindSpore's objective can be asked of any options. Only `--target` promises an export.
        self._promised = options.cost_model == "time" or options.target == "mindspore"
        if self._promised:
            request.framework.require(request.workload, asked_configuration(request))
        self.request = request
        self.recipes = Recipes(request)
        if options.recipe:
            self.recipes.check(options.recipe)
        self.setup = Setup(request)
        self.schedules = Schedules(request, self.setup.timed)
        self._progress = progress
        self.spaces = self._choose_spaces()
        self._is_large = self.setup.cost_graph.tied or not self.spaces.exact
        loose = _CLUSTER_TOLERANCE if request.devices > _CLUSTER else _TOLERANCE
        self.tolerance = loose if self._is_large else EXACT

    @cached_property
    def result(self) -> Result:
        return self._over_recipes() if self.request.by_recipe else self._over_layouts()

    def lacks_a_plan(self) -> bool:
        """It is proved that none fits, which is far quicker than finding the least memory."""
        if self.request.by_recipe:
            return not self._fastest_recipe
        return bool(self._schedule_choices) and self._first_run.bound == inf

    def may_fit_in(self, memory: int) -> bool:
        return not self.request.by_recipe or self._recipe_search.smallest(memory) is not None

    @cached_property
    def configuration(self) -> Configuration:
        return configuration_of(self.request, self.result.best)

    def plan(self) -> Plan:
        request, result = self.request, self.result
        baselines, recipe = baseline_rows(self.setup, self.tolerance, result.baselines), None
        if result.recipe and not request.options.recipe:
            baselines.append(describe(self.setup, "best recipe", result.recipe))
        if result.recipe and result.recipe.outcome.seconds <= _NEARLY * result.best.outcome.seconds:
            recipe = configuration_of(request, result.recipe).recipe
        proof = Proof(result.bound, self._words(), baselines, recipe)
        plan = assemble(self.setup, result.best, proof, self.configuration)
        if self._promised:
            request.framework.require(request.workload, self.configuration, plan)
        return plan

    def _over_recipes(self) -> Result:
        search = self._recipe_search
        if not (fastest := self._fastest_recipe):
            least = search.smallest()
            raise no_plan_fits(self.request, least) if least else self._refusal()
        best = search.simplest(_seconds(fastest) * (1 + self._slack)) or fastest
        return Result(best, _seconds(fastest), best)

    @cached_property
    def _schedule_choices(self) -> list[ScheduleChoice]:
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
    def _first_run(self) -> FirstRun:
        limit = self.request.limit
        baselines = data_parallel(self.setup, self.tolerance) if self._has_rivals else None
        rivals = [each for each in (baselines or {}).values() if each.outcome.memory <= limit]
        recipe = self._fastest_recipe if self._recipes_compete else None
        rival = min(filter(None, [recipe, *rivals]), key=_seconds, default=None)
        goal = Goal(limit, self.tolerance, rival, defended=rival is not None)
        joint = JointSearch(self.setup.searched, self._schedule_choices, goal, self._progress)
        return FirstRun(joint, joint.run(BUDGET), baselines)

    def _over_layouts(self) -> Result:
        if not self._schedule_choices:
            raise self._refusal()
        options, (joint, bound, baselines) = self.request.options, self._first_run
        goal, recipe = joint.goal, self._fastest_recipe if self._recipes_compete else None
        if goal.best is None:
            joint.challenge(self._smallest_that_fits())
            bound = joint.run(BUDGET)
        best = goal.best
        assert best is not None
        if options.search != "dp":
            bound = min(self._bound_for_heuristics(), _seconds(best))  # a heuristic has placements of its own
        # An odd mesh must earn its place: a recipe wins wherever that keeps the gap within the slack.
        if recipe and (simplest := self._recipe_search.simplest(max(_seconds(best), bound * (1 + self._slack)))):
            best = recipe = simplest
        elif self._is_large and options.search == "dp" and options.cost_model == "time":
            best = with_memory_to_spare(best, bound * (1 + _SLACK))
        return Result(best, bound, recipe, baselines)

    @property
    def _slack(self) -> float:
        return _SLACK if self._is_large else EXACT

    @cached_property
    def _fastest_recipe(self) -> Solution | None:
        return self._recipe_search.fastest()

    @cached_property
    def _recipe_search(self) -> RecipeSearch:
        space = AdmittedRecipes(self.recipes, self.schedules, must_run=self._promised)
        return RecipeSearch(self.setup.searched_recipes, space, self.request.limit)

    def _refusal(self) -> InputError:
        """Why the options leave nothing to search."""
        request = self.request
        asked = asked_configuration(request)
        if isinstance(request.microbatch, int):
            accumulating = asked.model_copy(update={"microbatches": 2})
            if problems := list(request.framework.objections(request.workload, accumulating)):
                return InputError.of(problems)
        if request.options.recipe:
            context = self.recipes.contexts(request.options.recipe)[0]
            request.framework.require(request.workload, asked.model_copy(update={"context": context}))
        elif request.by_recipe and not (self._has_recipe() and self._is_scheduled_by_hand()):
            what = f"the model and its batch of {self.recipes.structure.batch.size}"
            cause = f"no recipe of {request.framework.title} divides {what} over {request.devices} devices"
            return InputError(cause, "Give a batch that the device count divides.")
        return self.schedules.refusal()

    def _is_scheduled_by_hand(self) -> bool:
        options = self.request.options
        given = options.pipeline, options.interleave, options.microbatch, options.settings.grad_accumulation_step
        return any(isinstance(each, int) for each in given)

    def _has_recipe(self) -> bool:
        space = AdmittedRecipes(self.recipes, self.schedules)
        recipes = (each for stages in self.schedules.stage_counts for each in self.recipes.outside_experts(stages))
        return any(space.admits(each) for each in recipes)

    def _bound_for_heuristics(self) -> float:
        """The exact search's, on graphs so small that it costs next to nothing."""
        cost_graph, request = self.setup.cost_graph, self.request
        loose = request.framework.fixed_order(request.workload, request.devices).loosened()
        if not is_quickly_solved(cost_graph, loose):
            return perfect_sharing(self.setup)
        schedules = self.schedules.of(lambda n: [replace(loose, devices=n)], self.schedules.stage_counts)
        bound = JointSearch(self.setup.searched, schedules, Goal(request.limit, self.tolerance)).run(BUDGET // 16)
        return bound if bound < inf else perfect_sharing(self.setup)

    def _choose_spaces(self) -> Spaces:
        options = self.request.options
        if self.request.by_recipe:
            return Spaces(f"the recipe {options.recipe}" if options.recipe else "every recipe", lambda _: ())
        if options.search == "data-parallel":
            return batch_only(self.request, self.setup.cost_graph)
        if self.request.by_heuristic:
            return by_heuristic(self.request, self.setup.searched)
        return beside_pins(choose_spaces(self.request, self.setup.cost_graph), self.request, self.setup.searched)

    def _smallest_that_fits(self) -> Solution:
        """It has tables of its own, so that the least that it names is found again under that limit."""
        request, setup = self.request, Setup(self.request)
        schedules = Schedules(request, setup.timed)
        choices = schedules.of(self.spaces.of, schedules.stage_counts)
        recipe = self._recipe_search.smallest() if self._recipes_compete else None
        least = smallest(
            setup.searched, choices, BUDGET // 3 if self._is_large else BUDGET, recipe, enough=request.limit
        )
        if least is None:
            raise InputError(
                "no strategies give equal layouts where MindSpore's search demands them",
                "It does between the users of one parameter, and under elementwise_follow. Change or add pins there.",
            )
        if least.outcome.memory > request.limit:
            raise no_plan_fits(request, least)
        return least

    def _words(self) -> str:
        cost_graph = self.setup.cost_graph
        words = [self.spaces.words, *self.schedules.words()]
        request = self.request
        is_open = request.stages == "auto" and request.devices > 1 and not request.by_recipe
        if is_open and not request.admits(stages=2):
            words.append(f"{NO_PIPELINE}, since {request.framework.title} runs none here (--target any searches them)")
        if any(len(offered) > 1 for offered in self.setup.storages.values()):
            words.append("every ZeRO level" if self.request.by_recipe else "storage by parameter")
        if self.request.options.settings.epsilon:
            words.append("each operator's cheapest candidates")
        if cost_graph.tied and not self.request.by_recipe:
            words.append("identical layers sharded alike")
        return "; ".join(words)


def perfect_sharing(setup: Setup) -> float:
    """A bound on any plan: one device's work, shared out with no communication."""
    ideal = setup.searched.ideal(setup.request.devices, 1)
    seconds = ideal[:, Channel.COMPUTE_FORWARD] + ideal[:, Channel.COMPUTE_BACKWARD]
    return float(seconds[setup.cost_graph.occurrences[0]].sum())


def _seconds(solution: Solution) -> float:
    return solution.outcome.seconds
