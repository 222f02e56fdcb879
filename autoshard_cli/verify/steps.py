"""Read a plan's steps and layouts from their JSON fields, and fault those that contradict themselves."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache
from math import prod

from autoshard_cli.ops.rule import Shape
from autoshard_cli.plan.schema import Map, Plan, Step, map_axes
from autoshard_cli.verify.executable import Axes, Cuts, Transfer, Transfers, WorkerAxis, WorkerLayout
from autoshard_cli.verify.result import Divergence

_MUST_AND_MAY = {
    "AllReduce": ({"reduce"}, set()),
    "AllGather": ({"concat"}, set()),
    "ReduceScatter": ({"reduce", "split"}, set()),
    "AllToAll": ({"concat"}, {"split"}),
    "Permute": ({"concat", "split"}, set()),
    "Slice": ({"split"}, set()),
    "NeighborExchange": (set(), set()),
    "RealDiv": (set(), set()),
    "Send": (set(), set()),
}
_LOCAL = {"Slice", "RealDiv"}
_MOVING = ("AllReduce", "AllGather", "ReduceScatter", "AllToAll", "Permute", "Slice")


class FaultyPlanError(Exception):
    """The plan cannot be run as written."""

    def __init__(self, divergence: Divergence) -> None:
        super().__init__(str(divergence))
        self.divergence = divergence


class Reader:
    """Hands out each step once, and knows which operator and stage a fault belongs to."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.devices = max(1, plan.devices // max(1, plan.schedule.stages))
        self.op, self.stage = "", 0
        self._axes: dict[Hashable, Axes] = {}
        self._unread: dict[Hashable, list[Step]] = defaultdict(list)
        for step in plan.comm:
            self._unread[_key(step)].append(step)

    def fault(self, reason: str) -> FaultyPlanError:
        return FaultyPlanError(Divergence(self.op, self.stage * self.devices + self.plan.rank % self.devices, reason))

    def take(self, *key: Hashable) -> list[Step]:
        return self._unread.pop(key, [])

    def require_all_taken(self) -> None:
        for step, *_ in self._unread.values():
            self.op, self.stage = step.op, step.stage
            raise self.fault(f"{describe(step)} belongs to nothing in the graph")

    def axes(self, matrix: Sequence[int], numbers: Sequence[int]) -> Axes:
        """Axes counted from the right of a device matrix."""
        key = tuple(matrix), tuple(numbers)
        if key not in self._axes:
            self._axes[key] = self._checked_axes(matrix, numbers)
        return self._axes[key]

    def _checked_axes(self, matrix: Sequence[int], numbers: Sequence[int]) -> Axes:
        if prod(matrix) != self.devices or min(matrix, default=1) < 1:
            raise self.fault(f"the device matrix {matrix} does not hold the {self.devices} devices of a stage")
        if len(set(numbers)) < len(numbers) or not all(0 <= number < len(matrix) for number in numbers):
            raise self.fault(f"{list(numbers)} are not distinct axes of the device matrix {matrix}")
        found = (WorkerAxis(prod(matrix[len(matrix) - number :]), matrix[-1 - number]) for number in numbers)
        return tuple(axis for axis in found if axis.size > 1)

    def layout(self, matrix: Sequence[int], entries: Map, partial: Sequence[int] = ()) -> WorkerLayout:
        dims = list(map(map_axes, entries))
        self.axes(matrix, [*partial, *(number for numbers in dims for number in numbers)])
        return WorkerLayout(tuple(self.axes(matrix, numbers) for numbers in dims), self.axes(matrix, sorted(partial)))

    def transfer(self, step: Step, kinds: Sequence[str] = _MOVING) -> Transfer:
        if step.kind not in kinds:
            raise self.fault(f"{describe(step)} stands where only {' or '.join(kinds)} can")
        if step.stage != self.stage:
            raise self.fault(f"{describe(step)} is on stage {step.stage}, but its data is on stage {self.stage}")
        group = self.axes(step.device_matrix, sorted(step.axes, reverse=True))
        concat, split = step.concat, step.split
        if step.flat:
            whole_group = [(number, 0) for number in sorted(step.axes, reverse=True)]
            concat = concat or (whole_group if step.kind == "AllGather" else [])
            split = split or (whole_group if step.kind == "ReduceScatter" else [])
        must, may = _MUST_AND_MAY[step.kind]
        given = {name for name, field in {"reduce": step.reduce, "concat": concat, "split": split}.items() if field}
        if not must <= given <= must | may:
            raise self.fault(f"{describe(step)} needs {sorted(must)} of reduce, concat and split, not {sorted(given)}")
        members = self._members(step, group)
        transfer = Transfer(group, step.reduce, self._pairs(step, concat), self._pairs(step, split), step.flat)
        exchanged = {axis for axis, _ in transfer.concat or (transfer.split if step.reduce else ())}
        if (concat or (split and step.reduce)) and exchanged != set(group):
            raise self.fault(f"{describe(step)} has the axes {step.axes}, but joins or scatters along others")
        return transfer._replace(divisor=members) if step.mean else transfer

    def _pairs(self, step: Step, pairs: Sequence[tuple[int, int]]) -> tuple[tuple[WorkerAxis, int], ...]:
        self.axes(step.device_matrix, [number for number, _ in pairs])
        return tuple((axis, dim) for number, dim in pairs for axis in self.axes(step.device_matrix, [number]))

    def _members(self, step: Step, group: Axes) -> int:
        """Require that the step's named group is the one that its axes give, and count it."""
        if step.kind in _LOCAL:
            return 1
        ranks = _ranks(self.plan.rank % self.devices, group, tuple(step.stages or [step.stage]), self.devices)
        if step.group not in self.plan.groups:
            raise self.fault(f"{describe(step)} names the group {step.group!r}, which the plan does not define")
        for listed in (self.plan.groups[step.group], step.rank_list):
            if listed is not None and listed != ranks:
                raise self.fault(f"{describe(step)} lists the ranks {_few(listed)}, but its axes give {_few(ranks)}")
        return len(ranks)

    def follow(self, steps: Sequence[Step], shape: Shape, cuts: Cuts) -> tuple[Transfers, Cuts]:
        """Steps on a tensor, and how it is cut after them."""
        transfers = []
        for step in steps:
            transfers.append(self.transfer(step))
            if step.flat or step.mean or step.stages:
                raise self.fault(f"{describe(step)} sets flat, mean or stages, which only a parameter's steps have")
            cuts = self.cuts_after(step, transfers[-1], shape, cuts)
        return tuple(transfers), cuts

    def cuts_after(self, step: Step, transfer: Transfer, shape: Shape, cuts: Cuts) -> Cuts:
        after = transfer.cuts_after(cuts)
        known = all(0 <= dim < len(shape) for _, dim in transfer.concat + transfer.split)
        if not known or transfer.joins_too_much(cuts) or not divides(after, shape):
            raise self.fault(f"{describe(step)} does not fit slices {piece(shape, cuts)} of shape {list(shape)}")
        return after


