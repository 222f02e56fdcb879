"""Report what goes wrong while reading an exported model as a fault of that file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from autoshard_cli.errors import InputError, Location


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """The readers take a file's fields at their word, so a damaged one fails wherever it is first used."""
    where = Location(str(path))
    try:
        yield
    except InputError as error:
        raise InputError.of(replace(problem, where=where) for problem in error.problems) from None
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror or error}", where=where) from None
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        StopIteration,
    ) as error:
        cause = f"this is not a well-formed {kind} ({type(error).__name__}: {str(error)[:200]})"
        raise InputError(cause, "Export the model again.", where) from error
