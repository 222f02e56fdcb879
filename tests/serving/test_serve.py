"""The answers of `serve`, against sizes worked out by hand and runs that were measured."""

import json
import re

import numpy as np
import pytest

from autoshard_cli.cli.main import run
from autoshard_cli.serving.engine import fitted_engine
from tests.benchmarks.fitting.runs import DATA
from tests.benchmarks.fitting.serving import errors, medians, sweeps
from tests.families import PUBLISHED
from tests.graphs import CONFIGS, LLAMA
from tests.serving.served import served

LLAMA_70B, LLAMA_8B, DEEPSEEK, GPT_OSS = (
    json.loads((DATA / "models" / f"{name}.json").read_text())
    for name in ("llama3-70b", "llama3-8b", "deepseek-v3", "gpt-oss-120b")
)
LENGTHS = {"input_tokens": 2048, "output_tokens": 512}


@pytest.fixture
def serve(capsys):
    def call(line, model=CONFIGS / "llama-3-8b.json"):
        return run(["serve", str(model), *line.split()]), *capsys.readouterr()

    return call


@pytest.mark.parametrize(
    ("config", "flags", "request_bytes", "device_share"),
    [
        (LLAMA_70B, {"recipe": "tp=4,dp=4"}, 2560 * 80 * 2 * 8 * 128 * 2, 1 / 4),
        (LLAMA_70B, {"recipe": "tp=16", "kv_dtype": "fp8"}, 2560 * 80 * 2 * 8 * 128, 1 / 8),
        (LLAMA_70B, {"recipe": "tp=8,pp=2"}, 2560 * 80 * 2 * 8 * 128 * 2, 1 / 16),
        (DEEPSEEK, {"recipe": "tp=16"}, 2560 * 61 * (512 + 64) * 2, 1),
        (GPT_OSS, {"recipe": "dp=8,tp=2,ep=16"}, (2560 + 127) * 18 * 2 * 8 * 64 * 2, 1 / 2),
    ],
)
def test_the_cache_of_one_request(tmp_path, config, flags, request_bytes, device_share):
    result = served(tmp_path, config, devices=16, concurrency=1, memory="none", **LENGTHS, **flags).result()
    assert result.kv_bytes_per_request == request_bytes
    assert result.kv_bytes_per_token == round(request_bytes / 2560)
    assert result.cache_bytes == request_bytes * device_share


@pytest.mark.parametrize(
    ("config", "quantize", "gigabytes"),
    [
        (LLAMA_70B, None, 141.1),
        (LLAMA_70B, "fp8", 72.7),
        (LLAMA_70B, "int4", 39.8),
        (PUBLISHED["gpt-oss-20b"], None, 13.8),
        (GPT_OSS, "mxfp4", 65.2),
        (PUBLISHED["kimi-k2"], None, 1029),
        (PUBLISHED["gemma-3-27b"], None, 54.9),
    ],
)
def test_weights_take_what_published_checkpoints_do(tmp_path, config, quantize, gigabytes):
    result = served(tmp_path, config, devices=1, concurrency=1, memory="none", quantize=quantize).result()
    assert result.weight_bytes / 1e9 == pytest.approx(gigabytes, rel=0.005)


@pytest.mark.parametrize("name", ["deepseek-v2-lite", "gpt-oss-20b", "qwen3-next-80b", "phi-4"])
def test_tp_sums_twice_in_a_layer(tmp_path, name):
    search = served(tmp_path, PUBLISHED[name], devices=2, recipe="tp=2", concurrency=1, memory="none")
    for part in search.work(search.best.layout.stage).parts[1:-1]:
        found = [(each.kind, each.bytes, count) for each, count in part.collectives.items() if each.axes]
        assert found == [("AllReduce", 2 * search.model.architecture.hidden, 2)]


def test_a_pipeline_must_gain_more_than_the_error(tmp_path):
    def throughput(recipe):
        return served(tmp_path, LLAMA_70B, devices=8, recipe=recipe).result().tokens_per_second

    assert 1 < throughput("tp=2,pp=4") / throughput("dp=2,tp=4") < 1.1
    result = served(tmp_path, LLAMA_70B, devices=8).result()
    assert (result.recipe, result.unchecked) == ("dp=2,tp=4", [])
    assert (result.frontier[-1].recipe, result.frontier[-1].concurrency) == (result.recipe, result.concurrency)
    assert "--recipe tp=2,pp=4 is passed over" in result.notes[-1]

    # On PCIe, tensor parallelism is so slow that a pipeline is worth the doubt.
    result = served(tmp_path, LLAMA_70B, devices=8, topology="l40s").result()
    assert "pp=" in result.recipe and result.unchecked == ["a pipeline"]


def test_a_length_that_was_assumed_is_named(tmp_path):
    notes = served(tmp_path, LLAMA_8B, devices=1, input_tokens=100, max_tpot="1s").result().notes
    assert notes == ["replies of 256 tokens are assumed; give yours with --output-tokens"]


