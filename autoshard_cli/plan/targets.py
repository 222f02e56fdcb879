"""What each framework can run, and so what is searched for it unless the user asks for more."""

from dataclasses import dataclass
from typing import Literal

from autoshard_cli.sharding.site import Storage


@dataclass(frozen=True)
class Target:
    space: Literal["meshes", "fixed order", "recipes"] = "meshes"
    most_axes: int = 4
    storages: tuple[Storage, ...] = tuple(map(Storage, range(4)))  # under `--zero auto`; the plainest first
    schedules: bool = True  # pipelines, microbatches and recomputation are searched
    open_sums: bool = True  # partial sums travel along edges, and consumers share a redistribution


_BY_ROWS = (Storage(), Storage(shard=0))

TARGETS = {
    "any": Target(),
    "mindspore": Target("fixed order", storages=_BY_ROWS, schedules=False, open_sums=False),
    "jax": Target(storages=_BY_ROWS, schedules=False),
    "torch": Target(most_axes=3, storages=_BY_ROWS, schedules=False),
    "megatron": Target("recipes", storages=(Storage(1),)),
}
