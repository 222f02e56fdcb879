"""Llama 4's text model: chunked attention between layers without positions, and one expert beside a shared one."""

from typing import Literal

from msgspec.structs import replace

from autoshard_cli.graph.architecture import Experts, Mixer, ModuleNames, Rope, Router
from autoshard_cli.readers.fields import Count
from autoshard_cli.readers.hugging_face.families.decoder import Biased, Mixture, of_layer
from autoshard_cli.readers.hugging_face.settings import Derived, Extent, Layers, NonNegative, Positive


class Llama4Text(Biased, Mixture):
    class_prefix = "Llama4"
    names = ModuleNames(mlp="feed_forward", router="router", shared_expert="shared_expert", transposed_experts=True)
    spellings = {
        "intermediate_size": ["intermediate_size_mlp"],
        "moe_intermediate_size": ["intermediate_size"],
        "listed_layers": ["num_hidden_layers"],
    }
    requires = {"is_causal": True}

    vocab_size: Extent = 202048
    hidden_size: Extent = 5120
    intermediate_size: Derived = 16384
    num_hidden_layers: Layers = 48
    listed_layers: Layers = 48  # before `--dim layers`
    num_attention_heads: Extent = 40
    num_key_value_heads: Derived = 8
    head_dim: Derived = 128
    max_position_embeddings: Extent = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 500000.0
    use_qk_norm: bool = True
    no_rope_layers: list[int] | None = None  # despite the name, 1 where a layer has rotary positions
    no_rope_layer_interval: Extent = 4
    attention_chunk_size: Extent | None = 8192
    layer_types: list[Literal["full_attention", "chunked_attention"]] | None = None
    attn_temperature_tuning: bool | int = True
    attn_scale: NonNegative = 0.1
    floor_scale: Extent = 8192
    num_experts: Count = 16
    num_experts_per_tok: Extent = 1
    moe_intermediate_size: Derived = 8192
    moe_layers: list[int] | None = None
    interleave_moe_layer_step: Extent = 1

    def rope(self, layer: int) -> Rope | None:
        rotates = (
            of_layer(self.no_rope_layers, layer) if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval
        )
        rope = super().rope(layer)
        return replace(rope, interleaved=True) if rope and rotates else None

    def mixer(self, layer: int) -> Mixer:
        rotates = self.rope(layer) is not None
        is_chunked = of_layer(self.layer_types, layer) == "chunked_attention" if self.layer_types else rotates
        return self.attention(
            layer,
            chunk=self.attention_chunk_size if is_chunked else None,
            qk_norm="unit" if self.use_qk_norm and rotates else None,
            temperature=(self.attn_scale, self.floor_scale) if self.attn_temperature_tuning and not rotates else None,
        )

    def has_experts(self, layer: int) -> bool:
        if self.moe_layers is None:
            return (layer + 1) % self.interleave_moe_layer_step == 0
        return layer % self.listed_layers in self.moe_layers

    def router(self) -> Router:
        return Router(scoring="sigmoid", scales_input=True, aux_loss=self.router_aux_loss_coef)

    def experts(self) -> Experts:
        return replace(super().experts(), shared=self.dense(self.moe_intermediate_size))
