"""The errors of pydantic and the parsers, in the words of someone who edits a file."""

import difflib
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, PydanticCustomError

from autoshard_cli.errors import InputError, did_you_mean

Steps = tuple[str | int, ...]
Place = tuple[int, int, Any]
"""A line, a column, and what is there: a scalar's text, a list of places, or (key, value) places by key."""

_MOST_KEYS_LISTED = 16
_EXPECTED = {
    "string_type": "text", "list_type": "a list", "tuple_type": "a list", "dict_type": "a mapping",
    "model_type": "a mapping", "dataclass_type": "a mapping", "int_type": "a whole number",
    "int_parsing": "a whole number", "int_from_float": "a whole number", "float_type": "a number",
    "float_parsing": "a number", "bool_type": "true or false", "bool_parsing": "true or false",
}  # fmt: skip


class Complaint(NamedTuple):
    kind: Literal["unknown key", "not text", "other"]
    steps: Steps  # to the value in the data
    cause: str
    fix: str | None = None
    meant: str | None = None  # the key that an unknown one most resembles


def placed(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`parse` as a validator, so that pydantic gives its `InputError` a place."""

    def validate(value: Any) -> Any:
        try:
            return parse(value)
        except InputError as error:
            problem = error.problems[0]
            raise PydanticCustomError("input", "{cause}", {"cause": problem.cause, "fix": problem.fix}) from None

    return validate


def complaints(error: ValidationError, model: type[BaseModel], data: Any) -> Iterator[Complaint]:
    """One complaint for each wrong value, although pydantic makes one for each member of a union."""
    by_value: dict[tuple[Steps, object], list[ErrorDetails]] = {}
    for details in error.errors(include_url=False):
        is_absent = details["type"] == "missing"
        steps = _steps_in(data, details["loc"][: -1 if is_absent else None])
        by_value.setdefault((steps, details["loc"][-1] if is_absent else None), []).append(details)
    entered = {steps[:n] for steps, absent in by_value for n in range(len(steps) + (absent is not None))}
    for (steps, absent), errors in by_value.items():
        if absent is not None:
            yield Complaint("other", steps, f"{_subject(steps)}missing key {absent!r}")
        elif errors[0]["type"] == "extra_forbidden":
            yield _unknown_key(steps, _keys_at(model, steps[:-1]))
        elif steps not in entered or errors[0]["type"] not in _EXPECTED:  # else another member of a union fits better
            yield _wrong_value(steps, errors)


def _steps_in(data: Any, location: Steps) -> Steps:
    """Drop the parts of pydantic's location that name a member of a union."""
    steps = []
    for step in location:
        if (isinstance(data, dict) and step in data) or (isinstance(data, list) and step in range(len(data))):
            steps.append(step)
            data = data[step]  # type: ignore[index]
    return tuple(steps)


def _subject(steps: Steps) -> str:
    text = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
    return f"{text if text.isprintable() else repr(text)}: " if text else ""


def _unknown_key(steps: Steps, known: list[str]) -> Complaint:
    near = did_you_mean(str(steps[-1]), known)
    fix = near or (f"The keys here are {', '.join(known)}." if known else None)
    if not near and len(known) > _MOST_KEYS_LISTED:
        nearest = difflib.get_close_matches(str(steps[-1]).casefold(), known, n=3, cutoff=0)
        fix = f"The nearest of the {len(known)} keys are {', '.join(nearest)}."
    meant = near.split("'")[1] if near else None
    return Complaint("unknown key", steps, f"{_subject(steps[:-1])}unknown key {steps[-1]!r}", fix, meant)


def _wrong_value(steps: Steps, errors: list[ErrorDetails]) -> Complaint:
    if own := [each["ctx"] for each in errors if each["type"] == "input"]:
        return Complaint("other", steps, _subject(steps) + own[0]["cause"], own[0]["fix"])
    messages = [_EXPECTED.get(each["type"], each["msg"].removeprefix("Input should be ")) for each in errors]
    value = errors[0]["input"]
    if messages[0][0].isupper():
        cause = messages[0].removeprefix("Value error, ")
        cause = cause[:1].lower() + cause[1:]
    else:
        found = {dict: "a mapping", list: "a list", type(None): "nothing"}.get(type(value)) or reprlib.repr(value)
        cause = f"expected {' or '.join(dict.fromkeys(messages))}, found {found}"
    choices = [word for each in errors if each["type"] == "literal_error" for word in each["msg"].split("'")[1::2]]
    wants_text = any(each["type"] == "string_type" for each in errors) and not isinstance(value, dict | list)
    fix = did_you_mean(value, choices) if isinstance(value, str) else None
    return Complaint("not text" if wants_text else "other", steps, _subject(steps) + cause, fix)


def _keys_at(model: type[BaseModel], steps: Steps) -> list[str]:
    models = [model]
    for step in steps:
        fields = [field for each in models for name, field in each.model_fields.items() if step in (name, field.alias)]
        models = [inner for field in fields for inner in _models_in(field.annotation)] or models
    return [field.alias or name for each in models for name, field in each.model_fields.items()]


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in _models_in(argument)]


def pasting_fault(raw: bytes) -> str | None:
    """What a web page or a chat leaves in a file, and a syntax error does not show."""
    if (at := raw.find("\N{NO-BREAK SPACE}".encode())) >= 0:
        line = raw.count(b"\n", 0, at) + 1
        return f"Line {line} has a no-break space (U+00A0). Replace it with a plain one."
    return "Remove the ``` lines around the text." if raw.lstrip().startswith(b"```") else None
