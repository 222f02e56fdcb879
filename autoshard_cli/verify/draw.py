"""Draw inputs and parameters under which a mistake shows: no NaN, no overflow, and no signal that dies out."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy
from msgspec.structs import replace

from autoshard_cli.graph.model import Graph, Op
from autoshard_cli.ops.arrays import conform
from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.ops.kernel import Array, Kernel, Shard, np
from autoshard_cli.verify.calculus import linearise, slots_among
from autoshard_cli.verify.reference import kernel_of, run_op

HUGE = 1e6
_TINY = 1e-7
_CENTRES = (0.5, 1.5)  # within 0.4 of one of these, every elementary function is defined and has a slope


class Draw(NamedTuple):
    graph: Graph  # in which some operators first squeeze their inputs
    values: dict[str, Array]  # of every tensor, on one device
    squeezed: list[str]


def draw(graph: Graph, trained: bool) -> Draw:
    drawer = _Drawer(graph, graph.differentiated if trained else frozenset(), numpy.random.default_rng(0))
    ops = tuple(map(drawer.run, graph.ops))
    squeezed = [op.name for op, original in zip(ops, graph.ops, strict=True) if op is not original]
    return Draw(replace(graph, ops=ops), drawer.values, squeezed)


class _Drawer:
    def __init__(self, graph: Graph, differentiated: frozenset[str], random: numpy.random.Generator) -> None:
        self.graph, self.differentiated, self.random = graph, differentiated, random
        self.values: dict[str, Array] = {}
        self.ops: list[Op] = []
        self.index_range = max([1000, *(2 * extent for tensor in graph.tensors.values() for extent in tensor.shape)])

    def run(self, op: Op) -> Op:
        """Draw what the operator reads first, and compute it. It comes back changed if it needed a squeeze."""
        for name in op.inputs:
            if name not in self.values:
                self.values[name] = self._fresh(name)
                if self.values[name].dtype == bool and len(op.inputs) == 1:
                    self._balance(op, name)
        if len(op.inputs) > 1:
            for name in op.inputs:
                self._calibrate(op, name)
        chosen, outputs = op, self._outputs(op)
        # A linear operator may be given one microbatch's term of a sum, which a squeeze would spoil.
        if not op.rule.linear and not self._is_healthy(op, outputs):
            for centre in _CENTRES:
                kernel = partial(_squeezed, kernel_of(op), centre)
                other = replace(op, definition=replace(op.definition, kernel=kernel))
                if self._is_healthy(other, results := self._outputs(other)):
                    chosen, outputs = other, results
                    break
        self.values.update(zip(op.outputs, outputs, strict=True))
        self.ops.append(chosen)
        return chosen

    def _outputs(self, op: Op) -> tuple[Array, ...]:
        return run_op(op, [self.values[name] for name in op.inputs])

    def _fresh(self, name: str) -> Array:
        tensor = self.graph.tensors[name]
        if is_float(tensor.dtype):
            gain = name in self.graph.parameters and len(tensor.shape) < 2
            return self.random.uniform(0.7, 1.3, tensor.shape) if gain else self.random.normal(size=tensor.shape)
        if tensor.dtype == "bool" or not self._is_index(name):
            return conform(self.random.random(tensor.shape) < 0.7, tensor.dtype)
        return self.random.integers(self.index_range, size=tensor.shape)

    def _is_index(self, name: str) -> bool:
        """False for a mask: integers that only ever become floats or truth values, one for one."""
        reached = [name]
        for each in reached:
            if each in self.graph.outputs:
                return True
            for position, _ in self.graph.consumers[each]:
                op = self.graph.ops[position]
                whole = [o for o in op.outputs if self.graph.tensors[o].dtype.startswith(("int", "uint"))]
                reached += [output for output in whole if output not in reached]
                if not whole and (len(op.inputs) > 1 or op.rule.outputs != op.rule.inputs):
                    return True
        return False

    def _balance(self, op: Op, name: str) -> None:
        """Choose how many truth values are true, so that a reduction of them has both results."""
        uniform = self.random.random(self.values[name].shape)
        draws = [numpy.asarray(uniform < share) for share in (0.7, 0.1, 0.9)]
        self.values[name] = max(draws, key=lambda each: numpy.std(run_op(op, [each])[0]))

    def _calibrate(self, op: Op, operand: str) -> None:
        """Scale a weight so that its product has a spread of 1, and make a vector a small offset if it is one."""
        name, chain = self._origin(operand)
        value, first_reader = self.values[name], self.graph.ops[self.graph.consumers[operand][0][0]]
        if name not in self.graph.parameters or value.dtype != float or first_reader is not op:
            return
        before = _spread(self._outputs(op)[0])
        if value.ndim < 2:
            self._set(name, self.random.normal(0, 0.1, value.shape), chain)
            after = self._outputs(op)[0]
            if not (numpy.isfinite(after).all() and (0.5 * before < _spread(after) < 2 * before or before == 0)):
                self._set(name, value, chain)
        elif op.rule.work and 1 / HUGE < before < HUGE:
            self._set(name, value / before, chain)

    def _origin(self, name: str) -> tuple[str, list[Op]]:
        """Where a tensor comes from through operators that only rearrange it and that nothing else depends on."""
        chain: list[Op] = []
        while name in self.graph.producers:
            op = self.ops[self.graph.producers[name][0]]
            is_link = len(op.inputs) == len(op.outputs) == 1 and len(self.graph.consumers[op.inputs[0]]) == 1
            if not (is_link and op.rule.linear):
                break
            chain.insert(0, op)
            name = op.inputs[0]
        return name, chain

    def _set(self, name: str, value: Array, chain: Sequence[Op]) -> None:
        self.values[name] = value
        for op in chain:
            self.values.update(zip(op.outputs, self._outputs(op), strict=True))

    def _is_healthy(self, op: Op, outputs: tuple[Array, ...]) -> bool:
        inputs = [self.values[name] for name in op.inputs]
        masked = any(numpy.any(value < -HUGE) for value in inputs)
        for value in outputs:
            if value.dtype == float and not (numpy.all(value < HUGE) and (masked or numpy.all(value > -HUGE))):
                return False
        slots, ends = slots_among(op.inputs, self.differentiated), slots_among(op.outputs, self.differentiated)
        if not slots or not ends:
            return True
        pull_back = linearise(partial(run_op, op), inputs, slots, ends)
        slopes = pull_back({end: self.random.normal(size=outputs[end].shape) for end in ends})
        steepest = numpy.max([numpy.max(numpy.abs(slope), initial=0) for slope in slopes.values()])
        return bool(_TINY < steepest < HUGE)


def _spread(value: Array) -> float:
    usual = numpy.extract(numpy.abs(value) < HUGE, value)
    return float(numpy.std(usual)) if len(usual) else 0.0


def _squeezed(kernel: Kernel, centre: float, shard: Shard, *inputs: Array) -> Any:
    def squeeze(value: Array) -> Array:
        # Exactly rounded arithmetic only, so that equal elements stay equal wherever they lie in memory.
        value = np.clip(value, -HUGE, HUGE)
        return centre + 0.4 * value / (1 + np.abs(value))

    return kernel(shard, *(squeeze(value) if value.dtype == float else value for value in inputs))
