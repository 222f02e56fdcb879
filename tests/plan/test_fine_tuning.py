"""Adapters, frozen and quantised weights, optimizers and offloading, against counts worked by hand."""

import json
import re

import pytest

from autoshard_cli import api
from autoshard_cli.cli.main import run
from autoshard_cli.figures import duration, size
from tests.graphs import CONFIGS as FILES
from tests.graphs import document, load, op
from tests.plan.test_targets import CONFIGS

FIXED = {"target": "any", "recompute": "none", "set": {"grad_accumulation_step": 1}}
H, FFN, KV, VOCAB, LAYERS = 256, 512, 64, 1000, 4
LINEAR = LAYERS * (2 * H * H + 2 * H * KV + 3 * H * FFN)
REST = 2 * VOCAB * H + (2 * LAYERS + 1) * H


def plan_of(kind="llama", devices=1, **options):
    graph = load(CONFIGS[kind], batch=4)
    return graph, api.plan(graph, devices=devices, **FIXED | {"recipe": f"dp={devices}"} | options)


def memory(plan):
    return plan.cost.stages[0].memory


def test_lora_on_llama_3_8b_trains_as_many_parameters_as_peft_reports():
    graph = api.load(FILES / "llama-3-8b.json", dims={"batch": 1})
    model = api.plan(graph, devices=1, recipe="dp=1", lora=16, **FIXED).model
    assert (model.parameters, model.total_parameters) == (41_943_040, 8_030_261_248)


@pytest.mark.parametrize(
    ("kind", "recipe", "targets"),
    [
        ("llama", "dp=2,tp=2", None),
        ("llama", "dp=2,pp=2", "q_proj,v_proj"),
        ("gpt2", "dp=2,tp=2", None),
        ("mixtral", "dp=4,ep=2", None),
    ],
)
def test_adapters_verify_and_leave_the_layout_as_it_was(kind, recipe, targets):
    graph, plan = plan_of(kind, 4, recipe=recipe, zero=3, lora=4, lora_targets=targets or [], quantize="nf4")
    assert all((".lora_" in each.name) == each.trainable for each in plan.parameters)
    full = {each.name: each.slice for each in plan_of(kind, 4, recipe=recipe)[1].parameters}
    assert {each.name: each.slice for each in plan.parameters if not each.trainable} == full
    assert api.verify(graph, plan).passed


def test_frozen_layers_have_no_state_and_no_backward():
    plan = plan_of(freeze=["embed_tokens", "layers.[01]"])[1]
    trained = LINEAR // 2 + REST - VOCAB * H - 4 * H
    assert (plan.model.parameters, memory(plan)["optimizer"]) == (trained, 12 * trained)
    assert not any(op.backward_seconds or op.saved_bytes for op in plan.ops if ".layers.1." in op.name)
    assert plan.cost.mfu < 1


@pytest.mark.parametrize(("quantize", "bits"), [("nf4", 4.127), ("int8", 8), ("fp8", 8)])
def test_quantised_weights(quantize, bits):
    plan = plan_of(lora=1, lora_targets="q_proj", quantize=quantize)[1]
    assert memory(plan)["weights"] == pytest.approx(LINEAR * bits / 8 + 2 * (REST + LAYERS * 2 * H), rel=1e-3)
    assert plan.cost.step_seconds > plan_of(lora=1, lora_targets="q_proj")[1].cost.step_seconds


@pytest.mark.parametrize(
    ("optimizer", "state"),
    [
        ("sgd", 4 * (LINEAR + REST)),
        ("muon", 4 * LINEAR + 8 * REST),
        ("adamw-8bit", 2.03 * (LINEAR + REST)),
        ("adafactor", 0.03 * LINEAR),
    ],
)
def test_optimizer_state(optimizer, state):
    master = 4 * (LINEAR + REST)
    assert memory(plan_of(optimizer=optimizer)[1])["optimizer"] == pytest.approx(master + state, rel=5e-3)


