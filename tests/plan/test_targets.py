"""Which framework a plan is for, and that it is then one which the framework's export writes."""

import json
from random import Random

import pytest

from autoshard_cli import api
from autoshard_cli.cli.main import run
from autoshard_cli.frameworks.registry import NAMES
from tests.graphs import ROOT, load, mlp, random_document

SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_hidden_layers": 4}
SMALL |= {"vocab_size": 1000, "max_position_embeddings": 128}
CONFIGS = {
    "llama": SMALL | {"model_type": "llama", "num_key_value_heads": 2},
    "mixtral": SMALL | {"model_type": "mixtral", "num_key_value_heads": 4, "num_local_experts": 4},
    "gpt2": {"model_type": "gpt2", "n_embd": 192, "n_head": 6, "n_layer": 2, "n_positions": 128, "vocab_size": 999},
}
OPTIONS = [
    *(f"--zero={level}" for level in range(4)),
    *(f"--recompute={mode}" for mode in ("none", "selective", "full")),
    *(f"--precision={name}" for name in ("bf16-true", "fp16-mixed", "fp8-mixed", "fp32")),
    *("--pipeline=2", "--microbatch=1", "--optimizer-shard", "--phase=inference", "--memory=96MiB"),
    *("--set=tp_overlap=false", "--set=fused_loss=true", "--set=gradients_mean=true", "--set=grad_dtype=bf16"),
]


@pytest.mark.parametrize("target", NAMES)
def test_whatever_a_target_saves_its_export_writes(target, tmp_path, capsys):
    written = 0
    for seed in range(14):
        draw = Random(f"{target} {seed}")
        kinds = ["graph"] * 3 + ["llama"] if target == "mindspore" else [*CONFIGS, "llama", "graph"]
        kind, devices = draw.choice(kinds), draw.choice([1, 2, 4, 4, 6, 8])
        model, saved = tmp_path / "model.json", tmp_path / "plan.json"
        model.write_text(json.dumps(CONFIGS.get(kind) or random_document(seed, 5)))
        sizes = [] if kind == "graph" else ["--dim=batch=24"]
        options = [f"--devices={devices}", *draw.sample(OPTIONS, draw.choice([0, 1, 1, 2]))]
        code = run(["plan", str(model), *sizes, *options, f"--target={target}", "-o", str(saved)])
        assert code in (0, 1, 2), (seed, capsys.readouterr().err)
        if code == 0:
            assert json.loads(saved.read_text())["target"] == target
            exported = run(["export", str(model), "--plan", str(saved), "--to", target, "-o", str(tmp_path / "out")])
            assert exported == 0, (seed, options, capsys.readouterr().err)
            written += 1
    assert written >= 3


def test_auto_takes_the_fastest_framework_and_lists_the_others():
    graph = load(CONFIGS["llama"], batch=16)
    plan = api.plan(graph, devices=4)
    assert {plan.target, *(row.target for row in plan.alternatives)} == set(NAMES)
    assert plan.ops == api.plan(graph, devices=4, target=plan.target).ops
    for row in plan.alternatives:
        assert (row.reason is None) != (row.step_seconds is None)
        if row.step_seconds:
            alone = api.plan(graph, devices=4, target=row.target).cost
            assert (row.step_seconds, row.memory_bytes) == (alone.step_seconds, alone.memory_bytes)
            assert row.step_seconds >= plan.cost.step_seconds


def test_what_no_framework_runs_is_planned_for_any_with_each_reason():
    plan = api.plan(load(mlp([256] * 5)), devices=4, pipeline=2, zero=2)
    assert plan.target == "any"
    assert [row.target for row in plan.alternatives if row.reason] == list(NAMES)


def test_a_tpu_gets_jax():
    assert api.plan(load(CONFIGS["llama"]), devices=4, topology="tpu-v5p").target == "jax"


def test_a_pin_or_a_heuristic_is_bound_to_no_framework():
    assert api.plan(api.load(ROOT / "samples" / "lesson.yaml"), devices=8).target == "any"
    assert api.plan(load(mlp([256] * 3)), devices=4, search="recursive").target == "any"


def test_one_recipe_costs_what_each_framework_makes_of_it():
    graph, fixed = load(CONFIGS["llama"], batch=8), {"devices": 4, "recipe": "dp=4", "zero": 3, "recompute": "none"}
    megatron, torch = (api.plan(graph, target=target, **fixed).cost for target in ("megatron", "torch"))
    assert megatron.step_seconds != torch.step_seconds
    assert megatron.memory_bytes != torch.memory_bytes


def test_a_plan_whose_layouts_were_edited_is_no_longer_its_recipe(tmp_path, capsys):
    model, saved = tmp_path / "model.json", tmp_path / "plan.json"
    model.write_text(json.dumps(CONFIGS["llama"]))
    assert run(["plan", str(model), "--devices=2", "--recipe=tp=2", "--target=megatron", "-o", str(saved)]) == 0
    plan = json.loads(saved.read_text())
    next(op for op in plan["ops"] if op["type"] == "SiLU")["factors"] = [None]
    saved.write_text(json.dumps(plan))
    assert run(["export", str(model), "--plan", str(saved), "--to=megatron"]) == 2
    assert "not a recipe" in capsys.readouterr().err


