"""What DeepSpeed runs under transformers' `Trainer`: any of its models, with the batch cut and ZeRO."""

from collections.abc import Iterator
from functools import lru_cache

from msgspec.structs import replace

from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.model import CostModel, Policy
from autoshard_cli.errors import Diagnostic
from autoshard_cli.frameworks import features
from autoshard_cli.frameworks.base import Framework, Workload
from autoshard_cli.frameworks.deepspeed.engine import Engine, sizes_of, whole_gradients_up_to
from autoshard_cli.frameworks.deepspeed.memory import EngineMemory, peak_memory
from autoshard_cli.frameworks.torch.eager import Activations
from autoshard_cli.frameworks.torch.operator_memory import LeastEagerMemory, OperatorMemory
from autoshard_cli.frameworks.trainer import recomputed_every
from autoshard_cli.graph.architecture import Architecture
from autoshard_cli.plan.options import Switches
from autoshard_cli.plan.schema import Configuration, Plan

_UNCUT = {
    "tp": "AutoTP cuts neither the vocabulary nor the sequence",
    "cp": "Ulysses is set up in the training script, and not in the file",
    "ep": "Trainer leaves every expert on every device",
    "etp": "Trainer leaves every expert on every device",
}


class DeepSpeed(Framework):
    name = "deepspeed"
    title = "DeepSpeed"
    file_name = "deepspeed.json"
    platforms = ("nvidia", "amd")
    layouts = "recipes"
    lacked_degrees = _UNCUT
    counts_stage_memory = True
    techniques = frozenset({"lora", "freeze", "optimizer sgd", "offload optimizer", "offload parameters"})

    def objections(
        self, workload: Workload, configuration: Configuration, plan: Plan | None = None
    ) -> Iterator[Diagnostic]:
        yield from _to_the_model(workload)
        yield from super().objections(workload, configuration, plan)
        yield from features.pipeline(self, configuration)
        if (recipe := configuration.recipe) and recipe.fsdp not in (None, recipe.dp):
            yield self.cannot(f"fsdp={recipe.fsdp}: ZeRO shards over all the replicas", "Leave fsdp out of the recipe.")
        yield from self._to_recomputation(workload, configuration)
        if configuration.zero == 0 and workload.options.offload != "none":
            yield self.cannot("offloading without ZeRO", "Plan with --zero 2 or 3.")
        elif configuration.zero == 0 and configuration.switches.grad_dtype != workload.graph.dtype:
            fix = f"Plan with --zero 1, or with --set grad_dtype={workload.graph.dtype}."
            yield self.cannot("ZeRO 0 with gradients that are wider than the weights", fix)

    def default_switches(self, workload: Workload) -> Switches:
        """DeepSpeed itself would add gradients up in 16 bits."""
        return Switches(grad_dtype="float32")

    def habits(self, workload: Workload) -> Habits:
        return _habits(workload)

    def memory_model(self, workload: Workload, habits: Habits, policy: Policy) -> CostModel:
        is_bound = _described(workload) is not None
        activations = (
            LeastEagerMemory(workload, habits, policy, self.switches(workload))
            if is_bound
            else OperatorMemory(habits, policy)
        )
        return EngineMemory(activations, workload.graph, habits, workload.topology.devices, is_bound)

    def stage_memory(self, workload: Workload, configuration: Configuration) -> list[dict[str, int]] | None:
        model, recipe, devices = _described(workload), configuration.recipe, workload.topology.devices
        if model is None or recipe is None or recipe.dp != devices or configuration.microbatch is None:
            return None
        habits = replace(_habits(workload), **workload.topology.stack)
        engine = Engine(workload.graph, habits, configuration.zero or 0, devices, configuration.microbatches > 1)
        sequence = workload.graph.tensors["input_ids"].shape[1]
        activations = Activations(model, configuration.microbatch, sequence, engine.width)
        return [peak_memory(engine, activations, _recomputed(workload, configuration))]

    def write(self, workload: Workload, plan: Plan) -> str:
        from autoshard_cli.frameworks.deepspeed.config import deepspeed_config

        return deepspeed_config(workload, plan)

    def remarks(self, workload: Workload) -> list[str]:
        options = workload.options
        told = [
            "Recomputation and the optimizer are Trainer's to set. With the file loaded as `config`, make "
            'TrainingArguments(deepspeed=config, **config["autoshard"]["training_arguments"]) before the model.'
        ]
        if options.lora:
            told.append(
                'Add the adapters with get_peft_model(model, LoraConfig(**config["autoshard"]["lora_config"])).'
            )
        if options.freeze:
            told.append('Freeze every parameter that is not in config["autoshard"]["trained_parameters"].')
        return told

    def _to_recomputation(self, workload: Workload, configuration: Configuration) -> Iterator[Diagnostic]:
        if configuration.recompute == "selective":
            yield self.cannot("selective recomputation: Trainer recomputes whole layers")
        elif configuration.recompute == "full" and (every := recomputed_every(workload, configuration)) != 1:
            count, model = configuration.recomputed_layers, _described(workload)
            if every is None:
                yield self.cannot(f"recomputing {count} layers: Trainer recomputes every layer, or every n-th")
            elif model is None or model.vision or not _has_equal_layers(workload):
                yield self.cannot(f"recomputing {count} of this model's layers, which are not all alike")


