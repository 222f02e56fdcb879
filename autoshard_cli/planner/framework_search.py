"""The best plan that one framework can run."""

from functools import cache, cached_property
from typing import TYPE_CHECKING

from autoshard_cli.errors import InputError
from autoshard_cli.plan.schema import NO_PIPELINE, Configuration, Plan
from autoshard_cli.planner.assemble import Proof, assemble
from autoshard_cli.planner.baselines import baseline_rows, describe
from autoshard_cli.planner.configuration import asked_configuration, configuration_of
from autoshard_cli.planner.overflow import no_plan_fits
from autoshard_cli.planner.recipes import AdmittedRecipes, Recipes
from autoshard_cli.planner.request import Request
from autoshard_cli.planner.result import Result
from autoshard_cli.planner.schedules import Schedules
from autoshard_cli.planner.setup import Setup
from autoshard_cli.planner.spaces import Spaces, batch_only, beside_pins, by_heuristic, choose_spaces
from autoshard_cli.planner.tolerance import Tolerance
from autoshard_cli.search.agenda import Progress
from autoshard_cli.search.recipes import RecipeSearch
from autoshard_cli.search.solution import Solution

if TYPE_CHECKING:
    from autoshard_cli.planner.layout_search import LayoutSearch

_NEARLY = 1.01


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
        self.spaces = self._choose_spaces()
        is_large = self.setup.cost_graph.tied or not self.spaces.exact
        self._tolerance = Tolerance.of_large_problem(request.devices) if is_large else Tolerance()
        self._progress = progress
        self._admitted = AdmittedRecipes(self.recipes, self.schedules, must_run=self._promised)
        self._recipe_search = cache(lambda: RecipeSearch(self.setup.searched_recipes, self._admitted, request.limit))

    @cached_property
    def result(self) -> Result:
        if self.request.by_recipe:
            return self._over_recipes()
        if not self._layouts.choices:
            raise self._refusal()
        return self._layouts.result()

    def lacks_a_plan(self) -> bool:
        """It is proved that none fits, which is far quicker than finding the least memory."""
        return not self._fastest_recipe if self.request.by_recipe else self._layouts.lacks_a_plan()

    def may_fit_in(self, memory: int) -> bool:
        return not self.request.by_recipe or self._recipe_search().smallest(memory) is not None

    @cached_property
    def configuration(self) -> Configuration:
        return configuration_of(self.request, self.result.best)

    def plan(self) -> Plan:
        request, result = self.request, self.result
        baselines, recipe = baseline_rows(self.setup, self._tolerance.gap, result.baselines), None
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
        search = self._recipe_search()
        if not (fastest := self._fastest_recipe):
            least = search.smallest()
            raise no_plan_fits(self.request, least) if least else self._refusal()
        bound = fastest.outcome.seconds
        best = search.simplest(bound * (1 + self._tolerance.slack)) or fastest
        return Result(best, bound, best)

    @cached_property
    def _fastest_recipe(self) -> Solution | None:
        return self._recipe_search().fastest()

    @cached_property
    def _layouts(self) -> "LayoutSearch":
        from autoshard_cli.planner.layout_search import LayoutSearch  # a search over recipes starts without it

        return LayoutSearch(
            self.setup, self.schedules, self.spaces, self._recipe_search, self._tolerance, self._progress
        )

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
        if problems := self._admitted.fewest_objections():
            return InputError.of(problems)
        return self.schedules.refusal()

    def _is_scheduled_by_hand(self) -> bool:
        options = self.request.options
        given = options.pipeline, options.interleave, options.microbatch, options.settings.grad_accumulation_step
        return any(isinstance(each, int) for each in given)

    def _has_recipe(self) -> bool:
        space = AdmittedRecipes(self.recipes, self.schedules)
        recipes = (each for stages in self.schedules.stage_counts for each in self.recipes.outside_experts(stages))
        return any(space.admits(each) for each in recipes)

    def _choose_spaces(self) -> Spaces:
        options = self.request.options
        if self.request.by_recipe:
            return Spaces(f"the recipe {options.recipe}" if options.recipe else "every recipe", lambda _: ())
        if options.search == "data-parallel":
            return batch_only(self.request, self.setup.cost_graph)
        if self.request.by_heuristic:
            return by_heuristic(self.request, self.setup.searched)
        return beside_pins(choose_spaces(self.request, self.setup.cost_graph), self.request, self.setup.searched)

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
