"""ZeRO 3 in JAX. A partition spec cannot flatten or pad, so the shards are equal blocks of one dimension."""

from collections.abc import Sequence
from math import prod

import numpy as np

from autoshard_cli.cost.channels import Channel, Costs
from autoshard_cli.cost.model import Replicas
from autoshard_cli.frameworks.constraint import Constraint
from autoshard_cli.sharding.candidates import Candidates

_SHORT_VECTOR = 2**14  # elements; such a gain or bias may stay whole, as it does in MaxText


def shard_dimension(piece: Sequence[int], shards: int) -> int | None:
    return next((dim for dim, extent in enumerate(piece) if extent % shards == 0), None)


def may_stay_whole(shape: Sequence[int]) -> bool:
    return len(shape) < 2 and prod(shape) <= _SHORT_VECTOR


class EqualShards(Constraint):
    """Bars ZeRO 3 from the slices that have no dimension for it."""

    def parameter(self, replicas: Replicas, user: Candidates, rows: slice) -> Costs:
        site, family = replicas.stored.site, replicas.family
        dims = site.ports[replicas.stored.port]
        shape = [int(site.elements((dim,), 1)) for dim in dims]
        if replicas.storage.zero != 3 or may_stay_whole(shape):
            return {}
        divides = np.zeros(len(family.masks), bool)
        for dim, extent in zip(dims, shape, strict=True):
            piece = extent // family.pieces(dim)
            divides |= piece % replicas.shards == 0
        return {Channel.BARRED: np.where(divides, 0.0, np.inf)}
