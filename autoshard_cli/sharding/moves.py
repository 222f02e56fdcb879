"""Redistribution: the steps from one layout to another, for every pair of two sets of layouts at once.

An axis stays in place only if it and all the axes major to it cut the same dimension on both sides. The others move
in a fixed order, which keeps the data as small as possible while it travels:

1. Slice along axes that were replicated.
2. ReduceScatter partial sums onto their new dimension, and AllReduce those that cannot go there yet.
3. AllToAll among the axes that leave one place for another.
4. AllGather along the axes that only leave, or that such an axis blocks; then Slice what remains.
"""

from functools import cached_property, lru_cache
from itertools import compress
from math import prod
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from autoshard_cli.sharding.layout import (
    PARTIAL,
    REPLICATED,
    Ints,
    Layout,
    Matrix,
    bits,
    coarsen,
    common_matrix,
    parent_axes,
)
from autoshard_cli.sharding.matrices import Matrices, MatrixList, distinct_rows, matrices_of

Kind = Literal["Slice", "ReduceScatter", "AllReduce", "AllToAll", "Permute", "AllGather"]


class Phases(Struct, frozen=True, eq=False, dict=True):
    """Bit masks of axes, one element for each distinct move."""

    cut: Ints  # in the source
    leading: Ints  # those of them that leave dimension 0
    early: Ints  # sliced first
    scatter: Ints
    reduce: Ints
    exchange: Ints
    placed: Ints  # cut by the end of the exchange
    gather: Ints
    late: Ints  # sliced last

    @property
    def before_scatter(self) -> Ints:
        return self.cut | self.early

    @property
    def before_exchange(self) -> Ints:
        return self.cut | self.early | self.scatter

    @cached_property
    def before_gather(self) -> Ints:
        return self.before_exchange | self.placed

    @cached_property
    def after_gather(self) -> Ints:
        return self.before_gather & ~self.gather

    @cached_property
    def travels(self) -> Ints:
        return (self.scatter | self.reduce | self.exchange | self.gather).clip(max=1)

    @cached_property
    def groups(self) -> Ints:
        """[collective, move], in the order in which the four happen."""
        return np.stack([self.scatter, self.reduce, self.exchange, self.gather])

    @cached_property
    def buffers(self) -> Ints:
        """[collective, move]: the axes that cut the larger of its input and its output."""
        return np.stack([self.before_scatter, self.before_exchange, self.before_exchange, self.after_gather])


class Moves(Struct, frozen=True, eq=False):
    phases: Phases
    index: Ints  # [source, target] -> which of the distinct moves


class Rows(NamedTuple):
    """Layouts on one matrix, hashable so that equal sets share their moves."""

    matrix: Matrix
    roles: bytes
    length: int

    @classmethod
    def of(cls, matrix: Matrix, roles: Ints) -> "Rows":
        return cls(matrix, roles.astype(np.int8).tobytes(), len(roles))

    def array(self) -> Ints:
        return np.frombuffer(self.roles, np.int8).reshape(self.length, len(self.matrix)).astype(np.int64)

    def coarsest(self) -> "Rows":
        return _coarsest(self)


@lru_cache(maxsize=4096)
def _coarsest(rows: Rows) -> Rows:
    return Rows.of(*coarsen(rows.matrix, rows.array()))


def moves_between(source: Rows, target: Rows, all_to_all: bool) -> tuple[Matrix, Moves]:
    if source.matrix != target.matrix:
        source, target = _on_one_matrix(source, target)
    return source.matrix, _plan(source.roles, source.length, target.roles, target.length, all_to_all)


def moves_in_pairs(sources: Ints, targets: Ints, all_to_all: bool) -> Moves:
    """From each row of roles to the same row of the others, on one matrix. Each row has a move of its own."""
    return _plan_pairs(sources.astype(np.int8).tobytes(), targets.astype(np.int8).tobytes(), len(sources), all_to_all)


def moves_on_meshes(sources: Ints, targets: Ints, all_to_all: bool) -> Moves:
    """Between all pairs of two sets of roles. The masks have one more axis, so that they meet each of many matrices."""
    sides = [(each.astype(np.int8).tobytes(), len(each)) for each in (sources, targets)]
    return _with_axis(_plan(*sides[0], *sides[1], all_to_all))


@lru_cache(maxsize=2048)
def _with_axis(moves: Moves) -> Moves:
    return Moves(Phases(*(each[:, None] for each in astuple(moves.phases))), moves.index)


@lru_cache(maxsize=64)
def _plan_pairs(source_roles: bytes, target_roles: bytes, rows: int, all_to_all: bool) -> Moves:
    sources, targets = (np.frombuffer(each, np.int8).reshape(rows, -1) for each in (source_roles, target_roles))
    first, sort = distinct_rows(np.zeros(rows, np.int64), *(sources.T - PARTIAL), *(targets.T - PARTIAL))
    moves = _plan(sources[first].tobytes(), len(first), targets[first].tobytes(), len(first), all_to_all)
    which = moves.index.diagonal().take(sort)
    return Moves(Phases(*(each.take(which) for each in astuple(moves.phases))), np.arange(rows))


