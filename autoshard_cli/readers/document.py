"""A YAML or JSON file, checked against a pydantic model, whose problems know their line and column."""

import json
import sys
from collections import Counter
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from autoshard_cli.errors import Diagnostic, InputError, Location, Where, did_you_mean, locate
from autoshard_cli.readers import limits
from autoshard_cli.readers.complaints import Complaint, Place, Steps, complaints, pasting_fault
from autoshard_cli.readers.limits import FileLimits

Model = TypeVar("Model", bound=BaseModel)

_MOST_FAULTS_READ = 400_000  # describing more takes gigabytes


class Document:
    """Collects the problems of one file, so that one run reports them all."""

    def __init__(self, raw: bytes, file: str, bounds: FileLimits = limits.FILE) -> None:
        self.file = file
        self.problems: list[Diagnostic] = []
        self.raw = raw
        self._bounds = bounds
        if file.lower().endswith(".json") and raw.strip():
            self.data = self._parse_json()
        else:
            self.data, self._places, self.problems = self._parse_yaml(bounds)

    @classmethod
    def open(cls, source: str | Path, bounds: FileLimits = limits.FILE) -> "Document":
        """Read a file, or standard input for `-`."""
        return cls(read_bytes(source, bounds), _name(source), bounds)

    def where(self, *steps: str | int, key: bool = False) -> Location:
        """The place of a value or of its key; if it is absent, of the nearest value around it."""
        place = self._place(steps, key)
        return Location(self.file, place[0], place[1]) if place else Location(self.file)

    def spelling(self, *steps: str | int) -> str | None:
        """A scalar as it is written."""
        place = self._place(steps, False)
        return place[2] if place and isinstance(place[2], str) else None

    def report(self, cause: str, fix: str | None, where: Where) -> None:
        if (problem := Diagnostic(cause, fix, locate(where))) not in self.problems:
            self.problems.append(problem)
        if len(self.problems) >= limits.PROBLEMS:
            self.raise_problems()

    def report_error(self, error: InputError, where: Where, subject: str = "") -> None:
        for problem in error.problems:
            self.report(
                f"{subject}: {problem.cause}" if subject else problem.cause, problem.fix, problem.where or where
            )

    def raise_problems(self) -> None:
        def position(problem: Diagnostic) -> tuple[int, int]:
            return (problem.where.line or 0, problem.where.column or 0) if problem.where else (0, 0)

        if self.problems:
            found = sorted(self.problems, key=position)[: limits.PROBLEMS]
            if len(found) == limits.PROBLEMS:
                found.append(Diagnostic(f"stopped after {limits.PROBLEMS} errors", None, Location(self.file)))
            raise InputError.of(found)

    def validate(self, model: type[Model]) -> Model:
        """The data as `model`. Unknown and duplicate keys stay in `problems`, so that the caller can look for more."""
        data = {} if self.data is None else self.data
        if isinstance(data, dict):  # `$schema` is for editors, and `x-` keys hold anchors
            data = {key: value for key, value in data.items() if key != "$schema" and not key.startswith("x-")}
        while True:
            try:
                return model.model_validate(data)
            except ValidationError as error:
                if error.error_count() > _MOST_FAULTS_READ:
                    cause = f"{error.error_count():,} values are wrong"
                    raise InputError(cause, "Is this the right kind of file?", Location(self.file)) from None
                found = list(complaints(error, model, data))
            except RecursionError:
                raise self._too_deep() from None
            copied: dict[int, Any] = {}
            data = _own(data, (), copied)
            mended = [self._mend(each, data, copied) for each in found]
            if not any(mended):
                if self.data is None:
                    raise InputError("the file is empty", None, Location(self.file))
                for each in found:
                    self.report(each.cause, each.fix, self.where(*each.steps))
                self.raise_problems()

    def _mend(self, complaint: Complaint, data: Any, copied: dict[int, Any]) -> bool:
        """Change the data so that validation gets further, if that can be done without a guess that goes unreported."""
        if not complaint.steps or complaint.kind == "other":
            return False
        *around, last = complaint.steps
        parent = _own(data, tuple(around), copied)
        if complaint.kind == "unknown key":
            self.report(complaint.cause, complaint.fix, self.where(*complaint.steps, key=True))
            value = parent.pop(last)
            if complaint.meant:
                parent.setdefault(complaint.meant, value)
            return True
        # YAML reads `no` and `007` as a boolean and a number; where text is wanted they are names.
        text = self.spelling(*complaint.steps)
        if text and not isinstance(parent[last], str):
            parent[last] = text
            return True
        return False

    def _place(self, steps: Steps, key: bool) -> Place | None:
        place = key_place = self._places
        for step in steps:
            inside = place[2] if place else None
            if isinstance(inside, dict) and step in inside:
                key_place, place = inside[step]
            elif isinstance(inside, list) and isinstance(step, int) and step < len(inside):
                key_place = place = inside[step]
            else:
                break
        return key_place if key else place

    @cached_property
    def _places(self) -> Place | None:
        """JSON is YAML too, so the slower parser can place its values, when asked and within its own limits."""
        with suppress(InputError):
            if len(self.raw) <= limits.FILE.bytes // 4:
                return self._parse_yaml(limits.FILE)[1]
        return None

    def _parse_yaml(self, bounds: FileLimits) -> tuple[Any, Place, list[Diagnostic]]:
        from autoshard_cli.readers.yaml_tree import parse_yaml  # a sound JSON file is read without importing PyYAML

        return parse_yaml(self.raw, self.file, bounds)

    def _parse_json(self) -> Any:
        repeated: list[str] = []

        def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            found = dict(pairs)
            if len(found) < len(pairs):
                repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
            return found

        if sum(map(self.raw.count, (b",", b":", b"[", b"{"))) > self._bounds.values:
            raise InputError(f"the file is past the limit of {self._bounds.values:,} values", None, Location(self.file))
        try:
            data = json.loads(self.raw, object_pairs_hook=mapping)
        except json.JSONDecodeError as error:
            where = Location(self.file, error.lineno, error.colno)
            fix = pasting_fault(self.raw) or "JSON allows no comments and no comma before a closing bracket."
            raise InputError(f"not valid JSON: {error.msg.removesuffix(' at')}", fix, where) from None
        except ValueError as error:
            raise InputError(f"not valid JSON: {error}", None, Location(self.file)) from None
        except RecursionError:
            raise self._too_deep() from None
        if repeated:
            self.problems = [Diagnostic(f"duplicate key {repeated[0]!r}", "Remove one.", Location(self.file))]
            with suppress(InputError):
                self.problems = self._parse_yaml(limits.FILE)[2] or self.problems
        return data

    def _too_deep(self) -> InputError:
        return InputError(f"nesting is past the limit of {self._bounds.nesting} levels", None, Location(self.file))


