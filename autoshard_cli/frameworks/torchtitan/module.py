"""A plan as a Python module that torchtitan loads as its configuration."""

from math import log
from typing import Any

from autoshard_cli.frameworks.base import Workload
from autoshard_cli.frameworks.source import copied, literal, merged_imports, render
from autoshard_cli.frameworks.torch.run import RunSettings
from autoshard_cli.frameworks.torchtitan.adapters import titan_targets
from autoshard_cli.frameworks.torchtitan.memory import loss_chunks
from autoshard_cli.frameworks.torchtitan.model_limits import TitanModel
from autoshard_cli.graph.architecture import Attention, Experts
from autoshard_cli.models.rope import score_gain
from autoshard_cli.plan.schema import Plan

_BIAS_STEP = 1e-3  # by which a router's selection bias moves in a step; torchtitan's default
_COMMENTS = {
    "CHUNKS": "  # layers in each chunk of the pipeline",
    "RECOMPUTED_LAYERS": "  # of each chunk, from its first",
    "LOSS_CHUNKS": "  # the head and the loss take a sequence in so many pieces",
}


def titan_module(workload: Workload, titan: TitanModel, plan: Plan) -> str:
    assert plan.configuration
    run, rank = RunSettings.of(workload, plan.configuration), workload.options.lora
    constants = _model(titan, (workload.graph.config or {}).get("initializer_range")) | {
        "TRAINING": _training(run),
        "PARALLELISM": _parallelism(run),
        "CHUNKS": run.chunks,
        "COMPILE": {
            "enable": run.compile,
            "enable_async_tensor_parallel": bool(plan.configuration.switches.tp_overlap),
        },
        "RECOMPUTED_LAYERS": run.recomputed_layers,
        "LOSS_CHUNKS": loss_chunks(run.sequence // run.recipe.cp) if run.fused_loss else None,
    }
    converters = ["float8"] if workload.precision == "fp8-mixed" else []
    if run.recipe.pp > 1:
        converters.append("pipeline")
    if rank:
        converters.append("lora")
        constants["LORA"] = {"rank": rank, "alpha": float(rank), "target_modules": titan_targets(workload)}
    files = ["parts", *titan.family.runtime, "model", *converters, "job"]
    modules = [f"torchtitan/runtime/{name}" for name in files]
    return render(
        "torchtitan.py.jinja",
        plan,
        imports=merged_imports(modules),
        constants={name: literal(value) + _COMMENTS.get(name, "") for name, value in constants.items()},
        converters=converters,
        runtime=copied(*modules),
    )


def _model(titan: TitanModel, initial_std: object) -> dict[str, Any]:
    model = titan.model
    windows = {"WINDOW": getattr(titan.attention, "window", None), "WINDOWED_LAYERS": tuple(titan.windowed_layers)}
    return {
        "FAMILY": titan.family.name,
        "VOCAB": model.vocab,
        "HIDDEN": model.hidden,
        "LAYERS": len(model.layers),
        "TIED": model.tied,
        "EPSILON": model.norm.epsilon,
        "INITIAL_STD": initial_std if isinstance(initial_std, float) else 0.02,
        "ATTENTION": _attention(titan),
        "QK_NORM": isinstance(titan.attention, Attention) and bool(titan.attention.qk_norm),
        "ROPE": _rope(titan),
        **(windows if titan.family.has_windows else {}),
        "MLP_WIDTH": titan.mlp.width if titan.mlp else 0,
        "EXPERT_LAYERS": tuple(at for at, layer in enumerate(model.layers) if isinstance(layer.mlp, Experts)),
        "EXPERTS": _experts(titan.experts) if titan.experts else {},
        "ROUTER": _router(titan.experts) if titan.experts else {},
    }


def _attention(titan: TitanModel) -> dict[str, Any]:
    attention = titan.attention
    if isinstance(attention, Attention):
        return {"n_heads": attention.heads, "n_kv_heads": attention.kv_heads, "head_dim": attention.head_dim}
    # torchtitan scales the scores by (1 + 0.1 * mscale * log(factor)) ** 2.
    stretch = log(attention.rope.scaling.get("factor", 1))
    return {
        "n_heads": attention.heads,
        "q_lora_rank": attention.q_rank or 0,
        "kv_lora_rank": attention.kv_rank,
        "qk_nope_head_dim": attention.nope_dim,
        "qk_rope_head_dim": attention.rope_dim,
        "v_head_dim": attention.value_dim,
        "mscale": round((score_gain(attention) - 1) / (0.1 * stretch), 9) if stretch else 0.0,
    }


def _rope(titan: TitanModel) -> dict[str, Any]:
    attention = titan.attention
    assert attention.rope
    scaling, width = (
        attention.rope.scaling,
        attention.head_dim if isinstance(attention, Attention) else attention.rope_dim,
    )
    rope = {"dim": width, "max_seq_len": max(titan.sequence, titan.model.max_positions), "theta": attention.rope.theta}
    trained = scaling.get("original_max_position_embeddings", titan.model.max_positions)
    if scaling.get("rope_type") == "llama3":
        bands = {key: scaling[key] for key in ("low_freq_factor", "high_freq_factor")}
        stretch = {"scaling_factor": scaling["factor"], "original_max_position_embeddings": trained}
        return rope | {"scaling": "llama"} | stretch | bands
    if scaling.get("rope_type") == "yarn":
        ramp = {key: scaling[key] for key in ("beta_fast", "beta_slow", "truncate") if scaling.get(key) is not None}
        return rope | {"scaling": "yarn", "rope_factor": scaling["factor"], "original_seq_len": trained} | ramp
    return rope


def _experts(experts: Experts) -> dict[str, Any]:
    return {
        "width": experts.expert.width,
        "shared_width": experts.shared.width if experts.shared else 0,
        "bias_step": _BIAS_STEP if experts.router.selection_bias else None,
        **({"clamp": experts.expert.clamp} if experts.expert.clamp else {}),
    }


def _router(experts: Experts) -> dict[str, Any]:
    router = experts.router
    groups = {"num_expert_groups": router.groups, "num_limited_groups": router.top_groups}
    return {
        "num_experts": experts.count,
        "top_k": experts.top_k,
        "score_func": router.scoring,
        "route_norm": router.normalized,
        "route_scale": router.scale,
        **(groups if router.limits_groups else {}),
    }


def _training(run: RunSettings) -> dict[str, Any]:
    """A pipeline takes all of a replica's samples as one local batch."""
    return {
        "global_batch_size": run.microbatch * run.microbatches * run.recipe.dp,
        "local_batch_size": run.microbatch * (run.microbatches if run.recipe.pp > 1 else 1),
        "seq_len": run.sequence,
        "dtype": run.weight_dtype,
        "mixed_precision_param": run.compute_dtype,
        "enable_cpu_offload": run.offload,
        "disable_cuda_graphs": True,  # they keep every gradient through the step, and a pool of their own
    }


def _parallelism(run: RunSettings) -> dict[str, Any]:
    recipe = run.recipe
    shards = run.shards // recipe.cp
    found: dict[str, Any] = {
        "data_parallel_replicate_degree": recipe.dp // shards,
        "data_parallel_shard_degree": shards,
        "fsdp_reshard_after_forward": "never" if run.zero in (1, 2) else "default",
        "tensor_parallel_degree": recipe.tp,
        "enable_sequence_parallel": bool(recipe.sp),
        "context_parallel_degree": recipe.cp,
        "expert_parallel_degree": recipe.ep,
        "pipeline_parallel_degree": recipe.pp,
        "spmd_backend": "partial_dtensor",  # its default needs a PyTorch newer than 2.13
    }
    if recipe.pp == 1:
        return found
    return found | {
        "pipeline_parallel_schedule": "1F1B" if len(run.chunks) == recipe.pp else "Interleaved1F1B",
        "pipeline_parallel_microbatch_size": run.microbatch,
    }
