"""The operators and parameters of a plan. Like records are copies of one, which is quicker than validating each."""

from collections.abc import Sequence
from functools import cache, cached_property
from math import ceil, prod

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from autoshard_cli.cluster.groups import axes_of, members
from autoshard_cli.cost.channels import BACKWARD_KERNELS, FORWARD_KERNELS, STATIC, Channel
from autoshard_cli.cost.model import Replicas
from autoshard_cli.graph.builder import DimNames
from autoshard_cli.ops.rule import Rule, Shape
from autoshard_cli.plan.schema import Map, PlannedOp, PlannedParameter, SharedLayout, TensorUse
from autoshard_cli.planner.comm import Communication
from autoshard_cli.planner.step_fields import Fields
from autoshard_cli.sharding.layout import PARTIAL, REPLICATED, Layout, Matrix
from autoshard_cli.sharding.placement import REPEAT, Finish, Placement

_UNCUT = -1  # as MindSpore's tensor maps write it


class _Port(Struct, frozen=True, cache_hash=True):
    """The fields of a `TensorUse` that a placement decides."""

    shape: Shape
    slice: Shape
    map: tuple[int | tuple[int, ...], ...]
    partial: tuple[int, ...]


class Listing:
    def __init__(self, comm: Communication, mesh: Matrix | None, domains: Sequence[int]) -> None:
        self.comm, self.graph, self.cost_graph, self.solution = comm, comm.graph, comm.cost_graph, comm.solution
        self.settings = comm.request.options.settings
        self._domains = domains
        matrix = mesh or (comm.devices,)
        self._whole = Placement(matrix, (REPEAT,) * len(matrix), Finish.REDUCE)
        self._static_bytes = self.solution.values[:, STATIC].sum(1).tolist()
        self._described = cache(_describe)
        self._placed = cache(self._described_at)
        self._stored = cache(self._stored_as)
        self._unnamed_use = cache(_unnamed_use)
        self._use = cache(self._tensor_use)  # most operators read a tensor as it was written

    def divisor(self, position: int, slot: int) -> int:
        """How many devices hold the same slice of an output, and so count it again in the sum of their losses."""
        return self._copies(position, slot) if self.settings.loss_repeated_mean else 1

    def operators(self) -> list[PlannedOp]:
        graph, evaluator, objective = self.graph, self.solution.evaluator, self.graph.objective
        term, position, _, _ = self.cost_graph.occurrences
        values = self.solution.values
        columns = [values[:, channels].sum(1) for channels in (FORWARD_KERNELS, BACKWARD_KERNELS, [Channel.SAVED])]
        forward, backward, saved = (np.bincount(position, each[term], len(graph.ops)).tolist() for each in columns)
        chunks, segments = evaluator.partition.chunks.tolist(), evaluator.recomputation.segments.tolist()
        layers = {
            at: (number, copy, place)
            for number, run in enumerate(self.cost_graph.analysis.structure.repeats)
            for copy, positions in enumerate(run.copies)
            for place, at in enumerate(positions)
        }
        found, alike = [], dict[object, PlannedOp]()
        for at, op in enumerate(graph.ops):
            variable = self.cost_graph.operator_variables.get(at)
            fields, ports = self._placed(op.rule, variable)
            uses = list(map(self._use, op.inputs + op.outputs, ports))
            own = {
                "name": op.name,
                "stage": self.comm.stage_of[at],
                "inputs": uses[: len(op.inputs)],
                "outputs": uses[len(op.inputs) :],
                "shared": [] if variable is None else self._shared(at, variable),
                "chunk": chunks[at],
                "layer": layers.get(at),
            }
            recomputed = segments[at] >= 0 and variable is not None
            slot = op.outputs.index(objective) if objective in op.outputs else 0
            key = op.rule, op.type, variable, slot, recomputed, forward[at], backward[at], saved[at]
            if key not in alike:
                common = {
                    "type": op.type,
                    "candidates": 1 if variable is None else self._domains[variable],
                    "loss_divisor": self.divisor(at, slot),
                    "pinned": op.strategy is not None,
                    "constant": variable is None,
                    "recomputed": recomputed,
                    "forward_seconds": forward[at],
                    "backward_seconds": backward[at],
                    "saved_bytes": 0 if recomputed else round(saved[at]),
                }
                alike[key] = PlannedOp.model_validate(fields | common | own)
            found.append(alike[key].model_copy(update=own))
        return found

    def inputs(self) -> list[SharedLayout]:
        return [self._held(name) for name in self.cost_graph.input_variables]

    def parameters(self) -> list[PlannedParameter]:
        return [self._parameter(name) for name in self.graph.parameters]

    def _tensor_use(self, name: str, port: _Port) -> TensorUse:
        tensor = self.graph.tensors[name]
        return self._unnamed_use(tensor.dtype, tensor.dim_names, port).model_copy(update={"tensor": name})

    def _described_at(self, rule: Rule, variable: int | None) -> tuple[Fields, list[_Port]]:
        return self._described(rule, self._whole if variable is None else self.solution.placement(variable))

    def _shared(self, position: int, variable: int) -> list[SharedLayout]:
        op, layout, sources = self.graph.ops[position], self.comm.layout, self.cost_graph.sources
        return [
            self._held(name)
            for port, name in enumerate(op.outputs, len(op.inputs))
            if name in self.cost_graph.fan_variables and layout(*sources[name]) != layout(variable, port)
        ]

    def _held(self, name: str) -> SharedLayout:
        layout, rank = self.comm.layout(*self.cost_graph.sources[name]), len(self.graph.tensors[name].shape)
        return SharedLayout(tensor=name, device_matrix=list(layout.matrix), map=_map(layout, rank))

    def _parameter(self, name: str) -> PlannedParameter:
        tensor, source = self.graph.tensors[name], self.cost_graph.sources.get(name)
        fields = {
            "name": name,
            "dtype": tensor.dtype,
            "trainable": self.graph.parameters[name].trainable,
            "stages": self.comm.stages_using(name),
        }
        if source is None:
            whole = Layout(self._whole.matrix, (REPLICATED,) * len(self._whole.matrix))
            return PlannedParameter.model_validate(fields | _sliced(tensor.shape, whole))
        fields["memory_bytes"] = round(self._static_bytes[self.cost_graph.parameter_terms[name]])
        stored = self._stored(tensor.shape, self.comm.layout(*source), self.comm.replicas(name))
        return PlannedParameter.model_validate(fields | stored)

    def _stored_as(self, shape: Shape, layout: Layout, replicas: Replicas) -> Fields:
        fields = _sliced(shape, layout)
        piece, shards, count = fields["slice"], int(replicas.shards[0]), int(replicas.count[0])
        fields["zero"] = replicas.storage.zero if shards > 1 else 0
        if fields["zero"] == 3:
            fields["stored_slice"] = [ceil(prod(piece) / shards)]
        elif shards > 1 and not fields["zero"]:
            fields["stored_slice"] = [piece[0] // shards, *piece[1:]]
            if not self.settings.optimizer_weight_shard_aggregated_save:
                ranks = members(axes_of(layout.matrix, layout.axes(REPLICATED)), 0)
                fields |= {"shard_size": shards, "shard_step": (ranks[-1] - ranks[0]) // (count - 1)}
        if replicas.stored.trained:
            fields["gradient_scale"] = self._copies_of_loss / (count if self.settings.gradients_mean else 1)
        return fields

    def _copies(self, position: int, slot: int) -> int:
        op = self.graph.ops[position]
        port = self._placed(op.rule, self.cost_graph.operator_variables.get(position))[1][len(op.inputs) + slot]
        return self.comm.devices * prod(port.slice) // prod(port.shape)

    @cached_property
    def _copies_of_loss(self) -> int:
        """How many times the loss is counted, after the divisor."""
        at = self.graph.producers[self.graph.objective]
        return self._copies(*at) // self.divisor(*at)


def _describe(rule: Rule, placement: Placement) -> tuple[Fields, list[_Port]]:
    """The fields of an operator, and of each of its tensors, that its placement decides."""
    ports = []
    for port, dims in enumerate(rule.ports):
        layout, shape = placement.layout(rule, port), rule.shape(dims)
        partial = tuple(len(layout.matrix) - 1 - axis for axis in layout.axes(PARTIAL))
        tensor_map = tuple(tuple(each) if isinstance(each, list) else each for each in _map(layout, len(shape)))
        ports.append(_Port(shape, tuple(layout.slice(shape)), tensor_map, partial))
    fields = {
        "strategy": placement.strategy(rule),
        "device_matrix": placement.matrix or (1,),
        "factors": [None if f == REPEAT else rule.factors[f].name for f in placement.factors or (REPEAT,)],
        "repeated_calc": placement.cut([REPEAT]),
        "keeps_own_result": placement.keeps_own_result(rule),
    }
    return fields, ports


def _unnamed_use(dtype: str, dim_names: DimNames, port: _Port) -> TensorUse:
    return TensorUse.model_validate(asdict(port) | {"tensor": "", "dtype": dtype, "dim_names": dim_names})


def _sliced(shape: Shape, layout: Layout) -> Fields:
    """The fields of a parameter that its layout decides."""
    piece, tensor_map = layout.slice(shape), _map(layout, len(shape))
    return {"shape": shape, "slice": piece, "stored_slice": piece, "device_matrix": layout.matrix, "map": tensor_map}


def _map(layout: Layout, rank: int) -> Map:
    found: Map = []
    for dim in range(rank):
        listed = layout.axes(dim)
        cutting = [axis for axis in listed if layout.matrix[axis] > 1] or listed[:1]
        from_right = [len(layout.matrix) - 1 - axis for axis in cutting] or [_UNCUT]
        found.append(from_right if len(from_right) > 1 else from_right[0])
    return found
