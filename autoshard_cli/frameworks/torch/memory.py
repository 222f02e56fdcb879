"""The native runtime's peak memory, by following FSDP2 through a backward pass, unit by unit."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from operator import mul
from typing import NamedTuple

from autoshard_cli.cost.optimizer import QUANTISED_MOMENTS_BYTES
from autoshard_cli.frameworks.torch.backward_walk import BackwardWalk, Fsdp, Held
from autoshard_cli.frameworks.torch.chunks import Chunk, LayerSort, backward_passes, chunks_of
from autoshard_cli.frameworks.torch.eager import Activations, BlockBytes
from autoshard_cli.frameworks.torch.run import RunSettings
from autoshard_cli.frameworks.torch.units import LayerKind, Parts, Unit, unit_of
from autoshard_cli.graph.architecture import Architecture
from autoshard_cli.ops.dtypes import WIDTHS


class OptimizerBytes(NamedTuple):
    """Bytes for each trained element."""

    state: float
    working: float  # during its step


def optimizer_of(run: RunSettings) -> OptimizerBytes:
    """PyTorch's own keep their state in the weights' type, and on a GPU they step through all weights at once."""
    width = WIDTHS[run.weight_dtype]
    return {
        "adamw": OptimizerBytes(2 * width, working=width),  # the root of the second moment
        "adamw-8bit": OptimizerBytes(QUANTISED_MOMENTS_BYTES, working=0.0),  # compiled into one kernel
        "sgd": OptimizerBytes(width, working=0.0),
    }[run.optimizer]


class LayerBytes(NamedTuple):
    unit: Unit
    experts: Unit
    blocks: tuple[BlockBytes, ...]
    saved: float  # by all of its blocks
    is_recomputed: bool


class ChunkBytes(NamedTuple):
    stored: float
    trained: float
    gathered: float
    gradients: float  # between microbatches
    saved: float  # by one microbatch


class NativeMemory:
    """It serves all runs that differ only in their cut into chunks, their recomputation and their microbatches."""

    @classmethod
    def stages(
        cls, model: Architecture, parts: Parts, run: RunSettings, optimizer: OptimizerBytes
    ) -> Iterator[dict[str, int]]:
        """Bytes by kind, when each stage is fullest."""
        # A backward pass is the same for any number of microbatches above two.
        common = run._replace(chunks=(), recomputed_layers=0, also_recomputed=(), microbatches=min(run.microbatches, 3))
        known = _known_runs(parts)
        if (memory := known.get((cls, common, optimizer))) is None:
            memory = known[cls, common, optimizer] = cls(model, parts, common, optimizer)
        chunks, stages = chunks_of(parts, run.chunks, run.recomputed_layers, len(run.also_recomputed)), run.recipe.pp
        return (memory._stage(stage, chunks[stage::stages], run.microbatches) for stage in range(stages))

    def __init__(self, model: Architecture, parts: Parts, run: RunSettings, optimizer: OptimizerBytes) -> None:
        self.model, self.parts, self.run, self.optimizer = model, parts, run, optimizer
        self.activations = Activations(
            model,
            run.microbatch,
            run.sequence,
            WIDTHS[run.compute_dtype],
            tp=run.recipe.tp,
            cp=run.recipe.cp,
            sequence_parallel=run.sequence_parallel,
            own_loss=run.has_own_loss,
            fused_loss=run.fused_loss,
            compiled=run.compile,
        )
        self.embedding, self.head = unit_of(parts.embedding, run), unit_of(parts.head, run)
        self.root = unit_of(parts.root, run)
        self.on_device = 0.0 if run.offload else 1.0  # the share of the shards, their gradients and their state
        self.fsdp = Fsdp(
            frees=run.zero in (0, 3),
            accumulates_whole=run.zero == 1 and run.microbatches > 1,
            microbatches=run.microbatches,
            weight_width=WIDTHS[run.weight_dtype] * self.on_device,
        )
        self._layers: dict[LayerSort, LayerBytes] = {}
        self._totals: dict[Chunk, ChunkBytes] = {}
        self._peaks: dict[tuple[Chunk, bool], Held] = {}

    def _stage(self, stage: int, chunks: tuple[Chunk, ...], microbatches: int) -> dict[str, int]:
        stages = self.run.recipe.pp
        stored, elements, whole, gradients, saved = zip(*map(self._total, chunks), strict=True)
        trained, gathered = sum(elements), 0.0 if self.fsdp.frees else sum(whole)
        # The schedule has a buffer for what each microbatch receives, forward and backward.
        buffers = microbatches * self.activations.hidden * (2 * len(chunks) - chunks[0].is_first - chunks[-1].is_last)

        stepping = trained * self.optimizer.working
        moments = [(trained * self.fsdp.weight_width, 0.0, stepping * self.on_device + buffers)]
        for at, in_flight, begun in backward_passes(stages, len(chunks), min(microbatches, 3 * stages), stage):
            own = self._peak(chunks[at], begun[at])
            moments.append(
                (
                    own.gradients + sum(map(mul, begun, gradients)),
                    own.activations + (sum(map(mul, in_flight, saved)) - saved[at]),
                    own.temporaries + gathered + buffers,
                )
            )
        state = trained * self.optimizer.state
        return Held(*max(moments, key=sum)).by_kind(sum(stored) * self.on_device, state * self.on_device)

    def _layers_of(self, chunk: Chunk) -> list[tuple[LayerBytes, int]]:
        for sort, _ in chunk.layers:
            if sort not in self._layers:
                self._layers[sort] = self._layer(self.parts.kinds[sort.kind], sort.has_gradient, sort.is_recomputed)
        return [(self._layers[sort], count) for sort, count in chunk.layers]

    def _layer(self, kind: LayerKind, has_gradient: bool, is_recomputed: bool) -> LayerBytes:
        blocks = self.activations.layer(kind) if has_gradient else []
        units = unit_of(kind.weights, self.run), unit_of(kind.experts, self.run, are_experts=True)
        return LayerBytes(*units, tuple(blocks), sum(block.saved for block in blocks), is_recomputed)

    def _total(self, chunk: Chunk) -> ChunkBytes:
        if chunk not in self._totals:
            layers = self._layers_of(chunk)
            units = [(unit, count) for layer, count in layers for unit in (layer.unit, layer.experts)]
            units += [(self.embedding, chunk.is_first), (self.head, chunk.is_last)]
            units.append((self.root, chunk.is_first or chunk.is_last))
            stored = trained = gathered = gradients = 0.0
            for unit, count in units:
                stored += count * unit.stored
                trained += count * unit.trained
                gathered += count * unit.gathered
                gradients += count * self._kept_gradient(unit)
            self._totals[chunk] = ChunkBytes(stored, trained, gathered, gradients, self._saved(chunk, layers))
        return self._totals[chunk]

    def _peak(self, chunk: Chunk, has_gradients: bool) -> Held:
        if (key := (chunk, has_gradients)) not in self._peaks:
            self._peaks[key] = self._backward(*key)
        return self._peaks[key]

    def _kept(self, layer: LayerBytes) -> float:
        return self.activations.hidden if layer.is_recomputed and layer.blocks else layer.saved

    @cached_property
    def _end(self) -> tuple[BlockBytes, BlockBytes, BlockBytes]:
        """The last norm, the head and the loss."""
        activations, head = self.activations, self.head if self.head.gathered else self.root
        norm = activations.norm(activations.own_tokens * self.model.hidden, self.root.trained > 0)
        loss = activations.loss()
        if any(kind.adapted for kind in self.parts.kinds) and not self.run.has_own_loss:
            # Measured runs with adapters need this much more: their trainer keeps the float32 logits for its metrics.
            loss = loss._replace(working=loss.working + activations.logits * WIDTHS["float32"])
        return norm, activations.head(head.trained > 0), loss

    def _saved(self, chunk: Chunk, layers: list[tuple[LayerBytes, int]]) -> float:
        saved = sum(count * self._kept(layer) for layer, count in layers) + self.activations.masks(chunk.recomputes)
        saved += self.activations.tower(chunk.also_recomputed)
        if chunk.is_last:
            return saved + sum(block.saved for block in self._end)
        return saved + self.activations.hidden

    def _kept_gradient(self, unit: Unit) -> float:
        """Between microbatches."""
        if self.fsdp.accumulates_whole:
            return unit.reduced
        return unit.trained * self.fsdp.weight_width

    def _backward(self, chunk: Chunk, has_gradients: bool) -> Held:
        """The fullest moment of one backward pass. It counts only the gradients that this pass adds."""
        walk = BackwardWalk(self.fsdp, self._total(chunk).saved, has_gradients)
        layers = self._layers_of(chunk)
        if (chunk.is_first or chunk.is_last) and self.fsdp.frees:
            walk.resident += self.root.gathered
        if chunk.is_last:
            self._head_backward(walk, layers[-1][0].unit)
        befores = [self.embedding if chunk.is_first else Unit(), *(layer.unit for layer, _ in layers)]
        for (layer, count), before in zip(reversed(layers), reversed(befores[:-1]), strict=True):
            self._layers_backward(walk, layer, count - 1)
            self._layer_backward(walk, layer, before)
        if chunk.is_first:
            # The embedding was looked up for the whole sequence, and its gradient is dense. If it is tied, that
            # and the head's are added up in a third tensor.
            whole = self.run.microbatch * self.run.sequence * self.model.hidden * self.activations.width
            gathered = walk.gathered(self.embedding)
            walk.note(gathered + whole + (self.embedding.gradient or 2 * self.root.gradient))
            walk.reduce(self.embedding, gathered, 0.0)
        if chunk.is_first or chunk.is_last:
            walk.resident -= walk.gathered(self.root) + self.root.gradient * chunk.is_last
            walk.reduce(self.root, walk.gathered(self.root), 0.0)
        return walk.peak

    def _layers_backward(self, walk: BackwardWalk, layer: LayerBytes, count: int) -> None:
        """Each has its like before it. From the second on, each changes as much, so the fullest is at either end."""
        for place in range(min(count, 3)):
            gradients, activations, resident = walk.gradients, walk.activations, walk.resident
            self._layer_backward(walk, layer, layer.unit)
            if place == 1 and count > 3:
                walk.gradients += (count - 3) * (walk.gradients - gradients)
                walk.activations += (count - 3) * (walk.activations - activations)
                walk.resident += (count - 3) * (walk.resident - resident)

    def _layer_backward(self, walk: BackwardWalk, layer: LayerBytes, before: Unit) -> None:
        hidden = self.activations.hidden
        walk.activations += layer.saved - self._kept(layer) + hidden * layer.is_recomputed
        gathered, ahead = walk.gathered(layer.unit), walk.prefetched(before)
        for block in reversed(layer.blocks):
            if block.is_experts:
                self._experts_backward(walk, layer, block, gathered + hidden, ahead)
            else:
                # About a third of the layer's gradients have been made.
                walk.note(gathered + ahead + hidden + block.working + layer.unit.gradient / 3 + layer.unit.widened)
                walk.activations -= block.saved
        walk.activations -= hidden * layer.is_recomputed
        walk.reduce(layer.unit, gathered, ahead + hidden)

    def _head_backward(self, walk: BackwardWalk, last_layer: Unit) -> None:
        (norm, head, loss), is_tied = self._end, not self.head.gathered
        gradient = self.root.gradient if is_tied else self.head.gradient
        gathered, ahead = walk.gathered(self.head), walk.prefetched(last_layer)
        if self.run.fused_loss:
            walk.note(loss.working + gradient + gathered + walk.prefetched(self.head))
        else:
            walk.note(loss.working + (ahead if is_tied else walk.prefetched(self.head)))
        walk.activations -= loss.saved
        walk.note(head.working + gathered + max(walk.prefetched(self.head), ahead + gradient))
        walk.activations -= head.saved
        walk.reduce(self.head, gathered, ahead + self.activations.hidden)
        walk.resident += self.root.gradient
        walk.note(norm.working + ahead)
        walk.activations -= norm.saved

    def _experts_backward(
        self, walk: BackwardWalk, layer: LayerBytes, block: BlockBytes, beside: float, ahead: float
    ) -> None:
        unit = layer.experts
        gathered, arriving = walk.gathered(unit), walk.prefetched(unit)
        walk.note(beside + gathered + arriving * (1 + unit.is_reordered) - block.saved * layer.is_recomputed)
        if layer.is_recomputed and block is not layer.blocks[-1]:
            walk.stale = arriving  # recomputation gathered it, as in forward, where a buffer lives until the next one
        walk.note(beside + ahead + gathered + block.working)
        walk.activations -= block.saved
        walk.note(beside + ahead + gathered + unit.gradient + block.saved / 3)
        walk.reduce(unit, gathered, beside + ahead)


@lru_cache(maxsize=4)
def _known_runs(parts: Parts) -> dict[tuple[type, RunSettings, OptimizerBytes], NativeMemory]:
    return {}
