"""Read a Hugging Face config.json: build its family's graph, or trace transformers' own model."""

from collections.abc import Mapping, Sequence
from math import lcm
from pathlib import Path

from msgspec.structs import replace

from autoshard_cli.errors import InputError, Location, Tell
from autoshard_cli.graph.builder import GraphBuilder
from autoshard_cli.graph.model import Graph, Occasion
from autoshard_cli.models.transformer import build, top_scope
from autoshard_cli.readers import limits
from autoshard_cli.readers.document import Document
from autoshard_cli.readers.expressions import refuse_zeros
from autoshard_cli.readers.hugging_face.describe import describe, is_built_in

DEFAULT_DTYPE = "bfloat16"
_LEAST_BATCH = 64
_LEAST_SAMPLES = 4  # for each device, so that a pipeline has four microbatches for each of its stages


def default_batch(device_counts: Sequence[int]) -> int:
    """A power of two for each device of the largest count. The other counts divide it, if that costs little."""
    batch = _LEAST_SAMPLES * max(device_counts, default=1)
    while batch < _LEAST_BATCH:
        batch *= 2
    common = lcm(batch, *device_counts)
    return common if common <= 4 * batch else batch


def read_config(
    document: Document,
    dims: Mapping[str, int],
    dtype: str | None,
    occasion: Occasion,
    tell: Tell | None = None,
) -> Graph:
    batch, dtype = default_batch(occasion.devices), dtype or occasion.dtype or DEFAULT_DTYPE
    if not is_built_in(document.data):
        from autoshard_cli.readers.hugging_face.tracing import trace_config

        refuse_zeros(dims)
        planned = {name: size for name, size in occasion.dims.items() if name in ("batch", "seq", "images")}
        return trace_config(document, {**planned, **dims}, dtype, batch, tell)
    stem, place = Path(document.file).stem, Location(document.file)
    builder = GraphBuilder(document.data["model_type"] if stem in ("config", "<stdin>") else stem, dtype)
    try:
        found = describe(document, dims, occasion.dims, batch)
        graph = build(found.model, top_scope(found.model, builder, found.dims, place, found.plain_rope))
        for shape in {tensor.shape for tensor in graph.tensors.values()}:
            limits.check_shape(shape)
    except InputError as error:
        raise InputError.of(replace(each, where=each.where or place) for each in error.problems) from None
    return replace(graph, config=document.data, notes=tuple(found.notes))
