import json
import re

import pytest
import yaml
from rich.cells import cell_len

from autoshard_cli import api, figures
from autoshard_cli.plan.schema import Baseline, Plan
from autoshard_cli.report.folding import fold_ops, fold_steps, folded_name
from autoshard_cli.report.plan_tables import plan_report
from autoshard_cli.report.terminal import render_terminal


def text(plan, width=100):
    return render_terminal(plan_report(plan), width)


def rows(plan):
    return [re.split(r"  +", line.strip()) for line in text(plan, 200).splitlines()]


def planned(tmp_path, graph, **options):
    (tmp_path / "graph.yaml").write_text(yaml.safe_dump(graph))
    return api.plan(api.load(tmp_path / "graph.yaml"), **options)


def test_the_lesson_by_hand(lesson):
    found = rows(lesson)
    assert ["second", "MatMul", "((4,2), (2,1))", "batch/4 hidden/2 (pinned)"] in found
    # Rank 3 is (1, 1) in the 4x2 matrix: it sums with rank 2, and shares its rows of w2 with the odd ranks.
    steps = {row[0]: (row[1], row[2], row[3], row[5]) for row in found if len(row) == 6}
    assert steps["second"] == ("forward", "AllReduce", "1.00 KiB", "2-3")
    assert steps["w2"] == ("mirror", "AllReduce", "4.00 KiB", "1,3,5,7")
    assert "The loss divisor is 2" in text(lesson)


@pytest.mark.parametrize(
    ("ratio", "said"), [(2, "2.00x faster than"), (0.8, "1.25x slower than"), (1.001, "level with")]
)
def test_the_gain(lesson, ratio, said):
    lesson.baselines = [Baseline(name="FSDP", step_seconds=ratio * lesson.cost.step_seconds, memory_bytes=1, fits=True)]
    assert ["Gain", f"{said} FSDP"] in rows(lesson)


def test_a_plan_near_a_recipe_says_so(pipelined):
    pipelined.origin.options = pipelined.origin.options.model_copy(update={"recipe": None})
    seconds = pipelined.cost.step_seconds * 1.005
    pipelined.baselines = [
        Baseline(name="best recipe", step_seconds=seconds, memory_bytes=1, fits=True, recipe=pipelined.recipe)
    ]
    assert "this plan is within 1% of the plain recipe dp=16,tp=2,pp=2" in text(pipelined)


@pytest.mark.parametrize("width", [30, 60, 80, 100])
def test_no_line_is_too_wide_or_padded(pipelined, width):
    pipelined.model.name = "注意" * 40
    pipelined.parameters[0].name = "注意" * 40
    lines = text(pipelined, width).splitlines()
    assert max(map(cell_len, lines)) <= width
    assert lines == [line.rstrip() for line in lines]
    assert text(pipelined, width).count("注") == 80


def test_layers_fold_only_where_their_rows_agree(pipelined):
    def names():
        return [folded_name([op.name for op in ops]) for ops in fold_ops(pipelined.ops)]

    assert "layers.{0-11}.up" in names()
    next(op for op in pipelined.ops if op.name == "layers.4.up").strategy = [[1, 1], [1, 1]]
    assert {"layers.{0-3,5-11}.up", "layers.4.up"} <= set(names())
    folded = fold_steps(pipelined)
    assert sum(map(len, folded)) == len(pipelined.comm) > 3 * len(folded)
    assert all(len({step.op for step in steps}) == len(steps) for steps in folded)


def test_unlike_layers_fold_by_their_paths(pipelined):
    for op in pipelined.ops:
        op.layer = None
    assert "layers.{0-11}.up" in [folded_name([op.name for op in ops]) for ops in fold_ops(pipelined.ops)]


@pytest.mark.parametrize(
    ("names", "folded"),
    [
        (["h.0.mm1", "h.1.mm1", "h.2.mm1"], "h.{0-2}.mm1"),
        ([f"linear_{7 * i}" for i in range(1, 7)], "linear_{7,14,...,42}"),
        ([f"a{i}" for i in (0, 2, 5, 7, 9)], "a{0,...,9}"),
        (["add", "add_3", "add_6"], "add ... add_6"),
    ],
)
def test_folded_names(names, folded):
    assert folded_name(names) == folded


def test_figures():
    assert list(map(figures.size, [0, 1000, 2**20 - 1, 80 * 2**30])) == ["0 B", "1000 B", "1.00 MiB", "80.0 GiB"]
    assert list(map(figures.duration, [0, 0.0009999, 0.25, 90])) == ["0 s", "1.00 ms", "250 ms", "90.0 s"]
    assert figures.ranks(range(0, 64, 8)) == "0,8 ... 56 (8)"
    assert figures.ranks([0, 1, 8, 9]) == "0-1,8-9"


def test_changed_mathematics_is_reported(tmp_path):
    total = {"name": "total", "type": "ReduceSum", "inputs": ["w"], "strategy": [[4, 1]]}
    graph = {"parameters": {"w": {"shape": [8, 8]}}, "ops": [total | {"attrs": {"axis": 0, "cross_batch": True}}]}
    assert "keeps its own result of total" in text(planned(tmp_path, graph, devices=4))
    scaled = planned(tmp_path, graph | {"ops": [total]}, devices=4, set={"loss_repeated_mean": False})
    assert "Gradient scale 4, not 1, for w." in text(scaled)


def test_the_rule_offered_for_an_opaque_operator_can_be_pasted(tmp_path):
    rules = {"aten::odd": {"rule": "a^ b^ -> a^ c^", "sizes": {"c": 6}, "opaque": True}}
    graph = {"inputs": {"x": {"shape": [8, 4]}}, "ops": [{"name": "y", "type": "aten::odd", "inputs": ["x"]}]}
    shown = text(planned(tmp_path, graph | {"rules": rules}, devices=2))
    entry = re.search(r"  rules:\n.*", shown)[0].replace("f0^", "f0")
    op = planned(tmp_path, graph | yaml.safe_load(entry), devices=2, search="data-parallel").ops[0]
    assert op.outputs[0].slice == [4, 6]


def test_json_has_one_record_a_line_and_reads_back(pipelined):
    written = api.to_json(pipelined)
    assert Plan.model_validate_json(written) == pipelined
    records = [json.loads(line.rstrip(",")) for line in written.splitlines() if line.startswith("    {")]
    assert records == [
        record
        for key in ("inputs", "ops", "parameters", "comm", "baselines", "alternatives")
        for record in json.loads(written)[key]
    ]


def test_a_baseline_that_keeps_a_pipeline_says_so(pipelined):
    staged = {"step_seconds": pipelined.cost.step_seconds, "memory_bytes": 1, "configuration": pipelined.configuration}
    pipelined.baselines = [Baseline(name=name, fits=True, **staged) for name in ("data parallel", "best recipe")]
    assert ["Gain", "level with data parallel in 2 stages, level with best recipe"] in rows(pipelined)
    assert "data parallel in 2 stages" in [row[0] for row in rows(pipelined)]
