"""A plan without stages as a configuration for `accelerate launch`: DeepSpeed's file, or accelerate's own FSDP2."""

from collections.abc import Iterator
from typing import Any

import yaml

from autoshard_cli.errors import Diagnostic, InputError
from autoshard_cli.frameworks.base import Workload
from autoshard_cli.frameworks.source import literal
from autoshard_cli.frameworks.trainer import lora_config, machines, training_arguments
from autoshard_cli.plan.options import Options, Recipe
from autoshard_cli.plan.schema import Configuration, Plan

_PRECISIONS = {"bf16-mixed": "bf16", "fp16-mixed": "fp16"}
_TECHNIQUES = ("lora", "optimizer sgd", "offload parameters")
_SEARCH_AGAIN = "Leave that and --plan out, and the search keeps to what accelerate runs."


def fsdp_searches(workload: Workload) -> list[Options]:
    """The user's options, with what they leave open settled in each way that accelerate's FSDP2 runs."""
    options, settings = workload.options, workload.options.settings
    settled = {
        "recipe": options.recipe or Recipe(dp=workload.topology.devices),
        "zero": options.zero if isinstance(options.zero, int) else 3,
        "settings": settings.model_copy(update={"grad_dtype": settings.grad_dtype or workload.graph.dtype}),
    }
    is_open = options.recompute in (None, "auto") and not settings.recompute_layers
    modes = ("none", "full") if is_open else (options.recompute,)
    return [options.model_copy(update=settled | {"recompute": mode}) for mode in modes]


def require_fsdp_model(workload: Workload) -> None:
    """What needs no plan to refuse."""
    reasons = [f"--{technique}" for technique in workload.techniques if technique not in _TECHNIQUES]
    if workload.graph.config is None:
        reasons.append("a graph: it needs a config.json")
    elif workload.free_layouts:
        reasons.append("a layout for each operator")
    if workload.structure.experts.factors:
        reasons.append("experts as costed: it gathers them with their layer, and pads their number to the shards'")
    if not workload.training:
        reasons.append("a plan for inference")
    if isinstance(stages := workload.options.pipeline, int) and stages > 1:
        reasons.append(f"a pipeline of {stages} stages")
    _refuse(reasons, "Leave --accelerate out, and use the exported module.")


def accelerate_config(workload: Workload, plan: Plan, deepspeed_file: str | None) -> str:
    """With DeepSpeed's file it points there. Without, it has `Trainer` shard the model as the plan does."""
    configuration = plan.configuration
    assert configuration
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "num_machines": machines(workload.topology),
        "num_processes": plan.devices,
        "machine_rank": 0,
        "rdzv_backend": "static",
        "same_network": True,
    }
    notes = ["Written by autoshard, for: accelerate launch --config_file THIS_FILE train.py"]
    if config["num_machines"] > 1:
        notes.append("On each machine add --machine_rank and --main_process_ip.")
    if deepspeed_file is not None:
        # accelerate refuses a precision or a stage beside the file.
        plugin = {"deepspeed_config_file": deepspeed_file, "zero3_init_flag": configuration.zero == 3}
        plugin["deepspeed_multinode_launcher"] = "standard"
        config |= {"distributed_type": "DEEPSPEED", "deepspeed_config": plugin}
        notes.append('Give TrainingArguments what stands under "autoshard" in the DeepSpeed file.')
    else:
        require_fsdp_model(workload)
        _refuse(list(_against_fsdp(workload, configuration)), _SEARCH_AGAIN)
        config |= _fsdp(workload, configuration)
        notes += _script_lines(workload, configuration)
    return "".join(f"# {line}\n" for line in notes) + yaml.safe_dump(config, sort_keys=False)


def _refuse(reasons: list[str], fix: str) -> None:
    if reasons:
        raise InputError.of([Diagnostic(f"accelerate cannot express {reason}", fix) for reason in reasons])


def _against_fsdp(workload: Workload, configuration: Configuration) -> Iterator[str]:
    recipe, switches, zero = configuration.recipe, configuration.switches, configuration.zero
    assert recipe
    if recipe.pp > 1:
        yield f"a pipeline of {recipe.pp} stages"
    for name in ("tp", "cp", "ep"):
        if getattr(recipe, name) > 1:
            yield f"{name}={getattr(recipe, name)} in the layout that was costed"
    if recipe.dp > 1 and (zero == 0 or recipe.fsdp == 1):
        yield "weights that are not sharded: its DDP keeps other tensors than were costed"
    elif configuration.microbatches > 1 and zero in (1, 2):
        yield f"ZeRO {zero} with several microbatches: it gathers the weights for each"
    elif configuration.microbatches > 1 and recipe.fsdp not in (None, recipe.dp):
        yield f"fsdp={recipe.fsdp} with several microbatches: it sums the mirrors' gradients after each"
    if configuration.recompute == "full" and configuration.recomputed_layers < max(configuration.layers, default=0):
        yield f"recomputing {configuration.recomputed_layers} layers: it recomputes all or none"
    if switches.grad_dtype != workload.graph.dtype:
        yield f"{switches.grad_dtype} gradients: its ranks add them up in {workload.graph.dtype}"
    yield from (f"the switch {name}" for name in ("fused_loss", "compile") if getattr(switches, name))


def _fsdp(workload: Workload, configuration: Configuration) -> dict[str, Any]:
    recipe = configuration.recipe
    assert recipe
    config: dict[str, Any] = {
        "distributed_type": "FSDP",
        "mixed_precision": _PRECISIONS.get(workload.precision or "", "no"),
        "fsdp_config": {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": configuration.zero not in (1, 2),
            "fsdp_activation_checkpointing": configuration.recompute == "full",
            "fsdp_offload_params": workload.options.offload == "parameters",
            "fsdp_cpu_ram_efficient_loading": True,
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        },
    }
    if recipe.fsdp and recipe.fsdp < recipe.dp:
        config["parallelism_config"] = {
            "parallelism_config_dp_replicate_size": recipe.dp // recipe.fsdp,
            "parallelism_config_dp_shard_size": recipe.fsdp,
        }
    return config


def _script_lines(workload: Workload, configuration: Configuration) -> list[str]:
    """What the file has no key for, as the training script says it."""
    arguments = training_arguments(workload, configuration)
    del arguments["bf16"], arguments["fp16"]  # the file has them
    if configuration.microbatches > 1:  # or else each rank would keep whole gradients between microbatches
        arguments["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    text = f"training_arguments = {literal(arguments)}"
    if workload.options.lora:
        text += f"\nlora_config = {literal(lora_config(workload))}"
    dtype = "float32" if workload.precision == "fp32" else workload.graph.dtype
    return [f"Load the model in {dtype}. The script needs these keywords:", "", *text.splitlines()]
