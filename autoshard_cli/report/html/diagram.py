"""The graph as a column of boxes. Communication is a box on its edge, and a run of layers is drawn once."""

from collections import Counter
from collections.abc import Hashable

from msgspec import Struct, field

from autoshard_cli import figures
from autoshard_cli.figures import counted, size
from autoshard_cli.plan.schema import Plan, PlannedOp, Step, TensorUse
from autoshard_cli.report.folding import fold, folded_name, place_in_run
from autoshard_cli.report.html.views import Views
from autoshard_cli.report.phrases import collective, cuts, members

PITCH, HEIGHT = 52, 38
_LANE, _MOST_LANES, _STEM = 9, 10, 36
_MOST_BOXES = 600
_MOVES = ("forward", "redistribution", "pipeline")


class Box(Struct, frozen=True):
    kind: str  # "input", "op", "loss", "local", the role of a step between devices, or a "stage" boundary
    title: str
    detail: str
    view: int | None
    chips: list[tuple[str, int]] = field(default_factory=list)  # the traffic of an operator's parameters


class Diagram(Struct, frozen=True):
    boxes: list[Box]
    edges: list[tuple[str, bool]]  # an SVG path, and whether data moves between devices along it
    runs: list[tuple[int, int, int]]  # the first and last box of a layer, and its copies
    gutter: int
    left_out: int  # operators


def draw_diagram(plan: Plan, views: Views) -> Diagram:
    alike = fold((op for op in plan.ops if not op.constant), place_in_run)
    column = _Column(plan, views)
    runs: dict[int, tuple[int, int, int]] = {}
    left_out = 0
    for copies in alike:
        if len(column.boxes) >= _MOST_BOXES:
            left_out += len(copies)
            continue
        column.add_boundary(copies[0])
        box = column.add_op(copies)
        if (layer := copies[0].layer) and len(copies) > 1:
            runs[layer[0]] = (runs.get(layer[0], (box,))[0], len(column.boxes) - 1, len(copies))
    if plan.loss and not left_out:
        column.add_loss(plan.loss.tensor, plan.loss.divisor)
    edges, gutter = _route(sorted(column.links), [box.kind for box in column.boxes])
    return Diagram(column.boxes, edges, list(runs.values()), gutter, left_out)


