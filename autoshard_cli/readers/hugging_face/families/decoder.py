"""What every family shares, with Llama's defaults, and the parts that several share."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from msgspec.structs import replace
from pydantic import Field

from autoshard_cli.graph.architecture import (
    Architecture,
    Attention,
    Experts,
    Head,
    Layer,
    Mixer,
    Mlp,
    ModuleNames,
    Norm,
    Rope,
    Router,
)
from autoshard_cli.readers.fields import Count
from autoshard_cli.readers.hugging_face.rope_scaling import RopeScaling
from autoshard_cli.readers.hugging_face.settings import (
    ACTIVATIONS,
    ActivationName,
    ConfigSection,
    Derived,
    Extent,
    Layers,
    NonNegative,
    Positive,
    Probability,
    Share,
)

Item = TypeVar("Item")

# The settings that `--dim` reaches, in the families that have them.
_DIMS = {
    "layers": "num_hidden_layers", "vocab": "vocab_size", "hidden": "hidden_size", "ffn": "intermediate_size",
    "heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "head_dim": "head_dim",
    "q_rank": "q_lora_rank", "kv_rank": "kv_lora_rank", "token_types": "type_vocab_size",
    "experts": "num_experts", "top_k": "num_experts_per_tok", "expert_ffn": "moe_intermediate_size",
    "shared_ffn": "shared_expert_intermediate_size",
}  # fmt: skip


def of_layer(values: Sequence[Item], layer: int) -> Item:
    """A list by layer repeats when `--dim layers` asks for more."""
    return values[layer % len(values)]


class Decoder(ConfigSection):
    class_prefix: ClassVar[str]  # of its classes in transformers
    names: ClassVar[ModuleNames] = ModuleNames()
    # Stored plans hold the digest of this family's graph, which so keeps plain rotation.
    stable_graph: ClassVar[bool] = False
    spellings = {
        "rope_theta": ["rope_parameters.rope_theta", "rope_theta"],
        "rope_scaling": ["rope_scaling", "rope_parameters"],
        "partial_rotary_factor": [],
    }
    requires = {"per_layer_config": {}, "pruned_heads": {}, "add_cross_attention": False, "is_encoder_decoder": False}

    vocab_size: Extent = 32000
    hidden_size: Extent = 4096
    intermediate_size: Derived = 11008
    num_hidden_layers: Layers = 32
    num_attention_heads: Extent = 32
    num_key_value_heads: Derived = 0
    head_dim: Derived = 0
    hidden_act: ActivationName = "silu"
    max_position_embeddings: Extent = 2048
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_scaling: RopeScaling = Field(default_factory=RopeScaling)
    partial_rotary_factor: Share = 1.0
    tie_word_embeddings: bool = False
    attention_dropout: Probability = 0.0
    is_causal: bool = True

    # Sizes

    def dim_fields(self) -> dict[str, str]:
        return {dim: name for dim, name in _DIMS.items() if getattr(self, name, None) is not None}

    def derived_sizes(self) -> dict[str, int]:
        """The values of the settings that were left open."""
        return {
            "intermediate_size": 4 * self.hidden_size,
            "num_key_value_heads": self.num_attention_heads,
            "head_dim": self.hidden_size // self.num_attention_heads,
        }

    def resized(self, dims: Mapping[str, int]) -> Self:
        given = self.model_copy(update={name: dims[dim] for dim, name in self.dim_fields().items() if dim in dims})
        return given.model_copy(
            update={name: n for name, n in given.derived_sizes().items() if not getattr(given, name)}
        )

    def widths(self) -> dict[str, int]:
        """Dims that follow from the others."""
        return {
            "q_width": self.num_attention_heads * self.head_dim,
            "kv_width": self.num_key_value_heads * self.head_dim,
        }

    # Blocks

    def norm(self) -> Norm:
        return Norm(epsilon=self.rms_norm_eps)

    def rope(self, layer: int) -> Rope | None:
        scaling = self.rope_scaling.described(self.max_position_embeddings)
        return Rope(theta=self.rope_theta, fraction=self.partial_rotary_factor, scaling=scaling)

    def window(self, layer: int) -> int | None:
        return None

    def attention(self, layer: int, **differences: Any) -> Attention:
        window = self.window(layer)
        if window and not self.is_causal:
            window += 1  # transformers then sees `sliding_window` tokens on each side
        usual: dict[str, Any] = {"rope": self.rope(layer), "window": window, "causal": self.is_causal}
        return Attention(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            dropout=self.attention_dropout,
            **usual | differences,
        )

    def dense(self, width: int, **differences: Any) -> Mlp:
        return replace(Mlp(width=width, activation=ACTIVATIONS[self.hidden_act]), **differences)

    def mixer(self, layer: int) -> Mixer | None:
        return self.attention(layer)

    def mlp(self, layer: int) -> Mlp | Experts | None:
        return self.dense(self.intermediate_size)

    def layer(self, layer: int) -> Layer:
        return Layer(mixer=self.mixer(layer), mlp=self.mlp(layer))

    def architecture(self, model_type: str, class_name: str, head: Head) -> Architecture:
        names = replace(self.names, text_model="") if head == "none" else self.names
        return Architecture(
            model_type=model_type,
            text_model_type=model_type,
            class_name=class_name,
            vocab=self.vocab_size,
            hidden=self.hidden_size,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            layers_path=f"{names.text_model}.{names.layers}".removeprefix("."),
            norm=self.norm(),
            max_positions=self.max_position_embeddings,
            head=head,
            tied=self.tie_word_embeddings and head == "language",
            names=names,
        )


class Biased(Decoder):
    """`attention_bias` covers all four projections."""

    attention_bias: bool = False

    def attention(self, layer: int, **differences: Any) -> Attention:
        biases = {"qkv_bias": self.attention_bias, "output_bias": self.attention_bias}
        return super().attention(layer, **biases | differences)


class Windowed(Decoder):
    """Some layers see only a window: those that `layer_types` names, or else those of `slides`."""

    sliding_window: Count | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def slides(self, layer: int) -> bool:
        return True

    def is_sliding(self, layer: int) -> bool:
        return of_layer(self.layer_types, layer) == "sliding_attention" if self.layer_types else self.slides(layer)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.sliding_window and self.is_sliding(layer) else None


class TwoRopes(Windowed):
    """Windowed layers have rotary settings of their own."""

    spellings = {
        "rope_theta": ["rope_parameters.full_attention.rope_theta", "rope_theta"],
        "rope_scaling": ["rope_scaling", "rope_parameters.full_attention"],
        "sliding_rope_theta": ["rope_parameters.sliding_attention.rope_theta", "rope_local_base_freq"],
        "sliding_rope_scaling": ["rope_parameters.sliding_attention"],
    }

    sliding_rope_theta: Positive = 10000.0
    sliding_rope_scaling: RopeScaling = Field(default_factory=RopeScaling)

    def rope(self, layer: int) -> Rope | None:
        if not self.window(layer):
            return super().rope(layer)
        return Rope(
            theta=self.sliding_rope_theta, scaling=self.sliding_rope_scaling.described(self.max_position_embeddings)
        )


class Mixture(Decoder):
    """Some or all layers have experts."""

    spellings = {"num_experts": ["num_local_experts", "num_experts"]}

    num_experts: Count = 8
    num_experts_per_tok: Extent = 2
    moe_intermediate_size: Derived = 0
    norm_topk_prob: bool = False
    router_aux_loss_coef: NonNegative = 0.001

    def dim_fields(self) -> dict[str, str]:
        of_experts = () if self.num_experts else ("experts", "top_k", "expert_ffn", "shared_ffn")
        return {dim: name for dim, name in super().dim_fields().items() if dim not in of_experts}

    def derived_sizes(self) -> dict[str, int]:
        return super().derived_sizes() | {"moe_intermediate_size": self.intermediate_size or 4 * self.hidden_size}

    def has_experts(self, layer: int) -> bool:
        return True

    def router(self) -> Router:
        return Router(normalized=self.norm_topk_prob, aux_loss=self.router_aux_loss_coef)

    def experts(self) -> Experts:
        expert = self.dense(self.moe_intermediate_size, fused=True)
        return Experts(count=self.num_experts, top_k=self.num_experts_per_tok, expert=expert, router=self.router())

    def mlp(self, layer: int) -> Mlp | Experts | None:
        return self.experts() if self.num_experts and self.has_experts(layer) else super().mlp(layer)


class Predicting(Decoder):
    """Checkpoints have layers that predict further tokens, which transformers' model leaves out."""

    spellings = {"num_mtp_layers": ["num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"]}

    num_mtp_layers: Annotated[Count, Field(le=100)] = 0

    def prediction_layer(self) -> Layer:
        return self.layer(self.num_hidden_layers)
