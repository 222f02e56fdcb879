"""The flags that lay a model out and run it as it was costed: PARALLEL_ARGS, and the precision."""

from itertools import accumulate, pairwise

from autoshard_cli.frameworks.megatron.cluster import Cluster
from autoshard_cli.frameworks.megatron.model import MegatronModel
from autoshard_cli.frameworks.megatron.model_flags import Flags
from autoshard_cli.graph.architecture import Attention, Experts, GatedDeltaNet, LatentAttention, Layer, Mamba2, Mlp
from autoshard_cli.ops.dtypes import SHORT_NAMES
from autoshard_cli.plan.options import Recipe
from autoshard_cli.plan.schema import Configuration

_SYMBOLS: dict[type, str] = {
    Mamba2: "M",
    GatedDeltaNet: "G",
    Attention: "*",
    LatentAttention: "+",
    Mlp: "-",
    Experts: "E",
}


def parallel_flags(
    megatron: MegatronModel, recipe: Recipe, configuration: Configuration, cluster: Cluster, batch: int
) -> Flags:
    switches, recompute = configuration.switches, configuration.recompute
    return {
        "--tensor-model-parallel-size": recipe.tp,
        "--sequence-parallel": recipe.tp > 1 and bool(recipe.sp),
        "--tp-comm-overlap": recipe.tp > 1 and switches.tp_overlap,
        "--pipeline-model-parallel-size": recipe.pp,
        **_pipeline_flags(megatron, configuration),
        "--context-parallel-size": recipe.cp,
        "--cp-comm-type": recipe.cp > 1 and ("a2a" if configuration.context == "heads" else "p2p"),
        "--expert-model-parallel-size": recipe.ep,
        **(_expert_flags(recipe, configuration, cluster) if megatron.experts else {}),
        "--micro-batch-size": batch // configuration.microbatches // recipe.dp,
        "--global-batch-size": batch,
        **_replica_flags(recipe, configuration),
        "--recompute-granularity": recompute != "none" and recompute,
        "--recompute-modules": recompute == "selective" and "core_attn",
        # `block` recomputes the first so many layers of each chunk, as the plan does.
        "--recompute-method": recompute == "full" and "block",
        "--recompute-num-layers": recompute == "full" and configuration.recomputed_layers,
        "--cross-entropy-loss-fusion": switches.fused_loss,
        "--no-create-attention-mask-in-dataloader": True,  # or each sample brings seq * seq bytes that nothing reads
    }


def precision_flags(configuration: Configuration) -> Flags:
    precision, gradients = configuration.precision, configuration.switches.grad_dtype
    is_fp8 = precision == "fp8-mixed"
    return {
        "--bf16": is_fp8 or precision == "bf16-mixed",
        "--fp16": precision == "fp16-mixed",
        "--fp8-format": is_fp8 and "hybrid",
        "--fp8-recipe": is_fp8 and "tensorwise",
        "--fp8-param-gather": is_fp8 and bool(configuration.zero),
        "--grad-reduce-in-bf16": gradients == "bfloat16",
        "--accumulate-allreduce-grads-in-fp32": precision == "fp16-mixed" and gradients != "float16",
    }


def environment(recipe: Recipe, configuration: Configuration, cluster: Cluster) -> dict[str, str]:
    """Each variable's assignment, and why it is needed."""
    found, switches = {}, configuration.switches
    if (configuration.zero or 0) >= 2 or (switches.ep_overlap and recipe.ep > 1):
        found["CUDA_DEVICE_MAX_CONNECTIONS=32"] = "so that communication runs beside compute"
    elif recipe.tp > 1 or recipe.cp > 1:
        found["CUDA_DEVICE_MAX_CONNECTIONS=1"] = "tensor and context parallelism require it on GPUs before Blackwell"
    if switches.tp_overlap and recipe.tp > 1 and not cluster.has_multicast:
        found["UB_SKIPMC=1"] = "tensor-parallel overlap without a switch that multicasts"
    return found


def _pipeline_flags(megatron: MegatronModel, configuration: Configuration) -> Flags:
    layers, predictions = megatron.model.layers, megatron.model.prediction_layers
    # Prediction layers stay with the loss, whether or not the plan counts them among the last chunk's.
    ends = [min(end, len(layers)) for end in accumulate(configuration.layers[:-1])] + [len(layers)]
    chunks = [layers[start:end] for start, end in pairwise([0, *ends])]
    if megatron.is_hybrid:
        pattern = "|".join("".join(map(_symbol, chunk)) for chunk in chunks)
        return {"--hybrid-layer-pattern": pattern + ("/" + "".join(map(_symbol, predictions)) if predictions else "")}
    if len({len(chunk) for chunk in chunks}) == 1:
        return {"--num-virtual-stages-per-pipeline-rank": configuration.interleave > 1 and configuration.interleave}
    layout = "|".join(f"t*{len(chunk)}" if chunk else "" for chunk in chunks)
    return {"--pipeline-model-parallel-layout": f"E{layout}{'m' * len(predictions)}L"}


def _symbol(layer: Layer) -> str:
    return _SYMBOLS[type(layer.mixer or layer.mlp)]


def _expert_flags(recipe: Recipe, configuration: Configuration, cluster: Cluster) -> Flags:
    by_node = cluster.dispatches_by_node(recipe.ep * recipe.etp)
    return {
        "--expert-tensor-parallel-size": recipe.etp,
        "--moe-token-dispatcher-type": "flex" if by_node else "alltoall",
        "--moe-flex-dispatcher-backend": by_node and "deepep",
        "--moe-grouped-gemm": True,
        "--moe-permute-fusion": True,
        "--overlap-moe-expert-parallel-comm": recipe.ep > 1 and configuration.switches.ep_overlap,
    }


def _replica_flags(recipe: Recipe, configuration: Configuration) -> Flags:
    zero, replicas = configuration.zero or 0, recipe.dp * recipe.cp
    mirrors = replicas // (recipe.fsdp or replicas)
    flags: Flags = {
        "--use-distributed-optimizer": zero > 0,
        "--num-distributed-optimizer-instances": zero > 0 and mirrors > 1 and mirrors,
        "--overlap-grad-reduce": replicas > 1 or zero > 0,
        "--overlap-param-gather": zero > 0,
    }
    if zero < 2:
        return flags
    gradients = SHORT_NAMES[configuration.switches.grad_dtype or "float32"]
    return flags | {
        "--use-megatron-fsdp": True,
        "--data-parallel-sharding-strategy": "optim_grads" if zero == 2 else "optim_grads_params",
        "--megatron-fsdp-main-grads-dtype": gradients,
        "--megatron-fsdp-grad-comm-dtype": gradients,
        "--no-gradient-accumulation-fusion": True,
        "--init-model-with-meta-device": True,  # or each device first builds its whole part of the model
        "--ckpt-format": "fsdp_dtensor",
    }
