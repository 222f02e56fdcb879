"""The rule notation, and its binding to shapes.

    m k+, k+ n -> m n          tensors are separated by commas, dimensions by spaces
    k+   a cut leaves partial sums        k~   the kernel's exchanges complete a cut
    k^   never cut                        k!   never cut, and the kernel depends on its size
    k?   may be broadcast from extent 1   1    a dimension of extent 1
    (h d)   one dimension made of several factors, major first
    ...     any dimensions, aligned on the right and broadcast; they are named d0, d1 and so on
    ()      a scalar

A mark holds for the factor wherever it appears. An unmarked factor that some output lacks is never cut.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from autoshard_cli.errors import InputError
from autoshard_cli.ops.rule import Cut, Dims, Factor, Shape

ELLIPSIS = "..."
_NAME = r"(?:\.\.\.|[^\W\d]\w*)[+~^!?]{0,2}"
_DIMENSION = re.compile(rf"\s*(?:\(\s*({_NAME}(?:\s+{_NAME})*)\s*\)|({_NAME}|1)(?![^\s(]))")
_MARKS = "+~^!?"

Pattern = tuple[tuple[str, ...], ...]


class Notation(NamedTuple):
    inputs: tuple[Pattern, ...]
    outputs: tuple[Pattern, ...]
    marks: Mapping[str, str]


class Binding(NamedTuple):
    factors: tuple[Factor, ...]
    inputs: tuple[Dims, ...]
    outputs: tuple[Dims, ...]
    spread: tuple[str, ...]  # the names that `...` stands for

    def dims(self, text: str) -> Dims:
        """One more tensor over the same factors, such as an exchange's payload."""
        index = {factor.name: position for position, factor in enumerate(self.factors)}
        return tuple(tuple(index[name] for name in dim) for dim in _spread(_pattern(text, {}), self.spread))

    def indices(self, text: str) -> tuple[int, ...]:
        return tuple(factor for dim in self.dims(text) for factor in dim)


@lru_cache(maxsize=4096)
def parse(text: str) -> Notation:
    if text.count("->") != 1:
        raise InputError(f"rule {text!r} needs one '->'", "Write it as 'm k+, k+ n -> m n'.")
    marks: dict[str, str] = {}
    left, right = text.split("->")
    inputs = tuple(_pattern(part, marks) for part in left.split(",")) if left.strip() else ()
    outputs = tuple(_pattern(part, marks) for part in right.split(","))
    for name, given in marks.items():
        if len(set(given.replace("!", "^")) - {"?"}) > 1:
            raise InputError(f"rule {text!r} marks {name!r} in two ways")
    return Notation(inputs, outputs, marks)


def _pattern(text: str, marks: dict[str, str]) -> Pattern:
    text = text.strip()
    dims: list[tuple[str, ...]] = []
    position = 0
    while text != "()" and position < len(text):
        match = _DIMENSION.match(text, position)
        if not match:
            raise InputError(f"cannot read {text[position:].strip()!r} in the rule's tensor {text!r}")
        words = [word for word in (match[1] or match[2]).split() if word != "1"]
        for word in words:
            name = word.rstrip(_MARKS)
            marks[name] = marks.get(name, "") + word[len(name) :]
        dims.append(tuple(word.rstrip(_MARKS) for word in words))
        position = match.end()
    names = [name for dim in dims for name in dim]
    if len(set(names)) < len(names) or any(ELLIPSIS in dim and len(dim) > 1 for dim in dims):
        raise InputError(f"the rule's tensor {text!r} repeats a factor or puts '...' in brackets")
    return tuple(dims)


def _spread(pattern: Pattern, names: Sequence[str]) -> Pattern:
    return tuple(each for dim in pattern for each in ([(name,) for name in names] if dim == (ELLIPSIS,) else [dim]))


