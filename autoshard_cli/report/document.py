"""What a report says, apart from how a terminal, Markdown or HTML shows it. All strings are plain text."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct

Item = TypeVar("Item")


class Toned(Struct, frozen=True):
    text: str
    tone: Literal["good", "bad", "warning", "faint", "strong"] | None

    def __str__(self) -> str:
        return self.text


class Aside(Toned, frozen=True):
    """Text that an answer may cut short, because it stands in full among the tables."""


class Bar(NamedTuple):
    share: float  # of the full length


Cell = str | Toned | Bar


class LazyRows:
    """One row for each item, made only if it is shown."""

    def __init__(self, row: Callable[[Item], Sequence[Cell]], items: Iterable[Item]) -> None:
        self._items = list(items)
        self._row = cache(lambda at: row(self._items[at]))

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, some: slice) -> list[Sequence[Cell]]:
        return list(map(self._row, range(len(self))[some]))


class ReportTable(NamedTuple):
    headings: Sequence[str]  # one that starts with ">" heads a column of figures, aligned on the right
    rows: Sequence[Sequence[Cell]] | LazyRows
    spare: Sequence[str] = ()  # headings that a narrow terminal leaves out, in this order

    def shown(self, most_rows: int, without: Sequence[str] = ()) -> "Shown":
        """The first rows, without the columns that are empty in all of them."""
        rows = self.rows[:most_rows]
        kept = [
            at for at, name in enumerate(self.headings) if name not in without and any(row[at] != "" for row in rows)
        ]
        hidden = len(self.rows) - len(rows)
        return Shown(
            [self.headings[column].removeprefix(">") for column in kept],
            [self.headings[column].startswith(">") for column in kept],
            [[row[column] for column in kept] for row in rows],
            f"... and {hidden:,} more. --format json lists them all." if hidden else "",
        )


class Shown(NamedTuple):
    headings: list[str]
    right: list[bool]
    rows: list[list[Cell]]
    remark: str


class Facts(NamedTuple):
    rows: Sequence[tuple[str, str | Toned]]


class Code(NamedTuple):
    """Lines to copy, which are never wrapped."""

    lines: Sequence[str]


Block = ReportTable | Facts | Code | Toned | str


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]
    is_answer: bool = False  # a terminal shows it last, and within one screen


Report = Sequence[Section]
"""The first section is the summary, and its title is the report's."""


def visible(text: object) -> str:
    """Text with control and invisible characters escaped, so that a name cannot move the cursor or break a row."""
    plain = str(text)
    return plain if plain.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in plain)
