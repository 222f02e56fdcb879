from collections import Counter

import pytest

from autoshard_cli.cluster.groups import axes_of, group_name, members, reach
from autoshard_cli.sharding.layout import bits
from autoshard_cli.sharding.mesh import factorisations


def test_groups_of_a_two_by_four_matrix():
    assert members(axes_of((2, 4), [1]), 5) == [4, 5, 6, 7]
    assert members(axes_of((2, 4), [0]), 5) == [1, 5]


def test_a_name_depends_on_the_ranks_alone():
    assert group_name([0]) == "1-5feceb66"  # SHA-256 of "0"
    assert group_name([1, 23]) != group_name([12, 3])


@pytest.mark.parametrize("devices", [6, 24, 32, 60])
def test_reach_equals_a_count_over_every_group(devices):
    for matrix in factorisations(devices, 3):
        for mask in range(1, 1 << len(matrix)):
            axes = axes_of(matrix, bits(mask))
            nodes = [Counter(each // 8 for each in members(axes, rank)) for rank in range(devices)]
            assert reach(axes, 8, devices) == (max(map(len, nodes)), min(min(each.values()) for each in nodes))
