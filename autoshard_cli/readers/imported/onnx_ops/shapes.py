"""Shapes, views, joins, lookups and scatters. A sequence of tensors is a Python list."""

from math import prod

from autoshard_cli.ops.call import require
from autoshard_cli.readers.imported.converters import Converters
from autoshard_cli.readers.imported.lowering import indexing, slices, views
from autoshard_cli.readers.imported.lowering.constants import arange, constant, listed
from autoshard_cli.readers.imported.lowering.draft import Value
from autoshard_cli.readers.imported.lowering.elementwise import cast
from autoshard_cli.readers.imported.lowering.views import reshape, transpose, with_extent
from autoshard_cli.readers.imported.onnx_ops.needed import MASKED_WRITE
from autoshard_cli.readers.imported.onnx_ops.node import OnnxNode

SHAPES = Converters(
    {
        "Identity": lambda node, x: [x],
        "Shape": lambda node, x: constant(node.draft, x.shape[node.get("start") : node.get("end")], "int64"),
        "Size": lambda node, x: constant(node.draft, x.size, "int64"),
        "Flatten": lambda node, x: reshape(
            x, (prod(x.shape[: node.get("axis", 1)]), prod(x.shape[node.get("axis", 1) :]))
        ),
        "Unsqueeze": lambda node, x, axes=None: views.unsqueeze(x, *node.numbers("axes", axes)),
        "Transpose": lambda node, x: transpose(x, node.get("perm") or range(x.rank)[::-1]),
        "Expand": lambda node, x, shape: views.broadcast(x, views.common_shape(x.shape, tuple(listed(shape, "shape")))),
        "Tile": lambda node, x, counts: views.tile(x, listed(counts, "repeats")),
        "Concat": lambda node, *parts: slices.concat(parts, node.attrs["axis"]),
        "Gather": lambda node, x, indices: indexing.gather(x, node.get("axis", 0), indices),
        "GatherElements": lambda node, x, indices: indexing.gather_elements(x, node.get("axis", 0), indices),
        "ScatterElements Scatter": lambda node, x, indices, updates: indexing.scatter_elements(
            x, node.get("axis", 0), indices, updates, node.get("reduction", "none")
        ),
        MASKED_WRITE: lambda node, x, mask, value: indexing.put(x, [cast(mask, "bool")], reshape(value, ())),
        "SequenceConstruct": lambda node, *parts: [list(parts)],
        "SequenceEmpty": lambda node: [[]],
        "SequenceAt": lambda node, parts, at: parts[listed(at, "position")[0]],
        "SequenceLength": lambda node, parts: constant(node.draft, len(parts), "int64"),
        "ConcatFromSequence": lambda node, parts: (slices.stack if node.get("new_axis") else slices.concat)(
            parts, node.attrs["axis"]
        ),
    }
)


@SHAPES.of("Reshape")
def _reshape(node: OnnxNode, x: Value, shape: Value) -> Value:
    copies = not node.get("allowzero")
    return reshape(x, [x.shape[at] if copies and not n else n for at, n in enumerate(listed(shape, "shape"))])


@SHAPES.of("Squeeze")
def _squeeze(node: OnnxNode, x: Value, given: Value | None = None) -> Value:
    axes = [x.axis(axis) for axis in node.numbers("axes", given)]
    return reshape(x, [n for at, n in enumerate(x.shape) if (at not in axes if axes else n != 1)])


@SHAPES.of("Slice")
def _slice(node: OnnxNode, x: Value, *given: Value | None) -> Value:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (node.numbers(*pair) for pair in zip(names, [*given, *[None] * 4], strict=False))
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        x = slices.take(x, axis, max(start, -x.shape[axis]), end, step)
    return x


