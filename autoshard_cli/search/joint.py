"""The joint search over schedules, meshes and placements.

A task stands for many plans. It goes through stages, each dearer and tighter than the last, for as long as its bound
may beat the best plan. Each stage's method says what its bound is, and why it holds.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autoshard_cli.cost.channels import ONCE, PASS, Channel
from autoshard_cli.schedule.one_f_one_b import stretch
from autoshard_cli.search.agenda import Agenda, Effort, Progress
from autoshard_cli.search.branch import Branch, Goal
from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.mean_stage import MeanStage, MeanStages
from autoshard_cli.search.mesh_bounds import MeshBounds
from autoshard_cli.search.pipeline_table import Pipeline, PipelineTable, figures_of, table_of
from autoshard_cli.search.pricing import Priced, Pricing
from autoshard_cli.search.problem import Ban, Problem
from autoshard_cli.search.repair import repair
from autoshard_cli.search.solution import Chosen, Solution
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.mesh import AxisUse, Mesh, Space
from autoshard_cli.sharding.storage import Storage

_ROUNDING = 1 + 1e-9
_BATCHES = {Effort.WEIGHING: 1024, Effort.BOUNDING: 256}
_FEW = 3  # meshes, which are as quickly solved one by one
_SHARING_WORK = 400_000


@dataclass(frozen=True, eq=False)
class ScheduleChoice:
    """A number of stages and of microbatches, and what may be chosen under them."""

    stages: int
    passes: int
    most_interleave: int
    spaces: Sequence[Space | Chosen]
    pipelines: Callable[[], tuple[Pipeline, ...]]  # the cuts take time, so they are made only if they are needed
    recut: Callable[[Solution], tuple[Pipeline, ...]] | None = None  # further ones that suit a plan's own costs
    bans: tuple[Ban, ...] = ()
    storage: Storage | None = None  # of every parameter, if it is not searched

    @property
    def least_stretch(self) -> float:
        """A step's time over that of one microbatch through every stage, if stages are equal."""
        interleave = self.most_interleave if self.passes % self.stages == 0 else 1
        return stretch(self.stages, interleave, self.passes)

    def problem(self, context: SearchContext, space: Space | Chosen) -> Problem:
        return context.problem(space, context.devices // self.stages, self.passes, self.storage)


class UnboundedMesh(NamedTuple):
    """It waits to be bounded with many others."""

    schedule: ScheduleChoice
    mesh: Mesh
    mean_stage: MeanStage
    price: int | None = None  # the one that told most about its parameters, once they have been weighed


class MeshTask(NamedTuple):
    schedule: ScheduleChoice
    space: Space | Chosen
    row_bounds: Floats | float = 0.0  # for the rows of the schedule's table


class Cuts(NamedTuple):
    """A problem's floors, and what they say of each row of a table."""

    table: PipelineTable
    floors: Floats
    stage_seconds: Floats  # [stage, row]
    seconds: Floats


class PlanTask(NamedTuple):
    schedule: ScheduleChoice
    space: Space | Chosen
    cuts: Cuts
    rows: range  # of one series
    bans: tuple[Ban, ...]
    starts: Sequence[Sequence[int]]  # the picks of plans that were good nearby


Task = ScheduleChoice | UnboundedMesh | MeshTask | PlanTask


class JointSearch:
    def __init__(
        self, context: SearchContext, schedules: Iterable[ScheduleChoice], goal: Goal, progress: Progress | None = None
    ) -> None:
        self.context, self.goal = context, goal
        self._agenda = Agenda[Task](goal, progress)
        self._rival = goal.best
        self._has_rows = any(each.by_rows for offered in context.storages.values() for each in offered)
        self._by_passes: dict[tuple[Space | Chosen, int], list[tuple[ScheduleChoice, float]]] = {}
        self._occurrences = occurrences = np.bincount(context.cost_graph.occurrences[0])
        for schedule in schedules:
            ideal = context.ideal(context.devices // schedule.stages, schedule.passes)
            self._agenda.add(Effort.SHARING, schedule.least_stretch * occurrences @ ideal[:, PASS].sum(1), schedule)

    def run(self, budget: int) -> float:
        """Improve the goal's plan, and return a bound on any. A later call goes on from here."""
        for bound, task in self._agenda.due(budget):
            match task:
                case ScheduleChoice():
                    self._share_perfectly(task, bound)
                case UnboundedMesh():
                    self._bound_meshes(Effort.WEIGHING if task.price is None else Effort.BOUNDING, [(bound, task)])
                case MeshTask():
                    self._solve_mean_stage(task, bound)
                case PlanTask():
                    self._price(task, bound)
        bound, best = self._agenda.bound, self.goal.best
        if best is None:
            return bound
        # A rival may lie outside the space, and be faster than all in it.
        if best is not self._rival and self.context.is_proportional:
            assert bound <= best.outcome.seconds * (1 + 1e-6), "a bound is above a plan that it covers"
        return min(bound, best.outcome.seconds)

    def challenge(self, rival: Solution) -> None:
        """With a plan from another search."""
        self.goal.offer(rival)
        self._rival = rival

    @cached_property
    def _mean_stages(self) -> MeanStages:
        return MeanStages(self.context)

    def _share_perfectly(self, schedule: ScheduleChoice, bound: float) -> None:
        """One device's work and memory over the stage's devices. No cut makes either more than proportionally less."""
        context, pipelines = self.context, schedule.pipelines()
        if not pipelines:
            return
        table = table_of(context.cost_graph, pipelines)
        figures = context.ideal_figures(table, schedule.passes)
        seconds, memory = table.bounds(figures, schedule.passes)
        seconds[memory > self.goal.limit * _ROUNDING] = np.inf
        bound, mean_stage = max(bound, seconds.min()), None
        self.goal.work += _SHARING_WORK
        for space in schedule.spaces if bound < np.inf else ():
            if isinstance(space, Mesh) and not context.pins and AxisUse.FREE not in space.roles:
                mean_stage = mean_stage or self._mean_stages.of(
                    table, figures, seconds < np.inf, schedule.passes, self.goal.limit
                )
                self._agenda.add(Effort.WEIGHING, bound, UnboundedMesh(schedule, space, mean_stage))
            else:
                self._agenda.add(Effort.SOLVING, bound, MeshTask(schedule, space))

    def _bound_meshes(self, effort: Effort, batch: list[tuple[float, UnboundedMesh]]) -> bool:
        """By their large parameters, and next time by all their terms. Whether there were any."""
        agenda, size = self._agenda, _BATCHES[effort]
        while agenda.waiting(effort) < size and self._prepare(effort):
            pass
        while len(batch) < size and (entry := agenda.pop(effort)):
            assert isinstance(entry[1], UnboundedMesh)
            batch.append((entry[0], entry[1]))
        alike = defaultdict[object, list[tuple[float, UnboundedMesh]]](list)
        for bound, task in batch:
            schedule = task.schedule
            # Shards of rows travel at other times in a step of one microbatch.
            alike[task.mesh.roles, schedule.storage, self._has_rows and schedule.passes > 1].append((bound, task))
        for entries in alike.values():
            if len(entries) < _FEW:
                for bound, task in entries:
                    agenda.add(Effort.SOLVING, bound, MeshTask(task.schedule, task.mesh))
            elif effort is Effort.WEIGHING:
                self._weigh_parameters(*zip(*entries, strict=True))
            else:
                self._eliminate(*zip(*entries, strict=True))
        return bool(batch)

    def _weigh_parameters(self, before: Sequence[float], tasks: Sequence[UnboundedMesh]) -> None:
        bounds, prices = self._bounds_on(tasks).by_parameters()
        for task, bound, price in zip(tasks, np.maximum(before, bounds / _ROUNDING).tolist(), prices, strict=True):
            self._agenda.add(Effort.BOUNDING, bound, task._replace(price=price))

    def _eliminate(self, before: Sequence[float], tasks: Sequence[UnboundedMesh]) -> None:
        found = self._bounds_on(tasks).by_elimination([each.price or 0 for each in tasks])
        for (schedule, mesh, _, _), earlier, rounded in zip(tasks, before, found, strict=True):
            by_row = rounded / _ROUNDING
            if (bound := max(earlier, float(by_row.min()))) < self.goal.cutoff:
                self._agenda.add(Effort.SOLVING, bound, MeshTask(schedule, mesh, by_row))
            else:
                self._agenda.close(bound)

    def _bounds_on(self, tasks: Sequence[UnboundedMesh]) -> MeshBounds:
        schedules, meshes, stages, _ = zip(*tasks, strict=True)
        return MeshBounds(self.context, self.goal, self._mean_stages, meshes, stages, schedules[0].storage)

    def _prepare(self, effort: Effort) -> bool:
        """A call costs as much as dozens of meshes, so the steps before it go ahead until there are enough."""
        if effort is Effort.BOUNDING:
            return self._bound_meshes(Effort.WEIGHING, [])
        if entry := self._agenda.pop(Effort.SHARING):
            assert isinstance(entry[1], ScheduleChoice)
            self._share_perfectly(entry[1], entry[0])
        return bool(entry)

    def _solve_mean_stage(self, task: MeshTask, bound: float) -> None:
        """The whole problem, with no limit and with every stage the mean one. The slowest is never faster than that."""
        (schedule, space, _), goal = task, self.goal
        if (inherited := self._from_fewer_passes(task)) > bound * _ROUNDING:
            return self._agenda.add(Effort.SOLVING, inherited, task)
        table = table_of(self.context.cost_graph, schedule.pipelines())
        problem, (partition, amount, _) = schedule.problem(self.context, space), table.rows[0]
        weights = np.zeros((len(self._occurrences), len(Channel)))
        weights[:, PASS] = schedule.least_stretch * self._occurrences[:, None]
        weights[:, ONCE] = self._occurrences[:, None] / schedule.stages
        weights[self.context.cost_graph.is_arrival] = 0
        branch = Branch(goal, space, problem, self.context.evaluator(partition, amount), schedule.bans)
        fastest, least = branch.solve(weights, goal.cutoff)
        self._by_passes.setdefault((space, schedule.stages), []).append((schedule, least))
        if fastest:
            goal.offer(fastest)
        if fastest is None or least >= goal.cutoff:
            return self._agenda.close(max(bound, least))
        floors = problem.floors(self.context.ideal(self.context.devices // schedule.stages, schedule.passes))
        above_floors = least - schedule.least_stretch * float(self._occurrences @ floors[:, PASS].sum(1))
        self._open_cuts(task, table, floors, above_floors, fastest, bound)
        if schedule.recut and (pipelines := schedule.recut(fastest)):
            recut = table_of(self.context.cost_graph, pipelines)
            self._open_cuts(MeshTask(schedule, space), recut, floors, above_floors, fastest, least)
        return None

    def _from_fewer_passes(self, task: MeshTask) -> float:
        """More microbatches never make the same work faster, so only the bubble can shrink."""
        schedule, found = task.schedule, 0.0
        if self.context.analysis.frees_cuts(schedule.passes, self.context.devices // schedule.stages):
            return found
        for other, least in self._by_passes.get((task.space, schedule.stages), ()):
            if schedule.passes % other.passes == 0:
                shrinking = (schedule.least_stretch / schedule.passes) / (other.least_stretch / other.passes)
                found = max(found, least * min(1.0, shrinking))
        return found

    def _open_cuts(
        self, task: MeshTask, table: PipelineTable, floors: Floats, above_floors: float, fastest: Solution, bound: float
    ) -> None:
        """Each term at its table's least entry; and the mean stage's bound, with the row's own bubble and sends."""
        figures, passes = figures_of(self.context.cost_graph.least_by_kind(floors)), task.schedule.passes
        self.goal.work += 4 * fastest.problem.values_work
        (seconds, memory), each = table.bounds(figures, passes), table.stage_seconds(figures)
        seconds = np.maximum(seconds, above_floors + table.stretches(passes) * each.sum(0))
        seconds = np.where(memory <= self.goal.limit * _ROUNDING, np.maximum(seconds, task.row_bounds), np.inf)
        cuts = Cuts(table, floors, each, seconds)
        for rows in table.series:
            hopeful = np.flatnonzero(seconds[rows] < self.goal.cutoff)
            self._agenda.close(max(bound, np.delete(seconds[rows], hopeful).min(initial=np.inf)))
            if len(hopeful):
                rows = rows[hopeful[0] : hopeful[-1] + 1]
                following = PlanTask(task.schedule, task.space, cuts, rows, task.schedule.bans, [fastest.picks])
                self._agenda.add(Effort.PRICING, max(bound, seconds[rows].min()), following)

    def _price(self, task: PlanTask, bound: float) -> None:
        """With a price on memory. Of a series, none is faster than the first amount or smaller than the last."""
        (schedule, _, cuts, rows, bans, starts), goal = task, self.goal
        branch = self._branch(task, rows[-1])
        priced = Pricing(branch, cuts.floors, self._branch(task, rows[0]).evaluator).run(bound, starts)
        starts = [plan.picks for plan in priced.plans[: priced.mixed + 1]]
        if priced.bound < goal.cutoff and len(rows) > 1:
            self._halve(task._replace(starts=starts), priced)
            return
        if priced.bound < goal.cutoff and bans == schedule.bans:
            repair(branch, priced.plans)
        branches = divided(branch, priced)
        for each in branches:
            self._agenda.add(Effort.BRANCHING, priced.bound, task._replace(bans=each.bans, starts=starts))
        if not branches:
            self._agenda.close(priced.bound)

    def _halve(self, task: PlanTask, priced: Priced) -> None:
        """The later half adds to every stage at least what its first amount adds at the floors."""
        (table, _, each, seconds), rows, goal = task.cuts, task.rows, self.goal
        middle = len(rows) // 2
        if fitting := next((plan for plan in priced.plans if goal.fits(plan)), None):

            def fits(row: int) -> bool:
                plan = self._branch(task, row).solution(fitting.picks)
                goal.offer(plan)
                return goal.fits(plan)

            if fits(rows[0]):
                middle = 1
            else:
                bisect_left(rows, True, 1, len(rows) - 1, key=fits)
        turns = table.stretches(task.schedule.passes)[rows[0]] * table.stages
        later = priced.bound + turns * (each[:, rows[middle]] - each[:, rows[0]]).min()
        for half, bound in ((rows[:middle], priced.bound), (rows[middle:], later)):
            self._agenda.add(Effort.PRICING, max(bound, seconds[half].min()), task._replace(rows=half))

    def _branch(self, task: PlanTask, row: int) -> Branch:
        partition, amount, _ = task.cuts.table.rows[row]
        problem = task.schedule.problem(self.context, task.space)
        return Branch(self.goal, task.space, problem, self.context.evaluator(partition, amount), task.bans)


def divided(branch: Branch, priced: Priced) -> list[Branch]:
    """A mix of plans may cost less than any one. It is no longer possible once they lie in different branches."""
    if priced.bound >= branch.goal.cutoff or len(priced.plans) < 2 or priced.weights is None:
        return []
    return branch.divided(priced.plans[0], priced.plans[1], priced.weights)
