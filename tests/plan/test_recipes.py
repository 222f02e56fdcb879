"""A recipe's one layout, against the collectives and sizes that the literature gives for it."""

from collections import Counter

import pytest
from msgspec.structs import replace

from autoshard_cli import api
from autoshard_cli.cost.channels import MOVE, PARAMETER
from autoshard_cli.graph.model import Parameter
from autoshard_cli.plan.options import Options, Recipe
from autoshard_cli.planner.request import Request, workload_of
from autoshard_cli.planner.saved import adopt
from autoshard_cli.planner.setup import Setup
from autoshard_cli.readers.topology_file import read_topology
from autoshard_cli.sharding.recipe import Degrees, layout_of
from autoshard_cli.sharding.site import Site
from autoshard_cli.sharding.storage import Storage
from tests.graphs import ROOT, document, load, op
from tests.plan.test_targets import CONFIGS

B, S, H = 8, 128, 256
FIXED = {"target": "any", "zero": 0, "recompute": "none", "set": {"grad_accumulation_step": 1}}


def plan_of(kind, recipe, config=None, **options):
    graph = load(CONFIGS[kind] | (config or {}), batch=B)
    degrees = dict(pair.split("=") for pair in recipe.split(","))
    devices = 1
    for name in ("dp", "tp", "pp", "cp"):
        devices *= int(degrees.get(name, 1))
    return graph, api.plan(graph, devices=devices, recipe=recipe, **FIXED | options)


def traffic(plan, layer=1):
    steps = [step for step in plan.comm if f"layers.{layer}." in step.op and step.group]
    return Counter((step.kind, step.bytes) for step in steps if step.role in ("forward", "redistribution"))


def test_tensor_parallelism_has_the_collectives_of_korthikanti_et_al():
    whole = 2 * B * S * H
    assert traffic(plan_of("llama", "tp=2")[1]) == {("AllGather", whole): 2, ("ReduceScatter", whole): 2}
    assert traffic(plan_of("llama", "tp=2,sp=0")[1]) == {("AllReduce", whole): 2}


