from itertools import combinations, product

import numpy as np
import pytest

from autoshard_cli.search import solver
from autoshard_cli.search.solver import minimise

SHAPES = {
    "operator": [(0, 1), (1, 2)],
    "edge": [(0, 1), (0, 1), (1, 0)],
    "merge": [(0, 2), (1, 2), (2, 3)],
    "contract": [(0, 1), (1, 2), (1, 3)],
    "triangle": [(0, 1), (0, 2), (1, 2)],
    "star": [(0, 1), (0, 2), (0, 3), (1, 4), (2, 4), (3, 4)],
    "source": [(0, 2), (0, 3), (1, 2), (1, 3), (2, 3)],
    "disconnected": [(0, 1), (2, 3), (5, 5)],
    "complete": list(combinations(range(6), 2)),
}


def instance(edges, seed, barred=0.0):
    draw = np.random.default_rng(seed)
    domains = draw.integers(1, 5, 1 + max(map(max, edges))).tolist()
    scopes = [(variable,) for variable in range(len(domains))] + edges
    tables = [draw.random([domains[each] for each in scope]) for scope in scopes]
    return domains, scopes, [np.where(draw.random(table.shape) < barred, np.inf, table) for table in tables]


def cost(picks, scopes, tables):
    return sum(table[tuple(picks[each] for each in scope)] for scope, table in zip(scopes, tables, strict=True))


def brute_force(domains, scopes, tables):
    return min(cost(picks, scopes, tables) for picks in product(*map(range, domains)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("barred", [0.0, 0.15])
def test_elimination_equals_brute_force(shape, barred):
    for seed in range(12):
        domains, scopes, tables = instance(SHAPES[shape], seed, barred)
        answer = minimise(domains, scopes, tables)
        assert answer.bound == pytest.approx(brute_force(domains, scopes, tables))
        assert cost(answer.picks, scopes, tables) == pytest.approx(answer.bound)


def test_message_passing_brackets_the_optimum(monkeypatch):
    monkeypatch.setattr(solver, "MOST_ENTRIES", 0)
    for seed in range(30):
        domains, scopes, tables = instance(SHAPES["complete"], seed)
        answer, best = minimise(domains, scopes, tables), brute_force(domains, scopes, tables)
        assert 0.8 * best <= answer.bound <= best + 1e-9
        assert cost(answer.picks, scopes, tables) <= 1.2 * best


def test_a_graph_far_too_wide_to_eliminate_gets_a_bounded_answer():
    draw = np.random.default_rng(0)
    scopes = [(variable,) for variable in range(30)] + list(combinations(range(30), 2))
    tables = [draw.random(20) if len(scope) == 1 else 1 - np.eye(20) for scope in scopes]
    answer = minimise([20] * 30, scopes, tables)
    # Any disagreement costs 29, more than the choices themselves can differ by.
    assert answer.bound <= sum(tables[:30]).min() + 1e-9 <= cost(answer.picks, scopes, tables) + 2e-9


def test_identical_layers_are_eliminated_once():
    table = np.random.default_rng(0).random((60, 60))

    def work(layers):
        scopes = [(2 * i + a, 2 * i + b) for i in range(layers) for a, b in ((0, 1), (1, 2), (0, 2))]
        return minimise([60] * (2 * layers + 1), scopes, [table] * len(scopes)).work

    assert work(50) < 25 * work(1)
