"""Which models Megatron-LM 0.20 builds from flags alone."""

from collections.abc import Iterator, Sized
from functools import lru_cache
from math import isclose
from typing import Any

from msgspec.structs import replace

from autoshard_cli.frameworks.megatron.model import MegatronModel
from autoshard_cli.frameworks.megatron.rotary import rotary_obstacle
from autoshard_cli.graph.architecture import (
    UNSTATED_ROPE,
    Architecture,
    Attention,
    Experts,
    GatedDeltaNet,
    LatentAttention,
    Layer,
    Mamba2,
    Mlp,
    Norm,
    Router,
    unusual_fields,
)
from autoshard_cli.graph.model import Graph
from autoshard_cli.graph.recognition import recognise

# The fields that flags express, or that only say how a checkpoint stores a weight. Any other must have its default,
# so a feature that is added to the architecture is refused until it has a flag.
_EXPRESSED: dict[type, str] = {
    Architecture: "norm learned_positions embedding_dropout classes tied prediction_layers quantization names",
    Norm: "kind epsilon zero_centered",
    Layer: "dropout",
    Attention: "rope window sinks qk_norm qkv_bias output_bias output_gate fused_qkv scale dropout",
    LatentAttention: "scale dropout",
    GatedDeltaNet: "fused_projections",
    Mamba2: "min_step",
    Mlp: "activation gated bias fused clamp",
    Experts: "router shared shared_gate latent",
    Router: "scoring normalized scale bias selection_bias groups top_groups group_score_top scales_input aux_loss "
    "jitter",
}
_FEATURES = {
    "token_types": "embeddings of token types",
    "embedding_scale": "scaled embeddings",
    "head": "a model without a language head",
    "logit_scale": "scaled logits",
    "logit_softcap": "soft-capped logits",
    "vision": "a vision tower",
    "norms": "norms after attention and the MLP",
    "parallel": "attention and the MLP side by side",
    "residual_scale": "scaled residual branches",
    "causal": "attention that is not causal",
    "chunk": "chunked attention",
    "clip_qkv": "clipped queries, keys and values",
    "softcap": "soft-capped attention scores",
    "temperature": "attention with a temperature",
    "bias": "biases in latent attention or Mamba-2",
    "conv_bias": "Mamba-2 without a bias in its convolution",
}
ACTIVATION_FLAGS = {  # by activation, and whether it is gated
    ("silu", True): "--swiglu",
    ("quick_gelu", True): "--quick-geglu",
    ("relu2", False): "--squared-relu",
    ("gelu", False): None,
    ("gelu_tanh", False): None,
}


@lru_cache(maxsize=4)
def megatron_model(graph: Graph) -> MegatronModel | str:
    """The model that Megatron-LM would build for this graph, or why it cannot."""
    model = recognise(graph)
    if isinstance(model, str):
        return f"Megatron-LM trains stacks of transformer layers, and {model}"
    tokens = max((graph.tensors[name].shape for name in graph.inputs if graph.consumers[name]), key=len)
    attention = next((op for op in graph.ops if op.type == "Attention"), None)
    seq = graph.tensors[attention.inputs[0]].shape[2] if attention else tokens[-1]
    megatron = MegatronModel(model, seq, fused_attention=bool(attention or graph.architecture))
    if missing := list(dict.fromkeys(_obstacles(megatron))):
        return f"Megatron-LM cannot build {'; '.join(missing)}"
    return megatron


def _obstacles(megatron: MegatronModel) -> Iterator[str]:
    model, experts = megatron.model, megatron.experts
    mixers = [layer.mixer for layer in megatron.layers if layer.mixer]
    parts: list[Any] = [model, model.norm, *dict.fromkeys(megatron.layers), *dict.fromkeys(mixers), *megatron.mlps]
    if experts:
        parts += [experts, experts.router]
    for part in parts:
        yield from _unexpressed(part)
    yield from _differences(megatron)
    if obstacle := rotary_obstacle(megatron):
        yield obstacle
    if attention := megatron.attention:
        if attention.qk_norm == "projection":
            yield "a norm over all the heads of queries and keys"
        if attention.scale is not None and not isclose(attention.scale, attention.head_dim**-0.5):
            yield f"attention scores scaled by {attention.scale:g}"
    yield from _mlp_obstacles(megatron)
    if experts:
        yield from _router_obstacles(experts)
    if any(layer != model.layers[-1] for layer in model.prediction_layers) and not megatron.is_hybrid:
        yield "prediction layers that differ from the last layer"
    if megatron.mamba and megatron.mamba.conv_width != 4:
        yield f"Mamba-2 with a convolution {megatron.mamba.conv_width} wide"
    if megatron.mamba and model.norm.epsilon != 1e-5:
        yield f"Mamba-2 with an epsilon of {model.norm.epsilon:g}"


