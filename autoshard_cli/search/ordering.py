"""The order in which variables are eliminated, worked out from the cost graph's shape alone."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

Scope = tuple[int, ...]


class Bucket(NamedTuple):
    """One elimination: add the tables that mention `variable`, and minimise over it."""

    variable: int
    neighbours: Scope  # the scope of the table that it leaves
    numbers: tuple[int, ...]  # of its tables, the narrowest first
    scopes: tuple[Scope, ...]
    pattern: tuple[Scope, ...]  # the scopes as positions in (variable, *neighbours)


class Order(NamedTuple):
    buckets: list[Bucket]  # the i-th leaves the table numbered len(scopes) + i
    rest: list[tuple[Scope, int]]  # the tables that remain, when the width is limited


def eliminate_in_order(scopes: Sequence[Scope], domains: Sequence[int], width: int) -> Order:
    """Fewest neighbours first, then the smallest table. Variables with over `width` neighbours are left."""
    scope_of = list(scopes)
    tables: defaultdict[int, set[int]] = defaultdict(set)
    around: defaultdict[int, set[int]] = defaultdict(set)
    depth: defaultdict[int, int] = defaultdict(int)  # the longest chain of eliminations behind a variable's tables
    for number, scope in enumerate(scopes):
        for variable in scope:
            tables[variable].add(number)
            around[variable].update(other for other in scope if other != variable)

    def priority(variable: int) -> tuple[int, int, int]:
        degree = len(around[variable])
        # Shallow ones first: identical layers then repeat the very same eliminations before they are joined.
        return (
            min(degree, 3),
            depth[variable] if degree < 3 else prod(domains[each] for each in around[variable]),
            variable,
        )

    current = {variable: priority(variable) for variable in tables}
    heap = sorted(current.values())
    buckets = []
    while heap:
        entry = heapq.heappop(heap)
        variable = entry[2]
        if current.get(variable) != entry or len(around[variable]) > width:
            continue
        del current[variable]
        neighbours = tuple(sorted(around.pop(variable)))
        mine = tables.pop(variable)
        numbers = tuple(sorted(mine, key=lambda number: (len(scope_of[number]), sorted(scope_of[number]), number)))
        own, axes = tuple(scope_of[number] for number in numbers), (variable, *neighbours)
        buckets.append(Bucket(variable, neighbours, numbers, own, tuple(tuple(map(axes.index, each)) for each in own)))
        for neighbour in neighbours:
            depth[neighbour] = max(depth[neighbour], depth[variable] + 1)
            tables[neighbour] -= mine
            tables[neighbour].add(len(scope_of))
            around[neighbour].update(neighbours)
            around[neighbour] -= {neighbour, variable}
        scope_of.append(neighbours)
        for neighbour in neighbours:
            current[neighbour] = priority(neighbour)
            heapq.heappush(heap, current[neighbour])
    return Order(buckets, [(scope_of[number], number) for number in sorted(set().union(*tables.values()))])
