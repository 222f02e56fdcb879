"""The fit's steps against scipy's bounded, robust least squares."""

import numpy as np
import pytest
from scipy.optimize import minimize

from autoshard_cli.calibration.regression import Loss, Regression, Unknowns


def pseudo_huber(errors):
    length = np.hypot(1, errors / 0.05)
    return Loss(2 * (length - 1), 1 / length / 0.05**2)


@pytest.mark.parametrize("seed", range(4))
def test_it_reaches_the_least_cost_within_the_bounds(seed):
    random = np.random.default_rng(seed)
    parts = random.uniform(size=(12, 4))
    measured = parts @ np.exp(random.normal(0, 0.6, 4)) * np.exp(random.standard_t(2, 12) * 0.03)
    unknowns = Unknowns(np.full(4, 0.5), np.full(4, -0.3), np.array([0.0, 0.2, np.inf, np.inf]))

    def errors_at(point, rows=slice(None)):
        return np.log(parts @ np.exp(point) / measured)[rows]

    def cost(point):
        return pseudo_huber(errors_at(point)).cost.sum() + ((point / 0.5) ** 2).sum()

    point, _ = Regression(errors_at, unknowns, np.ones(parts.shape)).solve(pseudo_huber, np.zeros(4), 10)
    assert point == pytest.approx(minimize(cost, np.zeros(4), bounds=np.array(unknowns[1:]).T).x, abs=0.02)
