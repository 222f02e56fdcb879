"""The search over recipes against every one of its plans, each costed by the evaluator alone."""

import itertools
import random

import numpy as np
import pytest

from autoshard_cli.plan.options import Options
from autoshard_cli.planner.recipes import AdmittedRecipes, Recipes
from autoshard_cli.planner.request import Request, workload_of
from autoshard_cli.planner.schedules import Schedules
from autoshard_cli.planner.setup import Setup
from autoshard_cli.readers.topology_file import read_topology
from autoshard_cli.search.drafts import Setting
from autoshard_cli.search.pipeline_table import figures_of
from autoshard_cli.search.recipes import RecipeSearch
from autoshard_cli.search.sieve import Sieve
from autoshard_cli.search.solution import Solution
from autoshard_cli.sharding.recipe import layout_of
from autoshard_cli.sharding.storage import Storage
from tests.families import TEXT_CONFIGS
from tests.graphs import load

LLAMA = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 4}
LLAMA |= {"num_key_value_heads": 2, "num_hidden_layers": 4, "vocab_size": 4096, "max_position_embeddings": 4096}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_hidden_layers": 2}


def searched(graph, devices, target, options):
    request = Request.of(workload_of(graph, read_topology(None, devices), options), target)
    setup = Setup(request)
    return setup, AdmittedRecipes(Recipes(request), Schedules(request, setup.timed))


def every_setting(space, has_experts):
    for stages, passes in space.schedules():
        table = space.table(stages)
        for grid in space.expert_grids(stages)[: None if has_experts else 1] if table else ():
            listed = space.recipes(stages, grid.sp, grid.tp)
            for dense in (each for each in listed if each.dp in space.replicas(stages, passes)):
                degrees, replicas = dense._replace(ep=grid.ep, etp=grid.etp), dense.dp * dense.cp
                sizes = [
                    n for n in range(2, replicas) if replicas % n == 0 and n * dense.tp % (grid.ep * grid.etp) == 0
                ]
                storages = [Storage.of(zero, degrees.recipe(size)) for zero in (1, 2, 3) for size in sizes]
                for storage in [*space.storages(stages), *storages]:
                    rows = [row for row in table.rows if row.partition.schedule(passes).is_valid]
                    if space.admits(degrees, storage):
                        yield from (Setting(degrees, storage, passes, *row) for row in rows)


def outcome_and_bounds(context, space, setting):
    degrees, storage, passes, partition, amount = setting
    layout, table = layout_of(degrees, context.analysis.structure.head_groups), space.table(degrees.pp)
    problem = context.problem(layout, context.devices // degrees.pp, passes, storage)
    plan = Solution.of(layout, problem, context.evaluator(partition, amount), [0] * len(problem.domains))
    seconds, memory = table.bounds(figures_of(context.cost_graph.least_by_kind(plan.values)), passes)
    row = table.rows.index((partition, amount))
    return plan.with_memory(space.stage_memory(setting)).outcome, seconds[row], memory[row]


@pytest.mark.parametrize(
    ("config", "target"),
    [(LLAMA, "megatron"), (MIXTRAL, "megatron"), (LLAMA, "torch"), (MIXTRAL, "torch"), (LLAMA, "torchtitan")],
)
def test_the_fastest_and_the_smallest_recipe_under_any_limit(config, target):
    setup, space = searched(load(config, batch=4), 4, target, Options())
    context, outcomes = setup.timed, []
    for setting in filter(space.admits_plan, every_setting(space, config is MIXTRAL)):
        outcome, seconds, memory = outcome_and_bounds(context, space, setting)
        outcomes.append(outcome)
        assert 0.9 * outcome.seconds < seconds <= outcome.seconds * (1 + 1e-9)
        assert memory <= outcome.memory * (1 + 1e-9)

    least, roomy = min(each.memory for each in outcomes), min(outcomes, key=lambda each: each.seconds).memory
    assert RecipeSearch(setup.timed_recipes, space, 0).smallest().outcome.memory == least
    for share in (0, 0.1, 0.3, 0.6, 1):
        limit = least + share * (roomy - least)
        best = min(each.seconds for each in outcomes if each.memory <= limit)
        assert RecipeSearch(setup.timed_recipes, space, limit).fastest().outcome.seconds == pytest.approx(
            best, rel=1e-9
        )


@pytest.mark.parametrize("config", TEXT_CONFIGS, ids=lambda config: config["model_type"])
def test_the_bound_on_memory_is_below_the_count_of_transformers_layers_in_every_family(config):
    """Activations outweigh these small weights: the norms' at the short length, and the masks at the long one."""
    draw = random.Random(0)
    for seq, target in itertools.product((8, 256), ("torch", "deepspeed")):
        graph = load(config | {"max_position_embeddings": 256, "n_positions": 256}, batch=512, seq=seq)
        matrices = [name for name in graph.parameters if len(graph.tensors[name].shape) > 1]
        options = draw.choice([{}, {"lora": 2}, {"freeze": matrices}, {"settings": {"compile": target == "torch"}}])
        setup, space = searched(graph, 2, target, Options.model_validate(options))
        context = setup.timed
        settings = list(every_setting(space, bool(context.analysis.experts.factors)))
        for setting in filter(space.admits_plan, draw.sample(settings, min(len(settings), 4))):
            outcome, _, memory = outcome_and_bounds(context, space, setting)
            assert memory <= outcome.memory * (1 + 1e-9), (target, options, setting)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "nemotron_h", "qwen3_next"])
