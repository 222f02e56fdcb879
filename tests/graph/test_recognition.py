"""Transformers recognised from their operators. The expected sizes are those of the models' published configs."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from autoshard_cli.frameworks.megatron.model import MegatronModel
from autoshard_cli.frameworks.megatron.model_flags import model_flags
from autoshard_cli.graph.architecture import (
    UNSTATED_ROPE,
    Attention,
    Experts,
    Layer,
    Mlp,
    Norm,
    Rope,
    Router,
)
from autoshard_cli.graph.recognition import recognise
from autoshard_cli.readers.model import read_model
from tests.families import TEXT_CONFIGS, model_type
from tests.readers.helpers import graph_of

ROOT = Path(__file__).parents[2]
LLAMA = (ROOT / "samples/llama3-8b.yaml").read_text()


def recognised(name, **dims):
    return recognise(read_model(str(ROOT / "tests/data" / name), dims, None))


def edited(*pairs):
    text = LLAMA
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return recognise(graph_of(text, {"layers": 2}))


def test_a_graph_file():
    model = edited()
    attention = Attention(heads=32, kv_heads=8, head_dim=128, rope=Rope(theta=500000))
    assert model.layers == (Layer(mixer=attention, mlp=Mlp(width=14336)),) * 2
    assert (model.vocab, model.hidden, model.tied, model.norm) == (128256, 4096, False, Norm(epsilon=1e-5))


def test_an_export_with_fused_projections_biases_and_learned_positions():
    model = recognised("models/gpt2_2l.pt2")
    attention = Attention(heads=12, kv_heads=12, head_dim=64, qkv_bias=True, output_bias=True)
    mlp = Mlp(width=3072, activation="gelu_tanh", gated=False, bias=True)
    assert model.layers == (Layer(mixer=attention, mlp=mlp),) * 2
    assert (model.tied, model.learned_positions, model.max_positions, model.norm.kind) == (True, True, 1024, "layer")


def test_exported_experts():
    layer = recognised("models/mixtral_8x7b_2l.pt2").layers[1]
    assert layer.mlp == Experts(count=8, top_k=2, expert=Mlp(width=14336), router=Router(normalized=True))
    assert layer.mixer.rope == UNSTATED_ROPE


def test_attention_that_is_spelled_out():
    layer = recognised("runs/unfused-gpt.yaml").layers[0]
    assert (layer.mixer, layer.dropout) == (Attention(heads=64, kv_heads=64, head_dim=96, dropout=0.1), 0.1)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("inputs: [attn_add, down_proj]", "inputs: [h, down_proj]", "where a decoder has the residual stream"),
        ("inputs: [mlp_norm, up_proj.weight]", "inputs: [attn_norm, up_proj.weight]", "one input for the MLP's"),
        ("inputs: [mlp_norm, up_proj.weight]", "inputs: [mlp_norm, gate_proj.weight]", "parameters, and its layers"),
        ("inputs: [q_rope, k_rope, v]", "inputs: [q_rope, k, v]", "rotated as the queries are"),
        ("type: SiLU", "type: Tanh", "(Tanh) stands where a decoder has"),
        ("[layers, norm.weight], attrs: {epsilon: 1.0e-5}", "[layers, norm.weight]", "norms differ"),
        ("[layers, norm.weight]", "[layers]", "a norm with learned weights"),
        ("loss: loss", "  - {name: probe, type: Abs, inputs: [embed]}\nloss: loss", "operator 'probe' is no part"),
        ("head.weight: {shape: [vocab,", "head.weight: {shape: [2,", "one score for each token"),
    ],
)
def test_any_departure_is_named(old, new, reason):
    assert reason in edited((old, new))


@pytest.mark.parametrize("name", ["t5_base_2l.pt2", "vit_base_2l.onnx", "resnet50.onnx"])
def test_other_models_get_a_reason(name):
    assert isinstance(recognised(f"models/{name}"), str)


@pytest.mark.parametrize("config", TEXT_CONFIGS, ids=model_type)
def test_a_built_graph_is_recognised_as_its_config_or_not_at_all(tmp_path, config):
    """As when a config is written out as a graph file. Some settings leave no trace in the operators."""
    (tmp_path / "config.json").write_text(json.dumps(config))
    graph = read_model(str(tmp_path), {"batch": 2, "seq": 8}, None)
    found = recognise(replace(graph, architecture=None))
    if isinstance(found, str):
        assert config["model_type"] not in ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "glm4_moe")
        return
    untraced = ("max-position", "1p", "aux-loss", "expert-bias", "attention-dropout")
    found_flags, stated_flags = (
        {
            flag: value
            for flag, value in model_flags(MegatronModel(model, 8), 64).items()
            if not any(w in flag for w in untraced)
        }
        for model in (found, graph.architecture)
    )
    assert found_flags == stated_flags
