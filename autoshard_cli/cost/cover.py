"""How much compute each parameter's traffic can hide behind."""

from collections import Counter
from collections.abc import Set

from autoshard_cli.graph.model import Graph


def cover_flops(graph: Graph, weights: Set[str]) -> Counter[str]:
    """The forward FLOPs of the whole batch, shared out among the parameters, so that no compute hides traffic twice.

    A product counts for the `weights` that it reads, by their size. Products with none, such as attention, run while
    their neighbours' weights travel, and raise every share alike.
    """
    cover: Counter[str] = Counter()
    total = 0
    for op in reversed(graph.ops):
        flops = round(op.rule.flops * op.rule.work.density) if op.rule.work else 0
        total += flops
        flops += sum(cover[name] for name in op.outputs)
        sizes = {name: graph.tensors[name].elements for name in op.inputs if name in weights} if flops else {}
        for name, size in sizes.items():
            cover[name] += flops * size // sum(sizes.values())
    assigned = sum(cover[name] for name in graph.parameters) or 1
    return Counter({name: cover[name] * total // assigned for name in graph.parameters})
