"""A report as aligned text. Rich lays out its own tables so slowly that they would outlast the search."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from rich.cells import cell_len, chop_cells

from autoshard_cli.report.document import Bar, Block, Cell, Code, Facts, Report, Shown, Table, Toned, visible
from autoshard_cli.report.folding import layer_scope

_MOST_ROWS = 300
_GAP = 2
_INDENT = "  "
_BAR = 20
_NARROWEST_COLUMN = 10
_LONG_WORD = 26  # one that is longer is broken before a column is left out for it
_BROKEN_WORD, _BROKEN_NAME, _CHOPPED = 8, 40, 400  # each as bad as so many cells wrapped at a space
_SPACES = re.compile(r"(?<=\S) +")
_DOTS = re.compile(r"(?<=[\w}])(?=\.[^\W\d])")
_STYLES = {"good": "32", "bad": "1;31", "warning": "33", "faint": "2", "strong": "1", "title": "1;36", "bar": "36"}


def render_terminal(report: Report, width: int = 100, colour: bool = False) -> str:
    screen = _Screen(max(width, 2 * _NARROWEST_COLUMN), colour)
    parts = []
    for section in report:
        title = [screen.paint(line, "title") for line in _wrap(visible(section.title), screen.width)]
        blocks = ["\n".join(screen.block(block)) for block in section.blocks]
        parts.append("\n".join([*title, "\n\n".join(filter(None, blocks))]).strip("\n"))
    return "\n\n".join(parts) + "\n"


@dataclass(frozen=True)
class _Screen:
    width: int
    colour: bool

    def paint(self, text: str, style: str | None) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self.colour and style and text else text

    def block(self, block: Block) -> Iterator[str]:
        match block:
            case Table():
                choices = [block.shown(_MOST_ROWS, block.spare[:count]) for count in range(len(block.spare) + 1)]
                yield from self.table(next((each for each in choices if _least_width(each) <= self.width), choices[-1]))
            case Facts():
                yield from self.facts(block.rows)
            case Code():
                yield from (_INDENT + visible(line) for line in block.lines)
            case _:
                yield from self.row([block], [self.width], [False])

    def facts(self, rows: Sequence[tuple[str, Cell]]) -> Iterator[str]:
        labels = min(max((cell_len(visible(label)) for label, _ in rows), default=0), self.width // 3)
        for label, value in rows:
            yield from self.row([Toned(label, "faint"), value], [labels, self.width - labels - _GAP], [False, False])

    def table(self, table: Shown) -> Iterator[str]:
        if not table.headings:
            return
        if widths := _fit(_columns(table), self.width):
            yield from self.row([Toned(heading, "strong") for heading in table.headings], widths, table.right)
            yield self.paint("─" * (sum(widths) + _GAP * (len(widths) - 1)), "faint")
            for scope, rows in _under_scopes(table.rows):
                yield from self.block(Toned(scope, "strong")) if scope else ()
                for row in rows:
                    yield from self.row(row, widths, table.right)
        else:
            for row in table.rows:
                cells = zip(table.headings, row, strict=True)
                yield from self.facts([pair for pair in cells if pair[1] != "" and not isinstance(pair[1], Bar)])
                yield self.paint("─" * _NARROWEST_COLUMN, "faint")
        if table.remark:
            yield from self.block(Toned(table.remark, "faint"))

    def row(self, cells: Sequence[Cell], widths: Sequence[int], right: Sequence[bool]) -> Iterator[str]:
        columns = [
            [_bar(cell.share, width)] if isinstance(cell, Bar) else _wrap(visible(cell), width)
            for cell, width in zip(cells, widths, strict=True)
        ]
        styles = ["bar" if isinstance(cell, Bar) else cell.tone if isinstance(cell, Toned) else None for cell in cells]
        for number in range(max(map(len, columns))):
            parts = []
            for lines, width, to_right, style in zip(columns, widths, right, styles, strict=True):
                text = lines[number] if number < len(lines) else ""
                padding = " " * (width - cell_len(text))
                parts.append(padding + self.paint(text, style) if to_right else self.paint(text, style) + padding)
            yield (" " * _GAP).join(parts).rstrip()


def _bar(share: float, width: int) -> str:
    whole, eighths = divmod(round(min(max(share, 0), 1) * width * 8), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def _under_scopes(rows: Sequence[Sequence[Cell]]) -> list[tuple[str, list[Sequence[Cell]]]]:
    """Runs of rows about the same layers, with the start of their names moved to a heading."""
    runs: list[tuple[str, list[Sequence[Cell]]]] = []
    for scope, members in groupby(rows, lambda row: layer_scope(row[0]) if isinstance(row[0], str) else ""):
        run = list(members)
        if scope and len(run) > 1:
            runs.append((scope, [[f"{_INDENT}{row[0]}".replace(f" {scope}.", " ."), *row[1:]] for row in run]))
        else:
            runs.append(("", run))
    return runs


def _columns(table: Shown) -> list[Sequence[Cell]]:
    return list(zip(table.headings, *(row for _, rows in _under_scopes(table.rows) for row in rows), strict=True))


def _least_width(table: Shown) -> int:
    """Below this, words or names are broken."""
    texts = [{_text(cell) for cell in column} for column in _columns(table)]
    needs = [[max(_longest_word(text), min(cell_len(text), _NARROWEST_COLUMN)) for text in each] for each in texts]
    return sum(min(max(column), _LONG_WORD) + _GAP for column in needs) - _GAP


def _text(cell: Cell) -> str:
    return "█" * _NARROWEST_COLUMN if isinstance(cell, Bar) else visible(cell)


def _longest_word(text: str) -> int:
    return max(map(cell_len, _SPACES.split(text)))


def _fit(columns: Sequence[Sequence[Cell]], width: int) -> list[int] | None:
    """Column widths that wrap few cells and break fewer words. None if the table cannot be made that narrow."""
    texts = [list(map(_text, column)) for column in columns]
    widths = [
        min(max(_BAR if isinstance(cell, Bar) else cell_len(visible(cell)) for cell in column), width)
        for column in columns
    ]
    harms = [Counter[int]() for _ in texts]  # of a column narrower than each width
    for harm, column in zip(harms, texts, strict=True):
        for text, count in Counter(column).items():
            harm[cell_len(text)] += count
            harm[_longest_word(text)] += count * (_BROKEN_NAME if harm is harms[0] else _BROKEN_WORD)
            if (piece := _longest_word(_DOTS.sub(" ", text))) <= _LONG_WORD:
                harm[piece] += count * _CHOPPED
    for _ in range(sum(widths) + _GAP * (len(widths) - 1) - width):
        loose = [at for at, each in enumerate(widths) if each > _NARROWEST_COLUMN]
        if not loose:
            return None
        widths[
            min(
                loose, key=lambda at: sum(cost for needs, cost in harms[at].items() if needs >= widths[at]) / widths[at]
            )
        ] -= 1
    return widths


def _wrap(text: str, width: int) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    indent = _INDENT * 2 if text.startswith(_INDENT) else ""
    lines: list[str] = []
    for word in _SPACES.split(text):
        if lines and cell_len(lines[-1]) + 1 + cell_len(word) <= width:
            lines[-1] += f" {word}"
        else:
            first, *parts = _DOTS.split(indent + word if lines else word)
            lines += chop_cells(first, width) or [""]
            for part in parts:
                joins = cell_len(lines[-1] + part) <= width
                lines += [lines.pop() + part] if joins else chop_cells(_INDENT * 2 + part, width)
    return lines