def test_a_plan_that_outgrows_the_limit_in_another_framework_says_so(tmp_path, capsys):
    model, saved = tmp_path / "model.json", tmp_path / "plan.json"
    model.write_text(json.dumps(CONFIGS["llama"]))
    assert run(["plan", str(model), "--devices=2", "--recipe=dp=2", "--target=megatron", "-o", str(saved)]) == 0
    assert run(["export", str(model), "--plan", str(saved), "--to=torch", "--memory=1KiB"]) == 1
    errors = capsys.readouterr().err
    assert "with the saved plan's layout and settings in PyTorch, no plan fits" in errors
    assert "Leave out --plan" in errors


@pytest.mark.parametrize("setting", ["epsilon=1e-320", "beta=1e308", "costmodel_alpha=1e308", "communi_bias=1e400"])
def test_a_setting_past_what_floats_hold_is_bad_input(setting):
    assert run(["plan", str(ROOT / "samples" / "mlp.yaml"), "--cost-model=bytes", "--set", setting]) == 2


@pytest.mark.parametrize(
    ("target", "written"),
    [("torch", "GRADIENT_DTYPE = torch.bfloat16"), ("deepspeed", '"communication_data_type": "bf16"')],
)
def test_gradients_that_are_costed_in_16_bits_travel_in_16_bits(target, written, tmp_path, capsys):
    (model := tmp_path / "model.json").write_text(json.dumps(CONFIGS["llama"]))
    export = ["export", str(model), "--devices=2", "--recipe=dp=2", f"--to={target}", "--set=gradient_fp32_sync=false"]
    assert run(export) == 0
    assert written in capsys.readouterr().out
    assert run([*export, "--set=grad_dtype=float32"]) == 2


def test_cp_does_not_move_onto_the_heads_without_all_to_all():
    settings = {"all_to_all": False, "context": "heads"}
    with pytest.raises(api.InputError, match="AllToAll"):
        api.plan(load(CONFIGS["llama"]), devices=2, target="torch", recipe="cp=2", set=settings)


def exported_for_another(folder, model, planned, target):
    saved = folder / "plan.json"
    assert run(["plan", *model, *planned.split(), "-o", str(saved)]) == 0
    return run(["export", *model, "--plan", str(saved), f"--to={target}", "-o", str(folder / "out")])


def test_one_framework_s_padding_does_not_reach_another(tmp_path):
    model = [str(ROOT / "samples" / "llama3-8b.yaml"), "--dim=layers=1,vocab=1002"]
    assert exported_for_another(tmp_path, model, "--devices=4 --recipe=tp=4 --target=megatron", "torch") == 0
    assert '"head.weight": Parameter((1002, 4096)' in (tmp_path / "out").read_text()


def test_adapters_do_not_change_the_layers_that_another_framework_recomputes(tmp_path):
    (model := tmp_path / "model.json").write_text(json.dumps(CONFIGS["llama"]))
    planned = "--devices=2 --recipe=dp=2 --zero=3 --lora=4 --set=recompute_layers=2 --target=torch"
    assert exported_for_another(tmp_path, [str(model)], planned, "torchtitan") == 0
    assert "RECOMPUTED_LAYERS = 2 " in (tmp_path / "out").read_text()


def test_layouts_that_outgrow_their_own_limit_in_another_framework_are_not_exported(tmp_path):
    (model := tmp_path / "model.json").write_text(json.dumps(mlp([256] * 3)))
    needed = api.plan(api.load(model), devices=1, target="jax").cost.memory_bytes
    assert api.plan(api.load(model), devices=1, target="torch", recompute="none").cost.memory_bytes > needed
    assert exported_for_another(tmp_path, [str(model)], f"--devices=1 --memory={needed} --target=jax", "torch") == 1


def test_a_framework_without_a_plan_points_to_the_command_that_names_its_least_memory():
    graph = load(mlp([1024] * 3, batch=64))
    with pytest.raises(api.NoPlanFitsError) as unbound:
        api.plan(graph, devices=2, target="any", memory=1)
    with pytest.raises(api.NoPlanFitsError) as in_torch:
        api.plan(graph, devices=2, target="torch", memory=unbound.value.least)
    assert in_torch.value.least > unbound.value.least
    rows = {row.target: row.reason for row in api.plan(graph, devices=2, memory=unbound.value.least).alternatives}
    assert rows["torch"] == "no plan fits; --target torch says what it needs"


@pytest.mark.parametrize("target", ["torch", "torchtitan"])
@pytest.mark.parametrize("stages", [{"pipeline": 4}, {"recipe": "pp=4"}])
@pytest.mark.parametrize("passes", [{"microbatch": 4}, {"settings": {"grad_accumulation_step": 2}}])
def test_a_schedule_that_divides_the_batch_is_refused_for_the_frameworks_reason(target, stages, passes):
    graph = load(CONFIGS["llama"], batch=8)
    assert api.plan(graph, devices=4, target="megatron", **stages, **passes).configuration.microbatches == 2
    with pytest.raises(api.InputError, match="4 stages with fewer microbatches"):
        api.plan(graph, devices=4, target=target, **stages, **passes)


def test_a_microbatch_that_leaves_only_refused_recipes_names_their_fault():
    graph, options = load(CONFIGS["llama"], batch=8), {"devices": 4, "pipeline": 1, "microbatch": 8}
    assert api.plan(graph, target="any", **options).configuration.microbatches == 1
    with pytest.raises(api.InputError, match="does not divide the 2 key-value heads"):
        api.plan(graph, target="torch", **options)
