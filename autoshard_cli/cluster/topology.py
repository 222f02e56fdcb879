"""A cluster: one kind of device, and nested levels of links."""

from collections.abc import Mapping
from math import inf, prod
from typing import Any, Literal

from msgspec import Struct, field

from autoshard_cli.cluster.tuning import Tuning

Platform = Literal["nvidia", "amd", "tpu", "ascend"]
PCIE_4 = 31e9
LARGEST_SERVER = 16  # devices; an innermost level that holds more is a rack, or a slice, of many servers
_RACK_SERVER = 4  # devices in each of those


class Device(Struct, frozen=True):
    name: str
    memory: int  # bytes
    memory_bandwidth: float  # bytes per second
    flops: Mapping[str, float]  # dense peak per second, by canonical dtype
    platform: Platform | None = None  # unknown for a device described by hand
    host_bandwidth: float = PCIE_4  # bytes per second between it and its host's memory, one way


class Level(Struct, frozen=True):
    name: str
    size: int  # how many units of the level below it joins
    bandwidth: float  # bytes per second, per device, one way
    latency: float  # seconds
    oversubscription: float = 1.0  # when all devices send at once, each gets the bandwidth over this
    per_axis: bool = False  # the level is a torus, and each of its axes has the bandwidth


class Topology(Struct, frozen=True, eq=False):
    name: str
    device: Device
    levels: tuple[Level, ...]  # innermost first; they hold at least `devices`
    devices: int  # ranks 0 to devices - 1 are used
    tuning: Tuning = field(default_factory=Tuning)
    stack: Mapping[str, Any] = field(default_factory=dict)  # the keys of `StackTuning` that a file overrides
    stated: Mapping[str, Any] = field(default_factory=dict)  # what the user wrote, with no default filled in
    grows: bool = False  # more units of the outermost level can be had than `levels` hold

    @property
    def capacity(self) -> int:
        return prod(level.size for level in self.levels)

    @property
    def server_devices(self) -> int:
        return devices_in_a_server(self.levels[0].size if self.levels else 1)

    def memory_limit(self, asked: int | Literal["none"] | None) -> float:
        """Bytes on one device, given `--memory`."""
        return inf if asked == "none" else asked or int(self.device.memory * self.tuning.usable_memory)


def devices_in_a_server(innermost: int) -> int:
    """Given the size of the innermost level, which may be a whole rack."""
    return innermost if innermost <= LARGEST_SERVER else _RACK_SERVER
