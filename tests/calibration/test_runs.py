"""Runs timed on a cluster whose constants are known, and files as spreadsheets save them."""

import json

import pytest

from autoshard_cli import api
from autoshard_cli.calibration.constants import constants_of, with_values
from autoshard_cli.calibration.fit import fit
from autoshard_cli.calibration.observations import of_run
from autoshard_cli.calibration.runs_file import read_runs
from autoshard_cli.cli.main import run
from autoshard_cli.errors import InputError
from autoshard_cli.readers.topology_file import read_topology
from tests.graphs import ROOT

CONFIG = {"model_type": "llama", "num_hidden_layers": 4}
TRUE = """device: h100-sxm
levels: [{size: 8, bandwidth: 450 GB/s, latency: 4 us}, {size: auto, bandwidth: 15 GB/s, latency: 20 us}]
tuning: {matmul_efficiency: 0.5, collective_seconds: 18 us}
"""
KNOWN = [
    ("dp=16", 1, 3),
    ("dp=16", 2, 1),
    ("dp=2,tp=8", 4, 1),
    ("tp=16", 8, 0),
    ("dp=4,pp=4", 1, 1),
    ("dp=4,tp=4", 2, 3),
]
UNSEEN = [("dp=8,tp=2", 1, 3), ("dp=4,tp=2,pp=2", 2, 1), ("dp=16", 4, 3)]


def seconds(folder, topology, recipe, microbatch, zero):
    graph = api.load(folder / "config.json", dims={"batch": 64, "seq": 2048})
    fixed = {"recipe": recipe, "microbatch": microbatch, "zero": zero, "interleave": 1, "recompute": "none"}
    return api.plan(graph, devices=16, topology=topology, target="megatron", **fixed).cost.step_seconds


def test_six_runs_predict_others_despite_an_outlier(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "true.yaml").write_text(TRUE)
    times = [seconds(tmp_path, tmp_path / "true.yaml", *row) for row in KNOWN]
    rows = [f'config.json,megatron,"{r}",64,2048,{m},{z},1,none' for r, m, z in KNOWN]
    lines = [f"{row},{time}" for row, time in zip(rows, times, strict=True)] + [f"{rows[1]},{3 * times[1]}"]
    header = "model,target,recipe,batch,seq,microbatch,zero,interleave,recompute,step_seconds"
    (tmp_path / "runs.csv").write_text("\n".join([header, *lines]))
    fitted = tmp_path / "fitted.yaml"
    assert run(["calibrate", "--runs", str(tmp_path / "runs.csv"), "-o", str(fitted), "--format=json"]) == 0
    measurements = json.loads(capsys.readouterr().out)["measurements"]
    assert [each["source"].rpartition(":")[2] for each in measurements if not each["explained"]] == ["8"]
    for row in UNSEEN:
        assert seconds(tmp_path, fitted, *row) == pytest.approx(
            seconds(tmp_path, tmp_path / "true.yaml", *row), rel=0.05
        )
    assert seconds(tmp_path, fitted, *KNOWN[0]) == pytest.approx(measurements[0]["after"], rel=1e-4)


def test_what_the_runs_do_not_touch_stays_as_it_was(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "runs.csv").write_text("model,target,recipe,batch,step_seconds\nconfig.json,any,dp=1,1,0.2\n")
    for source in ("h100-sxm", str(ROOT / "configs" / "custom-device.yaml")):
        options = ["--topology", source, "--runs", str(tmp_path / "runs.csv"), "-o", str(tmp_path / "fitted.yaml")]
        assert run(["calibrate", *options]) == 0
        before, after = (read_topology(each, 16) for each in (source, str(tmp_path / "fitted.yaml")))
        for old, new in zip(before.levels, after.levels, strict=True):
            assert (new.size, new.bandwidth, new.latency) == pytest.approx((old.size, old.bandwidth, old.latency))
        assert (after.device.memory, after.device.flops) == (before.device.memory, before.device.flops)


