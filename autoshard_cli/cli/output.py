"""Where results go: standard output, or a file that appears whole or not at all."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from autoshard_cli.cli.flags import FORMATS
from autoshard_cli.errors import InputError, Location, did_you_mean
from autoshard_cli.report.document import Report, visible

if TYPE_CHECKING:
    from pydantic import BaseModel

YAML_SUFFIXES = (".yaml", ".yml")
_SUFFIXES = {
    ".json": "json",
    **dict.fromkeys(YAML_SUFFIXES, "json"),  # JSON is YAML, and a table is not
    ".lock": "compact",
    ".html": "html",
    ".htm": "html",
    ".md": "markdown",
    ".markdown": "markdown",
}
_WIDTH = 100


class Destination(NamedTuple):
    path: Path | None
    format: str
    summary: bool = False  # only the first section of a report
    gist: str = ""  # of the result, for the line that says that a file was written

    @classmethod
    def of(cls, output: str | None, format_name: str | None, *inputs: str | None) -> "Destination":
        """Checked before the work starts, so that a long search does not end at a mistyped path."""
        path = None if output in (None, "-") else Path(output or "")
        if path and (os.path.isdir(path) or not os.path.isdir(path.parent)):  # noqa: PTH112 - never raises
            cause = "it is a folder" if os.path.isdir(path) else "its folder does not exist"  # noqa: PTH112
            raise InputError(f"cannot write the file: {cause}", None, Location(str(path)))
        if path and any(each and os.path.realpath(each) == os.path.realpath(path) for each in inputs):
            raise InputError("the output would overwrite an input", "Give -o another name.", Location(str(path)))
        chosen = (format_name or _SUFFIXES.get(path.suffix.lower() if path else "", "table")).lower()
        if chosen not in FORMATS:
            raise InputError(
                f"--format: unknown format {chosen!r}", did_you_mean(chosen, FORMATS) or f"Use {', '.join(FORMATS)}."
            )
        return cls(path, chosen)

    def saying(self, gist: str) -> "Destination":
        return self._replace(gist=gist)

    def show(self, data: "BaseModel | Mapping[str, Any]", report: Callable[[], Report]) -> None:
        """Write `data` as JSON, or the report in any other format."""
        if self.format in ("json", "compact"):  # only a plan has a compact form, which `plan` writes itself
            from autoshard_cli.report.json_text import render_json

            self.write(render_json(data))
            return
        sections = report()[:1] if self.summary else report()
        if self.format == "markdown":
            from autoshard_cli.report.markdown import render_markdown

            self.write(render_markdown(sections))
        elif self.format == "html":
            from autoshard_cli.report.html.page import render_html

            self.write(render_html(sections))
        else:
            from autoshard_cli.report.terminal import render_terminal

            width = _WIDTH if self.path else shutil.get_terminal_size((_WIDTH, 0)).columns
            terminal = self.path is None and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
            self.write(render_terminal(sections, width, colour=terminal and not os.environ.get("NO_COLOR")))

    def write(self, text: str) -> None:
        if self.path is None:
            sys.stdout.write(text)
            sys.stdout.flush()
            return
        try:
            _write_whole(self.path, text.encode(errors="backslashreplace"))
        except BrokenPipeError:
            raise
        except OSError as error:
            raise InputError(f"cannot write the file: {error.strerror}", None, Location(str(self.path))) from None
        remark(f"Wrote {self.path}: {self.gist}." if self.gist else f"Wrote {self.path}.")


def remark(message: str) -> None:
    """Anything that is not the result."""
    with suppress(OSError):  # the result and the exit code still tell, if standard error is closed or full
        print(*map(visible, message.split("\n")), sep="\n", file=sys.stderr)


def _write_whole(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        path.write_bytes(content)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".autoshard-{os.urandom(6).hex()}.tmp")
    try:
        draft.write_bytes(content)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