def test_the_answer_is_the_best_of_every_recipe_and_concurrency(tmp_path):
    flags = {"devices": 4, "max_tpot": "8ms", "max_ttft": "200ms", "price": "$2", **LENGTHS}
    best = served(tmp_path, LLAMA_8B, **flags).result()
    assert best.meets_targets
    assert best.tpot_seconds <= 0.008
    assert best.ttft_seconds <= 0.2
    assert best.cost_per_million_tokens == pytest.approx(8 / (best.tokens_per_second * 3600 / 1e6))
    assert best.tokens_per_second == pytest.approx(
        best.concurrency * 512 / (best.ttft_seconds + 511 * best.tpot_seconds)
    )
    for recipe in ("dp=4", "dp=2,tp=2", "tp=4", "tp=2,pp=2"):
        for concurrency in (4, best.concurrency, best.concurrency + 4):
            other = served(tmp_path, LLAMA_8B, recipe=recipe, concurrency=concurrency, **flags).result()
            assert not other.meets_targets or other.tokens_per_second <= best.tokens_per_second
            if (recipe, concurrency) == (best.recipe, best.concurrency):
                assert other.tpot_seconds == best.tpot_seconds
    steps = np.diff([[point.tpot_seconds, point.tokens_per_second] for point in best.frontier], axis=0)
    assert (steps > 0).all()
    assert (best.recipe, best.concurrency) in [(point.recipe, point.concurrency) for point in best.frontier]


def test_the_most_requests_fill_the_memory(tmp_path):
    flags = {"devices": 4, "recipe": "tp=4", "input_tokens": 32768, "memory": "70GiB"}
    room = served(tmp_path, LLAMA_70B, **flags).result().max_concurrency
    full, over = (served(tmp_path, LLAMA_70B, concurrency=count, **flags).result() for count in (room, room + 1))
    assert 0 <= 70 * 2**30 - full.memory_bytes < full.kv_bytes_per_request / 4
    assert full.meets_targets
    assert over.misses == [f"the cache holds {room} of the {room + 1} requests"]
    assert over.ttft_seconds > full.ttft_seconds


def test_no_step_is_faster_than_the_hardware(tmp_path):
    search = served(tmp_path, LLAMA_70B, devices=8, **LENGTHS)
    device = search.topology.device
    for point in search.result().layouts + search.frontier():
        assert point.tpot_seconds > point.weight_bytes / device.memory_bandwidth
        assert point.tokens_per_second * 5 * 2 * 68e9 < 8 * device.flops["bfloat16"]


def test_the_stored_constants_predict_the_measured_runs():
    assert medians(errors(fitted_engine(), sweeps()[::3]))[0] < 0.1


def test_a_missed_target_exits_1_with_the_nearest(serve):
    code, out, _ = serve("--devices 2 --max-tpot 1ms --format json")
    result = json.loads(out)
    assert (code, result["recipe"], result["concurrency"], result["meets_targets"]) == (1, "tp=2", 1, False)
    code, out, err = serve("--devices 2 --max-tpot 1ms --to vllm")
    assert (code, out) == (1, "")
    assert "--recipe tp=2 --concurrency 1" in err


def test_a_model_that_does_not_fit_exits_1(serve):
    code, _, err = serve("--devices 2 --input-tokens 32768 --concurrency 64", CONFIGS / "llama-3-70b.json")
    assert code == 1
    assert "--quantize fp8" in err


def test_8_bits_are_not_advised_where_they_would_not_be_enough(serve):
    code, _, err = serve("--devices 1 --memory 40GiB", CONFIGS / "llama-3-70b.json")
    assert code == 1
    assert "fp8" not in err


def test_a_graph_file_is_served_as_its_config(serve):
    answers = [
        json.loads(serve("--devices 2 --format json", model)[1]) for model in (LLAMA, CONFIGS / "llama-3-8b.json")
    ]
    assert len({(each["recipe"], each["kv_bytes_per_token"], each["weight_bytes"]) for each in answers}) == 1


@pytest.mark.parametrize("form", ["table", "markdown", "html"])
def test_every_format_shows_the_frontier(serve, form):
    code, out, _ = serve(f"--devices 2 --max-tpot 10ms --format {form}")
    assert code == 0
    assert "Frontier" in out
    assert "prefix reuse" in out
    assert (out.count('class="point"') > 5) == (form == "html")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--devices 3 --recipe tp=3", "does not divide the heads"),
        ("--devices 4 --recipe tp=2", "takes 2 devices, not 4"),
        ("--devices 2 --recipe cp=2", "for training"),
        ("--devices 2 --recipe dp=2,ep=2", "no experts"),
        ("--max-tpot fast", "--max-tpot"),
        ("--max-tpot 30", "Write 30ms or 30s"),
        ("--input-tokens 0", "--input-tokens"),
        ("--kv-dtype int8", "--kv-dtype"),
        ("--dim seq=512", "--input-tokens"),
        ("--to tgi", "--to"),
    ],
)
def test_bad_options_are_named(serve, line, words):
    code, _, err = serve(line)
    assert code == 2
    assert words in err


def test_an_encoder_is_sent_to_plan(serve):
    code, _, err = serve("", CONFIGS / "bert-base.json")
    assert code == 2
    assert "--phase inference" in err


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ("", None),
        ("--quantize int4", "cannot load a checkpoint that is not quantised"),
        ("--input-tokens 9000", "the model has 8,192 positions"),
        ("--topology tpu-v5p", "only through a port"),
    ],
)
@pytest.mark.parametrize("form", ["markdown", "html"])
def test_the_answer_offers_a_launch_command_only_if_there_is_one(serve, options, refusal, form):
    code, answer, _ = serve(f"--devices 1 {options} --format {form}")
    answer = re.sub("</?span.*?>", "", answer)
    assert (code, "for the launch command" in answer) == (0, not refusal)
    code, _, errors = serve(f"--devices 1 {options} --to vllm")
    assert code == (2 if refusal else 0)
    assert not refusal or (refusal in errors and refusal in answer)
