"""A rule: all that the planner knows about one operator at given shapes."""

from enum import Enum, StrEnum, auto
from functools import cached_property
from itertools import combinations
from math import prod
from typing import Literal, NamedTuple

from msgspec import Struct

Shape = tuple[int, ...]
Dims = tuple[tuple[int, ...], ...]
"""The factors of each dimension of a tensor, major first. A dimension of extent 1 may have none."""


class Cut(Enum):
    """What cutting a factor takes. The value is its mark in the notation."""

    FREE = ""
    SUM = "+"  # outputs that lack the factor are partial sums
    EXCHANGE = "~"  # the kernel completes its result through the rule's exchanges
    WHOLE = "^"


class Role(StrEnum):
    """What an axis of a model means. A rule declares the roles that it knows, and `graph.structure` traces them on."""

    BATCH = auto()
    SEQUENCE = auto()
    HEADS = auto()
    WIDTH = auto()  # between the two products of an MLP
    EXPERTS = auto()
    VOCABULARY = auto()


class Factor(NamedTuple):
    name: str
    size: int
    cut: Cut = Cut.FREE
    rigid: bool = False  # the kernel's attributes depend on this size, so it can be neither shrunk nor microbatched
    least: int = 1  # the smallest slice that a cut may leave, such as the width of a halo
    role: Role | None = None


class Exchange(NamedTuple):
    """A step inside a kernel, among the devices that cut the factors `over`. It is skipped when none is cut."""

    kind: Literal["AllReduce", "NeighborExchange", "RealDiv"]
    over: tuple[int, ...]
    payload: Dims  # of what each device contributes; for a halo, without the exchanged dimension
    reduce: Literal["sum", "max", "min", "prod"] | None = None
    dtype: str | None = None  # of the payload, if not the first input's
    dim: int | None = None  # the dimension that a halo widens
    halo: tuple[int, int] = (0, 0)  # elements taken from the previous and the next slice
    differentiable: bool = True


class Saved(NamedTuple):
    """What backward needs from forward."""

    inputs: tuple[int, ...] | None = ()  # None means every input
    outputs: tuple[int, ...] = ()
    crosswise: bool = False  # an input is kept only for the gradient of another one


NOTHING = Saved()
INPUTS = Saved(inputs=None)
OUTPUT = Saved(outputs=(0,))
INPUTS_AND_OUTPUT = Saved(inputs=None, outputs=(0,))
OTHER_OPERAND = Saved(inputs=(0, 1), crosswise=True)


class Work(NamedTuple):
    """Arithmetic on the matrix units: `flops` for each point of `factors`."""

    flops: float
    factors: tuple[int, ...]
    unit: Literal["matmul", "attention"] = "matmul"
    density: float = 1.0  # the share that a kernel really does: a half under a causal mask
    dtype: str | None = None  # to which the operands are cast, where it is not their own


class Rule(Struct, frozen=True, eq=False, dict=True):
    """Compared by identity: a graph shares one rule among operators of the same type, shapes and attributes."""

    factors: tuple[Factor, ...]  # in the order of a pinned operator's device matrix
    inputs: tuple[Dims, ...]
    outputs: tuple[Dims, ...]
    dtypes: tuple[str, ...]  # of the outputs
    described: tuple[Dims, ...]  # the tensors whose cuts a strategy lists; nearly always the inputs
    exchanges: tuple[Exchange, ...] = ()
    work: Work | None = None
    saved: Saved = NOTHING
    view: bool = False  # the outputs alias the first input, so nothing is computed or stored
    linear: bool = False  # additive in all inputs together, so it may run on each microbatch's share of a sum
    lookup: bool = False  # reads only as much of the first input as it writes
    random: bool = False
    differentiable: bool = True
    cross_batch: int | None = None  # when all devices cut this factor, each keeps its own result
    scatters: bool = False  # a pinned operator completes its sum with a ReduceScatter on dimension 0

    def shape(self, dims: Dims) -> Shape:
        return tuple(prod(self.factors[f].size for f in dim) for dim in dims)

    def index(self, name: str) -> int:
        return [factor.name for factor in self.factors].index(name)

    def with_role(self, role: Role) -> list[int]:
        return [index for index, factor in enumerate(self.factors) if factor.role is role]

    @cached_property
    def routes_tokens(self) -> bool:
        """It sends tokens to the experts, or brings them back."""
        return bool(self.with_role(Role.EXPERTS)) and not self.work

    @cached_property
    def ports(self) -> tuple[Dims, ...]:
        """The inputs, then the outputs."""
        return self.inputs + self.outputs

    @cached_property
    def leaders(self) -> tuple[tuple[int | None, ...], ...]:
        """For each port and dimension, the factor that a cut meets first."""

        def leader(dim: tuple[int, ...]) -> int | None:
            return next((factor for factor in dim if self.factors[factor].size > 1), dim[0]) if dim else None

        return tuple(tuple(map(leader, dims)) for dims in self.ports)

    @cached_property
    def output_shapes(self) -> tuple[Shape, ...]:
        return tuple(map(self.shape, self.outputs))

    @cached_property
    def flops(self) -> int:
        return round(self.work.flops * prod(self.factors[f].size for f in self.work.factors)) if self.work else 0

    @cached_property
    def nested_factors(self) -> set[tuple[int, int]]:
        """Each major and minor factor that share a dimension."""
        return {pair for dims in self.ports for dim in dims for pair in combinations(dim, 2)}

    def __str__(self) -> str:
        def dimension(dim: tuple[int, ...]) -> str:
            text = " ".join(self.factors[f].name + self.factors[f].cut.value for f in dim) or "1"
            return f"({text})" if len(dim) > 1 else text

        def side(tensors: tuple[Dims, ...]) -> str:
            return ", ".join(" ".join(map(dimension, dims)) or "()" for dims in tensors)

        return f"{side(self.inputs)} -> {side(self.outputs)}".strip()
