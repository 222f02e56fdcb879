"""Qwen3-Next and Qwen 3.5: gated DeltaNet, with gated attention in every few layers."""

from typing import ClassVar, Literal

from msgspec.structs import replace

from autoshard_cli.graph.architecture import GatedDeltaNet, Layer, Mixer, Norm
from autoshard_cli.readers.fields import Count
from autoshard_cli.readers.hugging_face.families.decoder import Biased, Predicting, of_layer
from autoshard_cli.readers.hugging_face.families.qwen import GatedSharedExpert
from autoshard_cli.readers.hugging_face.settings import ACTIVATIONS, Derived, Extent, Layers, Share


class Qwen35Text(Biased, Predicting):
    class_prefix = "Qwen3_5"
    fused_projections: ClassVar[bool] = False
    spellings = {"partial_rotary_factor": ["rope_parameters.partial_rotary_factor", "partial_rotary_factor"]}
    requires = {"is_causal": True, "attn_output_gate": True}

    vocab_size: Extent = 248320
    intermediate_size: Derived = 12288
    num_attention_heads: Extent = 16
    num_key_value_heads: Derived = 4
    head_dim: Derived = 256
    max_position_embeddings: Extent = 32768
    partial_rotary_factor: Share = 0.25
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Extent = 4
    linear_conv_kernel_dim: Extent = 4
    linear_key_head_dim: Extent = 128
    linear_value_head_dim: Extent = 128
    linear_num_key_heads: Extent = 16
    linear_num_value_heads: Extent = 32

    def norm(self) -> Norm:
        return Norm(epsilon=self.rms_norm_eps, zero_centered=True)

    def gated_attention(self, layer: int) -> Mixer:
        return self.attention(layer, qk_norm="head", output_gate=True)

    def mixer(self, layer: int) -> Mixer:
        is_full = (layer + 1) % self.full_attention_interval == 0
        if self.layer_types:
            is_full = of_layer(self.layer_types, layer) == "full_attention"
        if is_full:
            return self.gated_attention(layer)
        return GatedDeltaNet(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_width=self.linear_conv_kernel_dim,
            activation=ACTIVATIONS[self.hidden_act],
            fused_projections=self.fused_projections,
        )

    def prediction_layer(self) -> Layer:
        return replace(super().prediction_layer(), mixer=self.gated_attention(0))


class Qwen3Next(Qwen35Text, GatedSharedExpert):
    class_prefix = "Qwen3Next"
    fused_projections = True

    vocab_size: Extent = 151936
    hidden_size: Extent = 2048
    intermediate_size: Derived = 5632
    num_hidden_layers: Layers = 48
    num_key_value_heads: Derived = 2
    num_experts: Count = 512
    num_experts_per_tok: Extent = 10
    moe_intermediate_size: Derived = 512
    norm_topk_prob: bool = True


class Qwen35MoeText(Qwen3Next):
    class_prefix = "Qwen3_5Moe"
    fused_projections = False
    spellings = {"norm_topk_prob": [], "decoder_sparse_step": [], "mlp_only_layers": []}

    vocab_size: Extent = 248320
    num_hidden_layers: Layers = 40
    num_experts: Count = 256
    num_experts_per_tok: Extent = 8
