"""Run one operator's kernel on every lane, in step, serving its exchanges with the plan's moves."""

from collections.abc import Generator, Sequence
from typing import Any

import autograd.numpy as np
from autograd.extend import defvjp, defvjp_argnum, primitive
from autograd.tracer import getval

from autoshard_cli.graph.model import Op
from autoshard_cli.ops.arrays import conform
from autoshard_cli.ops.kernel import Array, Shard, Share
from autoshard_cli.ops.rule import Exchange
from autoshard_cli.ops.slicing import pad
from autoshard_cli.verify.lanes import apply, apply_all, coordinates, shifted, total
from autoshard_cli.verify.program import Move, Moves, Task, count
from autoshard_cli.verify.reference import kernel_of, seed_of

# np.stack would cost quadratic time in backward.
_stack = primitive(lambda *slices: np.array(slices))
defvjp_argnum(_stack, lambda lane, *_: lambda gradient: gradient[lane])

_with_gradient_of = primitive(lambda _, value: value)
defvjp(_with_gradient_of, lambda *_: lambda gradient: gradient)


def run_task(op: Op, task: Task, inputs: Sequence[Array], lanes: int) -> list[Array]:
    """The operator's outputs, after the steps that complete them."""
    sizes = tuple(factor.size // count(axes) for factor, axes in zip(op.rule.factors, task.factors, strict=True))
    starts = [(coordinates(axes, lanes) * size).tolist() for axes, size in zip(task.factors, sizes, strict=True)]
    shards = [Shard(op.rule, op.attrs, sizes, tuple(s[lane] for s in starts), seed_of(op)) for lane in range(lanes)]
    kernels = [_start(op, shard, [value[lane] for value in inputs]) for lane, shard in enumerate(shards)]
    latest = [_resume(kernel, None) for kernel in kernels]
    for exchange, moves in zip(op.rule.exchanges, task.exchanges, strict=True):
        answers = _serve(exchange, moves, latest)
        latest = [_resume(kernel, answers[lane]) for lane, kernel in enumerate(kernels)]
    return [
        apply_all(_stack(*(outputs[slot] for outputs in latest)), output.moves)
        for slot, output in enumerate(task.outputs)
    ]


def _start(op: Op, shard: Shard, inputs: Sequence[Array]) -> Generator[Share, Array, tuple[Array, ...]]:
    """Any kernel, as a generator that returns a tuple."""
    result = kernel_of(op)(shard, *inputs)
    if isinstance(result, Generator):
        result = yield from result
    return tuple(map(conform, result if isinstance(result, tuple) else (result,), op.rule.dtypes))


def _resume(kernel: Generator[Share, Array, tuple[Array, ...]], answer: Array) -> Any:
    """The kernel's next share, or at its end its outputs."""
    try:
        return kernel.send(answer)
    except StopIteration as stop:
        return stop.value


def _serve(exchange: Exchange, moves: Moves, shares: list[Share]) -> Array:
    if not moves:
        return [pad(share.value, exchange.dim or 0, *exchange.halo, share.fill) for share in shares]
    value = _stack(*(share.value for share in shares))
    for move in moves:
        if exchange.kind == "RealDiv":
            value = value / count(move.group)
        elif exchange.kind == "NeighborExchange":
            value = _widen(value, move, exchange, shares[0].fill)
        elif move.reduce in ("max", "min"):
            value = _extreme(value, move, shares)
        else:
            value = apply(value, move)
    return value


def _extreme(value: Array, move: Move, shares: list[Share]) -> Array:
    """A maximum or minimum whose gradient is shared equally among all elements that attain it, on any device."""
    best = apply(getval(value), move)
    ties = np.array([np.broadcast_to(getval(share.ties), np.shape(share.value)) for share in shares])
    winners = (getval(value) == best) * ties
    return _with_gradient_of(total(value * (winners / total(winners, move.group)), move.group), best)


def _widen(value: Array, move: Move, exchange: Exchange, fill: float) -> Array:
    assert exchange.dim is not None
    dim, (before, after) = exchange.dim + 1, exchange.halo
    leading = (slice(None),) * dim
    tail, head = value[(*leading, slice(value.shape[dim] - before, None))], value[(*leading, slice(after))]
    return np.concatenate([shifted(tail, move.group, -1, fill), value, shifted(head, move.group, 1, fill)], axis=dim)
