"""A bound and a good answer for a cost graph too wide to eliminate, by tree-reweighted message passing (TRW-S)."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from autoshard_cli.search.ordering import Scope
from autoshard_cli.sharding.layout import Floats

_MOST_SWEEPS = 12


def pass_messages(domains: Sequence[int], tables: Sequence[tuple[Scope, Floats]]) -> tuple[float, dict[int, int], int]:
    """A lower bound, the best picks found, and the number of sweeps made."""
    variables = sorted({variable for scope, _ in tables for variable in scope})
    ceiling = 2 * sum(np.abs(table[np.isfinite(table)]).max(initial=0) for _, table in tables) + 1e-300
    own = {variable: np.zeros(domains[variable]) for variable in variables}
    edges: defaultdict[int, dict[int, Floats]] = defaultdict(dict)
    for scope, table in tables:
        table = np.minimum(table, ceiling)
        if len(scope) == 1:
            own[scope[0]] += table
        else:
            a, b = scope
            edges[a][b] = edges[a].get(b, 0) + table
            edges[b][a] = edges[a][b].T
    into = {a: {b: np.zeros(domains[a]) for b in edges[a]} for a in variables}

    def sweep(order: Sequence[int]) -> float:
        bound, seen = 0.0, set()
        for a in order:
            seen.add(a)
            ahead = [b for b in edges[a] if b not in seen]
            belief = own[a] + sum(into[a].values())
            share = 1 / max(len(ahead), len(edges[a]) - len(ahead), 1)
            bound += (1 - share * len(ahead)) * belief.min()
            for b in ahead:
                message = ((share * belief - into[a][b])[:, None] + edges[a][b]).min(0)
                bound += message.min()
                into[b][a] = message - message.min()
        return bound

    def decode() -> tuple[float, dict[int, int]]:
        picks: dict[int, int] = {}
        cost = 0.0
        for a in variables:
            known = own[a] + sum(edges[a][b][:, picks[b]] for b in edges[a] if b in picks)
            picks[a] = int((known + sum(into[a][b] for b in edges[a] if b not in picks)).argmin())
            cost += known[picks[a]]
        return cost, picks

    best: tuple[float, dict[int, int]] = (np.inf, {})
    bound, sweeps = -np.inf, 0
    while sweeps < _MOST_SWEEPS and not bound >= best[0] * (1 - 1e-6):
        sweep(variables)
        bound = max(bound, sweep(variables[::-1]))
        best = min(best, decode(), key=lambda found: found[0])
        sweeps += 1
    return min(bound, best[0]), best[1], sweeps
