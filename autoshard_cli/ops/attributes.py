"""The kinds of value that an operator's attributes take."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from autoshard_cli.errors import Diagnostic, InputError, did_you_mean
from autoshard_cli.ops.dtypes import parse_dtype

Reader = Callable[[Any], Any]
"""Returns the clean value, or raises ValueError."""


class Kind(NamedTuple):
    """A required attribute. Calling it with a default makes it optional: `INTEGER(-1)`."""

    wanted: str
    read: Reader
    required: bool = True
    default: Any = None

    def __call__(self, default: Any) -> "Kind":
        return self._replace(required=False, default=default)


def _checked(value: Any, is_valid: bool) -> Any:
    if not is_valid:
        raise ValueError
    return value


def _integer(least: float = -math.inf) -> Reader:
    return lambda v: int(_checked(v, isinstance(v, Integral) and not isinstance(v, bool) and least <= int(v) < 2**63))


def _scalar(value: Any) -> bool | int | float:
    if isinstance(value, bool):
        return value
    if isinstance(value, Integral) and abs(int(value)) < 2**63:
        return int(value)
    number = float(_checked(value, isinstance(value, Real | str)))  # YAML 1.1 reads 1e-5 as text
    return float(_checked(number, not math.isnan(number)))


def _number(accepts: Callable[[float], bool]) -> Reader:
    def read(value: Any) -> Any:
        number = _scalar(value)
        return _checked(number, not isinstance(number, bool) and math.isfinite(number) and accepts(number))

    return read


def _list(item: Reader) -> Reader:
    return lambda value: [item(each) for each in _checked(value, isinstance(value, list | tuple))]


def _one_or_list(item: Reader) -> Reader:
    return lambda value: _list(item)(value) if isinstance(value, list | tuple) else item(value)


def _nested(value: Any) -> Any:
    return _one_or_list(_nested)(value) if isinstance(value, list | tuple) else _scalar(value)


def choice(*words: str) -> Kind:
    """One of `words` in any letter case; the first is the default."""
    by_folded_case = {word.casefold(): word for word in words}

    def read(value: Any) -> str:
        return by_folded_case[_checked(str(value).casefold(), str(value).casefold() in by_folded_case)]

    return Kind(" or ".join(words), read)(words[0])


FLAG = Kind("true or false", lambda value: _checked(value, isinstance(value, bool)))
OFF = Kind("false", lambda value: _checked(value, value is False))(False)  # MindSpore's default, and no other
TEXT = Kind("text", lambda value: _checked(value, isinstance(value, str)))
DTYPE = Kind("a dtype", lambda value: parse_dtype(TEXT.read(value)))
DTYPES = Kind("a list of dtypes", _list(DTYPE.read))
INTEGER = Kind("an integer", _integer())
NATURAL = Kind("an integer of at least 0", _integer(0))
COUNT = Kind("a positive integer", _integer(1))
INTEGERS = Kind("a list of integers", _list(_integer()))
SHAPE = Kind("a list of positive integers", _list(_integer(1)))
SHAPES = Kind("a list of shapes", _list(SHAPE.read))
AXES = Kind("an integer or a list of integers", _one_or_list(_integer()))
AXIS_LISTS = Kind("an integer or two lists of integers", _one_or_list(AXES.read))
COUNTS = Kind("a positive integer or a list of them", _one_or_list(_integer(1)))
NATURALS = Kind("an integer of at least 0 or a list of them", _one_or_list(_integer(0)))
MARGINS = Kind("a list of [before, after] counts", _list(_list(_integer(0))))
SCALAR = Kind("a number, true or false", _scalar)
NESTED = Kind("a number or nested lists of numbers", _nested)
NUMBER = Kind("a finite number", _number(lambda _: True))
NUMBERS = Kind("a list of finite numbers", _list(NUMBER.read))
POSITIVE = Kind("a positive number", _number(lambda number: number > 0))
NON_NEGATIVE = Kind("a number of at least 0", _number(lambda number: number >= 0))
FRACTION = Kind("a number above 0 and at most 1", _number(lambda number: 0 < number <= 1))


def listed(value: Any) -> list[Any]:
    """An attribute that takes one value or a list, as a list."""
    return list(value) if isinstance(value, list | tuple) else [value]


def read_attributes(type_name: str, kinds: Mapping[str, Kind], given: Mapping[str, Any]) -> dict[str, Any]:
    """Every attribute's clean value or default."""
    takes = f"{type_name} takes {', '.join(kinds) or 'no attributes'}."
    problems = [
        Diagnostic(f"unknown attribute {name!r}", did_you_mean(str(name), kinds) or takes)
        for name in given
        if name not in kinds
    ]
    values = {}
    for name, kind in kinds.items():
        value = given.get(name)
        if value is None and kind.required:
            problems.append(Diagnostic(f"the attribute {name!r} is missing", f"Add it to attrs, as {kind.wanted}."))
            continue
        try:
            values[name] = kind.default if value is None else kind.read(value)
        except (ValueError, OverflowError):
            problems.append(Diagnostic(f"the attribute {name!r} must be {kind.wanted}, not {value!r:.60}"))
    if problems:
        raise InputError.of(problems)
    return values
