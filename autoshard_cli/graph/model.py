"""A computation graph with every shape known."""

from collections.abc import Callable, Mapping
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct, field

from autoshard_cli.errors import Where
from autoshard_cli.ops.dtypes import WIDTHS, is_float
from autoshard_cli.ops.registry import Definition
from autoshard_cli.ops.rule import Rule, Shape

if TYPE_CHECKING:
    from autoshard_cli.graph.architecture import Architecture

Strategy = tuple[tuple[int, ...], ...]


class Tensor(Struct, frozen=True):
    name: str
    shape: Shape
    dtype: str
    dim_names: tuple[str | None, ...]

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * WIDTHS[self.dtype]


class Parameter(NamedTuple):
    trainable: bool = True
    fusion: int = 1
    optimizer_shard: bool = True
    stored_bytes: float | None = None  # for each element of a quantised weight, with its scales
    buffer: bool = False  # stored with the weights but not counted among them, as a router's balancing bias is


class Op(Struct, frozen=True, eq=False):
    name: str
    definition: Definition
    rule: Rule
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]  # with defaults filled in
    strategy: Strategy | None = None
    stage: int | None = None
    where: Where = None

    @property
    def type(self) -> str:
        return self.definition.name


class Occasion(Struct, frozen=True):
    """What a config is read for. It settles the sizes and the float type that neither it nor the user gives."""

    devices: tuple[int, ...] = ()  # the counts to plan for
    dims: Mapping[str, int] = field(default_factory=dict)  # of a saved plan
    given_dims: Mapping[str, int] = field(default_factory=dict)  # those from its `--dim`, which go over the config's
    dtype: str | None = None  # of a saved plan
    inference: bool = False  # it then has no labels and no loss


class Graph(Struct, frozen=True, eq=False, dict=True):
    name: str
    dtype: str
    dims: Mapping[str, int]
    tensors: Mapping[str, Tensor]
    inputs: tuple[str, ...]
    parameters: Mapping[str, Parameter]
    ops: tuple[Op, ...]  # in execution order
    outputs: tuple[str, ...]
    loss: str | None
    notes: tuple[str, ...] = ()  # what a reader assumed, for the summary
    architecture: "Architecture | None" = None  # of a config whose family is built in
    config: Mapping[str, Any] | None = None  # a Hugging Face config, as its file has it
    # Fused weights whose rows lie group by group here, and part by part in transformers: each part's rows in a group.
    regrouped: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    given_dims: Mapping[str, int] = field(default_factory=dict)  # the sizes that `--dim` gave a config
    occasion: Occasion | None = None
    reread: Callable[[Occasion], "Graph"] | None = None  # the same config, for another occasion
    released: Callable[[], "Graph"] | None = None  # an export as the first release read it, which its plans name

    @property
    def objective(self) -> str:
        """The tensor that training differentiates."""
        return self.loss or self.outputs[0]

    @cached_property
    def producers(self) -> Mapping[str, tuple[int, int]]:
        """For each computed tensor, its operator's position and its output slot."""
        return {name: (position, slot) for position, op in enumerate(self.ops) for slot, name in enumerate(op.outputs)}

    @cached_property
    def consumers(self) -> Mapping[str, list[tuple[int, int]]]:
        """For each tensor, the position and input slot of each use, in execution order."""
        uses: dict[str, list[tuple[int, int]]] = {name: [] for name in self.tensors}
        for position, op in enumerate(self.ops):
            for slot, name in enumerate(op.inputs):
                uses[name].append((position, slot))
        return uses

    @cached_property
    def ports(self) -> Mapping[str, list[tuple[int, int]]]:
        """For each tensor, the position and port of each use, and then of its producer."""
        found = dict(self.consumers)
        for position, op in enumerate(self.ops):
            for port, name in enumerate(op.outputs, len(op.inputs)):
                found[name] = [*found[name], (position, port)]
        return found

    @cached_property
    def constant_ops(self) -> frozenset[int]:
        """Unpinned operators that depend on neither data nor weights, and give no result of the graph.

        Every device computes them whole, once.
        """
        results = {*self.outputs, self.objective}
        # A table built from a small buffer, such as rotary frequencies, is constant; a frozen layer's is not.
        known = {n for n, each in self.parameters.items() if not each.trainable and len(self.tensors[n].shape) < 2}
        positions = set()
        for position, op in enumerate(self.ops):
            is_fixed = known.issuperset(op.inputs) and not op.rule.random
            if is_fixed and op.strategy is None and results.isdisjoint(op.outputs):
                positions.add(position)
                known.update(op.outputs)
        return frozenset(positions)

    @cached_property
    def descendants_of_trained(self) -> frozenset[str]:
        """The trainable parameters, and the tensors that are differentiable in one."""
        floats = {name for name, tensor in self.tensors.items() if is_float(tensor.dtype)}
        descends = {name for name, parameter in self.parameters.items() if parameter.trainable}
        for op in self.ops:
            if op.rule.differentiable and not descends.isdisjoint(op.inputs):
                descends.update(floats.intersection(op.outputs))
        return frozenset(descends)

    @cached_property
    def differentiated(self) -> frozenset[str]:
        """The tensors that get a gradient: they descend from a trainable parameter and lead to the objective."""
        descends = self.descendants_of_trained
        reached = {self.objective} & descends
        for op in reversed(self.ops):
            if not reached.isdisjoint(op.outputs):
                reached.update(descends.intersection(op.inputs))
        return frozenset(reached)

    @property
    def parameter_count(self) -> int:
        return sum(self.tensors[name].elements for name, parameter in self.parameters.items() if parameter.trainable)

    @property
    def forward_flops(self) -> int:
        return sum(op.rule.flops for op in self.ops)
