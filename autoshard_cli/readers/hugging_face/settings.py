"""The settings that templates read. Where transformers has a name for one, it is that name."""

from typing import Annotated, Literal

from pydantic import Field

from autoshard_cli.readers import limits
from autoshard_cli.readers.fields import NUMBER, Count, Section, parsed_by
from autoshard_cli.readers.graph_file import parse_float_dtype

Extent = Annotated[int, Field(ge=1, le=limits.DIMENSION), NUMBER]
Positive = Annotated[float, Field(gt=0, le=1e18), NUMBER]
Probability = Annotated[float, Field(ge=0, lt=1), NUMBER]
Activation = Literal["silu", "swish", "relu", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "quick_gelu"]


class Settings(Section):
    dtype: Annotated[str, parsed_by(lambda value: parse_float_dtype(str(value)))] = "float32"
    vocab_size: Extent
    hidden_size: Extent
    intermediate_size: Extent | None = None  # four times the hidden size
    num_hidden_layers: Annotated[int, Field(ge=1, le=limits.CONFIG_LAYERS), NUMBER]
    max_position_embeddings: Extent
    type_vocab_size: Extent = 1
    num_labels: Extent = 2
    tie_word_embeddings: bool = False
    scale_embedding: bool = False
    final_logit_softcapping: Positive | None = None

    hidden_act: Activation
    gelu_is_tanh: bool = False  # "gelu" stands for its tanh approximation
    mlp_bias: bool = False
    rms_norm_eps: Positive = 1e-6
    layer_norm_eps: Positive = 1e-5
    sandwich_norm: bool = False  # attention and the MLP are normalised after as well as before
    use_parallel_residual: bool = False
    hidden_dropout: Probability = 0
    embedding_dropout: Probability = 0

    num_attention_heads: Extent
    num_key_value_heads: Extent | None = None  # as many as the query heads
    head_dim: Extent | None = None  # the hidden size over the heads
    attention_bias: bool = False
    qkv_bias: bool = False  # the output projection has none
    qk_norm: bool = False
    scale_attn_weights: bool = True
    query_pre_attn_scalar: Positive | None = None
    rope_theta: Positive = 10000
    sliding_rope_theta: Positive | None = None
    partial_rotary_factor: Annotated[float, Field(ge=0, le=1), NUMBER] = 1

    sliding_window: Count | None = None
    use_sliding_window: bool = True
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    max_window_layers: Count = 0  # without layer_types, this many first layers see everything
    sliding_window_pattern: Extent | None = None  # and so does the last of every so many

    num_experts: Count = 0
    num_experts_per_tok: Extent = 1
    moe_intermediate_size: Extent | None = None  # the intermediate size
    norm_topk_prob: bool = False
    decoder_sparse_step: Extent = 1
    mlp_only_layers: list[int] | None = None

    def slides(self, layer: int) -> bool:
        if not (self.sliding_window and self.use_sliding_window):
            return False
        if self.layer_types:
            return self.layer_types[layer % len(self.layer_types)] == "sliding_attention"
        pattern = self.sliding_window_pattern
        return layer >= self.max_window_layers and not (pattern and (layer + 1) % pattern == 0)

    def has_experts(self, layer: int) -> bool:
        is_sparse = layer not in (self.mlp_only_layers or ()) and (layer + 1) % self.decoder_sparse_step == 0
        return is_sparse and self.num_experts > 0