@lru_cache(maxsize=1024)
def moves_among(sources: tuple[Rows, ...], targets: tuple[Rows, ...], all_to_all: bool) -> tuple[Matrices, Moves]:
    """From each of some sets of layouts to each of others. Every move has the matrix on which it happens."""
    if len(sources) == len(targets) == 1 and _refine_alike(sources[0], targets)[0]:
        matrix, moves = moves_between(sources[0], targets[0], all_to_all)
        return matrices_of(matrix), moves
    parts: list[tuple[Matrix, Phases]] = []
    count = 0

    def listed(matrix: Matrix, moves: Moves) -> Ints:
        nonlocal count
        parts.append((matrix, moves.phases))
        count += len(moves.phases.cut)
        return moves.index + (count - len(moves.phases.cut))

    ends, blocks = np.cumsum([target.length for target in targets]).tolist(), []
    is_cut = np.concatenate([((each.array() >= 0) & (np.array(each.matrix) > 1)).any(1) for each in targets])
    for source in sources:
        alike = _refine_alike(source, targets)
        block = np.empty((source.length, len(is_cut)), np.int64)
        if not all(alike):
            block[:] = listed(*_moves_through_whole(source, all_to_all)).take(is_cut, 1)
        for target, end in compress(zip(targets, ends, strict=True), alike):
            block[:, end - target.length : end] = listed(*moves_between(source, target, all_to_all))
        blocks.append(block)
    places = {matrix: place for place, matrix in enumerate(dict.fromkeys(matrix for matrix, _ in parts))}
    of_moves = np.repeat([places[matrix] for matrix, _ in parts], [len(phases.cut) for _, phases in parts])
    joined = Phases(*map(np.concatenate, zip(*(astuple(each) for _, each in parts), strict=True)))
    return Matrices(MatrixList(list(places)), of_moves), Moves(joined, np.vstack(blocks))


def _refine_alike(source: Rows, targets: tuple[Rows, ...]) -> list[bool]:
    """Whether one device matrix can hold it and each. If none can, the tensor is gathered whole and sliced again."""
    if len(targets) == 1 and source.matrix == targets[0].matrix:
        return [True]
    own = source.coarsest().matrix
    return [common_matrix(own, each) is not None for each in _coarsest_matrices(targets)]


@lru_cache(maxsize=256)
def _coarsest_matrices(sets: tuple[Rows, ...]) -> tuple[Matrix, ...]:
    return tuple(each.coarsest().matrix for each in sets)


def _moves_through_whole(source: Rows, all_to_all: bool) -> tuple[Matrix, Moves]:
    """To two targets: the whole tensor, and a local slice of it, for which a further axis of one device stands."""
    matrix, roles = (*source.matrix, 1), np.c_[source.array(), np.full(source.length, REPLICATED)]
    targets = np.full((2, len(matrix)), REPLICATED)
    targets[1, -1] = 0
    return moves_between(Rows.of(matrix, roles), Rows.of(matrix, targets), all_to_all)


def _on_one_matrix(source: Rows, target: Rows) -> tuple[Rows, Rows]:
    """With no common refinement, the target stands as replicated: it is then only a local slice away."""
    sides = [source, target]
    if common_matrix(source.matrix, target.matrix) is None:
        sides = [source.coarsest(), target.coarsest()]
    matrix = common_matrix(sides[0].matrix, sides[1].matrix)
    if matrix is None:
        return source, Rows.of(source.matrix, np.full((target.length, len(source.matrix)), REPLICATED))
    return _refined(sides[0], matrix), _refined(sides[1], matrix)


@lru_cache(maxsize=1 << 14)
def _refined(rows: Rows, matrix: Matrix) -> Rows:
    return Rows.of(matrix, rows.array()[:, parent_axes(rows.matrix, matrix)])


