"""How long each part of a model takes in one step of an engine. Every count may be an array."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.cost.kernels import Kernels, Size
from autoshard_cli.cost.links import Links, Price
from autoshard_cli.ops.dtypes import WIDTHS
from autoshard_cli.serving.engine import EngineConstants
from autoshard_cli.serving.work import Lookback, PartWork, Product, StageWork
from autoshard_cli.sharding.layout import Floats, Matrix

_BEST_EFFICIENCY = 0.85  # of peak, that a product reaches when it is timed alone
_CAST_BYTES = 5  # for each element: read for its scale, read again, and written in 8 bits
_SORTING_KERNELS = 4  # that put a step's tokens in the order of their experts
_SCAN_EFFICIENCY = 0.1  # of the matrix units' rate: a chunked scan is many small products
_SAMPLING_PASSES = 4  # over the logits, in float32


class EngineStep(NamedTuple):
    """On the busiest data-parallel rank."""

    decoding: Floats  # requests that get one token
    prompt_tokens: Floats | None
    mean_tokens: Floats  # over all the ranks, whose tokens meet at the experts
    input_tokens: Size  # of a request
    output_tokens: Size


class StepTime:
    def __init__(self, topology: Topology, engine: EngineConstants) -> None:
        tuning, sustained = topology.tuning, topology.tuning.matmul_efficiency
        self.engine = engine
        self.kernels = Kernels(
            topology.device,
            replace(
                tuning,
                kernel_seconds=tuning.kernel_seconds * engine.launch_share,
                matmul_efficiency=min(sustained * engine.product_speed, max(sustained, _BEST_EFFICIENCY)),
            ),
        )
        self._links = Links(replace(topology, tuning=replace(tuning, collective_seconds=0)))
        self._has_float8 = "float8" in topology.device.flops

    def parts(self, work: StageWork, step: EngineStep) -> Floats:
        """[part, case]"""
        tokens = step.decoding if step.prompt_tokens is None else step.decoding + step.prompt_tokens
        seconds = [self._part(work, part, step, tokens) for part in work.parts[:-1]]
        # Only a request's last token goes through the head.
        sampled = step.decoding + (step.prompt_tokens is not None)
        logits = sampled * work.model.architecture.vocab * WIDTHS["float32"]
        head = self._part(work, work.parts[-1], step, sampled) + self.kernels.elementwise(_SAMPLING_PASSES * logits)
        return np.array([*seconds, head])

    def send(self, work: StageWork, stages: int, tokens: Floats) -> Floats:
        """The hidden states and the residual, to the next stage. Each device of a `tp` group sends its share."""
        size = tokens * 2 * work.model.architecture.hidden * WIDTHS[work.model.dtype] / work.stage.tp
        seconds: Floats = self._price((stages, work.stage.devices), 1).seconds("NeighborExchange", size)
        return seconds

    def _price(self, matrix: Matrix, axes: int, copies: int = 1) -> Price:
        price = self._links.price(matrix, np.array([axes]), copies)
        share = self.engine.latency_share
        return price._replace(table=price.table * np.array([[share], [np.sqrt(share)], [1]]))

    def _part(self, work: StageWork, part: PartWork, step: EngineStep, tokens: Floats) -> Floats:
        kernels = self.kernels
        moved = tokens * part.moved_bytes + 2 * step.decoding * part.state_bytes
        seconds: Floats = part.small_kernels * kernels.tuning.kernel_seconds + moved / kernels.bandwidth
        if part.state_flops and step.prompt_tokens is not None:
            seconds = seconds + step.prompt_tokens * part.state_flops / (kernels.rate("bfloat16") * _SCAN_EFFICIENCY)
        rows, reached = tokens, tokens
        if experts := part.experts:
            routed = np.maximum(step.mean_tokens * work.stage.attention_dp, 1)
            rows = np.maximum(routed * experts.top_k / work.stage.ep, 1)
            reached = 1 - (1 - experts.top_k / experts.count) ** routed  # the share of experts that get any token
            seconds = seconds + _SORTING_KERNELS * kernels.tuning.kernel_seconds
            seconds = seconds + rows * part.routed_bytes / kernels.bandwidth
        for product in part.products.values():
            seconds = seconds + self._product(work, product, rows if product.experts else tokens, reached)
        if part.lookback:
            seconds = seconds + self._attention(part.lookback, step, work.model.dtype)
        for each, count in part.collectives.items():
            if each.axes:
                copies = part.experts.top_k if part.experts and each.kind == "AllToAll" else 1
                size = each.bytes * (step.mean_tokens if each.routed else tokens)
                seconds = seconds + count * self._price(work.layout.matrix, each.axes, copies).seconds(each.kind, size)
        return seconds

    def _product(self, work: StageWork, product: Product, rows: Floats, reached: Floats) -> Floats:
        """Other formats than fp8 are widened as they are read, so they save traffic but no arithmetic."""
        in_float8 = product.width is not None and work.model.format == "fp8" and self._has_float8
        shape = product.columns, product.depth, "float8" if in_float8 else work.model.dtype, product.width
        cast = self.kernels.elementwise(rows * (product.depth * _CAST_BYTES)) if in_float8 else 0.0
        if not product.experts:
            return cast + self.kernels.product(rows, *shape)
        read = product.experts * reached
        if work.stage.ep > 1:  # all wait for the device whose experts happen to be reached most
            spread = np.sqrt(2 * np.log(work.stage.ep) * read * (1 - reached))
            read = np.minimum(read + spread, product.experts)
        return cast + self.kernels.expert_product(np.maximum(rows, read), read, *shape)

    def _attention(self, lookback: Lookback, step: EngineStep, dtype: str) -> Floats:
        inputs, length = step.input_tokens, step.input_tokens + step.output_tokens
        keys = (_keys_seen(lookback, length) - _keys_seen(lookback, inputs)) / step.output_tokens
        seconds = self.kernels.decode_attention(step.decoding, keys, lookback.key_bytes, lookback.key_flops)
        if step.prompt_tokens is None:
            return seconds
        rows, keys = step.prompt_tokens * lookback.heads, _keys_seen(lookback, inputs) / inputs
        moved = 2 * rows * lookback.head_dim * WIDTHS[dtype] + (step.prompt_tokens + keys) * lookback.key_bytes
        return seconds + self.kernels.attention(rows, keys, lookback.head_dim, moved, dtype)


def _keys_seen(lookback: Lookback, tokens: Size) -> Size:
    """By so many first tokens of a request, together."""
    if lookback.chunk:
        return tokens // lookback.chunk * lookback.chunk**2 / 2 + (tokens % lookback.chunk) ** 2 / 2
    beyond = np.maximum(tokens - lookback.window, 0) if lookback.window else 0
    return (tokens**2 - beyond**2) / 2
