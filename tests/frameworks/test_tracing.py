"""A traced config has transformers' parameters, and on our kernels gives its logits."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from autoshard_cli import api
from autoshard_cli.errors import InputError
from autoshard_cli.graph.axes import microbatch_obstacle, trace_axis
from autoshard_cli.graph.structure import structure_of
from autoshard_cli.plan.options import Options, Recipe
from autoshard_cli.planner.planner import make_plan
from autoshard_cli.readers.document import Document
from autoshard_cli.readers.hugging_face import tracing
from autoshard_cli.readers.hugging_face.tracing import worker
from autoshard_cli.readers.topology_file import read_topology
from autoshard_cli.verify.reference import run_unsharded
from autoshard_cli.verify.run import verify_plan
from tests.frameworks.architectures import NO_TOKEN_DROPPED

pytestmark = pytest.mark.filterwarnings("ignore")

BATCH, SEQ = 4, 16
TEXT = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
FINE_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}

# fmt: off
CONFIGS = {
    "cohere2": DECODER | {"sliding_window": 5, "sliding_window_pattern": 2},  # two kinds of layer, and tied
    "gpt2": TEXT | NO_DROPOUT | {"scale_attn_by_inverse_layer_idx": True},  # no two layers are alike
    "gemma2": DECODER | {"sliding_window": 5, "attn_logit_softcapping": 2.0},
    "gemma3n_text": DECODER | {  # later layers read the keys that earlier ones left
        "num_hidden_layers": 6, "num_kv_shared_layers": 2, "vocab_size_per_layer_input": 96, "laurel_rank": 4,
        "hidden_size_per_layer_input": 8, "activation_sparsity_pattern": [0.0] * 6, "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
    },
    "opt": {k: v for k, v in TEXT.items() if k != "intermediate_size"} | {
        "ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0,
    },
    "mixtral": DECODER | EXPERTS,
    "granitemoe": DECODER | EXPERTS | {"num_experts_per_tok": 1},
    "ernie4_5_moe": DECODER | {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 16},  # a frozen bias
    "gpt_oss": DECODER | EXPERTS | {"sliding_window": 5},
    "llama4_text": DECODER | EXPERTS | {"intermediate_size_mlp": 48, "attention_chunk_size": 4},
    "deepseek_v32": TEXT | LATENT | FINE_EXPERTS | {
        "num_key_value_heads": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "index_topk": 6,
        "index_head_dim": 16, "index_n_heads": 24,  # enough that no two scores are both zero
    },
    "olmo_hybrid": DECODER | DELTA,
    "mamba": {"vocab_size": 96, "hidden_size": 16, "num_hidden_layers": 3, "state_size": 4},
    "mamba2": {
        "vocab_size": 96, "hidden_size": 16, "num_hidden_layers": 3, "num_heads": 4, "head_dim": 8, "n_groups": 2,
        "state_size": 4, "chunk_size": 4,
    },
    "t5": {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 3, "num_heads": 4, "dropout_rate": 0},
}
LLAVA = {
    "model_type": "llava", "image_token_index": 95, "text_config": DECODER | {"model_type": "llama"},
    "vision_config": VISION | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
}
# fmt: on


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tracing, "_run_worker", lambda request: json.loads(json.dumps(worker.answer(request))))


def config_of(model_type):
    return CONFIGS[model_type] | {"model_type": model_type}


def trace(config, dtype="float32", tell=None, **dims):
    return tracing.trace_config(Document(json.dumps(config).encode(), "config.json"), dims, dtype, BATCH, tell)


def real_model(config, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))).train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def assert_same_model(graph, model, inputs, **torchs_inputs):
    counted = {name: graph.tensors[name].shape for name, each in graph.parameters.items() if not each.buffer}
    assert counted == {name: each.shape for name, each in model.named_parameters()}
    assert [op.type for op in graph.ops if op.definition.opaque] == []
    assert microbatch_obstacle(graph, trace_axis(graph, "batch", 0)) is None
    with torch.no_grad():
        expected = model(**inputs | torchs_inputs, use_cache=False).logits
    labels = torch.randint(96, expected.shape[:-1])
    given = {name: model.state_dict()[name] for name in graph.parameters} | inputs | {"labels": labels}
    found = run_unsharded(graph, {name: each.numpy() for name, each in given.items()})
    np.testing.assert_allclose(
        found[graph.ops[-1].inputs[0]], expected, rtol=0, atol=2e-4 * expected.abs().max().item()
    )
    loss = torch.nn.functional.cross_entropy(expected.flatten(0, -2), labels.flatten())
    assert found[graph.loss] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_trace_is_transformers_own_model(model_type):
    config = config_of(model_type)
    has_experts = "num_experts_per_tok" in config or "moe_k" in config
    graph = trace(config, seq=SEQ, **NO_TOKEN_DROPPED if has_experts else {})
    auto = transformers.AutoModelForSeq2SeqLM if model_type == "t5" else transformers.AutoModelForCausalLM
    inputs = {name: torch.randint(3, 90, (BATCH, SEQ)) for name in graph.inputs if name != "labels"}
    assert_same_model(graph, real_model(config, auto), inputs)
    types = {op.type for op in graph.ops}
    assert ("ExpertDispatch" in types) == has_experts
    assert "GroupedMatMul" not in types
    assert len(structure_of(graph).layers) == graph.dims["layers"] * (2 if model_type == "t5" else 1)
    assert ("Attention" in types) != model_type.startswith("mamba")


def test_images_take_the_place_of_the_first_tokens():
    graph = trace(LLAVA, seq=SEQ, images=2)
    ids, pixels = torch.randint(3, 90, (BATCH, SEQ)), torch.randn(BATCH, 2, 3, 8, 8)
    ids[:, : 2 * 4] = LLAVA["image_token_index"]
    model = real_model(LLAVA, transformers.AutoModelForImageTextToText)
    assert_same_model(graph, model, {"input_ids": ids, "pixel_values": pixels}, pixel_values=pixels.flatten(0, 1))
    assert trace(LLAVA, seq=SEQ).dims["images"] == 1
    with pytest.raises(InputError, match="images take 16 tokens, and seq is 16"):
        trace(LLAVA, seq=SEQ, images=4)


def test_one_layer_of_each_kind_is_run(monkeypatch):
    layer, runs = transformers.models.cohere2.modeling_cohere2.Cohere2DecoderLayer, []
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda *args, **kwargs: runs.append(1) or forward(*args, **kwargs))
    graph = trace(config_of("cohere2"), None, seq=SEQ, layers=9)
    assert len(runs) == 2
    attention = [(op.name, op.attrs["window"]) for op in graph.ops if op.type == "Attention"]
    assert attention == [(f"model.layers.{n}.self_attn.attention", None if n % 2 else 5) for n in range(9)]
    assert graph.parameter_count == real_model(config_of("cohere2") | {"num_hidden_layers": 9}).num_parameters()
    assert {graph.tensors[name].dtype for name in graph.parameters} == {graph.dtype} == {"bfloat16"}


@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text"])
def test_traced_experts_take_an_all_to_all_microbatches_and_a_pipeline(model_type):
    graph = trace(config_of(model_type), None, batch=16, seq=128)
    plan = make_plan(
        graph, read_topology(None, 8), Options(recipe=Recipe(dp=4, pp=2, ep=4), microbatch=1, target="any")
    )
    assert "AllToAll" in {step.kind for step in plan.comm}
    assert plan.schedule.microbatches == 4
    assert verify_plan(graph, plan).passed


def test_one_long_sequence_is_never_flattened():
    graph = trace(config_of("mixtral"), batch=1, seq=2**20, layers=1)
    assert [name for name, each in graph.tensors.items() if each.shape == (2**20, 32)] == []


def test_a_routers_noise_leaves_the_batch_free():
    graph = trace(config_of("mixtral") | {"model_type": "phimoe", "input_jitter_noise": 0.01}, seq=SEQ, layers=1)
    assert "UniformReal" in {op.type for op in graph.ops}
    assert microbatch_obstacle(graph, trace_axis(graph, "batch", 0)) is None


def test_a_table_of_positions_bounds_the_sequence():
    roberta = TEXT | {"model_type": "roberta", "max_position_embeddings": 128, "num_hidden_layers": 1}
    assert trace(roberta).dims["seq"] == 64
    with pytest.raises(InputError, match=r"needs 129 positions, but \S+position_embeddings has only 128"):
        trace(roberta, seq=128)


@pytest.mark.parametrize(
    ("config", "dims", "message"),
    [
        ({"model_type": "mixtrall"}, {}, "has no model_type 'mixtrall'\n  Did you mean 'mixtral'"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, {}, "never runs a repository's code"),
        ({"model_type": "opt", "architectures": ["OwnHead"]}, {}, "no architecture 'OwnHead'"),
        ({"model_type": "opt", "hidden_size": "wide"}, {}, "cannot read the config: .*hidden_size"),
        ({"model_type": "opt", "num_hidden_layers": 10**9}, {}, "past the limit of 10,000"),
        ({"model_type": "opt"}, {"sq": 8}, "Did you mean 'seq'"),
        (config_of("opt"), {"images": 1}, "--dim images: OPTForCausalLM has no such dimension"),
        (config_of("opt"), {"capacity_percent": 200}, "has no experts"),
    ],
)
def test_a_refusal_names_its_cause(config, dims, message):
    with pytest.raises(InputError, match=message):
        trace(config, **dims)


def test_the_command_runs_no_code_of_the_repository_and_imports_torch_once(tmp_path):
    repository = tmp_path / "repository"
    repository.mkdir()
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, "attn_implementation": "own"}
    (repository / "config.json").write_text(json.dumps(config_of("cohere2") | own))
    for name in ("own.py", "transformers.py"):
        (repository / name).write_text("open('ran', 'w')")

    def run(**environment):
        command = [sys.executable, "-P", "-c", "from autoshard_cli.cli.main import main; main()", "import", "."]
        return subprocess.run(command, cwd=repository, env=os.environ | environment, capture_output=True, text=True)

    first = run()
    assert (first.returncode, "Tracing 'cohere2'" in first.stderr) == (0, True), first.stderr
    assert "auto_map names was not run" in first.stdout
    assert not (repository / "ran").exists()
    second = run(PYTHONPROFILEIMPORTTIME="1")
    assert second.stdout == first.stdout
    assert "Tracing" not in second.stderr
    assert not {"torch", "transformers"} & {line.rpartition("|")[2].strip() for line in second.stderr.splitlines()}


def test_the_python_api_traces_in_silence(tmp_path, capfd):
    (tmp_path / "config.json").write_text(json.dumps(config_of("cohere2")))
    api.load(tmp_path, dims={"batch": BATCH, "seq": SEQ})
    assert list((tmp_path / "cache/autoshard/traces").iterdir())
    assert capfd.readouterr() == ("", "")


def test_a_config_that_transformers_saved_keeps_its_infinity(tmp_path):
    transformers.AutoConfig.for_model(**config_of("mamba2")).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["time_step_limit"][1] == {"__float__": "Infinity"}
    assert {op.attrs["max_step"] for op in trace(saved, seq=SEQ).ops if op.type == "Mamba2Scan"} == {None}


def test_a_damaged_or_unwritable_cache_is_no_failure(tmp_path, monkeypatch):
    def is_traced(**dims):
        remarks = []
        assert trace(config_of("opt"), tell=remarks.append, **dims).dims.items() >= dims.items()
        return "Tracing" in "".join(remarks)

    assert [is_traced(seq=8), is_traced(seq=8)] == [True, False]
    (entry,) = (tmp_path / "cache/autoshard/traces").iterdir()
    for damaged in (entry.read_bytes()[:-9], b""):
        entry.write_bytes(damaged)
        assert [is_traced(seq=8), is_traced(seq=8)] == [True, False]
    assert is_traced(seq=4)
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))
    assert [is_traced(seq=8), is_traced(seq=8)] == [True, True]
