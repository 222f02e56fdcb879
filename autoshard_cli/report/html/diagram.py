"""The graph as a column of boxes. Communication is a box on its edge, and a run of layers is drawn once."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from autoshard_cli.plan.schema import Plan, PlannedOp, Step
from autoshard_cli.report.figures import size
from autoshard_cli.report.folding import fold, folded_name, place
from autoshard_cli.report.html.views import Views
from autoshard_cli.report.plan_tables import collective, cuts, members

PITCH, HEIGHT = 40, 26
_LANE, _MOST_LANES, _STEM = 9, 10, 36
_MOST_BOXES = 600


@dataclass(frozen=True)
class Box:
    kind: str  # "op", or a step's role
    title: str
    detail: str
    view: int | None
    chips: list[tuple[str, int]] = field(default_factory=list)  # the traffic of an operator's parameters


@dataclass(frozen=True)
class Diagram:
    boxes: list[Box]
    edges: list[tuple[str, bool]]  # an SVG path, and whether data moves between devices along it
    runs: list[tuple[int, int, int]]  # the first and last box of a layer, and its copies
    gutter: int
    left_out: int  # operators


def draw_diagram(plan: Plan, views: Views) -> Diagram:
    alike = fold((op for op in plan.ops if not op.constant), place)
    steps = {group[0].op: group for group in fold(plan.comm, lambda step: step.op)}
    produced = {use.tensor: (place(op), slot) for op in plan.ops for slot, use in enumerate(op.outputs)}
    boxes: list[Box] = []
    links: dict[tuple[int, int], None] = {}
    holder: dict[Hashable, int | None] = {}  # the box that a tensor last came out of
    spans: dict[int, tuple[int, int, int]] = {}

    def add(box: Box, *sources: int | None) -> int:
        links.update({(source, len(boxes)): None for source in sources if source is not None})
        boxes.append(box)
        return len(boxes) - 1

    def chain(step: Step, source: int | None) -> int:
        detail = f"{size(step.bytes)}, ranks {members(plan, step)}" if step.group else "local"
        view = views.of_group(step, step.tensor) if step.group else None
        return add(
            Box(step.role if step.group else "local", collective(step), f"{step.tensor}: {detail}", view), source
        )

    drawn = 0
    for drawn, copies in enumerate(alike, 1):  # noqa: B007 - read after the loop
        op, first = copies[0], len(boxes)
        own = steps.get(op.name, [])
        results = {use.tensor for use in op.outputs}
        sources = [holder.get(produced.get(use.tensor)) for use in op.inputs]
        for step in own:
            if step.role in ("redistribution", "pipeline") and step.tensor not in results:
                slots = [at for at, use in enumerate(op.inputs) if use.tensor == step.tensor]
                slots = slots if step.shared or step.input is None else [step.input]
                box = chain(step, sources[slots[0]] if slots else None)
                sources = [box if at in slots else source for at, source in enumerate(sources)]
                if step.shared:
                    holder[produced.get(step.tensor, step.tensor)] = box
        box = add(_op_box(copies, own, views), *sources)
        holder |= {produced[name]: box for name in results}
        for step in own:
            if step.role == "forward" or step.tensor in results:
                key = produced[step.tensor if step.tensor in results else op.outputs[0].tensor]
                holder[key] = chain(step, holder[key])
        if op.layer and len(copies) > 1:
            spans[op.layer[0]] = (spans.get(op.layer[0], (first,))[0], len(boxes) - 1, len(copies))
        if len(boxes) >= _MOST_BOXES:
            break
    edges, gutter = _route(list(links), [box.kind not in ("op", "local") for box in boxes])
    return Diagram(boxes, edges, list(spans.values()), gutter, sum(map(len, alike[drawn:])))


def _op_box(copies: list[PlannedOp], steps: list[Step], views: Views) -> Box:
    op, name = copies[0], folded_name([each.name for each in copies])
    varies = " (other layers differ)" if any(each.strategy != op.strategy for each in copies) else ""
    traffic = [step for step in steps if step.role in ("mirror", "optimizer") and step.group]
    chips = {step.kind: views.of_group(step, step.tensor) for step in traffic}
    return Box(
        "op", name, f"{op.type}, {cuts(op)}{varies}", views.of_slices(op, op.outputs[0], name), list(chips.items())
    )


def _route(links: list[tuple[int, int]], talks: list[bool]) -> tuple[list[tuple[str, bool]], int]:
    """Neighbours are joined straight down. Each other source takes a lane on the left, the shortest innermost."""
    reach = dict(sorted(links))
    taken: list[list[tuple[int, int]]] = [[] for _ in range(_MOST_LANES)]
    lanes = {}
    for source in sorted(
        {source for source, target in links if target > source + 1}, key=lambda at: (reach[at] - at, at)
    ):
        clashes = [sum(low <= reach[source] and source <= high for low, high in spans) for spans in taken]
        lanes[source] = clashes.index(min(clashes))
        taken[lanes[source]].append((source, reach[source]))
    gutter = _LANE * (max(lanes.values(), default=0) + 3)
    edges = []
    for source, target in links:
        if target == source + 1:
            path = f"M{gutter + _STEM} {source * PITCH + HEIGHT}V{target * PITCH - 1}"
        else:
            lane = gutter - _LANE * (lanes[source] + 1.6)
            path = f"M{gutter} {source * PITCH + HEIGHT - 7}H{lane:g}V{target * PITCH + 8}H{gutter - 1}"
        edges.append((path, talks[source] or talks[target]))
    return edges, gutter
