"""Convolutions, pools, resizing and the norms of [batch, channels, ...]."""

from collections.abc import Sequence
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from autoshard_cli.ops.call import require
from autoshard_cli.readers.imported.lowering.constants import arange, emit, full, number
from autoshard_cli.readers.imported.lowering.draft import Value
from autoshard_cli.readers.imported.lowering.elementwise import add, binary, multiply, reduce, select, unary
from autoshard_cli.readers.imported.lowering.indexing import put, windows
from autoshard_cli.readers.imported.lowering.products import einsum
from autoshard_cli.readers.imported.lowering.slices import pad
from autoshard_cli.readers.imported.lowering.views import along, move, reshape, sparingly, unsqueeze, with_extent


class Sliding(Struct, frozen=True):
    """One entry for each spatial dimension."""

    strides: Sequence[int]
    margins: Sequence[tuple[int, int]]
    dilations: Sequence[int]

    def flat_margins(self) -> list[int]:
        return [count for pair in self.margins for count in pair]

    def lifted(self) -> "Sliding":
        """With a first dimension of extent 1."""
        return Sliding([1, *self.strides], [(0, 0), *self.margins], [1, *self.dilations])


def convolve(x: Value, weight: Value, bias: Value | None, sliding: Sliding, groups: int) -> Value:
    margins = sliding.flat_margins()
    if x.type == "Pad" and not x.attrs["value"] and not any(map(any, x.attrs["paddings"][:2])):
        extra = [count for pair in x.attrs["paddings"][2:] for count in pair]
        x, margins = x.inputs[0], [own + more for own, more in zip(margins, extra, strict=True)]
    require(3 <= x.rank <= 5, f"a convolution of {x.rank - 2} dimensions has no rule")
    return x.draft.add(
        f"Conv{x.rank - 2}D", x, weight, *filter(None, [bias]),
        stride=list(sliding.strides), dilation=list(sliding.dilations), group=groups, pad_mode="pad", pad=margins,
    )  # fmt: skip


def convolve_transposed(
    x: Value, weight: Value, bias: Value | None, sliding: Sliding, groups: int, extra: Sequence[int]
) -> Value:
    """`extra` is the output's padding."""
    if x.rank == 3:
        y = convolve_transposed(unsqueeze(x, 2), unsqueeze(weight, 2), bias, sliding.lifted(), groups, [0, *extra])
        return reshape(y, with_extent(y.shape, 2))
    if x.rank == 5:
        is_plain = groups == max(sliding.dilations) == 1 and not any([*sliding.flat_margins(), *extra])
        require(
            is_plain and tuple(sliding.strides) == weight.shape[2:],
            "in 3 dimensions, only disjoint windows have a rule",
        )
        y = einsum("ncdhw,coijk->nodihjwk", [x, weight])
        y = reshape(y, (*y.shape[:2], *(prod(y.shape[axis : axis + 2]) for axis in (2, 4, 6))))
        return add(y, along(bias, 1, 5)) if bias else y
    return x.draft.add(
        "Conv2DTranspose", x, weight, *filter(None, [bias]), stride=list(sliding.strides), group=groups,
        dilation=list(sliding.dilations), pad_mode="pad", pad=sliding.flat_margins(), output_padding=list(extra),
    )  # fmt: skip


def pool(type_name: str, x: Value, taps: Sequence[int], sliding: Sliding, rounds_up: bool, **attrs: bool) -> Value:
    """Over the last dimensions. The library's pools have two, and a pool of three is two of them in turn."""
    require(max(sliding.dilations) == 1, "a dilated pool has no rule")
    lead = x.shape[: -len(taps)]
    if len(taps) == 1:
        y = pool(type_name, unsqueeze(x, -2), [1, *taps], sliding.lifted(), rounds_up, **attrs)
        return reshape(y, lead + y.shape[-1:])
    if len(taps) == 3:
        planes = Sliding(sliding.strides[1:], sliding.margins[1:], [1, 1])
        x = pool(type_name, x, taps[1:], planes, rounds_up, **attrs)
        depth = Sliding([sliding.strides[0], 1], [sliding.margins[0], (0, 0)], [1, 1])
        y = pool(type_name, reshape(x, (*x.shape[:-2], -1)), [taps[0], 1], depth, rounds_up, **attrs)
        return reshape(y, y.shape[:-1] + x.shape[-2:])
    y = emit(
        type_name, reshape(x, (*(lead or (1,))[:1], -1, *x.shape[-2:])), kernel_size=list(taps), ceil_mode=rounds_up,
        strides=list(sliding.strides), pad_mode="pad", pad=sliding.flat_margins(), **attrs,
    )  # fmt: skip
    return reshape(y, lead + y.shape[2:])


