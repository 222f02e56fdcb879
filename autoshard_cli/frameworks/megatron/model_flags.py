"""The flags that build a model: MODEL_ARGS."""

from autoshard_cli.frameworks.megatron.model import MegatronModel
from autoshard_cli.frameworks.megatron.model_limits import ACTIVATION_FLAGS
from autoshard_cli.frameworks.megatron.rotary import rotary_flags
from autoshard_cli.graph.architecture import Attention, Experts, GatedDeltaNet

Flags = dict[str, object]
"""True is a bare flag, False and None leave it out, and a list of booleans is a pattern over the layers."""


def model_flags(megatron: MegatronModel, padded_vocab: int) -> Flags:
    model, mixer = megatron.model, megatron.attention or megatron.latent
    sizes: Flags = {
        "--num-layers": len(model.layers),
        "--mtp-num-layers": len(model.prediction_layers) or None,
        "--hidden-size": model.hidden,
        "--seq-length": megatron.seq,
        "--max-position-embeddings": max(megatron.seq, model.max_positions),
        "--vocab-size": model.vocab,
        "--padded-vocab-size": padded_vocab,
        "--untie-embeddings-and-output-weights": not model.tied,
        "--normalization": "RMSNorm" if model.norm.kind == "rms" else "LayerNorm",
        "--norm-epsilon": model.norm.epsilon,
        "--apply-layernorm-1p": model.norm.zero_centered,
        "--disable-bias-linear": not megatron.has_biases,
        "--hidden-dropout": model.layers[0].dropout,
        "--attention-dropout": mixer.dropout if mixer else 0.0,
        "--num-attention-heads": megatron.heads,
    }
    parts = (_attention_flags, _latent_flags, rotary_flags, _linear_mixer_flags, _mlp_flags, _expert_flags)
    return sizes | {flag: value for part in parts for flag, value in part(megatron).items()}


def _attention_flags(megatron: MegatronModel) -> Flags:
    attention = megatron.attention
    if not attention:
        return {}
    is_grouped = attention.kv_heads < attention.heads
    windowed = [isinstance(layer.mixer, Attention) and bool(layer.mixer.window) for layer in megatron.model.layers]
    return {
        "--kv-channels": attention.head_dim,
        "--group-query-attention": is_grouped,
        "--num-query-groups": is_grouped and attention.kv_heads,
        "--add-qkv-bias": attention.qkv_bias and not megatron.has_biases,
        "--qk-layernorm": attention.qk_norm == "head",
        "--qk-l2-norm": attention.qk_norm == "unit",
        "--attention-output-gate": attention.output_gate,
        "--softmax-type": attention.sinks and "learnable",
        # The tokens before and after this one.
        "--window-size": any(windowed) and f"{min(megatron.windows) - 1},0",
        "--window-attn-skip-freq": any(windowed) and not all(windowed) and windowed,
        "--attention-backend": not megatron.fused_attention and "unfused",
    }


def _latent_flags(megatron: MegatronModel) -> Flags:
    latent = megatron.latent
    if not latent:
        return {}
    return {
        "--multi-latent-attention": True,
        "--q-lora-rank": latent.q_rank,
        "--kv-lora-rank": latent.kv_rank,
        "--qk-head-dim": latent.nope_dim,
        "--qk-pos-emb-head-dim": latent.rope_dim,
        "--v-head-dim": latent.value_dim,
        "--kv-channels": latent.value_dim,
        "--qk-layernorm": True,  # of the two narrow vectors
    }


def _linear_mixer_flags(megatron: MegatronModel) -> Flags:
    flags: Flags = {
        "--spec": megatron.is_hybrid and ("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec")
    }
    if mamba := megatron.mamba:
        flags |= {
            "--mamba-num-heads": mamba.heads,
            "--mamba-head-dim": mamba.head_dim,
            "--mamba-num-groups": mamba.groups,
            "--mamba-state-dim": mamba.state_dim,
        }
    if net := megatron.delta_net:
        flags |= {
            "--experimental-attention-variant": "gdn",
            "--linear-attention-freq": [isinstance(layer.mixer, GatedDeltaNet) for layer in megatron.model.layers],
            "--linear-num-key-heads": net.key_heads,
            "--linear-num-value-heads": net.value_heads,
            "--linear-key-head-dim": net.key_dim,
            "--linear-value-head-dim": net.value_dim,
            "--linear-conv-kernel-dim": net.conv_width,
        }
    return flags


def _mlp_flags(megatron: MegatronModel) -> Flags:
    if not megatron.mlps:
        return {}
    mlp = megatron.mlps[0]
    flags: Flags = {"--ffn-hidden-size": mlp.width}
    if mlp.clamp:
        flags |= {"--quick-geglu": True, "--glu-linear-offset": 1.0, "--activation-func-clamp-value": mlp.clamp}
    elif activation := ACTIVATION_FLAGS[mlp.activation, mlp.gated]:
        flags[activation] = True
    # A bias is fused into the activation by default, and only some such kernels exist. GELU's is the tanh form.
    if "--swiglu" in flags:
        return flags | {"--no-bias-swiglu-fusion": mlp.bias and bool(megatron.experts)}
    has_kernel = (
        not megatron.dense if "--quick-geglu" in flags else mlp.activation == "gelu_tanh" and not megatron.experts
    )
    return flags | {"--no-bias-gelu-fusion": mlp.bias and not has_kernel}


def _expert_flags(megatron: MegatronModel) -> Flags:
    experts = megatron.experts
    if not experts:
        return {}
    router, routed = experts.router, [isinstance(layer.mlp, Experts) for layer in megatron.model.layers]
    return {
        "--num-experts": experts.count,
        "--moe-layer-freq": not all(routed) and not megatron.is_hybrid and routed,
        "--moe-ffn-hidden-size": experts.expert.width,
        "--moe-latent-size": experts.latent,
        "--moe-shared-expert-intermediate-size": experts.shared and experts.shared.width,
        "--moe-shared-expert-gate": experts.shared_gate,
        "--moe-router-topk": experts.top_k,
        "--moe-router-score-function": router.scoring,
        "--moe-router-pre-softmax": router.scoring == "softmax" and not router.normalized,
        "--moe-router-topk-scaling-factor": router.scale != 1 and router.scale,
        "--moe-router-num-groups": router.limits_groups and router.groups,
        "--moe-router-group-topk": router.limits_groups and router.top_groups,
        "--moe-router-enable-expert-bias": router.selection_bias,
        "--moe-router-dtype": "fp32",
        "--moe-apply-probs-on-input": router.scales_input,
        "--moe-aux-loss-coeff": router.aux_loss or None,
        "--moe-input-jitter-eps": router.jitter or None,
    }
