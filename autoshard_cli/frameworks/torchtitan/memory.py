"""torchtitan's peak memory: FSDP2's walk, with what its own modules keep and its own units."""

from functools import cached_property
from math import gcd

from msgspec.structs import asdict

from autoshard_cli.cost.channels import Costs
from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.model import Edge, Policy
from autoshard_cli.frameworks.torch.backward_walk import BackwardWalk
from autoshard_cli.frameworks.torch.eager import Activations, BlockBytes
from autoshard_cli.frameworks.torch.memory import LayerBytes, NativeMemory, OptimizerBytes
from autoshard_cli.frameworks.torch.operator_memory import LeastMemory
from autoshard_cli.frameworks.torch.run import RunSettings
from autoshard_cli.frameworks.torch.units import LayerKind, Parts, Unit
from autoshard_cli.graph.architecture import Architecture, Attention, Experts, LatentAttention
from autoshard_cli.ops.dtypes import WIDTHS
from autoshard_cli.ops.registry import Family
from autoshard_cli.sharding.candidates import Candidates

_FLOAT = 4
_LOSS_CHUNKS = 8  # torchtitan's default


def loss_chunks(tokens: int) -> int:
    """For a device's part of a sequence, which they must divide."""
    return gcd(_LOSS_CHUNKS, tokens)


