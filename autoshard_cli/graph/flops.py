"""The arithmetic that a model needs, against which utilisation is measured."""

from autoshard_cli.graph.model import Graph
from autoshard_cli.graph.structure import structure_of
from autoshard_cli.ops.rule import Role


def needed_flops(graph: Graph, training: bool) -> float:
    """Of one step: masks, windows and frozen weights are respected, and an expert's empty slots count for nothing."""
    experts = structure_of(graph).experts
    total, filled = 0.0, 1.0
    for position, op in enumerate(graph.ops):
        work = op.rule.work
        if work is None:
            if op.outputs[0] in experts.dims and op.rule.with_role(Role.EXPERTS):
                rows, ids, slots = (graph.tensors[name] for name in (*op.inputs[:2], op.outputs[0]))
                filled = min(1.0, ids.elements * rows.shape[-1] / slots.elements)
            continue
        passes = 1
        if training and not graph.differentiated.isdisjoint(op.outputs):
            gradients = sum(name in graph.differentiated for name in op.inputs)
            passes += 2 if work.unit == "attention" else min(gradients, 2)
        total += op.rule.flops * work.density * passes * (filled if position in experts.factors else 1)
    return total
