"""Run a graph on one device. Nothing here knows of layouts."""

from collections.abc import Mapping, Sequence
from zlib import crc32

import numpy
from msgspec.structs import replace

from autoshard_cli.graph.model import Graph, Op
from autoshard_cli.ops.arrays import conform
from autoshard_cli.ops.kernel import Array, Kernel
from autoshard_cli.ops.whole import run_whole
from autoshard_cli.verify.stand_in import stand_in


def run_unsharded(graph: Graph, values: Mapping[str, Array]) -> dict[str, Array]:
    """Every tensor, from the inputs and parameters. Floats are float64. An operator with no kernel gets a stand-in."""
    known = {name: conform(value, graph.tensors[name].dtype) for name, value in values.items()}
    with numpy.errstate(all="ignore"):
        for op in graph.ops:
            known.update(zip(op.outputs, run_op(op, [known[name] for name in op.inputs]), strict=True))
    return known


def run_op(op: Op, inputs: Sequence[Array]) -> tuple[Array, ...]:
    """One operator's outputs. It may be differentiated with autograd."""
    outputs = run_whole(replace(op.definition, kernel=kernel_of(op)), op.rule, op.attrs, inputs, seed_of(op))
    return tuple(map(conform, outputs, op.rule.dtypes))


def kernel_of(op: Op) -> Kernel:
    return op.definition.kernel or stand_in


def seed_of(op: Op) -> int:
    return crc32(op.name.encode())
