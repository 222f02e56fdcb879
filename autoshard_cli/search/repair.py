"""Local search: bring a plan under the limit, and spend the memory that it has to spare.

A *swap* takes another plan's choices for one connected group of the variables in which the two differ. Groups do not
touch, so what swaps cost and save adds up, and they can be taken in the order of their worth, as into a knapsack.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autoshard_cli.search.branch import Branch, MemoryGoal
from autoshard_cli.search.evaluator import crowding
from autoshard_cli.search.solution import Solution
from autoshard_cli.sharding.layout import Ints

_STARTS = 2
_DONORS = 6
_ROUNDS = 3
_MOST_FAILURES = 12  # swaps that may turn out useless in one round
_FEW_SWAPS = 48  # past this, the best are taken several at a time


class Swap(NamedTuple):
    seconds: float  # what it adds, while the slowest stage and the fullest places stay the same
    memory: float
    variables: Ints
    picks: Ints


def repair(branch: Branch, plans: Sequence[Solution]) -> None:
    """Start from the first few `plans`, and offer the goal what comes of them."""
    donors = [each.picks for each in plans[:_DONORS]]
    for start in plans[:_STARTS]:
        plan = start
        for _ in range(_ROUNDS):
            if not branch.goal.fits(plan):
                better = _shrunk(branch, plan, _swaps(branch, plan, donors))
            elif isinstance(branch.goal, MemoryGoal):
                break
            else:
                better = _sped_up(branch, plan, _swaps(branch, plan, donors))
            branch.goal.offer(better)
            if better is plan:
                break
            plan = better


def _shrunk(branch: Branch, plan: Solution, swaps: list[Swap]) -> Solution:
    """The cheapest bytes go first, unless one swap would do all that is left for less."""
    goal = branch.goal
    left = sorted((swap for swap in swaps if swap.memory < 0), key=lambda swap: swap.seconds / -swap.memory)
    overflow, failures = _overflow(branch, plan), 0
    while left and not goal.fits(plan) and failures < _MOST_FAILURES:
        needed = plan.outcome.memory - goal.limit
        count = int(np.searchsorted(np.cumsum([-swap.memory for swap in left]), needed)) + 1
        enough = [at for at, swap in enumerate(left) if -swap.memory >= needed]
        single = min(enough, key=lambda at: left[at].seconds, default=None)
        if single is not None and left[single].seconds <= sum(swap.seconds for swap in left[:count]):
            taken = [left.pop(single)]
        else:
            taken = [left.pop(0) for _ in range(1 + min(count, len(left)) // _FEW_SWAPS * 4)]
        tried = _with(branch, plan, taken)
        if tried.outcome.seconds < np.inf and (less := _overflow(branch, tried)) < overflow:
            plan, overflow = tried, less
        else:
            failures += 1
    return plan


def _sped_up(branch: Branch, plan: Solution, swaps: list[Swap]) -> Solution:
    goal, failures = branch.goal, 0
    gaining = [swap for swap in swaps if swap.seconds < -1e-9 * plan.outcome.seconds]
    left = sorted(gaining, key=lambda swap: swap.memory / -swap.seconds)
    while left and failures < _MOST_FAILURES:
        taken = [left.pop(0) for _ in range(1 if failures else 1 + len(left) // _FEW_SWAPS * 4)]
        if sum(swap.memory for swap in taken) > goal.limit - plan.outcome.memory:
            continue
        tried = _with(branch, plan, taken)
        if goal.fits(tried) and tried.outcome.seconds < plan.outcome.seconds:
            plan = tried
        else:
            failures += 1
    return plan


def _overflow(branch: Branch, plan: Solution) -> float:
    """Over all places, since lowering one of two equal peaks is progress too."""
    branch.goal.work += branch.evaluator.work
    return float((branch.evaluator.memory_by_place(plan.values, plan.problem.passes) - branch.goal.limit).clip(0).sum())


def _with(branch: Branch, plan: Solution, swaps: Sequence[Swap]) -> Solution:
    picks = np.array(plan.picks)
    for swap in swaps:
        picks[swap.variables] = swap.picks
    branch.goal.work += 2 * branch.evaluator.work
    return plan.changed(picks.tolist())


def _swaps(branch: Branch, plan: Solution, donors: Sequence[Sequence[int]]) -> list[Swap]:
    """From each donor, and from the plan itself with each storage for all its parameters."""
    problem, evaluator, own = branch.problem, branch.evaluator, np.array(plan.picks)
    others = [np.array(picks) for picks in donors]
    for level in range(max(map(len, problem.storages.values()), default=0)):
        others.append(own.copy())
        others[-1][list(problem.storages)] = [min(level, len(each) - 1) for each in problem.storages.values()]
    time = evaluator.time_weights(problem.passes, plan.outcome.focus)
    places = crowding(evaluator.memory_by_place(plan.values, problem.passes), branch.goal.limit)
    memory = evaluator.weights_of_places(places, problem.passes)
    if isinstance(branch.goal, MemoryGoal):
        time = np.zeros_like(time)
    _, sources, targets = problem.cost_graph.term_keys
    found: dict[tuple[bytes, bytes], Swap] = {}
    for other in (each for each in others if (each != own).any()):
        branch.goal.work += 2 * problem.values_work
        groups = _groups(other != own, sources, targets)
        of_term = np.maximum(groups[sources], groups[targets])
        change = (problem.changed(plan.values, plan.picks, other.tolist(), evaluator.used) - plan.values)[:, 1:]
        seconds, size = (np.bincount(of_term, (change * each[:, 1:]).sum(1)) for each in (time, memory))
        for group in sorted(set(groups[groups > 0].tolist())):
            variables = np.flatnonzero(groups == group)
            swap = Swap(float(seconds[group]), float(size[group]), variables, other[variables])
            if not branch.bans or branch.allows(np.where(groups == group, other, own).tolist()):
                found[variables.tobytes(), swap.picks.tobytes()] = swap
    return list(found.values())


def _groups(differs: Ints, sources: Ints, targets: Ints) -> Ints:
    """For each variable a number that its group shares, or 0 if it does not differ."""
    groups = np.arange(1, len(differs) + 1) * differs
    joined = differs[sources] & differs[targets]
    sources, targets = sources[joined], targets[joined]
    while (groups[sources] != groups[targets]).any():
        highest = np.maximum(groups[sources], groups[targets])
        np.maximum.at(groups, sources, highest)
        np.maximum.at(groups, targets, highest)
        groups[differs] = groups[groups[differs] - 1]
    return groups
