"""A report as text for a terminal. Columns get fixed widths, since rich is slow to measure every cell."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, zip_longest

from rich import box
from rich import table as rich_table
from rich.cells import cell_len, set_cell_size
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.text import Text

from autoshard_cli.report.document import (
    Aside,
    Bar,
    Block,
    Cell,
    Code,
    Facts,
    Report,
    ReportTable,
    Section,
    Shown,
    Toned,
    visible,
)
from autoshard_cli.report.folding import layer_scope

ANSWER_LINES = 24
_MOST_ROWS = 300
_NARROWEST = 20
_GAP = 2
_INDENT = "  "
_BAR = 20
_NARROWEST_COLUMN = 8
_LONG_WORD = 42  # one that is longer is broken before a column is left out for it
_TRAILING_SPACES = re.compile(r"(?<! ) +(?=\x1b(?:[ \x1b]|\[[0-9;]*m)*$)")  # those before the last colour codes
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_STYLES = {"good": "green", "bad": "bold red", "warning": "yellow", "faint": "dim", "strong": "bold"}


def render_terminal(report: Report, width: int = 100, colour: bool = False) -> str:
    """The answer comes last, so that it is on the screen when the command ends."""
    console = Console(
        file=io.StringIO(),
        width=max(width, _NARROWEST),
        height=ANSWER_LINES,
        color_system="standard" if colour else None,
        force_terminal=colour,
        force_jupyter=False,
        no_color=False,
        legacy_windows=False,
    )
    parts = [_Screen(console).section(section) for section in report if not section.is_answer]
    parts += [_answer(console, section) for section in report if section.is_answer]
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def _answer(console: Console, section: Section) -> list[str]:
    """With its asides cut short, and then without its blank lines, until it fits on one screen."""
    for aside_lines in (4, 3, 2, 1):
        lines = _Screen(console, aside_lines).section(section)
        rows = sum(max(1, -(-cell_len(_COLOUR.sub("", line)) // console.width)) for line in lines)
        if rows <= ANSWER_LINES:
            return lines
    return [line for line in lines if line]


class _Screen:
    def __init__(self, console: Console, aside_lines: int | None = None) -> None:
        self.console, self.width, self.aside_lines = console, console.width, aside_lines

    def section(self, section: Section) -> list[str]:
        lines = self.draw(Text(visible(section.title), "bold cyan"))
        for position, block in enumerate(filter(None, map(self.block, section.blocks))):
            lines += ["", *block] if position else block
        return lines

    def block(self, block: Block) -> list[str]:
        match block:
            case ReportTable():
                choices = (block.shown(_MOST_ROWS, block.spare[:count]) for count in range(len(block.spare) + 1))
                for shown in choices:
                    if sum(_least_widths(shown)) <= self.room(shown):
                        break
                return self.table(shown) if shown.headings else []
            case Facts():
                return self.facts(block.rows)
            case Code():
                return [_INDENT + visible(line) for line in block.lines]
            case _:
                return self.draw(self.text(block, self.width))

    def facts(self, rows: Sequence[tuple[str, Cell]]) -> list[str]:
        labels = min(max((cell_len(visible(label)) for label, _ in rows), default=0), self.width // 3)
        widths = [labels, self.width - labels - _GAP]
        grid = rich_table.Table.grid(padding=(0, _GAP, 0, 0))
        for width in widths:
            grid.add_column(width=width, overflow="fold")
        for label, value in rows:
            grid.add_row(*map(self.text, (Toned(label, "faint"), value), widths))
        return self.draw(grid)

    def table(self, shown: Shown) -> list[str]:
        widths = _widths(shown, self.room(shown))
        drawn = rich_table.Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0, border_style="dim")
        for at, (heading, width, right) in enumerate(zip(shown.headings, widths, shown.right, strict=True), 1):
            # The box makes one space of each gap, and the column before it the rest.
            margin = _GAP - 1 if at < len(widths) else 0
            title = Padding(Text(visible(heading)), (0, margin, 0, 0))
            drawn.add_column(title, width=width + margin, justify="right" if right else "left", overflow="fold")
        drawn.add_row(*self.columns(_under_scopes(shown.rows), widths, shown.right))
        return self.draw(drawn) + (self.block(Toned(shown.remark, "faint")) if shown.remark else [])

    def columns(self, rows: Iterable[Sequence[Cell]], widths: Sequence[int], right: Sequence[bool]) -> list[Segments]:
        """Rich's time goes by the cell, so each whole column is one."""
        columns: list[list[Segment]] = [[] for _ in widths]
        for row in rows:
            cells = list(map(self.lines, row, widths, right))
            for line in zip_longest(*cells, fillvalue=()):
                for column, segments in zip(columns, line, strict=True):
                    column += *segments, Segment.line()
        return list(map(Segments, columns))

    def lines(self, cell: Cell, width: int, right: bool) -> list[list[Segment]]:
        if isinstance(cell, str) and (spare := width - cell_len(text := visible(cell))) >= 0:
            return [[Segment(" " * spare * right + text)]]
        options = self.console.options.update(width=width, justify="right" if right else "left", overflow="fold")
        return self.console.render_lines(self.text(cell, width), options, pad=False)

    def room(self, shown: Shown) -> int:
        return self.width - _GAP * (len(shown.headings) - 1)

    def text(self, cell: Cell, width: int) -> Text:
        if isinstance(cell, Bar):
            return _bar(cell.share, width)
        text = Text(visible(cell), _STYLES[cell.tone] if isinstance(cell, Toned) and cell.tone else "")
        if isinstance(cell, Aside) and self.aside_lines:
            lines = text.wrap(self.console, width, overflow="fold")
            if len(lines) > self.aside_lines:
                *whole, last = lines[: self.aside_lines]
                return Text("\n").join([*whole, Text(_cut_short(last.plain, width), text.style)])
        return text

    def draw(self, renderable: RenderableType) -> list[str]:
        with self.console.capture() as captured:
            self.console.print(renderable, overflow="fold")
        return [_TRAILING_SPACES.sub("", line.rstrip(" ")) for line in captured.get().removesuffix("\n").split("\n")]


