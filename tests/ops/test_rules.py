"""Operators beside the rules, types and work that they must have."""

import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import asdict

from autoshard_cli.ops.catalogue import renewed, rows
from autoshard_cli.ops.library import apply, lookup
from autoshard_cli.ops.registry import BUILT_IN, define, on


def rule_of(name, inputs, **attrs):
    example = on(inputs, **attrs)
    return apply(lookup(name, {}), example.shapes, example.dtypes, example.attrs, "bfloat16")[0]


@pytest.mark.parametrize(
    ("name", "inputs", "needed", "defaults"),
    [
        ("BiasAdd", "8 4, 4", {}, {"data_format": "NCHW"}),
        ("ReduceSum", "8 4", {}, {"keep_dims": False, "skip_mode": False}),
        ("SparseSoftmaxCrossEntropyWithLogits", "8 4, 8:int32", {}, {"is_grad": False}),
        ("ScatterUpdate", "8 4, 2:int32, 2 4", {}, {"use_locking": True}),
        ("Range", "", {"limit": 4}, {"maxlen": 1000000}),
        ("GetNext", "", {"shapes": [[8]], "types": ["mstype.int32"]}, {"output_num": 1, "shared_name": "queue"}),
        ("UniformCandidateSampler", "8 1:int32", {"num_sampled": 2, "range_max": 4}, {"remove_accidental_hits": False}),
    ],
)
def test_the_arguments_of_a_mindspore_primitive_may_be_spelled_out(name, inputs, needed, defaults):
    assert asdict(rule_of(name, inputs, **needed, **defaults)) == asdict(rule_of(name, inputs, **needed))


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "printed"),
    [
        ("MatMul", "4 8, 6 4", {"transpose_a": True, "transpose_b": True}, "k+ m, n k+ -> m n"),
        ("BatchMatMul", "8 4, 2 3 4 6", {}, "m k+, d0 d1 k+ n -> d0 d1 m n"),
        ("Dense", "2 3 4, 6 4, 6", {}, "d0 d1 k+, n k+, n -> d0 d1 n"),
        ("Einsum", "2 3 4, 2 5 4", {"equation": "bqd, bkd -> bqk"}, "b q d+, b k d+ -> b q k"),
        ("Mul", "8 1 32, 16 1", {}, "d0 1 d2, d1 1 -> d0 d1 d2"),
        ("Mul", "8 4", {"scalar": 0.5}, "d0 d1 -> d0 d1"),
        ("BiasAdd", "8 4 2, 4", {}, "d0 d1 d2, d1 -> d0 d1 d2"),
        ("ReduceSum", "2 3 4", {"axis": [-1, 0]}, "d0+ d1 d2+ -> d1"),
        ("ReduceMean", "2 3", {"axis": [], "keep_dims": True}, "d0~ d1~ -> 1 1"),
        ("ArgMaxWithValue", "2 3", {"axis": -1}, "d0 d1~ -> d0, d0"),
        ("Softmax", "2 3 4", {"axis": -2}, "d0 d1~ d2 -> d0 d1~ d2"),
        (
            "LayerNorm",
            "2 3 4, 3 4, 3 4",
            {"begin_norm_axis": 2},
            "d0 d1 d2~, d1 d2~, d1 d2~ -> d0 d1 d2~, d0 d1 1, d0 d1 1",
        ),
        ("BatchNorm", "8 3, 3, 3, 3, 3", {}, "n~ c, c, c, c, c -> n~ c, c, c"),
        ("BatchNorm", "8 3, 3, 3, 3, 3", {"is_training": False}, "n c, c, c, c, c -> n c"),
        ("SparseSoftmaxCrossEntropyWithLogits", "2 3 8, 2 3:int32", {}, "d0+ d1+ v~, d0+ d1+ -> ()"),
        ("Gather", "8 4, 2 3:int32", {}, "v+ d1, i0 i1 -> i0 i1 d1"),
        ("Gather", "8 4:bool, 2:int32", {}, "v^ d1, i0 -> i0 d1"),
        ("Attention", "2 8 6 4, 2 2 6 4, 2 2 6 4", {}, "b (kv g) s d^, b kv t^ d^, b kv t^ e^ -> b (kv g) s e^"),
        ("Reshape", "256 64", {"shape": [8, 32, -1, 16]}, "(d0 d1) (d2 d3) -> d0 d1 d2 d3"),
        ("Reshape", "1 8 1", {"shape": [1, 2, 4]}, "d0 (d1 d2) 1 -> d0 d1 d2"),
        ("Reshape", "6 4 5", {"shape": [4, 6, 5]}, "(d0 d1^) d4^ d5 -> (d0 d2^) d3^ d5"),
        ("Stack", "2 3, 2 3", {"axis": -1}, "d0 d1, d0 d1 -> d0 d1 parts^"),
        ("Tile", "2 3", {"multiples": [4, 1, 2]}, "d1 d2^ -> r0 d1 (r2 d2^)"),
        ("StridedSlice", "4 6", {"begin": [0, 0], "end": [9, 6], "strides": [1, 2]}, "d0 d1^ -> d0 p1^"),
        ("Conv2D", "2 4 8 8, 6 4 3 3", {}, "n ci+ h_in^ w_in^, co ci+ kh^ kw^ -> n co h^ w^"),
        (
            "Conv2D",
            "2 4 8 8, 6 2 1 3",
            {"group": 2, "pad_mode": "SAME"},
            "n (g ci+) h w~, (g co) ci+ kh^ kw^ -> n (g co) h w~",
        ),
        (
            "MaxPool",
            "2 4 8 8",
            {"kernel_size": 2, "strides": [1, 1, 2, 2]},
            "n c (h h_stride^) (w w_stride^) -> n c h w",
        ),
    ],
)
def test_printed_rule(name, inputs, attrs, printed):
    assert str(rule_of(name, inputs, **attrs)) == printed


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "order"),
    [
        ("BatchMatMul", "4 8, 2 6 4", {"transpose_a": True, "transpose_b": True}, "d0 m k n"),
        ("Conv2D", "2 4 8 8, 6 4 1 1", {}, "n ci h w co kh kw"),
        ("OneHot", "8:int32", {"depth": 10, "axis": 0}, "d0 depth"),
        ("Gather", "8 4, 2:int32", {"axis": 1}, "d0 v i0"),
    ],
)
def test_factors_come_in_the_order_of_mindspores_device_matrix(name, inputs, attrs, order):
    assert [factor.name for factor in rule_of(name, inputs, **attrs).factors] == order.split()


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "multiply_adds"),
    [
        ("BatchMatMul", "2 3 4, 4 5", {}, 2 * 3 * 4 * 5),
        ("Einsum", "2 3, 3 4, 4 5", {"equation": "ab,bc,cd"}, 2 * 3 * 4 + 2 * 4 * 5),
        ("Einsum", "2 3, 2 3", {"equation": "ab,ab->ab"}, 0),
        ("Attention", "2 8 6 4, 2 2 7 4, 2 2 7 3", {"causal": True}, 2 * 8 * 6 * 7 * (4 + 3)),
        ("Conv2D", "1 3 224 224, 64 3 7 7", {"stride": 2, "pad_mode": "pad", "pad": 3}, 118_013_952),  # ResNet's stem
        ("Conv2D", "1 8 5 5, 8 1 3 3", {"group": 8}, 8 * 3 * 3 * 9),
        ("Conv2DTranspose", "1 4 5 5, 4 6 2 2", {"stride": 2}, 4 * 25 * 6 * 4),
        ("GroupedMatMul", "10 4, 7 6 4, 10:int32", {}, 10 * 4 * 6),
    ],
)
def test_flops(name, inputs, attrs, multiply_adds):
    assert rule_of(name, inputs, **attrs).flops == 2 * multiply_adds


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "dtype"),
    [
        ("Add", "4:bfloat16, 4:float32", {}, "float32"),
        ("Add", "4:bfloat16, ():float32", {}, "bfloat16"),
        ("Add", "4:int64, ():float16", {}, "float16"),
        ("Add", "4:int32", {"scalar": 1}, "int32"),
        ("Mul", "4:int32", {"scalar": 0.5}, "bfloat16"),
        ("Div", "4:int32, 4:int32", {}, "bfloat16"),
        ("Less", "4, 4", {}, "bool"),
        ("Select", "4:bool, 4:int32, 4:int32", {}, "int32"),
        ("ReduceSum", "4:bool", {}, "int64"),
        ("Cast", "4", {"dtype": "fp16"}, "float16"),
        ("OneHot", "4:int32", {"depth": 3}, "bfloat16"),
        ("Range", "", {"limit": 4}, "int64"),
    ],
)
def test_result_type(name, inputs, attrs, dtype):
    assert rule_of(name, inputs, **attrs).dtypes[0] == dtype


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "is_linear"),
    [
        ("Add", "4, 4", {}, True),
        ("Add", "4", {"scalar": 1}, False),
        ("Mul", "4, 4", {}, False),
        ("Mul", "4", {"scalar": 2}, True),
        ("Div", "4", {"scalar": 2}, True),
        ("Div", "4", {"scalar": 2, "reverse": True}, False),
        ("Cast", "4", {"dtype": "int32"}, False),
        ("Pad", "4", {"paddings": [[1, 1]], "value": 1}, False),
    ],
)
def test_only_additive_calls_are_linear(name, inputs, attrs, is_linear):
    assert rule_of(name, inputs, **attrs).linear == is_linear


