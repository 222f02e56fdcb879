"""Llama and its closest relatives."""

from msgspec.structs import replace

from autoshard_cli.graph.architecture import Architecture, Head, Layer, Mixer, Mlp, Rope, Router
from autoshard_cli.readers.fields import Count
from autoshard_cli.readers.hugging_face.families.decoder import Biased, Mixture, Windowed
from autoshard_cli.readers.hugging_face.settings import Derived, Extent, NonNegative, Positive, Probability


class Llama(Biased):
    class_prefix = "Llama"
    stable_graph = True

    mlp_bias: bool = False

    def mlp(self, layer: int) -> Mlp:
        return self.dense(self.intermediate_size, bias=self.mlp_bias)


class Mistral(Windowed):
    class_prefix = "Mistral"
    stable_graph = True

    intermediate_size: Derived = 14336
    num_key_value_heads: Derived = 8
    max_position_embeddings: Extent = 131072


class Mixtral(Mistral, Mixture):
    class_prefix = "Mixtral"
    spellings = {"layer_types": [], "moe_intermediate_size": [], "norm_topk_prob": []}

    sliding_window: Count | None = None
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6
    router_jitter_noise: NonNegative = 0.0

    def router(self) -> Router:
        return replace(super().router(), normalized=True, jitter=self.router_jitter_noise)


class Granite(Llama):
    class_prefix = "Granite"
    stable_graph = False

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def mixer(self, layer: int) -> Mixer:
        return self.attention(layer, scale=self.attention_multiplier)

    def layer(self, layer: int) -> Layer:
        return replace(super().layer(layer), residual_scale=self.residual_multiplier)

    def architecture(self, model_type: str, class_name: str, head: Head) -> Architecture:
        model = super().architecture(model_type, class_name, head)
        return replace(model, embedding_scale=self.embedding_multiplier, logit_scale=1 / self.logits_scaling)


class Phi3(Windowed):
    class_prefix = "Phi3"
    spellings = {
        "partial_rotary_factor": ["rope_parameters.partial_rotary_factor", "partial_rotary_factor"],
        "layer_types": [],
    }

    vocab_size: Extent = 32064
    hidden_size: Extent = 3072
    intermediate_size: Derived = 8192
    max_position_embeddings: Extent = 4096
    original_max_position_embeddings: Extent = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None
    resid_pdrop: Probability = 0.0

    def rope(self, layer: int) -> Rope:
        scaling = self.rope_scaling.described(self.max_position_embeddings, self.original_max_position_embeddings)
        return Rope(theta=self.rope_theta, fraction=self.partial_rotary_factor, scaling=scaling)

    def layer(self, layer: int) -> Layer:
        mlp = self.dense(self.intermediate_size, fused=True)
        return Layer(mixer=self.attention(layer, fused_qkv="stacked"), mlp=mlp, dropout=self.resid_pdrop)
