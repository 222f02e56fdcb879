import json

import pytest

from autoshard_cli.graph.model import Occasion
from autoshard_cli.graph.repeats import find_repeats
from autoshard_cli.ops.rule import Cut
from autoshard_cli.plan.origin import graph_digest
from autoshard_cli.readers.hugging_face.config import default_batch
from autoshard_cli.readers.hugging_face.families import FAMILIES
from autoshard_cli.readers.model import read_model
from tests.families import MULTIMODAL_CONFIGS, TEXT_CONFIGS, image_dims, model_type
from tests.readers.helpers import ROOT, contents, refusal

# Counted by PyTorch on the meta device.
PARAMETERS = {
    "llama-3-8b": 8_030_261_248,
    "llama-3-70b": 70_553_706_496,
    "llama-3.1-405b": 405_853_388_800,
    "gpt2": 124_439_808,
    "mixtral-8x7b": 46_702_792_704,
    "bert-base": 109_514_298,
}


def config(name):
    return json.loads((ROOT / f"tests/data/configs/{name}.json").read_text())


@pytest.fixture
def read(tmp_path):
    def read(config, **dims):
        (tmp_path / "config.json").write_text(json.dumps(config, indent=1))
        return read_model(str(tmp_path), dims, None)

    return read


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_counts(read, name):
    graph = read(config(name))
    assert graph.parameter_count == PARAMETERS[name]
    assert graph.tensors[graph.loss].shape == ()
    assert len(find_repeats(graph)[0].copies) == graph.dims["layers"]


@pytest.mark.parametrize(
    ("name", "seq", "flops"),  # of two layers and a batch of 32, by PyTorch's FlopCounterMode
    [
        ("llama-3-8b", 2048, 130_429_566_844_928),
        ("gpt2", 1024, 3_663_388_999_680),
        ("bert-base", 512, 1_302_834_708_480),
        ("mixtral-8x7b", 2048, 32_581_621_907_456 + 92_358_976_733_184),
    ],
)
def test_flops(read, name, seq, flops):
    assert read(config(name), layers=2, batch=32, seq=seq).forward_flops == pytest.approx(flops, rel=1e-6)


def test_old_spellings(read):
    new = config("llama-3-8b")
    old = {key: value for key, value in new.items() if key not in ("dtype", "rope_parameters", "head_dim")}
    old |= {"torch_dtype": "bfloat16", "rope_theta": 500000.0, "rope_scaling": None}
    assert contents(read(old, layers=1)) == contents(read(new, layers=1))


def test_defaults_are_stated(read):
    graph = read(config("gpt2"), batch=4)
    assert graph.tensors["input_ids"].shape == (4, 1024)
    assert graph.notes == ("assumed --dim seq=1024",)
    assert read(config("gpt2"), batch=4, seq=8).notes == ()


@pytest.mark.parametrize("said", [{}, {"dtype": "float32"}, {"torch_dtype": "float16"}, {"dtype": "auto"}])
def test_a_config_gives_bfloat16(read, said):
    assert read({"model_type": "llama"} | said, layers=1).tensors["lm_head"].dtype == "bfloat16"


@pytest.mark.parametrize(
    ("counts", "batch"),
    [([1], 64), ([8], 64), ([16], 64), ([6], 96), ([24], 96), ([96], 384), ([2048], 8192), ([8, 24, 64], 768)],
)
def test_the_default_batch_grows_with_the_devices(counts, batch):
    assert default_batch(counts) == batch


def test_the_graphs_of_stored_plans_are_unchanged(tmp_path):
    """The digests are those that the first release gives, and so is the block, which a plan stores."""
    for line in (ROOT / "tests/data/released_config_digests.jsonl").read_text().splitlines():
        case = json.loads(line)
        (tmp_path / "config.json").write_text(json.dumps(case["config"]))
        saved = Occasion(dims={name: size for name, size in case.items() if name == "routing_block"})
        assert graph_digest(read_model(str(tmp_path), case["dims"], case["dtype"], saved)) == case["digest"], case


