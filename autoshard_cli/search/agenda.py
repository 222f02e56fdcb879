"""The tasks that a search has yet to do: best bound first, but with a share of the work for every kind of effort."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from enum import Enum, auto
from itertools import count
from typing import Generic, TypeVar

import numpy as np

from autoshard_cli.search.branch import Goal

Task = TypeVar("Task")
Progress = Callable[[int, int], None]

BUDGET = 4_000_000_000  # table entries: counted rather than timed, so that every machine gives the same plan
_TASK_WORK = 25_000


class Effort(Enum):
    SHARING = auto()
    WEIGHING = auto()
    BOUNDING = auto()
    SOLVING = auto()
    PRICING = auto()
    BRANCHING = auto()


# Best bound first proves soonest, but may never reach a plan. Past its first part, the work is therefore shared out.
_FIRST_PART = 0.1
_LEAST_SHARES = {Effort.PRICING: 0.3, Effort.SOLVING: 0.2, Effort.BOUNDING: 0.05, Effort.BRANCHING: 0.05}
_NARROW_GAP, _WIDE_GAP = 0.005, 0.1
_WORTH_WHEN_NARROW = 0.25
_WORTH_AT_MOST = 2.0
_WORTH_WITHOUT_A_PLAN = 0.5  # by then the plan of least memory is the better start


class Agenda(Generic[Task]):
    def __init__(self, goal: Goal, progress: Progress | None = None) -> None:
        self._goal = goal
        self._progress = progress
        self._queues: defaultdict[Effort, list[tuple[float, int, Task]]] = defaultdict(list)
        self._numbers = count()
        self._spent: Counter[Effort] = Counter()
        self._taken: Counter[Effort] = Counter()
        self._closed = np.inf

    def add(self, effort: Effort, bound: float, task: Task) -> None:
        if bound < np.inf:
            heapq.heappush(self._queues[effort], (bound, next(self._numbers), task))

    def waiting(self, effort: Effort) -> int:
        return len(self._queues[effort])

    def pop(self, effort: Effort) -> tuple[float, Task] | None:
        """Out of turn, unless none of that effort can beat the best plan."""
        queue = self._queues[effort]
        if not queue or queue[0][0] >= self._goal.cutoff:
            return None
        return self._take(effort)

    def close(self, bound: float) -> None:
        """Of a task that can be taken no further."""
        self._closed = min(self._closed, bound)

    @property
    def bound(self) -> float:
        return min([self._closed, *(queue[0][0] for queue in self._queues.values() if queue)])

    def due(self, budget: int) -> Iterable[tuple[float, Task]]:
        """Until no bound can beat the best plan by more than the tolerance, or the gap is worth no more work."""
        goal = self._goal
        while efforts := [effort for effort, queue in self._queues.items() if queue and queue[0][0] < goal.cutoff]:
            effort = min(efforts, key=lambda each: self._queues[each][0][:2])
            if goal.work >= budget * self._worth(self._queues[effort][0][0], budget):
                return
            if goal.work > budget * _FIRST_PART or not goal.best:
                owed = (each for each, share in _LEAST_SHARES.items() if self._spent[each] < share * goal.work)
                effort = next((each for each in owed if each in efforts), effort)
            before = goal.work
            goal.work += _TASK_WORK
            yield self._take(effort)
            self._spent[effort] += goal.work - before
            if self._progress:
                self._progress(min(goal.work, budget), budget)

    def _take(self, effort: Effort) -> tuple[float, Task]:
        bound, _, task = heapq.heappop(self._queues[effort])
        self._taken[effort] += 1
        return bound, task

    def _worth(self, bound: float, budget: int) -> float:
        """The share of the budget: the wider the gap, the more."""
        goal = self._goal
        if not goal.best:
            return _WORTH_WITHOUT_A_PLAN
        best = goal.measure(goal.best)
        if best <= bound * (1 + _NARROW_GAP):
            return _WORTH_WHEN_NARROW
        # A gap closes mostly with the last tasks, so a search that can still finish is not stopped short.
        if best <= bound * (1 + _WIDE_GAP) and (goal.work < budget or self._work_to_finish() > budget * _WORTH_AT_MOST):
            return 1.0
        return _WORTH_AT_MOST

    def _work_to_finish(self) -> float:
        """From the start, if each task that may beat the best plan takes as much as those before it did."""
        work, cutoff = float(self._goal.work), self._goal.cutoff
        for effort, taken in self._taken.items():
            work += self._spent[effort] / taken * sum(bound < cutoff for bound, _, _ in self._queues[effort])
        return work
