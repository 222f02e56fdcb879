"""What transformers' modules keep for backward on one device, tensor by tensor, when PyTorch runs them eagerly.

It says nothing of where weights live, so it serves any framework that runs those modules. Attention is CUDA's.
"""

from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from autoshard_cli.frameworks.torch.units import LayerKind
from autoshard_cli.graph.architecture import (
    Architecture,
    Attention,
    Experts,
    GatedDeltaNet,
    LatentAttention,
    Mamba2,
    Mixer,
    Mlp,
)

# Packing, or padding on the left, makes transformers build a mask of tokens by tokens. Up to this length there is room
# for it. Beyond, it would outgrow everything else, and only a window gets one.
MASKED_TOKENS = 8192
LOSS_ROWS = 1024  # the tokens whose logits a fused loss holds at once
_FLOAT = 4
_WIDE_NORMS = ("olmo2", "olmo3", "gpt_oss", "nemotron_h")  # these apply the gain before they leave float32
_WEIGHTING_BYTES = 2**28  # transformers weights the experts' outputs in pieces of this size
_DELTA_CHUNK = 64


class BlockBytes(NamedTuple):
    """Bytes for one microbatch."""

    saved: float = 0.0  # from its forward pass until its backward pass
    working: float = 0.0  # the most that its backward pass holds beyond that, weights' gradients aside
    is_experts: bool = False


class ScanElements(NamedTuple):
    """For one token."""

    inner: int  # of the result
    wide: float  # kept in float32
    narrow: int  # kept in the values' type