def bind(text: str, shapes: Sequence[Shape], sizes: Mapping[str, int], order: str = "") -> Binding:
    """Give each factor its size. Factors are numbered as in `order`, then by first appearance."""
    notation = parse(text)
    if len(shapes) != len(notation.inputs):
        raise InputError(f"takes {len(notation.inputs)} inputs, not {len(shapes)}")
    widths = [_ellipsis_width(slot, *pair) for slot, pair in enumerate(zip(notation.inputs, shapes, strict=True))]
    spread = tuple(f"d{i}" for i in range(max(widths, default=0)))
    if clash := sorted(set(spread) & set(notation.marks)):
        raise InputError(f"rule {text!r} uses the name {clash[0]!r}, which '...' takes")
    marks = dict(notation.marks) | dict.fromkeys(spread, notation.marks.get(ELLIPSIS, "") + "?")
    inputs = [_spread(pattern, spread[len(spread) - n :]) for pattern, n in zip(notation.inputs, widths, strict=True)]
    outputs = [_spread(pattern, spread) for pattern in notation.outputs]

    known = _solve_sizes(inputs, shapes, sizes, marks)
    inputs = [
        tuple(dim if extent == prod(known[name] for name in dim) else () for dim, extent in zip(*pair, strict=True))
        for pair in zip(inputs, shapes, strict=True)
    ]
    patterns = [_spread(_pattern(order, {}), spread), *(_spread(p, spread) for p in notation.inputs), *outputs]
    names = list(dict.fromkeys(name for pattern in patterns for dim in pattern for name in dim))
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"rule {text!r} does not determine the size of {unknown[0]!r}")

    def factor(name: str) -> Factor:
        mark = marks[name].replace("?", "")[:1]
        dropped = any(all(name not in dim for dim in pattern) for pattern in outputs)
        cut = Cut.WHOLE if mark == "!" or (dropped and not mark) else Cut(mark)
        return Factor(name, known[name], cut, rigid="!" in marks[name])

    def numbered(patterns: Sequence[Pattern]) -> tuple[Dims, ...]:
        return tuple(tuple(tuple(map(names.index, dim)) for dim in pattern) for pattern in patterns)

    return Binding(tuple(map(factor, names)), numbered(inputs), numbered(outputs), spread)


def _ellipsis_width(slot: int, pattern: Pattern, shape: Shape) -> int:
    is_open = (ELLIPSIS,) in pattern
    width = len(shape) - len(pattern) + is_open
    if width < 0 or (width and not is_open):
        wanted = f"at least {len(pattern) - 1}" if is_open else len(pattern)
        raise InputError(f"input {slot} has shape {list(shape)}, but needs {wanted} dimensions")
    return width


def _solve_sizes(
    inputs: Sequence[Pattern], shapes: Sequence[Shape], sizes: Mapping[str, int], marks: Mapping[str, str]
) -> dict[str, int]:
    known = dict(sizes)
    dims = [pair for pattern, shape in zip(inputs, shapes, strict=True) for pair in zip(pattern, shape, strict=True)]
    broadcast = [dim for dim, extent in dims if extent == 1 and all("?" in marks[name] for name in dim)]
    binding = sorted((pair for pair in dims if pair[1] != 1 or pair[0] not in broadcast), key=lambda p: len(p[0]))
    for _ in binding:
        for dim, extent in binding:
            missing = [name for name in dim if name not in known]
            if len(missing) == 1:
                known[missing[0]] = max(1, extent // prod(known[name] for name in dim if name in known))
        if all(name in known for dim, _ in binding for name in dim):
            break
    known = {name: 1 for dim in broadcast for name in dim} | known
    for dim, extent in binding:
        if missing := [name for name in dim if name not in known]:
            raise InputError(f"the rule does not determine the size of {missing[0]!r}")
        if extent != (expected := prod(known[name] for name in dim)):
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise InputError(f"shapes {listed} do not match: {' * '.join(dim) or 'a unit'} is {expected} and {extent}")
    return known
