"""The entry to the operator library: look a type up, and apply it to shapes."""

from collections.abc import Mapping
from typing import Any

from autoshard_cli.errors import InputError, did_you_mean
from autoshard_cli.ops.call import Call
from autoshard_cli.ops.registry import BUILT_IN, Definition
from autoshard_cli.ops.rule import Rule, Shape


def lookup(name: str, declared: Mapping[str, Definition]) -> Definition:
    """A graph's own type or a built-in one, in any letter case. `declared` is keyed by folded name."""
    found = declared.get(name.casefold()) or BUILT_IN.get(name.casefold())
    if found is None:
        near = did_you_mean(name, [each.name for each in (*declared.values(), *BUILT_IN.values())])
        declare = f'To declare it, add: rules: {{{name}: "... -> ..."}}'
        raise InputError(f"unknown operator type {name!r}", f"{near} {declare}" if near else declare)
    return found


def apply(
    definition: Definition,
    shapes: tuple[Shape, ...],
    dtypes: tuple[str, ...],
    attrs: Mapping[str, Any],
    float_dtype: str,
) -> tuple[Rule, Mapping[str, Any]]:
    """The rule at these shapes, and the attributes with their defaults filled in."""
    complete = {**definition.attrs, **attrs}
    return definition.rule(Call(shapes, dtypes, complete, float_dtype)), complete
