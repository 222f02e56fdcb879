"""Symbolic dimensions: bind them from `--dim`, and work out the expressions that a file writes over them."""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

from autoshard_cli.errors import Diagnostic, InputError, did_you_mean
from autoshard_cli.readers.imported.converters import Converters
from autoshard_cli.readers.imported.lowering.dispatch import CAPACITY

FRIENDLY_NAMES = ("batch", "seq")  # by position
MAX_EXPRESSION_LENGTH = 4000
MAX_MAGNITUDE = 2**64

Extent = int | str
"""A dimension as a file declares it: its size, or an expression."""


def _power(base: Any, exponent: Any) -> Any:
    if abs(exponent) > 64:
        raise OverflowError
    return (Fraction(base) if exponent < 0 else base) ** exponent


# Under the names that SymPy and torch.utils._sympy print.
_FUNCTIONS = Converters(
    {
        "Integer TruncToInt": int,
        "Float ToFloat": float,
        "Rational": Fraction,
        "Identity": operator.pos,
        "Add": lambda *terms: sum(terms),
        "Mul": lambda *terms: math.prod(terms),
        "Pow PowByNatural FloatPow": _power,
        "FloorDiv CleanDiv": operator.floordiv,
        "CeilDiv": lambda a, b: -(-a // b),
        "IntTrueDiv FloatTrueDiv": operator.truediv,
        "Mod PythonMod": operator.mod,
        "Max max": max,
        "Min min": min,
        "Abs": abs,
        "floor FloorToInt": math.floor,
        "ceiling CeilToInt": math.ceil,
        "RoundToInt": round,
        "OpaqueUnaryFn_sqrt": math.sqrt,
        "OpaqueUnaryFn_log2": math.log2,
        "Equality": operator.eq,
        "Unequality": operator.ne,
        "StrictLessThan": operator.lt,
        "LessThan": operator.le,
        "StrictGreaterThan": operator.gt,
        "GreaterThan": operator.ge,
        "And": lambda *terms: reduce(operator.and_, terms),
        "Or": lambda *terms: reduce(operator.or_, terms),
        "Not": operator.not_,
    }
)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: _power, ast.USub: operator.neg,
}  # fmt: skip


def _parse(text: str) -> ast.expr | None:
    try:
        return ast.parse(text, mode="eval").body if len(text) <= MAX_EXPRESSION_LENGTH else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _symbol(node: ast.AST) -> str | None:
    match node:
        case ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=str(name))]) | ast.Name(id=name):
            return name
    return None


def _lone(text: str) -> str:
    """The symbol's name if the text is just one symbol, or else the text."""
    tree = _parse(text)
    return (tree and _symbol(tree)) or text


def symbols_in(text: str) -> list[str]:
    """The symbols of an expression. Text that is no expression, such as `batch size`, is itself one symbol."""

    def walk(node: ast.AST) -> list[str]:
        if name := _symbol(node):
            return [name]
        children = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
        return [name for child in children for name in walk(child)]

    tree = _parse(text)
    return list(dict.fromkeys(walk(tree))) if tree else [text]


def evaluate(text: str, values: Mapping[str, int]) -> Any:
    """Walk the expression's syntax tree. Nothing in it is ever run as code."""

    def walk(node: ast.expr | None) -> Any:
        if node and (name := _symbol(node)):
            if name not in values:
                raise InputError(
                    f"the size {name!r} depends on the data, so it cannot be planned",
                    "Replace boolean indexing, nonzero() or item() by an operation of fixed shape, such as a mask.",
                )
            return values[name]
        match node:
            case ast.Constant(value=int() | float() as number):
                result = number
            case ast.Call(func=ast.Name(id="Float"), args=[ast.Constant(value=str(digits))]):
                result = float(digits)
            case ast.Call(func=ast.Name(id=function), args=arguments) if function in _FUNCTIONS:
                result = _FUNCTIONS[function](*map(walk, arguments))
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
                result = _OPERATORS[type(sign)](walk(left), walk(right))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                result = -walk(operand)
            case _:
                raise ValueError
        if abs(result) > MAX_MAGNITUDE:
            raise OverflowError
        return result

    try:
        return values[text] if text in values else walk(_parse(text))
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        raise InputError(f"cannot work out the size {text[:120]!r}") from None