def test_context_parallelism_passes_keys_and_values_or_moves_onto_the_heads():
    keys, queries = 2 * B * S * 2 * 32, 2 * B * S * H
    ring, heads = (plan_of("llama", "cp=2", set=FIXED["set"] | {"context": way})[1] for way in ("ring", "heads"))
    assert traffic(ring) == {("AllGather", keys): 2}
    assert traffic(heads) == {("AllToAll", queries // 2): 2, ("AllToAll", keys // 2): 2}


def test_causal_attention_is_shared_evenly_over_cp():
    def attention(recipe):
        plan = plan_of("llama", recipe, {"max_position_embeddings": 4096}, set=FIXED["set"] | {"context": "ring"})[1]
        return next(each for each in plan.ops if each.type == "Attention").forward_seconds

    assert attention("cp=4") == pytest.approx(attention("dp=4"), rel=0.15)


@pytest.mark.parametrize(
    ("recipe", "experts", "width"),
    [
        ("dp=2,tp=2,ep=4", 1, 512),
        ("dp=2,tp=2,ep=2,etp=2", 2, 256),
        ("dp=2,cp=2,tp=2,ep=4,etp=2", 1, 256),
        ("tp=2", 4, 512),
    ],
)
def test_experts_lie_on_a_grid_of_their_own(recipe, experts, width):
    graph, plan = plan_of("mixtral", recipe)
    down = next(each for each in plan.parameters if each.name.endswith("experts.down_proj"))
    assert down.slice == [experts, H, width]
    assert all(each.repeated_calc == 1 for each in plan.ops if ".experts." in each.name)
    assert api.verify(graph, plan).passed


def test_attention_with_a_mask_is_no_layer_of_experts():
    inputs = {"x": [4, 2, 8, 4], "mask": {"shape": [4, 1, 8, 8], "dtype": "bool"}}
    ops = op("q", "Dense", "x", "w"), op("mixed", "Attention", "q", "x", "x", "mask")
    with pytest.raises(api.InputError, match="no experts"):
        api.plan(load(document(inputs, {"w": [4, 4]}, *ops)), devices=4, recipe="dp=4,ep=2")


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_fsdp_shards_over_some_replicas_and_mirrors_across_the_rest(zero):
    graph, plan = plan_of("llama", "dp=8,fsdp=4", zero=zero)
    groups = {(step.kind, tuple(plan.groups[step.group])) for step in plan.comm if step.tensor == "lm_head.weight"}
    assert {("AllGather", (0, 1, 2, 3)), ("AllReduce", (0, 4))} <= groups
    assert plan.cost.stages[0].memory["optimizer"] == 12 * plan.model.parameters // 4
    assert api.verify(graph, plan).passed


@pytest.mark.parametrize("target", ["megatron", "torch", "torchtitan"])
def test_an_fsdp_group_holds_the_experts_once_too(target):
    """As Megatron-LM's optimizer instances and torchtitan's `dp_replicate` do."""
    experts = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    _, plan = plan_of("llama", "dp=8,ep=2,fsdp=4", experts | {"vocab_size": 1024}, zero=3, target=target)
    steps = [step for step in plan.comm if step.tensor.endswith("layers.1.mlp.experts.down_proj")]
    assert {(step.kind, *plan.groups[step.group]) for step in steps} == {("AllGather", 0, 2), ("AllReduce", 0, 4)}
    state = 12 if target == "megatron" else 8  # PyTorch's master copy counts among the weights
    assert plan.cost.stages[0].memory["optimizer"] == pytest.approx(state * plan.model.parameters / 4, rel=0.01)


def test_a_baseline_does_not_take_the_experts_groups_from_the_recipe():
    (row,) = plan_of("mixtral", "dp=8,ep=2,fsdp=4", zero=3)[1].baselines
    assert row.memory_bytes == plan_of("mixtral", "dp=8,fsdp=4", zero=3)[1].cost.memory_bytes


def test_an_fsdp_group_that_cannot_hold_all_the_experts_is_refused():
    with pytest.raises(api.InputError, match=r"ep \* etp=4 does not divide fsdp \* tp \(2\)"):
        plan_of("mixtral", "dp=8,ep=4,fsdp=2", zero=3)


@pytest.mark.parametrize("options", [{"zero": 3}, {"zero": 1, "precision": "fp8-mixed"}])
def test_a_saved_plan_whose_experts_have_one_shard_keeps_its_memory(options):
    graph, plan = plan_of("mixtral", "dp=4,ep=4", target="megatron", **options)
    assert adopt(graph, read_topology(None, 4), plan).cost.memory_bytes == plan.cost.memory_bytes


def test_a_layer_is_not_a_repeat_period():
    graph = load({"model_type": "gemma3_text", "num_hidden_layers": 26}, batch=2, seq=64)
    plan = api.plan(graph, devices=2, target="any", recipe="pp=2", recompute="full")
    attentions = [each for each in plan.ops if each.type == "Attention"]
    assert Counter(each.stage for each in attentions) == {0: 13, 1: 13}
    assert plan.schedule.recomputed_layers == sum(each.recomputed for each in attentions) == 26


def test_stages_take_the_layers_that_they_are_given():
    plan = plan_of("llama", "pp=2", set={"stage_layers": "3,1", "recompute_layers": 2}, recompute="full")[1]
    attentions = [(each.stage, each.recomputed) for each in plan.ops if each.type == "Attention"]
    assert attentions == [(0, True), (0, True), (0, False), (1, True)]


def test_a_frozen_weight_that_passes_gradients_on_is_gathered_again():
    graph = load(CONFIGS["llama"], batch=B)
    frozen = {name: Parameter(trainable=".layers.2." in name) for name in graph.parameters}
    plan = api.plan(replace(graph, parameters=frozen, reread=None), devices=2, recipe="dp=2", **FIXED | {"zero": 3})
    again = {step.tensor: step.gather_again for step in plan.comm if step.role == "optimizer"}
    assert [again[f"model.layers.{layer}.mlp.up_proj.weight"] for layer in range(4)] == [False, False, True, True]


def test_utilisation_counts_only_the_arithmetic_that_the_model_needs():
    seq, window, layers, width = 4096, 512, 4, 32
    config = CONFIGS["llama"] | {"model_type": "mistral", "sliding_window": window}
    plan = api.plan(load(config, batch=1, seq=seq), devices=1, target="megatron", memory="none")
    weights = layers * (2 * H * H + 2 * H * 2 * width + 3 * H * 512) + 1000 * H  # without the padded vocabulary
    scores = sum(min(position + 0.5, window) for position in range(seq))
    flops = 6 * seq * weights + 12 * layers * H * scores
    assert plan.model.padded == {"vocabulary": 1024}
    assert plan.cost.mfu * plan.cost.step_seconds * 989e12 == pytest.approx(flops, rel=2e-3)


def test_the_data_parallel_baseline_ignores_pins():
    graph = api.load(ROOT / "samples" / "lesson.yaml")
    unpinned = replace(graph, ops=tuple(replace(each, strategy=None) for each in graph.ops))
    real = api.plan(unpinned, devices=8, recipe="dp=8", **FIXED)
    (baseline,) = api.plan(graph, devices=8).baselines
    assert (baseline.step_seconds, baseline.memory_bytes) == (real.cost.step_seconds, real.cost.memory_bytes)


class TestPrecision:
    def test_fp8_is_mixed(self):
        graph = load(CONFIGS["llama"] | {"hidden_size": 4096, "intermediate_size": 14336}, batch=8, seq=4096)
        bf16, fp8 = (
            api.plan(graph, devices=1, memory="none", precision=p, **FIXED) for p in ("bf16-mixed", "fp8-mixed")
        )
        faster = {
            old.name for old, new in zip(bf16.ops, fp8.ops, strict=True) if new.forward_seconds < old.forward_seconds
        }
        assert {name.rpartition(".")[2] for name in faster} <= {
            f"{x}_proj" for x in ("q", "k", "v", "o", "gate", "up", "down")
        }
        assert "model.layers.0.mlp.up_proj" in faster
        assert {each.dtype for each in fp8.parameters} == {"bfloat16"}

    def test_the_float8_type_means_that_in_training(self, tmp_path):
        graph = api.load(ROOT / "samples" / "mlp.yaml", dtype="fp8")
        plan = api.plan(graph, devices=2, **FIXED)
        assert (plan.configuration.precision, plan.parameters[0].dtype) == ("fp8-mixed", "bfloat16")
        assert api.verify(graph, plan).passed

    @pytest.mark.parametrize(("precision", "state"), [("bf16-mixed", 18), ("bf16-true", 8), ("fp32", 16)])
    def test_bytes_for_each_parameter(self, precision, state):
        plan = plan_of("llama", "dp=1", precision=precision)[1]
        assert sum(each.memory_bytes for each in plan.parameters) == state * plan.model.parameters

    def test_a_device_without_the_type(self):
        graph = load(CONFIGS["llama"])
        assert api.plan(graph, devices=1, topology="v100-sxm2", **FIXED).configuration.precision == "fp16-mixed"
        for topology, precision in (("v100-sxm2", "bf16-mixed"), ("a100-sxm-80gb", "fp8-mixed")):
            with pytest.raises(api.InputError, match="has no"):
                api.plan(graph, devices=1, topology=topology, precision=precision)


@pytest.mark.parametrize("target", ["megatron", "torch", "torchtitan"])
@pytest.mark.parametrize(("experts", "ep", "cp"), [(8, 8, 3), (6, 3, 4), (6, 6, 4)])
def test_the_experts_are_costed_on_the_same_ranks_whatever_cuts_the_sequence(target, experts, ep, cp):
    """Megatron-LM's `RankGenerator` of the experts, like the two others' sparse mesh, knows nothing of `cp`."""
    config = CONFIGS["mixtral"] | {"num_local_experts": experts, "num_attention_heads": 12, "num_key_value_heads": 12}
    graph = load(config | {"head_dim": 64}, batch=24, seq=4608)

    def among_experts(cp):
        options = Options(recipe=Recipe(dp=24 // cp, cp=cp, ep=ep), zero=3)
        request = Request.of(workload_of(graph, read_topology(None, 24), options), target)
        context, layout = Setup(request).timed, layout_of(Degrees(24 // cp, cp=cp, ep=ep, context="ring"), 12)
        problem, variables = context.problem(layout, 24, 1, Storage(3)), context.cost_graph.variables
        sites = [[variables[each] for each in term.scope] for term in context.cost_graph.terms]
        is_expert = [all(site.expert is not None for site in each if isinstance(site, Site)) for each in sites]
        return problem.values([0] * len(variables))[is_expert][:, MOVE + PARAMETER].sum(0)

    assert among_experts(1).all()
    assert among_experts(cp) == pytest.approx(among_experts(1), rel=1e-9)
