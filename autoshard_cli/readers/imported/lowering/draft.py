"""A graph under construction. Values are cheap: those that no result needs are dropped when it is assembled."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from math import prod
from typing import Any

from msgspec import Struct, field

from autoshard_cli.errors import InputError
from autoshard_cli.ops.declared import opaque
from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.ops.library import apply, lookup
from autoshard_cli.ops.registry import Definition
from autoshard_cli.ops.rule import Rule, Shape
from autoshard_cli.readers.limits import check_shape

# The types of values that are no operator. A further output's one input is its operator's first output.
INPUT, PARAMETER, EMPTY, FURTHER_OUTPUT = "<input>", "<parameter>", "<empty>", "<further output>"


class Operation(Struct, frozen=True, eq=False):
    definition: Definition
    rule: Rule
    attrs: Mapping[str, Any]


class Value(Struct, eq=False):
    draft: "Draft"
    type: str
    shape: Shape
    dtype: str
    inputs: tuple["Value", ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    operation: Operation | None = None
    module: str = ""
    name: str = ""  # of an input or a parameter
    remark: str | None = None  # for the summary, if a result needs this value
    is_data: bool = False  # it depends on an input
    is_learned: bool = False  # it depends on a trainable parameter
    is_known: bool = False  # its elements can be worked out while reading
    array: Any = None  # those elements, once they have been
    products: Mapping["Value", Fraction] = field(default_factory=dict)  # the share it does of the file's products
    unfused: "Value | None" = None  # an equal value, for when fusing would repeat or drop some of a product

    __repr__ = object.__repr__  # its fields lead to every value before it

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def axis(self, axis: int, added: int = 0) -> int:
        rank = max(self.rank + added, 1)
        if not -rank <= axis < rank:
            raise InputError(f"axis {axis} is outside a tensor of rank {rank}")
        return axis % rank


class Draft:
    def __init__(self, float_dtype: str, is_forced: bool, as_released: bool = False) -> None:
        """With `is_forced`, every float tensor takes `float_dtype`.

        With `as_released` the graph is the one that the first release made, which its stored plans name. So whatever
        changes the graph of a file that was read then must be left out.
        """
        self.as_released = as_released
        self.float_dtype = float_dtype
        self.is_forced = is_forced
        self.module = ""  # the path of the module being lowered
        self.values: list[Value] = []
        self.notes: dict[str, None] = {}
        self.evaluated = 0  # elements of constants, so far
        self._operations: dict[object, Operation] = {}
        self._opaque: dict[tuple[str, object], Definition] = {}
        self._shared: dict[object, Value] = {}

    @cached_property
    def batch(self) -> int:
        """The first dimension of the first input."""
        return next((value.shape[0] for value in self.values if value.type == INPUT and value.rank), 1)

    def dtype(self, declared: str) -> str:
        return self.float_dtype if self.is_forced and is_float(declared) else declared

    def note(self, text: str) -> None:
        self.notes[text] = None

    def leaf(self, kind: str, name: str, shape: Sequence[int], dtype: str, **fields: Any) -> Value:
        check_shape(shape)
        if min(shape, default=0) < 0:
            raise InputError(f"{name!r} has the negative shape {list(shape)}")
        kind = EMPTY if 0 in shape else kind
        self.values.append(Value(self, kind, tuple(shape), self.dtype(dtype), name=name, **fields))
        return self.values[-1]

    def operation(self, type_name: str, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Operation:
        shapes, dtypes = tuple(x.shape for x in inputs), tuple(x.dtype for x in inputs)
        key = (type_name, shapes, dtypes, repr(attrs))
        if key not in self._operations:
            if any(x.type == EMPTY for x in inputs):
                raise InputError("an input has no elements")
            definition = lookup(type_name, {})
            rule, complete = apply(definition, shapes, dtypes, attrs, self.float_dtype)
            check_shape(rule.output_shapes[0])
            self._operations[key] = Operation(definition, rule, complete)
        return self._operations[key]

    def add(self, type_name: str, *inputs: Value, **attrs: Any) -> Value:
        """An operator exactly as given. Equal calls share one value."""
        operation = self.operation(type_name, inputs, attrs)
        if operation.rule.random:
            return self._append(operation, inputs)
        if (operation, inputs) not in self._shared:
            self._shared[operation, inputs] = self._append(operation, inputs)
        return self._shared[operation, inputs]

    def output(self, first: Value, slot: int) -> Value:
        """Another output of the operator that computes `first`."""
        assert first.operation
        if slot and (first, slot) not in self._shared:
            rule = first.operation.rule
            value = Value(self, FURTHER_OUTPUT, rule.output_shapes[slot], rule.dtypes[slot], (first,), {"slot": slot})
            self._shared[first, slot] = self._inherit(value, first.is_known)
        return self._shared[first, slot] if slot else first

    def opaque(
        self, name: str, inputs: Sequence[Value], results: Sequence[tuple[Shape, str]], attrs: Mapping[str, Any]
    ) -> list[Value]:
        """An operator without a rule. Each use with other ranks or results is a type of its own."""
        inputs = [x for x in inputs if x.type != EMPTY]
        ranks, shapes, dtypes = [x.rank for x in inputs], [r[0] for r in results], [self.dtype(r[1]) for r in results]
        for shape in shapes:
            check_shape(shape)
        key = (name, (*ranks, *results))
        if key not in self._opaque:
            taken = sum(other == name for other, _ in self._opaque)
            self._opaque[key] = opaque(f"{name}_{taken}" if taken else name, ranks, shapes, dtypes)
        definition = self._opaque[key]
        rule, _ = apply(
            definition, tuple(x.shape for x in inputs), tuple(x.dtype for x in inputs), {}, self.float_dtype
        )
        first = self._append(Operation(definition, rule, attrs), tuple(inputs))
        first.type = name
        return [self.output(first, slot) for slot in range(len(results))]

    def _append(self, operation: Operation, inputs: tuple[Value, ...]) -> Value:
        rule, definition = operation.rule, operation.definition
        value = Value(self, definition.name, rule.output_shapes[0], rule.dtypes[0], inputs, operation.attrs, operation)
        if rule.work:
            value.products = {value: Fraction(1)}
        return self._inherit(value, not rule.random and not definition.opaque)

    def _inherit(self, value: Value, is_computable: bool) -> Value:
        value.module = self.module
        value.is_data = any(x.is_data for x in value.inputs)
        value.is_learned = any(x.is_learned for x in value.inputs)
        value.is_known = is_computable and all(x.is_known for x in value.inputs)
        self.values.append(value)
        return value


def redo(
    product: Value, inputs: Sequence[Value], unfused: Value | None, share: Fraction = Fraction(1), **changes: Any
) -> Value:
    """`product` again on other inputs, giving what `unfused` gives."""
    draft, count = product.draft, len(product.draft.values)
    fused = draft.add(product.type, *inputs, **{**product.attrs, **changes})
    if len(draft.values) > count:
        fused.module, fused.unfused = product.module, unfused
        fused.products = {origin: part * share for origin, part in product.products.items()}
    return fused
