import contextlib
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoshard_cli.errors import InputError
from autoshard_cli.readers.expressions import evaluate_number, evaluate_size
from autoshard_cli.readers.strategies import parse_strategy
from tests.readers.helpers import refusal

DIMS = {"a": 6, "b": 4, "c": 7}
seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
expressions = st.recursive(
    st.sampled_from(["a", "b", "c", "a ** 2", "-b ** 2"]),
    lambda inner: (
        st.tuples(inner, st.sampled_from(["+", "-", "*", "/", "//", "%", "* -"]), inner).map(" ".join)
        | inner.map("({})".format)
    ),
    max_leaves=8,
)


@seeded
@given(expressions)
def test_agrees_with_python(text):
    try:
        expected = eval(text, {name: Fraction(size) for name, size in DIMS.items()})
    except ZeroDivisionError:
        assert "divides by zero" in refusal(evaluate_number, text, DIMS)
    else:
        assert evaluate_number(text, DIMS) == pytest.approx(float(expected))


@pytest.mark.parametrize(
    ("text", "size"), [("1e3", 1000), ("1_024", 1024), ("2**3**2", 512), ("2.5*b", 10), ("b**.5", 2)]
)
def test_sizes(text, size):
    assert evaluate_size(text, DIMS) == size


@pytest.mark.parametrize(
    "text", ["", "a b", "(a", "a)", "9**9**9", "(" * 199, "-" * 199, "(-a)**0.5", "1e99**3.5", "1e999"]
)
def test_refuses(text):
    assert "error: " in refusal(evaluate_size, text, DIMS)


@seeded
@given(st.text("ab019e._+-*/%() \n٣²", max_size=12))
def test_any_text_is_a_size_or_refused(text):
    with contextlib.suppress(InputError):
        assert evaluate_size(text, DIMS) >= 1


@seeded
@given(st.lists(st.lists(st.integers(1, 64), max_size=4).map(tuple), max_size=3).map(tuple))
def test_strategies_read_as_python_prints_them(strategy):
    lists = [list(cuts) for cuts in strategy]
    assert parse_strategy(str(strategy)) == parse_strategy(str(lists)) == parse_strategy(lists) == strategy


@seeded
@given(st.text("()[], 12-.", max_size=12))
def test_any_text_is_a_strategy_or_refused(text):
    with contextlib.suppress(InputError):
        cuts = [str(cut) for cuts in parse_strategy(text) for cut in cuts]
        assert cuts == text.translate(str.maketrans("()[],", "     ")).split()