def _cut_short(line: str, width: int) -> str:
    """With an ellipsis after its last word that leaves room for one. Only a word that fills the line is broken."""
    words = line.split()
    while len(words) > 1 and cell_len(" ".join(words)) >= width:
        words.pop()
    return set_cell_size(" ".join(words), max(width - 1, 0)).rstrip() + "…"


def _bar(share: float, width: int) -> Text:
    """On a track, which shows how long a full bar would be."""
    whole, eighths = divmod(round(min(max(share, 0), 1) * width * 8), 8)
    filled = "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()
    return Text.assemble((filled, "cyan"), ("·" * (width - len(filled)), "dim"))


def _under_scopes(rows: Sequence[Sequence[Cell]]) -> Iterator[Sequence[Cell]]:
    """Neighbouring rows about the same layers have the start of their names moved to a heading."""
    for scope, members in groupby(rows, lambda row: layer_scope(row[0]) if isinstance(row[0], str) else ""):
        run = list(members)
        if scope and len(run) > 1:
            yield [Toned(scope, "strong"), *[""] * (len(run[0]) - 1)]
            yield from ([f"{_INDENT}{row[0]}".replace(f" {scope}.", " ."), *row[1:]] for row in run)
        else:
            yield from run


def _columns(shown: Shown) -> list[set[str]]:
    columns = zip(shown.headings, *_under_scopes(shown.rows), strict=True)
    return [{"█ " * (_BAR // 2) if isinstance(cell, Bar) else visible(cell) for cell in column} for column in columns]


def _least_widths(shown: Shown) -> list[int]:
    """Below these, figures wrap or words are broken."""
    widths = []
    for texts, right in zip(_columns(shown), shown.right, strict=True):
        whole = max(map(cell_len, texts))
        words = (cell_len(word) + len(_INDENT) * text.startswith(_INDENT) for text in texts for word in text.split())
        widths.append(whole if right else min(whole, _LONG_WORD, max([_NARROWEST_COLUMN, *words])))
    return widths


def _widths(shown: Shown, room: int) -> list[int]:
    """Each column as wide as its cells. While they pass `room`, the one that would wrap the fewest cells gives way."""
    lengths = [list(map(cell_len, texts)) for texts in _columns(shown)]
    widths, least = [min(max(each), room) or 1 for each in lengths], _least_widths(shown)
    for _ in range(sum(widths) - room):
        if loose := [at for at, width in enumerate(widths) if width > least[at]]:
            widths[min(loose, key=lambda at: sum(each >= widths[at] for each in lengths[at]) / widths[at] ** 2)] -= 1
        else:
            widths[widths.index(max(widths))] -= 1
    return [max(width, 1) for width in widths]