def _even_parts(extent: int, size: int) -> list[int]:
    require(size > 0 and extent // size <= 4096, f"cannot split an extent of {extent} into parts of {size}")
    return [min(size, extent - start) for start in range(0, extent, size)]


@SHAPES.of("Split")
def _split(node: OnnxNode, x: Value, sizes: Value | None = None) -> list[Value]:
    axis = node.get("axis", 0)
    return slices.split(
        x, axis, node.numbers("split", sizes) or _even_parts(x.shape[axis], -(-x.shape[axis] // node.outputs))
    )


@SHAPES.of("SplitToSequence")
def _split_to_sequence(node: OnnxNode, x: Value, sizes: Value | None = None) -> list[list[Value]]:
    axis = x.axis(node.get("axis", 0))
    extents = (
        listed(sizes, "split") if sizes and sizes.rank else _even_parts(x.shape[axis], node.number("split", sizes, 1))
    )
    parts = slices.split(x, axis, extents)
    return [parts if sizes or node.get("keepdims", 1) else [reshape(p, with_extent(p.shape, axis)) for p in parts]]


@SHAPES.of("SequenceInsert")
def _insert(node: OnnxNode, parts: list[Value], x: Value, position: Value | None = None) -> list[list[Value]]:
    at = node.number("position", position, len(parts))
    return [[*parts[:at], x, *parts[at:]]]


@SHAPES.of("Pad")
def _pad(
    node: OnnxNode, x: Value, pads: Value | None = None, value: Value | None = None, axes: Value | None = None
) -> Value:
    counts, padded = node.numbers("pads", pads), node.numbers("axes", axes) or range(x.rank)
    margins = {x.axis(axis): (counts[at], counts[at + len(padded)]) for at, axis in enumerate(padded)}
    all_margins = [margins.get(axis, (0, 0)) for axis in range(x.rank)]
    return slices.pad(x, all_margins, node.get("mode", "constant"), node.number("value", value, 0))


def _coordinates(indices: Value) -> list[Value]:
    return [slices.pick(indices, -1, at) for at in range(indices.shape[-1])]


@SHAPES.of("GatherND")
def _gather_nd(node: OnnxNode, x: Value, indices: Value) -> Value:
    shared = range(node.get("batch_dims", 0))
    counters = [views.along(arange(node.draft, x.shape[axis]), axis, indices.rank - 1) for axis in shared]
    return indexing.index(x, [*counters, *_coordinates(indices)])


@SHAPES.of("ScatterND")
def _scatter_nd(node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    reduction = node.get("reduction", "none")
    require(reduction in ("none", "add"), f"the reduction {reduction!r} has no rule")
    return indexing.put(x, _coordinates(indices), updates, reduction == "add")


@SHAPES.of("OneHot")
def _one_hot(node: OnnxNode, indices: Value, depth: Value, values: Value) -> Value:
    off, on = listed(values, "values")
    return node.draft.add(
        "OneHot", cast(indices, "int64"), depth=int(listed(depth, "depth")[0]), axis=node.get("axis", -1),
        on_value=on, off_value=off, dtype=values.dtype,
    )  # fmt: skip


@SHAPES.of("DepthToSpace")
def _depth_to_space(node: OnnxNode, x: Value) -> Value:
    (batch, _, height, width), size = x.shape, node.attrs["blocksize"]
    if node.get("mode", "DCR") == "DCR":
        tiles = transpose(reshape(x, (batch, size, size, -1, height, width)), [0, 3, 4, 1, 5, 2])
    else:
        tiles = transpose(reshape(x, (batch, -1, size, size, height, width)), [0, 1, 4, 2, 5, 3])
    return reshape(tiles, (batch, -1, height * size, width * size))


@SHAPES.of("SpaceToDepth")
def _space_to_depth(node: OnnxNode, x: Value) -> Value:
    (batch, channels, height, width), size = x.shape, node.attrs["blocksize"]
    tiles = reshape(x, (batch, channels, height // size, size, width // size, size))
    perm = [0, 3, 5, 1, 2, 4] if node.get("mode", "DCR") == "DCR" else [0, 1, 3, 5, 2, 4]
    return reshape(transpose(tiles, perm), (batch, -1, height // size, width // size))
