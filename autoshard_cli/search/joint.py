"""The joint search over schedules, meshes and placements: best bound first, until no bound can beat the best plan.

A task is refined in stages, each dearer and tighter than the last: perfect sharing of one device's work; one
replica's best sharding, which many schedules have in common; the whole problem; the problem under the memory limit.
"""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from autoshard_cli.cost.channels import COMPUTE, EXCHANGE, MOVE, PASS, REDONE, Channel
from autoshard_cli.search.ledger import Outcome
from autoshard_cli.search.pipeline import Partition
from autoshard_cli.search.pricing import Branch, Goal
from autoshard_cli.search.problem import Ban
from autoshard_cli.search.recompute import Amount
from autoshard_cli.search.workbench import Chosen, Solution, Workbench
from autoshard_cli.sharding.mesh import Mesh, Space

Progress = Callable[[int, int], None]
_TABLE_WORK = 40_000  # building a term's table takes about as long as eliminating this many entries


@dataclass(frozen=True, eq=False)
class Pacing:
    """A pipeline, a number of microbatches, and what may be chosen under them."""

    partition: Partition
    passes: int
    spaces: Sequence[Space | Chosen]
    ladders: Sequence[Sequence[Amount]]
    bans: tuple[Ban, ...] = ()

    @property
    def stretch(self) -> float:
        """A step's time over that of one microbatch through every stage, if stages are equal."""
        stages = self.partition.stages
        return (self.passes + (stages - 1) / self.partition.interleave) / stages


class Found(NamedTuple):
    best: Solution | None
    bound: float


