"""What the JAX export runs: partition specs on one mesh, and for many transformers the same plan in MaxText."""

from collections.abc import Iterator
from math import gcd, prod

from msgspec.structs import replace

from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.model import CostModel, Policy
from autoshard_cli.errors import Diagnostic
from autoshard_cli.factoring import divisors
from autoshard_cli.frameworks import features
from autoshard_cli.frameworks.base import Framework, Workload
from autoshard_cli.frameworks.jax.maxtext import maxtext_obstacles, suits_maxtext
from autoshard_cli.frameworks.jax.memory import TpuMemory
from autoshard_cli.frameworks.jax.reduction import loss_reduction
from autoshard_cli.frameworks.jax.shards import EqualShards, may_stay_whole, shard_dimension
from autoshard_cli.ops.rule import Role
from autoshard_cli.plan.options import Switches
from autoshard_cli.plan.schema import Configuration, Plan
from autoshard_cli.sharding.storage import Storage


class Jax(Framework):
    """Any layout on one mesh."""

    name = "jax"
    title = "JAX"
    platforms = ("nvidia", "amd", "tpu")
    one_mesh = True
    techniques = frozenset({"freeze"})
    storages: tuple[Storage, ...] = (Storage(), Storage(by_rows=True), Storage(3))

    def runtime(self, workload: Workload) -> Framework:
        if not _goes_by_recipe(workload):
            return FRAMEWORK
        return _MAXTEXT if suits_maxtext(workload) else _RECIPES

    def objections(
        self, workload: Workload, configuration: Configuration, plan: Plan | None = None
    ) -> Iterator[Diagnostic]:
        yield from super().objections(workload, configuration, plan)
        yield from features.pipeline(self, configuration)
        if not (workload.training and loss_reduction(workload.graph)):
            unless = " unless it trains a model whose only result is a mean or a sum over the batch"
            yield from features.microbatches(self, configuration, unless)
        for problem in features.zero(self, configuration, plan, 1, 2):
            yield Diagnostic(problem.cause, "Give --zero 3, which shards the weights with their optimizer state.")
        yield from features.fp8(self, workload)
        yield from features.untrue_gradients(self, workload)
        if plan and configuration.stages == 1:
            from autoshard_cli.frameworks.jax.module import stored_cuts

            yield from features.refusals(lambda: stored_cuts(workload.graph, plan, self.most_axes))

    def default_switches(self, workload: Workload) -> Switches:
        return Switches(compile=True)

    def habits(self, workload: Workload) -> Habits:
        # XLA sums a gradient in the type of the product that made it, keeps both operands of a gate's product, and
        # cuts a sequence into contiguous parts. It gathers each parameter straight into place, with no flat buffer.
        habits = super().habits(workload)
        return replace(habits, sync_bytes=1, fused_gates=False, balances_context=False, copies_shards=False)

    def memory_model(self, workload: Workload, habits: Habits, policy: Policy) -> CostModel:
        on_tpus = workload.topology.device.platform == "tpu"
        return TpuMemory(habits, policy) if on_tpus else super().memory_model(workload, habits, policy)

    def constraints(self, workload: Workload) -> list[CostModel]:
        """Where the user insists on ZeRO 3 and there is no choice left, the refusal names the parameter instead."""
        options = workload.options
        has_choice = self.layouts == "recipes" and not options.recipe and _may_have_equal_shards(workload)
        insists = options.zero == 3 or (options.recipe and options.recipe.fsdp)
        return [] if insists and not has_choice else [EqualShards()]

    def write(self, workload: Workload, plan: Plan) -> str:
        from autoshard_cli.frameworks.jax.module import jax_module

        return jax_module(workload, plan, self.most_axes)


class JaxRecipes(Jax):
    """A transformer, in the layouts that JAX's training libraries have."""

    layouts = "recipes"
    has_meshes_too = True
    most_axes = 8  # more than a recipe can have
    storages = (Storage(), Storage(3))


class MaxText(JaxRecipes):
    """A transformer that MaxText builds, in the plans that it runs as well as the module does."""

    def objections(
        self, workload: Workload, configuration: Configuration, plan: Plan | None = None
    ) -> Iterator[Diagnostic]:
        yield from super().objections(workload, configuration, plan)
        yield from map(Diagnostic, maxtext_obstacles(workload, configuration))

    def habits(self, workload: Workload) -> Habits:
        return replace(super().habits(workload), balances_context=True)


def _goes_by_recipe(workload: Workload) -> bool:
    """True of a transformer that some recipe divides, unless the options ask for what recipes do not have."""
    options, settings, structure = workload.options, workload.options.settings, workload.structure
    by_rows = options.shards_by_rows
    arrives_cut = settings.full_batch or settings.dataset_strategy
    if workload.free_layouts or by_rows or arrives_cut or not settings.all_to_all or not structure.mixers:
        return False
    left = workload.topology.devices // gcd(workload.topology.devices, structure.batch.size)
    if structure.sequence.factors:
        left //= gcd(left, structure.sequence.size)
    axes, ops = structure.model_axes, workload.graph.ops
    widths = (
        prod(ops[at].rule.factors[factor].size for factor in factors)
        for at, factors in axes.factors.items()
        if ops[at].rule.work and axes.roles[at] is Role.WIDTH
    )
    return bool(options.recipe) or left == 1 or (gcd(structure.heads, *widths) or 1) % left == 0


def _may_have_equal_shards(workload: Workload) -> bool:
    """Whether some `tp` leaves a number of replicas that divides a dimension of every weight."""
    graph, devices = workload.graph, workload.topology.devices
    shapes = {graph.tensors[name].shape for name in graph.parameters}
    return any(
        all(may_stay_whole(shape) or shard_dimension(shape, devices // tp) is not None for shape in shapes)
        for tp in divisors(gcd(devices, workload.structure.heads or 1))
    )


FRAMEWORK, _RECIPES, _MAXTEXT = Jax(), JaxRecipes(), MaxText()
