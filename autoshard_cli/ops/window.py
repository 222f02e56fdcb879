"""Sliding windows over the spatial dimensions of [batch, channels, ...], for convolutions and pools.

A dimension can be cut when its extent is the output's times the stride. Every slice then starts on a window, and needs
the same halo from its neighbours.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from autoshard_cli.ops.arrays import Steps
from autoshard_cli.ops.attributes import listed
from autoshard_cli.ops.call import ExchangeSpec, require, words
from autoshard_cli.ops.kernel import Array, Share
from autoshard_cli.ops.slicing import pad


class Window(NamedTuple):
    name: str
    extent: int
    taps: int
    dilation: int
    stride: int
    before: int
    after: int
    rounds_up: bool = False

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        room = self.extent + self.before + self.after - self.span
        if self.rounds_up:  # but no window starts in the trailing padding
            return min(-(-room // self.stride) + 1, -(-(self.extent + self.before) // self.stride))
        return room // self.stride + 1

    @property
    def is_cuttable(self) -> bool:
        return self.extent == self.outputs * self.stride

    @property
    def halo(self) -> tuple[int, int]:
        """How far the first and the last window reach past the ends."""
        return self.before, max(0, (self.outputs - 1) * self.stride + self.span - self.before - self.extent)

    @property
    def exchanges(self) -> bool:
        return self.is_cuttable and any(self.halo)

    @property
    def source(self) -> str:
        """The input's dimension in the notation."""
        if not self.is_cuttable:
            return f"{self.name}_in!"
        return self.target if self.stride == 1 else f"({self.target} {self.name}_stride!)"

    @property
    def target(self) -> str:
        return self.name + ("~" if self.exchanges else "" if self.is_cuttable else "!")


def per_axis(name: str, value: Any, count: int) -> list[int]:
    """One value for each spatial dimension, from one for all or from a list that may begin with batch and channels."""
    values = listed(value)
    values = values * count if len(values) == 1 else values[2:] if len(values) == count + 2 else values
    require(len(values) == count, f"the attribute {name!r} needs 1 or {count} values, not {value}")
    return values


def margins(attrs: Mapping[str, Any], count: int) -> list[tuple[int, int]]:
    """The explicit padding before and after each spatial dimension."""
    values = listed(attrs["pad"])
    require(len(values) in (1, count, 2 * count), f"the attribute 'pad' needs 1, {count} or {2 * count} values")
    require(attrs["pad_mode"] == "pad" or not any(values), "the attribute 'pad' needs pad_mode: pad")
    values = [value for value in values for _ in range(2 * count // len(values))]
    return list(zip(values[::2], values[1::2], strict=True))


def windows(space: Sequence[int], taps: Sequence[int], attrs: Mapping[str, Any]) -> list[Window]:
    count, stride_name = len(space), "strides" if "strides" in attrs else "stride"
    strides = per_axis(stride_name, attrs[stride_name], count)
    dilations = per_axis("dilation", attrs.get("dilation", 1), count)
    found = []
    for at, (before, after) in enumerate(margins(attrs, count)):
        extent, stride = space[at], strides[at]
        if attrs["pad_mode"] == "same":
            total = max(0, (taps[at] - 1) * dilations[at] - (extent - 1) % stride)
            before, after = total // 2, total - total // 2
        name = "zhw"[at - count]
        window = Window(name, extent, taps[at], dilations[at], stride, before, after, attrs.get("ceil_mode", False))
        require(window.outputs > 0, f"a window of {window.span} does not fit dimension {at + 2}, of extent {extent}")
        found.append(window)
    return found


def rule_terms(leading: Sequence[str], space: Sequence[Window]) -> dict[str, Any]:
    """The sizes, halo exchanges and least slices of a rule whose input is `leading` and then `space`."""
    exchanges = []
    for at, window in enumerate(space):
        if window.exchanges:
            face = words(leading, (other.source for other in space if other is not window))
            exchanges.append(ExchangeSpec("NeighborExchange", window.name, face, dim=at + 2, halo=window.halo))
    sizes = {each.name: each.outputs for each in space} | {f"{each.name}_stride": each.stride for each in space}
    least = {each.name: min(each.outputs, -(-max(each.halo) // each.stride)) for each in space if each.exchanges}
    return {"sizes": sizes, "exchanges": exchanges, "least": least}


def widen(x: Array, space: Sequence[Window], fill: float) -> Steps:
    """`x` with all that its windows cover. A later exchange carries the earlier halos, and so the corners."""
    for window in space:
        if window.exchanges:
            x = yield Share(x, fill=fill)
    for axis, window in enumerate(space, 2):
        if not window.exchanges:
            x = pad(x, axis, *window.halo, fill)
    return x


def tap_views(x: Array, space: Sequence[Window], outputs: Sequence[int]) -> list[Array]:
    """For each tap of the window in row-major order, what it reads from a widened `x` at every output."""
    reads = [
        [slice(at, at + (count - 1) * each.stride + 1, each.stride) for at in range(0, each.span, each.dilation)]
        for each, count in zip(space, outputs, strict=True)
    ]
    return [x[(slice(None), slice(None), *tap)] for tap in product(*reads)]
