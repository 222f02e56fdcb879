import re

import pytest

from autoshard_cli import api
from autoshard_cli.readers.topology_file import read_topology
from autoshard_cli.readers.units import parse_size
from tests.graphs import CONFIGS, LLAMA, ROOT, document, load, matmul, mlp, named, op, steps

SAMPLES = ROOT / "samples"


def llama(**dims):
    return api.load(LLAMA, dims=dims)


@pytest.mark.parametrize("devices", [3, 6, 7, 24])
@pytest.mark.parametrize("sample", ["mlp", "wide-and-deep", "llama3-8b"])
def test_any_device_count_is_no_worse_than_the_baselines(sample, devices):
    plan = api.plan(api.load(SAMPLES / f"{sample}.yaml"), devices=devices)
    assert plan.cost.memory_bytes <= plan.cost.memory_limit
    assert plan.cost.lower_bound <= plan.cost.objective
    assert all(plan.cost.step_seconds <= each.step_seconds * (1 + 1e-9) for each in plan.baselines if each.fits)
    assert sum(plan.cost.time.values()) == pytest.approx(plan.cost.step_seconds)
    assert max(sum(stage.memory.values()) for stage in plan.cost.stages) == pytest.approx(plan.cost.memory_bytes, abs=5)
    assert sample != "llama3-8b" or plan.cost.mfu > 0.2


def test_no_head_is_cut_in_two_when_devices_outnumber_key_value_heads():
    plan = api.plan(llama(kv_heads=4, batch=1, layers=4), devices=8, recipe="tp=8")
    queries, keys, _ = named(plan, "layers.0.attention").inputs
    assert (queries.slice, keys.slice) == ([1, 4, 4096, 128], [1, 1, 4096, 128])


def test_the_search_finds_tensor_and_sequence_parallelism_when_the_batch_cannot_be_cut():
    plan = api.plan(llama(batch=1, layers=4), devices=4, pipeline=1, zero=0)
    cuts = {name: named(plan, f"layers.1.{name}").strategy for name in ("mlp_norm", "up_proj", "down_proj")}
    assert cuts == {"mlp_norm": [[1, 4, 1], [1]], "up_proj": [[1, 1, 1], [4, 1]], "down_proj": [[1, 1, 4], [1, 4]]}
    in_layer = [step.kind for step in steps(plan, "redistribution") if step.op.startswith("layers.1.")]
    assert in_layer == ["AllGather", "ReduceScatter"] * 2


def test_a_tight_limit_brings_in_full_sharding():
    plan = api.plan(llama(), devices=8, memory="42GiB", search="data-parallel", recompute="none")
    assert {parameter.zero for parameter in plan.parameters} > {3}
    assert plan.cost.step_seconds < next(each for each in plan.baselines if each.name == "FSDP").step_seconds


def test_the_least_memory_that_is_named_does_fit():
    graph = llama(layers=4)
    with pytest.raises(api.NoPlanFitsError, match="optimizer") as refusal:
        api.plan(graph, devices=4, memory="1GiB")
    assert api.plan(graph, devices=4, memory=refusal.value.least).cost.memory_bytes <= refusal.value.least


