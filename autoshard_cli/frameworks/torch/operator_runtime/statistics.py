"""Kernels for norms, losses and reductions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from autoshard_cli.frameworks.torch.operator_runtime.block import _USED, Block
from autoshard_cli.frameworks.torch.operator_runtime.network import _count, _wide
from autoshard_cli.frameworks.torch.operator_runtime.products import (
    _axes,
    _channels,
    _owned,
    _widened,
)


def _as_one(function: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Backward keeps only the inputs, as a fused kernel would, and not the float32 steps between."""
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def _log_softmax(at: Block, x: Tensor, axes: Sequence[int]) -> Tensor:
    if not at.form.talk and len(axes) == 1:
        return x.log_softmax(axes[0], dtype=_wide(x.dtype))
    shifted = _widened(x) - at.largest(_widened(x.detach().amax(axes, keepdim=True)))
    return shifted - at.total(shifted.exp().sum(axes, keepdim=True)).log()


def _softmax(at: Block, x: Tensor) -> Tensor:
    axes = _axes(at, x)
    return _log_softmax(at, x, axes).exp() if at.form.talk or len(axes) > 1 else x.to(at.dtype).softmax(axes[0])


def _cross_entropy(at: Block, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    log_p = _log_softmax(at, logits, [-1])
    return at.total(-(labels * log_p).sum(-1)), log_p.exp() - labels


def _sparse_cross_entropy(at: Block, logits: Tensor, labels: Tensor) -> Tensor:
    """A negative label adds nothing to the loss."""
    local, owned = _owned(at, "v", labels.clamp(min=0))
    largest = at.largest(_widened(logits.detach().amax(-1, keepdim=True)))
    sums = at.total(_as_one(lambda x: (x - largest).exp_().sum(-1, keepdim=True), logits))
    picked = (logits.gather(-1, local[..., None]) - largest - sums.log())[..., 0]
    losses = -at.total(torch.where(owned & (labels >= 0), picked, 0))
    return losses if at.attrs["reduction"] == "none" else losses.sum() / at.attrs["count"]


def _average(at: Block, x: Tensor, axes: Sequence[int]) -> Tensor:
    return at.total(x.mean(axes, keepdim=True, dtype=_wide(x.dtype))) / _count(at.form.talk)


def _mean_square(at: Block, x: Tensor, mean: Tensor, axes: Sequence[int]) -> Tensor:
    local = _as_one(lambda x, mean: (x - mean).square().mean(axes, keepdim=True), x, mean)
    return at.total(local) / _count(at.form.talk)


def _moments(at: Block, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean = _average(at, x, axes)
    return mean, _mean_square(at, x, mean, axes)


def _normalised(
    at: Block, x: Tensor, mean: Tensor, variance: Tensor, gain: Tensor | None, bias: Tensor | None
) -> Tensor:
    def normalise(x: Tensor, mean: Tensor, scale: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
        y = (x - mean) * scale
        y = y if gain is None else y * gain
        return (y if bias is None else y + bias).to(at.dtype)

    return _as_one(normalise, x, mean, (variance + at.attrs["epsilon"]).rsqrt(), gain, bias)


def _layer_norm(
    at: Block, x: Tensor, gain: Tensor | None = None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    axes = list(range(at.attrs["begin_norm_axis"] % x.ndim, x.ndim))
    is_plain = all(each is None or (each.ndim, each.dtype) == (len(axes), x.dtype) for each in (gain, bias))
    needs_moments = not _USED.isdisjoint(at.op.outputs[1:])
    if is_plain and not (at.form.talk or at.op.constant or needs_moments):
        y, mean, scale = torch.native_layer_norm(x, x.shape[axes[0] :], gain, bias, at.attrs["epsilon"])
        return y, mean, scale
    mean, variance = _moments(at, x, axes)
    return _normalised(at, x, mean, variance, gain, bias), mean, variance


def _rms_norm(at: Block, x: Tensor, gain: Tensor | None = None) -> Tensor:
    if not at.form.talk and (gain is None or gain.dtype == x.dtype):
        return torch.rms_norm(x, x.shape[-1:], gain, at.attrs["epsilon"])
    zero = x.new_zeros([1] * x.ndim, dtype=_wide(x.dtype))
    return _normalised(at, x, zero, _mean_square(at, x, zero, [-1]), gain, None)


def _l2_normalize(at: Block, x: Tensor) -> Tensor:
    return x * at.total(_widened(x).square().sum(_axes(at, x), keepdim=True)).clamp(min=at.attrs["epsilon"]).rsqrt()


def _batch_norm(at: Block, x: Tensor, gain: Tensor, bias: Tensor, *moving: Tensor) -> Tensor | tuple[Tensor, ...]:
    running = at.call.statistics.get(at.name, moving)
    is_tracked = running[0] is not None
    if not at.attrs["is_training"] or (is_tracked and not at.training):
        mean, variance = (_channels(each, x) for each in running)
    else:
        mean, variance = _moments(at, x, [0, *range(2, x.ndim)])
        if is_tracked and at.name not in at.call.updated:
            at.call.updated.add(at.name)
            count = x.numel() // x.shape[1] * _count(at.form.talk)
            for kept, new in zip(running, (mean, variance * count / max(count - 1, 1)), strict=True):
                kept.detach().lerp_(new.detach().flatten().to(kept.dtype), at.attrs["momentum"])
    y = _normalised(at, x, mean, variance, _channels(gain, x), _channels(bias, x))
    return (y, mean.flatten(), variance.flatten()) if at.attrs["is_training"] else y


def _group_norm(at: Block, x: Tensor, gain: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    groups = x.reshape(len(x), at.size("g"), x.shape[1] // at.size("g"), -1)
    gain, bias = (None if each is None else each.view(*groups.shape[1:3], 1) for each in (gain, bias))
    return _normalised(at, groups, *_moments(at, groups, [2, 3]), gain, bias).view(x.shape)


class _Largest(torch.autograd.Function):
    """The largest element on any device. All that attain it share its gradient."""

    @staticmethod
    def forward(ctx: Any, at: Block, x: Tensor, axes: Sequence[int]) -> Tensor:
        best = at.largest(x.amax(axes, keepdim=True))
        ctx.at, ctx.axes = at, axes
        ctx.save_for_backward(x == best)
        return best

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        [hits] = ctx.saved_tensors
        gradient, ties = ctx.at.total(torch.stack([_widened(gradient), hits.sum(ctx.axes, keepdim=True)]))
        return None, hits * gradient / ties, None


def _largest(at: Block, x: Tensor) -> Tensor:
    return _Largest.apply(at, x.byte() if x.dtype == torch.bool else x, _axes(at, x)).reshape(at.shape)


def _arg_largest(at: Block, x: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    axis, x = at.attrs["axis"] % x.ndim, sign * x
    best, (own, index) = _largest(at, x), x.detach().max(axis, keepdim=at.attrs["keep_dims"])
    bids = torch.where(own == best, index + at.offset(f"d{axis}"), at.full(f"d{axis}"))
    return -at.largest(-bids.int()), sign * best


def _sum(at: Block, x: Tensor) -> Tensor:
    return x.sum(_axes(at, x), keepdim=at.attrs["keep_dims"], dtype=at.dtype)


def _mean(at: Block, x: Tensor) -> Tensor:
    share = x.sum(_axes(at, x), keepdim=at.attrs["keep_dims"], dtype=_wide(at.dtype)) / at.attrs["count"]
    return at.total(share.to(at.dtype))


def _cumsum(at: Block, x: Tensor) -> Tensor:
    axis = at.attrs["axis"]
    sums = x.flip(axis).cumsum(axis).flip(axis) if at.attrs["reverse"] else x.cumsum(axis)
    return sums - x.to(sums.dtype) if at.attrs["exclusive"] else sums
