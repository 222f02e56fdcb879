"""The failures that a user can cause, and where in a file they lie."""

import difflib
from collections.abc import Callable, Iterable

from msgspec import Struct

Tell = Callable[[str], None]  # takes a remark for the user


class Location(Struct, frozen=True):
    file: str
    line: int | None = None
    column: int | None = None

    def __str__(self) -> str:
        return ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None)


Where = Location | Callable[[], Location] | None
"""A place, or how to find it when it is needed, which in a large file is seldom and slow."""


def locate(where: Where) -> Location | None:
    return where() if callable(where) else where


class Diagnostic(Struct, frozen=True):
    cause: str
    fix: str | None = None
    where: Location | None = None

    def __str__(self) -> str:
        place = f"{self.where}: " if self.where else ""
        return f"{place}error: {self.cause}" + (f"\n  {self.fix}" if self.fix else "")


class InputError(Exception):
    """Bad input or usage: exit code 2."""

    def __init__(self, cause: str, fix: str | None = None, where: Where = None) -> None:
        super().__init__(cause)
        self.problems: tuple[Diagnostic, ...] = (Diagnostic(cause, fix, locate(where)),)

    @classmethod
    def of(cls, problems: Iterable[Diagnostic]) -> "InputError":
        """Several problems, reported in one run."""
        found = tuple(problems)
        error = cls(found[0].cause)
        error.problems = found
        return error

    def within(self, subject: str, where: Where) -> "InputError":
        """The same problems, said of `subject` and placed at `where` unless they have a place."""
        return self.of(Diagnostic(f"{subject}: {p.cause}", p.fix, p.where or locate(where)) for p in self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class NoPlanFitsError(Exception):
    """Every plan needs more memory than the limit: exit code 1."""

    def __init__(self, message: str, least: int) -> None:
        super().__init__(message)
        self.least = least  # bytes on a device


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    by_folded_case = {name.casefold(): name for name in known}
    near = difflib.get_close_matches(word.casefold(), by_folded_case, n=3)
    return f"Did you mean {' or '.join(repr(by_folded_case[name]) for name in near)}?" if near else None