@pytest.mark.parametrize("topology", ["h100-sxm", str(ROOT / "configs" / "custom-device.yaml")])
def test_the_allocators_headroom_is_never_spent_unasked(topology):
    capacity = read_topology(topology, 1).device.memory

    def plan(share, **options):
        graph = document({"x": [1, 1024]}, {"w": [1024, int(share * capacity) // 4096]}, op("y", "MatMul", "x", "w"))
        return api.plan(load(graph), devices=1, topology=topology, phase="inference", **options)

    assert plan(0.85).cost.memory_limit == int(0.9 * capacity)
    with pytest.raises(api.NoPlanFitsError, match="leaves some to the allocator") as refusal:
        plan(0.95)
    named = parse_size(re.search(r"--memory (\S+)\)", str(refusal.value))[1])
    assert refusal.value.least <= named < 1.01 * refusal.value.least
    assert plan(0.95, memory=refusal.value.least).cost.memory_bytes == refusal.value.least


def test_the_same_input_gives_the_same_bytes_and_the_rank_changes_only_groups():
    first, again, other = (api.plan(llama(layers=3), devices=16, rank=rank) for rank in (0, 0, 13))
    assert api.to_json(first) == api.to_json(again)
    assert (first.ops, first.cost) == (other.ops, other.cost)


@pytest.mark.parametrize("recipe", ["dp=16", "dp=4,tp=4", "dp=2,tp=2,pp=4", "dp=4,cp=2,tp=2", "tp=16"])
def test_no_recipe_beats_the_search(recipe):
    graph = llama(layers=8, batch=16)
    by_hand, searched = api.plan(graph, devices=16, recipe=recipe), api.plan(graph, devices=16)
    assert str(by_hand.recipe) == ",".join(sorted(recipe.split(","), key=lambda part: "dtpce".index(part[0])))
    best_recipe = next(each for each in searched.baselines if each.name == "best recipe")
    assert searched.cost.step_seconds <= best_recipe.step_seconds <= by_hand.cost.step_seconds * (1 + 1e-3)


@pytest.mark.parametrize("mesh", ["8", "2x4", "4x2"])
def test_no_single_mesh_beats_the_search(mesh):
    graph = llama(layers=4)
    free, narrowed = (api.plan(graph, devices=8, target="any", mesh=each).cost for each in (None, mesh))
    assert free.lower_bound <= narrowed.objective


def test_a_pipeline_of_equal_stages_has_the_textbook_bubble():
    graph = load(mlp([4096] * 65, batch=4096) | {"outputs": ["act63"]})
    for interleave in (1, 2):
        time = api.plan(graph, devices=4, recipe="pp=4", microbatch=256, interleave=interleave).cost.time
        assert time["bubble"] / time["compute"] == pytest.approx((4 - 1) / (16 * interleave), rel=0.05)


def test_the_stage_with_the_head_gets_fewer_layers():
    plan = api.plan(llama(), devices=4, pipeline=4, interleave=1, memory="none")
    layers = [sum(each.type == "Attention" and each.stage == stage for each in plan.ops) for stage in range(4)]
    assert layers[-1] < 32 / 4


@pytest.mark.parametrize(("devices", "batch"), [(48, 48), (64, 64), (96, 96)])
def test_mixtral_fits_under_a_binding_limit(devices, batch):
    graph = api.load(CONFIGS / "mixtral-8x7b.json", dims={"batch": batch})
    plan = api.plan(graph, devices=devices, memory="30GiB")
    assert plan.cost.memory_bytes <= 30 * 2**30
    assert not next(each for each in plan.baselines if each.name == "data parallel").fits


def test_a_batch_norm_is_never_microbatched():
    ops = op("h", "MatMul", "x", "w"), op("y", "BatchNorm", "h", "g", "g", "g", "g")
    graph = load(document({"x": [64, 4]}, {"w": [4, 6], "g": [6]}, *ops, loss="y"))
    with pytest.raises(api.InputError, match="would change the result: operator 'y' mixes samples"):
        api.plan(graph, devices=2, microbatch=4)


def test_a_reshape_follows_pins_that_share_no_mesh():
    pins = op("p", "ReLU", "x", strategy=[[2, 12]]), op("a", "ReLU", "p", strategy=[[3, 8]])
    rest = op("r", "Reshape", "a", shape=[24, 1, 24]), op("b", "ReLU", "r", strategy=[[3, 1, 8]])
    graph = load(document({"x": [24, 24]}, {}, *pins, *rest))
    plan = api.plan(graph, devices=24, mesh="2x12")
    assert [(step.op, step.kind) for step in plan.comm] == [("a", "AllGather"), ("a", "Slice")]
    assert api.verify(graph, plan).passed


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (matmul([[3, 1], [1, 1]]), {}, "a cut of 3 does not divide dimension 0"),
        (matmul([[2, 2], [4, 1]]), {}, "cuts 'k' in 2 and in 4"),
        (matmul([[16, 1], [1, 1]]), {}, "needs 16 devices, but has 8"),
        (matmul(), {"mesh": "2x2"}, "--mesh holds 4 devices, not 8"),
        (matmul(), {"recipe": "dp=2,tp=2"}, "takes 4 devices, not 8"),
        (matmul(), {"recipe": "dp=8,ep=2"}, "has no experts"),
        (matmul(), {"pipeline": 3}, "3 pipeline stages do not divide 8 devices"),
        (matmul(), {"pipeline": 2}, "too few"),
        (matmul(), {"microbatch": 7}, "no schedule divides the batch of 64"),
        (matmul(), {"rank": 8}, "--rank 8 is not among the 8 devices"),
        (matmul(), {"zero": 2, "optimizer_shard": True}, "takes the place of --zero"),
    ],
)
def test_impossible_requests_name_their_cause(graph, options, message):
    with pytest.raises(api.InputError, match=message):
        api.plan(load(graph), devices=8, **options)


@pytest.mark.parametrize("more", [{}, {"microbatch": 512}, {"target": "any"}])
def test_a_pipeline_that_is_asked_for_is_kept_though_data_parallelism_is_faster(more):
    graph = load(mlp([1024] * 5, 4096))
    plan = api.plan(graph, devices=4, pipeline=2, **more)
    assert api.plan(graph, devices=4, search="data-parallel").cost.step_seconds < plan.cost.step_seconds
    assert plan.schedule.stages == 2
    assert all(plan.cost.step_seconds <= each.step_seconds for each in plan.baselines if each.fits)


@pytest.mark.parametrize("others", [[], [op("y", "MatMul", "x", "w")]])
def test_a_result_may_be_a_constant(others):
    graph = load(document({"x": [8, 8]}, {"w": [8, 8]}, op("r", "Range", start=0, limit=8, delta=1), *others))
    assert api.verify(graph, api.plan(graph, devices=4)).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "megatron", "search": "data-parallel"}, "--recipe dp=4"),
        ({"set": {"grad_accumulation_step": 3}}, "grad_accumulation_step=3 does not divide the batch of 8"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused(options, message):
    with pytest.raises(api.InputError, match=message):
        api.plan(llama(layers=2), devices=4, **options)


def test_selective_recomputation_says_when_it_has_nothing_to_redo():
    assert "no attention" in api.plan(load(mlp([8, 8])), devices=2, recompute="selective").space


def test_the_least_memory_lowers_the_peak_of_every_layer():
    graph = load(mlp([2048] * 13, 4096))
    with pytest.raises(api.NoPlanFitsError) as refusal:
        api.plan(graph, devices=8, memory="1MiB", target="any")
    by_hand = api.plan(graph, devices=8, target="any", recipe="tp=8", microbatch=1, recompute="full")
    assert refusal.value.least <= by_hand.cost.memory_bytes


@pytest.mark.parametrize("zero", [1, 2])
def test_stages_add_up_a_tied_gradient_before_they_publish_the_weight(zero):
    ops = [op("a", "MatMul", "x", "w", stage=0), op("b", "MatMul", "a", "w", stage=1)]
    graph = load(document({"x": [8, 8]}, {"w": [8, 8]}, *ops))
    plan = api.plan(graph, devices=4, zero=zero, search="data-parallel")
    kinds = [step.kind for step in plan.comm if step.tensor == "w"]
    assert kinds == ["AllReduce", *["ReduceScatter", "AllGather"] * 2]
    assert api.verify(graph, plan).passed


def pinned_to_stages(*stages):
    names = ["x", *(f"y{at}" for at in range(len(stages)))]
    ops = [op(names[at + 1], "MatMul", names[at], f"w{at}", stage=stage) for at, stage in enumerate(stages)]
    return load(document({"x": [8, 8]}, {f"w{at}": [8, 8] for at in range(len(stages))}, *ops))


@pytest.mark.parametrize("options", [{"pipeline": 1}, {"mesh": "2"}, {"recipe": "dp=2"}])
def test_a_plan_of_one_stage_opens_again_though_the_graph_pins_two(options, tmp_path):
    graph, path = pinned_to_stages(0, 1), tmp_path / "plan.json"
    plan = api.plan(graph, devices=2, **options)
    path.write_text(api.to_json(plan))
    assert api.plan(graph, plan=path).cost.step_seconds == pytest.approx(plan.cost.step_seconds)


def test_stage_layers_must_agree_with_the_pins():
    graph = pinned_to_stages(0, 0, 1)
    assert [each.stage for each in api.plan(graph, devices=2, set={"stage_layers": "2,1"}).ops] == [0, 0, 1]
    with pytest.raises(api.InputError, match="'y1' is pinned to stage 0, but stage_layers puts it on stage 1"):
        api.plan(graph, devices=2, set={"stage_layers": "1,2"})


@pytest.mark.parametrize("options", [{"recipe": "dp=4,tp=4"}, {"mesh": "4x4"}, {"mesh": "2x4", "pipeline": 2}])
def test_a_shape_for_another_device_count_names_that_count(options):
    with pytest.raises(api.InputError, match="Give --devices 16"):
        api.plan(load(mlp([64] * 3)), devices=12, **options)
