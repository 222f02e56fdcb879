"""What a step is, whichever operator it belongs to. Operators placed alike have copies of these."""

from collections.abc import Sequence
from functools import cache
from math import ceil, prod
from typing import Any

import numpy as np

from autoshard_cli.cost.model import Replicas, forward_bytes, forward_group
from autoshard_cli.cost.time import TimeModel
from autoshard_cli.plan.schema import Step
from autoshard_cli.planner.request import Request
from autoshard_cli.sharding.candidates import Candidates
from autoshard_cli.sharding.collectives import forward_steps, shard_replicas
from autoshard_cli.sharding.layout import Layout, Matrix, bits
from autoshard_cli.sharding.moves import steps
from autoshard_cli.sharding.placement import Placement
from autoshard_cli.sharding.site import Use
from autoshard_cli.sharding.storage import Action, Event

Fields = dict[str, Any]
LOCAL_KINDS = ("Slice", "RealDiv")


class StepFields:
    def __init__(self, request: Request, time_model: TimeModel, stages: int, passes: int) -> None:
        self.request, self.time_model, self.stages, self.passes = request, time_model, stages, passes
        self.devices = request.devices // stages
        self.moves = cache(self._moves)
        self.forward = cache(self._forward)
        self.storage = cache(self._storage)
        self.send = cache(self._send)

    def _send(self, use: Use, held: Layout) -> Step:
        pieces = prod(size for size, role in zip(held.matrix, held.roles, strict=True) if role >= 0)
        size = use.target.port_bytes(self.passes)[use.target_port] // pieces
        seconds = self._between_stages(size) * (1 + use.target.gradients[use.target_port])
        return _unplaced(
            {"role": "pipeline", "kind": "Send", "bytes": size, "seconds": seconds, "device_matrix": held.matrix}
        )

    def tie(self, replicas: Replicas) -> Step:
        """The sum of a parameter's gradients over the stages that hold it."""
        size = ceil(replicas.elements[0] * self.time_model.sync_width(replicas.width))
        collective = {"role": "mirror", "kind": "AllReduce", "reduce": "sum", "device_matrix": [self.devices]}
        return _unplaced(
            collective
            | self._mirroring(replicas)
            | {"bytes": size, "seconds": self._between_stages(size), "mean": False}
        )

    def _moves(self, use: Use, held: Layout, wanted: Layout) -> list[Step]:
        found, whole = [], use.target.port_bytes(self.passes)[use.target_port]
        for move in steps(held, wanted, self.request.policy.all_to_all) if held != wanted else ():
            again = move.kind == "AllGather" and use.saves and self.request.habits.regathers_activations
            times = 1 + use.target.gradients[use.target_port] + again
            fields = self._step("redistribution", move.kind, move.matrix, move.axes, whole / move.pieces, times)
            pairs = {"concat": _from_right(move.matrix, move.concat), "split": _from_right(move.matrix, move.split)}
            found.append(_unplaced(fields | pairs | {"gather_again": again}))
        return found

    def _forward(self, only: Candidates) -> list[tuple[int, Step]]:
        """Each with the output that it belongs to."""
        site, (family,), placement, found = only.site, only.families, only.placement(0), []
        for step in forward_steps(site, family.finish):
            if forward_group(site, family, step)[0]:
                size, mask = forward_bytes(site, self.passes, family, step)[0], _mask(placement, step.over)
                fields = self._step("forward", step.kind, placement.matrix, mask, size, 1 + step.backward)
                if step.kind == "ReduceScatter":
                    fields["split"] = [(axis, 0) for axis in fields["axes"]]
                found.append((step.output, _unplaced(fields | {"reduce": step.reduce, "exchange": step.exchange})))
        return found

    def _storage(self, replicas: Replicas) -> list[Step]:
        stored, storage, placement = replicas.stored, replicas.storage, replicas.family.placement(0)
        cutting = [factor for dim in stored.site.ports[stored.port] for factor in dim]
        copies = _mask(placement, [factor for factor in placement.factors if factor not in cutting])
        sharded = replicas.shards[0] > 1 and shard_replicas(placement.matrix, copies, replicas.group)
        matrix, gatherers, mirrors = sharded or (placement.matrix, 0, copies)
        gradient = replicas.elements[0] * self.time_model.sync_width(replicas.width)
        share, mirroring = 1 / stored.bucket, self._mirroring(replicas)
        events = replicas.events(self.request.policy)
        gathers = [event for event in events if event.action is Action.GATHER]
        scatters = [event for event in events if event.action is Action.SCATTER]
        found = []
        if gatherers and gathers:
            weights = replicas.elements[0] * self.time_model.gather_width(replicas)
            fetch = self._step("optimizer", "AllGather", matrix, gatherers, weights, len(gathers), share)
            scatter = self._step("mirror", "ReduceScatter", matrix, gatherers, gradient, len(scatters), share)
            fetch |= {"form": f"{self._form}AllGather", "flat": storage.zero > 0, "when": _when(gathers[0])}
            if storage.shards_weights:
                # The gather's adjoint is what sums the gradient.
                fetch["seconds"] += scatter["seconds"]
                fetch |= {"gather_again": len(gathers) > 1, "mean": mirroring["mean"]}
                fetch["concat"] = [(axis, 0) for axis in fetch["axes"]] if storage.by_rows else []
            else:
                found.append(scatter | mirroring | {"flat": True, "when": _when(scatters[0])})
            found.append(fetch)
        if mirrors and any(event.action is Action.MIRROR for event in events):
            size = gradient / replicas.shards[0]
            mirror = self._step("mirror", "AllReduce", matrix, mirrors, size, 1, share) | mirroring
            # A shard is summed across its groups before any device updates it and publishes the weight.
            found.insert(len(found) if storage.shards_weights else 1, mirror)
        return list(map(_unplaced, found))

    @property
    def _form(self) -> str:
        """How MindSpore marks traffic that accumulates locally and travels once a step."""
        if self.passes > 1 and (self.stages == 1 or self.request.options.settings.grad_accumulation_step):
            return "MiniStep"
        return "MicroStep" if self.stages > 1 else ""

    def _mirroring(self, replicas: Replicas) -> Fields:
        widened = self.time_model.sync_width(replicas.width) > replicas.width
        return {
            "form": f"Mirror{self._form}",
            "dtype": "float32" if widened else replicas.stored.site.dtypes[replicas.stored.port],
            "mean": self.request.options.settings.gradients_mean,
            "when": "step",
        }

    def _between_stages(self, size: int) -> float:
        return float(self.time_model.links.between_stages(self.devices).seconds("NeighborExchange", size))

    def _step(
        self, role: str, kind: str, matrix: Matrix, mask: int, size: float, times: int, share: float = 1
    ) -> Fields:
        fields = {
            "role": role,
            "kind": kind,
            "device_matrix": matrix,
            "axes": [len(matrix) - 1 - a for a in bits(mask)],
        }
        if kind in LOCAL_KINDS:
            return fields
        seconds = self.time_model.links.price(matrix, np.array([mask])).seconds(kind, size, share)[0]
        reduce = "sum" if kind in ("AllReduce", "ReduceScatter") else None
        return fields | {"reduce": reduce, "bytes": ceil(size), "seconds": times * float(seconds)}


def _unplaced(fields: Fields) -> Step:
    return Step.model_validate(fields | {"op": "", "tensor": ""})


def _when(event: Event) -> str:
    return "microbatch" if event.every_microbatch else "step"


def _mask(placement: Placement, factors: Sequence[int]) -> int:
    return sum(1 << axis for axis in placement.axes(factors) if placement.matrix[axis] > 1)


def _from_right(matrix: Matrix, pairs: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(len(matrix) - 1 - axis, dim) for axis, dim in pairs]
