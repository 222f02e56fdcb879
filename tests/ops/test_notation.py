"""The rule notation, and the types that users declare with it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoshard_cli.errors import InputError
from autoshard_cli.graph.builder import GraphBuilder
from autoshard_cli.ops.declared import declare, opaque
from autoshard_cli.ops.library import apply
from autoshard_cli.ops.rule import Cut
from autoshard_cli.ops.whole import run_whole
from autoshard_cli.verify.run import verify_plan
from tests.verify.planning import plan_for


def bound(definition, *shapes, **attrs):
    return apply(definition, shapes, ("float32",) * len(shapes), attrs, "float32")[0]


@pytest.mark.parametrize(
    ("text", "shapes", "printed", "outputs"),
    [
        ("m k+,k n->m n", [(2, 3), (3, 4)], "m k+, k+ n -> m n", [(2, 4)]),
        ("m k, k n -> m n", [(2, 3), (3, 4)], "m k^, k^ n -> m n", [(2, 4)]),
        ("... h^, ... -> ... h", [(2, 1, 4), (3,)], "d0 1 h^, d1 -> d0 d1 h^", [(2, 3, 4)]),
        ("b (h d), h -> b h d, b 1", [(2, 12), (3,)], "b (h^ d^), h^ -> b h^ d^, b 1", [(2, 3, 4), (2, 1)]),
        ("a?, a -> a", [(1,), (5,)], "1, a -> a", [(5,)]),
        ("a+ -> ()", [(5,)], "a+ -> ()", [()]),
    ],
)
def test_a_rule_binds_to_shapes(text, shapes, printed, outputs):
    rule = bound(declare("Mine", text), *shapes)
    assert (str(rule), list(rule.output_shapes)) == (printed, outputs)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a b", {}, "needs one '->'"),
        ("a+ b -> a^ b", {}, "marks 'a' in two ways"),
        ("a b~ -> a b", {}, "needs a built-in kernel"),
        ("a a -> a", {}, "repeats a factor"),
        ("a (b -> a", {}, "cannot read '(b'"),
        ("a b c -> a", {}, "needs 3 dimensions"),
        ("a b -> a z", {}, "does not determine the size of 'z'"),
        ("a (h d) -> a h d", {"sizes": {"h": 4}}, "do not match"),
        ("a b -> a b", {"sizes": {"z": 4}}, "has no factor 'z'"),
        ("a b -> a b", {"dtypes": ["int32", "int32"]}, "one dtype for each output"),
        ("a b -> a b", {"like": "ReLV"}, "unknown operator type 'ReLV'"),
        ("a b -> a b, a b", {"like": "Dropout"}, "draws random numbers"),
        ("a b -> b a", {"like": "ReLU"}, "its rule gives the shapes [[6, 2]], but ReLU gives [[2, 6]]"),
    ],
)
def test_a_bad_declaration_names_its_fault(text, options, message):
    with pytest.raises(InputError) as error:
        bound(declare("Mine", text, **options), (2, 6))
    assert message in str(error.value)


def test_a_borrowed_kernel_takes_the_built_ins_attributes():
    definition = declare("Mine", "m k+, n k -> m n", like="MatMul", flops=2)
    x, y = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(4, 3)
    rule = bound(definition, x.shape, y.shape, transpose_b=True)
    assert rule.flops == 48
    np.testing.assert_array_equal(run_whole(definition, rule, {"transpose_b": True}, [x, y])[0], x @ y.T)


@pytest.mark.parametrize(
    ("text", "like", "strategy", "is_right"),
    [
        ("m k+, k n -> m n", "MatMul", ((2, 2), (2, 1)), True),
        ("m k+, j n -> m n", "MatMul", ((1, 4), (1, 1)), False),
        ("a b -> a b", "Softmax", ((4, 1),), True),
        ("a b -> a b", "Softmax", ((1, 4),), False),
    ],
)
def test_verification_judges_a_rule_by_the_borrowed_kernel(text, like, strategy, is_right):
    builder = GraphBuilder("own", declared=[declare("Mine", text, like=like)])
    operands = ["x", "y"][: len(strategy)]
    for name in operands:
        builder.add_parameter(name, (8, 8))
    builder.add_op("op", "Mine", operands, strategy=strategy)
    graph = builder.finish()
    assert verify_plan(graph, plan_for(graph, 4)).passed == is_right


def test_an_opaque_operator_is_whole_and_its_declaration_rebuilds_it():
    definition = opaque("aten.mystery", [2, 0], [(3, 5), ()], ["float16", "int64"])
    rule = bound(definition, (4, 6), ())
    assert definition.opaque
    assert {factor.cut for factor in rule.factors} == {Cut.WHOLE}
    assert (rule.output_shapes, rule.dtypes) == (((3, 5), ()), ("float16", "int64"))
    entry = dict(definition.declaration)
    again = bound(declare("aten.mystery", entry.pop("rule"), **entry), (4, 6), ())
    assert (again.factors, again.outputs, again.dtypes) == (rule.factors, rule.outputs, rule.dtypes)


WORDS = ["a", "b", "c", "a+", "b^", "c!", "a?", "...", "...+", "1", "(a b)", "(b? c?)", "()"]
NOISE = ["(", ")", "->", ",", "+", "d0", "2", "é", "..", "\n"]
TENSORS = st.lists(st.sampled_from(WORDS * 6 + NOISE), max_size=3).map(" ".join)
INPUTS = st.lists(st.tuples(TENSORS, st.lists(st.sampled_from([1, 2, 4]), max_size=3).map(tuple)), max_size=2)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(INPUTS, TENSORS)
def test_any_text_is_refused_or_reproduces_the_shapes_and_its_own_print(inputs, output):
    shapes = tuple(shape for _, shape in inputs)
    try:
        rule = bound(declare("Mine", f"{', '.join(text for text, _ in inputs)} -> {output}"), *shapes)
    except InputError:
        return
    assert tuple(map(rule.shape, rule.inputs)) == shapes
    used = {rule.factors[f] for dims in rule.inputs + rule.outputs for dim in dims for f in dim}
    again = bound(declare("Mine", str(rule), sizes={factor.name: factor.size for factor in used}), *shapes)
    assert (str(again), again.output_shapes) == (str(rule), rule.output_shapes)
