"""Operator types by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from autoshard_cli.ops.call import Call
from autoshard_cli.ops.kernel import Kernel
from autoshard_cli.ops.rule import Rule


@dataclass(frozen=True)
class Definition:
    name: str
    family: str
    rule: Callable[[Call], Rule]
    kernel: Kernel | None  # None for a user's own or an opaque operator
    attrs: Mapping[str, Any] = field(default_factory=dict)  # defaults
    opaque: bool = False  # nobody gave it a rule, so it is kept whole


BUILT_IN: dict[str, Definition] = {}


def define(name: str, family: str, rule: Callable[[Call], Rule], kernel: Kernel, **attrs: Any) -> None:
    BUILT_IN[name.casefold()] = Definition(name, family, rule, kernel, attrs)
