from itertools import pairwise

import pytest

from autoshard_cli import api
from autoshard_cli.report.html.diagram import draw_diagram
from autoshard_cli.report.html.timeline import draw_timeline
from autoshard_cli.report.html.views import Views
from autoshard_cli.schedule.order import Schedule
from autoshard_cli.schedule.simulation import simulate
from tests.graphs import load, mlp


@pytest.mark.parametrize(("stages", "interleave", "passes"), [(1, 1, 3), (4, 1, 8), (4, 1, 2), (4, 2, 8), (3, 4, 6)])
def test_the_timeline_has_the_published_bubble(stages, interleave, passes):
    # Narayanan et al. 2021, "Efficient Large-Scale Language Model Training on GPU Clusters", section 2.2.
    found = simulate(Schedule(stages, interleave, passes), [(1, 2)] * stages)
    assert max(each.end for each in found) == pytest.approx(3 * passes + 3 * (stages - 1) / interleave)


@pytest.mark.parametrize(("interleave", "passes"), [(1, 5), (1, 1), (2, 3), (3, 6)])
def test_every_pass_runs_once_and_none_overlap(interleave, passes):
    found = simulate(Schedule(3, interleave, passes), [(1, 2), (3, 5), (2, 1)])
    for stage in range(3):
        own = [each for each in found if each.stage == stage]
        assert len(own) == 2 * interleave * passes
        assert all(before.end <= after.start for before, after in pairwise(own))


def test_passes_too_many_to_draw_are_a_stroke_as_thick_as_each_stage_is_busy():
    plan = api.plan(load(mlp([64] * 5, batch=512)), devices=2, pipeline=2, interleave=1, microbatch=1, target="any")
    strokes = draw_timeline(plan).strips[0].strokes
    busy = [stage.forward_seconds + stage.backward_seconds for stage in plan.cost.stages]
    widths = [each.width / strokes[0].width for each in strokes if each.classes == "steady"]
    assert widths == pytest.approx([each / max(busy) for each in busy])


def test_communication_lies_on_the_edges(lesson):
    diagram = draw_diagram(lesson, Views(lesson))
    assert [box.title for box in diagram.boxes] == ["x", "first", "AllToAll", "second", "AllReduce", "Loss"]
    assert [talks for _, talks in diagram.edges] == [False, *[True] * 4]


def test_a_run_of_layers_is_drawn_once(pipelined):
    diagram = draw_diagram(pipelined, Views(pipelined))
    [(first, last, copies)] = diagram.runs
    inside = [box.title for box in diagram.boxes[first : last + 1] if box.kind == "op"]
    assert (inside, copies) == ([f"layers.{{0-11}}.{name}" for name in ("up", "act", "down", "sum")], 12)