def read_document(source: str | Path, model: type[Model], bounds: FileLimits = limits.FILE) -> Model:
    """A YAML or JSON file as `model`, or an `InputError` with all that is wrong in it."""
    document = Document.open(source, bounds)
    value = document.validate(model)
    document.raise_problems()
    return value


def _own(data: Any, steps: Steps, copied: dict[int, Any]) -> Any:
    """The container at `steps`, copied if need be: an alias shares its value with other places."""

    def private(value: Any) -> Any:
        if id(value) not in copied and isinstance(value, dict | list):
            value = value.copy()
            copied[id(value)] = value
        return value

    data = private(data)
    for step in steps:
        data[step] = private(data[step])
        data = data[step]
    return data


def read_bytes(source: str | Path, bounds: FileLimits = limits.FILE) -> bytes:
    """Of a file, or of standard input for `-`."""
    where = Location(_name(source))
    try:
        with nullcontext(sys.stdin.buffer) if source == "-" else Path(source).open("rb") as stream:
            raw = stream.read(bounds.bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}", _near_file(source), where) from None
    except ValueError:
        raise InputError(f"{where.file!r} cannot be a file's name") from None
    if len(raw) > bounds.bytes:
        raise InputError(f"the file is past the limit of {bounds.bytes / 2**20:g} MiB", None, where)
    return raw


def _name(source: str | Path) -> str:
    return "<stdin>" if source == "-" else str(source)


def _near_file(source: str | Path) -> str | None:
    with suppress(OSError):
        if not Path(source).exists():
            return did_you_mean(str(source), map(str, Path(source).parent.iterdir()))
    return None
