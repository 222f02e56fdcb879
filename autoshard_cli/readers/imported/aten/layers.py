"""Products, attention, convolutions, pools, norms and losses."""

from collections.abc import Sequence
from typing import Any

from autoshard_cli.ops.call import require
from autoshard_cli.readers.imported.aten.node import Out
from autoshard_cli.readers.imported.converters import Converter, Converters
from autoshard_cli.readers.imported.lowering import elementwise as ew
from autoshard_cli.readers.imported.lowering import products, spatial
from autoshard_cli.readers.imported.lowering.constants import full
from autoshard_cli.readers.imported.lowering.draft import Value
from autoshard_cli.readers.imported.lowering.experts import grouped_matmul
from autoshard_cli.readers.imported.lowering.indexing import negative_log_likelihood
from autoshard_cli.readers.imported.lowering.recurrent import recur, stacked_states, states_at
from autoshard_cli.readers.imported.lowering.slices import concat
from autoshard_cli.readers.imported.lowering.spatial import Sliding
from autoshard_cli.readers.imported.lowering.views import reshape, swap, unsqueeze

_REDUCTIONS = ("none", "mean", "sum")
_CUBIC = -0.75

Sizes = Sequence[int]


def _each(sizes: Sizes, count: int) -> list[int]:
    return list(sizes) * count if len(sizes) == 1 else list(sizes)


def _sliding(count: int, stride: Sizes, padding: Sizes, dilation: Sizes) -> Sliding:
    return Sliding(_each(stride, count), [(each, each) for each in _each(padding, count)], _each(dilation, count))


