"""Which models torchtitan builds exactly, and from which of its families."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from math import isclose
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from autoshard_cli.figures import names
from autoshard_cli.graph.architecture import (
    Architecture,
    Attention,
    Experts,
    LatentAttention,
    Mlp,
    unusual_fields,
)
from autoshard_cli.graph.model import Graph
from autoshard_cli.models.rope import turned_amplitude, yarn_amplitude


class TitanFamily(Struct, frozen=True):
    """What one of torchtitan's models is built with, where that is not as in Llama."""

    name: str
    rope_scaling: str | None = None  # the one kind that it has
    interleaves_rope: bool = False
    has_windows: bool = False
    attention: Mapping[str, Any] = field(default_factory=dict)  # fields that are fixed at these values
    expert_bias: bool = False  # in the experts and their router
    free_in_experts: tuple[str, ...] = ()  # fields of an expert that may have any value
    reads_checkpoint: bool = True
    runtime: tuple[str, ...] = ("grouped_attention", "experts")  # the modules that build its layers in an export


_LLAMA = TitanFamily("llama3", rope_scaling="llama3")
_QWEN = TitanFamily("qwen3", attention={"qk_norm": "head"})
_DEEPSEEK = TitanFamily(
    "deepseek_v3", rope_scaling="yarn", interleaves_rope=True, runtime=("latent_attention", "experts")
)
_GPT_OSS = TitanFamily(
    "gpt_oss",
    rope_scaling="yarn",
    has_windows=True,
    attention={"sinks": True, "qkv_bias": True, "output_bias": True},
    expert_bias=True,
    free_in_experts=("clamp", "activation"),
    reads_checkpoint=False,
    runtime=("gpt_oss",),
)

# By transformers' model type.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen3": _QWEN,
    "qwen3_moe": _QWEN,
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "gpt_oss": _GPT_OSS,
}


class TitanModel(NamedTuple):
    """A model that it builds. Layers differ only in having a window, and in having experts."""

    family: TitanFamily
    model: Architecture
    sequence: int
    attention: Attention | LatentAttention  # with its window, if any layer has one
    windowed_layers: list[int]
    mlp: Mlp | None
    experts: Experts | None


@lru_cache(maxsize=8)
def titan_model(graph: Graph) -> TitanModel | str:
    """Or else the reason, which follows "torchtitan cannot build"."""
    model = graph.architecture
    if graph.config is None:
        return "a graph: it needs a config.json"
    if model is None or model.model_type not in FAMILIES:
        return f"the model type {graph.config.get('model_type')!r}: it has {names(list(FAMILIES), len(FAMILIES))}"
    sequence = graph.tensors["input_ids"].shape[1]
    mixers = [layer.mixer for layer in model.layers]
    windowed = [at for at, each in enumerate(mixers) if (getattr(each, "window", None) or sequence) < sequence]
    attention = mixers[windowed[0] if windowed else 0]
    assert isinstance(attention, Attention | LatentAttention)
    mlp = next((layer.mlp for layer in model.layers if isinstance(layer.mlp, Mlp)), None)
    experts = next((layer.mlp for layer in model.layers if isinstance(layer.mlp, Experts)), None)
    titan = TitanModel(FAMILIES[model.model_type], model, sequence, attention, windowed, mlp, experts)
    return next((f"this {model.model_type} model: {each}" for each in _obstacles(titan, graph)), titan)


def _obstacles(titan: TitanModel, graph: Graph) -> Iterator[str]:
    model, family = titan.model, titan.family
    yield from _departures("it", model, "norm", "tied", "quantization", "names")
    yield from _departures("its norm", model.norm, "epsilon")
    for layer in dict.fromkeys(model.layers):
        yield from _departures("a layer", layer)
    mixers = model.distinct_mixers()
    if len({replace(each, window=None) if isinstance(each, Attention) else each for each in mixers}) > 1:
        yield "its layers have different kinds of attention"
    if titan.windowed_layers and not family.has_windows:
        yield "its attention has a window that is shorter than the sequence"
    if isinstance(titan.attention, Attention):
        yield from _departures("its attention", titan.attention, "rope", "window", **family.attention)
    else:
        yield from _departures("its attention", titan.attention, "scale")
    yield from _of_rope(titan.attention, family)
    if titan.mlp:
        yield from _departures("its MLP", titan.mlp)
    if titan.experts:
        yield from _of_experts(titan.experts, family)
        if (graph.config or {}).get("output_router_logits"):
            yield "output_router_logits adds a load-balancing loss, and torchtitan has none"


def _departures(subject: str, part: Any, *free: str, **fixed: Any) -> Iterator[str]:
    """Sizes and the `free` fields may be anything. The rest must be as in Llama, or as `fixed`."""
    unlike = {name: getattr(part, name) for name, wanted in fixed.items() if getattr(part, name) != wanted}
    for name, value in (unusual_fields(part, [*free, *fixed]) | unlike).items():
        is_plain = isinstance(value, bool | int | float | str)
        yield f"{subject} has {name}={value}" if is_plain else f"{subject} has {name.replace('_', ' ')}"


def _of_rope(attention: Attention | LatentAttention, family: TitanFamily) -> Iterator[str]:
    rope = attention.rope
    assert rope
    yield from _departures("its rotation", rope, "theta", interleaved=family.interleaves_rope)
    kind = rope.scaling.get("rope_type")
    if kind not in (None, family.rope_scaling):
        yield f"its rotary scaling is {kind}"
    elif kind == "yarn":
        # torchtitan scales whole scores. In latent attention only part of a head turns, so there it must be by 1.
        factor, amplitude = rope.scaling["factor"], turned_amplitude(rope.scaling)
        if factor < 1 or not isclose(
            amplitude, 1.0 if isinstance(attention, LatentAttention) else yarn_amplitude(factor)
        ):
            yield f"its YaRN scales the rotated features by {amplitude:.3g}"


def _of_experts(experts: Experts, family: TitanFamily) -> Iterator[str]:
    router = experts.router
    yield from _departures("its mixture of experts", experts, "router", "shared")
    yield from _departures("an expert", experts.expert, "fused", *family.free_in_experts, bias=family.expert_bias)
    if experts.shared:
        yield from _departures("its shared expert", experts.shared)
    free = "scoring", "normalized", "scale", "selection_bias", "groups", "top_groups", "group_score_top", "aux_loss"
    yield from _departures("its router", router, *free, bias=family.expert_bias)
    if router.limits_groups and router.group_score_top != 2:
        yield "its router scores a group of experts by the best one, and torchtitan by the best two"
