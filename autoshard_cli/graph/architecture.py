"""What a transformer computes, as data: everything that a framework needs to build the same model.

Sizes are final, with `--dim` applied. A field's default is what Llama does, so a framework that cannot build some
feature can find it by comparing with the default.
"""

from collections.abc import Collection, Mapping
from typing import Any, Literal

from msgspec import NODEFAULT, Struct, field
from msgspec.structs import fields

Activation = Literal["silu", "relu", "relu2", "gelu", "gelu_tanh", "quick_gelu"]  # relu2 is ReLU, squared
Head = Literal["language", "classes", "none"]


class Norm(Struct, frozen=True, kw_only=True):
    kind: Literal["rms", "layer"] = "rms"  # a layer norm has a bias
    epsilon: float = 1e-6
    zero_centered: bool = False  # it scales by 1 + weight


class Rope(Struct, frozen=True, kw_only=True):
    """Rotary positions."""

    theta: float = 10000.0
    fraction: float = 1.0  # of a head's features, from the first
    interleaved: bool = False  # neighbours turn together, and not the two halves
    # The rest of transformers' `rope_parameters`, such as `rope_type`, `factor` or `mrope_section`. Empty when plain.
    scaling: Mapping[str, Any] = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash((self.theta, self.fraction, self.interleaved))


UNSTATED_ROPE = Rope(scaling={"rope_type": "unstated"})
"""An export holds its rotary frequencies as a table, and not the base that made them."""

# Frameworks have Llama 3's scaling with these constants built in.
LLAMA_3_SCALING = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


class Attention(Struct, frozen=True, kw_only=True):
    """Softmax attention, in which groups of query heads share a key and value head."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    causal: bool = True
    window: int | None = None  # a token sees this many, itself included
    chunk: int | None = None  # a token sees only its own run of this many
    sinks: bool = False  # a learned score for each head joins the softmax
    # Over each head, or over the whole projection. "unit" is over each head, after the rotation, with no weight.
    qk_norm: Literal["head", "projection", "unit"] | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False  # the query projection also gives a sigmoid gate for the heads' outputs
    fused_qkv: Literal["stacked", "by_head"] | None = None  # one weight: q, k and v in turn, or head by head
    clip_qkv: float | None = None
    scale: float | None = None  # of the scores; None is head_dim ** -0.5
    softcap: float | None = None  # scores become softcap * tanh(scores / softcap)
    # (a, n): queries are scaled by 1 + a * log(1 + floor((position + 1) / n)).
    temperature: tuple[float, int] | None = None
    dropout: float = 0.0


class LatentAttention(Struct, frozen=True, kw_only=True):
    """DeepSeek's attention: keys and values come from one narrow vector, and all heads share one rotary key."""

    heads: int
    q_rank: int | None  # None: queries are projected directly
    kv_rank: int
    nope_dim: int  # the features of a query or key that are not rotated
    rope_dim: int
    value_dim: int
    rope: Rope
    causal: bool = True
    bias: bool = False  # on the two narrowing projections and the output
    scale: float | None = None  # None is (nope_dim + rope_dim) ** -0.5
    dropout: float = 0.0


class GatedDeltaNet(Struct, frozen=True, kw_only=True):
    """Linear attention with a [key_dim, value_dim] state for each value head, after a short convolution."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    activation: Activation = "silu"
    fused_projections: bool = False  # `in_proj_qkvz` and `in_proj_ba`, head by head


class Mamba2(Struct, frozen=True, kw_only=True):
    """A state-space mixer with a [head_dim, state_dim] state for each head, after a short convolution."""

    heads: int
    head_dim: int
    groups: int  # of heads that share B and C
    state_dim: int
    conv_width: int
    chunk: int  # of the scan; it does not change the result
    activation: Activation = "silu"
    bias: bool = False
    conv_bias: bool = True
    min_step: float = 0.0
    max_step: float | None = None


Mixer = Attention | LatentAttention | GatedDeltaNet | Mamba2


class Mlp(Struct, frozen=True, kw_only=True):
    width: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    fused: bool = False  # gate and up are one weight
    # gpt-oss: gate and up are clamped to this, and the result is quick_gelu(gate) * (up + 1).
    clamp: float | None = None
    gate_slope: float = 1.702  # with `clamp`, the factor inside the gate's sigmoid


class Router(Struct, frozen=True, kw_only=True):
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = False  # the chosen experts' shares add up to 1
    scale: float = 1.0  # of the shares
    bias: bool = False  # of the logits
    selection_bias: bool = False  # balances the load: it shifts the choice, not the shares, and has no gradient
    groups: int = 1  # a token's experts come from its `top_groups` best groups
    top_groups: int = 1
    group_score_top: int = 1  # a group's score is the sum of this many of its best
    scales_input: bool = False  # a share scales what enters an expert, and not what leaves it
    aux_loss: float = 0.0  # the weight of the load-balancing loss
    jitter: float = 0.0

    @property
    def limits_groups(self) -> bool:
        return self.top_groups < self.groups


class Experts(Struct, frozen=True, kw_only=True):
    count: int
    top_k: int
    expert: Mlp
    router: Router = Router()
    shared: Mlp | None = None  # every token passes it; several shared experts are one wider MLP
    shared_gate: bool = False  # a sigmoid of the token scales the shared expert
    latent: int | None = None  # tokens are projected to this width for the routed experts, and back


class Layer(Struct, frozen=True, kw_only=True):
    """A mixer, which relates tokens, and then an MLP, each around a residual. Nemotron-H's have only one of the two."""

    mixer: Mixer | None
    mlp: Mlp | Experts | None
    # A norm stands before each branch, after it, on both sides, or after its sum with the residual.
    norms: Literal["before", "after", "both", "after_residual"] = "before"
    parallel: bool = False  # the MLP reads the layer's input
    residual_scale: float = 1.0  # of each branch
    dropout: float = 0.0  # of each branch