@lru_cache(maxsize=2048)
def _plan(source_roles: bytes, sources: int, target_roles: bytes, targets: int, all_to_all: bool) -> Moves:
    source, source_row = _distinct(source_roles, sources)
    target, target_row = _distinct(target_roles, targets)
    axes = range(source.shape[1])
    bit = np.int32(1) << np.arange(len(axes), dtype=np.int32)
    last_dim = max(source.max(initial=0), target.max(initial=0))
    roles = np.arange(last_dim + 3)  # the last two are for PARTIAL and REPLICATED
    source_dims = ((source[:, None, :] == roles[:, None]) * bit).sum(2, dtype=np.int32)
    target_dims = ((target[:, None, :] == roles[:, None]) * bit).sum(2, dtype=np.int32)
    source_mates = np.take_along_axis(source_dims, source, 1)[:, None, :]
    target_mates = np.take_along_axis(target_dims, target, 1)[None, :, :]
    cut = ((source >= 0) * bit).sum(1, dtype=np.int32)[:, None]
    partial = ((source == PARTIAL) * bit).sum(1, dtype=np.int32)[:, None]
    wanted = ((target >= 0) * bit).sum(1, dtype=np.int32)[None, :]

    none = np.zeros((len(source), len(target)), np.int32)
    stay, early, scatter, unhindered, blocked = none, none, none, none, none != 0
    for a in axes:
        same_majors = (source_mates[..., a] ^ target_mates[..., a]) & (bit[a] - 1) == 0
        stay = stay | bit[a] * ((source[:, None, a] == target[None, :, a]) & same_majors)
    leave, arrive = cut & ~stay, wanted & ~stay
    only_leave = leave & ~arrive
    for a in axes:
        in_the_way = source_dims[:, target[:, a]]
        majors = target_mates[..., a] & (bit[a] - 1) & arrive
        ready = (arrive & bit[a]) * (in_the_way & leave == 0)
        early = early | (ready & ~cut & ~partial) * (majors & ~early == 0)
        scatter = scatter | (ready & partial) * (majors & ~(early | scatter) == 0)
        unhindered = unhindered | bit[a] * (in_the_way & only_leave == 0)
        hindrances = (in_the_way | source_mates[..., a] & ~(2 * bit[a] - 1)) & only_leave
        blocked = blocked | ((leave & arrive & bit[a] != 0) & (hindrances != 0))
    exchange = (leave & arrive) * (~blocked & all_to_all)
    waiting = arrive & ~early & ~scatter
    placed = (waiting & unhindered) * (exchange != 0)
    leading = source_dims[:, :1] & leave
    masks = [
        cut | none,
        leading,
        early,
        scatter,
        partial & ~scatter,
        exchange,
        placed,
        leave & ~exchange,
        waiting & ~placed,
    ]

    first, index = distinct_rows(*(mask.ravel().astype(np.int64) for mask in masks))
    phases = Phases(*(mask.ravel()[first].astype(np.int64) for mask in masks))
    return Moves(phases, index.reshape(none.shape)[np.ix_(source_row, target_row)])


def _distinct(roles: bytes, count: int) -> tuple[Ints, Ints]:
    width = len(roles) // count
    numbers: dict[bytes, int] = {}
    row = [numbers.setdefault(roles[i * width : (i + 1) * width], len(numbers)) for i in range(count)]
    distinct = np.frombuffer(b"".join(numbers), np.int8).reshape(len(numbers), width)
    return distinct.astype(np.int64), np.array(row)


class Move(NamedTuple):
    """One step. Axes count from the left; `concat` and `split` pair an axis with a dimension."""

    kind: Kind
    matrix: Matrix
    axes: int  # the group, as a mask
    concat: tuple[tuple[int, int], ...]
    split: tuple[tuple[int, int], ...]
    pieces: int  # the larger of a device's input and output is one such piece of the tensor


@lru_cache(maxsize=1 << 14)
def steps(source: Layout, target: Layout, all_to_all: bool = True) -> tuple[Move, ...]:
    sides = [Rows.of(layout.matrix, np.array([layout.roles], np.int64)) for layout in (source, target)]
    begin, end = _on_one_matrix(*sides)
    matrix, moves = moves_between(begin, end, all_to_all)
    old, new = begin.array()[0].tolist(), end.array()[0].tolist()
    p = moves.phases

    def step(kind: Kind, group: Ints | None, joined: Ints | None, parted: Ints | None, held: Ints) -> Move:
        concat = tuple((a, old[a]) for a in bits(0 if joined is None else int(joined[0])))
        split = tuple((a, new[a]) for a in bits(0 if parted is None else int(parted[0])))
        if kind == "AllToAll" and _cuts(matrix, concat) == _cuts(matrix, split):
            kind = "Permute"
        pieces = prod(matrix[a] for a in bits(int(held[0])))
        return Move(kind, matrix, 0 if group is None else int(group[0]), concat, split, pieces)

    found = [
        step("Slice", None, None, p.early, p.cut),
        step("ReduceScatter", p.scatter, None, p.scatter, p.before_scatter),
        step("AllReduce", p.reduce, None, None, p.before_exchange),
        step("AllToAll", p.exchange, p.exchange, p.placed, p.before_exchange),
        step("AllGather", p.gather, p.gather, None, p.after_gather),
        step("Slice", None, None, p.late, p.after_gather),
    ]
    if all(role == REPLICATED for role in new):
        split = tuple((a, dim) for a, dim in enumerate(target.roles) if dim >= 0 and target.matrix[a] > 1)
        found.append(Move("Slice", target.matrix, 0, (), split, 1))
    return tuple(move for move in found if move.axes or move.split)


def _cuts(matrix: Matrix, pairs: tuple[tuple[int, int], ...]) -> dict[int, int]:
    return {dim: prod(matrix[a] for a, each in pairs if each == dim) for _, dim in pairs}
