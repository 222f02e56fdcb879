from pathlib import Path

import pytest

from autoshard_cli.errors import InputError
from autoshard_cli.readers.document import Document
from autoshard_cli.readers.graph_file import read_graph

ROOT = Path(__file__).parents[2]


def graph_of(text, dims=None, dtype=None, file="g.yaml"):
    return read_graph(Document(text if isinstance(text, bytes) else text.encode(), file), dims or {}, dtype)


def refusal(read, *arguments, **options):
    with pytest.raises(InputError) as caught:
        read(*arguments, **options)
    return str(caught.value)


def contents(graph):
    """All that a plan depends on."""
    ops = [
        (op.name, op.type, op.inputs, op.outputs, op.attrs, op.strategy, op.stage, str(op.rule), op.rule.flops)
        for op in graph.ops
    ]
    opaque = [op.name for op in graph.ops if op.definition.opaque]
    return (
        ops,
        opaque,
        dict(graph.tensors),
        dict(graph.parameters),
        graph.inputs,
        graph.outputs,
        graph.loss,
        graph.dtype,
    )
