"""The edges on which MindSpore's search allows no redistribution at all."""

import numpy as np
from msgspec import Struct

from autoshard_cli.cost.channels import Channel, Costs
from autoshard_cli.cost.model import Edge
from autoshard_cli.frameworks.constraint import Constraint
from autoshard_cli.ops.registry import Family
from autoshard_cli.sharding.site import Use


class EqualLayouts(Struct, Constraint, frozen=True):
    elementwise_follow: bool

    def binds(self, use: Use) -> bool:
        """Between two pins the user has decided."""
        if use.source is None or (use.source.pin is not None and use.target.pin is not None):
            return False
        computed = use.source_port >= len(use.source.rule.inputs)
        return use.parameter or (self.elementwise_follow and computed and use.source.family is Family.ACTIVATION)

    def edge(self, edge: Edge) -> Costs:
        p = edge.moves.phases
        return {Channel.BARRED: np.where(p.travels | p.early | p.late, np.inf, 0.0)} if self.binds(edge.use) else {}