class Activations(Struct, frozen=True, dict=True):
    model: Architecture
    samples: int
    sequence: int
    width: int = 2  # bytes in an element
    tp: int = 1
    cp: int = 1
    sequence_parallel: bool = False
    own_loss: bool = False  # in one float32 copy of the logits, where transformers' makes three
    fused_loss: bool = False
    compiled: bool = False  # each layer: chains of pointwise operators keep only their inputs

    @property
    def tokens(self) -> float:
        """Those that attention, an MLP and the head see."""
        return self.samples * self.sequence / self.cp

    @property
    def own_tokens(self) -> float:
        """Those between the blocks."""
        return self.tokens / self.tp if self.sequence_parallel else self.tokens

    @cached_property
    def hidden(self) -> float:
        """A layer's input, which is all that a recomputed layer keeps."""
        return self.own_tokens * self.model.hidden * self.width

    @property
    def _block_input(self) -> float:
        return self.tokens * self.model.hidden * self.width

    def masks(self, recomputed: bool) -> float:
        """One for each kind of attention. Recomputation keeps them; otherwise each layer has a copy of its own."""
        return self._masks if recomputed else 0.0

    @cached_property
    def _masks(self) -> float:
        kinds = {
            (_reach(mixer), self.width if is_unfused(self.model, mixer) else 1)
            for mixer in self.model.distinct_mixers()
            if isinstance(mixer, Attention | LatentAttention) and self._is_masked(mixer)
        }
        return sum(width for _, width in kinds) * self.samples * self.sequence**2

    def layer(self, kind: LayerKind) -> list[BlockBytes]:
        """In the order of forward. A frozen product keeps no input, unless it has an adapter."""
        layer, trained = kind.layer, kind.trains_vectors
        inputs = 1.0 if kind.is_trained else kind.adapted
        norm = self.norm(self.own_tokens * self.model.hidden, trained)
        dropout = [BlockBytes(self.hidden / self.width)] if layer.dropout else []
        blocks: list[BlockBytes] = []
        for branch in (layer.mixer, layer.mlp):
            if branch is None:
                continue
            if layer.norms in ("before", "both"):
                is_shared = layer.parallel and blocks and self.model.norm.kind == "layer"  # both keep one input
                blocks.append(BlockBytes() if is_shared else norm)
            if isinstance(branch, Experts):
                blocks += self._experts(branch, inputs)
            elif isinstance(branch, Mlp):
                blocks.append(self._mlp(branch, inputs))
            else:
                blocks.append(self._mixer(branch, trained, inputs))
            blocks += dropout if layer.norms == "before" else [*dropout, norm]
        return blocks

    def tower(self, recomputed_layers: int) -> float:
        """What a vision tower keeps, roughly: two norms, four projections and an MLP in each layer."""
        tower = self.model.vision
        if tower is None:
            return 0.0
        layer = 14 * tower.hidden + self._inner_copies(tower.mlp, 1.0) * tower.mlp.width
        kept = recomputed_layers * tower.hidden + (tower.layers - recomputed_layers) * layer
        return self.samples * tower.images * tower.patches * kept * self.width

    def norm(self, elements: float, trained: bool = True) -> BlockBytes:
        """An RMS norm is written out in float32, and keeps its input and, for the gain, its normalised result."""
        if self.compiled or self.model.norm.kind == "layer":
            return BlockBytes(elements * self.width, 2 * elements * self.width)
        is_wide = self.model.norm.zero_centered or self.model.text_model_type in _WIDE_NORMS
        normalised = trained * (_FLOAT if is_wide else self.width)
        return BlockBytes(elements * (_FLOAT + normalised), elements * (4 * _FLOAT - normalised))

    def head(self, trained: bool = True) -> BlockBytes:
        """The product that makes the logits. Its working memory is their gradient and its input's."""
        gradient = 0 if self.fused_loss else self.logits * self.width
        return BlockBytes(self._block_input * (trained and not self.fused_loss), gradient + self._block_input)

    def loss(self) -> BlockBytes:
        """For a fused loss, without the gradient of the head's weight, which it makes in forward."""
        logits, capped = self.logits, bool(self.model.logit_softcap) * self.width
        if self.model.head != "language":
            return BlockBytes()
        if self.fused_loss:
            rows = min(LOSS_ROWS, self.tokens)
            return BlockBytes(
                self._block_input, self._block_input + logits * rows / self.tokens * (2 * self.width + _FLOAT)
            )
        if self.own_loss:
            # It keeps the logits' gradient. Forward, where the logits and their copy are there too, is the fuller.
            return BlockBytes(logits * (self.width + capped), logits * (self.width + _FLOAT * (self.width < _FLOAT)))
        # The log-probabilities are kept. Backward adds their gradient and the logits'. BERT's stay in the logits' type.
        width = _FLOAT if getattr(self.model.layers[0].mixer, "causal", True) else self.width
        return BlockBytes(logits * (width + capped), 2 * logits * width)

    @property
    def logits(self) -> float:
        """Elements."""
        return self.tokens * self.model.vocab / self.tp if self.model.head == "language" else 0.0

    def _is_masked(self, mixer: Attention | LatentAttention) -> bool:
        reach = _reach(mixer)
        return (
            self.sequence <= MASKED_TOKENS
            or is_unfused(self.model, mixer)
            or (reach is not None and reach <= self.sequence)
        )

    def _mixer(self, mixer: Mixer, trained: bool, inputs: float) -> BlockBytes:
        if isinstance(mixer, Attention):
            block = self._attention(mixer, trained, inputs)
        elif isinstance(mixer, LatentAttention):
            block = self._latent_attention(mixer, trained, inputs)
        else:
            block = self._scan(mixer)
        return BlockBytes(block.saved + self._block_input * (inputs > 0), block.working)

    def _attention(self, mixer: Attention, trained: bool, inputs: float) -> BlockBytes:
        queries, keys = (self.tokens * heads * mixer.head_dim / self.tp for heads in (mixer.heads, mixer.kv_heads))
        is_masked = self._is_masked(mixer)
        # Given a mask, transformers repeats the keys and values for each query head.
        repeated = queries if is_masked else keys
        elements = 2 * queries + 2 * repeated
        if mixer.fused_qkv and repeated == keys and self.cp == 1:
            elements += (queries + keys) * bool(mixer.rope)  # the values are a view of the whole projection
        # The output is copied where it does not come with its tokens outermost, and when it has travelled.
        is_joined = mixer.rope is not None and (mixer.rope.fraction < 1 or bool(mixer.fused_qkv))
        elements += queries * (inputs > 0) * (self.cp > 1 or (is_joined and not is_unfused(self.model, mixer)))
        elements += 2 * queries * mixer.output_gate
        norms = self.norm(queries + keys, trained) if mixer.qk_norm else BlockBytes()
        scores = self._scores(mixer)
        working = max(scores.working + (2 * queries + 2 * repeated) * self.width, norms.working - elements * self.width)
        return BlockBytes(elements * self.width + norms.saved + scores.saved, working)

    def _latent_attention(self, mixer: LatentAttention, trained: bool, inputs: float) -> BlockBytes:
        heads, narrow = self.tokens * mixer.heads / self.tp, self.tokens * ((mixer.q_rank or 0) + mixer.kv_rank)
        queries, values = heads * (mixer.nope_dim + mixer.rope_dim), heads * mixer.value_dim
        # The values are a view of the projection that also made the keys.
        elements = 2 * queries + heads * mixer.nope_dim + 2 * values + narrow * (inputs > 0)
        saved = elements * self.width + self.norm(narrow, trained).saved + self._scores(mixer).saved
        return BlockBytes(saved, 2 * (queries + values) * self.width)

    def _scores(self, mixer: Attention | LatentAttention) -> BlockBytes:
        square, heads = self.samples * self.sequence**2, mixer.heads / (self.tp * self.cp)
        if is_unfused(self.model, mixer):
            each = score_bytes(mixer, self.width)
            return BlockBytes(square * heads * each.saved, square * heads * each.working)
        return BlockBytes(square * self.width * self._is_masked(mixer) + self.samples * self.sequence * heads * _FLOAT)

    def _scan(self, mixer: GatedDeltaNet | Mamba2) -> BlockBytes:
        inner, wide, narrow = scan_elements(mixer)
        return BlockBytes(self.tokens * (wide * _FLOAT + narrow * self.width), 4 * self.tokens * inner * _FLOAT)

    def _inner_copies(self, mlp: Mlp, inputs: float) -> float:
        """Tensors of an MLP's width that are kept."""
        copies = (2 if self.compiled else 3) if mlp.gated else 1
        if not self.compiled and mlp.clamp is not None:
            copies += 3
        if not self.compiled and self.model.text_model_type == "gpt2":  # its GELU is written out in five operators
            copies += 3
        return copies + (inputs >= 1)

    def _mlp(self, mlp: Mlp, inputs: float) -> BlockBytes:
        inner = self.tokens * mlp.width / self.tp * self.width
        saved = inner * self._inner_copies(mlp, inputs) + self._block_input * (inputs >= 1)
        # Three gradients of that width meet at the gate, by when the last product has let go of its input.
        return BlockBytes(saved, inner * ((3 if mlp.gated else 2) - (inputs >= 1)) + self._block_input * (self.tp > 1))

    def _experts(self, experts: Experts, inputs: float) -> list[BlockBytes]:
        """With every expert equally loaded. Each choice of an expert is a row."""
        # Llama 4 runs every expert on every token.
        rows = self.own_tokens * (experts.count if experts.router.scales_input else experts.top_k)
        is_trained = inputs >= 1
        ends, inner = (rows * size * self.width for size in (experts.latent or self.model.hidden, experts.expert.width))
        router = self.hidden + self.own_tokens * experts.count * _FLOAT
        if experts.router.scoring == "sigmoid" or experts.router.groups > 1:  # these score a float32 copy of the input
            router += self.hidden / self.width * _FLOAT
        # The sorted rows, the experts' results, and those in the tokens' order.
        saved = (2 + is_trained) * ends + inner * self._inner_copies(experts.expert, inputs)
        weighting = ends + 2 * min(ends / self.width * _FLOAT, _WEIGHTING_BYTES)
        blocks = [BlockBytes(router), BlockBytes(saved, max(weighting, 2 * inner - 2 * ends), is_experts=True)]
        if experts.shared:
            shared = self._mlp(experts.shared, inputs)
            is_own_input = self.sequence_parallel or not is_trained
            saved = shared.saved - self.hidden * (not is_own_input) + self.hidden * experts.shared_gate
            blocks.insert(0 if experts.shared_gate else 2, BlockBytes(saved, shared.working))
        return blocks


