"""Rotary positions, and the scalings that stretch them over longer sequences."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from autoshard_cli.graph.architecture import LatentAttention, Rope
from autoshard_cli.models.scope import Scope
from autoshard_cli.ops.call import require

_WIDEST = 2**14


def rotate(scope: Scope, name: str, x: str, rope: Rope, width: int, skipped: int = 0) -> str:
    """Turn the heads of `x`, which have `skipped` features that stay and then `width` that `rope` applies to."""
    if rope.scaling.get("rope_type") == "axial":
        return scope.op(name, "AxialRotaryEmbedding", x, theta=rope.theta, **rope.scaling["grid"])
    if not rope.fraction:
        return scope.op(name, "Identity", x)
    if (turned := int(width * rope.fraction)) % 2 and turned < width:  # transformers completes the last pair
        rope = replace(rope, theta=rope.theta ** ((turned + 1) / turned), fraction=min((turned + 1.5) / width, 1))
    attrs: dict[str, Any] = {"theta": rope.theta, "fraction": rope.fraction, "interleaved": rope.interleaved}
    if skipped:
        attrs |= {"fraction": width / (skipped + width), "trailing": True}
    if "rope_type" in rope.scaling and not scope.stack.plain_rope:
        length = scope.stack.cache.length if scope.stack.cache else scope.stack.seq
        attrs["slowdown"], attrs["amplitude"] = _stretch(rope, int(width * rope.fraction), length)
    return scope.op(name, "RotaryEmbedding", x, start=scope.stack.start, **attrs)


def yarn_amplitude(factor: float, weight: float = 1.0) -> float:
    return 0.1 * weight * math.log(max(factor, 1)) + 1


def turned_amplitude(scaling: Mapping[str, Any]) -> float:
    """What multiplies the turned features under YaRN."""
    factor, own, overall = scaling.get("factor", 1.0), scaling.get("mscale"), scaling.get("mscale_all_dim")
    amplitude = yarn_amplitude(factor)
    if own and overall:
        amplitude = yarn_amplitude(factor, own) / yarn_amplitude(factor, overall)
    stated: float = scaling.get("attention_factor", amplitude)
    return stated


def score_gain(latent: LatentAttention | None) -> float:
    """Latent attention's scores are scaled by the square of this, beyond the usual root of the head's width."""
    if latent is None or not latent.scale:
        return 1.0
    return math.sqrt(latent.scale * math.sqrt(latent.nope_dim + latent.rope_dim))


def _stretch(rope: Rope, width: int, seq: int) -> tuple[list[float] | None, float]:
    """What divides each pair's frequency, and what multiplies the turned features."""
    require(width <= _WIDEST, f"a head of {width:,} features is past the limit of {_WIDEST:,} for rotary scaling")
    scaling, pairs = rope.scaling, range(width // 2)
    kind, factor = scaling.get("rope_type"), scaling.get("factor", 1.0)
    trained = scaling.get("original_max_position_embeddings", seq)
    turns = [trained * rope.theta ** (-2 * pair / width) / (2 * math.pi) for pair in pairs]  # in the trained length
    amplitude = 1.0
    if kind == "longrope":
        amplitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
        return scaling["long_factor" if seq > trained else "short_factor"], scaling.get("attention_factor", amplitude)
    if kind == "linear":
        slowed = [1.0 for _ in pairs]
    elif kind == "llama3":
        slowed = [1 - _ramp(each, scaling["low_freq_factor"], scaling["high_freq_factor"]) for each in turns]
    elif kind == "yarn":
        low, high = _yarn_range(scaling, rope.theta, width, trained)
        slowed = [_ramp(pair, low, high) for pair in pairs]
        amplitude = turned_amplitude(scaling)
    else:
        return None, amplitude
    return [1 / (share / factor + 1 - share) for share in slowed], amplitude


def _yarn_range(scaling: Mapping[str, Any], theta: float, width: int, trained: int) -> tuple[float, float]:
    """The pairs between which YaRN goes from not slowing a frequency to slowing it fully."""
    low, high = (
        width * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(theta) or 1)
        for turns in (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1))
    )
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, width - 1)


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low or 0.001), 0), 1)
