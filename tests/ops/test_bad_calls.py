"""A call is refused with its cause, or else it works."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoshard_cli.errors import InputError
from autoshard_cli.ops.library import apply, lookup
from autoshard_cli.ops.registry import BUILT_IN, on
from autoshard_cli.ops.whole import run_whole


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "message"),
    [
        ("MatMull", "2 3, 3 4", {}, "Did you mean 'MatMul'"),
        ("Frobnicate", "2", {}, 'rules: {Frobnicate: "... -> ..."}'),
        ("MatMul", "2 3", {}, "MatMul takes 2 inputs, not 1"),
        ("Concat", "", {}, "Concat takes at least 1 input, not 0"),
        ("MatMul", "2 3, 4 5", {}, "shapes [2, 3] and [4, 5] do not match"),
        ("ReduceSum", "2 3", {"keepdims": True}, "Did you mean 'keep_dims'?"),
        ("ReLU", "2", {"alpha": 1}, "ReLU takes no attributes"),
        ("ReduceSum", "2 3", {"keep_dims": "no"}, "'keep_dims' must be true or false, not 'no'"),
        ("ReduceSum", "2 3", {"axis": 2}, "axis 2 is outside a tensor of rank 2"),
        ("ReduceSum", "2 3", {"axis": [1, -1]}, "name a dimension twice"),
        ("ReduceSum", "2 3", {"skip_mode": True}, "'skip_mode' must be false"),
        ("OneHot", "2:int32", {}, "'depth' is missing"),
        ("OneHot", "2:int32", {"depth": 0}, "must be a positive integer"),
        ("Gather", "4 2, 3", {}, "input 1 holds indices, but its dtype is float32"),
        ("Add", "2", {}, "two inputs, or one and the attribute 'scalar'"),
        ("Reshape", "2 3", {"shape": [4, -1]}, "cannot reshape [2, 3]"),
        ("Reshape", "2 3", {"shape": [-1, -1]}, "at most one -1"),
        ("Transpose", "2 3", {"perm": [0]}, "must list all 2 dimensions"),
        ("Split", "5", {"output_num": 2}, "cannot split an extent of 5 into 2 parts"),
        ("Slice", "5", {"begin": [3], "size": [3]}, "reach outside"),
        ("StridedSlice", "5", {"begin": [3], "end": [3]}, "is empty"),
        ("Attention", "1 6 2 2, 1 4 2 2, 1 4 2 2", {}, "4 key and value heads do not divide 6 query heads"),
        ("Conv2D", "1 1 2 2, 1 1 3 3", {}, "a window of 3 does not fit"),
        ("Conv2D", "1 1 4 4, 1 1 3 3", {"pad": 1}, "needs pad_mode: pad"),
        ("Dropout", "2", {"keep_prob": 0}, "above 0 and at most 1"),
        ("Cast", "2", {"dtype": "flaot32"}, "unknown dtype"),
        ("Constant", "", {"value": [[1], [1, 2]]}, "one length at each depth"),
        ("Einsum", "2 2", {"equation": "i+j"}, "cannot read the equation"),
    ],
)
def test_the_message_names_the_cause(name, inputs, attrs, message):
    example = on(inputs, **attrs)
    with pytest.raises(InputError) as error:
        apply(lookup(name, {}), example.shapes, example.dtypes, example.attrs, "float32")
    assert message in str(error.value)


SMALL = st.integers(-3, 6)
VALUES = st.one_of(
    SMALL,
    st.lists(SMALL, max_size=4),
    st.lists(st.lists(SMALL, max_size=2), max_size=3),
    st.sampled_from([None, True, False, 0.5, -1.5, float("inf"), "same", "pad", "bool", "int32", "", "i,i", "...", {}]),
)
SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 6, 12]), max_size=4).map(tuple)


@st.composite
def damaged_calls(draw):
    """An example with a few of its inputs or attributes changed."""
    definition = BUILT_IN[draw(st.sampled_from(sorted(BUILT_IN)))]
    example = draw(st.sampled_from(definition.examples))
    inputs, attrs = list(zip(example.shapes, example.dtypes, strict=True)), dict(example.attrs)
    for _ in range(draw(st.integers(1, 2))):
        if definition.kinds and draw(st.booleans()):
            attrs[draw(st.sampled_from(list(definition.kinds)))] = draw(VALUES)
            continue
        at = draw(st.integers(0, len(inputs)))
        shape, dtype = inputs[at] if at < len(inputs) else ((), "float32")
        choices = [[], [(draw(SHAPES), dtype)], [(shape, "float32")], [(shape, "int32")], [(shape, "bool")]]
        inputs[at : at + 1] = draw(st.sampled_from(choices))
    return definition, tuple(shape for shape, _ in inputs), tuple(dtype for _, dtype in inputs), attrs


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(damaged_calls())
def test_a_damaged_call_is_refused_or_runs_to_the_promised_shapes(call):
    definition, shapes, dtypes, attrs = call
    try:
        rule, complete = apply(definition, shapes, dtypes, attrs, "float32")
    except InputError:
        return
    assert all(factor.size > 0 for factor in rule.factors)
    assert tuple(map(rule.shape, rule.inputs)) == shapes
    rng, wide = np.random.default_rng(0), {"float32": "float64", "int32": "int64"}
    inputs = [np.asarray(rng.normal(size=s) * 2, wide.get(t, t)) for s, t in zip(shapes, dtypes, strict=True)]
    with np.errstate(all="ignore"):
        assert tuple(map(np.shape, run_whole(definition, rule, complete, inputs))) == rule.output_shapes
