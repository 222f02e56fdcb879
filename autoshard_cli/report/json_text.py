"""JSON with one record a line, so that a committed plan diffs well."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict
from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_json

from autoshard_cli.errors import InputError


def render_json(data: BaseModel | Mapping[str, Any]) -> str:
    return _spread(data, depth=0) + "\n"


def _spread(value: Any, depth: int) -> str:
    indent = "  " * depth
    if isinstance(value, BaseModel | Mapping) and depth < 2:
        brackets = "{}"
        lines = [f"{_compact(key)}: {_spread(each, depth + 1)}" for key, each in dict(value).items()]
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], str | int | float):
        brackets = "[]"
        lines = list(map(_compact, value))
    else:
        return _compact(value)
    inside = f",\n{indent}  ".join(lines)
    return f"{brackets[0]}\n{indent}  {inside}\n{indent}{brackets[1]}" if lines else brackets


def _compact(value: Any) -> str:
    try:
        return to_json(value, inf_nan_mode="null", fallback=asdict).decode()
    except PydanticSerializationError as error:
        if "surrogate" not in str(error):
            raise
        raise InputError("a name is not valid Unicode, so JSON cannot hold it", "Rename it, or its file.") from None
