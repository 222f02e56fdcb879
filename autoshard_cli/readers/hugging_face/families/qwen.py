"""Qwen 2 and 3, dense and with experts."""

from msgspec.structs import replace

from autoshard_cli.graph.architecture import Experts, Mixer, ModuleNames
from autoshard_cli.readers.fields import Count
from autoshard_cli.readers.hugging_face.families.decoder import Biased, Mixture, Windowed
from autoshard_cli.readers.hugging_face.settings import Derived, Extent, Layers, Positive


class Qwen2(Windowed):
    class_prefix = "Qwen2"
    stable_graph = True

    vocab_size: Extent = 151936
    intermediate_size: Derived = 22016
    num_key_value_heads: Derived = 32
    max_position_embeddings: Extent = 32768
    use_sliding_window: bool = False
    max_window_layers: Count = 28

    def slides(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.use_sliding_window else None

    def mixer(self, layer: int) -> Mixer:
        return self.attention(layer, qkv_bias=True)


class Qwen3(Qwen2, Biased):
    class_prefix = "Qwen3"

    head_dim: Derived = 128

    def mixer(self, layer: int) -> Mixer:
        return self.attention(layer, qk_norm="head")


class QwenMixture(Mixture):
    decoder_sparse_step: Extent = 1
    mlp_only_layers: list[int] | None = None

    def has_experts(self, layer: int) -> bool:
        return layer not in (self.mlp_only_layers or ()) and (layer + 1) % self.decoder_sparse_step == 0


class GatedSharedExpert(QwenMixture):
    names = ModuleNames(shared_expert="shared_expert")

    shared_expert_intermediate_size: Count = 512

    def experts(self) -> Experts:
        width = self.shared_expert_intermediate_size
        return replace(super().experts(), shared=self.dense(width), shared_gate=True) if width else super().experts()


class Qwen3Moe(Qwen3, QwenMixture):
    class_prefix = "Qwen3Moe"
    spellings = {"layer_types": [], "max_window_layers": []}

    hidden_size: Extent = 2048
    intermediate_size: Derived = 6144
    num_hidden_layers: Layers = 24
    num_key_value_heads: Derived = 4
    head_dim: Derived = 0
    max_window_layers: Count = 0
    num_experts: Count = 128
    num_experts_per_tok: Extent = 8
    moe_intermediate_size: Derived = 768


class Qwen2Moe(Qwen2, GatedSharedExpert):
    class_prefix = "Qwen2Moe"
    stable_graph = False

    hidden_size: Extent = 2048
    intermediate_size: Derived = 5632
    num_hidden_layers: Layers = 24
    num_attention_heads: Extent = 16
    num_key_value_heads: Derived = 16
    qkv_bias: bool = True
    num_experts: Count = 60
    num_experts_per_tok: Extent = 4
    moe_intermediate_size: Derived = 1408
    shared_expert_intermediate_size: Count = 5632

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0 and layer < self.max_window_layers

    def mixer(self, layer: int) -> Mixer:
        return self.attention(layer, qkv_bias=self.qkv_bias)


class Qwen25VlText(Qwen2):
    stable_graph = False

    vocab_size: Extent = 152064
    hidden_size: Extent = 8192
    intermediate_size: Derived = 29568
    num_hidden_layers: Layers = 80
    num_attention_heads: Extent = 64
    num_key_value_heads: Derived = 8
    max_window_layers: Count = 80
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6


class Qwen3VlText(Qwen3):
    stable_graph = False
    spellings = {"use_sliding_window": []}

    max_position_embeddings: Extent = 128000
    rope_theta: Positive = 500000.0
