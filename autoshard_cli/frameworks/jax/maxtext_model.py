"""A transformer in the settings of MaxText 0.2, or what MaxText cannot build of it."""

from collections.abc import Iterator
from functools import lru_cache
from math import isclose
from typing import Any, NamedTuple

from autoshard_cli.graph.architecture import (
    LLAMA_3_SCALING,
    UNSTATED_ROPE,
    Architecture,
    Attention,
    Experts,
    Layer,
    Mlp,
    Norm,
    Rope,
    Router,
    unusual_fields,
)
from autoshard_cli.graph.model import Graph
from autoshard_cli.graph.recognition import recognise

MaxTextSettings = dict[str, str | int | float | bool]

# The fields that settings express, or that only say how a checkpoint names or stores a weight. Any other must have its
# default, so a feature that is added to the architecture is refused until it has a setting.
_EXPRESSED: dict[type, str] = {
    Architecture: "norm tied names",
    Norm: "epsilon",
    Layer: "",
    Attention: "rope window qk_norm qkv_bias fused_qkv scale",
    Rope: "theta interleaved scaling",
    Mlp: "fused",
    Experts: "router",
    Router: "normalized aux_loss",
}


class MaxTextModel(NamedTuple):
    settings: MaxTextSettings
    hidden: int
    seq: int
    kv_heads: int
    experts: int  # 0 in a dense model


@lru_cache(maxsize=8)
def maxtext_model(graph: Graph) -> MaxTextModel | str:
    """The model that MaxText would build for this graph, or why there is none."""
    model = recognise(graph)
    if isinstance(model, str):
        return f"MaxText trains stacks of transformer layers, and {model}"
    layer = model.layers[0]
    attention, mlp = layer.mixer, layer.mlp
    if len(set(model.layers)) > 1 or not isinstance(attention, Attention) or mlp is None:
        return "the settings describe only layers that are all alike, each with plain attention and an MLP or experts"
    fused = next((op for op in graph.ops if op.type == "Attention"), None)
    if fused is None:
        return "MaxText fuses attention, and the graph does not"
    seq = graph.tensors[fused.inputs[0]].shape[2]
    if missing := list(_obstacles(graph, model, attention, mlp, seq)):
        return f"the settings cannot describe {', '.join(missing)}"

    assert attention.rope
    settings: MaxTextSettings = {
        "decoder_block": _block(attention, mlp),
        "base_num_decoder_layers": len(model.layers),
        "base_emb_dim": model.hidden,
        "base_num_query_heads": attention.heads,
        "base_num_kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "base_mlp_dim": mlp.expert.width if isinstance(mlp, Experts) else mlp.width,
        "vocab_size": model.vocab,
        "logits_via_embedding": model.tied,
        "normalize_embedding_logits": False,
        "normalization_layer_epsilon": model.norm.epsilon,
        "use_qk_norm": bool(attention.qk_norm),
        "attention_bias": attention.qkv_bias,
        "enable_dropout": False,
        "max_target_length": seq,
        "max_prefill_predict_length": min(seq, 64),  # training does not use it, but it may not exceed the length
        "rope_max_timescale": int(attention.rope.theta),
        **(_rope_scaling(attention.rope) or {}),
    }
    if isinstance(mlp, Experts):
        settings |= {
            "num_experts": mlp.count,
            "num_experts_per_tok": mlp.top_k,
            "base_moe_mlp_dim": mlp.expert.width,
            "norm_topk_prob": True,
            "load_balance_loss_weight": mlp.router.aux_loss,
        }
    return MaxTextModel(settings, model.hidden, seq, attention.kv_heads, mlp.count if isinstance(mlp, Experts) else 0)


def _block(attention: Attention, mlp: Mlp | Experts) -> str:
    if isinstance(mlp, Experts):
        return "qwen3_moe" if attention.qk_norm else "mixtral"
    if attention.qkv_bias:
        return "qwen2"
    return "qwen3" if attention.qk_norm else "llama2"


def _obstacles(graph: Graph, model: Architecture, attention: Attention, mlp: Mlp | Experts, seq: int) -> Iterator[str]:
    parts: list[Any] = [model, model.norm, model.layers[0], attention, attention.rope, mlp]
    if isinstance(mlp, Experts):
        parts += [mlp.expert, mlp.router]
        if not mlp.router.normalized:
            yield "experts whose shares do not add up to 1"
    for part in filter(None, parts):
        yield from _unexpressed(part)
    if attention.rope is None:
        yield "attention without rotary positions"
    elif attention.rope == UNSTATED_ROPE:
        yield "rotary positions whose base the file does not state"
    elif _rope_scaling(attention.rope) is None or attention.rope.theta % 1:
        yield f"rotary positions with the base {attention.rope.theta:g} and the scaling {dict(attention.rope.scaling)}"
    if attention.window is not None and attention.window < seq:
        yield "a sliding window"
    if attention.qk_norm not in (None, "head"):
        yield "this norm of queries and keys"
    if attention.qkv_bias and (attention.qk_norm or isinstance(mlp, Experts)):
        yield "biases in attention beside experts or a norm of queries and keys"
    if attention.scale is not None and not isclose(attention.scale, attention.head_dim**-0.5):
        yield f"attention scores scaled by {attention.scale:g}"
    tables = {name for at in graph.constant_ops for name in graph.ops[at].inputs}
    if any(not each.trainable and name not in tables for name, each in graph.parameters.items()):
        yield "frozen weights"


def _unexpressed(part: Any) -> Iterator[str]:
    for field, value in unusual_fields(part, _EXPRESSED[type(part)].split()).items():
        name = f"{type(part).__name__.lower()}.{field}"
        yield f"{name} = {value}" if isinstance(value, str | int | float) else name


def _rope_scaling(rope: Rope) -> MaxTextSettings | None:
    """None for a scaling that MaxText lacks. It has Llama 3.1's only with that model's own constants."""
    kind = rope.scaling.get("rope_type", "default")
    if kind == "default":
        return {}
    if kind == "linear":
        return {"rope_linear_scaling_factor": rope.scaling["factor"]}
    if kind == "llama3" and all(rope.scaling.get(key) == value for key, value in LLAMA_3_SCALING.items()):
        return {"rope_type": "llama3.1"}
    return None