FRAMEWORK = DeepSpeed()


def _described(workload: Workload) -> Architecture | None:
    """The architecture, where it accounts for all the activations."""
    model = workload.graph.architecture
    return None if model is None or (model.vision and model.vision.images) else model


def _recomputed(workload: Workload, configuration: Configuration) -> range:
    """The search also asks about counts that Trainer cannot state, and needs memory to fall with the count."""
    every = recomputed_every(workload, configuration)
    return range(0, len(workload.structure.layers), every) if every else range(configuration.recomputed_layers)


@lru_cache(maxsize=8)
def _has_equal_layers(workload: Workload) -> bool:
    assert workload.graph.architecture
    return len(set(workload.graph.architecture.layers)) == 1 and not workload.options.freeze


@lru_cache(maxsize=8)
def _habits(workload: Workload) -> Habits:
    habits = Framework.habits(FRAMEWORK, workload)
    return replace(
        habits,
        fused_gates=False,
        bucket_bytes=sizes_of(workload.graph).bucket * habits.gradient_bytes,
        sync_bytes=int(habits.gradient_bytes),
        sums_after_backward=whole_gradients_up_to(workload.graph, habits),
        gathers_after_step=True,
    )


@lru_cache(maxsize=8)
def _to_the_model(workload: Workload) -> list[Diagnostic]:
    """The objections that hold under every configuration."""
    graph, options, cannot = workload.graph, workload.options, FRAMEWORK.cannot
    if graph.config is None:
        return [Diagnostic("DeepSpeed runs a model of transformers, so it needs a config.json", "Give the model's.")]
    problems = [*features.fp8(FRAMEWORK, workload), *features.untrue_gradients(FRAMEWORK, workload)]
    if not workload.training:
        problems.append(cannot("a plan for inference", "Its file configures training: leave out --phase."))
    if workload.precision == "bf16-true":
        problems.append(cannot("bf16-true: ZeRO keeps a master copy of each weight", "Give --precision bf16-mixed."))
    if graph.architecture and graph.architecture.prediction_layers:
        problems.append(cannot("multi-token prediction, which transformers does not train", "Leave mtp_layers out."))
    if options.lora and options.freeze:
        problems.append(cannot("--freeze with --lora", "Choose the adapters with --lora-targets."))
    if options.offload != "none" and options.optimizer != "adamw":
        problems.append(cannot(f"offloading with {options.optimizer}: its optimizer for the host is AdamW"))
    if options.settings.grad_dtype not in (None, "float32", graph.dtype):
        problems.append(cannot(f"{options.settings.grad_dtype} gradients of {graph.dtype} weights"))
    return problems
