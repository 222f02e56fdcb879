"""MindSpore's own answers, recorded from versions 1.5 and 2.10."""

import copy
import json
from pathlib import Path

import pytest
import yaml

from autoshard_cli.cli.main import run

FILES = sorted((Path(__file__).parent.parent / "data" / "mindspore").glob("*.yaml"))
CASES = [case for file in FILES for case in yaml.load(file.read_bytes(), yaml.CSafeLoader)]
LOCAL = ("Slice", "Reshape", "RealDiv")


@pytest.fixture
def ask(tmp_path):
    def command(name, case, graph=None):
        (tmp_path / "graph.json").write_text(json.dumps(graph or case["graph"]))
        where = ["--devices", case["devices"], "--rank", case.get("rank", 0), "-o", tmp_path / "out.json"]
        code = run([name, *map(str, [tmp_path / "graph.json", *case["args"], *where])])
        return code, json.loads((tmp_path / "out.json").read_text()) if code == 0 else None

    return command


def as_recorded(plan, name):
    op = next(each for each in plan["ops"] if each["name"] == name)
    reads = {use["tensor"] for use in op["inputs"]}
    collectives = [step for step in plan["comm"] if step["kind"] not in LOCAL]
    found = dict(op)
    for side in ("input", "output"):
        for field in ("map", "slice"):
            found[f"{side}_{field}s"] = [use[field] for use in op[f"{side}s"]]
    for key, role in (("mirror", "mirror"), ("optimizer_shard", "optimizer")):
        own = [step for step in collectives if step["role"] == role and step["tensor"] in reads]
        found[key] = {step["tensor"]: plan["groups"][step["group"]] for step in own}
    found["forward"] = [
        {"kind": step["kind"], "reduce": step["reduce"], "rank_list": plan["groups"][step["group"]]}
        for step in collectives
        if (step["role"], step["op"]) == ("forward", name)
    ]
    found["stored_slices"] = {
        each["name"]: each["stored_slice"] for each in plan["parameters"] if each["name"] in reads
    }
    return found


def is_search(case):
    return "--search" in case["args"] and all("strategy" in op for op in case["expect"]["ops"].values())


def same_strategies(case, plan):
    return all(as_recorded(plan, name)["strategy"] == op["strategy"] for name, op in case["expect"]["ops"].items())


def check_layouts(case, plan):
    reshapes = {op["name"] for op in case["graph"]["ops"] if op["type"] == "Reshape"}
    moves = [step for step in plan["comm"] if step["role"] == "redistribution" and step["kind"] not in LOCAL]
    for name, expected in case["expect"]["ops"].items():
        found = as_recorded(plan, name)
        wanted = {key: value for key, value in expected.items() if key != "redistribution"}
        assert {key: found[key] for key in wanted} == wanted
        for tensor, kinds in expected.get("redistribution", {}).items():
            ours = [s for s in moves if (s["op"], s["tensor"]) == (name, tensor) or s["op"] in reshapes & {tensor}]
            theirs = [kind for kind in kinds if kind not in LOCAL]
            assert bool(theirs) <= len(ours) <= len(theirs)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case, ask):
    code, plan = ask("plan", case)
    error = case["expect"].get("error")
    if error and not (error.startswith("unsupported") and code == 0):
        assert code == 2
        return
    assert code == 0
    if not error and not is_search(case):
        check_layouts(case, plan)
    elif not error and not same_strategies(case, plan):
        pinned = copy.deepcopy(case["graph"])
        for op in pinned["ops"]:
            op.update(case["expect"]["ops"].get(op["name"], {}))
        assert plan["cost"]["objective"] <= ask("plan", case, pinned)[1]["cost"]["objective"] * (1 + 1e-9)
    if "cross_batch" not in json.dumps(case["graph"]) and "loss_repeated_mean=false" not in case["args"]:
        assert ask("verify", case)[0] == 0


def test_the_exact_search_nearly_always_makes_the_very_same_choice(ask):
    cases = [case for case in CASES if case["id"].startswith("dp-")]
    assert len(cases) == 23
    different = [case["id"] for case in cases if not same_strategies(case, ask("plan", case)[1])]
    assert len(different) <= 3, different
