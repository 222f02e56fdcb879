"""Keep only each operator's cheapest few candidates."""

from functools import cache

import numpy as np

from autoshard_cli.cost.channels import PASS, Channel
from autoshard_cli.search.problem import Problem
from autoshard_cli.sharding.candidates import Candidates
from autoshard_cli.sharding.site import Site


def thinned(problem: Problem, most: int) -> Problem:
    """Where an edge would be left with no allowed pair, both its ends get all their candidates back."""
    skeleton, tabulator = problem.skeleton, problem.tabulator

    @cache
    def cheapest(candidates: Candidates) -> Candidates:
        best = np.argsort(tabulator.operator(candidates).total(PASS), kind="stable")[:most]
        return candidates.subset(np.sort(best))

    def restoring(whole: set[int]) -> Problem:
        every = [problem.candidates(v) if isinstance(s, Site) else None for v, s in enumerate(skeleton.variables)]
        kept = [each if each is None or variable in whole else cheapest(each) for variable, each in enumerate(every)]
        return Problem(skeleton, tabulator, problem.passes, kept)

    thin = restoring(set())
    pairs = zip(skeleton.terms, thin.tables, strict=True)
    bound = [
        (scope, table.total([Channel.BARRED])[table.index])
        for (_, scope), table in pairs
        if Channel.BARRED in table.channels
    ]
    if not bound:
        return thin
    thin = restoring({variable for scope, barred in bound if barred.min() > 0 for variable in scope})
    # Edges that each keep a pair may still not agree on one.
    possible = thin.solve(np.zeros((len(skeleton.terms), len(Channel)))).bound == 0
    return thin if possible else restoring({variable for scope, _ in bound for variable in scope})
