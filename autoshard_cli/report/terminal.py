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
_BROKEN_WORD, _BROKEN_NAME = 8, 40  # each as bad as so many cells wrapped at a space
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
                yield from self.table(block.shown(_MOST_ROWS))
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
        runs = _under_scopes(table.rows)
        if widths := _fit(
            list(zip(table.headings, *(row for _, rows in runs for row in rows), strict=True)), self.width
        ):
            yield from self.row([Toned(heading, "strong") for heading in table.headings], widths, table.right)
            yield self.paint("─" * (sum(widths) + _GAP * (len(widths) - 1)), "faint")
            for scope, rows in runs:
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


def _fit(columns: Sequence[Sequence[Cell]], width: int) -> list[int] | None:
    """Column widths that wrap few cells and break fewer words. None if the table cannot be made that narrow."""
    texts = [["█ " * (_BAR // 2) if isinstance(cell, Bar) else visible(cell) for cell in column] for column in columns]
    widths = [min(max(map(cell_len, column)), width) for column in texts]
    harms = [Counter[int]() for _ in texts]  # of a column narrower than each width
    for harm, column in zip(harms, texts, strict=True):
        for text, count in Counter(column).items():
            harm[cell_len(text)] += count
            harm[max(map(cell_len, _SPACES.split(text)))] += count * (
                _BROKEN_NAME if harm is harms[0] else _BROKEN_WORD
            )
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
