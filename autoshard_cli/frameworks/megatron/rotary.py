"""Rotary positions in Megatron-LM's terms."""

from math import isclose, log

from autoshard_cli.frameworks.megatron.model import MegatronModel
from autoshard_cli.graph.architecture import LLAMA_3_SCALING, UNSTATED_ROPE, Attention, Rope
from autoshard_cli.models.rope import score_gain, turned_amplitude

# Megatron-LM has no flag that reaches these, or Llama 3's. It parses --rope-scaling-factor, and ignores it.
_LATENT_YARN = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def _kind(rope: Rope) -> str:
    return str(rope.scaling.get("rope_type", "default"))


def _yarn(megatron: MegatronModel, rope: Rope) -> dict[str, float]:
    """With transformers' defaults."""
    defaults = _LATENT_YARN | {"original_max_position_embeddings": megatron.model.max_positions}
    yarn = defaults | {key: value for key, value in rope.scaling.items() if value is not None}
    return {"factor": megatron.model.max_positions / yarn["original_max_position_embeddings"]} | yarn


def rotary_obstacle(megatron: MegatronModel) -> str | None:
    """What of the model's rotary positions Megatron-LM cannot build."""
    if not megatron.ropes:
        return None
    rope, kind = megatron.ropes[0], _kind(megatron.ropes[0])
    if any(other != rope for other in megatron.ropes):
        return "rotary positions that differ between layers"
    if megatron.model.learned_positions:
        return "learned positions beside rotary ones"
    if rope.theta % 1:
        return f"a rotary base of {rope.theta}, which is not a whole number"
    if "mrope_section" in rope.scaling and megatron.model.vision:
        return "rotary positions over an image's axes"
    if kind == "yarn" and not megatron.is_hybrid:
        yarn = _yarn(megatron, rope)
        if megatron.latent:
            return next(
                (f"latent attention with YaRN's {k} at {yarn[k]}" for k, v in _LATENT_YARN.items() if yarn[k] != v),
                None,
            )
        return "YaRN beside multi-token prediction" if megatron.model.prediction_layers else None
    if megatron.latent and megatron.latent.scale and not isclose(score_gain(megatron.latent), 1):
        return f"attention scores scaled by {megatron.latent.scale:g}"
    if kind == "llama3" and not (megatron.latent or megatron.is_hybrid):
        differing = (
            f"{key} {rope.scaling.get(key)}" for key, value in LLAMA_3_SCALING.items() if rope.scaling.get(key) != value
        )
        return next((f"Llama 3's rotary scaling with {setting}" for setting in differing), None)
    is_linear = kind == "linear" and not rope.scaling["factor"] % 1 and not megatron.latent
    return None if is_linear or kind == "default" or rope == UNSTATED_ROPE else f"rotary scaling of the kind {kind!r}"


def rotary_flags(megatron: MegatronModel) -> dict[str, object]:
    if not megatron.ropes:
        return {"--position-embedding-type": "learned_absolute" if megatron.model.learned_positions else "none"}
    rope, kind = megatron.ropes[0], _kind(megatron.ropes[0])
    flags: dict[str, object] = {
        "--position-embedding-type": "yarn" if kind == "yarn" and not megatron.latent else "rope",
        "--rotary-base": rope != UNSTATED_ROPE and int(rope.theta),
    }
    if megatron.latent:
        flags |= {"--rope-type": "yarn" if kind == "yarn" else "rope", "--no-rope-fusion": kind != "yarn"}
    else:
        unrotated = [isinstance(layer.mixer, Attention) and not layer.mixer.rope for layer in megatron.model.layers]
        flags |= {
            "--rotary-percent": rope.fraction != 1 and rope.fraction,
            "--rotary-interleaved": rope.interleaved,
            "--use-rope-scaling": kind == "llama3",
            "--rotary-seq-len-interpolation-factor": kind == "linear" and int(rope.scaling["factor"]),
            "--no-rope-freq": any(unrotated) and unrotated,
        }
    return flags | (_yarn_flags(megatron, _yarn(megatron, rope)) if kind == "yarn" else {})


def _yarn_flags(megatron: MegatronModel, yarn: dict[str, float]) -> dict[str, object]:
    """A gain is 1 + slope * mscale. Scores get that of --mscale-all-dim, and rotations that of --mscale over it."""
    slope = 0.1 * log(max(yarn["factor"], 1))
    gains = {
        "--mscale": turned_amplitude(yarn) * score_gain(megatron.latent),
        "--mscale-all-dim": score_gain(megatron.latent),
    }
    flags: dict[str, object] = {"--rotary-scaling-factor": yarn["factor"]}
    if slope:
        flags |= {flag: round((gain - 1) / slope, 9) for flag, gain in gains.items()}
    if megatron.latent:
        return flags
    return flags | {
        "--yarn-original-max-position-embeddings": yarn["original_max_position_embeddings"],
        "--yarn-beta-fast": yarn["beta_fast"],
        "--yarn-beta-slow": yarn["beta_slow"],
        "--no-yarn-correction-range-round-to-int": not yarn["truncate"],
    }
