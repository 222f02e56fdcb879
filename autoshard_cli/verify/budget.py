"""Choose what to run: the most faithful form of the graph and plan that fits in time and memory."""

from collections.abc import Iterator
from itertools import chain
from math import inf, prod
from typing import NamedTuple

from autoshard_cli.errors import InputError
from autoshard_cli.factoring import primes
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.schema import Plan
from autoshard_cli.verify.program import Program, count
from autoshard_cli.verify.reductions import finest_axes, with_axes, with_passes, without_repeats
from autoshard_cli.verify.twin import Sizes, every_cut

_PRODUCTS_PER_ELEMENT = 200  # that take as long as holding and comparing one element
_WORKING_COPIES = 10  # of the largest array, while its operator is differentiated and compared


class Budget(NamedTuple):
    calls: int = 150_000  # of kernels, in the forward direction
    elements: int = 120_000_000  # held by all devices together
    easy_calls: int = 20_000  # up to these, nothing is made smaller than it need be
    easy_elements: int = 10_000_000


class Trial(NamedTuple):
    graph: Graph
    program: Program
    shrunken: bool
    reductions: tuple[str, ...]  # sentences


def choose_trial(graph: Graph, program: Program, plan: Plan, budget: Budget) -> Trial:
    if _calls(program) <= budget.easy_calls and _elements(graph, program) <= budget.easy_elements:
        return Trial(graph, program, False, ())
    sizes, need = None, None
    usual = ((2, inf, budget.easy_elements), (1, inf, budget.elements))
    last_resort = ((1, budget.elements / 2000, budget.elements),)
    for sizings in (usual, last_resort):
        for smaller, reduced, reductions in _ever_smaller(graph, program, plan, budget):
            for smallest_slice, large, limit in sizings if _calls(reduced) <= budget.calls else ():
                sizes = sizes if sizes and sizes.graph is smaller else Sizes(smaller)
                if not (twin := sizes.twin(reduced, smallest_slice, large)):
                    continue
                if (elements := _elements(twin, reduced)) <= limit:
                    shrunken = any(tensor.shape != graph.tensors[name].shape for name, tensor in twin.tensors.items())
                    return Trial(twin, reduced, shrunken, reductions)
                need = f"{elements:,} elements, and the limit is {limit:,} ({largest_tensor(twin)})"
    need = need or f"{_calls(reduced):,} kernel calls, and the limit is {budget.calls:,}"
    raise InputError(
        f"the plan is too large to verify: its smallest twin needs {need}",
        "Its groups and slice shapes are consistent. To compare values, use fewer devices or smaller --dim sizes.",
    )


def largest_tensor(graph: Graph) -> str:
    largest = max(graph.tensors.values(), key=lambda tensor: tensor.elements)
    return f"its largest tensor is {largest.name!r}, {list(largest.shape)}"


def _ever_smaller(
    graph: Graph, program: Program, plan: Plan, budget: Budget
) -> Iterator[tuple[Graph, Program, tuple[str, ...]]]:
    said: tuple[str, ...] = ()
    if len(primes(program.passes)) > 1:
        if _calls(program) <= budget.easy_calls:
            yield graph, program, said
        said += (f"Only {primes(program.passes)[0]} of the {program.passes:,} microbatches were run.",)
        program = with_passes(program, primes(program.passes)[0])
    yield graph, program, said

    graph, program, kept, layers = without_repeats(graph, program, plan)
    if kept < layers:
        said += (
            f"Only {kept} of the {layers} repeated layers were run. Each of the others has the same operators, "
            "layouts and steps as the layer before it, apart from its stage and Sends.",
        )
        yield graph, program, said

    sizes = {axis: axis.size for axis in finest_axes(program)}
    before = "x".join(str(size) for size in reversed(sizes.values()))
    for axis in sorted(sizes, key=lambda axis: (axis.size, axis.stride), reverse=True):
        if len(primes(axis.size)) > 1:
            sizes[axis] = primes(axis.size)[0]
            after = "x".join(str(size) for size in reversed(sizes.values()))
            shortened = f"Only {after} of each stage's {before} devices were run, so some groups were smaller."
            yield graph, with_axes(graph, program, sizes), (*said, shortened)


def _calls(program: Program) -> int:
    return program.lanes * sum(not task.constant for task in program.tasks.values())


def _elements(graph: Graph, program: Program) -> int:
    """What all lanes hold at the peak, with arithmetic counted as the elements that would take as long."""
    arrays = [graph.tensors[name].elements // prod(cuts) for name, cuts in every_cut(graph, program)]
    products = 0
    for op in graph.ops:
        if work := op.rule.work:
            cuts = program.tasks[op.name].factors
            local = {factor: op.rule.factors[factor].size // count(cuts[factor]) for factor in work.factors}
            products += prod(local.values())
            # A kernel spreads its first input over all else that it sums: attention's scores, a convolution's taps.
            added = set(chain(*op.rule.outputs[0])).difference(*chain(*op.rule.inputs[:1]))
            arrays.append(prod(size for factor, size in local.items() if factor not in added))
    return (sum(arrays) + _WORKING_COPIES * max(arrays) + products // _PRODUCTS_PER_ELEMENT) * program.lanes
