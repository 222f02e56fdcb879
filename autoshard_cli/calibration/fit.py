"""Fit the constants to the logarithms of the measured times.

A prior holds each constant near its first value where the measurements say nothing of it. Past the noise, a
measurement's error costs no more than a fixed amount (Geman and McClure's loss), so that one bad run does not drag
the rest.
"""

from collections.abc import Sequence
from functools import partial
from math import isclose

import numpy as np

from autoshard_cli.calibration.constants import BALANCED_STAGES, Constant, with_values
from autoshard_cli.calibration.observations import Observation
from autoshard_cli.calibration.regression import Loss, Regression, Unknowns
from autoshard_cli.sharding.layout import Floats, Ints

# The noise, and the most steps under it. It starts wide, because no run is an outlier while most are far off.
_STAGES = ((0.15, 5), (0.04, 4))
_FAST_OUTLIER = 1.8  # times as far out as a slow one: much can slow a run, and little can speed it up
_BALANCING_COST = 4  # as much as one error of twice the noise
_LEAST_CHANGE = 0.01


def fit(observations: Sequence[Observation], constants: Sequence[Constant]) -> dict[Constant, float]:
    """The constants that moved."""
    cost, values = _fit(observations, constants, {})
    if any(map(_gains_by_balancing, observations)):
        balanced_cost, balanced = _fit(observations, constants, {BALANCED_STAGES: True})
        if balanced_cost + _BALANCING_COST < cost:
            return balanced
    return values


def _gains_by_balancing(observation: Observation) -> bool:
    topology, predict = observation.topology, observation.predict
    return not isclose(predict(with_values(topology, {BALANCED_STAGES: True})), predict(topology), rel_tol=0.02)


def _fit(
    observations: Sequence[Observation], constants: Sequence[Constant], given: dict[Constant, float]
) -> tuple[float, dict[Constant, float]]:
    """The cost that is left, and the values."""

    def values_at(point: Floats) -> dict[Constant, float]:
        return {each: each.value(change) for each, change in zip(constants, point.tolist(), strict=True)}

    def errors_at(point: Floats, rows: Ints) -> Floats:
        values, chosen = given | values_at(point), [observations[row] for row in rows]
        return np.log([each.predict(with_values(each.topology, values)) / (each.seconds or 1) for each in chosen])

    limits = np.array([(each.spread, each.change(each.least), each.change(each.most)) for each in constants])
    weights, outliers = np.array([(each.weight, each.outlier) for each in observations]).T
    regression = Regression(errors_at, Unknowns(*limits.T), np.ones((len(observations), len(constants))))
    point = np.zeros(len(constants))
    for noise, most_steps in _STAGES:
        loss = partial(_loss, noise=noise, weights=weights, outliers=outliers)
        point, errors = regression.solve(loss, point, most_steps)
    changes = zip(values_at(point).items(), np.abs(point), strict=True)
    moved = {each: float(f"{value:.3g}") for (each, value), change in changes if change >= _LEAST_CHANGE}
    return regression.cost(loss, point, errors), given | moved


def _loss(errors: Floats, noise: float, weights: Floats, outliers: Floats) -> Loss:
    squares = (errors / noise) ** 2
    damping = 1 / (1 + squares / (outliers * np.where(errors > 0, _FAST_OUTLIER, 1)) ** 2)
    return Loss(weights * squares * damping, weights * (damping / noise) ** 2)
