"""Leave out the layers that repeat an earlier one, because running them again would prove nothing new.

Two layers are alike if they have the same operators, wiring, layouts and steps, and are given tensors in the same
layouts. Stages and Sends may differ: the reading of the plan has followed those at full size.
"""

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from autoshard_cli.graph.model import Graph, Op
from autoshard_cli.graph.structure import structure_of
from autoshard_cli.verify.executable import Executable, Leaf, count

_LONGEST_CYCLE = 8  # layers after which a layout returns, such as the two on either side of a cut between stages


class Distinct(NamedTuple):
    graph: Graph
    executable: Executable
    kept: int  # layers
    layers: int


def distinct_layers(graph: Graph, executable: Executable) -> Distinct:
    spans = (graph.ops[layer.first : layer.last + 1] for layer in structure_of(graph).layers)
    layers = [ops for span in spans if (ops := [op for op in span if not executable.instructions[op.name].constant])]
    pruning = _Pruning(graph, executable)
    for layer in layers:
        pruning.add(layer)
    smaller = _rewired(graph, pruning.substitutes)
    if smaller is None:
        return Distinct(graph, executable, len(layers), len(layers))
    instructions = {op.name: executable.instructions[op.name] for op in smaller.ops}
    leaves = {name: leaf for name, leaf in executable.leaves.items() if name in smaller.tensors}
    kept = sum(layer[0].name in instructions for layer in layers)
    return Distinct(smaller, replace(executable, instructions=instructions, leaves=leaves), kept, len(layers))


class _Repeat(NamedTuple):
    ops: list[Op]
    original: list[Op]  # the first layer like it, which runs


class _Pruning:
    def __init__(self, graph: Graph, executable: Executable) -> None:
        self.graph, self.executable = graph, executable
        self.substitutes: dict[str, str] = {}  # for each tensor that is left out, an earlier one in the same layout
        self._originals: dict[Hashable, list[Op]] = {}
        self._latest: Hashable = None  # the signature of the layer before
        self._waiting: list[_Repeat] = []  # the latest repeats, which change the layout and so cannot go alone
        self._read: set[str] = set()  # by the layers that run

    def add(self, layer: list[Op]) -> None:
        signature = key = self._signature(layer)
        leaves = (self.executable.leaves[name] for op in layer for name in op.inputs if self._is_trained(name))
        if not all(map(self._sums_every_copy, leaves)):
            # Its gradients are right only if equal ones arrive on all copies, so it also runs beside its like.
            key = signature, signature == self._latest
        self._latest = signature
        original = self._originals.setdefault(key, layer)
        if original is layer:
            self._waiting.clear()
            self._read.update(self.substitutes.get(name, name) for op in layer for name in op.inputs)
            return
        self._waiting.append(_Repeat(layer, original))
        for length in range(1, min(len(self._waiting), _LONGEST_CYCLE) + 1):
            if self._bypass(self._waiting[-length:]):
                del self._waiting[-length:]
                return

    def _bypass(self, repeats: Sequence[_Repeat]) -> bool:
        """Leave these layers out if what is handed to them can be handed on in place of their results."""
        graph, ops = self.graph, [op for repeat in repeats for op in repeat.ops]
        found = {
            name: same
            for repeat in repeats
            for op, original in zip(*repeat, strict=True)
            for name, same in zip(op.outputs, original.outputs, strict=True)
        }
        given = dict.fromkeys(self.substitutes.get(name, name) for op in ops for name in op.inputs if name not in found)
        inside = set(ops)
        results = [name for name in found if any(graph.ops[at] not in inside for at, _ in graph.consumers[name])]
        results += [name for name in graph.outputs if name in found and name not in results]
        for name in given:
            if name in self._read or name not in graph.producers or self._is_constant(name):
                continue
            result = next((each for each in results if self._form(each) == self._form(name)), None)
            if result is None:
                return False
            results.remove(result)
            found[result] = name
        self.substitutes.update(found)
        return True

    def _signature(self, layer: list[Op]) -> Hashable:
        """All that a layer computes and moves, without its names and its stage."""
        graph, inside = self.graph, set(layer)
        numbers: dict[str, int] = {}

        def operand(name: str, stage: int) -> Hashable:
            if name in numbers:
                return numbers[name]
            numbers[name] = len(numbers)
            if name in graph.producers:
                return self._form(name)
            if name not in graph.parameters:
                return name
            leaf = self.executable.leaves[name]
            if len(leaf.gathers) > 1 or any(graph.ops[at] not in inside for at, _ in graph.consumers[name]):
                return name, stage
            syncs = tuple(sync.transfer for sync in leaf.syncs)
            return leaf.layout, *leaf.gathers.values(), leaf.shared, syncs, name in graph.differentiated

        parts = []
        for op in layer:
            instruction = self.executable.instructions[op.name]
            operands = tuple(operand(name, instruction.stage) for name in op.inputs)
            results = tuple((name == graph.objective, name in graph.differentiated) for name in op.outputs)
            parts.append((op.rule, instruction._replace(stage=0), operands, results))
            for name in op.outputs:
                numbers[name] = len(numbers)
        return tuple(parts)

    def _form(self, name: str) -> Hashable:
        """All that the consumers of a computed tensor depend on, apart from its values."""
        position, slot = self.graph.producers[name]
        tensor, instruction = self.graph.tensors[name], self.executable.instructions[self.graph.ops[position].name]
        layout = instruction.outputs[slot].published
        return tensor.shape, tensor.dtype, layout, instruction.constant, name in self.graph.differentiated

    def _is_constant(self, name: str) -> bool:
        return self.executable.instructions[self.graph.ops[self.graph.producers[name][0]].name].constant

    def _is_trained(self, name: str) -> bool:
        return (
            self.executable.divisor is not None and name in self.graph.parameters and name in self.graph.differentiated
        )

    def _sums_every_copy(self, leaf: Leaf) -> bool:
        summing = [sync.transfer for sync in leaf.syncs if sync.transfer.reduce]
        summing += [gather for gathers in leaf.gathers.values() for gather in gathers]
        return prod(leaf.layout.cuts) * prod(count(each.group) for each in summing) >= len(self.executable.ranks)


def _rewired(graph: Graph, substitutes: dict[str, str]) -> Graph | None:
    """The graph without the operators whose results have substitutes. None if what remains would be tested less."""

    def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(substitutes.get(name, name) for name in names)

    ops = tuple(replace(op, inputs=renamed(op.inputs)) for op in graph.ops if op.outputs[0] not in substitutes)
    known = {*graph.inputs, *graph.parameters}
    for op in ops:
        if not known.issuperset(op.inputs):  # operators between two layers were left without their input
            return None
        known.update(op.outputs)
    used = {name for op in ops for name in op.inputs + op.outputs}
    smaller = replace(
        graph,
        tensors={name: tensor for name, tensor in graph.tensors.items() if name in used},
        inputs=tuple(name for name in graph.inputs if name in used),
        parameters={name: parameter for name, parameter in graph.parameters.items() if name in used},
        ops=ops,
        outputs=tuple(dict.fromkeys(renamed(graph.outputs))),
    )
    return smaller if smaller.differentiated == graph.differentiated & used else None
