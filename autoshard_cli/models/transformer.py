"""Build the training graph of an `Architecture`."""

from collections.abc import Mapping

from msgspec.structs import replace

from autoshard_cli.errors import Where
from autoshard_cli.graph.architecture import Architecture
from autoshard_cli.graph.builder import GraphBuilder
from autoshard_cli.graph.model import Graph
from autoshard_cli.models.bert import bert
from autoshard_cli.models.decoder import decoder
from autoshard_cli.models.scope import Scope, Stack, sized


def top_scope(
    model: Architecture, builder: GraphBuilder, dims: Mapping[str, int], where: Where = None, plain_rope: bool = False
) -> Scope:
    """`dims` has `batch` and `seq`; with experts, `routing_block` and `capacity_percent`. The rest only name sizes."""
    batch, seq = (sized(dims, name, dims[name]) for name in ("batch", "seq"))
    stack = Stack(
        builder=builder, dims=dims, batch=batch, seq=seq, hidden=sized(dims, "hidden", model.hidden), norm=model.norm,
        names=model.names, where=where, plain_rope=plain_rope,
    )  # fmt: skip
    return Scope(stack)


def build(model: Architecture, top: Scope) -> Graph:
    stack = top.stack
    top.input("input_ids", stack.batch, stack.seq, dtype="int64")
    if model.head == "language":
        top.input("labels", stack.batch, stack.seq, dtype="int64")
    elif model.head == "classes":
        top.input("labels", stack.batch, dtype="int64")
    result = bert(top, model) if model.token_types else decoder(top, model)
    graph = stack.builder.finish(None if model.head == "none" else result, dims=stack.dims)
    return replace(graph, architecture=model, regrouped=stack.regrouped)
