"""Minimise a sum of tables over one or two variables, by min-plus elimination. It sees only numbers."""

from collections.abc import Sequence
from functools import cache, lru_cache, reduce
from math import prod
from typing import NamedTuple

import numpy as np

from autoshard_cli.search.messages import pass_messages
from autoshard_cli.search.ordering import Bucket, Order, Scope, eliminate_in_order
from autoshard_cli.sharding.layout import Floats

MOST_ENTRIES = 100_000_000  # in all the buckets that have over two neighbours
_MANY = 256  # problems that are solved together
_WIDEST = 12
_BLOCK = 1 << 17  # entries added at once, to stay in cache
_CALL = 2000  # a numpy call takes about as long as this many entries


class Answer(NamedTuple):
    picks: list[int]  # none if the bound is above the cutoff
    bound: float  # the cost of `picks`, unless the graph was too wide for elimination
    work: int  # in table entries


def minimise(
    domains: Sequence[int], scopes: Sequence[Scope], tables: Sequence[Floats], cutoff: float = np.inf
) -> Answer:
    """Equal tables should be the same object: an elimination that recurs is then computed once."""
    fixed = tuple(size == 1 for size in domains)
    scopes_left = free_scopes(tuple(scopes), fixed)
    views: dict[tuple[int, bool], Floats] = {}
    pool = []
    for scope, free, table in zip(scopes, scopes_left, tables, strict=True):
        if free != scope:
            key = (id(table), scope[0] == scope[-1])
            if key not in views:
                views[key] = (table.diagonal() if table.ndim == 2 and key[1] else table).squeeze()
            table = views[key]
        pool.append(table)
    bound = sum(float(table) for table, scope in zip(pool, scopes_left, strict=True) if not scope)

    order = choose_order(scopes_left, domains)
    settled, work = _eliminate_all(order, pool, domains)
    bound, work = sum(map(float, settled), bound), work + _CALL * len(scopes)

    picks = [0] * len(domains)
    if bound > cutoff and not order.rest:
        return Answer([], bound, work)
    if order.rest:
        core = [(scope, pool[number]) for scope, number in order.rest]
        core_bound, core_picks, sweeps = pass_messages(domains, core)
        bound += core_bound
        work += sum(_CALL * 10 + 5 * sweeps * table.size for _, table in core) + _CALL * 50 * sweeps * len(core_picks)
        picks = [core_picks.get(variable, 0) for variable in range(len(domains))]
    at: list[int | slice] = list(picks)
    for bucket in reversed(order.buckets):
        variable = bucket.variable
        at[variable] = slice(None)
        rows = [
            pool[n][tuple([at[each] for each in scope])] for scope, n in zip(bucket.scopes, bucket.numbers, strict=True)
        ]
        at[variable] = picks[variable] = _first_least(reduce(np.add, rows).tolist())
    return Answer(picks, bound, work + _CALL * 4 * len(order.buckets))


def least_of_each(scopes: Sequence[Scope], tables: Sequence[Floats]) -> tuple[Floats, int]:
    """Bounds on many problems of one shape, which the last axis of each table counts; and the work that they took.

    They are exact, unless the graph is wide: the tables that are then left count at their own least entries.
    """
    pairs = [(s[:1], t.diagonal().T) if len(set(s)) < len(s) else (s, t) for s, t in zip(scopes, tables, strict=True)]
    pool, sizes = [table for _, table in pairs], {v: n for s, t in pairs for v, n in zip(s, t.shape, strict=False)}
    domains = [sizes.get(variable, 1) for variable in range(max(sizes) + 1)]
    order = choose_order(tuple(scope for scope, _ in pairs), domains, MOST_ENTRIES // _MANY)
    settled, work = _eliminate_all(order, pool, domains)
    problems = pool[0].shape[-1]
    rest = [pool[number].reshape(-1, problems).min(0) for _, number in order.rest]
    return np.sum([*settled, *rest], axis=0), work


def _eliminate_all(order: Order, pool: list[Floats], domains: Sequence[int]) -> tuple[list[Floats], int]:
    """Each bucket's table joins the pool. Those that have no variable left are returned, with the work."""
    settled, work = [], 0
    done: dict[object, Floats] = {}
    for bucket in order.buckets:
        key_of_inputs = (bucket.pattern, *[id(pool[number]) for number in bucket.numbers])
        if (left := done.get(key_of_inputs)) is None:
            left = done[key_of_inputs] = _eliminate(bucket, pool, domains)
            work += _CALL * 4 + left.size * domains[bucket.variable]
        pool.append(left)
        if not bucket.neighbours:
            settled.append(left)
    return settled, work


def _first_least(costs: list[float]) -> int:
    """Candidates are in order of preference, so rounding must not decide a tie."""
    enough = min(costs) * (1 + 1e-13)
    return next(choice for choice, cost in enumerate(costs) if cost <= enough)


@lru_cache(maxsize=256)
def free_scopes(scopes: tuple[Scope, ...], fixed: tuple[bool, ...]) -> tuple[Scope, ...]:
    return tuple(tuple(dict.fromkeys(variable for variable in scope if not fixed[variable])) for scope in scopes)


def choose_order(scopes: tuple[Scope, ...], domains: Sequence[int], most: int = MOST_ENTRIES) -> Order:
    """A complete order if its predicted work is bearable, else one that stops at the graph's wide core."""
    narrow = _order(scopes, 2, ())
    if not narrow.rest:
        return narrow
    complete = _order(scopes, _WIDEST, tuple(1 << size.bit_length() for size in domains))
    wide = [bucket for bucket in complete.buckets if len(bucket.neighbours) > 2]
    sizes = [prod(domains[each] for each in bucket.neighbours) for bucket in wide]
    entries = sum(size * domains[bucket.variable] for size, bucket in zip(sizes, wide, strict=True))
    return narrow if complete.rest or entries > most or sum(sizes) > most // 32 else complete


@lru_cache(maxsize=256)
def _order(scopes: tuple[Scope, ...], width: int, domains: tuple[int, ...]) -> Order:
    return eliminate_in_order(scopes, domains or [1] * (1 + max(map(max, filter(None, scopes)), default=0)), width)


def _eliminate(bucket: Bucket, pool: Sequence[Floats], domains: Sequence[int]) -> Floats:
    parts: list[Floats] = []
    for number, (transposition, spread, joins) in zip(bucket.numbers, _alignments(bucket.pattern), strict=True):
        table = pool[number].transpose(*transposition, *range(len(transposition), pool[number].ndim))[spread]
        parts.append(parts.pop() + table if joins else table)
    block = max(
        1,
        _BLOCK // prod([domains[each] for each in bucket.neighbours] + [*parts[0].shape[len(bucket.neighbours) + 1 :]]),
    )
    if block >= len(parts[0]):
        least: Floats = np.minimum.reduce(reduce(np.add, parts))
        return least
    sums = (reduce(np.add, [part[start : start + block] for part in parts]) for start in range(0, len(parts[0]), block))
    return np.asarray(reduce(np.minimum, (each.min(0) for each in sums)))


@cache
def _alignments(pattern: tuple[Scope, ...]) -> list[tuple[list[int], tuple[slice | None, ...], bool]]:
    """How to line each table up with its bucket's axes, and whether adding it to the last sum keeps that small."""
    rank, last, found = 1 + max(map(max, pattern)), set[int](), []
    for positions in pattern:
        spread = tuple(slice(None) if axis in positions else None for axis in range(rank))
        found.append(
            (sorted(range(len(positions)), key=positions.__getitem__), spread, bool(last) and last <= set(positions))
        )
        last = set(positions)
    return found
