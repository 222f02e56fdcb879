"""Choose what to run: the most faithful form of the graph and plan that fits in time and memory."""

from collections.abc import Iterator
from functools import cache
from itertools import chain
from math import inf, prod
from typing import NamedTuple

from autoshard_cli import figures
from autoshard_cli.errors import InputError
from autoshard_cli.factoring import primes
from autoshard_cli.graph.model import Graph
from autoshard_cli.verify.cropping import with_stand_ins, without_fixed_sizes
from autoshard_cli.verify.executable import Executable, count
from autoshard_cli.verify.reductions import finest_axes, with_axes, with_passes
from autoshard_cli.verify.repeats import distinct_layers
from autoshard_cli.verify.twin import TiedSizes, every_cut

_PRODUCTS_PER_ELEMENT = 200  # that take as long as holding and comparing one element
_WORKING_COPIES = 10  # of the largest array, while its operator is differentiated and compared
_MODERATE = 3  # times the easy elements, which take a few seconds
_STRIDE = 4  # up to this, a fixed size is a stride or a count of parts rather than the side of an image
_THIN = 2000  # an operator with more points than this share of the limit gets no size that its cuts do not need


class TrialBudget(NamedTuple):
    calls: int = 150_000  # of kernels, in the forward direction
    elements: int = 120_000_000  # held by all devices together
    easy_calls: int = 2_000  # up to these, nothing is made smaller than it need be
    easy_elements: int = 10_000_000
    quick_calls: int = 10_000  # beyond both of these, long axes are shortened
    quick_workers: int = 128


class Trial(NamedTuple):
    graph: Graph
    executable: Executable
    shrunken: bool = False
    reductions: tuple[str, ...] = ()  # sentences


class _Sizing(NamedTuple):
    limit: float  # elements
    smallest_slice: int = 1
    longest_fixed: int | None = None  # longer sizes shrink even though attributes depend on them
    large: float = inf  # as in `TiedSizes.twin`


def choose_trial(graph: Graph, executable: Executable, budget: TrialBudget) -> Trial:
    whole = Trial(graph, executable)
    if _is_easy(whole, budget):
        return whole
    trial = _with_fewer_calls(whole, budget)
    if _is_easy(trial, budget):
        return trial
    easy, hard = budget.easy_elements, budget.elements
    moderate = min(_MODERATE * easy, hard)
    usual = [
        _Sizing(easy, smallest_slice=2),
        _Sizing(moderate),
        _Sizing(easy, smallest_slice=2, longest_fixed=_STRIDE),
        _Sizing(moderate, longest_fixed=_STRIDE),
        _Sizing(moderate, longest_fixed=_STRIDE, large=moderate / _THIN),
        _Sizing(moderate, longest_fixed=1),
        _Sizing(hard, longest_fixed=_STRIDE),
    ]
    last_resort = [_Sizing(hard, longest_fixed=longest, large=hard / _THIN) for longest in (_STRIDE, 1)]
    quick, slow = _by_speed(trial, budget)
    # An easy twin is worth shorter axes as long as many devices remain.
    wide = [each for each in quick if each is trial or 2 * each.executable.workers >= budget.quick_workers]
    rounds = [
        (wide, [_Sizing(easy, smallest_slice=2), _Sizing(easy)]),
        (quick + slow, usual),
        (quick + slow, last_resort),
    ]
    need = None
    for trials, sizings in rounds:
        for smaller in trials:
            if _calls(smaller.executable) > budget.calls:
                continue
            for twin, limit, cropped in _twins(smaller, sizings):
                if (elements := _elements(twin, smaller.executable)) <= limit:
                    return _on_twin(smaller, twin, cropped)
                need = f"{elements:,} elements, and the limit is {hard:,} ({largest_tensor(twin)})"
    calls = min(_calls(each.executable) for each in quick + slow)
    need = need or f"{calls:,} kernel calls, and the limit is {budget.calls:,}"
    raise InputError(
        f"the plan is too large to verify: its smallest twin needs {need}",
        "Its groups and slice shapes are consistent. To compare values, plan the model for fewer devices.",
    )


def largest_tensor(graph: Graph) -> str:
    largest = max(graph.tensors.values(), key=lambda tensor: tensor.elements)
    return f"its largest tensor is {largest.name!r}, {list(largest.shape)}"


def _is_easy(trial: Trial, budget: TrialBudget) -> bool:
    graph, executable = trial.graph, trial.executable
    return _calls(executable) <= budget.easy_calls and _elements(graph, executable) <= budget.easy_elements


