"""The placements that an operator may take, held as arrays so that all are costed at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import groupby, product
from math import prod

import numpy as np
from msgspec import Struct

from autoshard_cli.factoring import divisors, primes
from autoshard_cli.ops.rule import Cut, Rule
from autoshard_cli.sharding.layout import Bools, Floats, Ints, Matrix, parent_axes
from autoshard_cli.sharding.matrices import Matrices, matrices_of
from autoshard_cli.sharding.moves import Rows
from autoshard_cli.sharding.placement import REPEAT, Finish, Placement, in_fixed_order, port_roles
from autoshard_cli.sharding.site import Site


class Placements(Struct, eq=False):
    """Placements on one device matrix or, to cost many recipes at once, each on its own."""

    matrices: Matrices
    factors: Ints  # [placement, axis]
    masks: Ints  # [placement, factor]: the axes that cut it
    finish: Finish
    originals: tuple[Placement, ...] = ()  # where placements have device matrices of their own, which this one refines

    @property
    def matrix(self) -> Matrix:
        return self.matrices.only

    def pieces(self, factors: Sequence[int]) -> Ints:
        """Into how many parts each placement cuts these factors together."""
        return self.matrices.sizes(self.masks[:, list(factors)].sum(1))

    def placement(self, row: int) -> Placement:
        if self.originals:
            return self.originals[row]
        return Placement(self.matrix, tuple(self.factors[row].tolist()), self.finish)


class Candidates:
    def __init__(
        self, site: Site, passes: int | Ints, families: Sequence[Placements], replica: "Candidates | None" = None
    ) -> None:
        """`replica` has the same candidates without a data axis that only shares out the batch, and costs the same.

        Where each candidate stands for a recipe, each has its own count of `passes` and of `devices`.
        """
        self.replica = replica
        self.site = site
        self.passes = passes
        self.families = families
        self.devices = families[0].matrices.devices
        self.count = sum(len(family.factors) for family in families)
        self._rows: dict[int, list[Rows]] = {}

    @classmethod
    def of(cls, site: Site, passes: int, placements: Iterable[Placement]) -> "Candidates":
        return cls(site, passes, families_of(site.rule, placements))

    def placement(self, index: int) -> Placement:
        for family in self.families:
            if index < len(family.factors):
                return family.placement(index)
            index -= len(family.factors)
        raise IndexError(index)

    def replicated(self, replicas: int) -> "Candidates":
        """With one more axis, in front, that cuts the batch."""
        (inner,), batch = self.families, self.site.batch
        assert batch is not None
        factors = np.concatenate([np.full((self.count, 1), batch), inner.factors], axis=1)
        masks = inner.masks << 1
        masks[:, batch] |= 1
        family = Placements(matrices_of((replicas, *inner.matrix)), factors, masks, inner.finish)
        return Candidates(self.site, self.passes // replicas, [family], self)

    def subset(self, indices: Ints) -> "Candidates":
        families, start = [], 0
        for family in self.families:
            rows = indices[(start <= indices) & (indices < start + len(family.factors))] - start
            start += len(family.factors)
            originals = tuple(family.originals[row] for row in rows) if family.originals else ()
            if len(rows):
                families.append(
                    Placements(family.matrices, family.factors[rows], family.masks[rows], family.finish, originals)
                )
        return Candidates(self.site, self.passes, families)

    def each(self, measure: Callable[[Placements], Floats]) -> Floats:
        """Join one array for each family along the last axis."""
        parts = [measure(family) for family in self.families]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

    @cached_property
    def cuts(self) -> Floats:
        """[factor, candidate]"""
        return self.each(lambda family: family.matrices.sizes(family.masks.T).astype(float))

    @cached_property
    def local_sizes(self) -> Floats:
        """[factor, candidate]"""
        sizes: Floats = self.site.sizes_under(self.passes) / self.cuts
        return sizes

    @cached_property
    def whole_bytes(self) -> Floats:
        """[port, candidate or all]: of each tensor in one microbatch."""
        return self.site.bytes_under(self.passes)

    @cached_property
    def slice_bytes(self) -> Floats:
        """[port, candidate]: what the kernel reads or writes."""
        pieces = self.each(lambda f: f.matrices.sizes(f.masks.dot(self.site.incidence).T))
        sizes: Floats = self.whole_bytes / pieces
        return sizes

    def layouts(self, port: int) -> list[Rows]:
        """Of one tensor, for each family."""
        if port not in self._rows:
            self._rows[port] = [Rows.of(family.matrix, self.roles(family, port)) for family in self.families]
        return self._rows[port]

    def roles(self, family: Placements, port: int) -> Ints:
        """[placement, axis]: the same, as an array."""
        return _role_table(self.site.rule, port, family.finish).take(family.factors)


@lru_cache(maxsize=1 << 14)
def _role_table(rule: Rule, port: int, finish: Finish) -> Ints:
    return np.array(port_roles(rule, port, finish))


def _factor_masks(factors: Ints, count: int) -> Ints:
    masks: Ints = (factors[:, None, :] == np.arange(count)[:, None]) @ (1 << np.arange(factors.shape[1]))
    return masks


def families_of(rule: Rule, placements: Iterable[Placement]) -> list[Placements]:
    """Group placements by a matrix that refines theirs: for a power of two, one matrix serves all."""
    listed = list(placements)

    def refinement(placement: Placement) -> tuple[Matrix, int]:
        sizes = [size for size in placement.matrix if size > 1]
        return tuple(sizes if len(listed) == 1 else (p for size in sizes for p in primes(size))), placement.finish.value

    families = []
    for (matrix, _), group in groupby(sorted(listed, key=refinement), key=refinement):
        members = tuple(group)
        rows = [[each.factors[axis] for axis in parent_axes(each.matrix, matrix)] for each in members]
        factors = np.array(rows, np.int64).reshape(len(members), len(matrix))
        masks = _factor_masks(factors, len(rule.factors))
        families.append(Placements(matrices_of(matrix), factors, masks, members[0].finish, members))
    return families


def on_mesh(site: Site, passes: int, matrix: Matrix, choices: tuple[tuple[int, ...], ...]) -> Placements:
    """Every valid way to give each axis to one of its `choices` of factor."""
    factors, masks = _assignments(choices, len(site.rule.factors))
    matrices = matrices_of(matrix)
    (valid,) = is_valid(site.rule, site.sizes(passes), matrices.sizes(masks), masks).nonzero()
    return Placements(matrices, factors.take(valid, 0), masks.take(valid, 0), _finish(site))


def on_meshes(
    site: Site, passes: Ints, matrices: Matrices, choices: tuple[tuple[int, ...], ...]
) -> tuple[Placements, Bools]:
    """The same for many meshes: each way that suits any, on all of them; and [way, mesh], whether it is valid there."""
    factors, masks = _assignments(choices, len(site.rule.factors))
    sizes = site.sizes_under(passes).T.round().astype(np.int64)
    valid = is_valid(site.rule, sizes, matrices.sizes(masks[..., None]).swapaxes(1, 2), masks[:, None])
    ways = np.flatnonzero(valid.any(1))
    factors, masks = (each[ways].repeat(len(passes), 0) for each in (factors, masks))
    return Placements(matrices.tiled(len(ways)), factors, masks, _finish(site)), valid[ways]


def first_valid(site: Site, passes: int | Ints, matrices: Matrices, choices: Ints) -> Placements:
    """One placement for each row. Each axis takes the first of its `choices`, [axis, choice, row], that it divides."""
    rule, rows = site.rule, choices.shape[2]
    sizes = site.sizes_under(passes).T.round().astype(np.int64)
    factors, masks = np.full((len(choices), rows), REPEAT), np.zeros((len(rule.factors), rows), np.int64)
    every_factor = np.arange(len(rule.factors))[:, None]
    for axis, of_axis in enumerate(choices):
        for wanted in of_axis:
            wanted = np.where(factors[axis] == REPEAT, wanted, REPEAT)
            if wanted.max() > REPEAT:
                tried = masks | (wanted == every_factor) << axis
                valid = is_valid(rule, sizes, matrices.sizes(tried).T, tried.T)
                factors[axis] = np.where(valid & (wanted > REPEAT), wanted, factors[axis])
                masks = np.where(valid, tried, masks)
    return Placements(matrices, factors.T, masks.T, _finish(site))


def _finish(site: Site) -> Finish:
    return Finish.REDUCE if site.completes else Finish.CARRY


@lru_cache(maxsize=4096)
def evenly_cut(site: Site, port: int, devices: int, passes: int) -> Candidates:
    """For a bound: each device has an equal share of one tensor, whether or not that divides."""
    factor = next((factor for dim in site.ports[port] for factor in dim), REPEAT)
    return Candidates.of(site, passes, [Placement((devices,), (factor,), Finish.REDUCE)])


@lru_cache(maxsize=4096)
def _assignments(choices: tuple[tuple[int, ...], ...], count: int) -> tuple[Ints, Ints]:
    rows = list(product(*choices))
    factors = np.array(rows, np.int64).reshape(len(rows), len(choices))
    return factors, _factor_masks(factors, count)


def is_valid(rule: Rule, sizes: Sequence[int] | Ints, cuts: Ints, masks: Ints) -> Bools:
    """Whether the cuts divide their factors and leave every slice contiguous. Factors are the last axis of each."""
    sizes = np.asarray(sizes, np.int64)
    valid = np.asarray(~(sizes % cuts).any(-1))
    for index, factor in enumerate(rule.factors):
        if factor.least > 1:
            valid &= (cuts[..., index] == 1) | (sizes[..., index] >= factor.least * cuts[..., index])
    for major, minor in rule.nested_factors:
        lowest = masks[..., minor] & -masks[..., minor]
        valid &= (lowest == 0) | ((cuts[..., major] == sizes[..., major]) & (masks[..., major] < lowest))
    return valid


def is_valid_cut(rule: Rule, cuts: Sequence[int]) -> bool:
    """The same for one cut of each factor, in MindSpore's order."""
    row = np.array([cuts], np.int64)
    return bool(is_valid(rule, [factor.size for factor in rule.factors], row, _in_order(row))[0])