class _Column:
    def __init__(self, plan: Plan, views: Views) -> None:
        self.plan, self.views = plan, views
        self.boxes: list[Box] = []
        self.links: set[tuple[int, int]] = set()
        self.steps = {steps[0].op: steps for steps in fold(plan.comm, lambda step: step.op)}
        self.moves = {steps[0].tensor: steps for steps in fold(plan.comm, lambda step: step.tensor)}
        self.layers = {op.name: op.layer for op in plan.ops}
        self.origins = {use.tensor: (place_in_run(op), slot) for op in plan.ops for slot, use in enumerate(op.outputs)}
        self.parameters = {each.name for each in plan.parameters}
        self.holders: dict[Hashable, int | None] = {}  # by origin, the box that a tensor last came out of
        self.run_stages: dict[int, dict[int, int]] = {}  # the stage on which each copy of each run starts
        for op in plan.ops:
            if op.layer and not op.constant:
                self.run_stages.setdefault(op.layer[0], {}).setdefault(op.layer[1], op.stage)
        self.boundary: Box | None = None

    def add_boundary(self, op: PlannedOp) -> None:
        """Where the boxes that follow lie on other stages than those before."""
        copies = Counter(self.run_stages[op.layer[0]].values() if op.layer else [op.stage])
        if len(copies) > 1:
            counts = " to ".join(map(str, sorted({min(copies.values()), max(copies.values())})))
            box = Box("stage", f"Stages {figures.runs(copies)}", f"each runs {counts} of the copies below", None)
        else:
            box = Box("stage", f"Stage {op.stage}", "", None)
        if self.plan.schedule.stages > 1 and box != self.boundary:
            self.boundary = box
            self._add(box)

    def add_op(self, copies: list[PlannedOp]) -> int:
        """The first copy, with the steps before and after it. Returns its box."""
        op = copies[0]
        steps = self.steps.get(op.name, [])
        results = [use.tensor for use in op.outputs]
        sources = [self._source(op, use) for use in op.inputs]
        for step in steps:
            slots = [at for at, use in enumerate(op.inputs) if use.tensor == step.tensor]
            if step.role in ("redistribution", "pipeline") and slots:
                slots = [step.input] if step.input in slots and not step.shared else slots
                moved = self._add_step(step, sources[slots[0]], step.tensor)
                sources = [moved if at in slots else source for at, source in enumerate(sources)]
                if step.shared:
                    self.holders[self.origins.get(step.tensor, step.tensor)] = moved
        box = self._add(_op_box(copies, steps, self.views), *sources)
        self.holders |= {self.origins[name]: box for name in results}
        for step in steps:
            if step.role == "forward" or step.tensor in results:
                origin = self.origins[step.tensor if step.tensor in results else results[0]]
                self.holders[origin] = self._add_step(step, self.holders[origin], step.tensor)
        for slot, name in enumerate(results):
            source = self.holders[self.origins[name]]
            for step in self.moves.get(name, []):
                later = self.layers.get(step.op)
                if step.role == "redistribution" and op.layer and later and later[:2] == (op.layer[0], op.layer[1] + 1):
                    source = self._add_step(step, source, "to the next layer")
            self._add_sends_between_copies([each.outputs[slot].tensor for each in copies], source)
        return box

    def add_loss(self, tensor: str, divisor: int) -> None:
        source = self.holders.get(self.origins.get(tensor, tensor))
        self._add(Box("loss", "Loss", f"{tensor}; each device divides its gradient by {divisor}", None), source)

    def _source(self, op: PlannedOp, use: TensorUse) -> int | None:
        """An input of the graph gets its box above its first consumer."""
        name = use.tensor
        if name not in self.origins and name not in self.parameters and name not in self.holders:
            detail = f"input, {figures.product(use.shape)} {use.dtype}"
            self.holders[name] = self._add(Box("input", name, detail, self.views.of_input(op, use)))
        return self.holders.get(self.origins.get(name, name))

    def _add_sends_between_copies(self, tensors: list[str], source: int | None) -> None:
        """Those to a first copy are drawn above it."""
        sends = [step for name in tensors for step in self.moves.get(name, []) if step.role == "pipeline"]
        if inside := [step for step in sends if (layer := self.layers[step.op]) and layer[1] > 0]:
            detail = f"at {counted(len(inside), 'stage boundary', 'stage boundaries')}: {size(inside[0].bytes)}"
            self._add(Box("pipeline", inside[0].kind, detail, self.views.of_step(inside[0])), source)

    def _add_step(self, step: Step, source: int | None, subject: str) -> int:
        if step.group is None:
            return self._add(Box("local", step.kind, f"{subject}: local", None), source)
        detail = f"{size(step.bytes)}, ranks {members(self.plan, step)}: {subject}"
        return self._add(Box(step.role, collective(step), detail, self.views.of_step(step)), source)

    def _add(self, box: Box, *sources: int | None) -> int:
        self.links |= {(source, len(self.boxes)) for source in sources if source is not None}
        self.boxes.append(box)
        return len(self.boxes) - 1


def _op_box(copies: list[PlannedOp], steps: list[Step], views: Views) -> Box:
    op, name = copies[0], folded_name([each.name for each in copies])
    varies = " (other layers differ)" if any(each.strategy != op.strategy for each in copies) else ""
    traffic = [step for step in steps if step.role in ("mirror", "optimizer") and step.group]
    chips = {step.kind: views.of_step(step) for step in traffic}
    return Box("op", name, f"{op.type}, {cuts(op, 'not cut')}{varies}", views.of_output(op), list(chips.items()))


def _route(links: list[tuple[int, int]], kinds: list[str]) -> tuple[list[tuple[str, bool]], int]:
    """Neighbours are joined straight down. Each other source takes a lane on the left, the shortest innermost."""

    def neighbours(source: int, target: int) -> bool:
        return all(kind == "stage" for kind in kinds[source + 1 : target])

    reach = dict(links)  # they are sorted, so each source keeps its last target
    taken: list[list[tuple[int, int]]] = [[] for _ in range(_MOST_LANES)]
    lanes = {}
    for source in sorted(
        {source for source, target in links if not neighbours(source, target)}, key=lambda at: (reach[at] - at, at)
    ):
        clashes = [sum(low <= reach[source] and source <= high for low, high in spans) for spans in taken]
        lanes[source] = clashes.index(min(clashes))
        taken[lanes[source]].append((source, reach[source]))
    gutter = _LANE * (max(lanes.values(), default=0) + 3)
    edges = []
    for source, target in links:
        if neighbours(source, target):
            path = f"M{gutter + _STEM} {source * PITCH + HEIGHT}V{target * PITCH - 1}"
        else:
            lane = gutter - _LANE * (lanes[source] + 1.6)
            path = f"M{gutter} {source * PITCH + HEIGHT - 7}H{lane:g}V{target * PITCH + 8}H{gutter - 1}"
        edges.append((path, kinds[source] in _MOVES or kinds[target] in _MOVES))
    return edges, gutter
