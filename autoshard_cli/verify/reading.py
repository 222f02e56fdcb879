"""Turn a plan into an executable, following every slice's shape and stage at full size on the way."""

from functools import lru_cache
from itertools import zip_longest

from autoshard_cli.graph.axes import trace_axis
from autoshard_cli.graph.model import Graph, Op
from autoshard_cli.ops.rule import Cut, Dims, Rule
from autoshard_cli.plan.schema import Plan, PlannedOp, TensorUse
from autoshard_cli.verify.executable import (
    Axes,
    Cuts,
    Executable,
    InputRoute,
    Instruction,
    Leaf,
    OutputRoute,
    Transfer,
    Transfers,
    WorkerAxis,
    WorkerLayout,
    count,
)
from autoshard_cli.verify.parameters import read_parameter
from autoshard_cli.verify.steps import Reader, describe, divides, piece


def read_executable(graph: Graph, plan: Plan) -> Executable:
    """Raises FaultyPlanError at the first operator that could not run as the plan is written."""
    return _Walk(graph, plan).executable()


@lru_cache(maxsize=4096)
def _layout(dims: Dims, factors: tuple[Axes, ...], partial: Axes = ()) -> WorkerLayout:
    return WorkerLayout(tuple(tuple(axis for factor in dim for axis in factors[factor]) for dim in dims), partial)


