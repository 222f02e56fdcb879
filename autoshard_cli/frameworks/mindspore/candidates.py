"""The strategies that MindSpore's operators can run."""

from msgspec.structs import replace

from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.ops.registry import Family
from autoshard_cli.ops.rule import Cut
from autoshard_cli.sharding.fixed_order import FixedOrder
from autoshard_cli.sharding.placement import REPEAT, Placement
from autoshard_cli.sharding.site import Site

_TABLE_ALIGNMENT = 8


class MindSporeOrder(FixedOrder, frozen=True):
    fully_use_devices: bool = False

    def placements(self, site: Site, passes: int) -> list[Placement]:
        found = super().placements(site, passes)
        # A Reshape takes its neighbours' layouts, however few devices those use.
        if not self.fully_use_devices or site.family is Family.RESHAPE:
            return found
        fewest = min(each.cut([REPEAT]) for each in found)
        repeats = (fewest,) if site.family is Family.MATMUL else (fewest, self.devices)
        return [each for each in found if each.cut([REPEAT]) in repeats]

    def factors(self, site: Site) -> list[int]:
        rule, free = site.rule, super().factors(site)
        rows = rule.inputs[0][0] if rule.inputs and rule.inputs[0] else ()
        across_samples = site.family is Family.NORM and len(rule.inputs) > 3
        if site.family in (Family.CONV, Family.POOL) or across_samples:
            return [factor for factor in free if factor in rows]
        # Of the collectives inside kernels it has only those of reductions, and it gets indices wrong.
        reduces = site.family is Family.REDUCE and len(rule.outputs) == 1 and is_float(site.dtypes[0])
        return [factor for factor in free if reduces or rule.factors[factor].cut is not Cut.EXCHANGE]

    def allows(self, site: Site, passes: int, placement: Placement) -> bool:
        if not (site.rule.lookup and len(site.rule.inputs) == 2):
            return super().allows(site, passes, placement)
        table, indices = site.rule.inputs
        width = site.elements(table[-1:], passes) // placement.cut(table[-1])
        aligned = width == 1 or width % _TABLE_ALIGNMENT == 0 or placement.cut(table[-1]) == 1
        of_table, of_indices = ({f for dim in dims for f in dim} for dims in (table, indices))
        # It refuses to cut indices beside rows or shared dimensions, and beside columns its releases disagree on the
        # order of the axes.
        indices_alone = placement.cut(list(of_table)) == 1 and of_table.isdisjoint(of_indices)
        return aligned and (indices_alone or placement.cut(list(of_indices - of_table)) == 1)

    def loosened(self) -> "MindSporeOrder":
        return replace(self, fully_use_devices=False)
