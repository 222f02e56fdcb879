"""DeepSeek and GLM: fine-grained experts chosen by group, shared experts, and dense first layers."""

from typing import Literal

from msgspec.structs import replace

from autoshard_cli.graph.architecture import Experts, LatentAttention, Mixer, Mlp, Rope, Router
from autoshard_cli.models.rope import yarn_amplitude
from autoshard_cli.readers.fields import Count
from autoshard_cli.readers.hugging_face.families.decoder import Decoder, Mixture, Predicting
from autoshard_cli.readers.hugging_face.settings import Derived, Extent, Layers, NonNegative, Positive, Share


class GroupedExperts(Mixture):
    """DeepSeek-V3's routing."""

    spellings = {
        "num_experts": ["num_local_experts", "n_routed_experts", "num_experts"],
        "router_aux_loss_coef": ["aux_loss_alpha"],
    }
    requires = {"moe_layer_freq": 1, "scoring_func": "sigmoid"}

    n_shared_experts: Count = 1
    first_k_dense_replace: Count = 0
    n_group: Extent = 1
    topk_group: Extent = 1
    routed_scaling_factor: Positive = 1.0
    norm_topk_prob: bool = True
    router_aux_loss_coef: NonNegative = 0.0

    def has_experts(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace

    def router(self) -> Router:
        return replace(
            super().router(), scoring="sigmoid", selection_bias=True, scale=self.routed_scaling_factor,
            groups=self.n_group, top_groups=self.topk_group, group_score_top=2,
        )  # fmt: skip

    def shared_expert(self) -> Mlp | None:
        return self.dense(self.n_shared_experts * self.moe_intermediate_size) if self.n_shared_experts else None

    def experts(self) -> Experts:
        return replace(super().experts(), shared=self.shared_expert())


class Latent(Decoder):
    spellings = {"head_dim": [], "num_key_value_heads": []}

    q_lora_rank: Extent | None = 1536
    kv_lora_rank: Extent = 512
    qk_nope_head_dim: Extent = 128
    qk_rope_head_dim: Extent = 64
    v_head_dim: Extent = 128
    attention_bias: bool = False
    rope_interleave: bool = True

    def dim_fields(self) -> dict[str, str]:
        return {dim: name for dim, name in super().dim_fields().items() if dim not in ("kv_heads", "head_dim")}

    def widths(self) -> dict[str, int]:
        return {}

    def mixer(self, layer: int) -> Mixer:
        scaling, scale = self.rope_scaling.described(self.max_position_embeddings), None
        if "rope_type" in scaling and scaling.get("mscale_all_dim"):
            amplitude = yarn_amplitude(scaling.get("factor", 1), scaling["mscale_all_dim"])
            scale = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * amplitude**2
        return LatentAttention(
            heads=self.num_attention_heads,
            q_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            nope_dim=self.qk_nope_head_dim,
            rope_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            rope=Rope(theta=self.rope_theta, interleaved=self.rope_interleave, scaling=scaling),
            causal=self.is_causal,
            bias=self.attention_bias,
            scale=scale,
            dropout=self.attention_dropout,
        )


class DeepseekV3(Latent, GroupedExperts, Predicting):
    class_prefix = "DeepseekV3"
    requires = {"topk_method": "noaux_tc"}

    vocab_size: Extent = 129280
    hidden_size: Extent = 7168
    intermediate_size: Derived = 18432
    num_hidden_layers: Layers = 61
    num_attention_heads: Extent = 128
    max_position_embeddings: Extent = 4096
    num_experts: Count = 256
    num_experts_per_tok: Extent = 8
    moe_intermediate_size: Derived = 2048
    first_k_dense_replace: Count = 3
    n_group: Extent = 8
    topk_group: Extent = 4
    routed_scaling_factor: Positive = 2.5


class DeepseekV2(Latent, GroupedExperts):
    class_prefix = "DeepseekV2"
    spellings = {"rope_interleave": []}
    requires = {"scoring_func": "softmax"}

    vocab_size: Extent = 102400
    mlp_bias: bool = False
    num_experts: Count = 64
    num_experts_per_tok: Extent = 6  # as every published model has; transformers leaves it open
    moe_intermediate_size: Derived = 1407
    n_shared_experts: Count = 2
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"

    def router(self) -> Router:
        router = Router(scale=self.routed_scaling_factor, aux_loss=self.router_aux_loss_coef)
        return (
            router if self.topk_method == "greedy" else replace(router, groups=self.n_group, top_groups=self.topk_group)
        )

    def shared_expert(self) -> Mlp | None:
        shared = super().shared_expert()
        return shared and replace(shared, bias=self.mlp_bias)

    def mlp(self, layer: int) -> Mlp | Experts | None:
        mlp = super().mlp(layer)
        return replace(mlp, bias=self.mlp_bias) if isinstance(mlp, Mlp) else mlp


class Glm4Moe(GroupedExperts, Predicting):
    class_prefix = "Glm4Moe"
    spellings = {"partial_rotary_factor": ["rope_parameters.partial_rotary_factor", "partial_rotary_factor"]}

    vocab_size: Extent = 151552
    intermediate_size: Derived = 10944
    num_hidden_layers: Layers = 46
    num_attention_heads: Extent = 96
    num_key_value_heads: Derived = 8
    max_position_embeddings: Extent = 131072
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Share = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    num_experts: Count = 128
    num_experts_per_tok: Extent = 8
    moe_intermediate_size: Derived = 1408
    first_k_dense_replace: Count = 1

    def mixer(self, layer: int) -> Mixer:
        return self.attention(layer, qkv_bias=self.attention_bias, qk_norm="head" if self.use_qk_norm else None)