class VisionTower(Struct, frozen=True, kw_only=True):
    """An encoder of image patches, and the projection of its results into the text's width."""

    kind: Literal["siglip", "pixtral", "llama4", "qwen2_5_vl", "qwen3_vl"]
    layers: int
    hidden: int
    heads: int
    mlp: Mlp
    norm: Norm
    patch_size: int
    channels: int
    images: int  # in a sample; with 0, the tower's weights are held but not run
    patches: int  # of an image
    tokens: int  # that an image takes in the sequence
    settings: Mapping[str, Any] = field(default_factory=dict)  # the rest, by transformers' names

    def __hash__(self) -> int:
        return hash((self.kind, self.layers, self.hidden))


class Quantization(Struct, frozen=True, kw_only=True):
    """How the checkpoint stores its weights. The graph's tensors keep the compute type."""

    method: str  # transformers' `quant_method`
    format: str | None  # "fp8", "mxfp4", "nvfp4", "nf4", "fp4", "int8", "int4" and so on; None if the config hides it
    bits: int | None
    group_size: int | None = None  # the weights that share a scale
    skipped: tuple[str, ...] = ()  # modules kept at full precision, as the config writes them


class ModuleNames(Struct, frozen=True, kw_only=True):
    """What transformers calls a family's modules, and how it stores their weights. None of it changes the function."""

    # From the top of the model.
    text_model: str = "model"
    wrapper: str = ""  # holds the vision tower
    head: str = "lm_head"
    # Within the text model.
    embedding: str = "embed_tokens"
    embedding_dropout: str = "emb_dropout"
    layers: str = "layers"
    final_norm: str = "norm"
    # Within a layer. Each branch has a norm before it, a norm after it, a dropout and a sum with the residual.
    mixer_branch: tuple[str, str, str, str] = (
        "input_layernorm", "post_attention_layernorm", "post_attention_dropout", "attn_residual",
    )  # fmt: skip
    mlp_branch: tuple[str, str, str, str] = (
        "post_attention_layernorm", "post_feedforward_layernorm", "post_mlp_dropout", "mlp_residual",
    )  # fmt: skip
    attention: str = "self_attn"
    attention_output: str = "self_attn.o_proj"
    scan: str = "linear_attn"
    mlp: str = "mlp"
    # Within attention.
    projections: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj")
    fused_qkv: str = "qkv_proj"
    # Within an MLP or a mixture of experts.
    up: str = "up_proj"
    activation: str = "act_fn"
    down: str = "down_proj"
    router: str = "gate"
    shared_expert: str = "shared_experts"
    # These weights are [inputs, outputs].
    transposed_linears: bool = False
    transposed_experts: bool = False


class Architecture(Struct, frozen=True, kw_only=True):
    model_type: str
    text_model_type: str  # differs from `model_type` in a multimodal config
    class_name: str  # in transformers, such as LlamaForCausalLM
    vocab: int
    hidden: int
    layers: tuple[Layer, ...]
    layers_path: str  # the module that holds them, such as model.layers
    norm: Norm = Norm()
    max_positions: int
    learned_positions: bool = False  # a table of `max_positions` rows
    token_types: int = 0
    embedding_scale: float = 1.0
    embedding_dropout: float = 0.0
    head: Head = "language"
    classes: int | None = None
    tied: bool = False  # the language head is the embedding
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    # Multi-token prediction: each of these layers predicts one token further, through the same embedding and head.
    prediction_layers: tuple[Layer, ...] = ()
    vision: VisionTower | None = None
    quantization: Quantization | None = None
    names: ModuleNames = ModuleNames()

    def distinct_mixers(self) -> set[Mixer]:
        by_identity = {id(layer.mixer): layer.mixer for layer in self.layers}  # they are slow to hash
        return {mixer for mixer in by_identity.values() if mixer is not None}


def unusual_fields(part: Any, known: Collection[str]) -> dict[str, Any]:
    """Where a part differs from Llama's, other than in the `known` fields."""
    others = (each for each in fields(part) if each.name not in known and each.default is not NODEFAULT)
    return {each.name: getattr(part, each.name) for each in others if getattr(part, each.name) != each.default}
