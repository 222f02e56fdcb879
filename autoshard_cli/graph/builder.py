"""Assemble a graph one operator at a time, inferring shapes, types and dimension names."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from autoshard_cli.errors import InputError, Where, did_you_mean
from autoshard_cli.graph.model import Graph, Op, Parameter, Strategy, Tensor
from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.ops.library import apply, lookup
from autoshard_cli.ops.registry import Definition
from autoshard_cli.ops.rule import Rule

DimNames = tuple[str | None, ...]
_Applied = tuple[Rule, Mapping[str, Any], tuple[DimNames, ...]]  # with the whole attributes and the outputs' names
_NAME, _SIGNATURE = attrgetter("name"), attrgetter("shape", "dtype", "dim_names")


class GraphBuilder:
    def __init__(self, name: str, dtype: str = "float32", declared: Iterable[Definition] = ()) -> None:
        self.name = name
        self.dtype = dtype
        self.declared = {definition.name.casefold(): definition for definition in declared}
        self.tensors: dict[str, Tensor] = {}
        self.inputs: list[str] = []
        self.parameters: dict[str, Parameter] = {}
        self.ops: list[Op] = []
        self._rules: dict[object, tuple[Rule, Mapping[str, Any]]] = {}
        self._applied: dict[object, _Applied] = {}

    def add_input(self, name: str, shape: Sequence[int], dtype: str | None = None, dim_names: DimNames = ()) -> None:
        self._add(name, shape, dtype, dim_names)
        self.inputs.append(name)

    def add_parameter(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str | None = None,
        dim_names: DimNames = (),
        parameter: Parameter = Parameter(),  # noqa: B008 - frozen
    ) -> None:
        tensor = self._add(name, shape, dtype, dim_names)
        self.parameters[name] = parameter if is_float(tensor.dtype) else parameter._replace(trainable=False)

    def add_op(
        self,
        name: str,
        type_name: str,
        inputs: Sequence[str],
        attrs: Mapping[str, Any] | None = None,
        *,
        strategy: Strategy | None = None,
        stage: int | None = None,
        where: Where = None,
        dim_names: DimNames = (),
    ) -> tuple[str, ...]:
        """Append an operator whose inputs exist, and return its outputs. `dim_names` names the first one's."""
        try:
            definition = lookup(type_name, self.declared)
            operands = list(map(self.tensor, inputs))
            key = (definition.name, repr(attrs), *map(_SIGNATURE, operands))
            if key not in self._applied:
                self._applied[key] = self._apply(definition, operands, attrs or {})
            rule, complete, names = self._applied[key]
            outputs: tuple[str, ...] = (name,)
            if len(rule.outputs) != 1:
                self._claim(name)
                outputs = tuple(f"{name}:{slot}" for slot in range(len(rule.outputs)))
            for slot, output in enumerate(outputs):
                given = dim_names if slot == 0 and dim_names else names[slot]
                self._add(output, rule.output_shapes[slot], rule.dtypes[slot], given)
        except InputError as error:
            raise error.within(f"operator {name!r}", where) from None
        self.ops.append(
            Op(name, definition, rule, tuple(map(_NAME, operands)), outputs, complete, strategy, stage, where)
        )
        return outputs

    def tensor(self, name: str) -> Tensor:
        """The tensor that a name refers to: `op` and `op:0` are the same."""
        found = self.tensors.get(name) or self.tensors.get(f"{name}:0") or self.tensors.get(name.removesuffix(":0"))
        if found is None:
            raise InputError(f"no tensor is named {name!r}", did_you_mean(name, self.tensors))
        return found

    def finish(
        self,
        loss: str | None = None,
        outputs: Sequence[str] = (),
        dims: Mapping[str, int] | None = None,
        notes: Sequence[str] = (),
    ) -> Graph:
        if not self.ops:
            raise InputError("the graph has no operators")
        consumed = {name for op in self.ops for name in op.inputs}
        dangling = [name for op in self.ops if consumed.isdisjoint(op.outputs) for name in op.outputs]
        return Graph(
            name=self.name,
            dtype=self.dtype,
            dims=dict(dims or {}),
            tensors=self.tensors,
            inputs=tuple(self.inputs),
            parameters=self.parameters,
            ops=tuple(self.ops),
            outputs=tuple(self._computed(name) for name in outputs or dangling),
            loss=None if loss is None else self._computed(loss),
            notes=tuple(notes),
        )

    def _computed(self, name: str) -> str:
        if name in self.parameters or name in self.inputs:
            raise InputError(f"{name!r} cannot be a result, because no operator computes it")
        return self.tensor(name).name

    def _claim(self, name: str) -> None:
        if name in self.tensors or f"{name}:0" in self.tensors:
            raise InputError(f"the name {name!r} is used twice")

    def _add(self, name: str, shape: Sequence[int], dtype: str | None, dim_names: DimNames) -> Tensor:
        self._claim(name)
        tensor = self.tensors[name] = Tensor(name, tuple(shape), dtype or self.dtype, dim_names or (None,) * len(shape))
        return tensor

    def _apply(self, definition: Definition, operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> _Applied:
        shapes, dtypes = tuple(t.shape for t in operands), tuple(t.dtype for t in operands)
        key = (definition.name, shapes, dtypes, repr(attrs))  # operators share a rule whatever their dimensions' names
        if key not in self._rules:
            self._rules[key] = apply(definition, shapes, dtypes, attrs, self.dtype)
        rule, complete = self._rules[key]
        named: dict[tuple[int, ...], str] = {}
        for dims, tensor in zip(rule.inputs, operands, strict=True):
            named = {dim: name for dim, name in zip(dims, tensor.dim_names, strict=True) if dim and name} | named
        return rule, complete, tuple(tuple(map(named.get, dims)) for dims in rule.outputs)
