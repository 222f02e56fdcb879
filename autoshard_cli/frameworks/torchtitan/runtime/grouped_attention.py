"""Attention in which groups of queries share keys and values."""

from torchtitan.models.common import ComplexRoPE, CosSinRoPE
from torchtitan.models.common.attention import FlexAttention, GQAttention
from torchtitan.models.common.config_utils import make_gqa_config

from autoshard_cli.frameworks.torchtitan.runtime.parts import INIT, _norm
from autoshard_cli.frameworks.torchtitan.runtime.settings import ATTENTION, FAMILY, HIDDEN, QK_NORM, ROPE


def _attention(_layer: int) -> GQAttention.Config:
    """Each family has the rotation for which torchtitan converts its checkpoints."""
    return make_gqa_config(
        dim=HIDDEN,
        **ATTENTION,
        wqkv_param_init=INIT,
        wo_param_init=INIT,
        inner_attention=FlexAttention.Config(),
        rope=(ComplexRoPE if FAMILY == "llama3" else CosSinRoPE).Config(**ROPE),
        qk_norm=_norm(ATTENTION["head_dim"]) if QK_NORM else None,
    )
