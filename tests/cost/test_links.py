"""Collectives, against published bus bandwidths and against groups listed by hand."""

from statistics import mean

import numpy as np
import pytest
from msgspec.structs import replace

from autoshard_cli.cluster.topology import Device, Level, Topology
from autoshard_cli.cluster.tuning import Tuning
from autoshard_cli.cost.links import Links
from autoshard_cli.readers.topology_file import read_topology
from tests.cost.planning import PUBLISHED

KINDS = {"all-reduce": "AllReduce", "all-gather": "AllGather", "reduce-scatter": "ReduceScatter"}
FAST, SLOW = 100.0, 1.0


def seconds(topology, kind, size, matrix=None, mask=1, share=1.0):
    price = Links(topology).price(matrix or (topology.devices,), np.array([mask]))
    return float(price.seconds(kind, size, share)[0])


def nodes(devices, per_node=8, latencies=(0, 0), **tuning):
    levels = Level("node", per_node, FAST, latencies[0]), Level("cluster", -(-devices // per_node), SLOW, latencies[1])
    device = Device("device", 1, 1.0, {"float32": 1.0})
    return Topology("test", device, levels, devices, Tuning(link_efficiency=1, network_efficiency=1, **tuning))


def bus_bandwidth_errors(table):
    setup, ranks = table["setup"], table["setup"]["ranks"]
    topology = read_topology(setup["device"], ranks)
    if setup.get("note") == "ring only":
        topology = replace(topology, tuning=replace(topology.tuning, switch_reduction=0))
    passes = (2 if setup["op"] == "all-reduce" else 1) * (ranks - 1) / ranks
    return {
        size: seconds(topology, KINDS[setup["op"]], size) / (size * passes / (rate * 1e9)) - 1
        for size, rate in table["busbw"].items()
    }


@pytest.mark.parametrize(
    "table", PUBLISHED["collectives"], ids=lambda table: " ".join(map(str, table["setup"].values()))
)
def test_published_bus_bandwidths(table):
    errors = bus_bandwidth_errors(table)
    assert abs(errors[max(errors)]) < 0.1
    # The four-node table is of Ethernet adapters, whose small messages take over twice the preset's latency.
    smallest = 0 if table["setup"]["nodes"] == 1 else 2**26
    assert mean(abs(error) for size, error in errors.items() if size >= smallest) < 0.15


@pytest.mark.parametrize(
    ("devices", "per_node", "matrix", "mask", "expected"),
    [
        (3, 8, (3,), 1, 2 / 3 / FAST),
        (6, 8, (2, 3), 1, 1 / 2 / FAST),  # ranks 0 and 3
        (6, 4, (3, 2), 2, 1 / 2 / FAST),  # 0-1, 2-3, 4-5
        (6, 4, (2, 3), 2, 2 / 3 / SLOW),  # 3 is alone on its node in 3-5
        (6, 4, (6,), 1, 5 / 6 / SLOW / 2),  # the second node has two links
        (16, 8, (2, 8), 2, 7 / 8 / FAST),
        (16, 8, (2, 8), 1, 1 / 2 / SLOW),
        (16, 8, (2, 8), 3, 15 / 16 / SLOW / 8),
        (24, 8, (6, 4), 2, 3 / 4 / FAST),
        (24, 8, (6, 4), 1, 5 / 6 / SLOW / 2),  # 0, 4 | 8, 12 | 16, 20
        (24, 8, (8, 3), 2, 2 / 3 / SLOW),  # 6, 7 | 8
        (24, 8, (4, 6), 2, 5 / 6 / SLOW / 2),  # 6, 7 | 8-11
        (24, 8, (3, 8), 1, 2 / 3 / SLOW),
    ],
)
def test_a_ring_runs_on_the_levels_that_its_group_spans(devices, per_node, matrix, mask, expected):
    topology = nodes(devices, per_node)
    assert seconds(topology, "AllGather", 1, matrix, mask) == pytest.approx(expected)
    assert seconds(topology, "ReduceScatter", 1, matrix, mask) == pytest.approx(expected)
    assert seconds(topology, "AllReduce", 1, matrix, mask) == pytest.approx(2 * expected)


def test_a_group_of_one_is_free():
    assert seconds(nodes(8, latencies=(1, 1)), "AllReduce", 1e9, mask=0) == 0


def test_an_all_to_all_sends_each_share_over_its_own_level():
    assert seconds(nodes(8), "AllToAll", 1) == pytest.approx(7 / 8 / FAST)
    assert seconds(nodes(32), "AllToAll", 1) == pytest.approx(24 / 32 / SLOW)


def test_a_large_ring_pays_for_every_hop_and_a_tree_for_its_depth():
    topology = nodes(16384, latencies=(10, 20))
    assert seconds(topology, "AllGather", 0) == pytest.approx(20 + 2048 * 7 * 2 + 2047 * 4)
    assert seconds(topology, "AllReduce", 0) == pytest.approx(20 + 2 * (7 * 2 + 11 * 20))
    assert seconds(topology, "NeighborExchange", 0) == 20


def test_a_torus_takes_one_axis_at_a_time():
    assert seconds(nodes(64, 64, (10, 20), torus_axes=3), "AllGather", 0) == pytest.approx(10 + 3 * 3 * 2)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_direct_links_give_a_group_one_link_for_each_peer(ranks):
    size, topology = 1e15, read_topology("mi300x", ranks)
    bus = size * (ranks - 1) / ranks / seconds(topology, "AllGather", size)
    assert bus == pytest.approx((ranks - 1) * 64e9 * topology.tuning.link_efficiency, rel=1e-3)


@pytest.mark.parametrize(("size", "latencies"), [(1, 1 / 4), (50, 1 / 2), (1000, 1)])
def test_fused_messages_share_one_latency_for_each_bucket(size, latencies):
    price = Links(nodes(2, latencies=(1e12, 0), hop_latency=0), bucket_bytes=100).price((2,), np.array([1]))
    assert price.seconds("AllGather", size, 1 / 4) == pytest.approx(1e12 * latencies, rel=1e-3)


@pytest.mark.parametrize(
    ("devices", "stage_devices", "rate"), [(8, 2, FAST), (16, 4, SLOW), (12, 6, SLOW), (6, 3, FAST)]
)
def test_stages_send_over_the_slowest_link_between_them(devices, stage_devices, rate):
    assert Links(nodes(devices)).between_stages(stage_devices).seconds("NeighborExchange", 1) == pytest.approx(1 / rate)


def bus_rate(topology, matrix, mask, kind="AllGather"):
    """Bytes a second that each member sends, in a message so large that latency plays no part."""
    members = int(np.prod([size for axis, size in enumerate(matrix) if mask >> axis & 1]))
    return 1e18 * (members - 1) / members / seconds(topology, kind, 1e18, matrix, mask)


@pytest.mark.parametrize(("devices", "members"), [(256, 32), (256, 64), (288, 32), (288, 72), (2048, 8), (480, 48)])
def test_a_group_that_fits_in_a_rack_stays_in_it(devices, members):
    alone, among = (read_topology("gb200-nvl72", count) for count in (members, devices))
    assert seconds(among, "AllToAll", 1e9, (devices // members, members), 2) == seconds(alone, "AllToAll", 1e9)


def test_a_group_straddles_racks_only_if_it_must():
    assert bus_rate(read_topology("gb200-nvl72", 256), (2, 128), 2, "AllToAll") < 100e9
    full = nodes(144, 72)
    assert seconds(full, "AllToAll", 1, (9, 16), 2) == pytest.approx(1 / 2 / SLOW)
    assert seconds(replace(full, grows=True), "AllToAll", 1, (9, 16), 2) == pytest.approx(15 / 16 / FAST)


@pytest.mark.parametrize(
    ("preset", "matrix", "mask", "axes"),
    [("tpu-v5p", (4, 4, 4), mask, mask.bit_count()) for mask in (1, 3, 4, 7)]
    + [("tpu-v5e", (16, 16), 1, 1), ("tpu-v5e", (256,), 1, 2), ("tpu-v5p", (256, 2), 2, 1)],
)
def test_a_torus_gives_a_group_every_axis_that_it_spans(preset, matrix, mask, axes):
    topology = read_topology(preset, int(np.prod(matrix)))
    both_ways = 2 * {"tpu-v5p": 90e9, "tpu-v5e": 45e9}[preset] * topology.tuning.link_efficiency
    assert bus_rate(topology, matrix, mask) == pytest.approx(axes * both_ways, rel=1e-3)


def test_an_oversubscribed_level_slows_only_what_crosses_it():
    plain = nodes(32)
    thin = replace(plain, levels=(plain.levels[0], replace(plain.levels[1], oversubscription=3)))
    assert seconds(thin, "AllToAll", 1) == pytest.approx(3 * seconds(plain, "AllToAll", 1))
    assert seconds(thin, "AllToAll", 1, (4, 8), 2) == seconds(plain, "AllToAll", 1, (4, 8), 2)


@pytest.mark.parametrize(("count", "copies"), [(2, 8), (8, 8), (4, 2)])
def test_a_routed_token_crosses_to_each_node_once(count, copies):
    bound_for = np.random.default_rng(0).integers(count, size=(5000, copies))
    crossings = mean(len(set(row) - {0}) for row in bound_for.tolist())
    price = Links(nodes(8 * count)).price((8 * count,), np.array([1]), copies)
    assert price.seconds("AllToAll", copies) == pytest.approx(crossings / SLOW, rel=0.02)
