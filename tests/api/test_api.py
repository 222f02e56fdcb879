import gc
from pathlib import Path

import pytest

from autoshard_cli import api
from autoshard_cli.cli.main import run

LESSON = Path(__file__).parents[2] / "samples/lesson.yaml"


def test_it_gives_the_commands_plan(capsys):
    plan = api.plan(api.load(LESSON, dims={"batch": 32}, dtype="bf16"), devices=16, memory="1GiB", rank=3)
    assert capsys.readouterr() == ("", "")
    run(
        [
            "plan",
            str(LESSON),
            "--dim=batch=32",
            "--dtype=bf16",
            "--devices=16",
            "--memory=1GiB",
            "--rank=3",
            "--format=json",
        ]
    )
    assert capsys.readouterr().out == api.to_json(plan)


def test_verify_runs_the_plan_as_it_is():
    graph = api.load(LESSON)
    plan = api.plan(graph)
    assert api.verify(graph, plan).passed
    plan.comm = [step for step in plan.comm if step.role != "mirror"]
    assert not api.verify(graph, plan).passed
    with pytest.raises(api.InputError, match="other shapes"):
        api.verify(api.load(LESSON, dims={"batch": 32}), plan)


def test_failures():
    graph = api.load(LESSON)
    with pytest.raises(api.NoPlanFitsError):
        api.plan(graph, memory=1000)
    with pytest.raises(api.InputError, match="Did you mean 'devices'"):
        api.plan(graph, device=8)
    with pytest.raises(api.InputError, match="belong to load"):
        api.plan(graph, dtype="bf16")


@pytest.mark.parametrize("enabled", [True, False])
def test_the_cycle_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        graph = api.load(LESSON)
        assert gc.isenabled() == enabled
        with pytest.raises(api.InputError):
            api.plan(graph, devices=0)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
