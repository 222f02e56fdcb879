"""Peak memory against what Megatron-LM's allocator recorded. The benchmark replays every run."""

import pytest

from autoshard_cli import api
from tests.benchmarks.megatron_memory import DATA, GIB, ci_memory, ci_rows, simumax_peak, simumax_runs


@pytest.mark.parametrize(
    "case",
    [
        "gpt3_7b_tp4_pp1_memory_speed",
        "gpt3_15b_8t_release_sm_gb200",
        "gpt3_mcore_te_tp2_pp2_cross_entropy_loss_fusion",
        "mixtral_8x7b_tp1pp4ep8vpp8_release",
    ],
)
def test_its_own_tests(case):
    row = [row for row in ci_rows() if row["case"] == case][-1]
    assert sum(ci_memory(row).values()) / GIB == pytest.approx(row["peak_gib"], rel=0.03)


@pytest.mark.parametrize(
    "name", ["llama3-405b-4-layers dp=4,pp=2 seq=4096", "llama3-70b-12-layers tp=2,cp=4 seq=32768"]
)
def test_simumax(name):
    run = simumax_runs()[name]
    assert simumax_peak(run) / GIB == pytest.approx(run["measured"]["peak_allocated_gib"], rel=0.03)


def test_a_run_with_experts_that_ran_on_80_gb_cards_fits():
    graph = api.load(DATA / "models/qwen3-30b-a3b.json", dims={"batch": 128, "seq": 8192})
    how = {"recipe": "dp=8,pp=2,ep=8", "zero": 1, "microbatch": 1, "recompute": "none", "interleave": 1}
    assert api.plan(graph, devices=16, target="megatron", memory="none", **how).cost.memory_bytes < 79 * GIB


def test_float32_attention_keeps_its_scores():
    """Transformer Engine has no fused attention in float32, so a layer keeps heads * seq * seq shares."""

    def activations(precision):
        graph = api.load(DATA / "models/llama3-8b.json", dims={"batch": 1, "seq": 4096, "layers": 2})
        plan = api.plan(graph, devices=1, target="megatron", memory="none", recompute="none", precision=precision)
        return plan.cost.stages[0].memory["activations"]

    assert activations("fp32") > 2 * 32 * 4096**2 * 4 > activations("bf16-mixed")


def test_room_for_a_routers_imbalance_is_stated_and_can_be_taken_away(tmp_path):
    (tmp_path / "balanced.yaml").write_text("device: h100-sxm\ntuning: {routing_imbalance: 0}\n")
    graph = api.load(DATA / "models/qwen3-30b-a3b.json", dims={"batch": 8, "seq": 4096, "layers": 2})
    how = {"devices": 8, "target": "megatron", "recipe": "dp=8,ep=8", "zero": 1, "recompute": "none"}
    usual, balanced = (api.plan(graph, topology=each, **how) for each in ("h100-sxm", tmp_path / "balanced.yaml"))
    assert usual.cost.memory_bytes > balanced.cost.memory_bytes
    assert [any("routing_imbalance" in note for note in plan.model.notes) for plan in (usual, balanced)] == [
        True,
        False,
    ]
