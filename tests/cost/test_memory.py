"""Memory of small graphs, against sums made by hand."""

import pytest

from tests.cost.planning import plan_of

ROW = 2 * 16  # bytes of one column of a [16, n] bfloat16 tensor


def mlp(first="true", second="true"):
    return f"""
inputs: {{x: {{shape: [16, 8]}}}}
parameters: {{w1: {{shape: [8, 32], trainable: {first}}}, w2: {{shape: [32, 4], trainable: {second}}}}}
ops:
  - {{name: up, type: MatMul, inputs: [x, w1]}}
  - {{name: act, type: GeLU, inputs: [up]}}
  - {{name: down, type: MatMul, inputs: [act, w2]}}
  - {{name: loss, type: ReduceSum, inputs: [down]}}
"""


def saved(plan):
    return sum(op.saved_bytes for op in plan.ops)


def static(plan):
    return tuple(plan.cost.stages[0].memory[kind] for kind in ("weights", "gradients", "optimizer"))


@pytest.mark.parametrize(
    ("zero", "per_element"),
    [(0, (2, 4, 12)), (1, (2, 4, 12 / 4)), (2, (2, 4 / 4, 12 / 4)), (3, (2 / 4, 4 / 4, 12 / 4))],
)
def test_each_zero_level_shards_one_more_kind(tmp_path, zero, per_element):
    plan = plan_of(tmp_path, mlp(), 4, recipe="dp=4", zero=zero)
    assert static(plan) == tuple((8 * 32 + 32 * 4) * size for size in per_element)


def test_a_frozen_parameter_has_only_its_weights(tmp_path):
    assert static(plan_of(tmp_path, mlp(first="false"))) == ((8 * 32 + 32 * 4) * 2, 32 * 4 * 4, 32 * 4 * 12)


def test_a_shared_parameter_counts_once(tmp_path):
    graph = """
inputs: {x: {shape: [16, 8]}}
parameters: {w: {shape: [8, 8]}}
ops:
  - {name: a, type: MatMul, inputs: [x, w]}
  - {name: b, type: MatMul, inputs: [a, w]}
  - {name: c, type: MatMul, inputs: [b, w], attrs: {transpose_b: true}}
"""
    assert static(plan_of(tmp_path, graph)) == (64 * 2, 64 * 4, 64 * 12)


@pytest.mark.parametrize(
    ("first", "second", "columns"),
    [
        ("true", "true", 32 + 32),  # `up` for the activation, `act` for w2's gradient
        ("true", "false", 32),
        ("false", "true", 0),  # `act` depends on no trainable parameter
    ],
)
def test_only_tensors_that_depend_on_a_trainable_parameter_are_saved(tmp_path, first, second, columns):
    assert saved(plan_of(tmp_path, mlp(first, second))) == ROW * columns


@pytest.mark.parametrize(("fused", "tensors"), [(True, 3), (False, 4)])
def test_a_fused_gate_does_not_save_its_activation(tmp_path, fused, tensors):
    graph = """
inputs: {x: {shape: [16, 8]}}
parameters: {w1: {shape: [8, 32]}, w2: {shape: [8, 32]}, w3: {shape: [32, 8]}}
ops:
  - {name: gate, type: MatMul, inputs: [x, w1]}
  - {name: up, type: MatMul, inputs: [x, w2]}
  - {name: act, type: SiLU, inputs: [gate]}
  - {name: gated, type: Mul, inputs: [act, up]}
  - {name: down, type: MatMul, inputs: [gated, w3]}
"""
    assert saved(plan_of(tmp_path, graph, tuning={"fused_gates": fused})) == ROW * 32 * tensors


def test_training_peaks_with_the_gradients_of_one_operator(tmp_path):
    memory = plan_of(tmp_path, mlp()).cost.stages[0].memory
    assert memory["activations"] == ROW * (32 + 32)
    assert memory["temporaries"] == ROW * (32 + 4) + 32 * 4 * 2  # of `act`, `down` and w2


@pytest.mark.parametrize("devices", [1, 4])
def test_inference_peaks_where_the_live_slices_are_largest(tmp_path, devices):
    graph = """
inputs: {x: {shape: [16, 8]}}
parameters: {w1: {shape: [8, 32]}, w2: {shape: [32, 8]}}
ops:
  - {name: up, type: MatMul, inputs: [x, w1]}
  - {name: act, type: GeLU, inputs: [up]}
  - {name: down, type: MatMul, inputs: [act, w2]}
  - {name: sum, type: Add, inputs: [x, down]}
"""
    plan = plan_of(tmp_path, graph, devices, phase="inference", recipe=f"dp={devices}")
    assert plan.cost.memory_bytes == 2 * 8 * 32 * 2 + ROW * (8 + 32 + 32) / devices
    assert set(plan.cost.live_at_peak) == {"x", "up", "act"}
