"""What a search is after, and the part of it in which only the operators' and parameters' choices are open."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from autoshard_cli.cost.channels import Channel
from autoshard_cli.search.evaluator import StepEvaluator
from autoshard_cli.search.problem import Ban, Problem
from autoshard_cli.search.solution import Chosen, Solution
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.mesh import Space

EXACT = 1e-10  # the tolerance that allows only for rounding


class Goal(Struct):
    """The fastest plan so far, and what a new one must do to replace it."""

    limit: float
    tolerance: float
    best: Solution | None = None
    work: int = 0
    price: float = 0.02  # the last that was useful, as a share of the step for all the memory: a guess for the next
    defended: bool = False  # `best` is a simpler plan from an earlier search, which a near tie does not unseat

    def measure(self, solution: Solution) -> float:
        return solution.outcome.seconds

    @property
    def cutoff(self) -> float:
        """Nothing bounded by this is worth looking at."""
        return self.measure(self.best) / (1 + self.tolerance) if self.best else np.inf

    def fits(self, solution: Solution) -> bool:
        return solution.outcome.memory <= self.limit and solution.outcome.seconds < np.inf

    def offer(self, solution: Solution) -> None:
        to_beat = self.cutoff if self.defended or not self.best else self.measure(self.best) * (1 - 1e-12)
        if self.fits(solution) and self.measure(solution) < to_beat:
            self.best, self.defended = solution, False


class MemoryGoal(Goal):
    """The smallest plan so far. It sets the limit for the next."""

    def measure(self, solution: Solution) -> float:
        return solution.outcome.memory

    def offer(self, solution: Solution) -> None:
        super().offer(solution)
        self.limit = self.cutoff


class Branch(Struct, frozen=True):
    goal: Goal
    space: Space | Chosen
    problem: Problem
    evaluator: StepEvaluator
    bans: tuple[Ban, ...] = ()

    def solve(
        self, weights: Floats, cutoff: float = np.inf, room: Floats | None = None
    ) -> tuple[Solution | None, float]:
        """The best plan under `weights`, unless its bound is above `cutoff`. `room` limits each term's temporaries."""
        if max(self.problem.domains, default=1) == 1 and not self.bans:
            only = self.solution([0] * len(self.problem.domains))
            least = only.weigh(weights) + only.values[:, Channel.BARRED].sum()
            return only if least <= cutoff and least < np.inf else None, least
        answer = self.problem.solve(weights, self.bans, cutoff, room)
        self.goal.work += answer.work
        return self.solution(answer.picks) if answer.picks and answer.bound < np.inf else None, answer.bound

    def solution(self, picks: Sequence[int]) -> Solution:
        found = Solution.of(self.space, self.problem, self.evaluator, picks)
        self.goal.work += self.problem.values_work + self.evaluator.work + self.problem.new_tables_work()
        return found

    def allows(self, picks: Sequence[int]) -> bool:
        return all((picks[variable] == choice) == required for variable, choice, required in self.bans)

    def divided(self, first: Solution, second: Solution, weights: Floats) -> list["Branch"]:
        """Two branches that tell the solutions apart where they differ most; none if they do not."""
        shift = np.abs(((first.values - second.values)[:, 1:] * weights[:, 1:]).sum(1))
        _, sources, targets = self.problem.cost_graph.term_keys
        count = len(first.picks)
        scores = np.bincount(sources, shift, count) + np.bincount(targets, shift * (sources != targets), count)
        differing = np.flatnonzero(np.not_equal(first.picks, second.picks))
        if not len(differing):
            return []
        chosen = int(differing[scores[differing].argmax()])
        return [replace(self, bans=(*self.bans, Ban(chosen, first.picks[chosen], must))) for must in (False, True)]
