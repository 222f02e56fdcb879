"""The recipes that divide a model, and that its framework admits."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from math import gcd, prod
from typing import get_args

from autoshard_cli.errors import Diagnostic, InputError
from autoshard_cli.factoring import divisors
from autoshard_cli.graph.structure import Structure, structure_of
from autoshard_cli.ops.rule import Role
from autoshard_cli.plan.options import ContextMethod, Recipe
from autoshard_cli.plan.schema import Configuration
from autoshard_cli.planner.configuration import common_storage, configured, fsdp_of
from autoshard_cli.planner.request import Request
from autoshard_cli.planner.schedules import Schedules
from autoshard_cli.search.drafts import Setting
from autoshard_cli.search.pipeline_table import PipelineTable, table_of
from autoshard_cli.sharding.recipe import Degrees, layout_of
from autoshard_cli.sharding.storage import Storage


class Recipes:
    """Which degrees divide the model."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.structure = structure = structure_of(request.graph)
        self._sequence = structure.sequence.size if structure.mixers and structure.sequence.factors else 1
        self._widest_tp, self._widest_etp = _widest_cuts(structure)
        self.expert_grids = cache(self._expert_grids)
        self.outside_experts = cache(self._outside_experts)

    def contexts(self, recipe: Recipe | Degrees) -> list[ContextMethod | None]:
        if recipe.cp == 1:
            return [None]
        asked = self.request.options.settings.context
        divides = self.structure.heads and self.structure.heads % (recipe.tp * recipe.cp) == 0
        return [each for each in get_args(ContextMethod) if asked in (None, each) and (each == "ring" or divides)]

    def check(self, recipe: Recipe) -> None:
        structure, devices, stage = self.structure, self.request.devices, recipe.dp * recipe.tp * recipe.cp
        if recipe.devices != devices:
            fix = f"Give --devices {recipe.devices}, or make dp * tp * pp * cp equal {devices}."
            raise InputError(f"recipe {recipe} takes {recipe.devices} devices, not {devices}", fix)
        if recipe.ep * recipe.etp > 1 and not structure.experts.factors:
            raise InputError(f"recipe {recipe}: the model has no experts for ep and etp to cut")
        for name, degree, subject, size in (
            ("dp", recipe.dp, "the batch", structure.batch.size),
            ("ep", recipe.ep, "the number of experts", structure.experts.size),
            ("ep * etp", recipe.ep * recipe.etp, "dp * tp * cp", stage),
            ("etp", recipe.etp, "the width of an expert", self._widest_etp),
            ("cp", recipe.cp, "the sequence", structure.sequence.size),
            ("tp", recipe.tp, "the heads and widths that all matrix products have in common", self._widest_tp),
            ("fsdp", recipe.fsdp or 1, "dp * cp", recipe.dp * recipe.cp),
            ("ep * etp", recipe.ep * recipe.etp, "fsdp * tp", recipe.fsdp * recipe.tp if recipe.fsdp else stage),
        ):
            if size % degree:
                raise InputError(f"recipe {recipe}: {name}={degree} does not divide {subject} ({size})")
        if not self.contexts(recipe):
            raise InputError(f"context=heads needs tp * cp to divide the {structure.heads} heads")

    def _expert_grids(self, stages: int) -> list[Degrees]:
        devices = self.request.devices // stages
        if given := self.request.options.recipe:
            return [Degrees.of(given, None)._replace(dp=devices // given.tp, cp=1)]
        grids = [
            Degrees(devices, pp=stages, ep=ep, etp=etp)
            for etp in divisors(gcd(devices, self._widest_etp))
            for ep in divisors(gcd(devices // etp, self.structure.experts.size))
        ]
        # Without sequence parallelism, only an expert that is cut as the other products are repeats no work.
        return grids + [
            Degrees(devices // tp, tp, stages, ep=ep, etp=etp, sp=0)
            for tp in divisors(gcd(devices, self._widest_tp))[1:]
            for etp in [gcd(tp, self._widest_etp)]
            for ep in divisors(gcd(devices // etp, self.structure.experts.size))
        ]

    def _outside_experts(self, stages: int) -> list[Degrees]:
        if given := self.request.options.recipe:
            return [Degrees.of(given, context) for context in self.contexts(given)]
        devices, structure, found = self.request.devices // stages, self.structure, []
        for cp in divisors(gcd(devices, self._sequence)):
            for tp in divisors(gcd(devices // cp, self._widest_tp)):
                if structure.batch.size % (dp := devices // cp // tp):
                    continue
                for context in self.contexts(Degrees(dp, tp, stages, cp)):
                    if not structure.mixers or structure.sequence.extent % (tp * cp) == 0:
                        found.append(Degrees(dp, tp, stages, cp, context=context))
                    if tp > 1:
                        found.append(Degrees(dp, tp, stages, cp, sp=0, context=context))
        return found


class AdmittedRecipes:
    """What `RecipeSearch` is offered."""

    def __init__(self, recipes: Recipes, schedules: Schedules, must_run: bool = True) -> None:
        """Without `must_run` the framework only lends its costs."""
        self.request = recipes.request
        self._recipes, self._schedules, self._must_run = recipes, schedules, must_run
        self._refused: list[Configuration] = []
        self.table = cache(self._table)
        self.admits = cache(self._admits)
        self.replicas = cache(self._suited_replicas)
        self._dense = cache(self._outside_experts)
        self.most_passes = cache(schedules.most_passes)
        self.most_interleave = schedules.most_interleave
        self._common = cache(self._common_storage)
        self._with_stages = cache(self._storages_with)

    def schedules(self) -> Iterator[tuple[int, int]]:
        for stages in self._stage_counts():
            yield from ((stages, passes) for passes in self._schedules.passes if self.replicas(stages, passes))

    def expert_grids(self, stages: int) -> Sequence[Degrees]:
        return self._without_lacked(self._recipes.expert_grids(stages))

    def recipes(self, stages: int, sp: int, tp: int) -> Sequence[Degrees]:
        found = self._dense(stages)
        if not self._recipes.structure.experts.factors:
            return found
        return [each for each in found if each.sp == sp and (sp or each.tp == tp)]

    def storages(self, stages: int) -> Sequence[Storage]:
        return self._with_stages(stages)

    def shard_devices(self, stages: int, storage: Storage) -> Sequence[int]:
        if self.request.options.recipe or not storage.zero or not self._must_run:
            return ()
        return divisors(self.request.devices // stages)[-2:0:-1]

    def admits_plan(self, setting: Setting) -> bool:
        return not self._must_run or self._is_run(self._configured(setting))

    def fewest_objections(self) -> list[Diagnostic]:
        """To what came nearest to running: a whole plan if any was turned down, or else a recipe."""
        framework, workload = self.request.framework, self.request.workload
        nearest = [each for each in self._refused if each.microbatch] or self._refused
        return min((list(framework.objections(workload, each)) for each in nearest), key=len, default=[])

    def _is_run(self, configuration: Configuration) -> bool:
        is_run = self.request.framework.admits(self.request.workload, configuration)
        if not is_run:
            self._refused.append(configuration)
        return is_run

    def _stage_counts(self) -> Sequence[int]:
        return self._schedules.stage_counts

    def _outside_experts(self, stages: int) -> Sequence[Degrees]:
        return self._without_lacked(self._recipes.outside_experts(stages))

    def _without_lacked(self, recipes: Sequence[Degrees]) -> Sequence[Degrees]:
        for name in self.request.framework.lacked_degrees if self._must_run else ():
            recipes = [each for each in recipes if getattr(each, name) == 1]
        return recipes

    def _suited_replicas(self, stages: int, passes: int) -> set[int]:
        counts = {degrees.dp for degrees in self._dense(stages)}
        return {replicas for replicas in counts if self._schedules.suits(passes, replicas, stages)}

    def _table(self, stages: int) -> PipelineTable | None:
        pipelines = self._schedules.pipelines.of(stages, for_recipes=True)
        return table_of(self._schedules.context.cost_graph, pipelines) if pipelines else None

    def _storages_with(self, stages: int) -> list[Storage]:
        """Those that store the parameters alike, as ZeRO 0 and 1 do frozen ones, are one."""
        distinct: dict[Storage | None, Storage] = {}
        for storage in self.request.storage_choices:
            if not self._must_run or self.request.admits(stages=stages, zero=self._zero(storage)):
                distinct.setdefault(self._common(storage), storage)
        return list(distinct.values())

    def _admits(self, degrees: Degrees, storage: Storage | None = None, accumulates: bool = False) -> bool:
        framework = self.request.framework
        if framework.one_mesh:
            layout = layout_of(degrees, self._recipes.structure.head_groups)
            if len(layout.axes) > framework.most_axes:
                return False
        if not self._must_run:
            return True
        recipe = degrees.recipe(fsdp_of(storage))
        zero = None if storage is None else self._zero(storage)
        chosen = {"recipe": recipe, "context": degrees.context, "stages": degrees.pp, "zero": zero}
        # Two microbatches stand for several. A pipeline may need more, so it is asked about its real number later.
        microbatches = 2 if accumulates and degrees.pp == 1 else 1
        return self._is_run(self.request.undecided.model_copy(update=chosen | {"microbatches": microbatches}))

    def stage_memory(self, setting: Setting) -> Iterable[dict[str, int]] | None:
        framework = self.request.framework
        if not framework.counts_stage_memory:
            return None
        return framework.stage_memory(self.request.workload, self._configured(setting))

    def _configured(self, setting: Setting) -> Configuration:
        degrees, storage, passes, partition, amount = setting
        return configured(self.request, degrees, self._common(storage), passes, partition, amount)

    def _zero(self, storage: Storage) -> int | None:
        common = self._common(storage)
        return common.zero if common and not common.by_rows else None

    def _common_storage(self, storage: Storage) -> Storage | None:
        context = self._schedules.context
        chosen = {variable: only for variable, (only,) in context.stored_as(storage).items()}
        return common_storage(self.request, context.cost_graph, chosen)


class DataParallelism(AdmittedRecipes):
    """The recipe that cuts only the batch, with one storage and so many stages."""

    def __init__(self, recipes: Recipes, schedules: Schedules, storage: Storage, stages: int) -> None:
        super().__init__(recipes, schedules, must_run=False)
        self._storage = storage._replace(expert_group=0)  # here the experts have the same replicas as the rest
        self._only = Degrees(self.request.devices // stages, pp=stages)

    def expert_grids(self, stages: int) -> Sequence[Degrees]:
        return [self._only]

    def storages(self, stages: int) -> Sequence[Storage]:
        return [self._storage]

    def _stage_counts(self) -> Sequence[int]:
        return [self._only.pp]

    def _outside_experts(self, stages: int) -> Sequence[Degrees]:
        return [self._only]


@lru_cache(maxsize=4)
def _widest_cuts(structure: Structure) -> tuple[int, int]:
    """Those that divide every product outside the experts, and every one among them."""
    dense, expert = [structure.heads], [0]
    for at, factors in structure.model_axes.factors.items():
        rule = structure.graph.ops[at].rule
        if rule.work and structure.model_axes.roles[at] is Role.WIDTH:
            width = prod(rule.factors[factor].size for factor in factors)
            (expert if at in structure.experts.factors else dense).append(width)
    return gcd(*dense) or 1, gcd(*expert) or 1
