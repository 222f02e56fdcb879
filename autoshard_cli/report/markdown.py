"""A report as GitHub-flavoured Markdown."""

import re
from collections.abc import Iterable, Iterator

from autoshard_cli.report.document import Bar, Block, Cell, Code, Facts, Report, ReportTable, Toned, visible

_MOST_ROWS = 150  # keeps a report within the length of a pull request's comment
_BAR = 10
# An underscore inside a word is no emphasis. `:` `@` `#` and `www.` would make links, emoji and mentions.
_SPECIAL = re.compile(r"[\\`*\[\]<>|~&$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= \S)")


def render_markdown(report: Report) -> str:
    parts = []
    for position, section in enumerate(report):
        parts.append(f"{'###' if position else '##'} {_text(section.title)}")
        parts += ["\n".join(_block(block)) for block in section.blocks]
    return "\n\n".join(filter(None, parts)) + "\n"


def _block(block: Block) -> Iterator[str]:
    match block:
        case ReportTable():
            table = block.shown(_MOST_ROWS)
            if table.headings:
                yield _row(map(_text, table.headings))
                yield _row("--:" if right else "---" for right in table.right)
                yield from (_row(map(_text, row)) for row in table.rows)
            if table.remark:
                yield f"\n{_text(table.remark)}"
        case Facts():
            yield from (f"- **{_text(label)}:** {_text(value)}" for label, value in block.rows)
        case Code():
            yield from (f"    {visible(line)}" for line in block.lines)
        case _:
            yield _text(block)


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _text(cell: Cell) -> str:
    if isinstance(cell, Bar):
        return "█" * round(min(cell.share, 1) * _BAR)
    text = _SPECIAL.sub(r"\\\g<0>", visible(cell).strip())
    return f"**{text}**" if text and isinstance(cell, Toned) and cell.tone in ("bad", "strong") else text
