"""What torchtitan runs: its own model families at any size, under FSDP2 and PyTorch's other parallelisms."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import MappingProxyType

from msgspec.structs import replace

from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.model import CostModel, Policy
from autoshard_cli.errors import Diagnostic
from autoshard_cli.frameworks import features
from autoshard_cli.frameworks.base import Framework, Workload
from autoshard_cli.frameworks.torch.memory import OptimizerBytes
from autoshard_cli.frameworks.torch.run import RunSettings
from autoshard_cli.frameworks.torch.units import parts_of
from autoshard_cli.frameworks.torchtitan.adapters import unwanted_adapter
from autoshard_cli.frameworks.torchtitan.layout_limits import of_recipe, of_schedule, of_sharding
from autoshard_cli.frameworks.torchtitan.memory import LeastTitanMemory, TitanMemory
from autoshard_cli.frameworks.torchtitan.model_limits import TitanModel, titan_model
from autoshard_cli.ops.dtypes import WIDTHS
from autoshard_cli.plan.options import Switches
from autoshard_cli.plan.schema import Configuration, Plan

_FLOAT8_MULTIPLE = 16  # of both sizes of a weight; torchtitan leaves any other in 16 bits


class Torchtitan(Framework):
    name = title = "torchtitan"
    file_name = "titan_plan.py"
    platforms = ("nvidia", "amd")
    layouts = "recipes"
    lacked_degrees = MappingProxyType({"etp": "its own cut of an expert is not the one that is costed"})
    counts_stage_memory = True
    techniques = frozenset({"lora", "offload parameters"})

    def objections(
        self, workload: Workload, configuration: Configuration, plan: Plan | None = None
    ) -> Iterator[Diagnostic]:
        yield from _to_the_model(workload)
        yield from super().objections(workload, configuration, plan)
        titan, recipe = titan_model(workload.graph), configuration.recipe
        if isinstance(titan, str):
            return
        yield from map(self.cannot, of_schedule(titan, configuration))
        if recipe:
            yield from map(self.cannot, of_recipe(titan, recipe))
            yield from map(self.cannot, of_sharding(recipe, configuration))

    def default_switches(self, workload: Workload) -> Switches:
        """Its own, but that FP8 and the overlap of `tp` exist only in compiled layers."""
        compiles = workload.precision == "fp8-mixed" or bool(workload.options.settings.tp_overlap)
        return Switches(tp_overlap=False, fused_loss=True, compile=compiles, grad_dtype="float32")

    def switches(self, workload: Workload) -> Switches:
        """Ranks add gradients up in float32 under every precision."""
        return super().switches(workload).model_copy(update={"grad_dtype": "float32"})

    def habits(self, workload: Workload) -> Habits:
        habits = super().habits(workload)
        return replace(
            habits,
            gradient_bytes=habits.gradient_bytes if habits.master_bytes else WIDTHS[workload.graph.dtype],
            sync_bytes=WIDTHS["float32"],
            regathers_activations=False,
            fused_gates=bool(self.switches(workload).compile),
            activation_overlap=0.0,
            dispatches_by_node=False,
            packs_experts=True,
            passes_context_round=False,
        )

    def memory_model(self, workload: Workload, habits: Habits, policy: Policy) -> CostModel:
        return LeastTitanMemory(habits, policy, workload.topology.devices)

    def stage_memory(self, workload: Workload, configuration: Configuration) -> Iterable[dict[str, int]] | None:
        titan = titan_model(workload.graph)
        if isinstance(titan, str) or not (configuration.recipe and configuration.has_whole_layers):
            return None
        run = RunSettings.of(workload, configuration)
        fused_adamw = OptimizerBytes(workload.topology.stack.get("optimizer_bytes", 2 * WIDTHS[run.weight_dtype]), 0.0)
        return TitanMemory.stages(titan.model, parts_of(workload.graph), run, fused_adamw)

    def write(self, workload: Workload, plan: Plan) -> str:
        from autoshard_cli.frameworks.torchtitan.module import titan_module

        return titan_module(workload, _admitted(workload), plan)

    def remarks(self, workload: Workload) -> list[str]:
        titan, told = _admitted(workload), []
        if titan.experts and not titan.experts.router.selection_bias:
            told.append(
                "Nothing balances the experts' load, as in transformers. For pre-training, set bias_step in EXPERTS "
                "to 1e-3: torchtitan then gives the router a selection bias, which transformers' model lacks."
            )
        if not titan.family.reads_checkpoint:
            told.append("torchtitan 0.3 cannot read this model's checkpoint. To fine-tune it, export --to torch.")
        if workload.precision == "fp8-mixed":
            told.append("FP8 needs torchao.")
        return told


FRAMEWORK = Torchtitan()


def _admitted(workload: Workload) -> TitanModel:
    titan = titan_model(workload.graph)
    assert isinstance(titan, TitanModel)
    return titan


@lru_cache(maxsize=8)
def _to_the_model(workload: Workload) -> list[Diagnostic]:
    """The objections that hold under every configuration."""
    titan, settings, precision = titan_model(workload.graph), workload.options.settings, workload.precision
    if isinstance(titan, str):
        fix = "Leave out --target, and autoshard picks a framework that runs it."
        return [Diagnostic(f"torchtitan cannot build {titan}", fix)]
    reasons = []
    if not workload.training:
        reasons.append("a plan for inference")
    if workload.graph.dtype not in ("bfloat16", "float32"):
        reasons.append(f"{precision}: it computes in bfloat16 or float32")
    if precision == "fp32" and titan.experts:
        reasons.append("experts in float32: it computes them in bfloat16")
    if precision == "fp8-mixed":
        reasons += _against_float8(workload, titan)
    if (precision == "fp8-mixed" or settings.tp_overlap) and settings.compile is False:
        reasons.append(f"{'tp_overlap' if settings.tp_overlap else 'fp8-mixed'} without compile")
    if settings.grad_dtype not in (None, "float32") or not settings.gradient_fp32_sync:
        reasons.append("gradients that are added up in less than float32")
    if workload.options.lora and not titan.family.reads_checkpoint:
        reasons.append("adapters for a model whose checkpoint it cannot read")
    elif workload.options.lora and (module := unwanted_adapter(workload)):
        reasons.append(f"adapters without one on {module}: it chooses them for every layer, and k_proj with v_proj")
    return [*map(FRAMEWORK.cannot, reasons), *features.untrue_gradients(FRAMEWORK, workload)]


def _against_float8(workload: Workload, titan: TitanModel) -> Iterator[str]:
    graph = workload.model
    shapes = (graph.tensors[name].shape for name in graph.parameters if name.startswith(titan.model.layers_path))
    if titan.experts or workload.options.lora:
        yield f"fp8-mixed with {'experts' if titan.experts else 'adapters'}"
    elif any(extent % _FLOAT8_MULTIPLE for shape in shapes if len(shape) > 1 for extent in shape):
        yield f"fp8-mixed for a weight whose sizes are not multiples of {_FLOAT8_MULTIPLE}"
