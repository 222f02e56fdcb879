"""Which models torchtitan builds exactly, and from which of its families."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import isclose
from typing import Any, NamedTuple

from autoshard_cli.figures import names
from autoshard_cli.graph.architecture import (
    Architecture,
    Attention,
    Experts,
    LatentAttention,
    Mlp,
    Rope,
    Router,
    unusual_fields,
)
from autoshard_cli.graph.model import Graph
from autoshard_cli.models.rope import turned_amplitude, yarn_amplitude

# By transformers' model type.
FAMILIES = {
    "llama": "llama3",
    "mistral": "llama3",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3",
    "deepseek_v2": "deepseek_v3",
    "deepseek_v3": "deepseek_v3",
    "kimi_k2": "deepseek_v3",
    "gpt_oss": "gpt_oss",
}
_SCALINGS = {"llama3": "llama3", "deepseek_v3": "yarn", "gpt_oss": "yarn"}
_FIXED: dict[str, dict[str, Any]] = {
    "qwen3": {"qk_norm": "head"},
    "gpt_oss": {"sinks": True, "qkv_bias": True, "output_bias": True},
}


class TitanModel(NamedTuple):
    """A model that it builds. Layers differ only in having a window, and in having experts."""

    family: str
    model: Architecture
    sequence: int
    attention: Attention | LatentAttention  # with its window, if any layer has one
    windowed_layers: list[int]
    mlp: Mlp | None
    experts: Experts | None


@lru_cache(maxsize=8)
def stack_of(graph: Graph) -> TitanModel | str:
    """Or else the reason, which follows "torchtitan cannot build"."""
    model = graph.architecture
    if graph.config is None:
        return "a model that is not given as a config.json"
    if model is None or model.model_type not in FAMILIES:
        return f"the model type {graph.config.get('model_type')!r}: it has {names(list(FAMILIES), len(FAMILIES))}"
    sequence = graph.tensors["input_ids"].shape[1]
    mixers = [layer.mixer for layer in model.layers]
    windowed = [at for at, each in enumerate(mixers) if (getattr(each, "window", None) or sequence) < sequence]
    attention = mixers[windowed[0] if windowed else 0]
    assert isinstance(attention, Attention | LatentAttention)
    mlp = next((layer.mlp for layer in model.layers if isinstance(layer.mlp, Mlp)), None)
    experts = next((layer.mlp for layer in model.layers if isinstance(layer.mlp, Experts)), None)
    stack = TitanModel(FAMILIES[model.model_type], model, sequence, attention, windowed, mlp, experts)
    return next((f"this {model.model_type} model: {each}" for each in _obstacles(stack, graph)), stack)


def _obstacles(stack: TitanModel, graph: Graph) -> Iterator[str]:
    model, family = stack.model, stack.family
    yield from _departures("it", model, "norm", "tied", "quantization", "names")
    yield from _departures("its norm", model.norm, "epsilon")
    for layer in dict.fromkeys(model.layers):
        yield from _departures("a layer", layer)
    if len({replace(each, window=None) if isinstance(each, Attention) else each for each in _mixers(model)}) > 1:
        yield "its layers have different kinds of attention"
    if stack.windowed_layers and family != "gpt_oss":
        yield "its attention has a window that is shorter than the sequence"
    if isinstance(stack.attention, Attention):
        yield from _departures("its attention", stack.attention, "rope", "window", **_FIXED.get(family, {}))
    else:
        yield from _departures("its attention", stack.attention, "scale")
    assert stack.attention.rope
    yield from _of_rope(stack.attention.rope, family)
    if stack.mlp:
        yield from _departures("its MLP", stack.mlp)
    if stack.experts:
        yield from _of_experts(stack.experts, family)
        if (graph.config or {}).get("output_router_logits"):
            yield "output_router_logits adds a load-balancing loss, and torchtitan has none"


def _mixers(model: Architecture) -> set[Any]:
    return {layer.mixer for layer in model.layers}


def _departures(subject: str, part: Any, *free: str, **fixed: Any) -> Iterator[str]:
    """Sizes and the `free` fields may be anything. The rest must be as in Llama, or as `fixed`."""
    unlike = {name: getattr(part, name) for name, wanted in fixed.items() if getattr(part, name) != wanted}
    for name, value in (unusual_fields(part, [*free, *fixed]) | unlike).items():
        is_plain = isinstance(value, bool | int | float | str)
        yield f"{subject} has {name}={value}" if is_plain else f"{subject} has {name.replace('_', ' ')}"


def _of_rope(rope: Rope, family: str) -> Iterator[str]:
    yield from _departures("its rotation", rope, "theta", interleaved=family == "deepseek_v3")
    kind = rope.scaling.get("rope_type")
    if kind not in (None, _SCALINGS.get(family)):
        yield f"its rotary scaling is {kind}"
    elif kind == "yarn":
        # torchtitan scales whole scores. In latent attention only part of a head turns, so there it must be by 1.
        factor, amplitude = rope.scaling["factor"], turned_amplitude(rope.scaling)
        if factor < 1 or not isclose(amplitude, yarn_amplitude(factor) if family == "gpt_oss" else 1.0):
            yield f"its YaRN scales the rotated features by {amplitude:.3g}"


def _of_experts(experts: Experts, family: str) -> Iterator[str]:
    router = experts.router
    yield from _departures("its mixture of experts", experts, "router", "shared")
    if family == "gpt_oss":
        yield from _departures("an expert", experts.expert, "fused", "clamp", "activation", bias=True)
    else:
        yield from _departures("an expert", experts.expert, "fused")
    if experts.shared:
        yield from _departures("its shared expert", experts.shared)
    free = "scoring", "normalized", "scale", "selection_bias", "groups", "top_groups", "group_score_top", "aux_loss"
    yield from _departures("its router", router, *free, bias=family == "gpt_oss")
    if limits_groups(router) and router.group_score_top != 2:
        yield "its router scores a group of experts by the best one, and torchtitan by the best two"


def limits_groups(router: Router) -> bool:
    return router.top_groups < router.groups
