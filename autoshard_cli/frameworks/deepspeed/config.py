"""A plan as DeepSpeed's JSON file. What is for `Trainer` or PEFT to do stands under the key `autoshard`."""

import json
from typing import Any

from autoshard_cli.frameworks.base import Workload
from autoshard_cli.frameworks.deepspeed.engine import PERSISTENT, sizes_of
from autoshard_cli.frameworks.trainer import lora_config, recomputed_every, training_arguments
from autoshard_cli.ops.dtypes import SHORT_NAMES
from autoshard_cli.plan.schema import Configuration, Plan


def deepspeed_config(workload: Workload, plan: Plan) -> str:
    configuration, graph = plan.configuration, workload.graph
    assert configuration and configuration.microbatch and configuration.switches.grad_dtype
    gradient_type = SHORT_NAMES[configuration.switches.grad_dtype]
    config = {
        "train_batch_size": configuration.microbatch * configuration.microbatches * plan.devices,
        "train_micro_batch_size_per_gpu": configuration.microbatch,
        "gradient_accumulation_steps": configuration.microbatches,
        "gradient_clipping": "auto",
        "bf16": {"enabled": graph.dtype == "bfloat16"},
        "fp16": {"enabled": graph.dtype == "float16"},
        "data_types": {"grad_accum_dtype": gradient_type},
        "communication_data_type": gradient_type,
        "zero_optimization": _zero(workload, configuration),
        "autoshard": _beside_deepspeed(workload, plan, configuration),
    }
    return json.dumps(config, indent=2) + "\n"


def _zero(workload: Workload, configuration: Configuration) -> dict[str, Any]:
    sizes, stage, offload = sizes_of(workload.graph), configuration.zero, workload.options.offload
    zero: dict[str, Any] = {"stage": stage}
    if stage:
        zero |= {"overlap_comm": True, "contiguous_gradients": True, "reduce_bucket_size": sizes.bucket}
    if stage in (1, 2):
        # By default a bucket is summed on every rank, which is twice the traffic of summing each part on its owner.
        zero["use_multi_rank_bucket_allreduce"] = False
    if stage == 3:
        zero |= {
            "sub_group_size": sizes.bucket,
            "stage3_prefetch_bucket_size": sizes.layer,
            "stage3_max_live_parameters": sizes.live,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": PERSISTENT,
            "stage3_gather_16bit_weights_on_model_save": True,
        }
    if offload != "none":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if offload == "parameters":
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    return zero


def _beside_deepspeed(workload: Workload, plan: Plan, configuration: Configuration) -> dict[str, Any]:
    graph, options = workload.graph, workload.options
    arguments = training_arguments(workload, configuration)
    if every := recomputed_every(workload, configuration):
        arguments["activation_checkpointing"] = True
        arguments["activation_checkpointing_kwargs"] = {"use_reentrant": False, "every_n_layers": every}
    found: dict[str, Any] = {
        "model": plan.model.name,
        "devices": plan.devices,
        "topology": plan.hardware.topology,
        "sequence": workload.structure.sequence.extent,
        "step_seconds": float(f"{plan.cost.step_seconds:.3g}"),
        "memory_bytes": plan.cost.memory_bytes,
        "training_arguments": arguments,
    }
    if options.lora:
        found["lora_config"] = lora_config(workload)
    if options.freeze:
        found["trained_parameters"] = [name for name, each in graph.parameters.items() if each.trainable]
    return found
