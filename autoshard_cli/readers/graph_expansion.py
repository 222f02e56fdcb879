"""Expand the checked blocks of a graph file into a `GraphBuilder`."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice

from msgspec import Struct, field

from autoshard_cli.errors import InputError, did_you_mean
from autoshard_cli.graph.builder import GraphBuilder
from autoshard_cli.ops.rule import Rule
from autoshard_cli.readers import limits
from autoshard_cli.readers.complaints import Steps
from autoshard_cli.readers.document import Document
from autoshard_cli.readers.graph_format import BlockEntry
from autoshard_cli.readers.graph_scopes import CheckedScope, CheckedStep, Source
from autoshard_cli.readers.name_patterns import fill_pattern

Tensors = Sequence[str | None]
"""Names in the graph; None stands for a tensor that a reported fault kept from being made."""

_MOST_SUGGESTIONS = 500


class Copy(Struct):
    """One expansion of a scope."""

    scope: CheckedScope
    path: str = ""  # how the file refers to its members: layers.0.
    prefix: str = ""  # how the graph names them; the same unless the file says otherwise
    stage: int | None = None
    renamed: Mapping[str, str] = field(default_factory=dict)
    arguments: Mapping[str, str | None] = field(default_factory=dict)
    stands_for: int = 1  # the first copy counts for all, so that a limit is met at once; the others for none

    def full_name(self, member: str) -> str:
        return _short(self.renamed.get(member) or self.prefix + member)


def _short(name: str) -> str:
    if len(name) > limits.NAME_LENGTH:
        raise InputError(f"the name {name[:40]!r}... is past the limit of {limits.NAME_LENGTH:,} characters")
    return name


class Expansion:
    def __init__(
        self,
        document: Document,
        builder: GraphBuilder,
        top: CheckedScope,
        blocks: Mapping[str, tuple[BlockEntry, CheckedScope]],
    ) -> None:
        self.document = document
        self.builder = builder
        self.top = Copy(top)
        self.blocks = blocks
        self._made: dict[str, Tensors] = {}  # by path, such as layers.0.up
        self._results = 0
        self._rules: set[Rule] = set()
        self._reported: set[Steps] = set()

    def expand(self, copy: Copy) -> None:
        for name, source in copy.scope.sources.items():
            self._made[copy.path + name] = (self._source(copy, name, source) if source else None,)
        for each in copy.scope.steps:
            inputs = [self.resolve(copy, name, each.at, "inputs", slot) for slot, name in enumerate(each.step.inputs)]
            outputs: Tensors = ()
            try:
                if not each.broken:
                    outputs = (self._operator if each.step.type else self._block)(copy, each, inputs)
            except InputError as error:
                each.broken = True  # so that a hundred copies give one error
                self.document.report_error(error, each.where)
            self._made[copy.path + each.step.name] = outputs

    def resolve(self, copy: Copy, reference: str, at: Steps, *steps: str | int) -> str | None:
        """The tensor that a name means here. A block also sees the top level's inputs and parameters."""
        if reference in copy.arguments:
            return copy.arguments[reference]
        path, slot = reference, 0
        if copy.path + path not in self._made and (numbered := re.fullmatch(r"(?s)(.+):([0-9]{1,9})", reference)):
            path, slot = numbered[1], int(numbered[2])
        owner = copy.scope.owner(reference)
        made = self._made.get(copy.path + path) if owner else None
        if owner is None and path in self.top.scope.sources:
            made = self._made[path]
        if made is not None and slot < len(made):
            return made[slot]
        passed_over = owner and owner not in copy.arguments and not self._made.get(copy.path + owner)
        if not passed_over and made != () and (at := (*at, *steps)) not in self._reported:
            self._reported.add(at)
            fix = (
                f"The last output of {path!r} is '{path}:{len(made) - 1}'." if made else self._suggest(copy, reference)
            )
            self.document.report(f"no tensor is named {reference!r}", fix, self.document.where(*at))
        return None

    def _suggest(self, copy: Copy, reference: str) -> str:
        if copy is not self.top and reference in self.top.scope.owners:
            return "Pass it to the block as an input."
        inner = f"{copy.path}{copy.scope.owner(reference)}."
        within = (path.removeprefix(copy.path) for path in self._made if path.startswith(inner))
        known = [*islice(within, _MOST_SUGGESTIONS), *islice(copy.scope.owners, _MOST_SUGGESTIONS)]
        known += islice(self.top.scope.sources, _MOST_SUGGESTIONS)
        return did_you_mean(reference, known) or "Declare it under 'inputs' or 'parameters', or name an operator so."

    def _source(self, copy: Copy, member: str, source: Source) -> str | None:
        try:
            limits.check_shape(source.shape)
            name = copy.full_name(member)
            if source.parameter:
                self.builder.add_parameter(name, source.shape, source.dtype, source.dim_names, source.parameter)
            else:
                self.builder.add_input(name, source.shape, source.dtype, source.dim_names)
        except InputError as error:
            self.document.report_error(error, self.document.where(*source.at), f"tensor {member!r}")
            return None
        return name

    def _operator(self, copy: Copy, checked: CheckedStep, inputs: Tensors) -> Tensors:
        step, known = checked.step, [name for name in inputs if name is not None]
        if len(known) < len(inputs):
            return ()
        outputs = self.builder.add_op(
            copy.full_name(step.name),
            step.type or "",
            known,
            checked.attrs,
            strategy=checked.strategy,
            stage=copy.stage if step.stage is None else step.stage,
            where=checked.where,
            dim_names=checked.dim_names,
        )
        if (rule := self.builder.ops[-1].rule) not in self._rules:
            for shape in rule.output_shapes:
                limits.check_shape(shape)
            self._rules.add(rule)
        self._results += len(outputs) * copy.stands_for
        if self._results > limits.RESULTS:
            self.document.report(
                f"the graph is past the limit of {limits.RESULTS:,} computed tensors", None, checked.where
            )
            self.document.raise_problems()
        if checked.dim_names and len(checked.dim_names) != (rank := len(rule.outputs[0])):
            raise InputError(f"operator {step.name!r}: {len(checked.dim_names)} names for {rank} dimensions")
        return outputs

    def _block(self, outer: Copy, checked: CheckedStep, inputs: Tensors) -> Tensors:
        step = checked.step
        block, scope = self.blocks[step.block or ""]
        stage = outer.stage if step.stage is None else step.stage
        outputs: Tensors = ()
        for index in range(checked.copies):
            name = step.name if step.repeat is None else f"{step.name}.{index}"
            path = _short(outer.path + name)
            prefix = _short(outer.prefix + (fill_pattern(step.prefix, index) if step.prefix else f"{name}."))
            renamed = {
                member: outer.prefix + (names[index] if len(names) > 1 else fill_pattern(names[0], index))
                for member, names in step.names.items()
            }
            arguments = dict(zip(block.inputs, [*outputs, *inputs[len(outputs) :]], strict=True))
            copy = Copy(
                scope, f"{path}.", prefix, stage, renamed, arguments, 0 if index else outer.stands_for * checked.copies
            )
            self.expand(copy)
            outputs = [self.resolve(copy, name, scope.at, "outputs", slot) for slot, name in enumerate(block.outputs)]
            self._made[path] = outputs
        return outputs
