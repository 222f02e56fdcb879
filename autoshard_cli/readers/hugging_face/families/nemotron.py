"""Nemotron, with squared ReLU, and Nemotron-H, whose layers are each one mixer or one MLP."""

from math import inf
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator, Field

from autoshard_cli.graph.architecture import Experts, Layer, Mamba2, Mlp, ModuleNames, Norm
from autoshard_cli.readers import limits
from autoshard_cli.readers.fields import Count
from autoshard_cli.readers.hugging_face.families.decoder import Biased, of_layer
from autoshard_cli.readers.hugging_face.families.deepseek import GroupedExperts
from autoshard_cli.readers.hugging_face.settings import (
    ACTIVATIONS,
    ActivationName,
    Derived,
    Extent,
    NonNegative,
    Positive,
    Share,
)

_KINDS = {
    "M": "linear_attention", "mamba": "linear_attention", "*": "full_attention", "attention": "full_attention",
    "E": "moe", "-": "mlp",
}  # fmt: skip
_BRANCH = ("norm", "", "", "residual")


def _kinds(given: Any) -> Any:
    """A pattern such as `M-M*E`, or a list in old or new words."""
    return [_KINDS.get(str(each), each) for each in given] if isinstance(given, str | list) else given


def _unbounded(given: Any) -> Any:
    return inf if given == {"__float__": "Infinity"} else given  # as transformers writes it


class Nemotron(Biased):
    class_prefix = "Nemotron"
    spellings = {
        "partial_rotary_factor": ["rope_parameters.partial_rotary_factor", "partial_rotary_factor"],
        "rms_norm_eps": ["norm_eps"],
    }

    vocab_size: Extent = 256000
    hidden_size: Extent = 6144
    intermediate_size: Derived = 24576
    num_attention_heads: Extent = 48
    hidden_act: ActivationName = "relu2"
    max_position_embeddings: Extent = 4096
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Share = 0.5
    mlp_bias: bool = False

    def norm(self) -> Norm:
        return Norm(kind="layer", epsilon=self.rms_norm_eps, zero_centered=True)

    def mlp(self, layer: int) -> Mlp:
        return self.dense(self.intermediate_size, gated=False, bias=self.mlp_bias)


class NemotronH(GroupedExperts):
    class_prefix = "NemotronH"
    names = ModuleNames(
        embedding="embeddings", final_norm="norm_f", mixer_branch=_BRANCH, mlp_branch=_BRANCH, attention="mixer",
        attention_output="mixer.o_proj", scan="mixer", mlp="mixer",
    )  # fmt: skip
    spellings = {
        "num_hidden_layers": [],
        "tie_word_embeddings": [],
        "layer_types": ["layer_types", "layers_block_type", "hybrid_override_pattern"],
        "hidden_act": ["mlp_hidden_act"],
        "rms_norm_eps": ["layer_norm_epsilon"],
        "shared_expert_intermediate_size": ["moe_shared_expert_intermediate_size"],
        "n_groups": ["mamba_n_groups", "n_groups"],
        "conv_kernel": ["mamba_d_conv", "conv_kernel"],
        "time_step_limit": ["mamba_dt_limit", "time_step_limit"],
        "use_conv_bias": ["mamba_conv_bias", "use_conv_bias"],
        "chunk_size": ["mamba_chunk_size", "chunk_size"],
    }
    requires = {"is_causal": True}

    vocab_size: Extent = 131072
    intermediate_size: Derived = 21504
    num_hidden_layers: Derived = 0
    num_key_value_heads: Derived = 8
    head_dim: Derived = 128
    hidden_act: ActivationName = "relu2"
    max_position_embeddings: Extent = 4096
    rms_norm_eps: Positive = 1e-5
    mlp_bias: bool = False
    layer_types: Annotated[
        list[Literal["linear_attention", "moe", "full_attention", "mlp"]],
        Field(min_length=1, max_length=limits.CONFIG_LAYERS),
        BeforeValidator(_kinds),
    ] = ["linear_attention", "moe", "full_attention", "mlp"]
    mamba_num_heads: Extent = 128
    mamba_head_dim: Extent = 64
    mamba_hidden_act: ActivationName = "silu"
    ssm_state_size: Extent = 128
    n_groups: Extent = 8
    conv_kernel: Extent = 4
    chunk_size: Extent = 128
    use_bias: bool = False
    use_conv_bias: bool = True
    time_step_limit: tuple[NonNegative, Annotated[float, Field(gt=0), BeforeValidator(_unbounded)]] = (0.0, inf)
    moe_intermediate_size: Derived = 7688
    shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Extent | None = None

    def derived_sizes(self) -> dict[str, int]:
        return super().derived_sizes() | {"num_hidden_layers": len(self.layer_types)}

    def shared_expert(self) -> Mlp:
        return self.dense(
            self.shared_expert_intermediate_size or self.intermediate_size, gated=False, bias=self.mlp_bias
        )

    def experts(self) -> Experts:
        expert = self.dense(self.moe_intermediate_size, gated=False)
        return replace(super().experts(), expert=expert, latent=self.moe_latent_size)

    def layer(self, layer: int) -> Layer:
        kind = of_layer(self.layer_types, layer)
        if kind == "moe":
            return Layer(mixer=None, mlp=self.experts())
        if kind == "mlp":
            return Layer(mixer=None, mlp=self.dense(self.intermediate_size, gated=False, bias=self.mlp_bias))
        if kind == "full_attention":
            return Layer(mixer=self.attention(layer, rope=None), mlp=None)
        mamba = Mamba2(
            heads=self.mamba_num_heads,
            head_dim=self.mamba_head_dim,
            groups=self.n_groups,
            state_dim=self.ssm_state_size,
            conv_width=self.conv_kernel,
            chunk=self.chunk_size,
            activation=ACTIVATIONS[self.mamba_hidden_act],
            bias=self.use_bias,
            conv_bias=self.use_conv_bias,
            min_step=self.time_step_limit[0],
            max_step=None if self.time_step_limit[1] == inf else self.time_step_limit[1],
        )
        return Layer(mixer=mamba, mlp=None)
