"""Awkward numbers neither fail a right plan nor hide a wrong one."""

import numpy as np
import pytest
from msgspec.structs import replace

from autoshard_cli.verify.reference import run_unsharded
from autoshard_cli.verify.run import verify_plan
from tests.graphs import every_strategy
from tests.verify.planning import edited, graph_of, plan_for, proved


def after_product(*ops, rules="{}"):
    """A product that is cut three ways, then a chain of operators on it."""
    lines = ["{name: op0, type: MatMul, inputs: [x, w], strategy: [[2, 2], [2, 2]]}"]
    for at, op in enumerate(ops, 1):
        inputs = "" if "inputs" in op else f", inputs: [op{at - 1}]"
        lines.append(f"{{name: op{at}, type: {op}{inputs}}}")
    shapes = "inputs: {x: {shape: [8, 8]}}\nparameters: {w: {shape: [8, 8]}}"
    return graph_of(f"rules: {rules}\n{shapes}\nops: [{', '.join(lines)}]")


def without(plan, role):
    return edited(plan, lambda json: json.update(comm=[step for step in json["comm"] if step["role"] != role]))


MASK = ["Greater, attrs: {scalar: 0}", "Cast, attrs: {dtype: float32}", "Mul, attrs: {scalar: -1.0e+30}"]
ROW_SUM = "ReduceSum, attrs: {axis: 1}, strategy: [[1, 8]]"
CHAINS = {
    "outside the domain": ["Square", "Neg", "Log", "Sqrt", "Acosh"],
    "overflow": ["Exp"] * 6,
    "dead": ["Square", "Neg", "ReLU"],
    "saturated": ["Square", "Add, attrs: {scalar: 50}", "Tanh"],
    "tiny": ["Mul, attrs: {scalar: 1.0e-3}"] * 8,
    "deep": [op for at in range(0, 60, 2) for op in (f"MatMul, inputs: [op{at}, w]", "Sin")],
    "masked": [*MASK, "Add, inputs: [op0, op3]", "Softmax"],
    "on a step": ["Softmax, strategy: [[1, 8]]", ROW_SUM, "Floor", "Add, inputs: [op0, op3]"],
    "cancelling": ["LayerNorm, strategy: [[1, 8]]", ROW_SUM, "Sign", "Add, inputs: [op0, op3]"],
}


@pytest.mark.parametrize("chain", CHAINS)
def test_the_right_plan_passes_and_wrong_ones_fail(chain):
    graph = after_product(*CHAINS[chain])
    plan, result = proved(graph, 8)
    assert "proves little" not in " ".join(result.not_run)
    assert not verify_plan(graph, without(plan, "mirror")).passed
    assert not verify_plan(graph, without(plan, "forward")).passed


def test_the_parts_of_a_fused_weight_may_feed_different_products():
    graph = graph_of("""
inputs: {x: {shape: [8, 4]}}
parameters: {fused: {shape: [4, 8]}}
ops:
  - {name: parts, type: Split, inputs: [fused], attrs: {axis: 1, output_num: 2}}
  - {name: bent, type: Tanh, inputs: ["parts:0"]}
  - {name: first, type: MatMul, inputs: [x, bent]}
  - {name: second, type: MatMul, inputs: [first, "parts:1"]}
""")
    assert [error.name for error in proved(graph, 4)[1].errors] == ["second", "fused"]


def test_a_gradient_that_cancels_to_nothing_passes_and_is_pointed_out():
    graph = graph_of("""
inputs: {x: {shape: [8, 4]}}
parameters: {bias: {shape: [4]}, scale: {shape: [4]}, shift: {shape: [4]}}
ops:
  - {name: biased, type: BiasAdd, inputs: [x, bias], strategy: [[4, 1], [1]]}
  - {name: norm, type: BatchNorm, inputs: [biased, scale, shift], strategy: [[4, 1], [1], [1]]}
""")
    assert "zero or NaN for 'bias', so" in " ".join(proved(graph, 4)[1].not_run)


def test_an_operator_without_a_kernel_gets_a_stand_in_that_needs_the_same_steps():
    graph = after_product("Mine, inputs: [op0, x], strategy: [[2, 2], [2, 2]]", rules='{Mine: "m k+, k+ n -> m n"}')
    plan, result = proved(graph, 8)
    assert "no kernel for 'Mine'" in " ".join(result.not_run)

    def drop(json):
        json["comm"] = [step for step in json["comm"] if (step["op"], step["role"]) != ("op1", "forward")]

    assert verify_plan(graph, edited(plan, drop)).divergence.op == "op1"


@pytest.mark.parametrize(
    ("entry", "shapes"),
    [
        ('"b k+ j^, k+ -> b, b k"', [[4, 4, 3], [4]]),
        ('"... (h d), h -> ... h d^"', [[2, 8], [4]]),
        ('{rule: "a b+ -> a c", sizes: {c: 4}, dtypes: [int32]}', [[4, 4]]),
        ('{rule: "a^ b^, c^ -> e^ f^", sizes: {e: 2, f: 3}}', [[2, 3], [5]]),
    ],
)
def test_a_stand_in_obeys_its_rule_under_every_strategy(entry, shapes):
    parameters = {f"w{slot}": {"shape": shape} for slot, shape in enumerate(shapes)}
    op = f"{{name: op, type: Mine, inputs: {list(parameters)}}}"
    graph = graph_of(f"rules: {{Mine: {entry}}}\nparameters: {parameters}\nops: [{op}]")
    for strategy in every_strategy(graph.ops[0].rule, 4):
        _, result = proved(replace(graph, ops=(replace(graph.ops[0], strategy=strategy),)), 4)
        assert "proves little" not in " ".join(result.not_run)


def test_a_false_rule_with_a_borrowed_kernel_fails():
    graph = after_product("Mine, strategy: [[1, 8]]", rules='{Mine: {rule: "m n -> m n", like: Softmax}}')
    assert verify_plan(graph, plan_for(graph, 8)).divergence.op == "op1"


@pytest.mark.parametrize(("ops", "options"), [(["Tanh"], {"phase": "inference"}), (["Less, attrs: {scalar: 0}"], {})])
def test_with_nothing_to_differentiate_only_outputs_are_compared(ops, options):
    _, result = proved(after_product(*ops), 8, **options)
    assert [error.kind for error in result.errors] == ["output"]
    assert "No gradients were compared" in " ".join(result.not_run)


def test_the_unsharded_run_gives_every_tensor():
    x, w = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("float32")
    values = run_unsharded(after_product("Tanh"), {"x": x, "w": w})
    np.testing.assert_allclose(values["op1"], np.tanh(x.astype(float) @ w), rtol=1e-12)
    assert values.keys() == {"x", "w", "op0", "op1"}
