"""A bound on one branch, and good plans in it, by putting a price on memory.

A step's time is a maximum over stages, and memory is one over places. Fix a slowest stage and a fullest place: time
there, plus a price for each byte over the limit there, is a sum that the solver can minimise, and it is at most the
time of any plan that fits. So is any mean of such sums. The best mean is found by turns: a small game says which mean
is dearest for the plans known so far, and the solver answers with the plan that is cheapest under it.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from autoshard_cli.cost.channels import Channel
from autoshard_cli.search.branch import Branch, MemoryGoal
from autoshard_cli.search.evaluator import Focus, StepEvaluator, crowding
from autoshard_cli.search.game import Mixes, best_mixes
from autoshard_cli.search.solution import Solution
from autoshard_cli.sharding.layout import Floats

_MOST_SOLVES = 20
_MOST_REPLIES = 8  # bottlenecks added between two solves
_RAISE = 8  # how much dearer memory may become, each time that no mix of plans fits
_GAME_WORK = 150_000


class Load(NamedTuple):
    """Of a plan, or of a mix of plans."""

    each: Floats  # by stage: seconds in one microbatch
    once: Floats
    memory: Floats  # by place


class Bottleneck(NamedTuple):
    focus: Focus
    places: Floats | None  # the share of each; None where memory is free


class Priced(NamedTuple):
    bound: float
    plans: list[Solution]  # all that were seen, by their share in the best mix
    mixed: int  # how many have a share
    weights: Floats | None  # of what keeps those apart: memory if it has a price, or else time


class Pricing:
    def __init__(self, branch: Branch, floors: Floats, timing: StepEvaluator | None = None) -> None:
        """No plan's values are below `floors`. With `timing`, time is that evaluator's, which recomputes less."""
        self._branch, self._goal, self._floors = branch, branch.goal, floors
        self._timing = timing or branch.evaluator
        self._passes = branch.problem.passes
        self._turns = partial(branch.evaluator.partition.turns, self._passes)
        self._is_timed = not isinstance(branch.goal, MemoryGoal)
        self._plans: list[Solution] = []
        self._loads: list[Load] = []
        self._bottlenecks: list[Bottleneck] = []
        self._price = 1.0  # the most that a byte over the limit may cost

    def run(self, bound: float, starts: Iterable[Sequence[int]]) -> Priced:
        """`bound` is known already, and `starts` are plans that were good nearby."""
        branch, goal = self._branch, self._goal
        room = self._room()
        guides = [branch.solution(picks) for picks in starts]
        for start in guides:
            if branch.allows(start.picks) and (room is None or (start.values[:, Channel.WORKING] <= room).all()):
                self._add(start)
        guide = self._load(guides[0].values if guides else self._floors)
        self._bottlenecks = self._bottlenecks_of(guide)
        if self._is_timed:
            seconds = max(bound, self._seconds(guide, self._bottlenecks[0].focus))
            scale = seconds / goal.limit if seconds else 1 / goal.limit
            self._price = 2 * goal.price * scale
        raises, shares, weights = 0, np.ones(len(self._plans)), None
        for _ in range(_MOST_SOLVES):
            mixes, value, overflows = self._play()
            shares = mixes.columns
            time, memory, price = self._weights(mixes.rows)
            weights = memory if price else time
            if bound >= goal.cutoff:
                break
            if bound < value * (1 - goal.tolerance / 4):
                allowed = price * goal.limit if price and self._is_timed else 0.0
                plan, least = branch.solve(time + price * memory, goal.cutoff + allowed, room)
                bound = max(bound, least - allowed)
                if plan is None:
                    break
                if self._add(plan):
                    continue
            if not (overflows and self._is_timed):
                if price and self._is_timed:
                    goal.price = price / scale
                break
            raises, self._price = raises + 1, self._price * _RAISE
            if raises > 1 and price:
                plan, least = branch.solve(memory, goal.limit, room)
                if plan is None or least > goal.limit:
                    return Priced(np.inf, [], 0, None)
                self._add(plan)
        shares = np.append(shares, np.zeros(len(self._plans) - len(shares)))
        ordered = [self._plans[at] for at in np.argsort(-shares, kind="stable")]
        return Priced(bound, ordered, int((shares > 1e-12).sum()), weights)

    def _room(self) -> Floats | None:
        """A choice whose temporaries alone would pass the limit is ruled out, which no price could do."""
        if self._goal.limit == np.inf:
            return None
        return self._branch.evaluator.room(self._floors, self._passes, self._goal.limit)

    def _add(self, plan: Solution) -> bool:
        """Whether it is new."""
        if plan.outcome.seconds == np.inf or any(plan.picks == each.picks for each in self._plans):
            return False
        self._goal.offer(plan)
        self._plans.append(plan)
        self._loads.append(self._load(plan.values))
        if self._bottlenecks:
            self._bottlenecks.append(self._bottlenecks_of(self._loads[-1])[-1])
        return True

    def _load(self, values: Floats) -> Load:
        self._goal.work += self._timing.work
        memory = self._branch.evaluator.memory_by_place(values, self._passes)
        return Load(*self._timing.stage_seconds(values), memory)

    def _bottlenecks_of(self, load: Load) -> list[Bottleneck]:
        """Every layer may have a peak of its own, so all that are too high are taken together."""
        focus = Focus(int(load.each.argmax()), int(load.once.argmax()))
        free = [Bottleneck(focus, None)] if self._is_timed else []
        if self._is_timed and load.memory.max() <= self._goal.limit:
            return free
        return [*free, Bottleneck(focus, crowding(load.memory, self._goal.limit))]

    def _play(self) -> tuple[Mixes, float, bool]:
        """The best mixes, what the mix of plans then costs, and whether it is over the limit."""
        if not self._plans:
            return Mixes(np.eye(len(self._bottlenecks))[-1], np.zeros(0)), np.inf, False
        loads = Load(*map(np.array, zip(*self._loads, strict=True)))
        costs = [self._cost(loads, each) for each in self._bottlenecks]
        for replies in range(_MOST_REPLIES + 1):
            self._goal.work += _GAME_WORK * min(len(costs), len(self._plans), 4)
            mixes = best_mixes(np.array(costs))
            mix = Load(*(mixes.columns @ each for each in loads))
            overflows = bool(mix.memory.max() > self._goal.limit * (1 + 1e-12))
            places = crowding(mix.memory, np.inf) if overflows or not self._is_timed else None
            worst = Bottleneck(Focus(int(mix.each.argmax()), int(mix.once.argmax())), places)
            reply = self._cost(loads, worst)
            value, known = float(reply @ mixes.columns), max(float(each @ mixes.columns) for each in costs)
            if value <= known + abs(known) * self._goal.tolerance / 8 or replies == _MOST_REPLIES:
                break
            self._bottlenecks.append(worst)
            costs.append(reply)
        return mixes, value, overflows

    def _cost(self, loads: Load, bottleneck: Bottleneck) -> Floats:
        if not self._is_timed:
            memory: Floats = loads.memory @ bottleneck.places
            return memory
        seconds: Floats = self._seconds(loads, bottleneck.focus)
        if bottleneck.places is not None:
            seconds = seconds + self._price * (loads.memory @ bottleneck.places - self._goal.limit)
        return seconds

    def _seconds(self, load: Load, focus: Focus) -> Any:
        return load.each @ self._turns(focus.each) + load.once[..., focus.once]

    def _weights(self, shares: Floats) -> tuple[Floats, Floats, float]:
        """Of time and of memory in a mix of bottlenecks, and the price of the second."""
        passes = self._passes
        used = [(share, each) for share, each in zip(shares, self._bottlenecks, strict=True) if share]
        time, memory, price = np.zeros_like(self._floors), np.zeros_like(self._floors), 0.0
        if self._is_timed:
            turns = np.sum([share * self._turns(each.focus.each) for share, each in used], axis=0)
            last = np.bincount([each.focus.once for _, each in used], [share for share, _ in used], len(turns))
            time = self._timing.weights_of_stages(turns, last)
        if crowded := [share * each.places for share, each in used if each.places is not None]:
            places = np.sum(crowded, axis=0)
            memory = self._branch.evaluator.weights_of_places(places / places.sum(), passes)
            price = self._price * float(places.sum())
        self._goal.work += 2 * self._timing.work
        return time, memory, price
