"""The families from before Llama, with LayerNorm, biases and an MLP without a gate: GPT-2, GPT-NeoX and BERT."""

from msgspec.structs import replace

from autoshard_cli.errors import InputError
from autoshard_cli.graph.architecture import Architecture, Head, Layer, Mlp, ModuleNames, Norm
from autoshard_cli.readers.hugging_face.families.decoder import Decoder
from autoshard_cli.readers.hugging_face.settings import (
    ActivationName,
    Derived,
    Extent,
    Layers,
    Positive,
    Probability,
    Share,
)


class LayerNormed(Decoder):
    stable_graph = True
    spellings = {"num_key_value_heads": [], "head_dim": []}

    hidden_size: Extent = 768
    num_hidden_layers: Layers = 12
    num_attention_heads: Extent = 12
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Positive = 1e-5
    hidden_dropout: Probability = 0.1

    def dim_fields(self) -> dict[str, str]:
        return {dim: name for dim, name in super().dim_fields().items() if dim not in ("kv_heads", "head_dim")}

    def widths(self) -> dict[str, int]:
        if self.hidden_size % self.num_attention_heads:
            raise InputError(f"{self.num_attention_heads} heads do not divide a hidden size of {self.hidden_size}")
        return {"head_dim": self.head_dim}

    def norm(self) -> Norm:
        return Norm(kind="layer", epsilon=self.layer_norm_eps)

    def mlp(self, layer: int) -> Mlp:
        return self.dense(self.intermediate_size, gated=False, bias=True)


class LearnedPositions(LayerNormed):
    tie_word_embeddings: bool = True

    def dim_fields(self) -> dict[str, str]:
        return super().dim_fields() | {"positions": "max_position_embeddings"}

    def rope(self, layer: int) -> None:
        return None

    def architecture(self, model_type: str, class_name: str, head: Head) -> Architecture:
        return replace(super().architecture(model_type, class_name, head), learned_positions=True)


class Gpt2(LearnedPositions):
    class_prefix = "GPT2"
    names = ModuleNames(
        text_model="transformer", embedding="wte", embedding_dropout="drop", layers="h", final_norm="ln_f",
        mixer_branch=("ln_1", "", "attn.resid_dropout", "attn_residual"),
        mlp_branch=("ln_2", "", "mlp.dropout", "mlp_residual"), attention="attn", attention_output="attn.c_proj",
        fused_qkv="c_attn", up="c_fc", activation="act", down="c_proj", transposed_linears=True,
    )  # fmt: skip
    spellings = {
        "hidden_size": ["hidden_size", "n_embd"],
        "intermediate_size": ["n_inner"],
        "num_hidden_layers": ["num_hidden_layers", "n_layer"],
        "num_attention_heads": ["num_attention_heads", "n_head"],
        "hidden_act": ["activation_function"],
        "max_position_embeddings": ["max_position_embeddings", "n_positions"],
        "layer_norm_eps": ["layer_norm_epsilon"],
        "hidden_dropout": ["resid_pdrop"],
        "attention_dropout": ["attn_pdrop"],
    }
    requires = {"scale_attn_by_inverse_layer_idx": False}

    vocab_size: Extent = 50257
    intermediate_size: Derived = 0
    hidden_act: ActivationName = "gelu_new"
    max_position_embeddings: Extent = 1024
    attention_dropout: Probability = 0.1
    embd_pdrop: Probability = 0.1
    scale_attn_weights: bool = True

    def layer(self, layer: int) -> Layer:
        scale = None if self.scale_attn_weights else 1
        mixer = self.attention(layer, fused_qkv="stacked", qkv_bias=True, output_bias=True, scale=scale)
        return Layer(mixer=mixer, mlp=self.mlp(layer), dropout=self.hidden_dropout)

    def architecture(self, model_type: str, class_name: str, head: Head) -> Architecture:
        return replace(super().architecture(model_type, class_name, head), embedding_dropout=self.embd_pdrop)


class GptNeoX(LayerNormed):
    class_prefix = "GPTNeoX"
    names = ModuleNames(
        text_model="gpt_neox", embedding="embed_in", final_norm="final_layer_norm", attention="attention",
        attention_output="attention.dense", fused_qkv="query_key_value", up="dense_h_to_4h", activation="act",
        down="dense_4h_to_h",
    )  # fmt: skip
    spellings = {
        "rope_theta": ["rope_parameters.rope_theta", "rotary_emb_base"],
        "partial_rotary_factor": ["rope_parameters.partial_rotary_factor", "rotary_pct"],
    }

    vocab_size: Extent = 50432
    hidden_size: Extent = 6144
    intermediate_size: Derived = 24576
    num_hidden_layers: Layers = 44
    num_attention_heads: Extent = 64
    hidden_dropout: Probability = 0.0
    partial_rotary_factor: Share = 0.25
    use_parallel_residual: bool = True
    attention_bias: bool = True

    def widths(self) -> dict[str, int]:
        return super().widths() | {"qkv_width": 3 * self.hidden_size}

    def layer(self, layer: int) -> Layer:
        mixer = self.attention(
            layer, fused_qkv="by_head", qkv_bias=self.attention_bias, output_bias=self.attention_bias
        )
        return Layer(mixer=mixer, mlp=self.mlp(layer), parallel=self.use_parallel_residual, dropout=self.hidden_dropout)

    def architecture(self, model_type: str, class_name: str, head: Head) -> Architecture:
        return replace(super().architecture(model_type, class_name, head), embedding_dropout=self.hidden_dropout)


class Bert(LearnedPositions):
    class_prefix = "Bert"
    names = ModuleNames(
        text_model="bert", embedding="embeddings.word_embeddings", layers="encoder.layer",
        mixer_branch=("", "attention.output.LayerNorm", "attention.output.dropout", "attention.output.residual"),
        mlp_branch=("", "output.LayerNorm", "output.dropout", "output.residual"),
        attention="attention.self", attention_output="attention.output.dense", projections=("query", "key", "value"),
        mlp="", up="intermediate.dense", activation="intermediate.intermediate_act_fn", down="output.dense",
    )  # fmt: skip
    spellings = {"hidden_dropout": ["hidden_dropout_prob"], "attention_dropout": ["attention_probs_dropout_prob"]}
    requires = {"is_decoder": False, "is_causal": False, "position_embedding_type": "absolute"}

    vocab_size: Extent = 30522
    intermediate_size: Derived = 3072
    max_position_embeddings: Extent = 512
    type_vocab_size: Extent = 2
    layer_norm_eps: Positive = 1e-12
    attention_dropout: Probability = 0.1
    is_causal: bool = False

    def layer(self, layer: int) -> Layer:
        mixer = self.attention(layer, qkv_bias=True, output_bias=True)
        return Layer(mixer=mixer, mlp=self.mlp(layer), norms="after_residual", dropout=self.hidden_dropout)

    def architecture(self, model_type: str, class_name: str, head: Head) -> Architecture:
        model = super().architecture(model_type, class_name, head)
        return replace(model, token_types=self.type_vocab_size, embedding_dropout=self.hidden_dropout)
