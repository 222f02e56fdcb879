import pytest

from autoshard_cli.report.diff import compare
from autoshard_cli.report.diff_tables import difference_report
from autoshard_cli.report.terminal import render_terminal

CHANGES = {
    "strategy": lambda plan: setattr(plan.ops[1], "strategy", [[1, 1], [1, 1]]),
    "map": lambda plan: setattr(plan.ops[1].outputs[0], "map", [-1, -1]),
    "stage": lambda plan: setattr(plan.ops[1], "stage", 1),
    "recomputed": lambda plan: setattr(plan.ops[1], "recomputed", True),
    "operator gone": lambda plan: plan.ops.pop(),
    "zero": lambda plan: setattr(plan.parameters[1], "zero", 0),
    "step gone": lambda plan: plan.comm.pop(),
    "step twice": lambda plan: plan.comm.append(plan.comm[-1]),
    "axes": lambda plan: setattr(plan.comm[-1], "axes", [7]),
    "mean": lambda plan: setattr(plan.comm[0], "mean", True),
    "divisor": lambda plan: setattr(plan.loss, "divisor", 3),
    "microbatches": lambda plan: setattr(plan.schedule, "microbatches", 8),
    "graph": lambda plan: setattr(plan.origin, "graph", "0"),
    "topology": lambda plan: setattr(plan.origin, "stated_topology", {"device": "other"}),
    "framework": lambda plan: setattr(plan, "target", "jax"),
    "precision": lambda plan: setattr(plan.configuration, "precision", "fp32"),
    "layers": lambda plan: setattr(plan.configuration, "layers", [5, 7]),
    "time": lambda plan: setattr(plan.cost, "step_seconds", plan.cost.step_seconds * 1.0001),
    "memory": lambda plan: setattr(plan.cost, "memory_bytes", plan.cost.memory_bytes + 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_each_change_is_found_both_ways_and_shown(pipelined, name):
    changed = pipelined.model_copy(deep=True)
    CHANGES[name](changed)
    for old, new in ((pipelined, changed), (changed, pipelined)):
        found = compare(old, new)
        changes = found.overview + found.cost + found.strategies + found.parameters + found.communication
        assert found.differ
        assert len(changes) == 1
        assert changes[0].old != changes[0].new
        assert "Old" in render_terminal(difference_report(found, old, new))


def test_rounding_and_the_search_are_no_difference(pipelined):
    other = pipelined.model_copy(deep=True)
    other.cost.step_seconds *= 1 + 1e-13
    other.ops[0].candidates += 1
    other.space, other.baselines = "", []
    assert not compare(pipelined, other).differ


def test_a_change_to_every_layer_is_one_row_a_stage(pipelined):
    other = pipelined.model_copy(deep=True)
    for op in other.ops:
        op.recomputed |= op.name.endswith(".act")
    found = compare(pipelined, other)
    assert len(found.strategies) == 12
    assert render_terminal(difference_report(found, pipelined, other)).count(".act") == 2
