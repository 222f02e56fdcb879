"""Each template against transformers' own model: names, shapes and results."""

import json

import numpy as np
import pytest
import torch
import transformers

from autoshard_cli.readers.hugging_face.config import families
from autoshard_cli.readers.model import read_model
from autoshard_cli.verify.reference import run_unsharded

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "pad_token_id": 0}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 24}
SLIDING = {"use_sliding_window": True, "sliding_window": 3}
CASES = [
    ("llama", GROUPED | {"rope_theta": 50.0}),
    ("llama", GROUPED | {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "tie_word_embeddings": True}),
    ("mistral", GROUPED | {"sliding_window": 3, "hidden_act": "quick_gelu"}),
    ("mixtral", GROUPED | {"num_local_experts": 4}),
    ("qwen2", GROUPED | SLIDING | {"max_window_layers": 1}),
    ("qwen3", GROUPED | {"attention_bias": True, "sliding_window": 3}),
    ("qwen3_moe", GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
    (
        "qwen3_moe",
        GROUPED
        | SLIDING
        | {"num_experts": 8, "num_experts_per_tok": 3, "norm_topk_prob": True, "mlp_only_layers": [0]},
    ),
    ("qwen3_moe", GROUPED | {"num_experts": 8, "decoder_sparse_step": 2}),
    ("gemma", GROUPED | {"head_dim": 6, "hidden_act": "gelu"}),
    (
        "gemma2",
        GROUPED | {"head_dim": 6, "sliding_window": 3, "attn_logit_softcapping": None, "final_logit_softcapping": 2.0},
    ),
    (
        "gemma3_text",
        GROUPED | {"head_dim": 6, "sliding_window": 3, "sliding_window_pattern": 3, "rope_local_base_freq": 20.0},
    ),
    ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0}),
    (
        "gpt2",
        {
            "resid_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "n_inner": 20,
            "scale_attn_weights": False,
            "tie_word_embeddings": False,
        },
    ),
    ("gpt_neox", {"intermediate_size": 24, "rotary_pct": 0.5, "rotary_emb_base": 30}),
    ("gpt_neox", {"intermediate_size": 24, "use_parallel_residual": False, "attention_bias": False}),
    ("bert", {"intermediate_size": 24, "hidden_dropout_prob": 0.0}),
    ("bert", {"intermediate_size": 24, "hidden_dropout_prob": 0.0, "tie_word_embeddings": False, "hidden_act": "relu"}),
]
FINER = ("gate_up_proj", "c_attn.weight", "c_attn.bias")


def build(folder, config, head):
    (folder / "config.json").write_text(json.dumps(config))
    language = "AutoModelForMaskedLM" if config["model_type"] == "bert" else "AutoModelForCausalLM"
    auto = {"language": language, "classes": "AutoModelForSequenceClassification", "none": "AutoModel"}[head]
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.from_pretrained(folder))
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [type(model).__name__]}))
    return model


def assert_same_parameters(graph, model):
    theirs = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    assert set(graph.parameters) == set(theirs)
    for name, shape in theirs.items():
        ours = graph.tensors[name]
        assert ours.elements == np.prod(shape) if name.endswith(FINER) else ours.shape == shape, name


@pytest.mark.parametrize("model_type", families())
def test_defaults_are_those_of_transformers(tmp_path, model_type):
    with torch.device("meta"):
        model = build(tmp_path, {"model_type": model_type}, "language")
    bare = read_model(str(tmp_path), {}, None)
    assert_same_parameters(bare, model)
    model.config.save_pretrained(tmp_path)
    assert [op.attrs for op in read_model(str(tmp_path), {}, None).ops] == [op.attrs for op in bare.ops]


@pytest.mark.parametrize("head", ["language", "classes", "none"])
@pytest.mark.parametrize(("model_type", "options"), CASES)
def test_results_are_those_of_transformers(tmp_path, model_type, options, head):
    torch.manual_seed(0)
    model = build(tmp_path, {"model_type": model_type, **SMALL, **options}, head).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    ids, types = torch.randint(1, 50, (2, 8)), torch.randint(0, 2, (2, 8))
    with torch.no_grad():
        result = model(ids, **({"token_type_ids": types} if model_type == "bert" else {}))
    expected = result.get("pooler_output", result[0]).numpy()

    dims = {"batch": 2, "seq": 8} | ({"capacity_percent": 800} if model_type in ("mixtral", "qwen3_moe") else {})
    as_typed = read_model(str(tmp_path), dims, None)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    for graph in (as_typed, read_model(str(tmp_path), dims, None)):
        assert_same_parameters(graph, model)
        values = {"input_ids": ids, "token_type_ids": types, "labels": ids if head == "language" else types[:, 0]}
        values = {name: values[name].numpy() for name in graph.inputs}
        for name, weight in model.named_parameters():
            offset = model_type.startswith("gemma") and name.endswith("norm.weight")  # Gemma stores the scale less one
            values[name] = weight.detach().numpy().reshape(graph.tensors[name].shape) + offset
        found = run_unsharded(graph, values)[graph.ops[-1].inputs[0] if graph.loss else graph.outputs[0]]
        np.testing.assert_allclose(found, expected, atol=2e-4)


def test_the_advice_for_an_unknown_family_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.device("meta"):
        model = build(tmp_path, {"model_type": "olmo", **SMALL}, "language")
    with pytest.raises(Exception, match="has no template") as caught:
        read_model("config.json", {}, None)
    exec("\n".join(line.strip() for line in str(caught.value).splitlines()[-3:]), {})
    assert read_model("model.pt2", {}, None).parameter_count == model.num_parameters()
