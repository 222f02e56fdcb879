"""A plan on one mesh of named axes, which is how JAX and DTensor see devices. Axes count from the left."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import prod

from autoshard_cli.errors import InputError
from autoshard_cli.frameworks.features import SEARCH_AGAIN
from autoshard_cli.frameworks.registry import framework
from autoshard_cli.frameworks.torch.operator_runtime.records import Axes, MeshMove, Pairs
from autoshard_cli.graph.axes import trace_axis
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.schema import Map, Plan, PlannedOp, PlannedParameter, Step, map_axes
from autoshard_cli.sharding.layout import Matrix, common_matrix, parent_axes

Cuts = tuple[Axes, ...]
"""The axes that cut each dimension of a tensor, major first."""


def pairs_of(cuts: Cuts) -> Pairs:
    return tuple((axis, dim) for dim, axes in enumerate(cuts) for axis in axes)


class Grid:
    def __init__(self, target: str, graph: Graph, plan: Plan, most_axes: int | None = None) -> None:
        self.target, self.graph, self.plan = target, graph, plan
        self._most_axes = most_axes or framework(target).most_axes
        self.batch = trace_axis(graph, "batch", 0)
        self.sizes = self._mesh() or (1,)
        self.gathers = {step.tensor: step for step in plan.comm if step.role == "optimizer"}
        self._steps: dict[tuple[str, int | None], list[Step]] = defaultdict(list)
        for step in plan.comm:
            if step.role == "redistribution" and not step.shared:
                self._steps[step.op, step.input].append(step)
            elif step.role in ("forward", "redistribution") and step.exchange is None:
                self._steps[step.tensor, None].append(step)

    @property
    def names(self) -> tuple[str, ...]:
        """By what each axis cuts in most of the arithmetic."""
        votes: Counter[int] = Counter()
        for position, (op, planned) in enumerate(zip(self.graph.ops, self.plan.ops, strict=True)):
            factor = self.batch.factors.get(position)
            by_batch = () if factor is None else self.factor_axes(planned, op.rule.factors[factor].name)
            for axis in range(len(self.sizes)):
                votes[axis] += (op.rule.flops + 1) * (1 if axis in by_batch else -1)
        jobs = ["data" if votes[axis] > 0 else "model" for axis in range(len(self.sizes))]
        return tuple(job + (str(jobs[:at].count(job)) if jobs.count(job) > 1 else "") for at, job in enumerate(jobs))

    def axes(self, matrix: Sequence[int], from_right: Iterable[int]) -> Axes:
        """The mesh's axes that make up those of a device matrix."""
        parents = parent_axes(tuple(matrix) or (1,), self.sizes)
        chosen = [len(matrix) - 1 - axis for axis in from_right if matrix[-1 - axis] > 1]
        return tuple(fine for axis in chosen for fine, parent in enumerate(parents) if parent == axis)

    def factor_axes(self, op: PlannedOp, factor: str) -> Axes:
        last = len(op.factors) - 1
        return self.axes(op.device_matrix, [last - axis for axis, each in enumerate(op.factors) if each == factor])

    def cuts(self, matrix: Sequence[int], tensor_map: Map) -> Cuts:
        return tuple(self.axes(matrix, map_axes(entry)) for entry in tensor_map)

    def count(self, axes: Axes) -> int:
        return prod(self.sizes[axis] for axis in axes)

    def move(self, step: Step) -> MeshMove:
        def pairs(given: Sequence[tuple[int, int]]) -> Pairs:
            return tuple((fine, dim) for axis, dim in given for fine in self.axes(step.device_matrix, [axis]))

        group = tuple(sorted(self.axes(step.device_matrix, step.axes)))
        return MeshMove(step.kind, group, pairs(step.concat), pairs(step.split), step.gather_again)

    def moves_into(self, op: str, slot: int) -> tuple[MeshMove, ...]:
        return tuple(map(self.move, self._steps[op, slot]))

    def moves_after(self, tensor: str) -> tuple[MeshMove, ...]:
        """Those that complete an output, and then bring it to the layout that its consumers share."""
        return tuple(map(self.move, self._steps[tensor, None]))

    def wanted(self, position: int, slot: int) -> Cuts:
        op = self.plan.ops[position]
        return self.cuts(op.device_matrix, op.inputs[slot].map)

    def published(self, position: int, slot: int) -> Cuts:
        """The layout that an output's consumers start from."""
        op = self.plan.ops[position]
        made = op.outputs[slot]
        shared = [self.cuts(each.device_matrix, each.map) for each in op.shared if each.tensor == made.tensor]
        return shared[0] if shared else self.cuts(op.device_matrix, made.map)

    def arriving(self, name: str) -> Cuts:
        """The layout of an input: what its first consumer wants, with the steps on the way there undone."""
        if not self.graph.consumers[name]:
            return ((),) * len(self.graph.tensors[name].shape)
        position, slot = self.graph.consumers[name][0]
        wanted = self.wanted(position, slot)
        pairs = set(pairs_of(wanted))
        for move in reversed(self.moves_into(self.graph.ops[position].name, slot)):
            pairs = pairs - set(move.split) | set(move.concat)
        return tuple(tuple(sorted(axis for axis, each in pairs if each == dim)) for dim in range(len(wanted)))

    def stored(self, parameter: PlannedParameter) -> Cuts:
        """Optimizer sharding cuts the rows of a slice again. So does ZeRO 3, where the rows divide."""
        cuts = self.cuts(parameter.device_matrix, parameter.map)
        if parameter.name not in self.gathers:
            return cuts
        axes = self.move(self.gathers[parameter.name]).axes
        if not cuts or parameter.slice[0] % self.count(axes):
            raise InputError(
                f"--to {self.target} cannot express ZeRO 3 of parameter {parameter.name!r}: its slice "
                f"{parameter.slice} has no {self.count(axes)} equal blocks of rows",
                "Plan with --optimizer-shard, which leaves such a parameter whole.",
            )
        return (cuts[0] + axes, *cuts[1:])

    def _matrices(self) -> Iterator[tuple[Sequence[int], str]]:
        for op in self.plan.ops:
            yield op.device_matrix, f"operator {op.name!r}"
            yield from ((each.device_matrix, f"the result {each.tensor!r}") for each in op.shared)
        yield from ((step.device_matrix, f"the {step.kind} of {step.tensor!r}") for step in self.plan.comm)

    def _mesh(self) -> Matrix:
        mesh: Matrix = (self.plan.devices // self.plan.schedule.stages,)
        most = self._most_axes
        for matrix, subject in self._matrices():
            refined = common_matrix(mesh, tuple(matrix))
            if refined is None or len(refined) > most:
                cause = f"--to {self.target} needs one mesh of at most {most} axes, and {subject} "
                cause += f"has the device matrix {list(matrix)}"
                if len(mesh) > 1:
                    cause += f" beside {list(mesh)}"
                raise InputError(cause, f"{SEARCH_AGAIN} Pins must fit such a mesh too.")
            mesh = refined
        return mesh
