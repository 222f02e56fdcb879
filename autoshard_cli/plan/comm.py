"""A solution's communication, step by step in execution order."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, prod
from typing import Any

import numpy as np

from autoshard_cli.cluster.groups import axes_of, group_name, members
from autoshard_cli.cost.model import Replicas, forward_bytes, forward_group
from autoshard_cli.plan.schema import Step
from autoshard_cli.plan.setup import Setup
from autoshard_cli.search.workbench import Solution
from autoshard_cli.sharding.collectives import forward_steps, shard_replicas
from autoshard_cli.sharding.layout import REPLICATED, Layout, Matrix, bits
from autoshard_cli.sharding.moves import steps
from autoshard_cli.sharding.placement import Placement
from autoshard_cli.sharding.site import Stored, Use

Fields = dict[str, Any]


class Communication:
    """`solution` has one candidate for each operator."""

    def __init__(self, setup: Setup, solution: Solution) -> None:
        self.solution, self.skeleton, self.graph = solution, setup.skeleton, setup.request.graph
        self.request, self.time_model = setup.request, setup.time_model
        self.passes, self.stages = solution.problem.passes, solution.ledger.partition.stages
        self.devices = self.request.devices // self.stages
        self.stage_of: list[int] = solution.ledger.stage_of.tolist()
        self.steps: list[Step] = []
        self.groups: dict[str, list[int]] = {}
        self.layout = lru_cache(maxsize=None)(self._layout)
        self.replicas = lru_cache(maxsize=None)(self._replicas)
        self._group = lru_cache(maxsize=None)(self._name_group)
        self._moves = lru_cache(maxsize=None)(self._describe_moves)
        self._forward = lru_cache(maxsize=None)(self._describe_forward)
        self._storage = lru_cache(maxsize=None)(self._describe_storage)
        present: set[tuple[str, int]] = set()
        for position, variable in self.skeleton.operator_variables.items():
            self._add_inputs(position, variable, present)
            self._add_outputs(position, variable)

    def stages_using(self, name: str) -> list[int]:
        return sorted({self.stage_of[position] for position, _ in self.graph.consumers[name]})

    def _add_inputs(self, position: int, variable: int, present: set[tuple[str, int]]) -> None:
        op, stage = self.graph.ops[position], self.stage_of[position]
        for slot, name in enumerate(op.inputs):
            use, source = self.skeleton.uses[position, slot], self.skeleton.sources.get(name)
            where = {"op": op.name, "tensor": name, "stage": stage}
            if source and (name, stage) not in present:
                present.add((name, stage))
                if name in self.graph.parameters:
                    self._add_parameter(name, where)
                elif name in self.graph.producers and self.stage_of[self.graph.producers[name][0]] != stage:
                    self._add_send(use, self.layout(*source), self.stage_of[self.graph.producers[name][0]], where)
            wanted = self.layout(variable, slot)
            held = self.layout(*source) if source else Layout(wanted.matrix, (REPLICATED,) * len(wanted.matrix))
            for fields in self._moves(use, held, wanted):
                self._add(fields, where | {"input": slot})

    def _add_outputs(self, position: int, variable: int) -> None:
        op, stage = self.graph.ops[position], self.stage_of[position]
        for slot, fields in self._forward(variable):
            self._add(fields, {"op": op.name, "tensor": op.outputs[slot], "stage": stage})
        for slot, name in enumerate(op.outputs):
            if name in self.skeleton.fan_variables:
                made, shared = self.layout(variable, len(op.inputs) + slot), self.layout(*self.skeleton.sources[name])
                first, first_slot = self.graph.consumers[name][0]
                where = {"op": self.graph.ops[first].name, "tensor": name, "stage": stage, "input": first_slot}
                for fields in self._moves(self.skeleton.fan_uses[name], made, shared):
                    self._add(fields, where | {"shared": True})

    def _add_send(self, use: Use, held: Layout, origin: int, where: Fields) -> None:
        size = use.target.port_bytes(self.passes)[use.target_port] // prod(
            held.pieces(d) for d in set(held.roles) if d >= 0
        )
        seconds = float(self.time_model.links.between_stages(self.devices).seconds("NeighborExchange", size))
        fields = {"role": "pipeline", "kind": "Send", "bytes": size, "stages": [origin, where["stage"]]}
        both_ways = 1 + use.target.gradients[use.target_port]
        self._add(
            fields | {"seconds": seconds * both_ways, "device_matrix": list(held.matrix)}, where | {"stage": origin}
        )

    def _add_parameter(self, name: str, where: Fields) -> None:
        parameter, variable = self.graph.parameters[name], self.skeleton.storage_variables[name]
        user = self.skeleton.sources[name].variable
        replicas, stages = self.replicas(variable, user), self.stages_using(name)
        where = where | {"fusion": parameter.fusion}
        for fields in self._storage(variable, user):
            self._add(fields, where | {"parameter_micro": fields["role"] == "mirror" and len(stages) > 1})
        if replicas.stored.trained and where["stage"] == stages[-1] != stages[0]:
            size = ceil(replicas.elements[0] * self.time_model.sync_width(replicas.width))
            seconds = float(self.time_model.links.between_stages(self.devices).seconds("NeighborExchange", size))
            fields = {"role": "mirror", "kind": "AllReduce", "reduce": "sum", "bytes": size, "seconds": seconds}
            tie = {"stages": stages, "when": "step", "device_matrix": [self.devices], "parameter_micro": True}
            self._add(fields | tie | {"form": "MirrorMicroStep"}, where)

    def _add(self, fields: Fields, where: Fields) -> None:
        step = Step(**fields, **where)
        if step.kind not in ("Slice", "RealDiv"):
            step.group = self._group(tuple(step.device_matrix), tuple(step.axes), tuple(step.stages or [step.stage]))
            if step.fusion == 0:
                step.reuse, step.rank_list = True, self.groups[step.group]
        self.steps.append(step)

    def _name_group(self, matrix: Matrix, axes: tuple[int, ...], stages: tuple[int, ...]) -> str:
        place = self.request.options.rank % self.devices
        within = members(axes_of(matrix, [len(matrix) - 1 - axis for axis in axes]), place)
        ranks = sorted(stage * self.devices + rank for stage in stages for rank in within)
        self.groups[group_name(ranks)] = ranks
        return group_name(ranks)

    def _layout(self, variable: int, port: int) -> Layout:
        return self.solution.placement(variable).layout(self.skeleton.site(variable).rule, port)

    def _replicas(self, variable: int, user: int) -> Replicas:
        stored = self.skeleton.variables[variable]
        assert isinstance(stored, Stored)
        family = self.solution.problem.candidates(user).families[0]
        return Replicas(stored, stored.storages[self.solution.picks[variable]], family, self.passes)

    def _describe(
        self, role: str, kind: str, matrix: Matrix, mask: int, size: float, times: int, share: float = 1
    ) -> Fields:
        price = self.time_model.links.price(matrix, np.array([mask]))
        local = kind in ("Slice", "RealDiv")
        return {
            "role": role,
            "kind": kind,
            "reduce": "sum" if kind in ("AllReduce", "ReduceScatter") else None,
            "bytes": 0 if local else ceil(size),
            "seconds": 0.0 if local else times * float(price.seconds(kind, size, share)[0]),
            "device_matrix": list(matrix),
            "axes": [len(matrix) - 1 - axis for axis in bits(mask)],
        }

    def _describe_moves(self, use: Use, held: Layout, wanted: Layout) -> list[Fields]:
        found, whole = [], use.target.port_bytes(self.passes)[use.target_port]
        for move in steps(held, wanted, self.request.policy.all_to_all) if held != wanted else ():
            again = move.kind == "AllGather" and use.saves
            times = 1 + use.target.gradients[use.target_port] + again
            fields = self._describe("redistribution", move.kind, move.matrix, move.axes, whole / move.pieces, times)
            pairs = {"concat": _from_right(move.matrix, move.concat), "split": _from_right(move.matrix, move.split)}
            found.append(fields | pairs | {"gather_again": again})
        return found

    def _describe_forward(self, variable: int) -> list[tuple[int, Fields]]:
        site, family = self.skeleton.site(variable), self.solution.problem.candidates(variable).families[0]
        placement, found = self.solution.placement(variable), []
        for step in forward_steps(site, family.finish):
            if forward_group(site, family, step)[0]:
                size = forward_bytes(site, self.passes, family, step)[0]
                mask = _mask(placement, step.over)
                fields = self._describe("forward", step.kind, placement.matrix, mask, size, 1 + step.backward)
                if step.kind == "ReduceScatter":
                    fields["split"] = [(axis, 0) for axis in fields["axes"]]
                found.append((step.output, fields | {"reduce": step.reduce, "exchange": step.exchange}))
        return found

    def _describe_storage(self, variable: int, user: int) -> list[Fields]:
        replicas, settings = self.replicas(variable, user), self.request.options.settings
        stored, storage, placement = replicas.stored, replicas.storage, self.solution.placement(user)
        cutting = [factor for dim in stored.site.ports[stored.port] for factor in dim]
        matrix, gather, mirror = (
            placement.matrix,
            0,
            _mask(placement, [f for f in placement.factors if f not in cutting]),
        )
        if replicas.shards[0] > 1:
            matrix, gather, mirror = shard_replicas(matrix, mirror, storage.shard or 0) or (matrix, gather, mirror)
        sync_width, share = self.time_model.sync_width(replicas.width), 1 / stored.bucket
        weights, gradient = replicas.elements[0] * replicas.width, replicas.elements[0] * sync_width
        form = "MiniStep" if settings.grad_accumulation_step or (self.passes > 1 == self.stages) else "MicroStep"
        form = form if self.passes > 1 or self.stages > 1 else ""
        dtype = "float32" if sync_width > replicas.width else stored.site.dtypes[stored.port]
        syncing = {"form": f"Mirror{form}", "dtype": dtype, "mean": settings.gradients_mean, "when": "step"}

        found = []
        if gather:
            fetch = self._describe("optimizer", "AllGather", matrix, gather, weights, 1, share)
            scatter = self._describe("mirror", "ReduceScatter", matrix, gather, gradient, 1, share)
            fetch |= {"form": f"{form}AllGather", "flat": storage.zero > 0, "when": "step"}
            if storage.zero in (1, 2):
                found.append(scatter | syncing | {"flat": True, "when": "step" if storage.zero == 1 else "microbatch"})
            else:
                again = stored.trained and (storage.zero == 3 or self.request.policy.regather_shards)
                fetch["seconds"] = fetch["seconds"] * (1 + again) + scatter["seconds"] * stored.trained
                fetch |= {"gather_again": again, "mean": settings.gradients_mean}
                fetch["when"] = "microbatch" if storage.zero or self.passes == 1 else "step"
                fetch["concat"] = [] if storage.zero else [(axis, 0) for axis in fetch["axes"]]
            found.append(fetch)
        if mirror and stored.trained:
            size = gradient / replicas.shards[0]
            found.append(self._describe("mirror", "AllReduce", matrix, mirror, size, 1, share) | syncing)
        return found


def _mask(placement: Placement, factors: Sequence[int]) -> int:
    return sum(1 << axis for axis in placement.axes(factors) if placement.matrix[axis] > 1)


def _from_right(matrix: Matrix, pairs: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(len(matrix) - 1 - axis, dim) for axis, dim in pairs]
