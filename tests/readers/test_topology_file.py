import pytest
from msgspec.structs import fields

from autoshard_cli.cluster.topology import Level
from autoshard_cli.cluster.tuning import Tuning
from autoshard_cli.readers import units
from autoshard_cli.readers.topology_file import presets, read_topology
from tests.readers.helpers import ROOT, refusal

FILE = """\
device: {memory: 80 GiB, memory_bandwidth: 3350 GB/s, flops: {BF16: 989 TFLOP/s}}
levels:
  - {name: node, size: 8, bandwidth: 450 GB/s, latency: 5 us}
  - {name: cluster, size: 16, bandwidth: 400 Gb/s, latency: 20 us}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, devices=None):
        (tmp_path / "t.yaml").write_text(text)
        return read_topology(str(tmp_path / "t.yaml"), devices)

    return read


def test_a_file(read):
    topology = read(FILE)
    assert (topology.name, topology.devices, read(FILE, 12).devices) == ("t", 128, 12)
    assert (topology.device.memory, topology.device.flops) == (80 * 2**30, {"bfloat16": 989e12})
    assert topology.levels == (Level("node", 8, 450e9, 5e-6), Level("cluster", 16, 50e9, 20e-6))
    assert read(FILE.replace("16,", "auto,"), 1000).levels[1].size == 125
    assert read("device: A100-SXM-40GB", 24).levels == read_topology("a100-sxm-40gb", 24).levels


@pytest.mark.parametrize("field", fields(Tuning), ids=lambda field: field.name)
def test_every_tuning_constant_can_be_set(read, field):
    value = (field.default / 2 or 0.01) if type(field.default) is float else field.default + 1
    value = not field.default if field.type is bool else value
    assert getattr(read(FILE + f"tuning: {{{field.name}: {value}}}").tuning, field.name) == value != field.default


@pytest.mark.parametrize(("devices", "used", "nodes"), [(None, 8, 1), (3, 3, 1), (9, 9, 2), (16384, 16384, 2048)])
def test_the_default_preset_grows_by_whole_nodes(devices, used, nodes):
    topology = read_topology(None, devices)
    assert (topology.name, topology.devices, [level.size for level in topology.levels]) == (
        "h100-sxm",
        used,
        [8, nodes],
    )


@pytest.mark.parametrize(("devices", "bandwidth", "slices"), [(32, 45e9, 1), (128, 90e9, 1), (5000, 90e9, 2)])
def test_a_torus_wraps_in_whole_cubes(devices, bandwidth, slices):
    inner, outer = read_topology("tpu-v4", devices).levels
    assert (inner.bandwidth, outer.size) == (bandwidth, slices)


def test_the_presets_and_examples():
    assert [name for name, preset in presets().items() if not preset.topology.grows] == ["v100-sxm2", "mi300x"]
    assert all(preset.topology.device.platform and preset.sources for preset in presets().values())
    example, preset = read_topology(str(ROOT / "configs/h100-cluster.yaml"), None), read_topology(None, 128)
    assert [(each.size, each.bandwidth) for each in example.levels] == [(e.size, e.bandwidth) for e in preset.levels]
    assert read_topology(str(ROOT / "configs/custom-device.yaml"), 100).capacity == 128


@pytest.mark.parametrize(
    ("source", "devices", "words"),
    [
        ("h100", 8, "Did you mean 'h100-sxm' or 'h100-pcie'?"),
        ("ascend-910", 8, "no figure was found for its memory"),
        ("mi300x", 16, "one node of 8 devices"),
        ("missing.yaml", 8, "cannot read the file"),
        (None, 0, "--devices must be from 1"),
        (None, 10**9, "limit of 1,048,576"),
    ],
)
def test_refused_sources(source, devices, words):
    assert words in refusal(read_topology, source, devices)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("size: 16", "size: 2", ":3:3: error: the topology has 16 devices, fewer than the 64 asked for"),
        ("size: 16", "size: 1000000", "past the limit"),
        ("size: 8", "size: auto", ":3:24: error: only the last level"),
        ("size: 8", "size: yes", ":3:24: error: levels[0].size: expected a whole number or 'auto'"),
        ("450 GB/s", "450", ":3:38: error: levels[0].bandwidth: 450 needs a unit"),
        ("400 Gb/s", "400 gb/s", "could be bits or bytes\n  Write GB/s for bytes or Gb/s for bits."),
        ("5 us", "5", ":3:57: error: levels[0].latency: 5 needs a unit"),
        ("80 GiB", "80", ":1:18: error: device.memory: 80 needs a unit"),
        ("80 GiB", "80 GiBs", ":1:18: error: device.memory: '80 GiBs' is not a size"),
        ("memory:", "memroy:", ":1:10: error: device: unknown key 'memroy'\n  Did you mean 'memory'?"),
        ("BF16", "bf17", "unknown dtype 'bf17'"),
        ("levels:", "tuning: {link_efficiency: 80}\nlevels:", ":2:27: error: tuning.link_efficiency: expected less"),
    ],
)
def test_refused_files(read, old, new, words):
    message = refusal(read, FILE.replace(old, new), 64)
    assert words in message
    assert message.count("error:") == 1


@pytest.mark.parametrize(
    ("parse", "value", "spellings"),
    [
        (units.parse_size, 80 * 10**9, ["80GB", "80 gb", "80G", "8e10", 8e10, "80_000 MB", "80\xa0GB"]),
        (units.parse_size, 3 * 2**29, ["1.5GiB", "1536 mib", "1.5Gi"]),
        (units.parse_link_rate, 50e9, ["50 GB/s", "50GBps", "50 GB/S", "400 Gb/s", "400gbps", "400 GBit/s", 5e10]),
        (units.parse_byte_rate, 3.35e12, ["3350 gb/s", "3.35 TB/s", "3350 GB / s"]),
        (units.parse_flops, 989e12, ["989 TFLOP/s", "989tflops", "0.989 PFLOPS", 989e12]),
        (units.parse_duration, 5e-6, ["5us", "5 \N{MICRO SIGN}s", "5 US", "0.005 ms", 5e-6]),
    ],
)
def test_units(parse, value, spellings):
    assert [parse(text) for text in spellings] == [value] * len(spellings)


@pytest.mark.parametrize("text", ["", "GB", "-1 GB", "0", "1,5 GB", "1e999", "nan", "80 GB/s", "9" * 5000])
def test_not_sizes(text):
    assert "is not a size" in refusal(units.parse_size, text)


def test_a_device_described_by_hand_keeps_headroom_too(read):
    assert (read(FILE).tuning.usable_memory, read("device: h100-sxm").tuning.usable_memory) == (0.9, 0.9)
