"""Robust least squares by Gauss-Newton steps, with a prior that holds each unknown near zero."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from autoshard_cli.sharding.layout import Floats, Ints

_PROBE = 0.02  # to measure a slope
_LONGEST_STEP = 1.0
_SETTLED = 0.01
_REWEIGHTINGS = 30


class Unknowns(NamedTuple):
    spread: Floats  # of the prior
    low: Floats
    high: Floats


class Loss(NamedTuple):
    """Of each error: what it costs, and its weight in a least-squares step, which is the cost's slope over twice it."""

    cost: Floats
    weight: Floats


LossOf = Callable[[Floats], Loss]


class Regression(Struct):
    errors_at: Callable[[Floats, Ints], Floats]  # at a point, for some of the rows
    unknowns: Unknowns
    slopes: Floats  # [row, unknown]. A slope that is zero is not measured again.

    def solve(self, loss: LossOf, point: Floats, most_steps: int) -> tuple[Floats, Floats]:
        """The best point that steps from this one reach, and its errors."""
        every = np.arange(len(self.slopes))
        errors = self.errors_at(point, every)
        for _ in range(most_steps):
            self._measure_slopes(point, errors)
            step = self.step(loss, point, errors)
            for length in (1, 0.5, 0.2):
                trial = point + length * step
                found = self.errors_at(trial, every)
                if self.cost(loss, trial, found) < self.cost(loss, point, errors):
                    break
            else:
                break
            point, errors = trial, found
            if length * np.abs(step).max() < _SETTLED:
                break
        return point, errors

    def cost(self, loss: LossOf, point: Floats, errors: Floats) -> float:
        return float(loss(errors).cost.sum() + ((point / self.unknowns.spread) ** 2).sum())

    def step(self, loss: LossOf, point: Floats, errors: Floats) -> Floats:
        """To the least cost if the slopes held, by reweighted least squares."""
        spread, low, high = self.unknowns
        low, high = np.maximum(low - point, -_LONGEST_STEP), np.minimum(high - point, _LONGEST_STEP)
        step = np.zeros(len(point))
        for _ in range(_REWEIGHTINGS):
            weighted = self.slopes.T * loss(errors + self.slopes @ step).weight
            curvature, pull = weighted @ self.slopes + np.diag(spread**-2), -weighted @ errors - point / spread**2
            # An unknown stays at its bound while it is pulled past it.
            outward = pull - curvature @ step
            free = ~((step <= low) & (outward < 0) | (step >= high) & (outward > 0))
            step[free] += np.linalg.solve(curvature[np.ix_(free, free)], outward[free])
            step = step.clip(low, high)
        return step

    def _measure_slopes(self, point: Floats, errors: Floats) -> None:
        for column, unit in enumerate(np.eye(len(point))):
            rows = np.flatnonzero(self.slopes[:, column])
            probe = _PROBE if point[column] + _PROBE <= self.unknowns.high[column] else -_PROBE
            self.slopes[rows, column] = (self.errors_at(point + probe * unit, rows) - errors[rows]) / probe
