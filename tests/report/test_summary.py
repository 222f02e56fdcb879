import re

import pytest
from rich.cells import cell_len

from autoshard_cli import api, figures
from autoshard_cli.plan.options import Recipe
from autoshard_cli.plan.schema import Alternative
from autoshard_cli.report.phrases import layout_text, levels_text, recipe_text
from autoshard_cli.report.summary import summary
from autoshard_cli.report.terminal import render_terminal
from tests.graphs import CONFIGS, load, mlp
from tests.search.narrowing import recommender_of

COMMAND = (
    "autoshard export models/llama/config.json --devices 16384 --dim batch=2048,seq=8192 --to megatron -o flags.sh"
)
OTHERS = ["torch", "torchtitan", "deepspeed", "jax", "mindspore"]


def answer(plan, width=200):
    return render_terminal([summary(plan, COMMAND)], width)


def test_the_answer_names_every_choice(pipelined):
    pipelined.model.padded, pipelined.target = {"vocabulary": 50304}, "megatron"
    facts = dict(re.findall(r"^(\w+(?: time)?)  +(.*)$", answer(pipelined), re.MULTILINE))
    assert facts["Framework"] == "Megatron-LM (--target megatron)"
    assert facts["Layout"] == "data 16 x tensor 2 x pipeline 2 (dp=16,tp=2,pp=2)"
    assert facts["Batch"] == "4,096 samples, in 4 microbatches of 64 per replica"
    assert facts["Settings"] == "ZeRO 1, no recomputation, bf16-mixed"
    assert facts["Padding"] == "vocabulary to 50,304"
    assert f"of {figures.size(pipelined.cost.memory_limit)}" in facts["Memory"]
    assert "assumed h100-sxm" in facts["Hardware"]


def test_hardware_that_the_user_named_is_not_called_assumed(pipelined):
    pipelined.hardware.topology = pipelined.hardware.device = "rtx-4090"
    assert "Hardware   rtx-4090 (" in answer(pipelined)