def test_a_halo_reaches_as_far_as_the_window():
    rule = rule_of("Conv2D", "1 3 224 224, 64 3 7 7", stride=2, pad_mode="pad", pad=3)
    assert [(exchange.dim, exchange.halo) for exchange in rule.exchanges] == [(2, (3, 2)), (3, (3, 2))]
    assert rule.factors[rule.index("h")].least == 2


@pytest.mark.parametrize("name", ["ReduceSum", "ReduceMean", "ReduceMax", "ArgMinWithValue"])
def test_cross_batch_applies_only_where_dimension_0_is_reduced(name):
    assert rule_of(name, "8 4", axis=-2, cross_batch=True).cross_batch == 0
    assert rule_of(name, "8 4", axis=1, cross_batch=True).cross_batch is None


def test_an_exponent_that_yaml_reads_as_text_is_a_number():
    assert apply(lookup("rmsnorm", {}), ((4,),), ("float32",), {"epsilon": "1e-5"}, "float32")[1] == {"epsilon": 1e-5}


def test_no_operator_is_registered_without_an_example():
    relu = lookup("ReLU", {})
    with pytest.raises(AssertionError, match="needs an example"):
        define("Untested", relu.family, relu.rule, relu.kernel)


def test_the_catalogue_lists_every_operator():
    assert {row.name.casefold() for row in rows()} == set(BUILT_IN)


def test_the_manual_is_current():
    page = (Path(__file__).parents[2] / "docs/operators.md").read_text(encoding="utf-8")
    assert page == renewed(page), "run: python -m autoshard_cli.ops.catalogue docs/operators.md"


def test_rules_need_no_array_library():
    code = "import sys, autoshard_cli.ops.catalogue as c; c.rows(); print({'autograd', 'scipy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
