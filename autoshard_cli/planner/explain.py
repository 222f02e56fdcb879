"""Why an operator got its strategy, and how the search took the graph apart."""

from math import ceil, prod

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.cost.channels import (
    BACKWARD_KERNELS,
    COMPUTE,
    EXCHANGE,
    FORWARD_KERNELS,
    MOVE,
    PARAMETER,
    STATIC,
    Channel,
)
from autoshard_cli.errors import InputError, did_you_mean
from autoshard_cli.graph.model import Graph, Strategy
from autoshard_cli.plan.options import Options
from autoshard_cli.plan.schema import Plan
from autoshard_cli.planner.request import Request
from autoshard_cli.planner.restore import restore
from autoshard_cli.planner.setup import Setup
from autoshard_cli.search.branch import Branch, Goal
from autoshard_cli.search.joint import JointSearch
from autoshard_cli.search.pipeline_table import Pipeline
from autoshard_cli.search.problem import Ban
from autoshard_cli.search.recompute import Amount
from autoshard_cli.search.solution import Solution
from autoshard_cli.search.tasks import ScheduleChoice
from autoshard_cli.search.trace import Elimination, eliminations
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.mesh import AxisUse, Mesh, Space
from autoshard_cli.sharding.placement import REPEAT, Placement

_SHOWN = 5
_TRIED = 10
_BUDGET = 250_000_000
_KINDS = {
    "compute": COMPUTE,
    "operator_collectives": EXCHANGE,
    "redistribution": MOVE,
    "parameter_traffic": PARAMETER,
    "gradient_sync": [Channel.SYNC, Channel.TIE],
    "pipeline_sends": [Channel.SEND],
    "optimizer": [Channel.UPDATE],
}


class Figure(Struct, frozen=True):
    what: str
    value: float
    unit: str  # "seconds" or "bytes"
    origin: str  # in words


class OtherStrategy(Struct, frozen=True):
    """The best whole plan with this strategy for the operator, on the plan's own mesh and schedule."""

    strategy: Strategy
    device_matrix: tuple[int, ...]
    factors: tuple[str | None, ...]
    objective: float  # under the plan's cost model
    memory_bytes: int
    fits: bool
    changes: dict[str, float]  # against the plan, by kind of cost


class Explanation(Struct, frozen=True):
    name: str
    rule: str
    factors: dict[str, int]  # the size of each
    figures: list[Figure]
    alternatives: list[OtherStrategy]  # best first
    copies: int  # how many identical layers would change with it


def explain_op(graph: Graph, topology: Topology, options: Options, plan: Plan, name: str) -> Explanation:
    positions = {op.name: position for position, op in enumerate(graph.ops)}
    if name not in positions:
        raise InputError(f"no operator is named {name!r}", did_you_mean(name, positions))
    position, request = positions[name], _request(graph, topology, options, plan)
    op = request.graph.ops[position]
    sizes = {factor.name: factor.size for factor in op.rule.factors}
    if position in graph.constant_ops:
        return Explanation(name, str(op.rule), sizes, [], [], 1)
    setup, solution = restore(request, plan)
    alternatives, copies = _alternatives(request, plan, solution, position)
    return Explanation(name, str(op.rule), sizes, _figures(setup, solution, position), alternatives, copies)


def search_trace(graph: Graph, topology: Topology, options: Options, plan: Plan) -> list[Elimination]:
    """The eliminations of the cost graph on the plan's mesh, in order."""
    request = _request(graph, topology, options, plan)
    devices = plan.devices // plan.schedule.stages
    problem = Setup(request).searched.problem(_space(request, plan), devices, plan.schedule.microbatches)
    return eliminations(problem)


def _request(graph: Graph, topology: Topology, options: Options, plan: Plan) -> Request:
    return Request.of_plan(graph, topology, plan).changed(rank=options.rank)