@pytest.mark.parametrize("width", [80, 100])
def test_the_longest_answer_fits_one_screen(pipelined, width):
    recipe = Recipe(dp=128, tp=8, pp=16, cp=2, ep=64, etp=2, fsdp=16, sp=0)
    pipelined.configuration.recipe, pipelined.schedule.interleave = recipe, 4
    pipelined.model.notes = ["something was assumed about this model " * 3] * 9
    pipelined.model.padded = {"vocabulary": 50304}
    pipelined.cost.step_seconds_range, pipelined.cost.unchecked = (0.123, 0.456), ["such a device", "so many devices"]
    pipelined.model.opaque = [op.name for op in pipelined.ops]
    pipelined.alternatives = [Alternative(target=name, reason=f"{name} has no such thing " * 20) for name in OTHERS]
    lines = answer(pipelined, width).splitlines()
    assert sum(max(1, -(-cell_len(line) // width)) for line in lines) <= 24
    assert [line for line in lines if cell_len(line) > width] == [f"  {COMMAND}"]
    assert all(any(line.startswith(name) for line in lines) for name in OTHERS)
    assert str(recipe) in "".join(lines)


def test_fine_tuning_is_among_the_settings(pipelined):
    asked = {"lora": 16, "quantize": "nf4", "optimizer": "adamw-8bit", "offload": "optimizer"}
    pipelined.origin.options = pipelined.origin.options.model_copy(update=asked)
    assert re.search("LoRA of rank 16, .* trained, .* nf4, adamw-8bit, optimizer in host memory", answer(pipelined))


def test_other_frameworks_are_listed_fastest_first(pipelined):
    seconds = pipelined.cost.step_seconds
    pipelined.alternatives = [
        Alternative(target="deepspeed", reason="it runs no pipeline"),
        Alternative(target="jax", step_seconds=2 * seconds, memory_bytes=2**30),
        Alternative(target="torch", step_seconds=1.03 * seconds, memory_bytes=2**31),
    ]
    assert re.search(r"torch .*\(\+3%\) +2.00 GiB.*\njax .*\(\+100%\).*\ndeepspeed +it runs no", answer(pipelined))


def test_a_plan_that_no_framework_runs_says_so(pipelined):
    pipelined.target, pipelined.alternatives = "any", [Alternative(target="jax", reason="it cannot")]
    assert "no framework runs this" in answer(pipelined)


def test_a_mesh_without_names_gets_those_of_its_dimensions(pipelined):
    pipelined.configuration, pipelined.schedule.axes = None, []
    assert re.fullmatch("batch 16 x (ffn|hidden) 2 x pipeline 2", layout_text(pipelined))


def test_phrases():
    assert recipe_text(Recipe(dp=16, pp=4, ep=8)) == "data 16 x pipeline 4, experts over 8"
    assert levels_text([("node", 8), ("rack", 1), ("cluster", 8)]) == "8 devices per node, 8 racks per cluster"
    seconds = [0.4463, 3.04, 0.9996, 9.96, 1234, 0.00001234]
    assert list(map(figures.rough_duration, seconds)) == ["450 ms", "3.0 s", "1.0 s", "10 s", "1,200 s", "12 us"]


def test_the_answer_says_what_padding_adds():
    graph = api.load(CONFIGS / "gpt2.json", dims={"batch": 1})
    plan = api.plan(graph, devices=1, target="megatron", recipe="dp=1")
    assert "vocabulary to 50,304, which adds 36.1k parameters (0.03%)" in answer(plan)  # 47 rows of 768


def test_the_answer_gives_the_zero_level_that_is_launched_even_without_replicas():
    graph = api.load(CONFIGS / "llama-3-8b.json", dims={"layers": 1, "batch": 1})
    assert "ZeRO 1," in answer(api.plan(graph, devices=2, recipe="tp=2", zero=1, target="megatron"))


def test_the_answer_says_where_a_pipeline_that_no_framework_runs_would_be_faster():
    graph = recommender_of([2_000_003] * 4, batch=65536, width=1024)
    launchable, unbound = (api.plan(graph, devices=10, topology="tpu-v5e", target=each) for each in ("auto", "any"))
    assert unbound.schedule.stages > 1 and unbound.cost.step_seconds < launchable.cost.step_seconds / 1.5
    assert "--target any searches them" in answer(launchable, width=600)
    assert "--target any" not in answer(api.plan(graph, devices=1, topology="tpu-v5e"), width=600)


def test_the_answer_says_where_a_pipeline_would_use_devices_that_repeat_work():
    graph = load(mlp([8192] * 4, batch=4096))
    launchable, piped = (api.plan(graph, devices=3, topology="tpu-v5p", pipeline=stages) for stages in ("auto", 3))
    assert piped.cost.step_seconds < launchable.cost.step_seconds / 1.5
    assert "Groups of 3 devices repeat the same work. A pipeline may" in answer(launchable, width=600)


@pytest.mark.parametrize("width", range(50, 101, 5))
def test_an_answer_is_cut_short_between_words(pipelined, width):
    words = ["uncomparable", "hardware", "misprediction", "of", "throughput"]
    pipelined.cost.unchecked = [" ".join(words * 30)]
    pipelined.alternatives = [Alternative(target=name, reason=" ".join([name, *words * 30])) for name in OTHERS]
    lines, whole = answer(pipelined, width).splitlines(), set(answer(pipelined, 9999).split())
    ends = [line.removesuffix("…").split()[-1] for line in lines if line.endswith("…")]
    assert len(ends) > len(OTHERS)
    assert set(ends) <= whole


def test_the_answer_says_when_every_microbatch_is_held_at_once(pipelined):
    assert "fill-drain" not in answer(pipelined)
    pipelined.schedule.order = "fill-drain"
    assert "per replica; all go forward before any goes back (fill-drain)" in answer(pipelined)


@pytest.mark.parametrize(("ratio", "said"), [(9.5, "(+850%)"), (1234, "(1,234x)")])
def test_a_far_slower_framework_is_given_as_a_factor(pipelined, ratio, said):
    pipelined.alternatives = [Alternative(target="jax", step_seconds=ratio * pipelined.cost.step_seconds)]
    assert said in answer(pipelined)