def test_a_run_that_was_out_of_memory_no_longer_fits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 16}))
    graph, fixed = api.load(tmp_path, dims={"batch": 1, "seq": 1024}), {"target": "any", "recipe": "dp=1"}
    assert api.plan(graph, devices=1, recompute="none", **fixed).cost.memory_bytes > 0.72 * 79.2 * 2**30
    (tmp_path / "runs.csv").write_text(
        "model,target,recipe,batch,seq,recompute,peak_memory\n.,any,dp=1,1,1024,none,OOM"
    )
    assert run(["calibrate", "--runs", str(tmp_path / "runs.csv"), "-o", str(tmp_path / "fitted.yaml")]) == 0
    with pytest.raises(api.NoPlanFitsError):
        api.plan(graph, devices=1, recompute="none", topology=tmp_path / "fitted.yaml", **fixed)


CLEAN = 'model,recipe,batch,set,step_seconds,peak_memory\nm.json,"dp=4,tp=2",64,tp_overlap=false,1.25,67.5 GiB\n'


def parsed(tmp_path, text):
    (tmp_path / "runs.csv").write_bytes(text.encode())
    return [(r.model, r.arguments, r.step_seconds, r.peak_memory) for r in read_runs(tmp_path / "runs.csv")]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Runs of March\n\n" + CLEAN + ",,,,,\n\n# more to come\n",
        "sep=;\nmodel;recipe;batch;set;step_seconds;peak_memory\nm.json;dp=4,tp=2;64;tp_overlap=false;1,25;67,5 GiB\n",
        "Model\tRecipe\tBatch\tSet\tStep Seconds\tpeak-memory\n"
        "m.json\tdp=4,tp=2\t64.0\ttp_overlap=FALSE\t1250 ms\t67.5GiB",
    ],
)
def test_a_file_as_it_is_saved_gives_the_clean_files_runs(tmp_path, text):
    assert parsed(tmp_path, text) == parsed(tmp_path, CLEAN)
    assert parsed(tmp_path, text)[0][2:] == (1.25, int(67.5 * 2**30))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            "step_seconds",
            "step_second",
            "runs.csv:1: error: unknown column 'step_second'\n  Did you mean 'step_seconds'",
        ),
        ('"dp=4,tp=2"', "dp=4,tp=2", "runs.csv:2: error: the row has more cells"),
        ("1.25", '"1,250"', "decimal comma or thousands"),
        (" GiB", "", "has no unit"),
        ("1.25,67.5 GiB", ",", "no measurement"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=cause):
        parsed(tmp_path, CLEAN.replace(old, new))


def test_one_run_across_nodes_teaches_what_a_slow_network_costs_the_others():
    """Measured: with `tp=16` over two nodes, the time goes by the ring's steps and not by its bytes."""
    rows = [row for row in read_runs(ROOT / "tests/data/runs/sweep-h100.csv") if row.note == "nanotron-8b 16"]
    known = [of_run(rows[at], read_topology("h100-sxm", 16)) for at in (0, 6, 13)]
    unseen = of_run(rows[14], known[0].topology)
    values = fit(known, constants_of(unseen.topology, [each.habits for each in known]))
    for each in (*known, unseen):
        assert each.predict(with_values(each.topology, values)) == pytest.approx(each.seconds, rel=0.15)  # "explained"


@pytest.mark.parametrize(("layers", "balances"), [([3, 1], True), ([2, 2], False)])
def test_runs_tell_whether_their_stages_were_balanced(tmp_path, capsys, layers, balances):
    """The head is as slow as two layers."""
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": 100_096}))
    graph = api.load(tmp_path, dims={"batch": 64, "seq": 2048})

    def step(recipe, **more):
        fixed = {"recipe": recipe, "microbatch": 1, "zero": 1, "interleave": 1, "recompute": "none"}
        return api.plan(graph, devices=4, target="megatron", **fixed, **more).cost.step_seconds

    piped = step("dp=2,pp=2", set={"stage_layers": layers})
    header = "model,target,batch,seq,microbatch,zero,interleave,recompute,recipe,step_seconds\n"
    times = {"dp=4": step("dp=4"), "dp=2,pp=2": piped}
    rows = [f'.,megatron,64,2048,1,1,1,none,"{recipe}",{time}\n' for recipe, time in times.items()]
    (tmp_path / "runs.csv").write_text(header + "".join(rows))
    assert run(["calibrate", "--runs", str(tmp_path / "runs.csv"), "-o", str(tmp_path / "fitted.yaml")]) == 0
    assert ("balances_stages" in capsys.readouterr().out) == balances
    assert step("dp=2,pp=2", topology=tmp_path / "fitted.yaml") == pytest.approx(piped, rel=0.01)
