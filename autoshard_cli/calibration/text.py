"""The lines of a measurements file."""

from pathlib import Path

from autoshard_cli.errors import InputError, Location
from autoshard_cli.readers.document import read_bytes


def read_lines(path: Path) -> list[str]:
    try:
        return read_bytes(path).decode("utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError:
        raise InputError("the file is not UTF-8 text", "Save it as UTF-8.", Location(str(path))) from None
