"""Convolutions over [batch, channels, ...], with an optional bias."""

from collections.abc import Sequence

from autoshard_cli.ops.arrays import Steps, along, at_axis, once
from autoshard_cli.ops.attributes import COUNT, COUNTS, NATURALS, SHAPE, Kind, choice
from autoshard_cli.ops.call import Call, require, words
from autoshard_cli.ops.kernel import Array, Shard, np
from autoshard_cli.ops.registry import Example, Family, define, on
from autoshard_cli.ops.rule import OTHER_OPERAND, Rule
from autoshard_cli.ops.window import Window, margins, per_axis, rule_terms, tap_views, widen, windows


def _channels(call: Call, rank: int, transposed: bool) -> tuple[str, str, str]:
    """The input's and the output's channels in the notation, and the bias if there is one."""
    x, weight = call.shapes[:2]
    require(len(x) == len(weight) == rank, f"the input and the weight need {rank} dimensions")
    groups, taps, filters = call.attrs["group"], call.attrs["kernel_size"], call.attrs["out_channel"]
    require(x[1] % groups == weight[0] % groups == 0, f"{groups} groups do not divide the channels")
    is_consistent = taps is None or per_axis("kernel_size", taps, rank - 2) == list(weight[2:])
    require(is_consistent, f"kernel_size is {taps}, but the weight has shape {list(weight)}")
    allowed = (None, weight[0], weight[1] * groups) if transposed else (None, weight[0])
    require(filters in allowed, f"out_channel is {filters}, but the weight has shape {list(weight)}")
    inward, outward = ("ci+", "co") if groups == 1 else ("(g ci+)", "(g co)")
    return inward, outward, f", {outward}" * (len(call.shapes) - 2)


def _convolve(shard: Shard, x: Array, weight: Array, bias: Array, space: Sequence[Window]) -> Array:
    """`x` is widened, and `weight` is [groups * outputs, inputs, ...]."""
    shape, groups = shard.output_shape, x.shape[1] // weight.shape[1]
    columns = np.concatenate([np.expand_dims(view, 2) for view in tap_views(x, space, shape[2:])], axis=2)
    filters = np.reshape(weight, (groups, shard.size("co"), -1))
    y = np.reshape(np.matmul(filters, np.reshape(columns, (shape[0], groups, filters.shape[2], -1))), shape)
    return y if bias is None else y + along(once(shard, "ci", bias), 1, len(shape))


def _conv_rule(call: Call, rank: int) -> Rule:
    inward, outward, bias = _channels(call, rank, transposed=False)
    space = windows(call.shapes[0][2:], call.shapes[1][2:], call.attrs)
    source, target = words(each.source for each in space), words(each.target for each in space)
    taps = words(f"k{each.name}!" for each in space)
    terms = rule_terms(["n", inward], space)
    terms["sizes"]["g"] = call.attrs["group"]
    return call.rule(
        f"n {inward} {source}, {outward} ci {taps}{bias} -> n {outward} {target}",
        flops=2,
        flops_over=f"n {inward} co {target} {taps}",
        saved=OTHER_OPERAND,
        **terms,
    )


def _conv_kernel(shard: Shard, x: Array, weight: Array, bias: Array = None) -> Steps:
    space = windows(shard.rule.shape(shard.rule.inputs[0])[2:], weight.shape[2:], shard.attrs)
    return _convolve(shard, (yield from widen(x, space, 0.0)), weight, bias, space)


def _transposed_space(call: Call) -> list[int]:
    if call.attrs["input_size"]:
        return per_axis("input_size", call.attrs["input_size"], 2)
    strides, dilations, extra = (
        per_axis(name, call.attrs[name], 2) for name in ("stride", "dilation", "output_padding")
    )
    x, taps, paddings = call.shapes[0][2:], call.shapes[1][2:], margins(call.attrs, 2)
    if call.attrs["pad_mode"] == "same":
        return [x[at] * strides[at] for at in range(2)]
    return [
        (x[at] - 1) * strides[at] + (taps[at] - 1) * dilations[at] + 1 - sum(paddings[at]) + extra[at]
        for at in range(2)
    ]


def _transposed(call: Call) -> Rule:
    inward, outward, bias = _channels(call, 4, transposed=True)
    height, width = target = _transposed_space(call)
    forward = [each.outputs for each in windows(target, call.shapes[1][2:], call.attrs)]
    require(min(target) > 0 and forward == list(call.shapes[0][2:]), f"no convolution of {target} gives this input")
    return call.rule(
        f"n {inward} h_in! w_in!, {inward} co kh! kw!{bias} -> n {outward} h! w!",
        sizes={"g": call.attrs["group"], "h": height, "w": width},
        flops=2,
        flops_over=f"n {inward} co h_in w_in kh kw",
        saved=OTHER_OPERAND,
    )


def _transposed_kernel(shard: Shard, x: Array, weight: Array, bias: Array = None) -> Array:
    """A convolution, with the filters turned round, of the input spread out by the stride."""
    space = windows(shard.output_shape[2:], weight.shape[2:], shard.attrs)
    for axis, window in enumerate(space, 2):
        at, between = np.divmod(np.arange(1 - window.span, window.extent) + window.before, window.stride)
        hits = (between == 0) & (at >= 0) & (at < x.shape[axis])
        x = x[at_axis(axis, at * hits)] * along(hits, axis, 4)
    turned = np.swapaxes(np.reshape(weight[:, :, ::-1, ::-1], (-1, shard.size("ci"), *weight.shape[1:])), 1, 2)
    filters = np.reshape(turned, (-1, *turned.shape[2:]))
    return _convolve(shard, x, filters, bias, [window._replace(stride=1) for window in space])


def _kinds(layout: str) -> dict[str, Kind]:
    return {
        "out_channel": COUNT(None), "kernel_size": COUNTS(None), "stride": COUNTS(1), "dilation": COUNTS(1),
        "group": COUNT(1), "pad_mode": choice("valid", "same", "pad"), "pad": NATURALS(0), "mode": choice("1"),
        "data_format": choice(layout),
    }  # fmt: skip


def _conv(layout: str, *examples: Example) -> None:
    rank = len(layout)
    define(
        f"Conv{rank - 2}D", Family.CONV, lambda call: _conv_rule(call, rank), _conv_kernel, *examples, **_kinds(layout)
    )


_conv("NCL", on("2 2 12, 3 2 3", pad_mode="pad", pad=[2, 0]), on("4 3 8, 6 3 2, 6", stride=2))
_conv(
    "NCHW",
    on("2 2 6 4, 3 2 3 3", pad_mode="same"),
    on("1 2 8 12, 2 2 3 5, 2", pad_mode="pad", pad=[1, 2], stride=2),
    on("2 12 5 5, 6 6 2 2, 6", group=2, dilation=2),
    on("1 1 12 8, 2 1 3 3", pad_mode="same", dilation=2),
)
_conv("NCDHW", on("1 2 2 3 4, 2 2 3 3 3", pad_mode="same"), on("4 3 2 2 2, 2 3 2 2 2, 2", stride=2))
for _name in ("Conv2DTranspose", "Conv2DBackpropInput"):
    define(
        _name, Family.CONV, _transposed, _transposed_kernel,
        on("2 6 3 2, 6 4 3 3", stride=2, pad_mode="same"),
        on("2 12 2 3, 12 2 2 3, 4", group=2, stride=2, pad_mode="pad", pad=[0, 1], input_size=[2, 4, 4, 6]),
        input_size=SHAPE(None), output_padding=NATURALS(0), **_kinds("NCHW"),
    )  # fmt: skip
