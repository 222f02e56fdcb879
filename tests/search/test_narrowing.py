"""A few of the comparisons that tests/benchmarks/narrowing.py makes by the thousand."""

from math import prod

import pytest

from autoshard_cli import api
from tests.graphs import ROOT, load, mlp
from tests.search.narrowing import ALLOWED, comparisons, recommender_of


@pytest.mark.parametrize(
    ("kind", "seed", "target", "devices"),
    [
        ("dense", 1, "any", 3),
        ("convolutional", 0, "any", 6),
        ("recommender", 0, "any", 4),
        ("llama", 3, "megatron", 6),
        ("experts", 2, "megatron", 4),
    ],
)
def test_no_flag_finds_a_faster_plan_or_one_that_fits_where_none_did(kind, seed, target, devices):
    made = list(comparisons(kind, seed, target, 1, devices))
    assert len(made) == 3
    assert [each for each in made if not each.holds] == []


@pytest.mark.parametrize(("target", "chosen"), [("any", "any"), ("auto", "torch")])
def test_a_graph_with_no_layers_gets_a_pipeline_where_its_tables_do_not_divide(target, chosen):
    graph = recommender_of([1_000_003] * 5, batch=60, width=240)
    free = api.plan(graph, devices=5, target=target)
    assert (free.target, free.schedule.stages) == (chosen, 5)
    assert free.cost.step_seconds < 0.8 * api.plan(graph, devices=5, target=target, pipeline=1).cost.step_seconds


def test_an_imported_model_gets_a_pipeline_where_devices_would_repeat_work():
    graph = api.load(ROOT / "tests/data/models/mixtral_8x7b_2l.pt2")
    free, narrowed = api.plan(graph, devices=24), api.plan(graph, devices=24, pipeline=3)
    assert (free.target, free.schedule.stages) == ("torch", 3)
    assert free.cost.step_seconds <= ALLOWED * narrowed.cost.step_seconds


def test_a_tight_limit_gets_a_plan_near_the_best():
    graph = api.load(ROOT / "tests/data/configs/bert-base.json", dims={"batch": 2, "seq": 512}, dtype="float32")
    cost = api.plan(graph, devices=4, target="any", memory="520MiB", mesh="2x2", pipeline=1).cost
    assert cost.memory_bytes <= 520 * 2**20
    assert cost.objective <= ALLOWED * cost.lower_bound


def test_a_large_plan_gives_up_time_that_it_hardly_gains_for_memory():
    graph, options = load(mlp([2048] * 41, batch=65536)), {"devices": 4, "target": "any", "mesh": "4", "pipeline": 1}
    spared, mirrored = api.plan(graph, microbatch=2048, **options), api.plan(graph, microbatch=2048, zero=0, **options)
    assert spared.cost.gap <= 0.005
    assert spared.cost.memory_bytes < 0.9 * mirrored.cost.memory_bytes
    assert len({parameter.zero for parameter in spared.parameters}) == 1


@pytest.mark.parametrize("target", ["torch", "jax", "mindspore"])
def test_no_framework_beats_any(target):
    graph = load(mlp([960, 15360, 3840], batch=60))
    unbound, bound = (api.plan(graph, devices=8, target=each).cost.step_seconds for each in ("any", target))
    assert unbound <= bound * (1 + 1e-9)


def test_jax_cuts_each_operator_where_no_recipe_fits():
    graph = api.load(ROOT / "tests/data/configs/bert-base.json", dims={"batch": 2, "seq": 512}, dtype="float32")
    options = {"devices": 4, "target": "jax", "memory": "600MiB"}
    free, narrowed = api.plan(graph, **options), api.plan(graph, mesh="2x2", **options)
    assert free.configuration.recipe is None
    assert free.cost.step_seconds <= ALLOWED * narrowed.cost.step_seconds


def test_pytorch_takes_zero_3_only_for_rows_that_divide():
    graph, options = recommender_of([1001, 60_000], batch=60, width=240), {"devices": 6, "target": "torch"}
    with pytest.raises(api.NoPlanFitsError) as refusal:
        api.plan(graph, memory=1, **options)
    plan = api.plan(graph, memory=refusal.value.least, **options)
    assert all(
        each.zero < 3 or each.slice[0] * prod(each.shape) // prod(each.slice) % 6 == 0 for each in plan.parameters
    )


def test_a_search_that_is_near_its_end_is_not_stopped_short():
    graph = api.load(ROOT / "tests/data/configs/qwen3-235b.json", dims={"batch": 11520})
    assert api.plan(graph, devices=2880, target="any").cost.gap <= 0.005
