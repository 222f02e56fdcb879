"""The order in which variables are eliminated, worked out from the cost graph's shape alone."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

Scope = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Bucket:
    """One elimination: add the tables that mention `variable`, and minimise over it."""

    variable: int
    neighbours: Scope  # the scope of the table that it leaves
    groups: tuple[tuple[Scope, tuple[int, ...]], ...]  # the numbers of its tables by scope, narrowest first
    pattern: tuple[Scope, ...]  # each group's scope as positions in (variable, *neighbours)


@dataclass(frozen=True)
class Order:
    buckets: list[Bucket]  # the i-th leaves the table numbered len(scopes) + i
    rest: list[tuple[Scope, int]]  # the tables that remain, when the width is limited


def eliminate_in_order(scopes: Sequence[Scope], domains: Sequence[int], width: int | None) -> Order:
    """Fewest neighbours first, then the smallest table. Variables with over `width` neighbours are left."""
    scope_of = list(scopes)
    tables: defaultdict[int, set[int]] = defaultdict(set)
    around: defaultdict[int, set[int]] = defaultdict(set)
    for number, scope in enumerate(scopes):
        for variable in scope:
            tables[variable].add(number)
            around[variable].update(other for other in scope if other != variable)

    def priority(variable: int) -> tuple[int, int, int]:
        degree = len(around[variable])
        # Up to two neighbours, execution order makes identical layers repeat the very same eliminations.
        return min(degree, 3), 0 if degree < 3 else prod(domains[each] for each in around[variable]), variable

    current = {variable: priority(variable) for variable in tables}
    heap = sorted(current.values())
    buckets = []
    while heap:
        entry = heapq.heappop(heap)
        variable = entry[2]
        if current.get(variable) != entry or (width is not None and len(around[variable]) > width):
            continue
        del current[variable]
        neighbours = tuple(sorted(around.pop(variable)))
        mine = tables.pop(variable)
        grouped: defaultdict[Scope, list[int]] = defaultdict(list)
        for number in sorted(mine):
            grouped[scope_of[number]].append(number)
        groups = tuple((scope, tuple(grouped[scope])) for scope in sorted(grouped, key=len))
        axes = (variable, *neighbours)
        buckets.append(Bucket(variable, neighbours, groups, tuple(tuple(map(axes.index, s)) for s, _ in groups)))
        for neighbour in neighbours:
            tables[neighbour] -= mine
            tables[neighbour].add(len(scope_of))
            around[neighbour].update(neighbours)
            around[neighbour] -= {neighbour, variable}
        scope_of.append(neighbours)
        for neighbour in neighbours:
            current[neighbour] = priority(neighbour)
            heapq.heappush(heap, current[neighbour])
    return Order(buckets, [(scope_of[number], number) for number in sorted(set().union(*tables.values()))])