def pool_to(type_name: str, x: Value, extents: Sequence[int]) -> Value:
    """Adaptive pooling of the last dimensions."""
    axes = range(x.rank - len(extents), x.rank)
    if set(extents) == {1}:
        return reduce("ReduceMean" if type_name == "AvgPool" else "ReduceMax", x, axes, True)
    if all(x.shape[axis] % extent == 0 for axis, extent in zip(axes, extents, strict=True)):
        taps = [x.shape[axis] // extent for axis, extent in zip(axes, extents, strict=True)]
        sliding = Sliding(taps, [(0, 0)] * len(taps), [1] * len(taps))
        return pool(type_name, x, taps, sliding, False) if max(taps) > 1 else x
    require(type_name == "AvgPool", "adaptive max pooling with unequal bins has no rule")
    for axis, extent in zip(axes, extents, strict=True):
        x = sparingly("Resample", x, axis=axis, size=extent, mode="area")
    return x


def patches(x: Value, taps: Sequence[int], sliding: Sliding) -> Value:
    """[..., channels, *space] as [..., channels * taps, windows]."""
    first = x.rank - len(taps)
    x = pad(x, [*[(0, 0)] * first, *sliding.margins])
    for at in reversed(range(len(taps))):
        stride, dilation = sliding.strides[at], sliding.dilations[at]
        count = (x.shape[first + at] - dilation * (taps[at] - 1) - 1) // stride + 1
        x = windows(x, first + at, count, taps[at], stride, dilation)
    x = move(x, range(first + 1, x.rank, 2), range(first, first + len(taps)))
    return reshape(x, (*x.shape[: first - 1], x.shape[first - 1] * prod(taps), -1))


def sum_patches(x: Value, space: Sequence[int], taps: Sequence[int], sliding: Sliding) -> Value:
    """The adjoint of `patches`, for an image of the extents `space`."""
    padded = [extent + sum(margin) for extent, margin in zip(space, sliding.margins, strict=True)]
    numbered = reshape(arange(x.draft, prod(padded)), (1, *padded))
    places = reshape(patches(numbered, taps, replace(sliding, margins=[(0, 0)] * len(taps))), [-1])
    lead = (*x.shape[:-2], x.shape[-2] // prod(taps))
    blank = full(x.draft, (*lead, prod(padded)), 0, x.dtype)
    image = put(blank, [*[None] * len(lead), places], reshape(x, (*lead, -1)), True)
    crops = [(-before, -after) for before, after in sliding.margins]
    return pad(reshape(image, (*lead, *padded)), [(0, 0)] * len(lead) + crops)


def resample(x: Value, axis: int, size: int, mode: str, start: float, step: float, cubic: float = -0.75) -> Value:
    """Output i lies at `start + i * step` in the input. The mode "floor" takes the element at or before it."""
    count, rest = divmod(size, x.shape[axis])
    if (rest, count, start, step) == (0, 1, 0, 1):
        return x
    if mode == "floor" and not rest and abs(step * count - 1) < 1e-9 and -1e-9 < start < step - 1e-9:
        return x if count == 1 else emit("RepeatElements", x, rep=count, axis=axis)
    return sparingly("Resample", x, axis=axis, size=size, mode=mode, start=start, step=step, cubic_coefficient=cubic)


def _gain_and_bias(x: Value, gain: Value | None, bias: Value | None) -> list[Value]:
    return [each or full(x.draft, x.shape[1:2], neutral, x.dtype) for each, neutral in ((gain, 1), (bias, 0))]


def batch_norm(
    x: Value,
    gain: Value | None,
    bias: Value | None,
    moving: Sequence[Value],
    is_training: bool,
    epsilon: float,
    momentum: float,
) -> Value:
    vectors = _gain_and_bias(x, gain, bias) + ([] if is_training else list(moving))
    return x.draft.add("BatchNorm", x, *vectors, is_training=is_training, epsilon=epsilon, momentum=momentum)


def group_norm(x: Value, groups: int, gain: Value | None, bias: Value | None, epsilon: float) -> Value:
    if x.type == "Reshape" and x.shape[1] == groups and (number(gain or 1), number(bias or 0)) == (1, 0):
        source = x.inputs[0]  # ONNX exporters spell it as an instance norm of the groups
        if source.rank > 1 and source.shape[0] == x.shape[0] and source.shape[1] % groups == 0:
            return reshape(x.draft.add("GroupNorm", source, num_groups=groups, epsilon=epsilon), x.shape)
    vectors = _gain_and_bias(x, gain, bias) if gain or bias else []
    return x.draft.add("GroupNorm", x, *vectors, num_groups=groups, epsilon=epsilon)


def local_response_norm(x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    squares = reshape(unary("Square", x), (x.shape[0], 1, x.shape[1], -1))
    sliding = Sliding([1, 1], [((size - 1) // 2, size // 2), (0, 0)], [1, 1])
    mean = reshape(pool("AvgPool", squares, [size, 1], sliding, False, count_include_pad=True), x.shape)
    return multiply(x, binary("Pow", add(multiply(mean, alpha), bias), -beta))


def leaky(x: Value, slope: Value) -> Value:
    """PReLU, whose slope broadcasts against `x`."""
    if slope.size == 1 or (x.rank > 1 and slope.size == x.shape[1] == ((1,) * x.rank + slope.shape)[1 - x.rank]):
        return x.draft.add("PReLU", x, reshape(slope, [-1]))
    return select(binary("Greater", x, 0), x, multiply(x, slope), x.dtype)
