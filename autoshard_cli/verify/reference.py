"""Run a graph on one device. Nothing here knows of layouts."""

from collections.abc import Generator, Mapping, Sequence
from zlib import crc32

import numpy

from autoshard_cli.graph.model import Graph, Op
from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.ops.kernel import Array, Shard, Share, np
from autoshard_cli.ops.rule import Exchange
from autoshard_cli.verify.stand_in import stand_in


def run_unsharded(graph: Graph, values: Mapping[str, Array]) -> dict[str, Array]:
    """Every tensor, from the inputs and parameters. Floats are float64. An operator with no kernel gets a stand-in."""
    known = {name: widened(numpy.asarray(value), graph.tensors[name].dtype) for name, value in values.items()}
    with numpy.errstate(all="ignore"):
        for op in graph.ops:
            known.update(zip(op.outputs, run_whole(op, [known[name] for name in op.inputs]), strict=True))
    return known


def run_whole(op: Op, inputs: Sequence[Array]) -> tuple[Array, ...]:
    """One operator's outputs. It may be differentiated with autograd."""
    sizes = tuple(factor.size for factor in op.rule.factors)
    kernel = start(op, shard_of(op, sizes, (0,) * len(sizes)), inputs)
    try:
        share = next(kernel)
        for exchange in op.rule.exchanges:
            share = kernel.send(alone(exchange, share))
    except StopIteration as stop:
        outputs: tuple[Array, ...] = stop.value
        return outputs
    raise AssertionError(f"the kernel of {op.type} yields more often than its rule says")


def shard_of(op: Op, sizes: tuple[int, ...], offsets: tuple[int, ...]) -> Shard:
    return Shard(op.rule, op.attrs, sizes, offsets, crc32(op.name.encode()))


def start(op: Op, shard: Shard, inputs: Sequence[Array]) -> Generator[Share, Array, tuple[Array, ...]]:
    """Any kernel, as a generator that returns a tuple."""
    result = (op.definition.kernel or stand_in)(shard, *inputs)
    if isinstance(result, Generator):
        result = yield from result
    outputs = result if isinstance(result, tuple | list) else (result,)
    return tuple(widened(value, dtype) for value, dtype in zip(outputs, op.rule.dtypes, strict=True))


def alone(exchange: Exchange, share: Share) -> Array:
    """What a device gets back when nobody else takes part."""
    if exchange.kind != "NeighborExchange":
        return share.value
    assert exchange.dim is not None
    shape = list(np.shape(share.value))
    before, after = (
        numpy.full([*shape[: exchange.dim], width, *shape[exchange.dim + 1 :]], share.fill) for width in exchange.halo
    )
    return np.concatenate([before, share.value, after], axis=exchange.dim)


def widened(value: Array, dtype: str) -> Array:
    """The value in the widest type of its kind."""
    wide = "float64" if is_float(dtype) else "bool" if dtype == "bool" else "int64"
    if not hasattr(value, "astype"):
        return numpy.asarray(value, wide)
    return value if value.dtype == wide else value.astype(wide)