def test_the_bound_on_memory_has_the_unfused_scores_and_the_scans_float32_copies(family):
    """Or else thousands of recipes that are far too large are each costed whole."""
    config = next(each for each in TEXT_CONFIGS if each["model_type"] == family)
    options = Options.model_validate({"pipeline": 1, "recompute": "none"})
    setup, space = searched(load(config | {"max_position_embeddings": 256}, batch=8, seq=256), 1, "torch", options)
    setting = next(filter(space.admits_plan, every_setting(space, has_experts=False)))
    outcome, _, memory = outcome_and_bounds(setup.timed, space, setting)
    assert 0.5 * outcome.memory < memory <= outcome.memory


@pytest.mark.parametrize("devices", [6, 12])
def test_the_smallest_recipe_may_shard_over_few_devices_since_fsdp_pads_rows(devices):
    config = MIXTRAL | {"num_local_experts": 2, "num_hidden_layers": 1, "vocab_size": 64}
    setup, space = searched(load(config, batch=devices, seq=8), devices, "torch", Options(pipeline=1))
    settings = filter(space.admits_plan, every_setting(space, has_experts=True))
    least = min(outcome_and_bounds(setup.timed, space, each)[0].memory for each in settings)
    assert RecipeSearch(setup.timed_recipes, space, 0).smallest().outcome.memory == least


WIDE = MIXTRAL | {"num_attention_heads": 16, "num_key_value_heads": 4, "num_hidden_layers": 1}


def finished_drafts(config, devices=8, batch=8, **options):
    options = Options.model_validate({"pipeline": 1, "zero": 1, "recompute": "none"} | options)
    request = Request.of(workload_of(load(config, batch=batch), read_topology(None, devices), options), "any")
    setup = Setup(request)
    space = AdmittedRecipes(Recipes(request), Schedules(request, setup.timed), must_run=False)
    sieve, drafts = Sieve(setup.timed_recipes, space, np.inf, by_memory=False), []
    while sieve.lowest < np.inf:
        drafts += sieve.advance()
    for draft in drafts:
        problem = setup.timed.problem(layout_of(draft.degrees, 4), devices, draft.passes, draft.storage)
        yield (
            draft,
            Solution.of(None, problem, setup.timed.evaluator(*space.table(1).rows[0]), [0] * len(problem.domains)),
        )


@pytest.mark.parametrize("vocabulary", [4096, 4098])
def test_no_bound_is_above_its_recipe_however_the_experts_split_its_axes(vocabulary):
    """Half of `tp=4` divides the second vocabulary, and half of it the heads that `cp=2` leaves."""
    for draft, plan in finished_drafts(WIDE | {"vocab_size": vocabulary}, settings={"grad_accumulation_step": 1}):
        true = figures_of(plan.problem.cost_graph.least_by_kind(plan.values))
        assert (draft.figures() <= true * (1 + 1e-9))[:, :5].all(), (
            draft.degrees
        )  # the rest count only where they are used
        assert draft.bound <= plan.outcome.seconds * (1 + 1e-9), draft.degrees


@pytest.mark.parametrize(("experts", "batch"), [(8, 6), (6, 8)])
def test_no_bound_is_above_a_recipe_whose_experts_have_other_primes_than_its_tp_and_cp(experts, batch):
    config = WIDE | {"num_local_experts": experts, "intermediate_size": 3072, "max_position_embeddings": 3072}
    drafts = list(finished_drafts(config, 12, batch, settings={"grad_accumulation_step": 1, "context": "ring"}))
    assert any(draft.degrees.etp == 3 and draft.degrees.tp == 4 for draft, _ in drafts)
    assert [draft.degrees for draft, plan in drafts if draft.bound > plan.outcome.seconds * (1 + 1e-9)] == []


def test_a_pinned_input_leaves_the_bounds_on_the_rest_tight():
    """Or else every recipe is costed whole, which takes minutes on a large model."""
    for draft, plan in finished_drafts(WIDE, recipe={"dp": 2, "tp": 4, "ep": 4}, settings={"full_batch": True}):
        assert 0.85 * plan.outcome.seconds < draft.bound <= plan.outcome.seconds * (1 + 1e-9)
