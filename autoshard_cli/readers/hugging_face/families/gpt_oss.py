"""gpt-oss: attention sinks, alternating windows, and clamped experts with biases."""

from msgspec.structs import replace
from pydantic import Field

from autoshard_cli.graph.architecture import Experts, Mixer, Mlp, ModuleNames, Router
from autoshard_cli.readers.fields import Count
from autoshard_cli.readers.hugging_face.families.decoder import Biased, Mixture, Windowed
from autoshard_cli.readers.hugging_face.rope_scaling import RopeScaling
from autoshard_cli.readers.hugging_face.settings import Derived, Extent, Layers, Positive

_YARN = {
    "rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False,
    "original_max_position_embeddings": 4096,
}  # fmt: skip


class GptOss(Biased, Windowed, Mixture):
    class_prefix = "GptOss"
    names = ModuleNames(router="router", transposed_experts=True)
    spellings = {"moe_intermediate_size": [], "num_experts_per_tok": ["num_experts_per_tok", "experts_per_token"]}

    vocab_size: Extent = 201088
    hidden_size: Extent = 2880
    intermediate_size: Derived = 2880
    num_hidden_layers: Layers = 36
    num_attention_heads: Extent = 64
    num_key_value_heads: Derived = 8
    head_dim: Derived = 64
    max_position_embeddings: Extent = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 150000.0
    rope_scaling: RopeScaling = Field(default_factory=lambda: RopeScaling.model_validate(_YARN))
    attention_bias: bool = True
    sliding_window: Count | None = 128
    num_experts: Count = 128
    num_experts_per_tok: Extent = 4
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def mixer(self, layer: int) -> Mixer:
        return self.attention(layer, sinks=True)

    def router(self) -> Router:
        return replace(super().router(), normalized=True, bias=True)

    def experts(self) -> Experts:
        expert = Mlp(
            width=self.moe_intermediate_size, activation="quick_gelu", bias=True, fused=True, clamp=self.swiglu_limit,
            gate_slope=self.swiglu_alpha,
        )  # fmt: skip
        return replace(super().experts(), expert=expert)
