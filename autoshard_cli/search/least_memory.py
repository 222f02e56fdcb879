"""The plan of least memory, whatever its time. The stages are the joint search's, on what recomputes the most."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from autoshard_cli.search.agenda import Agenda, Effort
from autoshard_cli.search.branch import EXACT, Branch, Goal, MemoryGoal
from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.joint import JointSearch, divided
from autoshard_cli.search.pipeline_table import Row, figures_of, table_of
from autoshard_cli.search.pricing import Pricing
from autoshard_cli.search.problem import Ban
from autoshard_cli.search.repair import repair
from autoshard_cli.search.solution import Solution
from autoshard_cli.search.tasks import MeshTask, ScheduleChoice
from autoshard_cli.sharding.layout import Floats

_ROUGHLY = 0.05
_MOST_BUDGETS = 3  # for all the tightenings together


class RowTask(NamedTuple):
    mesh: MeshTask
    row: Row
    floors: Floats
    bans: tuple[Ban, ...]
    starts: Sequence[Sequence[int]] = ()


def smallest(
    context: SearchContext,
    schedules: Sequence[ScheduleChoice],
    budget: int,
    rival: Solution | None = None,
    enough: float = 0,
) -> Solution | None:
    """It stops at a plan that is small `enough`, and otherwise takes the same path whatever that is."""
    goal = MemoryGoal(np.inf, EXACT)
    if rival:
        goal.offer(rival)
    agenda = Agenda[MeshTask | RowTask](goal)
    for schedule in schedules:
        ideal = context.ideal(context.devices // schedule.stages, schedule.passes)
        least = min((memory for memory, _ in _rows(context, schedule, ideal)), default=np.inf)
        for space in schedule.spaces:
            agenda.add(Effort.SOLVING, least, MeshTask(schedule, space))
    for bound, task in agenda.due(budget):
        schedule, space, _ = task if isinstance(task, MeshTask) else task.mesh
        problem = schedule.problem(context, space)
        if isinstance(task, MeshTask):
            # Each term at the least entry of its table.
            problem.build(~context.cost_graph.is_arrival)
            floors = problem.floors(context.ideal(context.devices // schedule.stages, schedule.passes))
            goal.work += problem.new_tables_work() + 4 * problem.values_work
            for memory, row in _rows(context, schedule, floors):
                agenda.add(Effort.PRICING, max(bound, memory), RowTask(task, row, floors, schedule.bans))
            continue
        branch = Branch(goal, space, problem, context.evaluator(task.row.partition, task.row.amount), task.bans)
        limit, priced = goal.limit, Pricing(branch, task.floors).run(bound, task.starts)
        starts = [plan.picks for plan in priced.plans[: priced.mixed + 1]]
        if priced.bound < goal.cutoff:
            repair(branch, priced.plans)
        if goal.best and goal.best.outcome.memory <= enough:
            break
        if goal.limit < limit:
            agenda.add(Effort.PRICING, priced.bound, task._replace(starts=starts))  # the new limit rules out more
        else:
            for each in divided(branch, priced):
                agenda.add(Effort.BRANCHING, priced.bound, task._replace(bans=each.bans, starts=starts))
    if goal.best and goal.best.outcome.memory > enough and agenda.bound < goal.cutoff:
        return _tightened(context, schedules, goal.best, budget, enough)
    return goal.best


def _tightened(
    context: SearchContext, schedules: Sequence[ScheduleChoice], best: Solution, budget: int, enough: float
) -> Solution:
    """The search for speed takes other paths, so where the least is not proved it is asked for a byte less."""
    work = 0
    while work < _MOST_BUDGETS * budget and best.outcome.memory > enough:
        goal = Goal(ceil(best.outcome.memory) - 1, _ROUGHLY)
        JointSearch(context, schedules, goal).run(budget)
        if goal.best is None:
            break
        best, work = goal.best, work + goal.work
    return best


def _rows(context: SearchContext, schedule: ScheduleChoice, values: Floats) -> list[tuple[float, Row]]:
    if not (pipelines := schedule.pipelines()):
        return []
    table = table_of(context.cost_graph, pipelines)
    seconds, memory = table.bounds(figures_of(context.cost_graph.least_by_kind(values)), schedule.passes)
    return [(float(memory[rows[-1]]), table.rows[rows[-1]]) for rows in table.series if seconds[rows[-1]] < np.inf]