class JointSearch:
    def __init__(self, bench: Workbench, progress: Progress | None = None) -> None:
        self.bench = bench
        self._progress = progress
        self._replica_seconds: dict[Mesh, dict[int, float]] = {}  # by passes: of all those passes together
        self._queue: list[tuple[float, int, Callable[[float], None]]] = []
        self._numbers = count()
        self._goal = Goal(np.inf, 0)
        self._floor = np.inf  # the least bound of the tasks that were closed
        self._fastest: dict[tuple[Space | Chosen, Partition], dict[int, float]] = {}

    def run(self, pacings: Iterable[Pacing], goal: Goal, budget: int) -> Found:
        """Search until the goal's tolerance is proved or `budget` table entries have been spent."""
        self._goal, self._queue, self._floor, self._fastest = goal, [], np.inf, {}
        for pacing in pacings:
            ideal = self.bench.ideal(self._stage_devices(pacing), pacing.passes)[:, PASS].sum(1)
            self._push(pacing.stretch * ideal[self.bench.skeleton.occurrences[0]].sum(), partial(self._open, pacing))
        while self._queue and self._queue[0][0] < goal.cutoff and goal.work < budget * (1 if goal.best else 4):
            bound, _, task = heapq.heappop(self._queue)
            task(bound)
            if self._progress:
                self._progress(min(goal.work, budget), budget)
        least = min(self._floor, self._queue[0][0] if self._queue else np.inf)
        return Found(goal.best, min(least, goal.best.outcome.seconds) if goal.best else least)

    def smallest(self, pacings: Iterable[Pacing], budget: int) -> Solution:
        """The plan of least memory that can be found, whatever its time."""
        goal, best = Goal(np.inf, 0), None
        tasks = [
            (self._ideal(pacing, ladder[-1]), pacing, ladder[-1]) for pacing in pacings for ladder in pacing.ladders
        ]
        for ideal, pacing, amount in sorted(tasks, key=lambda task: task[0].memory):
            for space in pacing.spaces:
                if best and (ideal.memory >= best.outcome.memory or goal.work > budget):
                    return best
                found, _ = self._branch(goal, pacing, space, amount).smallest(ideal.peak, 0)
                if np.isfinite(found.outcome.seconds) or not best:
                    best = found if not best or found.outcome.memory < best.outcome.memory else best
        assert best is not None
        return best

    def _push(self, bound: float, task: Callable[[float], None]) -> None:
        if bound < np.inf:
            heapq.heappush(self._queue, (bound, next(self._numbers), task))

    def _stage_devices(self, pacing: Pacing) -> int:
        return self.bench.devices // pacing.partition.stages

    def _ideal(self, pacing: Pacing, amount: Amount) -> Outcome:
        values = self.bench.ideal(self._stage_devices(pacing), pacing.passes)
        return self.bench.ledger(pacing.partition, amount).evaluate(values, pacing.passes)

    def _branch(self, goal: Goal, pacing: Pacing, space: Space | Chosen, amount: Amount) -> Branch:
        problem = self.bench.problem(space, self._stage_devices(pacing), pacing.passes)
        goal.work += _TABLE_WORK * len(self.bench.skeleton.terms)
        return Branch(goal, space, problem, self.bench.ledger(pacing.partition, amount), pacing.bans)

    def _open(self, pacing: Pacing, bound: float) -> None:
        for ladder in pacing.ladders:
            rest = _from_first(ladder, lambda amount: self._ideal(pacing, amount).memory <= self._goal.limit)
            if rest:
                ideal = self._ideal(pacing, rest[0])
                self._push(max(bound, ideal.seconds), partial(self._spread, pacing, rest, ideal))

    def _spread(self, pacing: Pacing, ladder: Sequence[Amount], ideal: Outcome, bound: float) -> None:
        values = self.bench.ideal(self._stage_devices(pacing), pacing.passes)
        ledger = self.bench.ledger(pacing.partition, ladder[0])
        extra = pacing.stretch * (ledger.redone @ values[:, REDONE]).sum() + ledger.stage_seconds(values)[1].max()
        for space in pacing.spaces:
            self._push(bound, partial(self._relax, pacing, space, ladder, ideal, float(extra)))

    def _relax(
        self,
        pacing: Pacing,
        space: Space | Chosen,
        ladder: Sequence[Amount],
        ideal: Outcome,
        extra: float,
        bound: float,
    ) -> None:
        """Bound the task by one replica's share of it. More microbatches never make the same work faster."""
        solve = partial(self._solve, pacing, space, ladder, ideal)
        if not isinstance(space, Mesh) or self.bench.pins:
            return self._push(bound, solve)
        replicas, mesh = space.replica()
        passes, known = pacing.passes * replicas, self._replica_seconds.setdefault(mesh, {})
        tighter = pacing.stretch * _best_known(known, passes) / passes + extra
        if pacing.partition.stages == 1:
            tighter = max(tighter, _best_known(self._fastest.get((space, pacing.partition), {}), pacing.passes))
        if tighter > bound * (1 + 1e-9):
            return self._push(tighter, partial(self._relax, pacing, space, ladder, ideal, extra))
        if passes in known or (replicas == 1 and pacing.partition.stages == 1):
            return self._push(bound, solve)
        problem = self.bench.alone(mesh, passes)
        weights = np.zeros((len(problem.skeleton.terms), len(Channel)))
        weights[:, COMPUTE + EXCHANGE + MOVE] = np.bincount(problem.skeleton.occurrences[0])[:, None]
        answer = problem.solve(weights)
        self._goal.work += answer.work + _TABLE_WORK * len(weights)
        known[passes] = answer.bound * passes
        return self._push(bound, partial(self._relax, pacing, space, ladder, ideal, extra))

    def _solve(
        self, pacing: Pacing, space: Space | Chosen, ladder: Sequence[Amount], ideal: Outcome, bound: float
    ) -> None:
        goal = self._goal
        branch = self._branch(goal, pacing, space, ladder[0])
        fast, least = branch.fastest(ideal.focus)
        if ladder[0].mode == "none":
            self._fastest.setdefault((space, pacing.partition), {})[pacing.passes] = least
        self._settle(fast, max(bound, least), partial(self._squeeze, pacing, branch, ladder, fast))

    def _squeeze(self, pacing: Pacing, branch: Branch, ladder: Sequence[Amount], fast: Solution, bound: float) -> None:
        """The fastest plan does not fit: trade time for memory here, or recompute more."""
        least, branches = branch.within_limit(fast)
        self._divide(max(bound, least), branches, fast)
        rest = ladder[1:]
        if least == np.inf:
            rest = _from_first(rest, partial(self._may_fit, pacing, branch.space, fast))
        if rest:
            self._push(bound, partial(self._solve, pacing, branch.space, rest, fast.outcome))

    def _may_fit(self, pacing: Pacing, space: Space | Chosen, fast: Solution, amount: Amount) -> bool:
        branch = self._branch(self._goal, pacing, space, amount)
        guess = branch.ledger.evaluate(fast.values, pacing.passes)
        return guess.memory <= self._goal.limit or branch.smallest(guess.peak, self._goal.limit)[1] <= self._goal.limit

    def _settle(self, fast: Solution, bound: float, otherwise: Callable[[float], None]) -> None:
        self._goal.offer(fast)
        if self._goal.fits(fast):
            self._floor = min(self._floor, bound)
        else:
            self._push(bound, otherwise)

    def _divide(self, bound: float, branches: Sequence[Branch], near: Solution) -> None:
        if not branches:
            self._floor = min(self._floor, bound)
        for branch in branches:
            self._push(bound, partial(self._descend, branch, near))

    def _descend(self, branch: Branch, near: Solution, bound: float) -> None:
        fast, least = branch.fastest(near.outcome.focus)

        def limit(bound: float) -> None:
            least, branches = branch.within_limit(fast)
            self._divide(max(bound, least), branches, fast)

        if least < np.inf:
            self._settle(fast, max(bound, least), limit)


def _best_known(by_passes: dict[int, float], passes: int) -> float:
    return max((seconds for fewer, seconds in by_passes.items() if passes % fewer == 0), default=0.0)


def _from_first(ladder: Sequence[Amount], holds: Callable[[Amount], bool]) -> Sequence[Amount]:
    """The ladder from the first rung that `holds`, given that all later ones then do."""
    if not ladder or holds(ladder[0]):
        return ladder
    if len(ladder) == 1 or not holds(ladder[-1]):
        return ()
    return ladder[bisect_left(ladder, True, 1, len(ladder) - 1, key=holds) :]
