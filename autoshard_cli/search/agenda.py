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
# The wider the gap, the more of the budget it is worth.
_WORTH = ((0.005, 0.25), (0.1, 1.0))
_WORTH_AT_MOST = 2.0
_WORTH_WITHOUT_A_PLAN = 0.5  # by then the plan of least memory is the better start


class Agenda(Generic[Task]):
    def __init__(self, goal: Goal, progress: Progress | None = None) -> None:
        self._goal = goal
        self._progress = progress
        self._queues: defaultdict[Effort, list[tuple[float, int, Task]]] = defaultdict(list)
        self._numbers = count()
        self._spent: Counter[Effort] = Counter()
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
        bound, _, task = heapq.heappop(queue)
        return bound, task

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
            if goal.work >= budget * self._worth(self._queues[effort][0][0]):
                return
            if goal.work > budget * _FIRST_PART or not goal.best:
                owed = (each for each, share in _LEAST_SHARES.items() if self._spent[each] < share * goal.work)
                effort = next((each for each in owed if each in efforts), effort)
            bound, _, task = heapq.heappop(self._queues[effort])
            before = goal.work
            goal.work += _TASK_WORK
            yield bound, task
            self._spent[effort] += goal.work - before
            if self._progress:
                self._progress(min(goal.work, budget), budget)

    def _worth(self, bound: float) -> float:
        if not self._goal.best:
            return _WORTH_WITHOUT_A_PLAN
        best = self._goal.measure(self._goal.best)
        return next((share for gap, share in _WORTH if best <= bound * (1 + gap)), _WORTH_AT_MOST)
