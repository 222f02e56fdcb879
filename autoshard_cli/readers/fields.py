"""Field types for the files that people write. Each takes their spellings and describes them to editors."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator
from pydantic_core import PydanticKnownError

from autoshard_cli.errors import InputError
from autoshard_cli.readers import limits, units
from autoshard_cli.readers.complaints import placed


class FileSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _skip_blanks(cls, data: Any) -> Any:
        """A key with nothing after it, as when its lines are commented out, is an absent key."""
        if not isinstance(data, dict) or None not in data.values():
            return data
        optional = {field.alias or name for name, field in cls.model_fields.items() if not field.is_required()}
        return {key: value for key, value in data.items() if value is not None or key not in optional}


def parsed_by(parse: Callable[[Any], Any]) -> PlainValidator:
    """Make a field from a function that raises `InputError`."""
    return PlainValidator(placed(parse))


def _scalar(parse: Callable[[Any], Any]) -> PlainValidator:
    def checked(value: Any) -> Any:
        if isinstance(value, bool):
            raise PydanticKnownError("string_type")
        if not isinstance(value, str | int | float):
            raise PydanticKnownError("float_type")
        return parse(value)

    return parsed_by(checked)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | dict) else [value]


def _size(value: str | int | float) -> int | str:
    return value if isinstance(value, int) else str(value)


def _unless_bare(parse: Callable[[Any], float], is_plausible: Callable[[float], bool], example: str) -> PlainValidator:
    """`memory: 80` and `latency: 5` are not meant as bytes and seconds."""

    def checked(value: Any) -> Any:
        if not isinstance(value, str) and not is_plausible(parse(value)):
            raise InputError(f"{value!r} needs a unit", f"Write it like '{example}'.")
        return parse(value)

    return _scalar(checked)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise PydanticKnownError("int_type")
    return value


def _examples(*examples: str | int) -> WithJsonSchema:
    return WithJsonSchema({"type": ["string", "number"], "examples": list(examples)})


NUMBER = BeforeValidator(_not_boolean)

Name = Annotated[
    str, Field(min_length=1, max_length=limits.NAME_LENGTH), WithJsonSchema({"type": ["string", "number"]})
]
Names = Annotated[
    list[Name],
    BeforeValidator(_listed),
    WithJsonSchema({"type": ["array", "string"], "items": {"type": ["string", "number"]}}),
]
Count = Annotated[int, Field(ge=0, le=limits.DIMENSION), NUMBER]
Expression = Annotated[int | str, _scalar(_size), _examples(1024, "4 * hidden")]
Memory = Annotated[int, _unless_bare(units.parse_size, lambda size: size > 1024, "80 GiB"), _examples("80 GiB")]
Latency = Annotated[float, _unless_bare(units.parse_duration, lambda time: time < 0.1, "5 us"), _examples("5 us")]
Flops = Annotated[float, _scalar(units.parse_flops), _examples("989 TFLOP/s")]
ByteRate = Annotated[float, _scalar(units.parse_byte_rate), _examples("3350 GB/s")]
LinkRate = Annotated[float, _scalar(units.parse_link_rate), _examples("450 GB/s", "400 Gb/s")]
