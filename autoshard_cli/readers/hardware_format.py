"""The keys that describe a device and a level of links, in a topology file or a preset."""

from typing import Annotated, Literal

from pydantic import Field

from autoshard_cli.cluster.topology import PCIE_4, Platform
from autoshard_cli.readers import limits
from autoshard_cli.readers.fields import NUMBER, ByteRate, FileSection, Flops, Latency, LinkRate, Memory, Name


class DeviceEntry(FileSection):
    name: Name | None = None
    memory: Memory = Field(description="Of one device. GB is 10^9 bytes and GiB is 2^30.")
    memory_bandwidth: ByteRate
    flops: dict[str, Flops] = Field(min_length=1, description="The dense peak for each float type.")
    platform: Platform | None = Field(None, description="Decides which frameworks `--target auto` considers.")
    host_bandwidth: LinkRate = Field(PCIE_4, description="To the host's memory, one way, for offloading.")


class LevelEntry(FileSection):
    name: Name | None = None
    size: Annotated[int, Field(ge=1, le=limits.DEVICES), NUMBER] | Literal["auto"] = Field(
        description="How many units of the level below it joins. The last level may be 'auto', to grow to --devices."
    )
    bandwidth: LinkRate = Field(description="Per device and one way. GB/s is bytes and Gb/s is bits.")
    latency: Latency
    oversubscription: Annotated[float, Field(ge=1, le=1e6), NUMBER] = Field(
        1, description="3 means 3:1. When all devices send across this level, each gets a third of the bandwidth."
    )
    per_axis: bool = Field(False, description="The level is a torus, and each of its `torus_axes` has the bandwidth.")
