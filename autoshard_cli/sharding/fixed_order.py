"""Candidates as a pin states them: each operator has its own device matrix, with its factors in a fixed order."""

from msgspec import Struct

from autoshard_cli.ops.registry import Family
from autoshard_cli.sharding.candidates import Candidates, cuttable, fixed_order, pinnable
from autoshard_cli.sharding.placement import REPEAT, Placement
from autoshard_cli.sharding.site import Site


class FixedOrder(Struct, frozen=True):
    devices: int
    repeat_left: bool = False
    alignment: int = 1  # of the last two extents of a matrix product's slices

    def candidates(self, site: Site, passes: int) -> Candidates:
        return Candidates.of(site, passes, self.placements(site, passes))

    def placements(self, site: Site, passes: int) -> list[Placement]:
        every = fixed_order(site.rule, site.sizes(passes), self.devices, self.factors(site), self.repeat_left)
        return [each for each in every if self.allows(site, passes, each)]

    def factors(self, site: Site) -> list[int]:
        """Those that may be cut."""
        return pinnable(site.rule)

    def allows(self, site: Site, passes: int, placement: Placement) -> bool:
        if site.family is not Family.MATMUL or self.alignment == 1 or placement.cut([REPEAT]) == self.devices:
            return True
        last = [dim for dims in site.rule.inputs[:2] for dim in dims[-2:]]
        return all(site.elements((dim,), passes) // placement.cut(dim) % self.alignment == 0 for dim in last)

    def loosened(self) -> "FixedOrder":
        """With the placements too that leave devices idle."""
        return self


class BatchStrategy(Struct, frozen=True):
    """The batch is cut as far as it divides; where no batch was traced, the first input's rows."""

    devices: int
    repeat_left: bool

    def candidates(self, site: Site, passes: int) -> Candidates:
        rule = site.rule
        rows = rule.inputs[0][0][:1] if rule.inputs and rule.inputs[0] and not site.weights[0] else ()
        factors = [f for f in (rows if site.batch is None else [site.batch]) if f in cuttable(rule)]
        *_, widest = fixed_order(rule, site.sizes(passes), self.devices, factors, self.repeat_left)
        return Candidates.of(site, passes, [widest])


class Only(Struct, frozen=True):
    placement: Placement

    def candidates(self, site: Site, passes: int) -> Candidates:
        return Candidates.of(site, passes, [self.placement])