class Dimensions:
    """The symbols in the inputs' shapes, with the values that `--dim` gives them."""

    def __init__(self, inputs: Mapping[str, Sequence[Extent]], given: Mapping[str, int]) -> None:
        self.first = list(next(iter(inputs.values()), ()))
        self.places: dict[str, str] = {}
        by_position: dict[int, set[str]] = {}
        texts = [(name, at, n) for name, shape in inputs.items() for at, n in enumerate(shape) if isinstance(n, str)]
        lone = {_lone(text) for _, _, text in texts}
        for name, position, text in texts:
            symbols, place = symbols_in(text), f"dimension {position} of {name!r}"
            # Free text, such as `batch-size`, is a name unless it is an expression over other dimensions.
            if not symbols or not (lone.issuperset(symbols) or "Symbol(" in text):
                symbols = [text]
            self.places |= {symbol: place for symbol in symbols if symbol not in self.places}
            by_position.setdefault(position, set()).update({_lone(text)}.intersection(symbols))
        self.names = {symbol: symbol for symbol in self.places}
        for position, friendly in enumerate(FRIENDLY_NAMES):
            unnamed = [symbol for symbol in by_position.get(position, ()) if self.names[symbol] not in FRIENDLY_NAMES]
            if len(unnamed) == 1 and friendly not in self.places:
                self.names[unnamed[0]] = friendly
        self.values = {s: given[key] for s, name in self.names.items() for key in (s, name) if key in given}
        self.settings = {name: size for name, size in given.items() if name == CAPACITY}
        problems = [*self._unusable({n: size for n, size in given.items() if n != CAPACITY}), *self._unbound()]
        if problems:
            raise InputError.of(problems)

    @property
    def by_name(self) -> dict[str, int]:
        return {self.names[symbol]: value for symbol, value in self.values.items()} | self.settings

    def size(self, extent: Extent) -> int:
        return int(evaluate(extent, self.values) if isinstance(extent, str) else extent)

    def dim_names(self, shape: Sequence[Extent]) -> tuple[str | None, ...]:
        """Of an input. A fixed first dimension is the batch if it is the first input's, and no other of that one's."""
        names = [self.names.get(_lone(extent)) if isinstance(extent, str) else None for extent in shape]
        if shape and list(shape[:1]) == self.first[:1] and self.first.count(shape[0]) == 1:
            names[0] = names[0] or ("batch" if isinstance(shape[0], int) else None)
        return tuple(names)

    def _unusable(self, given: Mapping[str, int]) -> list[Diagnostic]:
        fixed = {name: size for name, size in zip(FRIENDLY_NAMES, self.first, strict=False) if isinstance(size, int)}
        problems = []
        for name, value in given.items():
            flag = f"--dim {name}={value}"
            if name in self.names:
                if self.values[name] != value:
                    problems.append(Diagnostic(f"{flag} contradicts --dim {self.names[name]}, the same dimension"))
            elif name not in self.names.values() and fixed.get(name) != value:
                if name in fixed:
                    cause = f"{flag}: the file was exported with this dimension fixed at {fixed[name]}"
                    problems.append(Diagnostic(cause, "Export it again at that size, or with the dimension dynamic."))
                else:
                    offered = ", ".join(self.names.values())
                    fix = f"It has {offered}." if offered else "All its shapes are fixed."
                    near = did_you_mean(name, [*self.names, *self.names.values()])
                    problems.append(Diagnostic(f"{flag}: the model has no dimension {name!r}", near or fix))
        return problems

    def _unbound(self) -> list[Diagnostic]:
        return [
            Diagnostic(f"{place} is symbolic and has no value", f"Set it with --dim {self.names[symbol]}=N.")
            for symbol, place in self.places.items()
            if symbol not in self.values
        ]
