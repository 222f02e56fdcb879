"""Which tensors pass between the chunks of a pipeline."""

from collections.abc import Iterator
from typing import NamedTuple

from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.schema import Plan


class Handover(NamedTuple):
    tensor: str
    source: int  # chunks
    target: int


def handovers(graph: Graph, plan: Plan) -> Iterator[Handover]:
    """A tensor is sent to a stage once. Its later chunks there get it from the one before."""
    for name, (position, _) in graph.producers.items():
        if position in graph.constant_ops:
            continue
        origin = plan.ops[position]
        holders = {origin.stage: origin.chunk}
        for chunk, stage in sorted({(plan.ops[at].chunk, plan.ops[at].stage) for at, _ in graph.consumers[name]}):
            if chunk != origin.chunk:
                yield Handover(name, holders.get(stage, origin.chunk), chunk)
                holders[stage] = chunk


def among_experts(graph: Graph) -> set[str]:
    """The tensors between a dispatch that drops no token and its combine, whose shapes follow the routing."""
    found: set[str] = set()
    for op in graph.ops:
        if op.attrs.get("dropless") or (not op.rule.routes_tokens and not found.isdisjoint(op.inputs)):
            found.update(op.outputs)
    return found
