"""A solution as the settings that a framework is launched with."""

from collections.abc import Mapping

from autoshard_cli.graph.structure import structure_of
from autoshard_cli.plan.schema import Configuration
from autoshard_cli.planner.request import Request
from autoshard_cli.search.cost_graph import CostGraph
from autoshard_cli.search.pipeline import Partition, layers_by_chunk
from autoshard_cli.search.recompute import Amount
from autoshard_cli.search.solution import Solution
from autoshard_cli.sharding.recipe import Degree, Degrees, RecipeLayout
from autoshard_cli.sharding.site import Site
from autoshard_cli.sharding.storage import Storage


def asked_configuration(request: Request) -> Configuration:
    """What the options fix, with all else left open."""
    options, recompute = request.options, request.recompute
    asked: dict[str, object] = {
        "recipe": options.recipe,
        "zero": options.zero if isinstance(options.zero, int) else None,
        "microbatches": options.settings.grad_accumulation_step,
        "stages": None if request.stages == "auto" else request.stages,
        "interleave": options.interleave if isinstance(options.interleave, int) else None,
        "recompute": None if recompute == "auto" or not request.policy.training else recompute,
        "recomputed_layers": options.settings.recompute_layers,
        "context": options.settings.context if options.recipe and options.recipe.cp > 1 else None,
    }
    if (layers := options.settings.stage_layers) and isinstance(request.stages, int):
        asked |= {"layers": list(layers), "interleave": asked["interleave"] or max(1, len(layers) // request.stages)}
    return request.undecided.model_copy(update={key: value for key, value in asked.items() if value is not None})


def configuration_of(request: Request, solution: Solution) -> Configuration:
    evaluator, layout, problem = solution.evaluator, solution.space, solution.problem
    partition = evaluator.partition
    degrees = None
    if isinstance(layout, RecipeLayout):
        sizes = {degree.name.lower(): layout.degree(degree) for degree in Degree}
        degrees = Degrees(**sizes, pp=partition.stages, sp=1 if layout.sequence_parallel else 0, context=layout.context)
    storage = common_storage(request, problem.cost_graph, {v: solution.storage(v) for v in problem.storages})
    amount = Amount.of(evaluator.recomputation, partition)
    found = configured(request, degrees, storage, problem.passes, partition, amount)
    if degrees is None and (replicas := _replicas(solution)):
        found.microbatch = max(1, problem.cost_graph.analysis.batch.size // problem.passes // replicas)
    return found


def configured(
    request: Request,
    degrees: Degrees | None,
    storage: Storage | None,
    passes: int,
    partition: Partition,
    amount: Amount,
) -> Configuration:
    structure = structure_of(request.graph)
    chosen = {
        "recipe": degrees and degrees.recipe(fsdp_of(storage)),
        "zero": storage.zero if storage and not storage.by_rows else None,
        "microbatch": degrees and max(1, structure.batch.size // passes // degrees.dp),
        "microbatches": passes,
        "stages": partition.stages,
        "interleave": partition.interleave,
        "layers": list(layers_by_chunk(structure, partition)),
        "recompute": amount.mode if amount.layers else "none",
        "recomputed_layers": amount.layers if amount.mode == "full" else 0,
        "context": degrees and degrees.context,
    }
    return request.undecided.model_copy(update=chosen)


def fsdp_of(storage: Storage | None) -> int | None:
    return storage.group if storage and storage.zero and storage.group else None


def common_storage(request: Request, cost_graph: CostGraph, chosen: Mapping[int, Storage]) -> Storage | None:
    """The storage of every parameter that was offered it; None where they differ."""
    furthest = max(chosen.values(), default=Storage())
    names = {variable: name for name, variable in cost_graph.storage_variables.items()}
    others = (names[variable] for variable, storage in chosen.items() if storage != furthest)
    return None if any(furthest.is_like(each) for name in others for each in request.storages(name)) else furthest


def as_run(request: Request, solution: Solution, configuration: Configuration | None = None) -> Solution:
    """With the framework's own count of memory, if it has one."""
    if not request.framework.counts_stage_memory:
        return solution
    configuration = configuration or configuration_of(request, solution)
    return solution.with_memory(request.framework.stage_memory(request.workload, configuration))


def _replicas(solution: Solution) -> int:
    """Into how many parts the heavy operators cut the batch; 0 if there is no batch."""
    variables = enumerate(solution.problem.cost_graph.variables)
    sites = [(v, site) for v, site in variables if isinstance(site, Site) and site.batch is not None]
    heavy = [(v, site) for v, site in sites if site.rule.work and not site.unbound] or sites
    return max((solution.placement(v).cut([site.batch or 0]) for v, site in heavy), default=0)
