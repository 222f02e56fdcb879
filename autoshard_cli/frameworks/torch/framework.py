"""PyTorch. A Hugging Face config runs as the user's own model; any other graph runs operator by operator."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import MappingProxyType

from msgspec.structs import replace

from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.model import CostModel, Policy
from autoshard_cli.errors import Diagnostic
from autoshard_cli.frameworks import features
from autoshard_cli.frameworks.base import Framework, Workload
from autoshard_cli.frameworks.torch.equal_rows import EqualRows
from autoshard_cli.frameworks.torch.limits import limits_of
from autoshard_cli.frameworks.torch.memory import NativeMemory, optimizer_of
from autoshard_cli.frameworks.torch.native import OPTIMIZERS, native_module
from autoshard_cli.frameworks.torch.operator_memory import LeastEagerMemory, OperatorMemory
from autoshard_cli.frameworks.torch.run import RunSettings
from autoshard_cli.frameworks.torch.units import parts_of
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.options import Switches
from autoshard_cli.plan.schema import Configuration, Plan
from autoshard_cli.sharding.storage import Storage


class Torch(Framework):
    """The operator-level runtime: each operator on its local slices, with the plan's collectives between."""

    name = "torch"
    title = "PyTorch"
    platforms = ("nvidia", "amd")
    most_axes = 3
    one_mesh = True
    storages = (Storage(), Storage(by_rows=True), Storage(3))

    def runtime(self, workload: Workload) -> Framework:
        return NATIVE if workload.graph.config is not None and not workload.free_layouts else self

    def objections(
        self, workload: Workload, configuration: Configuration, plan: Plan | None = None
    ) -> Iterator[Diagnostic]:
        yield from super().objections(workload, configuration, plan)
        if configuration.microbatches > 1 and (name := _unjoinable_result(workload)):
            why = f", since the result {name!r} is neither a scalar loss nor has a row for each sample"
            yield from features.microbatches(self, configuration, why)
        yield from features.zero(self, configuration, plan, 1, 2)
        yield from features.fp8(self, workload)
        yield from _operator_problems(workload.graph)
        yield from features.untrue_gradients(self, workload)
        if plan:
            yield from features.refusals(lambda: self.write(workload, plan))

    def habits(self, workload: Workload) -> Habits:
        return replace(
            super().habits(workload),
            balances_context=False,
            fused_gates=False,
            activation_overlap=0.0,
            fill_drain=not features.ends_in_loss(workload.graph),
        )

    def memory_model(self, workload: Workload, habits: Habits, policy: Policy) -> CostModel:
        return OperatorMemory(habits, policy)

    def remarks(self, workload: Workload) -> list[str]:
        if workload.graph.config is None:
            return []
        return [
            "This plan lays out each operator, so its module runs the config's graph and refuses a transformers model. "
            "For one that shards your model, export without --plan, --mesh and --search."
        ]

    def constraints(self, workload: Workload) -> list[CostModel]:
        """Where the user insists on ZeRO 3, the refusal names the parameter instead."""
        options = workload.options
        return [] if options.zero == 3 or (options.recipe and options.recipe.fsdp) else [EqualRows()]

    def write(self, workload: Workload, plan: Plan) -> str:
        from autoshard_cli.frameworks.torch.module import torch_module

        return torch_module(workload.graph, plan)


class NativeTorch(Framework):
    """transformers' own modules, under FSDP2 and PyTorch's other parallelisms."""

    name, title, platforms = Torch.name, Torch.title, Torch.platforms
    layouts = "recipes"
    lacked_degrees = MappingProxyType({"etp": "it leaves each expert whole"})
    counts_stage_memory = True
    techniques = frozenset(
        [
            "lora",
            "freeze",
            "quantize nf4",
            "quantize int8",
            "offload parameters",
            *(f"optimizer {x}" for x in OPTIMIZERS),
        ]
    )

    def objections(
        self, workload: Workload, configuration: Configuration, plan: Plan | None = None
    ) -> Iterator[Diagnostic]:
        yield from super().objections(workload, configuration, plan)
        yield from features.fp8(self, workload)
        yield from features.untrue_gradients(self, workload)
        graph, recipe = workload.graph, configuration.recipe
        if not (workload.structure.layers and workload.structure.layers[-1].path and "input_ids" in graph.inputs):
            yield self.cannot("a transformers model without token ids or a list of layers")
        if graph.architecture and graph.architecture.prediction_layers:
            yield self.cannot(
                "multi-token prediction, which transformers does not train", "Leave --dim mtp_layers out."
            )
        if not workload.training and (configuration.stages > 1 or (recipe and recipe.cp > 1)):
            yield self.cannot("pp or cp for inference")
        limits = limits_of(graph)
        if limits.quantised_columns and workload.training and not workload.options.lora:
            yield self.cannot("quantised weights without adapters, since it could not save the model", "Give --lora.")
        yield from map(self.cannot, limits.of_schedule(configuration))
        yield from map(self.cannot, limits.of_recipe(recipe) if recipe else ())

    def default_switches(self, workload: Workload) -> Switches:
        """The model stays as it was written: a fused loss gives no logits, and compiling can fail."""
        return Switches(fused_loss=False, compile=False, grad_dtype="float32")

    def habits(self, workload: Workload) -> Habits:
        fused = bool(self.switches(workload).compile)
        return replace(
            super().habits(workload),
            regathers_activations=False,
            fused_gates=fused,
            activation_overlap=0.0,
            dispatches_by_node=False,
            packs_experts=True,
        )

    def memory_model(self, workload: Workload, habits: Habits, policy: Policy) -> CostModel:
        if workload.graph.architecture is None or not workload.training:
            return OperatorMemory(habits, policy)
        return LeastEagerMemory(workload, habits, policy, self.switches(workload))

    def stage_memory(self, workload: Workload, configuration: Configuration) -> Iterable[dict[str, int]] | None:
        model = workload.graph.architecture
        if model is None or not (workload.training and configuration.recipe and configuration.has_whole_layers):
            return None
        run = RunSettings.of(workload, configuration)
        optimizer = optimizer_of(run)
        optimizer = optimizer._replace(state=workload.topology.stack.get("optimizer_bytes", optimizer.state))
        return NativeMemory.stages(model, parts_of(workload.graph), run, optimizer)

    def write(self, workload: Workload, plan: Plan) -> str:
        assert plan.configuration
        return native_module(workload.graph, plan, RunSettings.of(workload, plan.configuration))


def _unjoinable_result(workload: Workload) -> str | None:
    """One that the runtime could not put together from its microbatches."""
    graph, batch = workload.graph, workload.structure.batch
    for name in (graph.objective, *graph.outputs):
        shape = graph.tensors[name].shape
        has_rows = name in batch.dims and shape[batch.dims[name]] == batch.size
        if not has_rows and (shape or name != graph.objective):
            return name
    return None


@lru_cache(maxsize=4)
def _operator_problems(graph: Graph) -> list[Diagnostic]:
    from autoshard_cli.frameworks.torch.module import operator_problems

    return operator_problems(graph)


FRAMEWORK = Torch()
NATIVE = NativeTorch()
