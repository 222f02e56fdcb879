"""Configs that wrap a text model and a vision tower. Each class reads the tower's settings and the wrapper's."""

from math import isqrt
from typing import Any, ClassVar

from msgspec.structs import replace

from autoshard_cli.graph.architecture import Mlp, Norm, VisionTower
from autoshard_cli.readers.fields import Count
from autoshard_cli.readers.hugging_face.families.decoder import Decoder
from autoshard_cli.readers.hugging_face.families.gemma import Gemma3Text
from autoshard_cli.readers.hugging_face.families.llama import Mistral
from autoshard_cli.readers.hugging_face.families.llama4 import Llama4Text
from autoshard_cli.readers.hugging_face.families.qwen import Qwen3VlText, Qwen25VlText
from autoshard_cli.readers.hugging_face.families.qwen_hybrid import Qwen35MoeText, Qwen35Text
from autoshard_cli.readers.hugging_face.families.wrapper import Multimodal
from autoshard_cli.readers.hugging_face.settings import (
    ACTIVATIONS,
    ActivationName,
    Extent,
    Layers,
    Positive,
    Probability,
)


class Gemma3(Multimodal):
    class_prefix = "Gemma3"
    text_family = Gemma3Text
    text_types = ("gemma3_text",)
    tower_types = ("siglip_vision_model",)
    spellings = {"mm_tokens_per_image": ["/mm_tokens_per_image"]}

    tie_word_embeddings: bool = True
    hidden_size: Extent = 768
    intermediate_size: Extent = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Extent = 12
    image_size: Extent = 224
    patch_size: Extent = 16
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6
    vision_use_head: bool = True
    mm_tokens_per_image: Extent = 256

    def tower(self, text: Decoder) -> VisionTower:
        norm, mlp = Norm(kind="layer", epsilon=self.layer_norm_eps), self.mlp(gated=False, bias=True)
        return self.described("siglip", norm, mlp, self.mm_tokens_per_image, vision_use_head=self.vision_use_head)

    def misfit(self, text: Decoder) -> str | None:
        side = isqrt(self.mm_tokens_per_image)
        if side**2 != self.mm_tokens_per_image or self.side % side or not self.side:
            return f"{self.side} x {self.side} patches do not pool into {self.mm_tokens_per_image} tokens"
        return None


