"""One problem under the memory limit: put a price on memory, and move it until the limit is met."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from autoshard_cli.search.ledger import Focus, Ledger, Outcome
from autoshard_cli.search.problem import Ban, Problem
from autoshard_cli.search.workbench import Chosen, Solution
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.mesh import Space

_MOST_PRICES = 24
_MOST_MAXIMA = 4  # how many places or stages to try, where it is unclear which is the fullest or slowest


@dataclass
class Goal:
    """The best plan so far, and what a new one must do to replace it."""

    limit: float
    tolerance: float
    best: Solution | None = None
    work: int = 0
    price: float = 0.02  # the last one that was useful, relative to time per byte: a good first guess for the next
    defended: bool = False  # `best` is a simpler plan from an earlier search, which a near tie does not unseat

    @property
    def cutoff(self) -> float:
        """Nothing bounded by this is worth looking at."""
        return self.best.outcome.seconds / (1 + self.tolerance) if self.best else np.inf

    def fits(self, solution: Solution) -> bool:
        return solution.outcome.memory <= self.limit

    def offer(self, solution: Solution) -> None:
        to_beat = self.cutoff if self.defended or not self.best else self.best.outcome.seconds * (1 - 1e-12)
        if self.fits(solution) and solution.outcome.seconds < to_beat:
            self.best, self.defended = solution, False


@dataclass(frozen=True)
class Branch:
    goal: Goal
    space: Space | Chosen
    problem: Problem
    ledger: Ledger
    bans: tuple[Ban, ...] = ()

    def solve(self, weights: Floats, cutoff: float = np.inf) -> tuple[Solution | None, float]:
        """The best plan under `weights`, unless its bound is above `cutoff`."""
        answer = self.problem.solve(weights, self.bans, cutoff)
        self.goal.work += answer.work
        return self._solution(answer.picks) if answer.picks else None, answer.bound

    def fastest(self, focus: Focus) -> tuple[Solution | None, float]:
        """Ignoring the limit: the best plan found, unless none can beat the goal's, and a bound."""
        return self._least_maximum(
            self.ledger.time_weights(self.problem.passes, focus),
            self.goal.cutoff,
            lambda found: (found.outcome.seconds, self.ledger.time_weights(self.problem.passes, found.outcome.focus)),
            lambda found, bound: found <= bound * (1 + self.goal.tolerance / 2),
        )

    def smallest(self, place: int, cutoff: float, enough: float = 0) -> tuple[Solution | None, float]:
        """The plan of least memory found, unless none can be under `cutoff`, and a bound."""
        return self._least_maximum(
            self.ledger.memory_weights(self.problem.passes, place),
            cutoff,
            lambda found: (found.outcome.memory, self.ledger.memory_weights(self.problem.passes, found.outcome.peak)),
            lambda found, bound: found <= max(enough, bound * (1 + 1e-9)),
        )

    def glance(self, near: Outcome) -> float:
        """A bound from one solve, at the price of memory that served last."""
        goal, passes = self.goal, self.problem.passes
        price = goal.price * near.seconds / goal.limit
        weights = self.ledger.time_weights(passes, near.focus) + price * self.ledger.memory_weights(passes, near.peak)
        return self.solve(weights, -np.inf)[1] - price * goal.limit if price else 0.0

    def relaxed(self, time: Floats, fastest: Sequence[int]) -> float:
        """A bound on `time`, which may be another ledger's, among the plans that fit under this one."""
        fast = self._solution(fastest)
        return self._bracket(time, self.ledger.memory_weights(self.problem.passes, fast.outcome.peak), fast)[0]

    def within_limit(self, fast: Solution) -> tuple[float, list["Branch"]]:
        """Given a fastest plan that does not fit: a bound on those that do, and branches that would tighten it."""
        goal, passes = self.goal, self.problem.passes
        focus, places, bound = fast.outcome.focus, [fast.outcome.peak], 0.0
        tried = {focus}
        for _ in range(_MOST_MAXIMA):
            time = self.ledger.time_weights(passes, focus)
            # The mean of several places' memory must meet the limit too.
            memory = np.mean([self.ledger.memory_weights(passes, place) for place in places], axis=0)
            found, over, under = self._bracket(time, memory, fast)
            bound = max(bound, found)
            if under is None or bound >= goal.cutoff:
                return bound, []
            if goal.fits(under):
                self._splice(over, under)
            if under.outcome.focus not in tried:
                tried.add(focus := under.outcome.focus)
            elif goal.fits(under) or under.outcome.peak in places:
                break
            else:
                places.append(under.outcome.peak)
        assert under is not None
        shift = np.abs(((over.values - under.values)[:, 1:] * memory[:, 1:]).sum(1))
        scores = np.zeros(len(over.picks))
        for (_, scope), amount in zip(self.problem.skeleton.terms, shift, strict=True):
            scores[list(scope)] += amount
        differing = [v for v, pair in enumerate(zip(over.picks, under.picks, strict=True)) if pair[0] != pair[1]]
        settled = {ban.variable for ban in self.bans if ban.required}
        still_open = [v for v, size in enumerate(self.problem.domains) if size > 1 and v not in settled]
        if not still_open:
            return np.inf, []
        variable = max(differing or still_open, key=scores.__getitem__)
        bans = [(*self.bans, Ban(variable, over.picks[variable], required)) for required in (False, True)]
        return bound, [Branch(goal, self.space, self.problem, self.ledger, each) for each in bans]

    def _bracket(self, time: Floats, memory: Floats, fast: Solution) -> tuple[float, Solution, Solution | None]:
        """The best bound, and the plans just over and just under the limit at the price that gives it."""
        goal = self.goal
        over, under, bound = fast, None, 0.0
        if fast.weigh(memory) <= goal.limit:
            return bound, fast, fast
        scale = fast.weigh(time) / goal.limit or 1.0
        price = goal.price * scale
        for attempt in range(_MOST_PRICES):
            if price:
                found, least = self.solve(time + price * memory, goal.cutoff + price * goal.limit)
                bound = max(bound, least - price * goal.limit)
            else:
                found, least = self.solve(memory, goal.limit)
                if found is None or least > goal.limit:
                    return np.inf, over, None
            if found:
                goal.offer(found)
            if found is None or bound >= goal.cutoff:
                goal.price = price / scale or goal.price
                break
            if under and least >= (over.weigh(time) + price * over.weigh(memory)) * (1 - 1e-9 - goal.tolerance / 8):
                goal.price = price / scale
                break
            if found.weigh(memory) <= goal.limit:
                under = found
            elif not price:
                return bound, over, found  # only a graph too wide for exact answers can leave this undecided
            else:
                over = found
            # Until a plan is under the limit, raise the price twice, and then ask for memory alone.
            price = price * 6 * (attempt < 2)
            if under:
                saved = over.weigh(memory) - under.weigh(memory)
                price = (under.weigh(time) - over.weigh(time)) / saved
                if price <= 0:
                    break
        return bound, over, under

    def _splice(self, over: Solution, under: Solution) -> None:
        """Spend spare memory: take the faster plan's choices from one end of the graph for as long as they fit."""
        differing = [v for v, pair in enumerate(zip(over.picks, under.picks, strict=True)) if pair[0] != pair[1]]
        for order in (differing, differing[::-1]):
            low, high = 0, len(order)
            while high - low > 1:
                middle = (low + high) // 2
                picks = list(under.picks)
                for variable in order[:middle]:
                    picks[variable] = over.picks[variable]
                spliced = self._solution(picks)
                self.goal.offer(spliced)
                low, high = (middle, high) if self.goal.fits(spliced) else (low, middle)

    def _least_maximum(
        self,
        weights: Floats,
        cutoff: float,
        measure: Callable[[Solution], tuple[float, Floats]],
        done: Callable[[float, float], bool],
    ) -> tuple[Solution | None, float]:
        """Minimise a maximum of sums through the mean of the sums that have been the largest so far."""
        found: list[tuple[float, Solution]] = []
        tried, bound = [weights], -np.inf
        while True:
            solution, least = self.solve(weights, cutoff)
            if solution is None:
                return None, least
            figure, largest = measure(solution)
            found.append((figure, solution))
            bound = max(bound, least)
            figure, solution = min(found, key=lambda pair: pair[0])
            if done(figure, bound) or len(found) == _MOST_MAXIMA or np.array_equal(largest, weights):
                return solution, bound
            tried.append(largest)
            weights = largest if len(found) == 1 else np.mean(tried[1:], axis=0)

    def _solution(self, picks: Sequence[int]) -> Solution:
        return Solution.of(self.space, self.problem, self.ledger, picks)
