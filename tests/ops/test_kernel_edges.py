"""Kernel behaviour that neither PyTorch nor a pinned strategy can check."""

from itertools import product
from math import prod

import numpy as np
import pytest
from msgspec.structs import replace

from autoshard_cli.ops.kernel import Shard
from autoshard_cli.ops.library import apply, lookup
from autoshard_cli.ops.registry import BUILT_IN
from autoshard_cli.ops.rule import Cut
from autoshard_cli.ops.whole import run_whole


def run(name, *inputs, seed=0, **given):
    definition = lookup(name, {})
    rule, attrs = apply(
        definition, tuple(x.shape for x in inputs), tuple(x.dtype.name for x in inputs), given, "float32"
    )
    return run_whole(definition, rule, attrs, inputs, seed)


def shapes_of(elements, rank):
    return [shape for shape in product(range(1, elements + 1), repeat=rank) if prod(shape) == elements]


def test_every_cuttable_factor_of_a_reshape_selects_the_same_elements_on_both_sides():
    for source, target in product(shapes_of(24, 3), shapes_of(24, 2) + shapes_of(24, 3)):
        rule, _ = apply(lookup("Reshape", {}), (source,), ("float32",), {"shape": target}, "float32")
        assert rule.output_shapes == (target,)
        sides = [[f for dim in dims for f in dim] for dims in (*rule.inputs, *rule.outputs)]
        old, new = (np.unravel_index(np.arange(24), [rule.factors[f].size for f in side]) for side in sides)
        for f in (f for f, factor in enumerate(rule.factors) if factor.cut is Cut.FREE):
            assert (old[sides[0].index(f)] == new[sides[1].index(f)]).all(), (source, target)


@pytest.mark.parametrize(
    ("attrs", "subscript"),
    [
        ({"begin": [1], "end": [3]}, np.s_[1:3]),
        ({"begin": [0, -1], "end": [2, 0], "strides": [1, -2]}, np.s_[0:2, -1:0:-2]),
        ({"begin": [2, 2], "end": [3, 3], "begin_mask": 1, "end_mask": 2}, np.s_[:3, 2:]),
        ({"begin": [0, -2], "end": [0, 0], "ellipsis_mask": 1, "shrink_axis_mask": 2}, np.s_[..., -2]),
        ({"begin": [0, 1], "end": [0, 2], "new_axis_mask": 1}, np.s_[None, 1:2]),
    ],
)
def test_strided_slice_is_a_numpy_subscript(attrs, subscript):
    x = np.arange(60.0).reshape(3, 4, 5)
    np.testing.assert_array_equal(run("StridedSlice", x, **attrs)[0], x[subscript], strict=True)


def test_dropout_keeps_its_share_and_scales_it():
    y, mask = run("Dropout", np.ones((100, 100)), keep_prob=0.8)
    assert mask.mean() == pytest.approx(0.8, abs=0.02)
    np.testing.assert_allclose(y, mask / 0.8)
    assert (run("Dropout", np.ones((100, 100)), keep_prob=0.8, seed=1)[1] == mask).mean() == pytest.approx(
        0.68, abs=0.02
    )


def test_the_lowest_index_wins_a_tie():
    index, value = run("ArgMaxWithValue", np.array([1.0, 5.0, 5.0]))
    assert (index, value) == (1, 5.0)


def test_unique_keeps_the_order_of_appearance():
    values, places = run("Unique", np.array([7, 3, 7, 5]))
    assert (values.tolist(), places.tolist()) == ([7, 3, 5, 0], [0, 1, 0, 2])


def test_a_wholly_masked_row_gives_no_nan():
    q = np.ones((1, 1, 2, 2))
    np.testing.assert_array_equal(run("Attention", q, q, q, np.array([[True], [False]]))[0][0, 0], [[1, 1], [0, 0]])
    assert np.isfinite(run("Softmax", np.full((1, 3), -np.inf))[0]).all()


@pytest.mark.parametrize(
    "name", [each.name for each in BUILT_IN.values() if each.family in ("activation", "arithmetic")]
)
def test_elementwise_kernels_are_finite_everywhere(name):
    example = lookup(name, {}).examples[0]
    inputs = [np.resize([-2.5, -1, 0, 0.5, 1, 3, 0][slot:], shape) for slot, shape in enumerate(example.shapes)]
    assert all(np.isfinite(y).all() for y in run(name, *inputs, **example.attrs))


def examples():
    for definition in BUILT_IN.values():
        for example in definition.examples:
            yield (
                definition,
                *apply(definition, example.shapes, example.dtypes, example.attrs, "float32"),
                example.dtypes,
            )


def drawn(rule, dtypes):
    rng, wide = np.random.default_rng(0), {"bool": "bool", "int32": "int64", "int64": "int64"}
    pairs = zip(rule.inputs, dtypes, strict=True)
    return [np.asarray(9 * rng.normal(size=rule.shape(dims)), wide.get(dtype, "float64")) for dims, dtype in pairs]


@pytest.mark.parametrize("size", [1, 3])
def test_every_kernel_runs_with_its_loose_factors_shrunk(size):
    for definition, rule, attrs, dtypes in examples():
        factors = (each if each.rigid else each._replace(size=min(each.size, size)) for each in rule.factors)
        twin = replace(rule, factors=tuple(factors))
        outputs = run_whole(definition, twin, attrs, drawn(twin, dtypes))
        assert tuple(map(np.shape, outputs)) == twin.output_shapes, definition.name


@pytest.mark.parametrize(
    ("name", "factor"),
    [("ExpertDispatch", "e"), ("UnsortedSegmentSum", "s"), ("BroadcastTo", "d2"), ("RepeatElements", "r")],
)
def test_a_factor_that_only_the_output_has_can_be_cut(name, factor):
    definition, rule, attrs, dtypes = next(each for each in examples() if each[0].name == name)
    inputs, cut, sizes = drawn(rule, dtypes), rule.index(factor), [each.size for each in rule.factors]
    order = [f for dim in rule.outputs[0] for f in dim]
    whole = run_whole(definition, rule, attrs, inputs)[0].reshape([sizes[f] for f in order])
    sizes[cut] //= 2
    upper = Shard(rule, attrs, tuple(sizes), tuple(size * (f == cut) for f, size in enumerate(sizes)), 0)
    expected = np.split(whole, 2, order.index(cut))[1].reshape(upper.output_shape)
    np.testing.assert_allclose(definition.kernel(upper, *inputs), expected)
