"""The sizes of DeepSpeed's buffers, which the export writes, and what its engine then holds."""

from functools import cached_property, lru_cache
from typing import NamedTuple

from msgspec import Struct

from autoshard_cli.cost.habits import Habits
from autoshard_cli.graph.model import Graph
from autoshard_cli.graph.structure import structure_of
from autoshard_cli.ops.dtypes import WIDTHS

PERSISTENT = 100_000  # ZeRO 3 leaves weights of up to so many elements gathered; DeepSpeed's default
_LARGEST_BUCKET = 2**26  # elements: enough to fill a link. DeepSpeed's default of 5e8 takes up to 5 GB.
_FALLBACK_BUCKET = 500_000_000  # that of ZeRO 0, which has no setting
_FLOAT, _DOUBLE = 4, 8


class Sizes(NamedTuple):
    """Elements."""

    total: int
    trained: int
    persistent: int
    layer: int  # the largest
    largest: int  # of the weights
    largest_trained: int
    oversized: int  # in the trained weights that no bucket holds

    @property
    def bucket(self) -> int:
        """Of gradients that are reduced together. Under ZeRO 3, also of a shard that the optimizer steps at once."""
        return max(1, min(_LARGEST_BUCKET, self.layer, self.trained))

    @property
    def live(self) -> int:
        """ZeRO 3 fetches ahead until so many are gathered: the layer in use, and the next."""
        return 2 * self.layer


@lru_cache(maxsize=8)
def sizes_of(graph: Graph) -> Sizes:
    weights = {name: graph.tensors[name].elements for name, each in graph.parameters.items() if not each.buffer}
    trained = [elements for name, elements in weights.items() if graph.parameters[name].trainable]
    layers = (graph.ops[layer.first : layer.last + 1] for layer in structure_of(graph).layers)
    used = ({name for op in ops for name in op.inputs if name in weights} for ops in layers)
    largest = max(weights.values(), default=0)
    return Sizes(
        total=sum(weights.values()),
        trained=sum(trained),
        persistent=sum(elements for elements in weights.values() if elements <= PERSISTENT),
        layer=max((sum(map(weights.__getitem__, names)) for names in used), default=largest),
        largest=largest,
        largest_trained=max(trained, default=0),
        oversized=sum(elements for elements in trained if elements > _LARGEST_BUCKET),
    )


def whole_gradients_up_to(graph: Graph, habits: Habits) -> int:
    """The highest stage that keeps whole gradients and sums them after backward.

    Stage 1 is among them where DeepSpeed gives it to its `BF16_Optimizer`.
    """
    has_bf16_optimizer = graph.dtype == "bfloat16" and habits.gradient_bytes == _FLOAT and habits.offload == "none"
    return 1 if has_bf16_optimizer else 0


class Engine(Struct, frozen=True, eq=False, dict=True):
    """Bytes on one device."""

    graph: Graph
    habits: Habits
    stage: int
    ranks: int
    accumulates: bool  # the step has several microbatches

    @property
    def weights(self) -> float:
        sizes = self._sizes
        if self.stage < 3:
            return sizes.total * self.width
        shard = 0 if self.habits.offload == "parameters" else sizes.total / self.ranks
        return (shard + sizes.persistent) * self.width

    @property
    def optimizer(self) -> float:
        """A master copy, which only stage 0 does without in float32, and the moments."""
        if self.habits.offload != "none":
            return 0.0
        master = 0 if self.stage == 0 and self.width == _FLOAT else _FLOAT
        moments = self.habits.optimizer_bytes / (2 if self.habits.optimizer == "sgd" else 1)
        return self._shard * (master + moments)

    def gradients(self, made: float) -> float:
        """Once the step's last backward pass has made so many elements of them."""
        width, sum_width, trained = self.width, self._sum_width, self._sizes.trained
        is_offloaded, accumulates = self.habits.offload != "none", self.accumulates
        whole = trained if accumulates else made
        if self.stage == 3:
            return 0.0 if is_offloaded else self._shard * sum_width
        if self._sums_whole:
            return whole * width + trained * sum_width * self.stage
        # The shard's buffer comes with the first gradient that falls in it. A wider one stays even when offloading.
        shard = self._shard * (made > 0 or accumulates) * (sum_width > width or not is_offloaded)
        if self.stage == 1:  # a single pass leaves a gradient in its bucket, if it fits one
            return ((whole if accumulates else min(made, self._sizes.oversized)) + shard) * sum_width
        # Without a wider buffer each pass has its own, which is then added to the first.
        return shard * (sum_width + width * (accumulates and made > 0 and sum_width == width))

    def buckets(self, has_begun: bool) -> float:
        """Stage 3 has one for good. The others fill one while they reduce another, from a pass's first gradient."""
        if self.stage == 3:
            return self._sizes.bucket * self._sum_width
        if self._sums_whole or not has_begun:
            return 0.0
        return 2 * self._sizes.bucket * (self._sum_width if self.stage == 1 else self.width)

    def gathered(self, largest: float) -> float:
        """Fetching ahead passes its limit by up to one weight, of which `largest` is the largest nearby."""
        if self.stage < 3 or (self.ranks == 1 and self.habits.offload != "parameters"):
            return 0.0
        return min(self._sizes.live + largest, self._sizes.total) * self.width

    def reducing(self, largest: float) -> float:
        """A bucket is flattened and widened. A gradient too large for one is widened whole, beside itself."""
        width, sum_width, bucket = self.width, self._sum_width, self._sizes.bucket
        if not largest:
            return 0.0
        if self.stage < 3:
            bucket = min(bucket, round(self._shard))  # each owner's part goes on its own
        widened = sum_width * (sum_width > width)
        if self._sums_whole:
            return largest * max(widened, width * self.accumulates)
        if self.stage == 1:
            return max(largest * width * (self.accumulates or widened > 0), bucket * sum_width)
        copies = width + widened if self.stage == 2 else sum_width * (1 + 1 / self.ranks)
        return max(largest * (width + widened + sum_width / self.ranks * (self.stage == 3)), bucket * copies)

    @property
    def stepping(self) -> float:
        """Gradients and temporaries between the last backward pass and the optimizer's step."""
        sizes, shard, sum_width = self._sizes, self._shard, self._sum_width
        widened = _FLOAT * (sum_width < _FLOAT)
        held = self.gradients(sizes.trained)
        if self.stage == 0:
            return held + max(shard * widened, min(shard, _FALLBACK_BUCKET + sizes.largest_trained) * sum_width)
        if self._sums_whole or self.habits.offload != "none":
            return held + self.buckets(has_begun=False)
        # The norm is taken tensor by tensor, in float64. Then a shard is flattened and widened for the optimizer.
        if self.stage == 3:
            piece = sizes.largest_trained / self.ranks
            flat = min(shard, sizes.bucket + piece) * (sum_width + widened)
            return held + self.buckets(has_begun=False) + max(piece * _DOUBLE, flat)
        flat = shard * (sum_width + widened) * (sum_width == self.width)
        return shard * sum_width + max(min(shard, sizes.largest_trained) * _DOUBLE, flat)

    @cached_property
    def width(self) -> int:
        return WIDTHS[self.graph.dtype]

    @cached_property
    def _sum_width(self) -> float:
        return max(self.width, self.habits.gradient_bytes)

    @cached_property
    def _sizes(self) -> Sizes:
        return sizes_of(self.graph)

    @cached_property
    def _shard(self) -> float:
        return self._sizes.trained / (self.ranks if self.stage else 1)

    @cached_property
    def _sums_whole(self) -> bool:
        return self.stage <= whole_gradients_up_to(self.graph, self.habits)