def _unexpressed(part: Any) -> Iterator[str]:
    for field, value in unusual_fields(part, _EXPRESSED[type(part)].split()).items():
        yield _FEATURES.get(field, f"{type(part).__name__}.{field} = {value}")


def _differences(megatron: MegatronModel) -> Iterator[str]:
    """One set of flags describes all the layers of a kind."""
    kinds: dict[str, Sized] = {
        "attention": {replace(each, window=None, rope=None) for each in megatron.every(Attention)}
        | {*megatron.every(LatentAttention)},
        "attention windows": megatron.windows,
        "linear mixers": {*megatron.every(GatedDeltaNet), *megatron.every(Mamba2)},
        "dense MLPs": {*megatron.every(Mlp)},
        "experts": {*megatron.every(Experts)},
        "dropout": {layer.dropout for layer in megatron.layers},
        "activations": {(mlp.activation, mlp.gated, mlp.clamp) for mlp in megatron.mlps},
    }
    for name, found in kinds.items():
        if len(found) > 1:
            yield f"layers that differ in their {name}"
    if megatron.is_hybrid and any(layer.mixer and layer.mlp for layer in megatron.layers):
        yield "layers of one branch among layers of two"


def _mlp_obstacles(megatron: MegatronModel) -> Iterator[str]:
    for mlp in megatron.mlps[:1]:
        if (mlp.activation, mlp.gated) not in ACTIVATION_FLAGS and not mlp.clamp:
            yield f"an MLP with {mlp.activation} and {'a' if mlp.gated else 'no'} gate"
        if megatron.delta_net and mlp.activation != "silu":
            yield f"gated DeltaNet beside an MLP with {mlp.activation}"
    biases = {mlp.bias for mlp in megatron.mlps}
    if megatron.attention:
        biases |= {megatron.attention.output_bias} | ({megatron.attention.qkv_bias} if megatron.has_biases else set())
    if megatron.latent or megatron.delta_net or megatron.mamba or (megatron.experts and megatron.experts.shared):
        biases.add(False)
    if megatron.experts:
        biases.add(megatron.experts.router.bias)
    if len(biases) > 1:
        yield "biases on some projections only, other than those of queries, keys and values"


def _router_obstacles(experts: Experts) -> Iterator[str]:
    router, is_single = experts.router, experts.top_k == 1
    if router.normalized and is_single:
        yield "a router that normalises the share of its one expert"
    if router.scoring == "sigmoid" and not (router.normalized or is_single):
        yield "sigmoid shares that are not normalised"
    if router.selection_bias and router.scoring != "sigmoid":
        yield "a selection bias on a softmax router"
    if router.scales_input and not is_single:
        yield "shares that scale the inputs of several experts"
    if router.limits_groups and experts.top_k < router.top_groups:
        yield f"a choice of {experts.top_k} experts from {router.top_groups} groups"


def departures(megatron: MegatronModel) -> list[str]:
    """Where Megatron-LM's arithmetic is not the model's, though its parameters and costs are."""
    model, experts, notes = megatron.model, megatron.experts, []
    if UNSTATED_ROPE in megatron.ropes:
        notes.append("The file does not hold the rotary base: add --rotary-base and any scaling.")
    if model.embedding_dropout != model.layers[0].dropout:
        notes.append("Megatron-LM applies the layers' dropout to the embedding too.")
    if megatron.mlps and megatron.mlps[0].activation == "gelu_tanh" and (experts or not megatron.has_biases):
        notes.append("Megatron-LM computes the exact GELU here, which is within 0.001 of the model's tanh form.")
    if experts and experts.router.limits_groups:
        best = experts.top_k // experts.router.top_groups
        if best != (asked := experts.router.group_score_top):
            notes.append(f"Megatron-LM scores a group of experts by its best {best}, not its best {asked}.")
    return notes
