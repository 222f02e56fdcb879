"""A launch command says what was costed, or is refused."""

from itertools import pairwise

import pytest

from autoshard_cli.errors import InputError
from autoshard_cli.serving.launch import launch_command
from tests.families import PUBLISHED
from tests.serving.launches import DENSE, launched
from tests.serving.served import served


@pytest.mark.parametrize(
    ("name", "engine", "flags", "comment"),
    [
        ("replicas", "vllm", "tensor-parallel-size 2, data-parallel-size 4, max-num-seqs 16, quantization fp8, "
         "kv-cache-dtype fp8, max-model-len 1280, max-num-batched-tokens 8192, dtype bfloat16", ""),
        ("replicas", "sglang", "tp-size 2, dp-size 4, max-running-requests 16, kv-cache-dtype fp8_e4m3", ""),
        ("uneven stages", "vllm", "pipeline-parallel-size 3, max-num-seqs 64", "VLLM_PP_LAYER_PARTITION=13,14,13"),
        ("two servers", "sglang", "tp-size 8, pp-size 2, nnodes 2, node-rank 0", "each of 2 servers"),
        ("windows", "vllm", "tensor-parallel-size 2, data-parallel-size 2, max-num-seqs 16", "Start 2 copies"),
        ("windows", "sglang", "tp-size 4, attn-dp-size 2, ep-size 4, max-running-requests 32, "
         "chunked-prefill-size 16384, swa-full-tokens-ratio 0.5", "Start 2 copies"),
        ("latent", "vllm", "data-parallel-size 16, all2all-backend deepep_low_latency, nnodes 2", ""),
        ("recurrent", "sglang", "max-mamba-cache-size 64, mamba-ssm-dtype float32", ""),
    ],
)  # fmt: skip
def test_flags(tmp_path, name, engine, flags, comment):
    _, script, words = launched(tmp_path, name, engine)
    assert {tuple(f"--{flag}".split()) for flag in flags.split(", ")} <= set(pairwise(words))
    assert comment in script


def test_the_memory_fraction_is_the_limit_and_holds_the_requests(tmp_path):
    for engine, flag in (("vllm", "--gpu-memory-utilization"), ("sglang", "--mem-fraction-static")):
        search, _, words = launched(tmp_path, "replicas", engine)
        result, given = search.result(), float(dict(pairwise(words))[flag]) * search.topology.device.memory
        working = result.memory_bytes - result.weight_bytes - result.cache_bytes
        assert given == pytest.approx(60 * 2**30 - working * (engine == "sglang"), rel=1e-3)


def test_only_the_first_server_takes_requests(tmp_path):
    assert ["--headless" in launched(tmp_path, "two servers", "vllm", node)[2] for node in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        (DENSE, {"quantize": "int4"}, "is not quantised as --quantize int4"),
        (DENSE, {"input_tokens": 100_000}, "refuses requests of 100,256 tokens"),
        (DENSE, {"memory": "none"}, "more than the device's"),
        (DENSE, {"topology": "tpu-v5p"}, "only through a port"),
        (PUBLISHED["gpt-oss-20b"], {"quantize": "none"}, "stored as mxfp4"),
        (PUBLISHED["gpt-oss-20b"], {"recipe": "tp=4,ep=2"}, "but not both"),
    ],
)
def test_refusals(tmp_path, config, flags, words):
    with pytest.raises(InputError, match=words):
        launch_command("vllm", served(tmp_path, config, devices=4, to="vllm", **flags))


def test_a_cut_never_parts_the_weights_of_one_scale(tmp_path):
    blocks = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    config = {"model_type": "qwen3_moe", "moe_intermediate_size": 1536, "num_hidden_layers": 2} | blocks
    with pytest.raises(InputError, match="blocks of 128 quantised features"):
        served(tmp_path, config, devices=8, recipe="tp=8")
    assert served(tmp_path, config, devices=8, recipe="tp=8,ep=8").result().quantize == "fp8"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_copies_on_one_server_can_have_their_own_ports_and_devices(tmp_path, engine):
    _, script, words = launched(tmp_path, "windows", engine, arguments=["--port", "8001", "two words"])
    assert words[-3:] == ["--port", "8001", "two words"]
    assert "CUDA_VISIBLE_DEVICES" in script
    assert "VISIBLE_DEVICES" not in launched(tmp_path, "replicas", engine)[1]