def scan_elements(mixer: GatedDeltaNet | Mamba2) -> ScanElements:
    """In transformers' own chunked code. The optional fused kernels keep less."""
    if isinstance(mixer, GatedDeltaNet):
        inner = mixer.value_heads * mixer.value_dim
        wide = inner * (16 + 2 * mixer.key_dim / _DELTA_CHUNK) + 5 * mixer.value_heads * _DELTA_CHUNK
        return ScanElements(inner, wide, 5 * inner + 4 * mixer.key_heads * mixer.key_dim)
    inner = mixer.heads * mixer.head_dim
    wide = 11 * inner + 4 * mixer.heads * (mixer.chunk + mixer.state_dim)
    return ScanElements(inner, wide, 4 * inner + 4 * mixer.groups * mixer.state_dim)


def _reach(mixer: Attention | LatentAttention) -> int | None:
    return (mixer.window or mixer.chunk) if isinstance(mixer, Attention) else None


def score_bytes(mixer: Mixer, width: int) -> BlockBytes:
    """For each score of an attention that is unfused."""
    if isinstance(mixer, Attention) and mixer.sinks:
        return BlockBytes(width, 2 * width)
    # The capped scores, the softmax in float32, and that again in the values' type.
    return BlockBytes(2 * width + _FLOAT, 2 * _FLOAT - width)


def is_unfused(model: Architecture, mixer: Mixer | None) -> bool:
    """`scaled_dot_product_attention` has neither sinks nor a cap, so transformers writes these out."""
    is_capped = model.text_model_type == "gemma2" or getattr(mixer, "softcap", None) is not None
    return isinstance(mixer, Attention) and (mixer.sinks or is_capped)
