import pytest

from autoshard_cli.errors import InputError
from autoshard_cli.readers.imported.symbols import Dimensions, evaluate

S = "Symbol('s0', positive=True, integer=True)"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (f"Add(Mul(Integer(2), {S}), Integer(-1))", 19),
        (f"FloorDiv(Pow({S}, Integer(2)), Integer(7))", 14),
        (f"Max(Integer(1), floor(Mul(Rational(1, 3), {S})))", 3),
        (f"TruncToInt(Mul(Float('1.5', precision=53), ToFloat({S})))", 15),
        ("(s0 - 1)//2 + 1", 5),
    ],
)
def test_an_expression_is_worked_out(text, value):
    assert evaluate(text, {"s0": 10}) == value


@pytest.mark.parametrize("text", ["open('x')", "s0.real", "9**9**9", "1//0", "(" * 999, "'a' * 9", "[s0]"])
def test_anything_but_arithmetic_is_refused(text):
    with pytest.raises(InputError, match="cannot work out the size"):
        evaluate(text, {"s0": 10})


def test_only_a_lone_symbol_gets_a_friendly_name():
    inputs = {"ids": ["batch size", "source"], "targets": ["batch size", "target"]}
    bound = Dimensions(inputs, {"batch": 4, "source": 9, "target": 5})
    assert [bound.size(extent) for extent in inputs["targets"]] == [4, 5]
    with pytest.raises(InputError, match=r"(?s)no dimension 'seq'.*--dim source=N.*--dim target=N"):
        Dimensions(inputs, {"batch": 4, "seq": 9})


def test_free_text_is_a_name_unless_it_is_made_of_other_dimensions():
    inputs = {"ids": ["batch-size", "new"], "cache": ["batch-size", 8, "past"], "mask": ["batch-size", "past + new"]}
    bound = Dimensions(inputs, {"batch-size": 4, "seq": 2, "past": 7})
    assert [bound.size(extent) for extent in inputs["mask"]] == [4, 9]
    assert bound.dim_names(inputs["ids"]) == ("batch", "seq")


def test_a_multiple_of_a_symbol_is_not_called_the_batch():
    with pytest.raises(InputError, match="--dim s0=N"):
        Dimensions({"x": [f"Mul(Integer(2), {S})"]}, {})
