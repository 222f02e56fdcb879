"""Operator types by name."""

from collections.abc import Callable, Mapping
from enum import StrEnum, auto
from typing import Any, NamedTuple

from msgspec import Struct, field

from autoshard_cli.ops.attributes import Kind
from autoshard_cli.ops.call import Call
from autoshard_cli.ops.kernel import Kernel
from autoshard_cli.ops.rule import Rule, Shape

RuleFunction = Callable[[Call], Rule]


class Family(StrEnum):
    """A group of operator types in the reference, and in MindSpore's cost model."""

    ACTIVATION = auto()
    ARITHMETIC = auto()
    ATTENTION = auto()
    CONV = auto()
    DROPOUT = auto()
    GATHER = auto()
    LOSS = auto()
    MATMUL = auto()
    NORM = auto()
    ONEHOT = auto()
    OTHER = auto()
    POOL = auto()
    REDUCE = auto()
    RESHAPE = auto()
    SHAPE = auto()
    SOFTMAX = auto()
    SOURCE = auto()
    TILE = auto()


class Example(NamedTuple):
    """A small call, which the reference prints and the tests run under every strategy."""

    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    attrs: Mapping[str, Any]


def on(inputs: str, /, **attrs: Any) -> Example:
    """An example written as `on("12 4, 6:int32", axis=0)`. Inputs are float32 unless they say otherwise."""
    parts = [part.partition(":") for part in inputs.split(",") if part]
    shapes = tuple(tuple(map(int, extents.strip(" ()").split())) for extents, _, _ in parts)
    return Example(shapes, tuple(dtype or "float32" for _, _, dtype in parts), attrs)


class Definition(Struct, frozen=True):
    name: str
    family: Family
    rule: RuleFunction
    kernel: Kernel | None  # None for a user's own or an opaque operator
    kinds: Mapping[str, Kind] = field(default_factory=dict)  # of its attributes
    opaque: bool = False  # nobody gave it a rule, so it is kept whole
    examples: tuple[Example, ...] = ()
    arity: tuple[int, int | None] = (0, None)  # the fewest and the most inputs
    declaration: Mapping[str, Any] | None = None  # for a graph's own type, its entry under `rules:`

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The defaults."""
        return {name: kind.default for name, kind in self.kinds.items() if not kind.required}


BUILT_IN: dict[str, Definition] = {}


def define(
    name: str,
    family: Family,
    rule: RuleFunction,
    kernel: Kernel,
    /,
    *examples: Example,
    variadic: Any = False,
    **kinds: Kind,
) -> None:
    """Register a type. Unless it is variadic, it takes as few and as many inputs as its examples do."""
    assert name.casefold() not in BUILT_IN, f"{name} is defined twice"
    assert examples, f"{name} needs an example, which the tests run under every strategy"
    counts = [len(each.shapes) for each in examples]
    arity = (1, None) if variadic else (min(counts), max(counts))
    BUILT_IN[name.casefold()] = Definition(name, family, rule, kernel, kinds, examples=examples, arity=arity)
