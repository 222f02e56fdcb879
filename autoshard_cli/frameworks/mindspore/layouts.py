"""Where a plan's layouts are not those that MindSpore would derive from its strategies."""

from math import prod

from autoshard_cli.errors import Diagnostic, locate
from autoshard_cli.frameworks.features import SEARCH_AGAIN
from autoshard_cli.frameworks.mindspore.candidates import MindSporeOrder
from autoshard_cli.frameworks.placements import placement_of, plainest
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.schema import Plan, PlannedOp
from autoshard_cli.search.analysis import GraphAnalysis
from autoshard_cli.sharding.placement import REPEAT, in_fixed_order
from autoshard_cli.sharding.site import Site

DERIVED = ("Reshape",)  # MindSpore takes no strategy for these: it gives them their neighbours' layouts


def layout_objections(graph: Graph, plan: Plan) -> list[Diagnostic]:
    sites = GraphAnalysis(graph, plan.loss is not None, complete_sums=True).sites
    cases: dict[str, Diagnostic] = {}
    for op, planned, site in zip(graph.ops, plan.ops, sites, strict=True):
        if not planned.constant and (case := _objection(planned, site, plan.devices)):
            fix = "Change its strategy." if planned.pinned else SEARCH_AGAIN
            cases.setdefault(
                case, Diagnostic(f"MindSpore cannot express operator {op.name!r}: {case}", fix, locate(op.where))
            )
    for step in plan.comm:
        if step.role == "redistribution" and step.tensor in graph.parameters:
            cause = f"MindSpore cannot express parameter {step.tensor!r} in a second layout, for {step.op!r}"
            cases.setdefault("parameter", Diagnostic(cause, SEARCH_AGAIN))
    return list(cases.values())


def _objection(op: PlannedOp, site: Site, devices: int) -> str | None:
    if any(prod(op.device_matrix[-1 - axis] for axis in made.partial) > 1 for made in op.outputs):
        return "it leaves a partial sum to its consumers"
    if op.shared:
        return "its consumers share a redistribution"
    if op.type in DERIVED:
        return None
    placement, space = placement_of(op, site.rule), MindSporeOrder(devices)
    if not {REPEAT, *space.factors(site)}.issuperset(plainest(placement)[1]) or not space.allows(site, 1, placement):
        return f"MindSpore's {op.type} does not run the strategy {op.strategy} as planned"
    cuts = [placement.cut([factor]) for factor in range(len(site.rule.factors))]
    if plainest(placement) != plainest(in_fixed_order(site.rule, cuts, devices, repeat_left=False)):
        return "its axes are not in the order that MindSpore derives from a strategy"
    return None
