"""What a plan is measured against: perfect sharing, and plain data parallelism."""

from math import ceil

from msgspec.structs import replace

from autoshard_cli.cost.channels import Channel
from autoshard_cli.plan.options import Recipe
from autoshard_cli.plan.schema import Baseline
from autoshard_cli.planner.configuration import configuration_of
from autoshard_cli.planner.recipes import DataParallelism, Recipes
from autoshard_cli.planner.request import Request
from autoshard_cli.planner.schedules import Schedules
from autoshard_cli.planner.setup import Setup
from autoshard_cli.planner.spaces import batch_only
from autoshard_cli.search.agenda import BUDGET
from autoshard_cli.search.branch import Goal
from autoshard_cli.search.recipes import RecipeSearch
from autoshard_cli.search.solution import Solution
from autoshard_cli.sharding.storage import Storage


def perfect_sharing(setup: Setup) -> float:
    """A bound on any plan: one device's work, shared out with no communication."""
    ideal = setup.searched.ideal(setup.request.devices, 1)
    seconds = ideal[:, Channel.COMPUTE_FORWARD] + ideal[:, Channel.COMPUTE_BACKWARD]
    return float(seconds[setup.cost_graph.occurrences[0]].sum())


def data_parallel(setup: Setup, tolerance: float) -> dict[str, Solution]:
    """Each at its best under the limit, or else at its smallest. They obey pins and `--pipeline`, to compete."""
    request, schedules = setup.request, Schedules(setup.request, setup.timed)
    keeps_stages = request.plain or request.options.settings.stage_layers or not request.options.recipe
    stages = schedules.stage_counts[0] if keeps_stages else 1
    found: dict[str, Solution] = {}
    for storage in dict.fromkeys((request.storage_choices[0], request.storage_choices[-1])):
        if _is_recipe(setup, stages):
            space = DataParallelism(Recipes(request), schedules, storage, stages)
            search = RecipeSearch(setup.timed_recipes, space, request.limit)
            best = search.fastest() or search.smallest()
        else:
            best = _by_batch_strategy(setup, schedules, stages, storage, tolerance)
        if best:
            found.setdefault("FSDP" if storage.shards_weights and not storage.group else "data parallel", best)
    return found


def _is_recipe(setup: Setup, stages: int) -> bool:
    request = setup.request
    divides = setup.cost_graph.analysis.batch.size % (request.devices // stages) == 0
    return divides and not request.plain and request.framework.layouts != "fixed order"


def _by_batch_strategy(
    setup: Setup, schedules: Schedules, stages: int, storage: Storage, tolerance: float
) -> Solution | None:
    """The batch is cut as far as it divides, and the other devices repeat the work."""
    from autoshard_cli.search.joint import JointSearch
    from autoshard_cli.search.least_memory import smallest

    offered = schedules.of(batch_only(setup.request, setup.cost_graph).of, [stages])
    choices = [replace(each, storage=storage, recut=None) for each in offered]
    goal = Goal(setup.request.limit, tolerance)
    JointSearch(setup.timed, choices, goal).run(BUDGET)
    # There may be neither: MindSpore's search bars a parameter in two layouts, which the batch strategy may need.
    return goal.best or smallest(setup.timed, choices, BUDGET // 64)


def baseline_rows(setup: Setup, tolerance: float, known: dict[str, Solution] | None = None) -> list[Baseline]:
    """`known` is `data_parallel` of this setup, if the search has needed it. A baseline ignores strategy pins."""
    request, graph = setup.request, setup.request.workload.graph
    if any(op.strategy is not None for op in graph.ops):
        options = request.options
        # What a pin switches off stays off.
        off: dict[str, object] = {"zero": options.zero or 0, "recompute": request.recompute, "pipeline": request.stages}
        if request.microbatch is None and not options.settings.grad_accumulation_step:
            off["settings"] = options.settings.model_copy(update={"grad_accumulation_step": 1})
        unpinned = replace(graph, ops=tuple(replace(op, strategy=None) for op in graph.ops))
        setup, known = Setup(request.changed(graph=unpinned, **off)), None
    rows = [describe(setup, name, solution) for name, solution in (known or data_parallel(setup, tolerance)).items()]
    for row in rows:
        assert row.configuration
        replicas, stages = request.devices // row.configuration.stages, row.configuration.stages
        if row.recipe is None and setup.cost_graph.analysis.batch.size % replicas == 0:
            row.configuration.recipe = Recipe(dp=replicas, pp=stages)
    # A row gives the options that make it again, so it must be one that the framework would take.
    is_bound = request.framework.layouts == "recipes"
    return [row for row in rows if not is_bound or _is_admitted(request, row)]


def _is_admitted(request: Request, row: Baseline) -> bool:
    return row.configuration is not None and request.framework.admits(request.workload, row.configuration)


def describe(setup: Setup, name: str, solution: Solution) -> Baseline:
    configuration = configuration_of(setup.request, solution)
    return Baseline(
        name=name,
        step_seconds=solution.outcome.seconds,
        memory_bytes=ceil(solution.outcome.memory),
        fits=solution.outcome.memory <= setup.request.limit,
        recipe=configuration.recipe,
        configuration=configuration,
    )