def _convolution(
    out: Out, x: Value, weight: Value, bias: Value | None, stride: Sizes, padding: Sizes | str, dilation: Sizes,
    transposed: bool, output_padding: Sizes, groups: int, *_: Any,
) -> Value:  # fmt: skip
    count = weight.rank - 2
    sliding = _sliding(count, stride, [0] if isinstance(padding, str) else padding, dilation)
    if padding == "same":
        totals = [step * (taps - 1) for step, taps in zip(sliding.dilations, weight.shape[2:], strict=True)]
        sliding = Sliding(sliding.strides, [(total // 2, total - total // 2) for total in totals], sliding.dilations)
    x = x if x.rank == weight.rank else unsqueeze(x, 0)
    if transposed:
        return reshape(
            spatial.convolve_transposed(x, weight, bias, sliding, groups, _each(output_padding, count)), out.shape
        )
    return reshape(spatial.convolve(x, weight, bias, sliding, groups), out.shape)


def _attention(
    out: Out, q: Value, k: Value, v: Value, attn_mask: Value | None = None, dropout_p: float = 0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Value:  # fmt: skip
    return products.attention(q, k, v, [attn_mask] if attn_mask else [], scale, is_causal, dropout_p)


# Under autocast the file declares a narrow result for wide operands, so these have their operands cast to it.
PRODUCTS = Converters(
    {
        "linear": lambda out, x, weight, bias=None: products.linear(x, weight, bias),
        "matmul mm bmm mv dot": lambda out, x, y: products.matmul(x, y),
        "addmm baddbmm addmv": lambda out, addend, x, y, beta=1, alpha=1: products.gemm(x, y, addend, alpha, beta),
        "einsum": lambda out, equation, operands, path=None: products.einsum(equation, operands),
        "tensordot": lambda out, x, y, own, other: out.draft.add("TensorDot", x, y, axes=[own, other]),
        "_grouped_mm transformers.grouped_mm_fallback": lambda out, x, weights, offs: grouped_matmul(x, weights, offs),
        "scaled_dot_product_attention": _attention,
        "_scaled_dot_product_flash_attention_for_cpu": lambda out, q, k, v, dropout_p=0, is_causal=False, **more: (
            _attention(out, q, k, v, dropout_p=dropout_p, is_causal=is_causal, **more)
        ),
        "_scaled_dot_product_flash_attention": lambda out, q, k, v, dropout_p=0, is_causal=False, _=False, scale=None: (
            _attention(out, q, k, v, None, dropout_p, is_causal, scale)
        ),
        "_scaled_dot_product_efficient_attention": lambda out, q, k, v, mask, _, *rest, **more: _attention(
            out, q, k, v, mask, *rest, **more
        ),
        "convolution _convolution": _convolution,
        "conv1d conv2d conv3d": lambda out, x, weight, bias=None, stride=(1,), padding=(0,), dilation=(1,), groups=1: (
            _convolution(out, x, weight, bias, stride, padding, dilation, False, [0], groups)
        ),
        "conv_transpose1d conv_transpose2d conv_transpose3d": (
            lambda out, x, weight, bias=None, stride=(1,), padding=(0,), output_padding=(0,), groups=1, dilation=(1,): (
                _convolution(out, x, weight, bias, stride, padding, dilation, True, output_padding, groups)
            )
        ),
    }
)


def _max_pool(count: int) -> Converter:
    return lambda out, x, kernel_size, stride=(), padding=(0,), dilation=(1,), ceil_mode=False: spatial.pool(
        "MaxPool", x, _each(kernel_size, count), _sliding(count, stride or kernel_size, padding, dilation), ceil_mode
    )


def _average_pool(count: int) -> Converter:
    def convert(
        out: Out, x: Value, kernel_size: Sizes, stride: Sizes = (), padding: Sizes = (0,), ceil_mode: bool = False,
        count_include_pad: bool = True, divisor_override: int | None = None,
    ) -> Value:  # fmt: skip
        require(divisor_override is None, "divisor_override has no rule")
        sliding = _sliding(count, stride or kernel_size, padding, [1])
        return spatial.pool(
            "AvgPool", x, _each(kernel_size, count), sliding, ceil_mode, count_include_pad=count_include_pad
        )

    return convert


def _adaptive(type_name: str, count: int) -> Converter:
    return lambda out, x, _: spatial.pool_to(type_name, x, out.shape[-count:])


def _upsample(mode: str, is_centred: bool) -> Converter:
    def convert(out: Out, x: Value, size: Any, *rest: Any) -> Value:
        """`rest` is align_corners unless the mode is "floor", then a list of scales or one for each dimension."""
        aligns, scales = (False, rest) if mode == "floor" else (rest[0], rest[1:])
        listed = scales[0] if scales and isinstance(scales[0], list) else scales
        for axis, scale in zip(range(2, x.rank), [*listed, *[None] * x.rank], strict=False):
            old, new = x.shape[axis], out.shape[axis]
            step = (old - 1) / max(new - 1, 1) if aligns else 1 / scale if scale and old != new else old / new
            start = 0 if aligns or not is_centred else step / 2 - 0.5 * (mode != "floor")
            x = spatial.resample(x, axis, new, mode, start, step, _CUBIC)
        return x

    return convert


def _batch_norm(
    out: Out, x: Value, weight: Value | None, bias: Value | None, mean: Value | None, variance: Value | None,
    training: bool, momentum: float, eps: float, *_: Any,
) -> Value:  # fmt: skip
    moving = [each for each in (mean, variance) if each]
    return spatial.batch_norm(x, weight, bias, moving, training or not moving, eps, momentum)


def _instance_norm(
    out: Out, x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, own_statistics: bool,
    momentum: float, eps: float, *_: Any,
) -> Value:  # fmt: skip
    if own_statistics:
        return spatial.group_norm(x, x.shape[1], weight, bias, eps)
    return spatial.batch_norm(x, weight, bias, [mean, variance], False, eps, momentum)


def _weight_norm(out: Out, v: Value, g: Value, dim: int = 0) -> Value:
    others = None if dim == -1 else [axis for axis in range(v.rank) if axis != dim]
    return ew.multiply(v, ew.divide(g, ew.norm(v, 2, others, True)))


def _likelihood(are_logits: bool) -> Converter:
    def convert(
        out: Out, x: Value, target: Value, weight: Value | None = None, reduction: int = 1, ignore_index: int = -100,
        label_smoothing: float = 0,
    ) -> Value:  # fmt: skip
        require(not label_smoothing, "label smoothing has no rule")
        return negative_log_likelihood(x, target, weight, _REDUCTIONS[reduction], ignore_index, are_logits)

    return convert


def _loss(losses: Value, reduction: int) -> Value:
    return ew.reduce(("", "ReduceMean", "ReduceSum")[reduction], losses, None, False) if reduction else losses


def _logistic_loss(
    out: Out, x: Value, target: Value, weight: Value | None = None, pos_weight: None = None, reduction: int = 1
) -> Value:
    require(pos_weight is None, "pos_weight has no rule")
    return _loss(ew.multiply(ew.binary("SigmoidCrossEntropyWithLogits", x, target), weight or 1), reduction)


def _recurrent(cell: str) -> Converter:
    def convert(
        out: Out, x: Value, first: Value | list[Value], weights: list[Value], has_biases: bool, layers: int,
        rate: float, train: bool, is_two_way: bool, is_batch_first: bool,
    ) -> list[Value]:  # fmt: skip
        sides, each = 1 + is_two_way, 4 if has_biases else 2
        require(len(weights) == layers * sides * each, "a projected state has no rule")
        x = swap(x, 0, 1) if is_batch_first else x
        runs: list[list[Value]] = []
        for layer in range(layers):
            x = ew.dropout(x, rate, train and layer > 0)
            for at in range(layer * sides, (layer + 1) * sides):
                own, states = weights[at * each : (at + 1) * each], first if isinstance(first, list) else [first]
                runs.append(recur(cell, x, own[:2], own[2:], states_at(states, at), at % sides == 1))
            x = concat([run[0] for run in runs[-sides:]], 2)
        return [swap(x, 0, 1) if is_batch_first else x, *stacked_states(runs)]

    return convert


LAYERS = Converters(
    {
        **{f"{name}.input": _recurrent(name.removeprefix("rnn_")) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
        **{f"max_pool{n}d max_pool{n}d_with_indices": _max_pool(n) for n in (1, 2, 3)},
        **{f"avg_pool{n}d": _average_pool(n) for n in (1, 2, 3)},
        **{f"adaptive_avg_pool{n}d": _adaptive("AvgPool", n) for n in (1, 2, 3)},
        **{f"_adaptive_avg_pool{n}d": _adaptive("AvgPool", n) for n in (2, 3)},
        **{f"adaptive_max_pool{n}d": _adaptive("MaxPool", n) for n in (1, 2, 3)},
        **{f"upsample_nearest{n}d": _upsample("floor", False) for n in (1, 2, 3)},
        **{f"_upsample_nearest_exact{n}d": _upsample("floor", True) for n in (1, 2, 3)},
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _upsample("linear", True),
        "upsample_bicubic2d": _upsample("cubic", True),
        "layer_norm native_layer_norm": lambda out, x, shape, weight=None, bias=None, eps=1e-5, *_: ew.layer_norm(
            x, len(shape), weight, bias, eps
        ),
        "rms_norm _fused_rms_norm": lambda out, x, shape, weight=None, eps=None: ew.rms_norm(
            x, len(shape), weight, eps or 2**-23
        ),
        "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional": _batch_norm,
        "_native_batch_norm_legit.no_stats": lambda out, x, weight, bias, *rest: _batch_norm(
            out, x, weight, bias, None, None, *rest
        ),
        "_native_batch_norm_legit_no_training": lambda out, x, weight, bias, mean, variance, *rest: _batch_norm(
            out, x, weight, bias, mean, variance, False, *rest
        ),
        "group_norm": lambda out, x, groups, weight=None, bias=None, eps=1e-5, *_: spatial.group_norm(
            x, groups, weight, bias, eps
        ),
        "native_group_norm": lambda out, x, weight, bias, n, c, area, groups, eps: spatial.group_norm(
            x, groups, weight, bias, eps
        ),
        "instance_norm": _instance_norm,
        "_weight_norm _weight_norm_interface": _weight_norm,
        "prelu": lambda out, x, slope: out.draft.add("PReLU", x, reshape(slope, [-1])),
        "outer": lambda out, x, y: ew.multiply(unsqueeze(x, 1), y),
        "dropout native_dropout": lambda out, x, p, train: ew.dropout(x, p, train is not False),
        "cross_entropy_loss": _likelihood(True),
        "nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward": _likelihood(False),
        "mse_loss": lambda out, x, y, reduction=1: _loss(ew.unary("Square", ew.subtract(x, y)), reduction),
        "l1_loss": lambda out, x, y, reduction=1: _loss(ew.unary("Abs", ew.subtract(x, y)), reduction),
        "binary_cross_entropy_with_logits": _logistic_loss,
    }
)


@LAYERS.of("feature_dropout")
def _channel_dropout(out: Out, x: Value, p: float, train: bool) -> Value:
    ones = full(out.draft, x.shape[:2] + (1,) * (x.rank - 2), 1, x.dtype)
    return ew.multiply(x, ew.dropout(ones, p, train))
