"""A logical mesh, and the candidates that it offers each operator."""

from collections.abc import Iterator
from enum import Enum
from math import prod
from typing import NamedTuple, Protocol

from autoshard_cli.ops.rule import Cut
from autoshard_cli.sharding.candidates import Candidates, cuttable, on_mesh
from autoshard_cli.sharding.layout import Matrix, divisors
from autoshard_cli.sharding.placement import REPEAT
from autoshard_cli.sharding.site import Site


class Space(Protocol):
    """A source of candidates for unpinned operators."""

    def __hash__(self) -> int: ...

    def candidates(self, site: Site, passes: int) -> Candidates: ...


class Role(Enum):
    """What a mesh axis may cut."""

    FREE = "anything"
    DATA = "the batch"
    SHARED_DATA = "the batch, or a lookup table"
    MODEL = "anything but the batch"
    EXPERT = "the experts, and elsewhere the batch"
    CONTEXT = "the sequence"
    TENSOR = "weights and heads, and between them the sequence"
    IDLE = "nothing"


class Mesh(NamedTuple):
    matrix: Matrix
    roles: tuple[Role, ...]

    @classmethod
    def of(cls, *axes: tuple[int, Role]) -> "Mesh":
        used = [axis for axis in axes if axis[0] > 1]
        return cls(tuple(size for size, _ in used), tuple(role for _, role in used))

    def candidates(self, site: Site, passes: int) -> Candidates:
        choices = tuple(_choices(site, role) for role in self.roles)
        family = on_mesh(site, passes, self.matrix, choices)
        if not len(family.factors):
            # An axis that cannot do its job here repeats the work instead.
            family = on_mesh(site, passes, self.matrix, tuple(tuple({*each, REPEAT}) for each in choices))
        return Candidates(site, passes, [family])

    def degree(self, *roles: Role) -> int:
        return prod(size for size, role in zip(self.matrix, self.roles, strict=True) if role in roles)

    def replica(self) -> tuple[int, "Mesh"]:
        """How many replicas share the batch, and a mesh that offers one replica all that this one does."""
        replicas, axes = 1, []
        for size, role in zip(self.matrix, self.roles, strict=True):
            if role in (Role.DATA, Role.SHARED_DATA):
                replicas *= size
            else:
                axes.append((size, Role.MODEL if role in (Role.CONTEXT, Role.TENSOR) else role))
        return replicas, Mesh.of(*axes)


def _choices(site: Site, role: Role) -> tuple[int, ...]:
    """In order of preference, since the first of equally good candidates wins."""
    rule, free = site.rule, cuttable(site.rule)
    batch = [factor for factor in free if factor == site.batch]
    others = [factor for factor in free if factor != site.batch]
    sequence = [factor for factor in others if factor == site.sequence]
    of_weights = [f for f in others if any(site.incidence[f, port] for port, w in enumerate(site.weights) if w)]
    match role:
        case Role.FREE:
            found = [*batch, REPEAT, *others]
        case Role.MODEL:
            found = [REPEAT, *others]
        case Role.SHARED_DATA if rule.lookup and site.weights[0]:
            found = [*batch, *of_weights]
        case Role.EXPERT if site.expert in others:
            found = [f for f in others if f == site.expert] + ([] if rule.work else batch)
        case Role.DATA | Role.SHARED_DATA | Role.EXPERT:
            found = batch
        case Role.CONTEXT if any(site.weights):
            found = sequence
        case Role.CONTEXT:
            # Attention and what feeds it may hold the sequence whole and cut the heads instead.
            found = [*sequence, *(f for f in others if f != site.sequence and rule.factors[f].cut is Cut.FREE)]
            found = found if rule.work else [*found, REPEAT]
        case Role.TENSOR if (rule.work or rule.lookup) and any(site.weights):
            found = [factor for factor in of_weights if factor != site.expert]
        case Role.TENSOR if rule.work:
            found = [factor for factor in others if factor != site.sequence]
        case Role.TENSOR:
            found = [f for f in others if not (f in of_weights and rule.factors[f].cut is Cut.EXCHANGE)]
            found += [REPEAT] * (rule.view or not sequence)
        case Role.IDLE:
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