class TitanActivations(Activations, frozen=True):
    """Norms are CUDA's fused kernel, and attention is FlexAttention, which keeps no dense mask."""

    def masks(self, recomputed: bool) -> float:
        return 0.0

    def norm(self, elements: float, trained: bool = True) -> BlockBytes:
        return BlockBytes(elements * self.width, 2 * elements * self.width)

    def head(self, trained: bool = True) -> BlockBytes:
        return BlockBytes() if self.fused_loss else super().head(trained)

    def loss(self) -> BlockBytes:
        """The log-probabilities in float32, their gradient and the logits'. Cut by `tp`, it needs two more."""
        copies = 1 + (self.tp > 1) if self.compiled else 3 + 2 * (self.tp > 1)
        if not self.fused_loss:
            saved = self.logits * (self.width if self.compiled else _FLOAT)
            return BlockBytes(saved, self.logits * copies * _FLOAT - saved)
        # The head's input is copied into chunks, and its gradient is put together in float32.
        chunk = self.logits / loss_chunks(self.sequence // self.cp) * (self.width + copies * _FLOAT)
        return BlockBytes(self._block_input, chunk + self._block_input * (1 + _FLOAT / self.width))

    def _attention(self, mixer: Attention, trained: bool, inputs: float) -> BlockBytes:
        queries, keys = (self.tokens * heads * mixer.head_dim / self.tp for heads in (mixer.heads, mixer.kv_heads))
        # Under `cp` the keys and values of the whole sequence are kept. Sinks scale the output into a second tensor.
        elements = (2 + mixer.sinks) * queries + 2 * keys * self.cp + (queries + keys) * bool(mixer.qk_norm)
        return self._flex(mixer, elements, 2 * queries + 2 * keys * self.cp)

    def _latent_attention(self, mixer: LatentAttention, trained: bool, inputs: float) -> BlockBytes:
        heads, narrow = self.tokens * mixer.heads / self.tp, self.tokens * ((mixer.q_rank or 0) + mixer.kv_rank)
        queries, values = heads * (mixer.nope_dim + mixer.rope_dim), heads * mixer.value_dim
        # Unless they have been gathered, the values are a view of the projection that also made the keys.
        keys_and_values = (queries + values) * self.cp + heads * mixer.nope_dim * (self.cp == 1)
        elements = queries + keys_and_values + values + 2 * narrow
        return self._flex(mixer, elements, (queries + values) * (1 + self.cp))

    def _flex(self, mixer: Attention | LatentAttention, saved: float, gradients: float) -> BlockBytes:
        return BlockBytes(saved * self.width + self.tokens * mixer.heads / self.tp * _FLOAT, gradients * self.width)

    def _experts(self, experts: Experts, inputs: float) -> list[BlockBytes]:
        """With every expert equally loaded. Each choice of an expert is a row."""
        rows = self.own_tokens * experts.top_k
        ends, inner = (rows * size * self.width for size in (self.model.hidden, experts.expert.width))
        # The router reads a float32 copy of its input, and the experts' results are weighted in float32.
        wide = _FLOAT / self.width
        router = BlockBytes(self.hidden * wide + self.own_tokens * experts.count * _FLOAT)
        results = ends * (1 if self.compiled else wide)
        saved = ends + inner * self._inner_copies(experts.expert, inputs) + results
        routed = BlockBytes(saved, max(3 * results, 2 * inner - ends), is_experts=True)
        return [router, routed, *([self._mlp(experts.shared, inputs)] if experts.shared else [])]


class TitanMemory(NativeMemory):
    def __init__(self, model: Architecture, parts: Parts, run: RunSettings, optimizer: OptimizerBytes) -> None:
        super().__init__(model, parts, run, optimizer)
        self.activations = TitanActivations(**asdict(self.activations))
        self.embedding, self.head, self.root = map(self._stored, (self.embedding, self.head, self.root))
        if model.tied and run.recipe.tp > 1:  # cutting makes two weights of it, and each is gathered
            self.root = self.root._replace(gathered=2 * self.root.gathered)
        if run.recipe.pp > 1:
            self.fsdp = self.fsdp._replace(frees=False, accumulates_whole=True)

    def _stored(self, unit: Unit) -> Unit:
        """Frozen weights are as wide as trained ones."""
        widening = WIDTHS[self.run.weight_dtype] / WIDTHS[self.run.compute_dtype]
        return unit._replace(stored=unit.gathered * widening / unit.shards)

    def _layer(self, kind: LayerKind, has_gradient: bool, is_recomputed: bool) -> LayerBytes:
        """A layer is one unit with its experts. Their gradient is there for the rest of its backward pass."""
        layer = super()._layer(kind, has_gradient, is_recomputed)
        unit, experts = self._stored(layer.unit), self._stored(layer.experts)
        if not experts.gathered:
            return layer._replace(unit=unit)
        names = "stored", "trained", "gathered", "gradient", "reduced"
        sums = {name: getattr(unit, name) + getattr(experts, name) for name in names}
        shards = sums["gathered"] / (unit.gathered / unit.shards + experts.gathered / experts.shards)
        place = next((at for at, block in enumerate(layer.blocks) if block.is_experts), 0)
        blocks = [
            BlockBytes(block.saved, block.working + experts.gradient * ((at < place) - 1 / 3))
            for at, block in enumerate(layer.blocks)
        ]
        # The experts' own backward starts with its activations, and ends with its gradient.
        blocks[place : place + 1] = [BlockBytes(0.0, experts.gradient * 2 / 3), *blocks[place : place + 1]]
        return layer._replace(unit=unit._replace(**sums, shards=shards), experts=Unit(), blocks=tuple(blocks))

    @cached_property
    def _end(self) -> tuple[BlockBytes, BlockBytes, BlockBytes]:
        activations, head = self.activations, self.head if self.head.gathered else self.root
        norm = activations.norm(activations.own_tokens * self.model.hidden)
        return norm, activations.head(head.trained > 0), activations.loss()

    def _head_backward(self, walk: BackwardWalk, last_layer: Unit) -> None:
        """The head stays gathered from its forward pass. The chunks' gradients add up whole, in float32."""
        (norm, head, loss), is_tied = self._end, not self.head.gathered
        unit = self.root if is_tied else self.head
        gathered, ahead = walk.gathered(self.head), walk.prefetched(last_layer)
        if self.run.fused_loss:
            # It reduces for every microbatch even in a pipeline, where the last one's buffer is then still held.
            # That buffer stands for the whole gradient that a stage is taken to keep, and the shard comes on top.
            summed = unit.reduced * (1 + (self.fsdp.accumulates_whole and walk.has_gradients) / unit.shards)
            walk.note(gathered + ahead + summed + loss.working)
            # After the last chunk that sum is copied into the buffer of its reduction.
            walk.note(gathered + ahead + summed + 3 * loss.saved + unit.reduced + unit.reduced / unit.shards)
        else:
            output = self.activations.logits * self.activations.width * self.fsdp.accumulates_whole  # a stage keeps it
            walk.note(gathered + ahead + loss.working + output)
            walk.note(gathered + ahead + head.working + unit.gradient - loss.saved)
        walk.activations -= loss.saved + head.saved
        walk.reduce(self.head, gathered, ahead + self.activations.hidden)
        walk.resident += self.root.gradient
        walk.note(norm.working + ahead)
        walk.activations -= norm.saved


class LeastTitanMemory(LeastMemory):
    """For the search's bounds. It leaves the loss out, which may never hold whole logits."""

    def __init__(self, habits: Habits, policy: Policy, devices: int) -> None:
        super().__init__(habits, policy, devices, keeps_logits=True)

    def operator(self, candidates: Candidates) -> Costs:
        return {} if candidates.site.family is Family.LOSS else super().operator(candidates)

    def edge(self, edge: Edge) -> Costs:
        return {} if edge.use.target.family is Family.LOSS else super().edge(edge)