def _in_order(cuts: Ints) -> Ints:
    masks: Ints = (cuts > 1) << np.arange(cuts.shape[1])
    return masks


@lru_cache(maxsize=4096)
def cuttable(rule: Rule) -> list[int]:
    return [index for index, factor in enumerate(rule.factors) if factor.cut is not Cut.WHOLE and factor.size > 1]


def pinnable(rule: Rule) -> list[int]:
    """The cuttable factors whose cut a strategy can state."""
    described = {factor for dims in rule.described for dim in dims for factor in dim}
    return [factor for factor in cuttable(rule) if factor in described]


def fixed_order(
    rule: Rule, sizes: Sequence[int], devices: int, factors: Sequence[int], repeat_left: bool = False
) -> Iterator[Placement]:
    """MindSpore's placements that cut only `factors`, in lexicographic order of their cuts."""
    rows: list[tuple[int, ...]] = [()]
    for index, size in enumerate(sizes):
        counts = divisors(np.gcd(size, devices).item()) if index in factors else (1,)
        rows = [(*row, count) for row in rows for count in counts if devices % (prod(row) * count) == 0]
    cuts = np.array(rows, np.int64).reshape(len(rows), len(sizes))
    for row in np.flatnonzero(is_valid(rule, sizes, cuts, _in_order(cuts))):
        yield in_fixed_order(rule, rows[row], devices, repeat_left)


def matching(site: Site, passes: int, port: int, matrix: Matrix, roles: Sequence[int]) -> list[Placement]:
    """The placements under which one tensor has the given layout, with its other axes repeating the work."""
    free = cuttable(site.rule)
    choices = tuple(tuple(f for f in site.ports[port][dim] if f in free) if dim >= 0 else (REPEAT,) for dim in roles)
    family = on_mesh(site, passes, matrix, choices)
    return [family.placement(row) for row in range(len(family.factors))]
