"""Read a saved plan, in its full or its compact form."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autoshard_cli.errors import InputError, Location
from autoshard_cli.plan.compact import CompactPlan, expand
from autoshard_cli.plan.schema import Plan
from autoshard_cli.readers.complaints import Steps
from autoshard_cli.readers.document import Document
from autoshard_cli.readers.limits import FileLimits

_LIMITS = FileLimits(bytes=512 * 2**20, values=10**8)
_MOST_DIGITS = 50  # past any count of FLOP, and far short of what a float holds
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


def read_plan(path: Path) -> Plan:
    document = Document.open(path, _LIMITS)
    if not isinstance(document.data, dict) or document.data.keys().isdisjoint({"format_version", "origin", "comm"}):
        raise InputError("not a saved plan", "`autoshard plan MODEL -o plan.json` writes one.", Location(document.file))
    if "compact" in document.data:
        stored = document.validate(CompactPlan)
        try:
            document.data = expand(stored)
        except InputError as error:
            raise error.within("compact plan", Location(document.file)) from None
    plan = document.validate(Plan)
    if _may_have_a_long_number(document.raw):  # spares the walk of a sound plan
        for steps in _too_large(plan.model_dump(), ()):
            document.report(f"a number is past the limit of {_MOST_DIGITS} digits", None, document.where(*steps))
    document.raise_problems()
    return plan


def _may_have_a_long_number(text: bytes) -> bool:
    """YAML lets underscores stand between digits, UTF-16 puts zero bytes there, and an escape may spell any."""
    return b"\\" in text or b"0" * (_MOST_DIGITS + 1) in text.translate(_DIGITS_AS_ZERO, delete=b"_\0")


def _too_large(value: Any, steps: Steps) -> Iterator[Steps]:
    if isinstance(value, dict | list | tuple):
        for step, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _too_large(each, (*steps, step))
    elif isinstance(value, int) and abs(value) >= 10**_MOST_DIGITS:
        yield steps
