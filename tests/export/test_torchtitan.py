"""What torchtitan is offered and refused. tests/frameworks runs the export."""

import ast

import pytest

from autoshard_cli import api
from autoshard_cli.errors import InputError
from autoshard_cli.frameworks.torchtitan.model_limits import titan_model
from autoshard_cli.plan.options import Recipe
from tests.export.exporting import exported
from tests.families import PUBLISHED
from tests.graphs import load, mlp

LLAMA = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8}
LLAMA |= {"num_key_value_heads": 2, "num_hidden_layers": 4, "vocab_size": 1024}
EXPERTS = LLAMA | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
DEEPSEEK_V2 = LLAMA | {"model_type": "deepseek_v2", "num_key_value_heads": 8, "num_experts_per_tok": 2}


def constants(text):
    statements = (each for each in ast.parse(text).body if isinstance(each, ast.Assign))
    return {each.targets[0].id: each.value for each in statements}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (LLAMA | {"model_type": "gemma"}, "the model type 'gemma'"),
        (LLAMA | {"attention_bias": True}, "qkv_bias=True"),
        (LLAMA | {"mlp_bias": True}, "MLP has bias=True"),
        (LLAMA | {"hidden_act": "gelu"}, "activation=gelu"),
        (LLAMA | {"attention_dropout": 0.1}, "dropout=0.1"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "head=classes"),
        (LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rotary scaling is linear"),
        (LLAMA | {"model_type": "mistral", "sliding_window": 64}, "window"),
        (EXPERTS | {"rope_scaling": YARN}, "rotary scaling is yarn"),
        (EXPERTS | {"output_router_logits": True}, "load-balancing loss"),
        (DEEPSEEK_V2 | {"rope_scaling": YARN}, "YaRN scales"),
        (DEEPSEEK_V2 | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}, "best two"),
        (mlp([64] * 3), "config.json"),
    ],
)
def test_a_model_that_it_would_build_otherwise_is_refused_by_name(config, named):
    graph = load(config, seq=128) if "model_type" in config else load(config)
    with pytest.raises(InputError, match=f"torchtitan cannot build .*{named}"):
        api.plan(graph, devices=2, target="torchtitan")


def test_it_builds_the_released_models_of_its_families():
    chosen = [each for each in PUBLISHED.values() if each["model_type"] in ("kimi_k2", "gpt_oss")]
    assert len(chosen) >= 2
    for config in chosen:
        assert not isinstance(stack := titan_model(load(config, layers=4)), str), stack


@pytest.mark.parametrize(
    ("config", "options", "named"),
    [
        (LLAMA, {"recipe": "dp=2,tp=4"}, "2 key-value heads"),
        (LLAMA, {"recipe": "dp=2,cp=4"}, "blocks of 128"),
        (LLAMA, {"recipe": "dp=4,cp=2", "zero": 0}, "ZeRO 0 with cp"),
        (LLAMA, {"recipe": "dp=4,pp=2", "zero": 3}, "ZeRO 3 in a pipeline"),
        (LLAMA, {"recipe": "dp=8", "zero": 2, "microbatch": 1}, "ZeRO 2 with several microbatches"),
        (LLAMA, {"recipe": "dp=8,fsdp=4", "microbatch": 1}, "mirrored weights"),
        (LLAMA | {"tie_word_embeddings": True}, {"pipeline": 2}, "head is its embedding"),
        (LLAMA, {"recipe": "dp=4,tp=2,sp=0", "set": {"tp_overlap": True}}, "tp_overlap with sp=0"),
        (LLAMA, {"recompute": "selective"}, "selective"),
        (LLAMA, {"precision": "fp16-mixed"}, "fp16-mixed"),
        (LLAMA, {"lora": 8, "lora_targets": "q_proj,v_proj"}, "k_proj"),
        (EXPERTS, {"recipe": "dp=4,tp=2"}, "give an ep"),
        (EXPERTS, {"precision": "fp8-mixed"}, "fp8-mixed with experts"),
    ],
)
def test_a_layout_that_it_would_run_otherwise_is_refused_by_name(config, options, named):
    with pytest.raises(InputError, match=named):
        api.plan(load(config, batch=32, seq=256), devices=8, target="torchtitan", **options)


def test_a_pipeline_takes_a_replica_s_samples_as_one_local_batch():
    graph, recipe = load(LLAMA, batch=32, seq=256), Recipe(dp=2, tp=2, pp=2)
    plan, text = exported("torchtitan", graph, 8, recipe=recipe, microbatch=2, interleave=2)
    training, parallelism, chunks = (
        ast.literal_eval(constants(text)[x]) for x in ("TRAINING", "PARALLELISM", "CHUNKS")
    )
    assert (training["global_batch_size"], training["local_batch_size"]) == (32, 16)
    assert parallelism["pipeline_parallel_microbatch_size"] == 2
    assert parallelism["pipeline_parallel_schedule"] == "Interleaved1F1B"
    assert chunks == (1, 1, 1, 1) == tuple(plan.configuration.layers)
