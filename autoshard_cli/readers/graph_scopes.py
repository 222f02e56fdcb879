"""Check the top level and each block of a graph file once: sizes, types, attributes, pins and order."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct, field

from autoshard_cli.errors import InputError, Where, did_you_mean
from autoshard_cli.graph.builder import DimNames
from autoshard_cli.graph.model import Parameter, Strategy
from autoshard_cli.ops.attributes import DTYPE, DTYPES, FLAG, TEXT
from autoshard_cli.ops.dtypes import is_float, parse_dtype
from autoshard_cli.ops.library import lookup
from autoshard_cli.ops.registry import Definition
from autoshard_cli.readers import limits
from autoshard_cli.readers.complaints import Steps
from autoshard_cli.readers.document import Document
from autoshard_cli.readers.expressions import evaluate_number, evaluate_size
from autoshard_cli.readers.graph_format import BlockEntry, GraphFile, ParameterEntry, StepEntry, TensorEntry
from autoshard_cli.readers.ordering import dependency_order, describe_cycle
from autoshard_cli.readers.strategies import parse_strategy

Value = TypeVar("Value")

_NOT_NUMBERS = [kind.read for kind in (TEXT, DTYPE, DTYPES, FLAG)]
_OPERATOR_KEYS = ("attrs", "strategy", "dim_names")
_BLOCK_KEYS = ("repeat", "prefix", "names")


class Source(Struct, frozen=True):
    """An input, or with `parameter` a parameter."""

    shape: tuple[int, ...]
    dtype: str | None
    dim_names: DimNames
    parameter: Parameter | None
    at: Steps


class CheckedStep(Struct):
    step: StepEntry
    at: Steps
    where: Where
    broken: bool = False  # its fault is reported, so it and what depends on it are passed over
    attrs: Mapping[str, Any] = field(default_factory=dict)
    strategy: Strategy | None = None
    dim_names: DimNames = ()
    copies: int = 1


class CheckedScope(Struct, frozen=True):
    at: Steps
    sources: Mapping[str, Source | None]  # None if broken
    steps: list[CheckedStep]  # in execution order
    owners: Mapping[str, int | None]  # every name given here and, for a step, its position in the file
    outputs: int

    def owner(self, reference: str) -> str | None:
        """The member that a reference means or reaches into: `layers` for `layers:1` or `layers.0.up`."""
        return next((name for name in _stems(reference) if name in self.owners), None)


def _stems(reference: str) -> Iterator[str]:
    yield reference
    for mark in reversed(list(re.finditer(r"\.|:(?=[0-9]+\Z)", reference))):
        yield reference[: mark.start()]


class ScopeChecker(Struct, frozen=True):
    document: Document
    file: GraphFile
    dims: Mapping[str, int]
    declared: Mapping[str, Definition]
    float_dtype: str | None  # from --dtype; it replaces every float type that a tensor states

    def check(self, scope: GraphFile | BlockEntry, at: Steps) -> CheckedScope:
        owners: dict[str, int | None] = {}
        sources: dict[str, Source | None] = {}

        def claim(name: str, position: int | None, *steps: str | int, key: bool = False) -> bool:
            if name in owners:
                self.document.report(
                    f"the name {name!r} is used twice", "Rename one.", self.document.where(*steps, key=key)
                )
                return False
            owners[name] = position
            return True

        for index, name in enumerate(scope.inputs if isinstance(scope, BlockEntry) else ()):
            claim(name, None, *at, "inputs", index)
        inputs = scope.inputs if isinstance(scope, GraphFile) else {}
        for section, entries in (("inputs", inputs), ("parameters", scope.parameters)):
            for name, entry in entries.items():
                if claim(name, None, *at, section, name, key=True):
                    sources[name] = self._source(name, entry, (*at, section, name))
        steps = [self._step(step, (*at, "ops", index)) for index, step in enumerate(scope.ops)]
        for index, each in enumerate(steps):
            each.broken |= not claim(each.step.name, index, *each.at, "name")
        checked = CheckedScope(at, sources, steps, owners, len(scope.outputs))
        steps[:] = self._ordered(checked)
        return checked

    def _ordered(self, scope: CheckedScope) -> list[CheckedStep]:
        """A use of a block moves as a whole, so layers stay contiguous."""
        needs = {}
        for index, each in enumerate(scope.steps):
            positions = (scope.owners.get(scope.owner(name) or "") for name in each.step.inputs)
            needs[index] = [at for at in positions if at is not None]
        order, cycles = dependency_order(needs)
        for cycle in cycles:
            members = [scope.steps[index] for index in cycle]
            cause = f"operators form a cycle: {describe_cycle([each.step.name for each in members])}"
            self.document.report(cause, "An operator cannot depend on its own result.", members[0].where)
            for each in members:
                each.broken = True
        return [scope.steps[index] for index in order]

    def _attempt(self, subject: str, at: Steps, compute: Callable[..., Value], *arguments: Any) -> Value | None:
        try:
            return compute(*arguments)
        except InputError as error:
            self.document.report_error(error, self.document.where(*at), subject)
            return None

    def _source(self, name: str, entry: TensorEntry, at: Steps) -> Source | None:
        subject = f"tensor {name!r}"
        sizes = [
            self._attempt(subject, (*at, "shape", index), evaluate_size, size, self.dims)
            for index, size in enumerate(entry.shape)
        ]
        shape = tuple(filter(None, sizes))
        dtype = entry.dtype and self._attempt(subject, (*at, "dtype"), parse_dtype, entry.dtype)
        if len(shape) < len(sizes) or (entry.dtype and not dtype):
            return None
        if dtype and is_float(dtype):
            dtype = self.float_dtype or dtype
        parameter = None
        if isinstance(entry, ParameterEntry):
            parameter = Parameter(
                trainable=entry.trainable and not entry.buffer,
                fusion=entry.fusion,
                optimizer_shard=entry.optimizer_shard,
                buffer=entry.buffer,
            )
        return Source(shape, dtype, self._dim_names(entry.shape), parameter, at)

    def _dim_names(self, shape: Any) -> DimNames:
        sizes = shape if isinstance(shape, list) else []
        names = tuple(size if isinstance(size, str) and size in self.dims else None for size in sizes)
        return names if any(names) else ()

    def _step(self, step: StepEntry, at: Steps) -> CheckedStep:
        checked = CheckedStep(step, at, partial(self.document.where, *at))
        subject = f"operator {step.name!r}"
        if (step.type is None) == (step.block is None):
            self.document.report(f"{subject} needs either a 'type' or a 'block'", None, checked.where)
            checked.broken = True
            return checked
        strays, needed = (_BLOCK_KEYS, "block") if step.type else (_OPERATOR_KEYS, "type")
        for key in (key for key in strays if key in step.model_fields_set):
            fix = "Put the operator in a block." if step.type else "Put it on an operator of the block."
            self.document.report(
                f"{subject}: {key!r} goes with {needed!r}", fix, self.document.where(*at, key, key=True)
            )
        checked.broken = not (self._operator if step.type else self._block_use)(checked, subject)
        return checked

    def _operator(self, checked: CheckedStep, subject: str) -> bool:
        step, at = checked.step, checked.at
        if step.strategy is not None:
            checked.strategy = self._attempt(subject, (*at, "strategy"), parse_strategy, step.strategy)
        definition = self._attempt(subject, (*at, "type"), lookup, step.type, self.declared)
        if definition is None:
            return False
        attrs = {
            key: self._attempt(
                subject, (*at, "attrs", key), self._attribute, value, definition, key, (*at, "attrs", key)
            )
            for key, value in step.attrs.items()
            if value is not None
        }
        checked.attrs = attrs
        checked.dim_names = tuple(step.dim_names or self._dim_names(step.attrs.get("shape")))
        return None not in attrs.values()

    def _attribute(self, value: Any, definition: Definition, key: str, at: Steps) -> Any:
        """The value with its expressions computed."""
        if type(value) in (int, float):
            return value
        if isinstance(value, dict) or len(at) > limits.FILE.nesting:
            raise InputError(f"attribute {key!r} must be a number, text, or a list of them")
        if isinstance(value, list):
            if key == "shape":
                limits.check_shape([1] * len(value))
            return [self._attribute(each, definition, key, (*at, index)) for index, each in enumerate(value)]
        kind = definition.kinds.get(key)
        is_numeric = kind and kind.read not in _NOT_NUMBERS and not isinstance(kind.default, str)
        if is_numeric and isinstance(value, bool) and self.document.spelling(*at) in self.dims:
            value = self.document.spelling(*at)  # a dimension called `no` or `on`
        is_expression = is_numeric and isinstance(value, str) and value not in ("inf", "-inf")
        return evaluate_number(value, self.dims) if is_expression else value

    def _block_use(self, checked: CheckedStep, subject: str) -> bool:
        step, at = checked.step, checked.at
        block = self.file.blocks.get(step.block or "")
        if block is None:
            fix = did_you_mean(step.block or "", self.file.blocks) or "Define it under 'blocks'."
            self.document.report(f"{subject}: no block is named {step.block!r}", fix, self.document.where(*at, "block"))
            return False
        repeat = 1 if step.repeat is None else step.repeat
        checked.copies = self._attempt(f"{subject}: repeat", (*at, "repeat"), evaluate_size, repeat, self.dims) or 0
        if len(step.inputs) != len(block.inputs):
            cause = f"{subject}: block {step.block!r} takes {len(block.inputs)} inputs, not {len(step.inputs)}"
            self.document.report(cause, f"They are {block.inputs}.", self.document.where(*at, "inputs"))
            return False
        if checked.copies > 1 and len(block.outputs) > len(block.inputs):
            cause = f"{subject}: block {step.block!r} has more outputs than inputs, so it cannot repeat"
            self.document.report(cause, "Each copy's outputs feed the next copy's first inputs.", checked.where)
            return False
        members = {*block.parameters, *(each.name for each in block.ops if each.type)}
        for member, names in step.names.items():
            where = self.document.where(*at, "names", member)
            if member not in members:
                cause = f"{subject}: block {step.block!r} has no operator or parameter {member!r}"
                self.document.report(cause, did_you_mean(member, members), where)
            elif len(names) not in (1, checked.copies):
                self.document.report(f"{subject}: {len(names)} names for {checked.copies} copies", None, where)
                return False
        return checked.copies > 0
