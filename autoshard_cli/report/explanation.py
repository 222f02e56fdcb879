"""Why one operator has its strategy, and what the search did."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from autoshard_cli import figures
from autoshard_cli.errors import InputError, did_you_mean
from autoshard_cli.figures import counted, duration, size
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.schema import Plan, PlannedOp, Step, TensorUse, map_axes
from autoshard_cli.planner.explain import Explanation, OtherStrategy
from autoshard_cli.report.document import Block, Cell, Facts, Report, ReportTable, Section, Toned
from autoshard_cli.report.folding import first_of, fold, without_indices
from autoshard_cli.report.phrases import axis_names, cuts, label, remarks
from autoshard_cli.report.plan_tables import step_table
from autoshard_cli.search.trace import Elimination

_MOST_SLICES = 8
_REASONS = 3


class Holding(Struct, frozen=True):
    slice: list[tuple[int, int]]  # start and stop in each dimension
    ranks: list[int]


class Spread(Struct, frozen=True):
    """Who holds one tensor: its first few slices, and that of `--rank`."""

    tensor: str
    role: str
    shape: list[int]
    slices: int
    holdings: list[Holding]


class OperatorStory(Struct, frozen=True):
    """All that `explain --op` says."""

    op: PlannedOp
    explanation: Explanation
    tensors: list[Spread]
    comm: list[Step]


def operator_named(given: str, graph: Graph) -> str:
    """Also by a name as tables print it, `layers.{0-31}.up` or `.up`, which stands for the first of its layers."""
    names = [op.name for op in graph.ops]
    if given in names:
        return given
    ending = "." + first_of(given).removeprefix(".")
    kinds = fold((name for name in names if f".{name}".endswith(ending)), without_indices)
    if len(kinds) == 1:
        return kinds[0][0]
    if kinds:
        raise InputError(f"several operators end in {given!r}", f"Give one of {figures.names([k[0] for k in kinds])}.")
    raise InputError(f"no operator is named {given!r}", did_you_mean(given, names) or "`autoshard plan` lists them.")


def tell(plan: Plan, explanation: Explanation) -> OperatorStory:
    op = next(op for op in plan.ops if op.name == explanation.name)
    uses = [*((use, "input") for use in op.inputs), *((use, "output") for use in op.outputs)]
    tensors = [_spread(plan, op, use, role) for use, role in uses]
    return OperatorStory(op, explanation, tensors, [step for step in plan.comm if step.op == op.name])


def _spread(plan: Plan, op: PlannedOp, use: TensorUse, role: str) -> Spread:
    per_stage = plan.devices // plan.schedule.stages
    coordinates = np.unravel_index(np.arange(per_stage), op.device_matrix or [1])
    starts = np.zeros((per_stage, len(use.shape)), np.int64)
    for dim, entry in enumerate(use.map):
        for axis in map_axes(entry):
            starts[:, dim] = starts[:, dim] * op.device_matrix[-1 - axis] + coordinates[-1 - axis]
    distinct, which = np.unique(starts, axis=0, return_inverse=True)
    which = which.ravel()
    holdings = [
        Holding(
            [
                (start * extent, (start + 1) * extent)
                for start, extent in zip(distinct[at].tolist(), use.slice, strict=True)
            ],
            (np.flatnonzero(which == at) + op.stage * per_stage).tolist(),
        )
        for at in sorted({*range(min(len(distinct), _MOST_SLICES)), int(which[plan.rank % per_stage])})
    ]
    return Spread(use.tensor, f"partial {role}" if use.partial else role, use.shape, len(distinct), holdings)


def story_report(plan: Plan, story: OperatorStory) -> Report:
    op, explanation = story.op, story.explanation
    axes = [f"{name or 'repeat'} {count}" for name, count in zip(axis_names(op), op.device_matrix, strict=True)]
    facts = [
        ("Rule", explanation.rule),
        ("Factors", " ".join(f"{name}={extent}" for name, extent in explanation.factors.items())),
        ("Strategy", f"{figures.strategy(op.strategy)}, cutting {cuts(op)}"),
        ("Device matrix", f"{op.device_matrix}: {', '.join(axes)}"),
        ("Stage", str(op.stage) if plan.schedule.stages > 1 else ""),
        ("Candidates", f"{op.candidates:,}"),
        ("Note", "a constant, which every device computes whole" if op.constant else remarks([op])),
    ]
    costs = [
        [each.what, duration(each.value) if each.unit == "seconds" else size(each.value), each.origin]
        for each in explanation.figures
    ]
    sections = [
        Section(f"Operator {op.name} ({op.type})", [Facts([fact for fact in facts if fact[1]])]),
        Section("Slices", [_slice_table(story)]),
        Section("Communication", [step_table(plan, [[step] for step in story.comm])] if story.comm else []),
        Section("Time and memory, on one device", [ReportTable(["Figure", ">Amount", "From"], costs)] if costs else []),
        Section("Alternatives", _alternatives(plan, story)),
    ]
    return [section for section in sections if section.blocks]


def _slice_table(story: OperatorStory) -> ReportTable:
    rows: list[list[Cell]] = []
    for tensor in story.tensors:
        for at, each in enumerate(tensor.holdings):
            ranges = ", ".join(f"{start}:{stop}" for start, stop in each.slice)
            first = [tensor.tensor, tensor.role, figures.product(tensor.shape)] if at == 0 else [""] * 3
            rows.append([*first, f"[{ranges}]", figures.ranks(each.ranks)])
        if more := tensor.slices - len(tensor.holdings):
            rows.append(["", "", "", Toned(f"and {counted(more, 'more slice')}", "faint"), ""])
    return ReportTable(["Tensor", "Role", "Shape", "Slice", "Ranks"], rows, ["Shape"])


def _alternatives(plan: Plan, story: OperatorStory) -> list[Block]:
    op, explanation = story.op, story.explanation
    if not explanation.alternatives:
        return ["The operator has no other strategy here."]
    by_bytes = plan.origin.options.cost_model == "bytes"
    show = "{:,.0f}".format if by_bytes else duration

    def why(other: OtherStrategy) -> str:
        largest = sorted(other.changes.items(), key=lambda pair: -abs(pair[1]))[:_REASONS]
        reasons = [f"{label(kind)} {'+' if amount > 0 else ''}{show(amount)}" for kind, amount in largest]
        if not other.fits:
            reasons.insert(0, "does not fit")
        return ", ".join(reasons) or "costs the same"

    rows: list[list[Cell]] = [
        [
            Toned(figures.strategy(op.strategy), "strong"),
            show(plan.cost.objective),
            "",
            size(plan.cost.memory_bytes),
            "pinned" if op.pinned else "chosen",
        ]
    ]
    rows += [
        [
            figures.strategy(other.strategy),
            show(other.objective),
            figures.change(plan.cost.objective, other.objective),
            size(other.memory_bytes),
            why(other),
        ]
        for other in explanation.alternatives
    ]
    note = "Each row is the best whole plan with that strategy, on this plan's mesh and schedule."
    if explanation.copies > 1:
        note += f" All {explanation.copies} identical layers change together."
    headings = ["Strategy", ">Objective" if by_bytes else ">Step time", ">Change", ">Memory", "Why"]
    return [ReportTable(headings, rows), Toned(note, "faint")]


def trace_report(plan: Plan, trace: Sequence[Elimination]) -> Report:
    kinds = Counter(each.kind for each in trace)
    facts = [
        ("Searched", plan.space),
        ("Eliminations", ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())),
    ]
    rows = [
        [str(number), each.kind, each.node, f"{each.candidates:,}", figures.names(each.neighbours, 4)]
        for number, each in enumerate(trace, 1)
    ]
    table = ReportTable([">Step", "Elimination", "Node", ">Candidates", "Neighbours"], rows)
    return [Section(f"Search trace of {plan.model.name}", [Facts(facts), table])]