@lru_cache(maxsize=1024)
def _ranks(place: int, group: Axes, stages: tuple[int, ...], stage_size: int) -> list[int]:
    places = [place]
    for stride, size in group:
        places = [each + (i - each // stride % size) * stride for each in places for i in range(size)]
    return sorted(stage * stage_size + each for stage in stages for each in places)


def _key(step: Step) -> Hashable:
    if step.role in ("mirror", "optimizer"):
        return "parameter", step.tensor
    if step.role == "pipeline":
        return "send", step.tensor
    if step.role == "redistribution":
        return ("shared", step.tensor) if step.shared else ("input", step.op, step.input, step.tensor)
    return ("output", step.op, step.tensor) if step.exchange is None else ("exchange", step.op, step.exchange)


def _few(ranks: list[int]) -> str:
    return str(ranks) if len(ranks) <= 16 else f"{str(ranks[:16])[:-1]}, ... ({len(ranks)} in all)]"


def describe(step: Step) -> str:
    return f"the {step.role} {step.kind} of {step.tensor!r}"


def divides(cuts: Cuts, shape: Shape) -> bool:
    return len(cuts) == len(shape) and not any(extent % cut for extent, cut in zip(shape, cuts, strict=True))


def piece(shape: Shape, cuts: Cuts) -> list[int]:
    return [extent // cut for extent, cut in zip(shape, cuts, strict=True)]
