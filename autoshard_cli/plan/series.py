"""Many records as one, with a series in braces wherever their numbers differ: `layers.{0-31}.up`.

A series lists runs between commas: `7`, `0-31`, `0-56/8` (in steps of 8), `31-0` and `3*4` (four threes). A brace
that is part of a name is doubled.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from autoshard_cli.errors import InputError

NUMBER = re.compile(r"(0|[1-9][0-9]{0,17})")
_RUN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18})(?:/([1-9][0-9]{0,17}))?|\*([0-9]{1,18}))?")
_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\})")
_LONGEST_INLINE = 12


def write_series(numbers: Sequence[int]) -> str:
    runs, start = [], 0
    while start < len(numbers):
        first, end = numbers[start], start + 1
        step = numbers[end] - first if end < len(numbers) else 0
        while end < len(numbers) and numbers[end] - numbers[end - 1] == step:
            end += 1
        if end - start < 3 and (step != 1 or end - start == 1):
            runs.append(str(first))
            end = start + 1
        elif step == 0:
            runs.append(f"{first}*{end - start}")
        else:
            runs.append(f"{first}-{numbers[end - 1]}" + (f"/{abs(step)}" if abs(step) > 1 else ""))
        start = end
    return ",".join(runs)


def read_series(text: str, most: int) -> list[int]:
    runs: list[Any] = []
    length = 0
    for part in text.split(",") if text else ():
        if not (run := _RUN.fullmatch(part.strip())):
            raise InputError(f"cannot read the series {text[:40]!r}")
        first, last, step, times = int(run[1]), int(run[2] or run[1]), int(run[3] or 1), int(run[4] or 1)
        numbers = range(first, last + 1, step) if last >= first else range(first, last - 1, -step)
        length += len(numbers) * times
        runs.append(repeat(first, times) if run[4] else numbers)
    if length > most:
        raise InputError(f"the series {text[:40]!r} is longer than {most:,}")
    return list(chain.from_iterable(runs))


class Merger:
    """Long series get names, so that each is written once."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    @property
    def named(self) -> dict[str, str]:
        return {name: text for text, name in self._names.items()}

    def merge(self, values: Sequence[Any], key: str) -> Any:
        """`values` are equal but for numbers that are not negative: whole ones, truth values, or those inside text."""
        first = values[0]
        if len(values) > 1 and values.count(first) == len(values):
            values = values[:1]
        if isinstance(first, dict):
            return {name: self.merge([each[name] for each in values], name) for name in first}
        if isinstance(first, list):
            return [self.merge(column, key) for column in zip(*values, strict=True)]
        if isinstance(first, str):
            columns = zip(*map(NUMBER.split, values), strict=True)
            return "".join(
                self._series(column, "n") if len(set(column)) > 1 else column[0].replace("{", "{{").replace("}", "}}")
                for column in columns
            )
        return self._series(values, key) if len(set(values)) > 1 else first

    def _series(self, values: Sequence[Any], key: str) -> str:
        text = write_series(list(map(int, values)))
        if len(text) > _LONGEST_INLINE:
            if text not in self._names:
                taken = sum(name.rpartition("_")[0] == key for name in self._names.values())
                self._names[text] = f"{key}_{taken + 1}"
            text = self._names[text]
        return f"{{{text}}}"


def separate(merged: Any, count: int, named: Mapping[str, str]) -> list[Any]:
    """The `count` values that were merged. A number that differed comes back as text, for the schema to convert."""
    if isinstance(merged, dict) and merged:
        columns = [separate(each, count, named) for each in merged.values()]
        return [dict(zip(merged, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(merged, list) and merged:
        return list(map(list, zip(*(separate(each, count, named) for each in merged), strict=True)))
    if not isinstance(merged, str):
        return [merged] * count
    columns = []
    for position, piece in enumerate(_BRACES.split(merged)):
        if position % 2 == 0 or piece in ("{{", "}}"):
            columns.append([piece[0] if position % 2 else piece] * count)
        else:
            columns.append(list(map(str, read_series(named.get(piece[1:-1], piece[1:-1]), count))))
            if len(columns[-1]) < count:
                raise InputError(f"the series {piece[:40]} has {len(columns[-1]):,} numbers for {count:,} records")
    return list(map("".join, zip(*columns, strict=True)))
