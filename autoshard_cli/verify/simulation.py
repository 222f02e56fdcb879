"""Run an executable forward and backward on every worker, and compare each slice with one device's."""

from collections.abc import Mapping
from functools import partial
from typing import Literal

import numpy

from autoshard_cli.graph.model import Graph, Op
from autoshard_cli.ops.kernel import Array
from autoshard_cli.ops.rule import Shape
from autoshard_cli.verify.calculus import linearise, slots_among
from autoshard_cli.verify.collectives import apply_all, deal, total
from autoshard_cli.verify.devices import run_instruction
from autoshard_cli.verify.executable import Executable, Transfers, WorkerLayout, count
from autoshard_cli.verify.result import Divergence, TensorError
from autoshard_cli.verify.steps import FaultyPlanError, piece
from autoshard_cli.verify.truth import TOLERANCE, Deviation, Truth, difference


class Simulation:
    """A Send hands a slice to the same place on another stage, so one array serves every stage that has a tensor."""

    def __init__(self, graph: Graph, executable: Executable, truths: Mapping[str, Truth]) -> None:
        self.graph, self.executable, self.truths = graph, executable, truths
        self.errors: list[TensorError] = []
        self.divergence: Divergence | None = None
        self.ratios: dict[str, float | None] = {}  # of each wrong gradient to the true one, if it is a multiple
        self._held: dict[tuple[str, int | None], Array] = {}
        self._layouts: dict[str, WorkerLayout] = {}  # in which each computed tensor was last compared
        self._operands: dict[str, list[Array]] = {}

    def forward(self) -> None:
        for op in self.graph.ops:
            instruction = self.executable.instructions[op.name]
            if instruction.constant:
                outputs = [
                    self._deal(name, each.layout) for name, each in zip(op.outputs, instruction.outputs, strict=True)
                ]
            else:
                self._operands[op.name] = [self._operand(op, slot) for slot in range(len(op.inputs))]
                outputs = self._compute(op)
            for name, output, value in zip(op.outputs, instruction.outputs, outputs, strict=True):
                value, found = self._settle(op, name, value, output.layout, "its output")
                if name in self.graph.outputs or name == self.graph.objective:
                    self._record(name, "loss" if name == self.graph.loss else "output", found)
                if output.shared or output.published != output.layout:
                    value, _ = self._settle(op, name, apply_all(value, output.shared), output.published, "the shared")
                self._held[name, None], self._layouts[name] = value, output.published

    def _compute(self, op: Op) -> list[Array]:
        instruction = self.executable.instructions[op.name]
        # Values alone could miss this: every device may well find that some element of its own slice is true.
        for exchange, transfers in zip(op.rule.exchanges, instruction.exchanges, strict=True):
            cut = {axis for factor in exchange.over for axis in instruction.factors[factor]} - set(
                self.executable.pass_axes
            )
            if cut and count(axis for transfer in transfers for axis in transfer.group) < count(cut):
                self._diverge(
                    op, instruction.stage, 0, f"its {exchange.kind} must join {count(cut)} ranks, and does not"
                )
        try:
            outputs = run_instruction(op, instruction, self._operands[op.name], self.executable.workers)
        except (ValueError, IndexError) as error:
            raise self._fault(op, f"its kernel cannot use its slices ({error})") from error
        for name, output, value in zip(op.outputs, instruction.outputs, outputs, strict=True):
            if value.shape[1:] != self._piece(name, output.layout):
                raise self._fault(op, f"its exchanges leave {name!r} with slices of the wrong shape")
        return outputs

    def _fault(self, op: Op, reason: str) -> FaultyPlanError:
        self._diverge(op, self.executable.instructions[op.name].stage, 0, reason)
        assert self.divergence
        return FaultyPlanError(self.divergence)

    def _operand(self, op: Op, slot: int) -> Array:
        instruction, name = self.executable.instructions[op.name], op.inputs[slot]
        key, (transfers, layout) = self._key(name, instruction.stage), instruction.inputs[slot]
        if key not in self._held:
            leaf = self.executable.leaves[name]
            gathers, shape = leaf.gathers[instruction.stage], self._piece(name, leaf.layout)
            stored = self._stored(name, self.truths[name].value, instruction.stage)
            self._held[key] = apply_all(apply_all(stored, gathers, shape), leaf.shared)
        if not transfers and self._layouts.get(name) == layout:
            return self._held[key]
        return self._settle(op, name, apply_all(self._held[key], transfers), layout, "its input")[0]

    def _settle(self, op: Op, name: str, value: Array, layout: WorkerLayout, role: str) -> tuple[Array, Deviation]:
        """Compare a value. One that agrees takes one device's rounding, which then cannot flip a comparison later."""
        expected = self._deal(name, layout)
        if value.shape != expected.shape:  # two axes of one size were mixed up, and only one of them was shortened
            raise self._fault(op, f"{role} {name!r} is cut along other axes than the plan says")
        found = difference(total(value, layout.partial), expected, self.truths[name].scale)
        if found.worker is not None:
            reason = f"{role} {name!r} differs from one device's by up to {found.absolute:.3g}"
            self._diverge(op, self.executable.instructions[op.name].stage, found.worker, reason)
        agrees = found.worker is None and not layout.partial
        return expected if agrees and found.absolute else value, found

    def backward(self, weights: Array, truths: Mapping[str, Truth]) -> None:
        """Differentiate the sum of all workers' losses. Each operator is run again from the slices that it read."""
        graph, executable = self.graph, self.executable
        gradients: dict[tuple[str, int | None], Array] = {}
        for op in reversed(graph.ops):
            instruction = executable.instructions[op.name]
            slots, ends = slots_among(op.inputs, graph.differentiated), slots_among(op.outputs, graph.differentiated)
            if not ends:
                continue
            arriving = {}
            for end in ends:
                name, output = op.outputs[end], instruction.outputs[end]
                if name == graph.objective:
                    arriving[end] = deal(weights, output.layout, executable.workers) / executable.divisor
                else:
                    shape = (executable.workers, *self._piece(name, output.layout))
                    arriving[end] = _adjoint(output.shared, shape, gradients.pop((name, None)))
            run = partial(run_instruction, op, instruction, workers=executable.workers)
            for slot, gradient in linearise(run, self._operands.pop(op.name), slots, ends)(arriving).items():
                key = self._key(op.inputs[slot], instruction.stage)
                gradient = _adjoint(instruction.inputs[slot].transfers, self._held[key].shape, gradient)
                gradients[key] = gradients[key] + gradient if key in gradients else gradient
            for name in dict.fromkeys(op.inputs):
                if name in truths and graph.ops[self._first_use(name)] is op:
                    stages = executable.leaves[name].gathers
                    self._compare_gradient(op, name, {s: gradients.pop((name, s), None) for s in stages}, truths[name])

    def _first_use(self, name: str) -> int:
        graph = self.graph
        return next(at for at, _ in graph.consumers[name] if not graph.differentiated.isdisjoint(graph.ops[at].outputs))

    def _compare_gradient(self, op: Op, name: str, used: dict[int, Array | None], truth: Truth) -> None:
        leaf = self.executable.leaves[name]
        shape = self._piece(name, leaf.layout)
        expected = {stage: self._stored(name, truth.value, stage) for stage in used}
        held = {stage: numpy.zeros(value.shape) for stage, value in expected.items()}
        for stage, gradient in used.items():
            if gradient is not None:
                gradient = _adjoint(leaf.shared, (self.executable.workers, *shape), gradient)
                gradient = _adjoint(leaf.gathers[stage], expected[stage].shape, gradient, shape)
                held[stage] = total(gradient, self.executable.pass_axes)
        for stages, transfer in leaf.syncs:
            held |= dict.fromkeys(
                stages, apply_all(sum(held[s] for s in stages), (transfer,), shape) / transfer.divisor
            )

        found = {stage: difference(held[stage], expected[stage], truth.scale) for stage in held}
        self._record(name, "gradient", max(found.values(), key=lambda each: each.relative))
        for stage, (absolute, _, worker) in found.items():
            if worker is not None:
                ratio = self.ratios[name] = _ratio(held[stage], expected[stage], truth.scale)
                how = f"is {ratio:.6g} times one device's" if ratio else f"differs from one device's by {absolute:.3g}"
                self._diverge(
                    op, stage, worker, f"the gradient of {name!r} {how}; see its mirrors and the loss divisor"
                )

    def _key(self, name: str, stage: int) -> tuple[str, int | None]:
        return name, stage if name in self.graph.parameters else None

    def _deal(self, name: str, layout: WorkerLayout) -> Array:
        return deal(self.truths[name].value, layout, self.executable.workers)

    def _piece(self, name: str, layout: WorkerLayout) -> Shape:
        return tuple(piece(self.graph.tensors[name].shape, layout.cuts))

    def _stored(self, name: str, whole: Array, stage: int) -> Array:
        leaf = self.executable.leaves[name]
        cuts = tuple(transfer.undone() for transfer in reversed(leaf.gathers[stage]))
        return apply_all(deal(whole, leaf.layout, self.executable.workers), cuts, self._piece(name, leaf.layout))

    def _record(self, name: str, kind: Literal["output", "loss", "gradient"], found: Deviation) -> None:
        self.errors.append(TensorError(name, kind, found.absolute, found.relative, found.worker is None))

    def _diverge(self, op: Op, stage: int, worker: int, reason: str) -> None:
        self.divergence = self.divergence or Divergence(op.name, self.executable.rank(stage, worker), reason)


def _adjoint(transfers: Transfers, shape: Shape, gradient: Array, whole_piece: Shape = ()) -> Array:
    """The gradient before some linear transfers, whose input has `shape`."""
    if not transfers:
        return gradient
    pull_back = linearise(lambda values: [apply_all(values[0], transfers, whole_piece)], [numpy.zeros(shape)], [0], [0])
    return pull_back({0: gradient})[0] / numpy.prod([transfer.divisor for transfer in transfers])


def _ratio(found: Array, expected: Array, scale: float) -> float | None:
    ratio = float(numpy.sum(found * expected) / numpy.sum(expected * expected))
    return ratio if numpy.abs(found - ratio * expected).max() <= TOLERANCE * scale * max(1, abs(ratio)) else None
