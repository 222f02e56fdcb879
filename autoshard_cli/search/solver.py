"""Minimise a sum of tables over one or two variables, by min-plus elimination. It sees only numbers."""

from collections.abc import Sequence
from functools import cache, lru_cache, reduce
from math import prod
from typing import NamedTuple

import numpy as np

from autoshard_cli.search.messages import pass_messages
from autoshard_cli.search.ordering import Bucket, Order, Scope, eliminate_in_order
from autoshard_cli.sharding.layout import Floats

MOST_ENTRIES = 300_000_000  # in all the buckets that have over two neighbours
_WIDEST = 12
_BLOCK = 1 << 17  # entries added at once, to stay in cache
_CALL = 3000  # a numpy call takes about as long as this many entries


class Answer(NamedTuple):
    picks: list[int]
    bound: float  # the cost of `picks`, unless the graph was too wide for elimination
    work: int  # in table entries


def minimise(domains: Sequence[int], scopes: Sequence[Scope], tables: Sequence[Floats]) -> Answer:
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
    work = _CALL * len(pool)
    done: dict[object, Floats] = {}
    for bucket in order.buckets:
        key_of_inputs = (bucket.pattern, *[id(pool[number]) for _, numbers in bucket.groups for number in numbers])
        if key_of_inputs not in done:
            done[key_of_inputs] = _eliminate(bucket, pool)
            work += _CALL * 4 + done[key_of_inputs].size * domains[bucket.variable]
        pool.append(done[key_of_inputs])
        if not bucket.neighbours:
            bound += float(pool[-1])

    picks = [0] * len(domains)
    if order.rest:
        core = [(scope, pool[number]) for scope, number in order.rest]
        core_bound, core_picks, sweeps = pass_messages(domains, core)
        bound += core_bound
        work += sweeps * sum(_CALL * 10 + 4 * table.size for _, table in core)
        picks = [core_picks.get(variable, 0) for variable in range(len(domains))]
    for bucket in reversed(order.buckets):
        variable = bucket.variable
        rows = [
            pool[number][tuple([slice(None) if each == variable else picks[each] for each in scope])]
            for scope, numbers in bucket.groups
            for number in numbers
        ]
        picks[variable] = _first_least(reduce(np.add, rows))
    return Answer(picks, bound, work + _CALL * 4 * len(order.buckets))


def _first_least(costs: Floats) -> int:
    """Candidates are in order of preference, so rounding must not decide a tie."""
    least = costs[costs.argmin()]
    return int((costs <= least + abs(least) * 1e-13).argmax())


@lru_cache(maxsize=256)
def free_scopes(scopes: tuple[Scope, ...], fixed: tuple[bool, ...]) -> tuple[Scope, ...]:
    return tuple(tuple(dict.fromkeys(variable for variable in scope if not fixed[variable])) for scope in scopes)


def choose_order(scopes: tuple[Scope, ...], domains: Sequence[int]) -> Order:
    """A complete order if its predicted work is bearable, else one that stops at the graph's wide core."""
    narrow = _order(scopes, 2, ())
    if not narrow.rest:
        return narrow
    complete = _order(scopes, _WIDEST, tuple(1 << size.bit_length() for size in domains))
    wide = [bucket for bucket in complete.buckets if len(bucket.neighbours) > 2]
    sizes = [prod(domains[each] for each in bucket.neighbours) for bucket in wide]
    entries = sum(size * domains[bucket.variable] for size, bucket in zip(sizes, wide, strict=True))
    return narrow if complete.rest or entries > MOST_ENTRIES or sum(sizes) > MOST_ENTRIES // 32 else complete


@lru_cache(maxsize=256)
def _order(scopes: tuple[Scope, ...], width: int, domains: tuple[int, ...]) -> Order:
    return eliminate_in_order(scopes, domains or [1] * (1 + max(map(max, filter(None, scopes)), default=0)), width)


def _eliminate(bucket: Bucket, pool: Sequence[Floats]) -> Floats:
    rank = 1 + len(bucket.neighbours)
    by_axes: dict[frozenset[int], Floats] = {}
    for (_, numbers), positions in zip(bucket.groups, bucket.pattern, strict=True):
        transposition, spread = _alignment(positions, rank)
        table = reduce(np.add, [pool[number] for number in numbers]).transpose(transposition)[spread]
        key = frozenset(positions)
        by_axes[key] = by_axes[key] + table if key in by_axes else table
    parts = list(by_axes.values())
    if len(parts) > 1 and parts[0].size == len(parts[0]):
        parts = [parts[0] + parts[1], *parts[2:]]
    block = max(1, _BLOCK // prod(max(part.shape[axis] for part in parts) for axis in range(1, rank)))
    least = None
    for start in range(0, len(parts[0]), block):
        some = reduce(np.add, [part[start : start + block] for part in parts]).min(0)
        least = some if least is None else np.minimum(least, some)
    return np.asarray(least)


@cache
def _alignment(positions: Scope, rank: int) -> tuple[list[int], tuple[slice | None, ...]]:
    transposition = sorted(range(len(positions)), key=positions.__getitem__)
    return transposition, tuple(slice(None) if axis in positions else None for axis in range(rank))
