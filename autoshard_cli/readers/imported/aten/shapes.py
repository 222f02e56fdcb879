"""Views, joins, lookups and scatters."""

from collections.abc import Sequence
from math import prod
from typing import Any

from autoshard_cli.ops.call import require
from autoshard_cli.readers.imported.aten.node import Out
from autoshard_cli.readers.imported.converters import Converter, Converters
from autoshard_cli.readers.imported.lowering import indexing, slices, views
from autoshard_cli.readers.imported.lowering.constants import arange, compact, full
from autoshard_cli.readers.imported.lowering.draft import Value
from autoshard_cli.readers.imported.lowering.elementwise import (
    Operand,
    add,
    cast,
    clamp,
    multiply,
    select,
    stop_gradient,
)
from autoshard_cli.readers.imported.lowering.slices import take
from autoshard_cli.readers.imported.lowering.views import broadcast, reshape, transpose

RESHAPES = "view _unsafe_view view_as reshape reshape_as flatten unflatten squeeze unsqueeze ravel"
SAME = "alias contiguous to type_as lift_fresh"
_PAD_MODES = {"replicate": "edge", "circular": "wrap"}


def _along(dim: int, x: Value, index: Value) -> list[Value | None]:
    return [*[None] * x.axis(dim), index]


def _tensor(out: Out, value: Operand) -> Value:
    return value if isinstance(value, Value) else full(out.draft, (), value, out.dtype)


