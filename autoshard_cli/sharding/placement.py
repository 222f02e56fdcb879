"""Where an operator's work lies: which factor each axis of a device matrix cuts."""

from collections.abc import Sequence
from enum import IntEnum, auto
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from autoshard_cli.errors import InputError
from autoshard_cli.graph.model import Strategy
from autoshard_cli.ops.rule import Cut, Rule
from autoshard_cli.sharding.layout import PARTIAL, REPLICATED, Layout, Matrix

REPEAT = -1


class Finish(IntEnum):
    """What becomes of a partial sum."""

    CARRY = auto()  # it travels along the edge
    REDUCE = auto()
    SCATTER = auto()


class Placement(NamedTuple):
    matrix: Matrix
    factors: tuple[int, ...]
    finish: Finish

    def axes(self, factors: Sequence[int]) -> list[int]:
        return [axis for axis, factor in enumerate(self.factors) if factor in factors]

    def cut(self, factors: Sequence[int]) -> int:
        return prod(self.matrix[axis] for axis in self.axes(factors))

    def layout(self, rule: Rule, port: int) -> Layout:
        roles = port_roles(rule, port, self.finish)
        return Layout(self.matrix, tuple(roles[factor] for factor in self.factors))

    def strategy(self, rule: Rule) -> Strategy:
        return tuple(tuple(self.cut(dim) for dim in dims) for dims in rule.described)

    def keeps_own_result(self, rule: Rule) -> bool:
        return rule.cross_batch is not None and 1 < self.cut([rule.cross_batch]) == prod(self.matrix)


def port_roles(rule: Rule, port: int, finish: Finish) -> list[int]:
    """What an axis does to a tensor, by the factor that it cuts. Ports number inputs, then outputs."""
    roles = [REPLICATED] * (len(rule.factors) + 1)  # the last is for REPEAT
    if port >= len(rule.inputs):
        for factor in summed_factors(rule, port - len(rule.inputs)):
            roles[factor] = {Finish.CARRY: PARTIAL, Finish.REDUCE: REPLICATED, Finish.SCATTER: 0}[finish]
    for dim, members in enumerate((rule.inputs + rule.outputs)[port]):
        for factor in members:
            roles[factor] = dim
    return roles


def summed_factors(rule: Rule, output: int) -> list[int]:
    kept = {factor for dim in rule.outputs[output] for factor in dim}
    return [index for index, factor in enumerate(rule.factors) if factor.cut is Cut.SUM and index not in kept]


@lru_cache(maxsize=4096)
def listed_factors(rule: Rule) -> list[int]:
    """The factors that have an axis in MindSpore's device matrix, whether or not they are cut."""
    free = {index for index, factor in enumerate(rule.factors) if factor.cut is not Cut.WHOLE}
    kept = free | {factor for dims in rule.outputs for dim in dims for factor in dim}
    # Each dimension of the first tensor has an axis. A factor that reaches an output passes it on to that.
    leading = {next((f for f in dim if f in kept), dim[0]) for dims in rule.described[:1] for dim in dims if dim}
    return sorted(free | leading)


def in_fixed_order(rule: Rule, cuts: Sequence[int], devices: int, repeat_left: bool) -> Placement:
    """MindSpore's placement: one axis for each factor in order, and one more if the work is repeated."""
    factors = listed_factors(rule)
    axes = [(cuts[factor], factor) for factor in factors]
    if (repeats := devices // prod(cuts)) > 1:
        axes.insert(0 if repeat_left else len(axes), (repeats, REPEAT))
    scatters = rule.scatters and repeats == 1 and len(rule.outputs[0]) == 2
    if scatters:
        rows = prod(cuts[factor] for factor in (*rule.outputs[0][0], *summed_factors(rule, 0)))
        scatters = rule.output_shapes[0][0] % rows == 0
    finish = Finish.SCATTER if scatters else Finish.REDUCE
    return Placement(tuple(size for size, _ in axes), tuple(factor for _, factor in axes), finish)


def cuts_of(rule: Rule, strategy: Strategy, devices: int) -> list[int]:
    """The cut of each factor under a user's strategy, or an error that says what is wrong with it."""
    if len(strategy) != len(rule.described):
        raise _misshapen(rule, f"the strategy lists {len(strategy)} tensors, not {len(rule.described)}")
    found: dict[int, int] = {}
    for slot, (dims, counts) in enumerate(zip(rule.described, strategy, strict=True)):
        if len(counts) != len(dims):
            raise _misshapen(rule, f"the strategy gives tensor {slot} {len(counts)} cuts, but its rank is {len(dims)}")
        for dim, (members, count) in enumerate(zip(dims, counts, strict=True)):
            for factor, cut in _spread(rule, members, count, f"dimension {dim} of tensor {slot}").items():
                if found.setdefault(factor, cut) != cut:
                    raise InputError(
                        f"the strategy cuts {rule.factors[factor].name!r} in {found[factor]} and in {cut}",
                        f"The rule is {rule}: a factor needs the same cut wherever it appears.",
                    )
    cuts = [found.get(factor, 1) for factor in range(len(rule.factors))]
    for dims in rule.inputs + rule.outputs:
        for members in dims:
            if _spread(rule, members, prod(cuts[f] for f in members), "a result") != {f: cuts[f] for f in members}:
                raise InputError("the strategy would leave slices that are not contiguous", f"The rule is {rule}.")
    if devices % prod(cuts):
        needs = f"needs {prod(cuts)} devices" + (", which does not divide" if prod(cuts) < devices else ", but has")
        raise InputError(f"the strategy {needs} {devices}", f"Make the product of its cuts divide {devices}.")
    return cuts


def _spread(rule: Rule, members: Sequence[int], count: int, where: str) -> dict[int, int]:
    """Share one dimension's cut among its factors, major first."""
    extent = prod(rule.factors[factor].size for factor in members)
    if count < 1 or extent % count:
        raise InputError(f"a cut of {count} does not divide {where}, whose size is {extent}")
    cuts, left, is_open = {}, count, True
    for index in members:
        factor = rule.factors[index]
        cuts[index] = gcd(left, factor.size) if is_open and factor.cut is not Cut.WHOLE else 1
        left //= cuts[index]
        is_open = cuts[index] == factor.size
        if cuts[index] > 1 and factor.size // cuts[index] < factor.least:
            raise InputError(f"a cut of {count} leaves less of {where} than its neighbours need ({factor.least})")
    if left > 1:
        raise InputError(f"{where} cannot be cut in {count}", f"The rule is {rule}, and ^ marks what stays whole.")
    return cuts


def _misshapen(rule: Rule, cause: str) -> InputError:
    return InputError(cause, f"Its form is {[[1] * len(dims) for dims in rule.described]}.")
