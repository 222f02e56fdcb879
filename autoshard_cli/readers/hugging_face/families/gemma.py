"""Gemma 1 to 3: scaled embeddings, and from Gemma 2 a norm on both sides of each branch."""

from msgspec.structs import replace

from autoshard_cli.graph.architecture import Architecture, Head, Layer, Mixer, Mlp, ModuleNames, Norm
from autoshard_cli.readers.hugging_face.families.decoder import Biased, TwoRopes, Windowed
from autoshard_cli.readers.hugging_face.settings import ActivationName, Derived, Extent, Layers, Positive


class Gemma(Biased):
    class_prefix = "Gemma"
    stable_graph = True
    requires = {"use_bidirectional_attention": False}

    vocab_size: Extent = 256000
    hidden_size: Extent = 3072
    intermediate_size: Derived = 24576
    num_hidden_layers: Layers = 28
    num_attention_heads: Extent = 16
    num_key_value_heads: Derived = 16
    head_dim: Derived = 256
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    max_position_embeddings: Extent = 8192
    tie_word_embeddings: bool = True

    def norm(self) -> Norm:
        return Norm(epsilon=self.rms_norm_eps, zero_centered=True)

    def mlp(self, layer: int) -> Mlp:
        if self.hidden_act == "gelu":  # the first releases meant the approximation by it
            return self.dense(self.intermediate_size, activation="gelu_tanh")
        return self.dense(self.intermediate_size)

    def architecture(self, model_type: str, class_name: str, head: Head) -> Architecture:
        return replace(super().architecture(model_type, class_name, head), embedding_scale=self.hidden_size**0.5)


class Gemma2(Gemma, Windowed):
    class_prefix = "Gemma2"
    names = ModuleNames(mlp_branch=("pre_feedforward_layernorm", "post_feedforward_layernorm", "", "mlp_residual"))
    spellings = {"hidden_act": ["hidden_activation"], "sliding_window_pattern": []}

    hidden_size: Extent = 2304
    intermediate_size: Derived = 9216
    num_hidden_layers: Layers = 26
    num_attention_heads: Extent = 8
    num_key_value_heads: Derived = 4
    query_pre_attn_scalar: Positive | None = 256.0
    sliding_window_pattern: Extent = 2
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern > 0

    def mixer(self, layer: int) -> Mixer:
        scale = self.query_pre_attn_scalar and self.query_pre_attn_scalar**-0.5
        return self.attention(layer, scale=scale, softcap=self.attn_logit_softcapping)

    def layer(self, layer: int) -> Layer:
        return Layer(mixer=self.mixer(layer), mlp=self.dense(self.intermediate_size), norms="both")

    def architecture(self, model_type: str, class_name: str, head: Head) -> Architecture:
        return replace(super().architecture(model_type, class_name, head), logit_softcap=self.final_logit_softcapping)


class Gemma3Text(Gemma2, TwoRopes):
    class_prefix = "Gemma3"
    spellings = {"sliding_window_pattern": ["sliding_window_pattern"]}

    vocab_size: Extent = 262208
    max_position_embeddings: Extent = 131072
    rope_theta: Positive = 1e6
    sliding_window_pattern: Extent = 6
    final_logit_softcapping: Positive | None = None

    def mixer(self, layer: int) -> Mixer:
        scale = self.query_pre_attn_scalar and self.query_pre_attn_scalar**-0.5
        return self.attention(layer, scale=scale, qk_norm="head")
