"""The joint search over schedules, meshes and placements.

A task stands for many plans. It goes through stages, each dearer and tighter than the last, for as long as its bound
may beat the best plan. Each stage's method says what its bound is, and why it holds.
"""

from bisect import bisect_left
from collections.abc import Iterable

import numpy as np

from autoshard_cli.cost.channels import ONCE, PASS, Channel
from autoshard_cli.search.agenda import Agenda, Effort, Progress
from autoshard_cli.search.branch import Branch, Goal
from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.fewer_passes import FewerPasses
from autoshard_cli.search.pipeline_table import PipelineTable, figures_of, table_of
from autoshard_cli.search.pricing import Priced, Pricing
from autoshard_cli.search.repair import repair
from autoshard_cli.search.screening import Screening
from autoshard_cli.search.solution import Solution
from autoshard_cli.search.tasks import Cuts, MeshTask, PlanTask, ScheduleChoice, Task, UnboundedMesh
from autoshard_cli.sharding.layout import Floats

_ROUNDING = 1 + 1e-9


class JointSearch:
    def __init__(
        self, context: SearchContext, schedules: Iterable[ScheduleChoice], goal: Goal, progress: Progress | None = None
    ) -> None:
        self.context, self.goal = context, goal
        self._agenda = Agenda[Task](goal, progress)
        self._rival = goal.best
        self._screening = Screening(context, goal, self._agenda)
        self._fewer_passes = FewerPasses(context)
        self._occurrences = occurrences = np.bincount(context.cost_graph.occurrences[0])
        for schedule in schedules:
            ideal = context.ideal(context.devices // schedule.stages, schedule.passes)
            self._agenda.add(Effort.SHARING, schedule.least_stretch * occurrences @ ideal[:, PASS].sum(1), schedule)

    def run(self, budget: int) -> float:
        """Improve the goal's plan, and return a bound on any. A later call goes on from here."""
        for bound, task in self._agenda.due(budget):
            match task:
                case ScheduleChoice():
                    self._screening.share_perfectly(task, bound)
                case UnboundedMesh():
                    self._screening.bound(task, bound)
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

    def _solve_mean_stage(self, task: MeshTask, bound: float) -> None:
        """The whole problem, with no limit and with every stage the mean one. The slowest is never faster than that."""
        (schedule, space, _), goal = task, self.goal
        if (inherited := self._fewer_passes.least(schedule, space, schedule.least_stretch)) > bound * _ROUNDING:
            return self._agenda.add(Effort.SOLVING, inherited, task)
        table = table_of(self.context.cost_graph, schedule.pipelines())
        problem, (partition, amount) = schedule.problem(self.context, space), table.rows[0]
        weights = np.zeros((len(self._occurrences), len(Channel)))
        weights[:, PASS] = schedule.least_stretch * self._occurrences[:, None]
        weights[:, ONCE] = self._occurrences[:, None] / schedule.stages
        weights[self.context.cost_graph.is_arrival] = 0
        branch = Branch(goal, space, problem, self.context.evaluator(partition, amount), schedule.bans)
        fastest, least = branch.solve(weights, goal.cutoff)
        self._fewer_passes.note(schedule, space, schedule.least_stretch, least)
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
        partition, amount = task.cuts.table.rows[row]
        problem = task.schedule.problem(self.context, task.space)
        return Branch(self.goal, task.space, problem, self.context.evaluator(partition, amount), task.bans)


def divided(branch: Branch, priced: Priced) -> list[Branch]:
    """A mix of plans may cost less than any one. It is no longer possible once they lie in different branches."""
    if priced.bound >= branch.goal.cutoff or len(priced.plans) < 2 or priced.weights is None:
        return []
    return branch.divided(priced.plans[0], priced.plans[1], priced.weights)