def _with_fewer_calls(trial: Trial, budget: TrialBudget) -> Trial:
    graph, executable, kept, layers = distinct_layers(trial.graph, trial.executable)
    said = []
    if kept < layers:
        said.append(
            f"Only {kept} of the {layers} repeated layers ran. Each of the others has the same operators, "
            "layouts and steps as one that ran, apart from its stage and Sends."
        )
    passes = primes(executable.passes)
    if len(passes) > 1 and not _is_easy(Trial(graph, executable), budget):
        said.append(f"Only {passes[0]} of the {executable.passes:,} microbatches were run.")
        executable = with_passes(executable, passes[0])
    return Trial(graph, executable, reductions=tuple(said))


def _by_speed(trial: Trial, budget: TrialBudget) -> tuple[list[Trial], list[Trial]]:
    """The trial with ever shorter axes: the quick ones with the most devices first, and the slow with the fewest."""
    # A mirror that averages divides by its real size, which only the real number of devices makes up for.
    transfers = (each for leaf in trial.executable.leaves.values() for each in leaf.transfers)
    averages = any(each.divisor > 1 for each in transfers)
    quick, slow = [], []
    for each in _with_fewer_devices(trial):
        if averages or _calls(each.executable) <= budget.quick_calls or each.executable.workers <= budget.quick_workers:
            quick.append(each)
        else:
            slow.append(each)
    return quick, slow[::-1]


def _with_fewer_devices(trial: Trial) -> Iterator[Trial]:
    """The trial itself, and then again and again with its longest axis shorter by one prime factor."""
    yield trial
    sizes = {axis: axis.size for axis in finest_axes(trial.executable)}
    before = "x".join(str(size) for size in reversed(sizes.values()))
    while long := [axis for axis, size in sizes.items() if len(primes(size)) > 1]:
        axis = max(long, key=lambda axis: (sizes[axis], axis.stride))
        sizes[axis] //= primes(sizes[axis])[-1]
        after = "x".join(str(size) for size in reversed(sizes.values()))
        said = f"Only {after} of each stage's {before} devices were run, so some groups were smaller."
        executable = with_axes(trial.graph, trial.executable, sizes)
        yield trial._replace(executable=executable, reductions=(*trial.reductions, said))


def _twins(trial: Trial, sizings: list[_Sizing]) -> Iterator[tuple[Graph, float, set[str]]]:
    """For each sizing that can be met: the twin, its limit, and its cropped operators."""

    @cache
    def analysed(longest_fixed: int | None) -> tuple[TiedSizes, set[str]]:
        if longest_fixed is None:
            return TiedSizes(trial.graph), set()
        freed, cropped = without_fixed_sizes(trial.graph, trial.executable, longest_fixed)
        return (TiedSizes(freed), cropped) if cropped else analysed(None)

    for sizing in sizings:
        sizes, cropped = analysed(sizing.longest_fixed)
        if twin := sizes.twin(trial.executable, sizing.smallest_slice, sizing.large):
            yield twin, sizing.limit, cropped


def _on_twin(trial: Trial, twin: Graph, cropped: set[str]) -> Trial:
    shrunken = any(tensor.shape != trial.graph.tensors[name].shape for name, tensor in twin.tensors.items())
    twin, executable, replaced = with_stand_ins(twin, trial.executable, cropped)
    said = trial.reductions
    if replaced:
        names = figures.names(list(map(repr, replaced)), 3)
        said += (f"A stand-in with the same rule ran for {names}, whose attributes hold for the real sizes only.",)
    return Trial(twin, executable, shrunken, said)


def _calls(executable: Executable) -> int:
    return executable.workers * sum(not instruction.constant for instruction in executable.instructions.values())


def _elements(graph: Graph, executable: Executable) -> int:
    """What all workers hold at the peak, with arithmetic counted as the elements that would take as long."""
    arrays = [graph.tensors[name].elements // prod(cuts) for name, cuts in every_cut(graph, executable)]
    products = 0
    for op in graph.ops:
        if work := op.rule.work:
            cuts = executable.instructions[op.name].factors
            local = {factor: op.rule.factors[factor].size // count(cuts[factor]) for factor in work.factors}
            products += prod(local.values())
            # A kernel spreads its first input over all else that it sums: attention's scores, a convolution's taps.
            added = set(chain(*op.rule.outputs[0])).difference(*chain(*op.rule.inputs[:1]))
            arrays.append(prod(size for factor, size in local.items() if factor not in added))
    return (sum(arrays) + _WORKING_COPIES * max(arrays) + products // _PRODUCTS_PER_ELEMENT) * executable.workers