def _pad(out: Out, x: Value, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    margins = [(0, 0)] * (x.rank - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    return slices.pad(x, margins, _PAD_MODES.get(mode, mode), value or 0)


def _split(out: Out, x: Value, sections: Any, dim: int = 0) -> list[Value]:
    return slices.split(x, dim, [shape[dim] for shape, _ in out.results])


def _shuffle(is_inverse: bool) -> Converter:
    def convert(out: Out, x: Value, factor: int) -> Value:
        *lead, channels, height, width = out.shape if not is_inverse else x.shape
        rows, columns = height // factor, width // factor
        if is_inverse:
            tiles = views.move(reshape(x, (*lead, channels, rows, factor, columns, factor)), [-3, -1], [-4, -3])
        else:
            tiles = views.move(reshape(x, (*lead, channels, factor, factor, rows, columns)), [-4, -3], [-3, -1])
        return reshape(tiles, out.shape)

    return convert


SHAPES = Converters(
    {
        RESHAPES: lambda out, x, *_, **__: reshape(x, out.shape),
        f"{SAME} clone _to_copy lift_fresh_copy resolve_conj resolve_neg": lambda out, x, *_, **__: x,
        "view.dtype": lambda *_: require(False, "reading bits as another type has no rule"),
        "detach": lambda out, x: stop_gradient(x),
        "expand expand_as broadcast_to": lambda out, x, *_, **__: broadcast(x, out.shape),
        "broadcast_tensors": lambda out, parts: [broadcast(x, out.shape) for x in parts],
        "permute": lambda out, x, dims: transpose(x, dims),
        "transpose swapaxes swapdims": lambda out, x, first, second: views.swap(x, first, second),
        "t numpy_T": lambda out, x: transpose(x, range(x.rank)[::-1]),
        "mT": lambda out, x: views.swap(x),
        "movedim moveaxis": lambda out, x, old, new: views.move(
            x, *([a] if isinstance(a, int) else a for a in (old, new))
        ),
        "slice": lambda out, x, dim=0, start=None, end=None, step=1: take(x, dim, start, end, step),
        "narrow": lambda out, x, dim, start, length: take(x, dim, start, start + length or None),
        "select": lambda out, x, dim, index: slices.pick(x, dim, index),
        "split split_with_sizes unsafe_split chunk unsafe_chunk tensor_split": _split,
        "unbind": lambda out, x, dim=0: [slices.pick(x, dim, at) for at in range(len(out.results))],
        "cat concat concatenate": lambda out, parts, dim=0: slices.concat(parts, dim),
        "stack": lambda out, parts, dim=0: slices.stack(parts, dim),
        "hstack": lambda out, parts: slices.concat([views.with_rank(x, 1) for x in parts], min(1, len(out.shape) - 1)),
        "vstack": lambda out, parts: slices.concat([views.with_rank(x, 2) for x in parts], 0),
        "repeat tile": lambda out, x, counts: views.tile(x, counts),
        "repeat_interleave.self_int": lambda out, x, count, dim=None, output_size=None: views.repeat_each(
            reshape(x, [-1]) if dim is None else x, dim or 0, count
        ),
        "roll": lambda out, x, shifts, dims=(): reshape(
            slices.roll(x if dims else reshape(x, [-1]), shifts, dims or [0]), out.shape
        ),
        "pad": _pad,
        "constant_pad_nd": lambda out, x, pad, value=0: _pad(out, x, pad, value=value),
        "reflection_pad1d reflection_pad2d reflection_pad3d": lambda out, x, pad: _pad(out, x, pad, "reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": lambda out, x, pad: _pad(out, x, pad, "replicate"),
        "channel_shuffle": lambda out, x, groups: reshape(
            views.swap(reshape(x, views.with_extent(x.shape, 1, groups, -1)), 1, 2), out.shape
        ),
        "pixel_shuffle": _shuffle(False),
        "pixel_unshuffle": _shuffle(True),
        "unfold": lambda out, x, dim, size, step: views.move(
            indexing.windows(x, dim, out.shape[x.axis(dim)], size, step), [x.axis(dim) + 1], [-1]
        ),
        "embedding": lambda out, table, ids, *_: indexing.gather(table, 0, ids),
        "index_select": lambda out, x, dim, index: indexing.gather(x, dim, reshape(index, [-1])),
        "index _unsafe_index": lambda out, x, indices: indexing.index(x, indices),
        "gather": lambda out, x, dim, index, sparse_grad=False: indexing.gather_elements(x, dim, index),
        "take_along_dim": lambda out, x, index, dim: indexing.gather_elements(
            broadcast(x, views.with_extent(out.shape, x.axis(dim), x.shape[dim])), dim, broadcast(index, out.shape)
        ),
        "one_hot": lambda out, x, num_classes=-1: out.draft.add("OneHot", x, depth=out.shape[-1], dtype=out.dtype),
        "index_put _unsafe_index_put": lambda out, x, indices, values, accumulate=False: indexing.put(
            x, indices, values, accumulate
        ),
        "index_copy": lambda out, x, dim, index, source: indexing.put(x, _along(dim, x, index), source),
        "index_fill": lambda out, x, dim, index, value: indexing.put(x, _along(dim, x, index), _tensor(out, value)),
        "index_add": lambda out, x, dim, index, source, alpha=1: indexing.put(
            x, _along(dim, x, index), multiply(source, alpha), True
        ),
        "scatter": lambda out, x, dim, index, source: indexing.scatter_elements(x, dim, index, _tensor(out, source)),
        "scatter_add": lambda out, x, dim, index, source: indexing.scatter_elements(x, dim, index, source, "add"),
        "select_scatter": lambda out, x, source, dim, index: slices.overwrite(
            x, views.unsqueeze(source, x.axis(dim)), dim, index % x.shape[dim]
        ),
    }
)


@SHAPES.of("slice_scatter")
def _slice_scatter(
    out: Out, x: Value, source: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    taken = range(x.shape[dim])[start:end:step]
    return (
        indexing.put(x, _along(dim, x, arange(out.draft, len(taken), taken.start, step)), source)
        if step > 1
        else (slices.overwrite(x, source, dim, taken.start))
    )


@SHAPES.of("flip")
def _flip(out: Out, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = take(x, dim, None, None, -1)
    return x


@SHAPES.of("diagonal")
def _diagonal(out: Out, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    planes = views.move(x, [dim1, dim2], [-2, -1])
    rows, columns = (arange(out.draft, out.shape[-1], max(start, 0)) for start in (-offset, offset))
    return indexing.index(planes, [*[None] * (x.rank - 2), rows, columns])


@SHAPES.of("masked_scatter")
def _masked_scatter(out: Out, x: Value, mask: Value, source: Value) -> Value:
    """Whole rows are looked up where the mask is the same all along them, as when images take the place of tokens."""
    mask = views.with_rank(compact(mask), len(out.shape))
    width = out.shape[-1] if mask.shape[-1] == 1 and source.size % out.shape[-1] == 0 else 1
    chosen = broadcast(mask, (*out.shape[:-1], out.shape[-1] // width))
    counts = views.sparingly("CumSum", cast(reshape(chosen, [-1]), "int64"), axis=0)
    places = reshape(clamp(add(counts, -1), 0, None), chosen.shape)
    return select(mask, reshape(indexing.gather(reshape(source, (-1, width)), 0, places), out.shape), x, out.dtype)


@SHAPES.of("meshgrid")
def _meshgrid(out: Out, vectors: Sequence[Value], indexing: str = "ij") -> list[Value]:
    axes = [1, 0, *range(2, len(vectors))] if indexing == "xy" and len(vectors) > 1 else range(len(vectors))
    return [broadcast(views.along(x, axis, len(vectors)), out.shape) for x, axis in zip(vectors, axes, strict=True)]


@SHAPES.of("as_strided")
def _as_strided(out: Out, x: Value, size: Sequence[int], stride: Sequence[int], storage_offset: Any = None) -> Value:
    """Decompositions use it to restate the strides of a tensor whose shape stays the same."""
    steps = [(extent, step) for extent, step in zip(size, stride, strict=True) if extent > 1]
    is_dense = all(step == prod(extent for extent, _ in steps[at + 1 :]) for at, (_, step) in enumerate(steps))
    is_dense = is_dense and x.type != "Transpose"
    require(is_dense and not storage_offset and tuple(size) == x.shape, "only a view of the same shape has a rule")
    return x