def test_adapters_sit_on_the_checkpoint_as_it_is_stored():
    graph = load(CONFIGS["llama"] | {"quantization_config": {"quant_method": "fp8"}}, batch=4)
    asked = ({}, {"lora": 1}, {"lora": 1, "quantize": "none"})
    weights = [memory(api.plan(graph, devices=1, recipe="dp=1", **FIXED | each))["weights"] for each in asked]
    assert (weights[0], weights[2] - weights[1]) == (2 * (LINEAR + REST), LINEAR)


def test_offloading_trades_memory_for_time():
    plans = [plan_of(devices=2, zero=3, offload=each)[1] for each in ("none", "optimizer", "parameters")]
    assert [(memory(plan)["optimizer"] > 0, memory(plan)["weights"] > 0) for plan in plans] == [(1, 1), (0, 1), (0, 0)]
    assert plans[0].cost.step_seconds < plans[1].cost.step_seconds < plans[2].cost.step_seconds
    # As in DeepSpeed's estimator: a master weight, two moments and a gradient, in float32.
    assert [plan.cost.host_memory_bytes for plan in plans[:2]] == [None, 16 * plans[1].model.parameters]


def test_auto_offloads_only_where_nothing_fits_otherwise():
    needs = plan_of()[1].cost.memory_bytes
    chosen = [plan_of(offload="auto", memory=limit)[1].origin.options.offload for limit in (needs, needs - 1)]
    assert chosen == ["none", "optimizer"]


def test_a_saved_plan_keeps_its_adapters(tmp_path):
    model, saved = str(FILES / "gpt2.json"), str(tmp_path / "plan.json")
    options = ["--devices=2", "--dim=layers=2,seq=32,batch=2", "--target=any", "--recipe=dp=2", "--lora=2"]
    assert run(["plan", model, *options, "--precision=fp32", "--offload=auto", "-o", saved]) == 0
    assert run(["verify", model, "--dim=layers=2", "--plan", saved]) == 0
    assert run(["check", model, "--dim=layers=2", "--plan", saved, "--against", saved]) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora": 8, "lora_targets": "qproj"}, "Did you mean 'q_proj'"),
        ({"lora_targets": "q_proj"}, "needs --lora"),
        ({"freeze": "layers.7"}, "matches no parameter"),
        ({"freeze": "*"}, "nothing to train"),
        ({"quantize": "nf4"}, "frozen linear modules"),
        ({"offload": "parameters", "zero": 1}, "cannot go with --zero 1"),
        ({"lora": 8, "target": "megatron"}, "Megatron-LM cannot express --lora"),
    ],
)
def test_mistakes_are_named(options, cause):
    with pytest.raises(api.InputError, match=cause):
        plan_of(**options)


def test_when_nothing_fits_each_change_that_is_listed_does(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama"] | {"max_position_embeddings": 2048}))
    given = ["plan", str(tmp_path), "--target=any", "--dim=batch=4", "--microbatch=1", "--pipeline=1"]
    with pytest.raises(api.NoPlanFitsError) as refusal:
        api.plan(api.load(tmp_path, dims={"batch": 4}), devices=1, target="any", microbatch=1, memory=1)
    given += ["--devices=1", f"--memory={refusal.value.least - 1}"]
    assert run(given) == 1
    rows = re.findall(r"^    (--.*?)  +(.*B), (.*s) a step", capsys.readouterr().err, re.MULTILINE)
    expected = ["--devices 2", "--dim seq=1024", "--optimizer adamw-8bit", "--offload optimizer", "--lora 16"]
    assert [flags for flags, _, _ in rows] == expected
    for flags, memory_text, seconds_text in rows:
        assert run([*given, *flags.split(), "--format=json"]) == 0
        cost = json.loads(capsys.readouterr().out)["cost"]
        assert (size(cost["memory_bytes"]), duration(cost["step_seconds"])) == (memory_text, seconds_text)


def test_a_product_with_the_graphs_own_rule_takes_an_adapter():
    rules = {"Project": {"rule": "m k+, k+ n -> m n", "flops": 2, "like": "MatMul"}}
    graph = load(document({"x": [8, 16]}, {"w": [16, 32]}, op("up", "Project", "x", "w"), rules=rules))
    plan = api.plan(graph, devices=2, lora=4, target="any")
    assert plan.model.parameters == 4 * 16 + 4 * 32
    assert api.verify(graph, plan).passed
