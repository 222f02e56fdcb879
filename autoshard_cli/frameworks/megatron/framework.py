"""What Megatron-LM runs: a stack of transformer layers, in one fixed layout for each recipe."""

from collections.abc import Iterator
from functools import lru_cache
from math import gcd, lcm

from msgspec.structs import replace

from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.model import CostModel, Policy
from autoshard_cli.errors import Diagnostic
from autoshard_cli.frameworks import features
from autoshard_cli.frameworks.base import Framework, Workload
from autoshard_cli.frameworks.megatron.cluster import Cluster
from autoshard_cli.frameworks.megatron.layout_limits import cluster_needs, configuration_needs, recipe_needs
from autoshard_cli.frameworks.megatron.memory import KernelChoices, MegatronMemory
from autoshard_cli.frameworks.megatron.model import MegatronModel
from autoshard_cli.frameworks.megatron.model_limits import departures, megatron_model
from autoshard_cli.ops.registry import Family
from autoshard_cli.ops.rule import Role
from autoshard_cli.plan.options import Switches
from autoshard_cli.plan.schema import Configuration, Plan

_VOCABULARY_MULTIPLE = 128


class Megatron(Framework):
    name = "megatron"
    title = "Megatron-LM"
    file_name = "flags.sh"
    platforms = ("nvidia",)
    layouts = "recipes"

    def objections(
        self, workload: Workload, configuration: Configuration, plan: Plan | None = None
    ) -> Iterator[Diagnostic]:
        yield from super().objections(workload, configuration, plan)
        yield from _to_the_model(workload)
        megatron, recipe = megatron_model(workload.model), configuration.recipe
        if isinstance(megatron, MegatronModel):
            needs = [*recipe_needs(megatron, recipe)] if recipe else []
            needs += configuration_needs(megatron, configuration)
            needs += cluster_needs(megatron, configuration, Cluster.of(workload))
            yield from (Diagnostic(f"Megatron-LM needs {need}") for need in needs)

    def default_switches(self, workload: Workload) -> Switches:
        """The fused loss is off because it holds 10 bytes for each logit, where the plain one holds 6."""
        return Switches(tp_overlap=_overlaps_safely(workload), ep_overlap=False, fused_loss=False, grad_dtype="float32")

    def habits(self, workload: Workload) -> Habits:
        by_node = Cluster.of(workload).runs_deep_ep
        return replace(
            super().habits(workload),
            keeps_expert_outputs=False,
            dispatches_by_node=by_node,
            packs_experts=True,
            copies_shards=False,
            gathers_float8=True,
        )

    def memory_model(self, workload: Workload, habits: Habits, policy: Policy) -> CostModel:
        kernels = KernelChoices(
            fused_loss=bool(self.switches(workload).fused_loss),
            fused_attention=Cluster.of(workload).fuses_attention,
            overlaps_dispatch=bool(self.switches(workload).ep_overlap and workload.structure.experts.factors),
            adds_loss=all(op.definition.family is not Family.LOSS for op in workload.graph.ops),
        )
        return MegatronMemory(habits, policy, kernels)

    def padding(self, workload: Workload) -> dict[str, int]:
        """To one size that every `tp` divides, so that recipes differ only in their layout."""
        structure = workload.structure
        vocabulary = structure.model_axes.vocabulary
        multiple = lcm(_VOCABULARY_MULTIPLE, gcd(structure.heads, workload.topology.devices))
        if vocabulary is None or vocabulary % multiple == 0:
            return {}
        return {Role.VOCABULARY.value: vocabulary + -vocabulary % multiple}

    def write(self, workload: Workload, plan: Plan) -> str:
        from autoshard_cli.frameworks.megatron.script import launch_script

        return launch_script(_admitted(workload), Cluster.of(workload), workload.structure.batch.extent, plan)

    def assumptions(self, habits: Habits, configuration: Configuration) -> list[str]:
        found = super().assumptions(habits, configuration)
        if habits.routing_imbalance and configuration.recipe and configuration.recipe.ep > 1:
            found.append(
                "memory has room for a router's worst microbatch (a topology file's routing_imbalance sets how much)"
            )
        return found

    def remarks(self, workload: Workload) -> list[str]:
        return departures(_admitted(workload))


FRAMEWORK = Megatron()


def _admitted(workload: Workload) -> MegatronModel:
    megatron = megatron_model(workload.model)
    assert isinstance(megatron, MegatronModel)
    return megatron


@lru_cache(maxsize=8)
def _to_the_model(workload: Workload) -> list[Diagnostic]:
    """The objections that hold under every configuration."""
    graph, problems = workload.model, [*features.untrue_gradients(FRAMEWORK, workload)]
    if not workload.training:
        problems.append(FRAMEWORK.cannot("a plan for inference", "Its flags launch training: leave out --phase."))
    if isinstance(reason := megatron_model(graph), str):
        return [*problems, Diagnostic(reason, "Plan with --target auto, which picks a framework that runs it.")]
    used = (name for at, op in enumerate(graph.ops) if at not in graph.constant_ops for name in op.inputs)
    if frozen := next((name for name in used if name in graph.parameters and not graph.parameters[name].trainable), ""):
        problems.append(FRAMEWORK.cannot(f"the frozen parameter {frozen!r}", "Its flags train every parameter."))
    return problems


@lru_cache(maxsize=8)
def _overlaps_safely(workload: Workload) -> bool:
    """Transformer Engine overlaps `tp` with the plain attention and MLP, in 16 bits or fewer, over one NVSwitch."""
    megatron, cluster, recipe = megatron_model(workload.model), Cluster.of(workload), workload.options.recipe
    if (
        isinstance(megatron, str)
        or megatron.latent
        or megatron.delta_net
        or megatron.is_hybrid
        or workload.precision == "fp32"
    ):
        return False
    return cluster.has_multicast and (not recipe or (bool(recipe.sp) and cluster.is_within_a_node(recipe.tp)))
