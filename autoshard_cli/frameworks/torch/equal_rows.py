"""ZeRO 3 in the operator-level runtime, whose shards are equal blocks of rows."""

import numpy as np

from autoshard_cli.cost.channels import Channel, Costs
from autoshard_cli.cost.model import Replicas
from autoshard_cli.frameworks.constraint import Constraint
from autoshard_cli.sharding.candidates import Candidates


class EqualRows(Constraint):
    """Bars ZeRO 3 from the slices whose rows do not divide."""

    def parameter(self, replicas: Replicas, user: Candidates, rows: slice) -> Costs:
        if replicas.storage.zero != 3:
            return {}
        site, family = replicas.stored.site, replicas.family
        first = site.ports[replicas.stored.port][:1]
        cuts = family.pieces([factor for dim in first for factor in dim])
        return {Channel.BARRED: np.where(site.elements(first, 1) // cuts % replicas.shards, np.inf, 0.0)}
