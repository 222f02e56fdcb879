"""Rotary positions in Megatron-LM's terms."""

from math import isclose, log, sqrt

from autoshard_cli.frameworks.megatron.stack import MegatronModel
from autoshard_cli.graph.architecture import LLAMA_3_SCALING, UNSTATED_ROPE, Attention, Rope

# Megatron-LM has no flag that reaches these, or Llama 3's. It parses --rope-scaling-factor, and ignores it.
_LATENT_YARN = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def _kind(rope: Rope) -> str:
    return str(rope.scaling.get("rope_type", "default"))


def _yarn(stack: MegatronModel, rope: Rope) -> dict[str, float]:
    """With transformers' defaults."""
    defaults = _LATENT_YARN | {"original_max_position_embeddings": stack.model.max_positions}
    yarn = defaults | {key: value for key, value in rope.scaling.items() if value is not None}
    return {"factor": stack.model.max_positions / yarn["original_max_position_embeddings"]} | yarn


def rotary_obstacle(stack: MegatronModel) -> str | None:
    """What of the model's rotary positions Megatron-LM cannot build."""
    if not stack.ropes:
        return None
    rope, kind = stack.ropes[0], _kind(stack.ropes[0])
    if any(other != rope for other in stack.ropes):
        return "rotary positions that differ between layers"
    if stack.model.learned_positions:
        return "learned positions beside rotary ones"
    if rope.theta % 1:
        return f"a rotary base of {rope.theta}, which is not a whole number"
    if "mrope_section" in rope.scaling and stack.model.vision:
        return "rotary positions over an image's axes"
    if kind == "yarn" and not stack.is_hybrid:
        yarn = _yarn(stack, rope)
        if stack.latent:
            return next(
                (f"latent attention with YaRN's {k} at {yarn[k]}" for k, v in _LATENT_YARN.items() if yarn[k] != v),
                None,
            )
        return "YaRN beside multi-token prediction" if stack.model.prediction_layers else None
    if stack.latent and stack.latent.scale and not isclose(_score_gain(stack), 1):
        return f"attention scores scaled by {stack.latent.scale:g}"
    if kind == "llama3" and not (stack.latent or stack.is_hybrid):
        differing = (
            f"{key} {rope.scaling.get(key)}" for key, value in LLAMA_3_SCALING.items() if rope.scaling.get(key) != value
        )
        return next((f"Llama 3's rotary scaling with {setting}" for setting in differing), None)
    is_linear = kind == "linear" and not rope.scaling["factor"] % 1 and not stack.latent
    return None if is_linear or kind == "default" or rope == UNSTATED_ROPE else f"rotary scaling of the kind {kind!r}"


def rotary_flags(stack: MegatronModel) -> dict[str, object]:
    if not stack.ropes:
        return {"--position-embedding-type": "learned_absolute" if stack.model.learned_positions else "none"}
    rope, kind = stack.ropes[0], _kind(stack.ropes[0])
    flags: dict[str, object] = {
        "--position-embedding-type": "yarn" if kind == "yarn" and not stack.latent else "rope",
        "--rotary-base": rope != UNSTATED_ROPE and int(rope.theta),
    }
    if stack.latent:
        flags |= {"--rope-type": "yarn" if kind == "yarn" else "rope", "--no-rope-fusion": kind != "yarn"}
    else:
        unrotated = [isinstance(layer.mixer, Attention) and not layer.mixer.rope for layer in stack.model.layers]
        flags |= {
            "--rotary-percent": rope.fraction != 1 and rope.fraction,
            "--rotary-interleaved": rope.interleaved,
            "--use-rope-scaling": kind == "llama3",
            "--rotary-seq-len-interpolation-factor": kind == "linear" and int(rope.scaling["factor"]),
            "--no-rope-freq": any(unrotated) and unrotated,
        }
    return flags | (_yarn_flags(stack, _yarn(stack, rope)) if kind == "yarn" else {})


def _score_gain(stack: MegatronModel) -> float:
    """Latent attention's scores are scaled by the square of this, beyond the usual root of the head's width."""
    latent = stack.latent
    return sqrt(latent.scale * sqrt(latent.nope_dim + latent.rope_dim)) if latent and latent.scale else 1.0


def _yarn_flags(stack: MegatronModel, yarn: dict[str, float]) -> dict[str, object]:
    """A gain is 1 + slope * mscale. Scores get that of --mscale-all-dim, and rotations that of --mscale over it."""
    slope = 0.1 * log(max(yarn["factor"], 1))
    rotation_gain = 1 + slope
    if "attention_factor" in yarn:
        rotation_gain = yarn["attention_factor"]
    elif yarn.get("mscale") and yarn.get("mscale_all_dim"):
        rotation_gain = (1 + slope * yarn["mscale"]) / (1 + slope * yarn["mscale_all_dim"])
    gains = {"--mscale": rotation_gain * _score_gain(stack), "--mscale-all-dim": _score_gain(stack)}
    flags: dict[str, object] = {"--rotary-scaling-factor": yarn["factor"]}
    if slope:
        flags |= {flag: round((gain - 1) / slope, 9) for flag, gain in gains.items()}
    if stack.latent:
        return flags
    return flags | {
        "--yarn-original-max-position-embeddings": yarn["original_max_position_embeddings"],
        "--yarn-beta-fast": yarn["beta_fast"],
        "--yarn-beta-slow": yarn["beta_slow"],
        "--no-yarn-correction-range-round-to-int": not yarn["truncate"],
    }
