"""A logical mesh, and the candidates that it offers each operator."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import lru_cache
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from autoshard_cli.factoring import divisors
from autoshard_cli.ops.rule import Cut
from autoshard_cli.sharding.candidates import Candidates, cuttable, on_mesh, on_meshes
from autoshard_cli.sharding.layout import Floats, Ints, Matrix
from autoshard_cli.sharding.matrices import Matrices, MatrixList
from autoshard_cli.sharding.placement import REPEAT
from autoshard_cli.sharding.site import Site


class Space(Protocol):
    """A source of candidates for unpinned operators."""

    def __hash__(self) -> int: ...

    def candidates(self, site: Site, passes: int) -> Candidates: ...


class AxisUse(StrEnum):
    """What a mesh axis may cut."""

    FREE = "anything"
    DATA = "the batch"
    SHARED_DATA = "the batch, except at the few operators that are unbound"
    MODEL = "anything but the batch"
    EXPERT = "the experts, and elsewhere the batch"
    IDLE = "nothing"


class Mesh(NamedTuple):
    matrix: Matrix
    roles: tuple[AxisUse, ...]

    @classmethod
    def of(cls, *axes: tuple[int, AxisUse]) -> "Mesh":
        used = [axis for axis in axes if axis[0] > 1]
        return cls(tuple(size for size, _ in used), tuple(role for _, role in used))

    def candidates(self, site: Site, passes: int) -> Candidates:
        return _candidates(self, site, passes)

    def degree(self, *roles: AxisUse) -> int:
        return prod(size for size, role in zip(self.matrix, self.roles, strict=True) if role in roles)

    def replica(self) -> tuple[int, "Mesh"]:
        """How many replicas a leading data axis makes, and the mesh of one."""
        if self.roles[:1] in ((AxisUse.DATA,), (AxisUse.SHARED_DATA,)):
            return self.matrix[0], Mesh(self.matrix[1:], self.roles[1:])
        return 1, self


class Meshes:
    """Meshes whose axes have the same roles, each with its own count of microbatches.

    An operator is offered the same placements on all of them, and each is barred where it is not valid.
    """

    def __init__(self, meshes: Sequence[Mesh], passes: Ints) -> None:
        places = {matrix: place for place, matrix in enumerate(dict.fromkeys(mesh.matrix for mesh in meshes))}
        self.matrices = Matrices(MatrixList(list(places)), np.array([places[mesh.matrix] for mesh in meshes]))
        self.passes, self._roles = passes, meshes[0].roles
        self._offered: dict[Site, tuple[Candidates, Floats]] = {}

    def candidates(self, site: Site) -> Candidates:
        """Each placement on every mesh, and then the next."""
        return self._offer(site)[0]

    def barred(self, site: Site) -> Floats:
        """[placement, mesh]: 0, or infinite."""
        return self._offer(site)[1]

    def roles(self, site: Site, port: int) -> Ints:
        """[placement, axis], of one tensor."""
        candidates = self.candidates(site)
        return candidates.roles(candidates.families[0], port)[:: len(self.passes)]

    def _offer(self, site: Site) -> tuple[Candidates, Floats]:
        if site not in self._offered:
            choices = tuple([_choices(site, role) for role in self._roles])
            family, is_valid = on_meshes(site, self.passes, self.matrices, choices)
            if not is_valid.any(0).all():
                is_short = ~is_valid.any(0)
                family, is_valid = on_meshes(site, self.passes, self.matrices, _or_repeating(choices))
                does_its_job = np.all(
                    [np.isin(each, own) for each, own in zip(family.factors.T, choices, strict=True)], 0
                )
                is_valid &= is_short | does_its_job.reshape(is_valid.shape)
            passes = np.tile(self.passes, len(is_valid))
            self._offered[site] = Candidates(site, passes, [family]), np.where(is_valid, 0.0, np.inf)
        return self._offered[site]


def _or_repeating(choices: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    """Where no placement lets every axis do its job, any may repeat the work instead."""
    return tuple(tuple(dict.fromkeys((*each, REPEAT))) for each in choices)


@lru_cache(maxsize=1 << 14)
def _candidates(mesh: Mesh, site: Site, passes: int) -> Candidates:
    choices = tuple([_choices(site, role) for role in mesh.roles])
    replicas, inner = mesh.replica()
    if replicas > 1 and choices[0] == (site.batch,) and shares_out(site, passes * replicas):
        return _candidates(inner, site, passes * replicas).replicated(replicas)
    family = on_mesh(site, passes, mesh.matrix, choices)
    if not len(family.factors):
        family = on_mesh(site, passes, mesh.matrix, _or_repeating(choices))
    return Candidates(site, passes, [family])


@lru_cache(maxsize=1 << 14)
def shares_out(site: Site, parts: int) -> bool:
    """Cutting the batch in `parts` is the same to a device as a batch that much smaller."""
    assert site.batch is not None
    factor = site.rule.factors[site.batch]
    major = all(site.batch not in dim[1:] for dims in site.ports for dim in dims)
    return major and factor.cut is Cut.FREE and factor.size % parts == 0 and factor.least == 1


@lru_cache(maxsize=1 << 14)
def _choices(site: Site, role: AxisUse) -> tuple[int, ...]:
    """In order of preference, since the first of equally good candidates wins."""
    rule, free = site.rule, cuttable(site.rule)
    batch = [factor for factor in free if factor == site.batch]
    others = [factor for factor in free if factor != site.batch]
    match role:
        case AxisUse.FREE:
            found = [*batch, REPEAT, *others]
        case AxisUse.MODEL:
            found = [REPEAT, *others]
        case AxisUse.SHARED_DATA if site.unbound:
            found = [*batch, *others]
        case AxisUse.EXPERT if site.expert in others:
            found = [f for f in others if f == site.expert] + ([] if rule.work else batch)
        case AxisUse.DATA | AxisUse.SHARED_DATA | AxisUse.EXPERT:
            found = batch
        case AxisUse.IDLE:
            found = []
    return tuple(found or [REPEAT])


def factorisations(devices: int, most_axes: int) -> Iterator[Matrix]:
    """Every ordered way to write `devices` as a product of at most `most_axes` factors above 1."""
    if devices == 1:
        yield ()
    elif most_axes:
        for size in reversed(divisors(devices)[1:]):
            for rest in factorisations(devices // size, most_axes - 1):
                yield (size, *rest)
