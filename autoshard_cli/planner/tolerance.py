"""How near to the best a plan must be."""

from typing import NamedTuple

from autoshard_cli.search.branch import EXACT

_GAP = 0.0009
_CLUSTER_GAP = 0.0045
_CLUSTER = 64  # devices
_SLACK = 0.00499  # predictions are far less exact than this


class Tolerance(NamedTuple):
    gap: float = EXACT  # at which the search over operators may stop
    slack: float = EXACT  # above the bound, within which the simplest plan is taken

    @classmethod
    def of_large_problem(cls, devices: int) -> "Tolerance":
        return cls(_CLUSTER_GAP if devices > _CLUSTER else _GAP, _SLACK)

    @property
    def is_exact(self) -> bool:
        return self.gap == EXACT
