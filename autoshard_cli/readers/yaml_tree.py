"""YAML as plain data, with the place and the spelling of every value.

The tree is built from the C parser's events without recursion, so the limits apply before memory or stack run out.
"""

import re
from functools import lru_cache
from typing import Any

import yaml
from msgspec import Struct, field

from autoshard_cli.errors import Diagnostic, InputError, Location
from autoshard_cli.readers.complaints import Place, pasting_fault
from autoshard_cli.readers.limits import PROBLEMS, FileLimits

_WORDS = {
    "": None, "~": None, "null": None, "true": True, "yes": True, "on": True, "false": False, "no": False, "off": False,
    ".inf": float("inf"), "+.inf": float("inf"), "-.inf": float("-inf"), ".nan": float("nan"),
}  # fmt: skip
_DIGITS = r"[0-9]{1,40}(?:_[0-9]{1,40}){0,20}"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_REAL = re.compile(rf"[-+]?(?:{_DIGITS}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_TEXT_TAGS = {"!", "tag:yaml.org,2002:str"}
_TAGS = _TEXT_TAGS | {f"tag:yaml.org,2002:{n}" for n in ("int", "float", "bool", "null", "seq", "map", "python/tuple")}
_FIXES = {
    "cannot start any token": "Indent with spaces, not tabs, and quote text that starts with a symbol.",
    "tab character": "Indent with spaces, not tabs.",
    "alphabetic or numeric": "Quote text that starts with '*' or '&'.",
    "mapping values are not allowed": "Check the indentation, and quote text that holds ': '.",
    "expected ',' or": "Check the commas and brackets.",
    "did not find expected": "Check the indentation.",
}


@lru_cache(maxsize=4096)
def plain_value(text: str) -> Any:
    """What unquoted text stands for. Unlike in YAML 1.1, 1e9 is a number, and 010 and 1:30 are text."""
    if re.match(r"[-+]?0[0-9_]", text):
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if len(text) < 100 and _REAL.fullmatch(text) else _WORDS.get(text.lower(), text)


class _Open(Struct):
    """A list or a mapping whose end has not been read."""

    data: Any
    place: Place
    anchor: str | None = None
    values_before: int = 0
    height: int = 0
    key: Place | None = None
    merges: list[tuple[Any, Place]] = field(default_factory=list)


class _TreeBuilder:
    def __init__(self, file: str, limits: FileLimits) -> None:
        self.file = file
        self.limits = limits
        self.duplicates: list[Diagnostic] = []
        self.documents = _Open([], (1, 1, []))
        self.open = [self.documents]
        self.anchors: dict[str, tuple[Any, Place, int, int]] = {}
        self.values = 0
        self.aliased = 0

    def at(self, place: Place) -> Location:
        return Location(self.file, place[0], place[1])

    def take(self, event: Any) -> None:
        kind = type(event)
        if kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            return self.close(self.open.pop())
        if not isinstance(event, yaml.NodeEvent):
            return None
        line, column = event.start_mark.line + 1, event.start_mark.column + 1  # type: ignore[union-attr]
        return self.start(event, kind, line, column)

    def start(self, event: Any, kind: type, line: int, column: int) -> None:
        if kind is yaml.AliasEvent:
            if event.anchor not in self.anchors:
                fix = f"Put &{event.anchor} on a value that ends before this line."
                raise InputError(f"no anchor is named {event.anchor!r}", fix, Location(self.file, line, column))
            data, place, values, height = self.anchors[event.anchor]
            self.aliased += values
            if self.aliased > self.limits.aliased:
                cause = f"aliases expand past the limit of {self.limits.aliased:,} values"
                raise InputError(cause, None, Location(self.file, line, column))
            self.count(values, height, line, column)
            return self.add(data, (line, column, place[2]), height)
        if event.tag and event.tag not in _TAGS:
            raise InputError(f"the tag {event.tag!r} is not supported", "Remove it.", Location(self.file, line, column))
        self.count(1 + len(event.value) // 100 if kind is yaml.ScalarEvent else 1, 0, line, column)
        if kind is not yaml.ScalarEvent:
            shape = dict if kind is yaml.MappingStartEvent else list
            return self.open.append(_Open(shape(), (line, column, shape()), event.anchor, self.values - 1))
        is_text = event.tag in _TEXT_TAGS if event.tag else event.style
        data, place = event.value if is_text else plain_value(event.value), (line, column, event.value)
        if event.anchor:
            self.anchors[event.anchor] = data, place, 1 + len(event.value) // 100, 0
        return self.add(data, place, 0)

    def count(self, values: int, height: int, line: int, column: int) -> None:
        self.values += values
        if self.values > self.limits.values:
            cause = f"the file is past the limit of {self.limits.values:,} values"
            raise InputError(cause, None, Location(self.file, line, column))
        if len(self.open) + height > self.limits.nesting:
            cause = f"nesting is past the limit of {self.limits.nesting} levels"
            raise InputError(cause, None, Location(self.file, line, column))

    def add(self, data: Any, place: Place, height: int) -> None:
        parent = self.open[-1]
        if height > parent.height:
            parent.height = height
        if type(parent.data) is list:
            parent.data.append(data)
            parent.place[2].append(place)
        elif parent.key is None:
            if type(place[2]) is not str:
                raise InputError("a key must be text, not a list or a mapping", None, self.at(place))
            parent.key = place
        else:
            key, parent.key = parent.key, None
            if key[2] == "<<":
                parent.merges += zip(data, place[2], strict=True) if type(data) is list else [(data, place)]
            elif key[2] not in parent.data:
                parent.data[key[2]] = data
                parent.place[2][key[2]] = key, place
            elif len(self.duplicates) <= PROBLEMS:
                fix = f"It is first given on line {parent.place[2][key[2]][0][0]}. Remove or rename one."
                self.duplicates.append(Diagnostic(f"duplicate key {key[2]!r}", fix, self.at(key)))

    def close(self, done: _Open) -> None:
        for data, place in done.merges:
            if type(data) is not dict:
                raise InputError("'<<' merges mappings only", None, self.at(place))
            for key, value in data.items():
                done.data.setdefault(key, value)
                done.place[2].setdefault(key, place[2][key])
        if done.anchor:
            self.anchors[done.anchor] = done.data, done.place, self.values - done.values_before, done.height + 1
        self.add(done.data, done.place, done.height + 1)


def parse_yaml(raw: bytes, file: str, limits: FileLimits) -> tuple[Any, Place, list[Diagnostic]]:
    """The data, its places, and its duplicate keys. Keys are always text."""
    builder = _TreeBuilder(file, limits)
    try:
        for event in yaml.parse(raw, yaml.CSafeLoader):
            builder.take(event)
    except yaml.MarkedYAMLError as error:
        mark, opened = error.problem_mark, error.context_mark
        context = f" {error.context} that starts on line {opened.line + 1}" if opened and error.context else ""
        fix = pasting_fault(raw) or next((fix for sign, fix in _FIXES.items() if sign in str(error.problem)), None)
        where = Location(file, mark.line + 1, mark.column + 1) if mark else Location(file)
        raise InputError(f"not valid YAML: {error.problem}{context}", fix, where) from None
    except yaml.reader.ReaderError as error:
        where = Location(file, raw.count(b"\n", 0, error.position) + 1)
        raise InputError(f"not a text file in UTF-8 or UTF-16: {error.reason}", "Save it as UTF-8.", where) from None
    except UnicodeDecodeError:
        raise InputError("not valid YAML: a tag is not text", None, Location(file)) from None
    found = [pair for pair in zip(builder.documents.data, builder.documents.place[2], strict=True) if pair[1][2] != ""]
    if len(found) > 1:
        raise InputError("the file holds a second YAML document", "Remove the '---' above it.", builder.at(found[1][1]))
    data, place = found[0] if found else (None, (1, 1, ""))
    return data, place, builder.duplicates
