"""Tables of converters by operator name, and what becomes of an operator that none of them lowers."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from autoshard_cli.errors import InputError
from autoshard_cli.ops.rule import Shape
from autoshard_cli.readers.imported.lowering.draft import Draft, Value

Converter = Callable[..., Any]
_Function = TypeVar("_Function", bound=Converter)


class Converters(dict[str, Converter]):
    def __init__(self, rows: dict[str, Converter]) -> None:
        """A row's key may hold several names, separated by spaces."""
        super().__init__({name: converter for names, converter in rows.items() for name in names.split()})

    def of(self, names: str) -> Callable[[_Function], _Function]:
        """Add the decorated function as a row."""

        def register(converter: _Function) -> _Function:
            self.update(dict.fromkeys(names.split(), converter))
            return converter

        return register


def keep_whole(
    draft: Draft,
    name: str,
    inputs: Sequence[Value],
    results: Sequence[tuple[Shape, str]],
    attrs: Mapping[str, Any],
    obstacle: Exception | None,
) -> list[Value]:
    """An opaque operator. `obstacle` is why the converter that it has did not apply."""
    values = draft.opaque(re.sub(r"\W+", "_", name), inputs, results, attrs)
    if obstacle:
        cause = obstacle.problems[0].cause if isinstance(obstacle, InputError) else "these arguments have no rule"
        values[0].remark = f"{name} is kept whole: {cause}."
    return values


def refuse_control_flow(name: str) -> NoReturn:
    raise InputError(
        f"the control flow operator {name!r} cannot be planned",
        "Export the model with the branch chosen or the loop unrolled.",
    )
