"""MindSpore's candidate space: each operator has its own device matrix, with its factors in a fixed order."""

from dataclasses import dataclass

from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.ops.rule import Cut
from autoshard_cli.sharding.candidates import Candidates, cuttable, fixed_order, pinnable
from autoshard_cli.sharding.placement import REPEAT, Placement
from autoshard_cli.sharding.site import Site

_TABLE_ALIGNMENT = 8


@dataclass(frozen=True)
class FixedOrder:
    devices: int
    mindspore: bool  # only the cuts that MindSpore can run
    fully_use_devices: bool = False
    repeat_left: bool = False
    alignment: int = 1  # of the last two extents of a matrix product's slices

    def candidates(self, site: Site, passes: int) -> Candidates:
        every = fixed_order(site.rule, site.sizes(passes), self.devices, self.factors(site), self.repeat_left)
        found = [each for each in every if self.allows(site, passes, each)]
        # A Reshape takes its neighbours' layouts, however few devices those use.
        if self.fully_use_devices and site.family != "reshape":
            fewest = min(each.cut([REPEAT]) for each in found)
            repeats = (fewest,) if site.family == "matmul" else (fewest, self.devices)
            found = [each for each in found if each.cut([REPEAT]) in repeats]
        return Candidates.of(site, passes, found)

    def factors(self, site: Site) -> list[int]:
        """Those that may be cut."""
        rule, free = site.rule, pinnable(site.rule)
        if not self.mindspore:
            return free
        rows = rule.inputs[0][0] if rule.inputs and rule.inputs[0] else ()
        across_samples = site.family == "norm" and len(rule.inputs) > 3
        if site.family in ("conv", "pool") or across_samples:
            return [factor for factor in free if factor in rows]
        # Of the collectives inside kernels it has only those of reductions, and it gets indices wrong.
        reduces = site.family == "reduce" and len(rule.outputs) == 1 and is_float(site.dtypes[0])
        return [factor for factor in free if reduces or rule.factors[factor].cut is not Cut.EXCHANGE]

    def allows(self, site: Site, passes: int, placement: Placement) -> bool:
        if placement.cut([REPEAT]) == self.devices:
            return True
        if site.family == "matmul" and self.alignment > 1:
            last = [dim for dims in site.rule.inputs[:2] for dim in dims[-2:]]
            return all(site.elements((dim,), passes) // placement.cut(dim) % self.alignment == 0 for dim in last)
        if self.mindspore and site.rule.lookup and len(site.rule.inputs) == 2:
            table, indices = site.rule.inputs
            width = site.elements(table[-1:], passes) // placement.cut(table[-1])
            aligned = width == 1 or width % _TABLE_ALIGNMENT == 0 or placement.cut(table[-1]) == 1
            of_table, of_indices = ({f for dim in dims for f in dim} for dims in (table, indices))
            # It refuses to cut indices beside rows or shared dimensions, and beside columns its releases disagree on
            # the order of the axes.
            indices_alone = placement.cut(list(of_table)) == 1 and of_table.isdisjoint(of_indices)
            return aligned and (indices_alone or placement.cut(list(of_indices - of_table)) == 1)
        return True


@dataclass(frozen=True)
class BatchStrategy:
    """The batch is cut as far as it divides; where no batch was traced, the first input's rows."""

    devices: int
    repeat_left: bool

    def candidates(self, site: Site, passes: int) -> Candidates:
        rule = site.rule
        rows = rule.inputs[0][0][:1] if rule.inputs and rule.inputs[0] and not site.weights[0] else ()
        factors = [f for f in (rows if site.batch is None else [site.batch]) if f in cuttable(rule)]
        *_, widest = fixed_order(rule, site.sizes(passes), self.devices, factors, self.repeat_left)
        return Candidates.of(site, passes, [widest])


@dataclass(frozen=True)
class Only:
    placement: Placement

    def candidates(self, site: Site, passes: int) -> Candidates:
        return Candidates.of(site, passes, [self.placement])
