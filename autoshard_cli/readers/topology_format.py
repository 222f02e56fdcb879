"""The keys of a topology file. Their descriptions reach editors through the JSON Schema."""

from typing import Annotated, Any, Literal

from msgspec.structs import FieldInfo, fields
from pydantic import Field, create_model

from autoshard_cli.cluster.topology import PCIE_4, Platform
from autoshard_cli.cluster.tuning import StackTuning, Tuning
from autoshard_cli.readers import limits
from autoshard_cli.readers.fields import NUMBER, ByteRate, FileSection, Flops, Latency, LinkRate, Memory, Name

_TUNING_BY_LAST_WORD: dict[str, Any] = {
    "efficiency": Annotated[float, Field(ge=1e-6, le=1), NUMBER],
    "overlap": Annotated[float, Field(ge=0, le=1), NUMBER],
    "axes": Annotated[int, Field(ge=1, le=limits.LEVELS), NUMBER],
    "power": Annotated[float, Field(ge=1, le=16), NUMBER],
    "seconds": Latency,
}


def _tuning_field(field: FieldInfo) -> Any:
    plain = Annotated[field.type, Field(ge=0, le=1e18), NUMBER] if field.type in (int, float) else field.type
    return _TUNING_BY_LAST_WORD.get(field.name.rpartition("_")[2], plain), field.default


TuningEntry = create_model(
    "TuningEntry",
    __base__=FileSection,
    **{field.name: _tuning_field(field) for kind in (Tuning, StackTuning) for field in fields(kind)},
)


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


class TopologyFile(FileSection):
    """A cluster for autoshard."""

    format_version: Literal[1] = 1
    name: Name | None = Field(None, description="The file's name if absent.")
    device: DeviceEntry | str = Field(description="A preset's name, or the device's own figures.")
    levels: list[LevelEntry] = Field(
        [], max_length=limits.LEVELS, description="Innermost first; the preset's if absent."
    )
    tuning: TuningEntry | None = Field(None, description="Constants of the time and memory models.")
