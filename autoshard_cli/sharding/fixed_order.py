"""MindSpore's candidate space: each operator has its own device matrix, with its factors in a fixed order."""

from dataclasses import dataclass
from math import prod

from autoshard_cli.sharding.candidates import Candidates, cuttable, fixed_order
from autoshard_cli.sharding.placement import REPEAT
from autoshard_cli.sharding.site import Site


@dataclass(frozen=True)
class FixedOrder:
    devices: int
    fully_use_devices: bool
    repeat_left: bool

    def candidates(self, site: Site, passes: int) -> Candidates:
        every = list(fixed_order(site.rule, site.sizes(passes), self.devices, cuttable(site.rule), self.repeat_left))
        allowed = (1,) if site.family == "matmul" else (1, self.devices)
        full = [each for each in every if each.cut([REPEAT]) in allowed and prod(each.matrix) == self.devices]
        return Candidates.of(site, passes, (full if self.fully_use_devices else every) or every)