def _space(request: Request, plan: Plan) -> Space:
    if plan.schedule.mesh is None or len(plan.schedule.mesh) > request.framework.most_axes:
        return request.framework.fixed_order(request.workload, plan.devices // plan.schedule.stages)
    return Mesh.of(*((size, AxisUse.FREE) for size in plan.schedule.mesh))


def _figures(setup: Setup, restored: Solution, position: int) -> list[Figure]:
    cost_graph, topology = setup.cost_graph, setup.request.topology
    problem = restored.problem.under(setup.timed.tabulator)
    term, at, _, _ = cost_graph.occurrences
    values = problem.values(restored.picks)[term[at == position]].sum(0)
    candidates, rule = problem.candidates(cost_graph.operator_variables[position]), cost_graph.graph.ops[position].rule
    touched = candidates.slice_bytes[:, 0].sum()
    moved = f"{touched:,.0f} bytes of slices at {topology.device.memory_bandwidth / 1e9:,.0f} GB/s"
    if rule.work:
        flops = rule.work.flops * prod(candidates.local_sizes[factor, 0] for factor in rule.work.factors)
        peak = setup.time_model.roofline.peak(candidates.site.dtypes[-1])
        moved = f"{flops:,.0f} FLOP at {peak / 1e12:,.0f} TFLOP/s, partly overlapping {moved}"
    exposed = "as far as compute does not hide them"
    rows = [
        ("forward compute", FORWARD_KERNELS, "seconds", f"{moved}, times their efficiency, plus a launch"),
        ("backward compute", BACKWARD_KERNELS, "seconds", "the same roofline, for each input that gets a gradient"),
        ("own collectives", EXCHANGE, "seconds", f"its forward steps and their adjoints, {exposed}"),
        ("redistribution", MOVE, "seconds", f"the steps that bring its tensors into layout, {exposed}"),
        ("parameter traffic", PARAMETER, "seconds", f"gathers and scatters in each microbatch, {exposed}"),
        ("gradient sync", [Channel.SYNC], "seconds", f"mirrors and gathers once a step, {exposed}"),
        ("optimizer step", [Channel.UPDATE], "seconds", "reading and writing its parameters' state once a step"),
        ("parameter state", STATIC, "bytes", "weights, gradients and optimizer state of the parameters it uses first"),
        ("saved for backward", [Channel.SAVED], "bytes", "slices that its gradient needs, unless it is recomputed"),
        ("temporaries", [Channel.WORKING], "bytes", "gradients and communication buffers while it runs"),
    ]
    figures = [Figure(what, float(values[channels].sum()), unit, origin) for what, channels, unit, origin in rows]
    return [figure for figure in figures if figure.value]


def _alternatives(request: Request, plan: Plan, restored: Solution, position: int) -> tuple[list[OtherStrategy], int]:
    graph = request.workload.graph
    op = graph.ops[position]
    # Lifting a pin must not switch on what pins switch off.
    zero = (request.options.zero or 0) if request.plain else request.options.zero
    freed = replace(graph, ops=(*graph.ops[:position], replace(op, strategy=None), *graph.ops[position + 1 :]))
    setup = Setup(request.changed(graph=freed, zero=zero, search="dp"))
    context, variables = setup.searched, setup.cost_graph.operator_variables
    if position not in variables:
        return [], 1
    partition, passes, variable = restored.evaluator.partition, plan.schedule.microbatches, variables[position]
    amount, space = Amount.of(restored.evaluator.recomputation, partition), _space(request, plan)
    problem, evaluator = (
        context.problem(space, plan.devices // partition.stages, passes),
        context.evaluator(partition, amount),
    )
    weights = evaluator.time_weights(passes, restored.outcome.focus)
    chosen = restored.placement(restored.problem.cost_graph.operator_variables[position])

    # Try first the candidates that cost least while every other choice stays at its best.
    picks = problem.solve(weights).picks
    local = np.zeros(problem.domains[variable])
    for scope, table in zip(*problem.weighted(weights), strict=True):
        if variable in scope:
            local += table[tuple(np.arange(len(local)) if each == variable else picks[each] for each in scope)]
    tried: dict[Strategy, int] = {}
    for choice in np.argsort(local, kind="stable").tolist():
        tried.setdefault(problem.candidates(variable).placement(choice).strategy(op.rule), choice)
    tried.pop(chosen.strategy(op.rule), None)

    found, only = [], (Pipeline(partition, ((amount,),)),)
    for choice in list(tried.values())[:_TRIED]:
        bans = (Ban(variable, choice, required=True),)
        schedule = ScheduleChoice(partition.stages, passes, partition.interleave, [space], lambda: only, bans=bans)
        goal = Goal(request.limit, 1e-3)
        JointSearch(context, [schedule], goal).run(_BUDGET)
        best = goal.best or Branch(goal, space, problem, evaluator, bans).solve(weights)[0]
        if best and np.isfinite(best.outcome.seconds):
            found.append(_describe(request, restored, best, best.placement(variable), position))
    found.sort(key=lambda each: (not each.fits, each.objective))
    return found[:_SHOWN], sum(each == variable for each in variables.values())


def _describe(request: Request, plan: Solution, other: Solution, placement: Placement, position: int) -> OtherStrategy:
    rule = request.graph.ops[position].rule
    change = _by_channel(other) - _by_channel(plan)
    changes = {kind: float(change[channels].sum()) for kind, channels in _KINDS.items()}
    return OtherStrategy(
        strategy=placement.strategy(rule),
        device_matrix=placement.matrix,
        factors=tuple(rule.factors[factor].name if factor != REPEAT else None for factor in placement.factors),
        objective=other.outcome.seconds,
        memory_bytes=ceil(other.outcome.memory),
        fits=other.outcome.memory <= request.limit,
        changes={kind: amount for kind, amount in changes.items() if abs(amount) > 1e-9 * plan.outcome.seconds},
    )


def _by_channel(solution: Solution) -> Floats:
    weights = solution.evaluator.time_weights(solution.problem.passes, solution.outcome.focus)
    totals: Floats = (weights * solution.values).sum(0)
    return totals
