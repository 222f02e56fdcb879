"""Redistribution against a device-by-device account of who holds which elements."""

from itertools import product
from math import prod

import numpy as np
import pytest

from autoshard_cli.sharding.layout import PARTIAL, REPLICATED, Layout, bits, common_matrix
from autoshard_cli.sharding.moves import Rows, moves_between, steps

SIDE = 24
WHOLE = np.arange(SIDE * SIDE, dtype=float).reshape(SIDE, SIDE)


def held(layout):
    found = []
    for coordinates in np.ndindex(layout.matrix):
        value = WHOLE
        for size, role, at in zip(layout.matrix, layout.roles, coordinates, strict=True):
            if role >= 0:
                value = np.split(value, size, role)[at]
            elif role == PARTIAL:
                value = value * (size if at == 0 else -1)
        found.append(value)
    return found


def run(move, values):
    grid = dict(zip(np.ndindex(move.matrix), values, strict=True))
    joined = dict(move.concat)
    for axis in reversed(bits(move.axes)):
        lines = {at: [grid[(*at[:axis], i, *at[axis + 1 :])] for i in range(move.matrix[axis])] for at in grid}
        grid = {at: np.concatenate(line, joined[axis]) if axis in joined else sum(line) for at, line in lines.items()}
    for axis, dim in move.split:
        grid = {at: np.split(value, move.matrix[axis], dim)[at[axis]] for at, value in grid.items()}
    return list(grid.values())


def layouts(matrix, partial):
    return [Layout(matrix, roles) for roles in product([0, 1, REPLICATED] + [PARTIAL] * partial, repeat=len(matrix))]


@pytest.mark.parametrize(
    ("first", "second"), [((2, 3, 2), (2, 3, 2)), ((4, 2), (2, 4)), ((2, 12), (3, 8)), ((2, 1, 2), (4, 1))]
)
@pytest.mark.parametrize("all_to_all", [True, False])
def test_the_steps_deliver_every_slice(first, second, all_to_all):
    for source, target in product(layouts(first, True), layouts(second, False)):
        values, found = held(source), steps(source, target, all_to_all)
        for move in found:
            assert move.kind == "Slice" or prod(move.matrix[axis] for axis in bits(move.axes)) > 1
            assert all_to_all or move.kind not in ("AllToAll", "Permute")
            values = run(move, values)
        assert all(np.array_equal(ours, theirs) for ours, theirs in zip(values, held(target), strict=True))


def test_nothing_travels_exactly_when_every_device_has_its_slice_already():
    for source, target in product(layouts((2, 2, 2), False), repeat=2):
        local = all(np.isin(wanted, have).all() for have, wanted in zip(held(source), held(target), strict=True))
        assert all(move.kind == "Slice" for move in steps(source, target)) == local


def test_the_table_of_moves_has_the_groups_of_the_steps():
    sources, targets = layouts((2, 3, 2), True), layouts((2, 3, 2), False)
    rows = [Rows.of((2, 3, 2), np.array([each.roles for each in side])) for side in (sources, targets)]
    moves = moves_between(*rows, True)[1]
    for (i, source), (j, target) in product(enumerate(sources), enumerate(targets)):
        p, at = moves.phases, moves.index[i, j]
        groups = [mask[at] for mask in (p.scatter, p.reduce, p.exchange, p.gather) if mask[at]]
        assert groups == [move.axes for move in steps(source, target) if move.axes]


@pytest.mark.parametrize(
    ("source", "target", "kinds"),
    [
        ((0, PARTIAL), (0, 1), ["ReduceScatter"]),
        ((0, PARTIAL), (0, REPLICATED), ["AllReduce"]),
        ((0, 1), (0, 0), ["AllToAll"]),
        ((0, 1), (1, 0), ["Permute"]),
        ((0, 1), (REPLICATED, REPLICATED), ["AllGather"]),
        ((REPLICATED, 0), (1, REPLICATED), ["Slice", "AllGather"]),
    ],
)
def test_the_usual_moves_take_the_usual_collective(source, target, kinds):
    assert [move.kind for move in steps(Layout((2, 2), source), Layout((2, 2), target))] == kinds


def test_common_matrices():
    assert common_matrix((8, 4), (2, 16)) == (2, 4, 4)
    assert common_matrix((2, 12), (3, 8)) is None