class _Walk:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan, self.reader = graph, plan, Reader(plan)
        self.passes = (
            (WorkerAxis(self.reader.devices, plan.schedule.microbatches),) if plan.schedule.microbatches > 1 else ()
        )
        self.batch = trace_axis(graph, "batch", 0)
        self.parameters = {parameter.name: parameter for parameter in plan.parameters}
        self.leaves: dict[str, Leaf] = {}
        self.cuts: dict[str, Cuts] = {}  # of each tensor, as its consumers find it
        self.stages: dict[str, set[int]] = {}  # that have it
        self.summed: set[str] = set()  # each pass computes one term
        self.fixed = {name for name, parameter in graph.parameters.items() if not parameter.trainable}

    def executable(self) -> Executable:
        graph, plan, reader = self.graph, self.plan, self.reader
        reader.op = graph.ops[0].name
        if reader.devices * plan.schedule.stages != plan.devices or not 0 <= plan.rank < plan.devices:
            raise reader.fault(f"{plan.devices} devices do not fit {plan.schedule.stages} stages and rank {plan.rank}")
        if plan.schedule.microbatches < 1 or self.batch.size % plan.schedule.microbatches:
            raise reader.fault(f"{plan.schedule.microbatches} microbatches do not divide a batch of {self.batch.size}")
        instructions = {}
        for position, (op, planned) in enumerate(zip_longest(graph.ops, plan.ops)):
            reader.op, reader.stage = (op or planned).name, 0
            if not op or not planned or (op.name, op.type) != (planned.name, planned.type):
                raise reader.fault(f"the plan and the graph differ in operator number {position}")
            if not 0 <= planned.stage < plan.schedule.stages:
                raise reader.fault(f"there is no stage {planned.stage}")
            reader.stage = planned.stage
            instructions[op.name] = self._instruction(
                op, planned, self.batch.factors.get(position) if self.passes else None
            )
        for name in self.parameters.keys() - self.leaves.keys():
            reader.take("parameter", name)  # nothing reads it, so its steps change nothing
        reader.require_all_taken()
        ranks = tuple(range(reader.devices))
        return Executable(ranks, reader.devices, plan.schedule.microbatches, instructions, self.leaves, self._divisor())

    def _divisor(self) -> int | None:
        loss, reader, objective = self.plan.loss, self.reader, self.graph.objective
        is_inference = loss is None and self.plan.origin.options.phase == "inference"
        if is_inference or objective not in self.graph.differentiated:
            return None
        planned = self.plan.ops[self.graph.producers[objective][0]]
        reader.op, reader.stage = planned.name, planned.stage
        if loss is None:
            raise reader.fault("the plan is for training, but names no loss")
        if (loss.op, loss.tensor) != (planned.name, objective):
            raise reader.fault(f"the plan's loss is {loss.tensor!r} of {loss.op!r}, but the graph's is {objective!r}")
        if loss.divisor < 1:
            raise reader.fault(f"the loss divisor is {loss.divisor}")
        return loss.divisor

    def _instruction(self, op: Op, planned: PlannedOp, batch: int | None) -> Instruction:
        reader, rule = self.reader, op.rule
        listed = tuple(tuple(use.tensor for use in uses) for uses in (planned.inputs, planned.outputs))
        if listed != (op.inputs, op.outputs):
            raise reader.fault("the plan and the graph differ in its tensors")
        on_devices = self._factors(rule, planned)
        if planned.constant and (any(on_devices) or not self.fixed.issuperset(op.inputs)):
            raise reader.fault("it is marked constant, but is cut or depends on data or weights")
        factors = tuple(self.passes + axes if f == batch else axes for f, axes in enumerate(on_devices))
        if not planned.constant:
            self._require_legal(rule, factors, batch)

        inputs = []
        for slot, (use, dims) in enumerate(zip(planned.inputs, rule.inputs, strict=True)):
            if self._stated(use, planned) != _layout(dims, on_devices):
                raise reader.fault(f"the map {use.map} of {use.tensor!r} is not what the operator's factors give")
            layout = _layout(dims, factors, self.passes if use.tensor in self.summed else ())
            inputs.append(InputRoute(self._feed(op, slot, layout, planned.constant), layout))
        exchanges = tuple(self._exchange(op, index, batch) for index in range(len(rule.exchanges)))
        for exchange, transfers in zip(rule.exchanges, exchanges, strict=True):
            if exchange.kind == "RealDiv" and not planned.constant:  # exact here, whichever axes are shortened later
                parts = count(axis for factor in exchange.over for axis in factors[factor])
                divisor = count(axis for transfer in transfers for axis in transfer.group)
                if transfers and divisor != parts:
                    raise reader.fault(f"its mean has {parts} parts, but is divided by {divisor}")
        outputs = tuple(self._output(op, planned, slot, factors, batch) for slot in range(len(op.outputs)))
        return Instruction(planned.stage, planned.constant, factors, tuple(inputs), exchanges, outputs)

    def _factors(self, rule: Rule, planned: PlannedOp) -> tuple[Axes, ...]:
        reader, matrix, names = self.reader, planned.device_matrix, [factor.name for factor in rule.factors]
        if len(planned.factors) != len(matrix) or not set(planned.factors) <= {None, *names}:
            raise reader.fault(f"the factors {planned.factors} do not fit the device matrix {matrix} and rule {rule}")
        reader.axes(matrix, [])
        numbered = list(enumerate(reversed(planned.factors)))[::-1]
        factors = tuple(reader.axes(matrix, [number for number, cut in numbered if cut == name]) for name in names)
        strategy = [list(_layout(dims, factors).cuts) for dims in rule.described]
        if planned.strategy != strategy:
            raise reader.fault(f"its strategy is {planned.strategy}, but its device matrix and factors give {strategy}")
        return factors

    def _require_legal(self, rule: Rule, factors: tuple[Axes, ...], batch: int | None) -> None:
        for index, (factor, cut) in enumerate(zip(rule.factors, map(count, factors), strict=True)):
            forbidden = factor.cut is Cut.WHOLE or (index == batch and factor.rigid)
            if cut > 1 and (forbidden or factor.size % cut or factor.size < cut * factor.least):
                raise self.reader.fault(f"{factor.name!r}, of size {factor.size} in {rule}, cannot be cut in {cut}")
        for major, minor in rule.nested_factors:
            if factors[minor] and count(factors[major]) != rule.factors[major].size:
                raise self.reader.fault(f"its cut of {rule.factors[minor].name!r} leaves slices with gaps")

    def _stated(self, use: TensorUse, planned: PlannedOp) -> WorkerLayout:
        layout, shape = self.reader.layout(planned.device_matrix, use.map, use.partial), self._shape(use.tensor)
        if tuple(use.shape) != shape or not divides(layout.cuts, shape) or use.slice != piece(shape, layout.cuts):
            raise self.reader.fault(f"the shape, map and slice of {use.tensor!r} do not fit its shape {list(shape)}")
        return layout

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.graph.tensors[name].shape

    def _feed(self, op: Op, slot: int, layout: WorkerLayout, constant: bool) -> Transfers:
        reader, name = self.reader, op.inputs[slot]
        if name not in self.cuts:
            self._leaf(name, layout)
        if reader.stage not in self.stages[name] and not constant:
            having = sorted(self.stages[name])
            raise reader.fault(f"{name!r} is on stages {having}, and nothing brings it to stage {reader.stage}")
        transfers, cuts = reader.follow(reader.take("input", op.name, slot, name), self._shape(name), self.cuts[name])
        if cuts != layout.cuts and not (constant and name in self.graph.producers):
            got, wanted = piece(self._shape(name), cuts), piece(self._shape(name), layout.cuts)
            raise reader.fault(f"{name!r} arrives in slices of {got}, but the operator needs {wanted}")
        return transfers

    def _leaf(self, name: str, first_use: WorkerLayout) -> None:
        if name in self.graph.inputs:
            leaf = Leaf(self._arrival(name, first_use), dict.fromkeys(range(self.plan.schedule.stages), ()), ())
        elif name in self.parameters:
            trained = self.plan.loss is not None and name in self.graph.differentiated
            leaf = read_parameter(self.reader, self.parameters[name], self._shape(name), trained)
        else:
            raise self.reader.fault(f"the plan does not say how parameter {name!r} is held")
        self.leaves[name] = leaf._replace(shared=self._publish(name, leaf.layout, set(leaf.gathers)))

    def _arrival(self, name: str, first_use: WorkerLayout) -> WorkerLayout:
        """An input comes as its first consumer wants it, unless the plan says how it comes."""
        listed = next((each for each in self.plan.inputs if each.tensor == name), None)
        if listed is None:
            return first_use
        layout = self.reader.layout(listed.device_matrix, listed.map)
        layout = self._in_passes(layout, self.batch.dims.get(name))
        if not divides(layout.cuts, self._shape(name)):
            raise self.reader.fault(f"the map {listed.map} of input {name!r} does not fit its shape")
        return layout

    def _in_passes(self, layout: WorkerLayout, dim: int | None, summed: bool = False) -> WorkerLayout:
        dims = tuple(self.passes + axes if at == dim else axes for at, axes in enumerate(layout.dims))
        return WorkerLayout(dims, layout.partial + (self.passes if summed else ()))

    def _exchange(self, op: Op, index: int, batch: int | None) -> Transfers:
        exchange = op.rule.exchanges[index]
        transfers = tuple(
            self.reader.transfer(step, [exchange.kind]) for step in self.reader.take("exchange", op.name, index)
        )
        return (
            (*transfers, Transfer(self.passes)) if exchange.kind == "RealDiv" and batch in exchange.over else transfers
        )

    def _output(
        self, op: Op, planned: PlannedOp, slot: int, factors: tuple[Axes, ...], batch: int | None
    ) -> OutputRoute:
        reader, name, dims = self.reader, op.outputs[slot], op.rule.outputs[slot]
        computed, stated = _layout(dims, factors), self._stated(planned.outputs[slot], planned)
        if stated.partial and name in (*self.graph.outputs, self.graph.objective):
            raise reader.fault(f"the result {name!r} is left as a partial sum")
        carried = next((at for at, dim in enumerate(dims) if batch in dim), None)
        if planned.constant:
            self.fixed.add(name)
        elif carried is None and (batch is not None or not self.summed.isdisjoint(op.inputs)):
            self.summed.add(name)
        layout = published = self._in_passes(stated, carried, name in self.summed)
        transfers, cuts = reader.follow(reader.take("output", op.name, name), self._shape(name), computed.cuts)
        if cuts != layout.cuts or not divides(cuts, self._shape(name)):
            got, wanted = piece(self._shape(name), cuts), piece(self._shape(name), layout.cuts)
            raise reader.fault(f"{name!r} is computed in slices of {got}, but its map says {wanted}")
        stages = range(self.plan.schedule.stages) if planned.constant else [planned.stage]
        shared = self._publish(name, layout, set(stages))
        for listed in planned.shared:
            if listed.tensor == name and len(listed.map) == len(dims):
                published = reader.layout(listed.device_matrix, listed.map)
                published = self._in_passes(published, carried, name in self.summed)
        if published.cuts != self.cuts[name]:
            got = piece(self._shape(name), self.cuts[name])
            raise reader.fault(f"the shared steps of {name!r} leave slices of {got}, which its shared map denies")
        return OutputRoute(computed, transfers, layout, shared, published)

    def _publish(self, name: str, layout: WorkerLayout, stages: set[int]) -> Transfers:
        """Follow a tensor through its shared steps and its Sends, and return the first."""
        reader, home = self.reader, self.reader.stage
        shared, self.cuts[name] = reader.follow(reader.take("shared", name), self._shape(name), layout.cuts)
        for step in reader.take("send", name):
            ends = step.stages
            if len(ends) != 2 or ends[0] not in stages or not 0 <= ends[1] < self.plan.schedule.stages:
                raise reader.fault(f"{describe(step)} joins stages {ends}, but the tensor is on {sorted(stages)}")
            if name in self.graph.parameters:
                raise reader.fault(f"{describe(step)} moves a parameter, which each stage must hold for itself")
            reader.stage = step.stage if step.stage in ends else ends[0]
            if reader.transfer(step, ["Send"]).group:
                raise reader.fault(f"{describe(step)} has axes, but a Send joins two ranks")
            reader.stage = home
            stages.add(ends[1])
        self.stages[name] = stages
        return shared