class Mistral3(Multimodal):
    class_prefix = "Mistral3"
    text_family = Mistral
    text_types = ("mistral",)
    tower_types = ("pixtral",)
    absent_text = {
        "head_dim": 128, "hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40,
        "rms_norm_eps": 1e-5, "rope_theta": 1e9, "sliding_window": None, "vocab_size": 131072,
    }  # fmt: skip
    absent_tower = {"patch_size": 14, "image_size": 1540}
    spellings = {
        name: [f"/{name}"] for name in ("spatial_merge_size", "projector_hidden_act", "multimodal_projector_bias")
    }
    requires = {"/vision_feature_layer": -1}

    tie_word_embeddings: bool = True
    hidden_size: Extent = 1024
    intermediate_size: Extent = 4096
    num_hidden_layers: Layers = 24
    image_size: Extent = 1024
    patch_size: Extent = 16
    spatial_merge_size: Extent = 2
    projector_hidden_act: ActivationName = "gelu"
    multimodal_projector_bias: bool = False

    def size_step(self) -> int:
        return self.patch_size * self.spatial_merge_size

    def tower(self, text: Decoder) -> VisionTower:
        return self.described(
            "pixtral", Norm(epsilon=1e-5), self.mlp(), (self.side // self.spatial_merge_size) ** 2,
            spatial_merge_size=self.spatial_merge_size, projector_hidden_act=ACTIVATIONS[self.projector_hidden_act],
            projector_bias=self.multimodal_projector_bias, projector_epsilon=text.rms_norm_eps,
        )  # fmt: skip


class Llama4(Multimodal):
    class_prefix = "Llama4"
    text_family = Llama4Text
    text_types = ("llama4_text",)
    has_text_class = True
    spellings = {"tie_word_embeddings": ["/text_config.tie_word_embeddings"]}

    hidden_size: Extent = 768
    intermediate_size: Extent = 5632
    num_hidden_layers: Layers = 34
    pixel_shuffle_ratio: Positive = 0.5
    projector_input_dim: Extent = 4096
    projector_output_dim: Extent = 4096
    projector_dropout: Probability = 0.0
    vision_output_dim: Extent = 7680

    def module_paths(self, has_head: bool) -> dict[str, Any]:
        return {"text_model": "language_model.model", "head": "language_model.lm_head"}

    def tower(self, text: Decoder) -> VisionTower:
        keys = {"projector_input_dim", "projector_output_dim", "projector_dropout", "vision_output_dim"}
        mlp = replace(self.mlp(gated=False, bias=True), activation="gelu")
        tokens = int(self.side * self.pixel_shuffle_ratio) ** 2
        return self.described("llama4", Norm(kind="layer", epsilon=1e-5), mlp, tokens, **self.model_dump(include=keys))

    def misfit(self, text: Decoder) -> str | None:
        shuffled = self.hidden_size / self.pixel_shuffle_ratio**2
        if shuffled != self.intermediate_size:
            return f"the adapter takes {self.intermediate_size} features and is given {shuffled:g}"
        if not self.projector_input_dim == self.projector_output_dim == self.vision_output_dim:
            return "projector_input_dim, projector_output_dim and vision_output_dim differ"
        return None


class QwenVision(Multimodal):
    spellings = {
        "num_hidden_layers": ["depth"],
        "num_attention_heads": ["num_heads"],
        "num_channels": ["in_channels"],
        "image_size": [],
    }

    spatial_merge_size: Extent = 2
    temporal_patch_size: Extent = 2
    out_hidden_size: Extent = 3584

    def size_step(self) -> int:
        return self.patch_size * self.spatial_merge_size

    def qwen_tower(self, kind: Any, norm: Norm, mlp: Mlp, **settings: Any) -> VisionTower:
        shared = self.model_dump(include={"spatial_merge_size", "temporal_patch_size", "out_hidden_size"})
        return self.described(kind, norm, mlp, (self.side // self.spatial_merge_size) ** 2, **shared, **settings)

    def misfit(self, text: Decoder) -> str | None:
        if self.out_hidden_size != text.hidden_size:
            return f"out_hidden_size is {self.out_hidden_size} and the text's hidden size is {text.hidden_size}"
        return None


class Qwen25Vl(QwenVision):
    class_prefix = "Qwen2_5_VL"
    text_family = Qwen25VlText
    text_types = ("qwen2_5_vl_text", "qwen2_5_vl")
    has_flat_form = True

    hidden_size: Extent = 3584
    intermediate_size: Extent = 3420
    num_hidden_layers: Layers = 32
    hidden_act: ActivationName = "silu"
    window_size: Extent = 112
    fullatt_block_indexes: list[Count] = [7, 15, 23, 31]

    def is_tied(self, text: Decoder) -> bool:
        return self.tie_word_embeddings or text.tie_word_embeddings

    def window_tokens(self) -> int:
        return max(self.window_size // super().size_step(), 1)

    def size_step(self) -> int:
        return self.window_tokens() * super().size_step()

    def tower(self, text: Decoder) -> VisionTower:
        windows = {"window_tokens": self.window_tokens(), "fullatt_block_indexes": self.fullatt_block_indexes}
        return self.qwen_tower("qwen2_5_vl", Norm(), self.mlp(bias=True), **windows)


class Qwen3Vl(QwenVision):
    class_prefix = "Qwen3VL"
    text_family: ClassVar[type[Decoder]] = Qwen3VlText
    text_types = ("qwen3_vl_text",)

    hidden_size: Extent = 1152
    intermediate_size: Extent = 4304
    num_hidden_layers: Layers = 27
    patch_size: Extent = 16
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    num_position_embeddings: Extent = 2304
    deepstack_visual_indexes: list[Count] = [8, 16, 24]

    def tower(self, text: Decoder) -> VisionTower:
        settings = self.model_dump(include={"num_position_embeddings", "deepstack_visual_indexes"})
        return self.qwen_tower("qwen3_vl", Norm(kind="layer"), self.mlp(gated=False, bias=True), **settings)


class Qwen35(Qwen3Vl):
    class_prefix = "Qwen3_5"
    text_family = Qwen35Text
    text_types = ("qwen3_5_text",)
    has_text_class = True
    spellings = {"deepstack_visual_indexes": []}

    deepstack_visual_indexes: list[Count] = []


class Qwen35Moe(Qwen35):
    class_prefix = "Qwen3_5Moe"
    text_family = Qwen35MoeText
    text_types = ("qwen3_5_moe_text",)
