"""The keys of a topology file. Their descriptions reach editors through the JSON Schema."""

from typing import Annotated, Any, Literal

from msgspec.structs import FieldInfo, fields
from pydantic import Field, create_model

from autoshard_cli.cluster.tuning import StackTuning, Tuning
from autoshard_cli.readers import limits
from autoshard_cli.readers.fields import NUMBER, FileSection, Latency, Name
from autoshard_cli.readers.hardware_format import DeviceEntry, LevelEntry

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


class TopologyFile(FileSection):
    """A cluster for autoshard."""

    format_version: Literal[1] = 1
    name: Name | None = Field(None, description="The file's name if absent.")
    device: DeviceEntry | str = Field(description="A preset's name, or the device's own figures.")
    levels: list[LevelEntry] = Field(
        [], max_length=limits.LEVELS, description="Innermost first; the preset's if absent."
    )
    tuning: TuningEntry | None = Field(None, description="Constants of the time and memory models.")
