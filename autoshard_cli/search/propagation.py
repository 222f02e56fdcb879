"""Sharding propagation: breadth-first from the pins, each operator taking what is cheapest beside its neighbours."""

from collections import defaultdict, deque

import numpy as np

from autoshard_cli.cost.channels import MOVE, PASS, Channel
from autoshard_cli.cost.tables import Table
from autoshard_cli.search.problem import Problem
from autoshard_cli.sharding.layout import Floats, Ints
from autoshard_cli.sharding.placement import Placement
from autoshard_cli.sharding.site import Site, Stored, Use

_EDGE_CRITERIA = ([Channel.BARRED], MOVE, PASS)  # the most important first


def propagate(problem: Problem) -> dict[int, Placement]:
    skeleton = problem.skeleton
    own: defaultdict[int, list[Floats]] = defaultdict(list)
    after: defaultdict[int, list[tuple[int, Table, Ints]]] = defaultdict(list)
    before: defaultdict[int, list[tuple[int, Table, Ints]]] = defaultdict(list)
    for (subject, scope), table in zip(skeleton.terms, problem.tables, strict=True):
        if isinstance(subject, Site):
            own[scope[0]].append(table.total(PASS))
        elif isinstance(subject, Stored):
            own[scope[1]].append(table.total([*PASS, Channel.SYNC])[table.index[0]])
        elif isinstance(subject, Use) and len(set(scope)) == 2:
            after[scope[0]].append((scope[1], table, table.index))
            before[scope[1]].append((scope[0], table, table.index.T))

    picks: dict[int, int] = {}

    def decide(variable: int) -> None:
        decided = [(table, index[:, picks[v]]) for v, table, index in after[variable] + before[variable] if v in picks]
        none = np.zeros(problem.domains[variable])
        criteria = [sum((table.total(each)[column] for table, column in decided), none) for each in _EDGE_CRITERIA]
        picks[variable] = int(np.lexsort([sum(own[variable], none), *criteria[::-1]])[0])

    sites = [variable for variable, subject in enumerate(skeleton.variables) if isinstance(subject, Site)]
    picks.update({variable: 0 for variable in sites if skeleton.site(variable).pin is not None})
    queue = deque(picks)
    # A part of the graph that no pin reaches starts from its first operator's own best.
    for root in sites:
        while queue:
            variable = queue.popleft()
            for neighbour, _, _ in after[variable] + before[variable]:
                if neighbour not in picks:
                    decide(neighbour)
                    queue.append(neighbour)
        if root not in picks:
            decide(root)
            queue.append(root)
    return {variable: problem.candidates(variable).placement(pick) for variable, pick in picks.items()}