def carried_from(graph, tensor, dim):
    """The dimension of each later tensor on which a cut of `dim` arrives with no communication."""
    reached = {tensor: dim}
    for op in graph.ops:
        majors = {
            dims[reached[name]][0] for name, dims in zip(op.inputs, op.rule.inputs, strict=True) if name in reached
        }
        for factor in (factor for factor in majors if op.rule.factors[factor].cut is Cut.FREE):
            for name, dims in zip(op.outputs, op.rule.outputs, strict=True):
                reached.update((name, at) for at, members in enumerate(dims) if members[:1] == (factor,))
    return reached


@pytest.mark.parametrize(
    ("model_type", "weight", "dim", "tensor", "arrives"),
    [
        ("llama", "model.layers.0.self_attn.k_proj.weight", 0, "model.layers.0.self_attn.merged", 2),
        ("qwen3", "model.layers.0.self_attn.q_proj.weight", 0, "model.layers.0.self_attn.merged", 2),
        ("gpt2", "transformer.h.0.attn.c_attn.weight", 2, "transformer.h.0.attn.merged", 2),
        ("gpt_neox", "gpt_neox.layers.0.attention.query_key_value.weight", 0, "gpt_neox.layers.0.attention.merged", 2),
        ("mixtral", "model.layers.0.mlp.experts.gate_up_proj", 2, "model.layers.0.mlp.experts.gated", 3),
        ("mixtral", "model.layers.0.mlp.experts.gate_up_proj", 0, "model.layers.0.mlp.experts.down", 1),
    ],
)
def test_a_cut_of_a_fused_weight_reaches_the_next_product(read, model_type, weight, dim, tensor, arrives):
    assert carried_from(read({"model_type": model_type}, layers=1), weight, dim)[tensor] == arrives


@pytest.mark.parametrize("small", TEXT_CONFIGS + MULTIMODAL_CONFIGS, ids=model_type)
def test_every_family_trains_all_that_it_runs(read, small):
    graph = read(small, seq=64, **image_dims(small))
    idle = set(graph.parameters) - graph.differentiated
    assert all(".vision_tower.head." in name or name == "cls.predictions.bias" for name in idle)


def test_every_family_has_a_small_config():
    assert set(map(model_type, TEXT_CONFIGS + MULTIMODAL_CONFIGS)) == FAMILIES.keys() - {"kimi_k2"}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"n_head": "many"}, "error: n_head: expected a whole number, found 'many'"),
        ({"n_head": 7}, "7 heads do not divide a hidden size of 768"),
        ({"activation_function": "x}, {y"}, "error: activation_function: expected 'silu'"),
        ({"add_cross_attention": True}, "config.json:3:25: error: add_cross_attention is True"),
        ({"architectures": ["GPT2ForQuestionAnswering"]}, "'GPT2ForQuestionAnswering' is not built in"),
        ({"model_type": "qwen2", "architectures": ["Qwen2ForRewardModel"]}, "'Qwen2ForRewardModel' is not built in"),
        ({"model_type": "llama", "architectures": ["LlamaBidirectionalModel"]}, "'LlamaBidirectionalModel' is not"),
        ({"per_layer_config": {"1": {"n_inner": 8}}}, "per_layer_config is {'1'"),
        ({"model_type": "qwen3_next", "is_causal": False}, "is_causal is False"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"model_type": "deepseek_v3", "n_group": 7}, "7 groups do not divide 256 experts"),
        ({"model_type": "llama", "rope_scaling": {"type": "linear"}}, "linear scaling needs 'factor'"),
        ({"model_type": "gemma3", "text_config": {"head_dim": "wide"}}, "text_config.head_dim: expected a whole"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M?"}, "hybrid_override_pattern"),
        ({"n_layer": 10**9}, "n_layer: expected less than or equal to 10000"),
        ({"n_positions": 512}, "seq is 1024, but the model has learned only 512 positions"),
        ({"model_type": "llama", "num_key_value_heads": 5, "activation_function": None}, "do not divide"),
    ],
)
def test_refusals(read, change, words):
    message = refusal(read, config("gpt2") | change, seq=1024)
    assert words in message
    assert message.count("error:") == 1
