"""Megatron's own classes build each exported family, with the planned parameters.

With MEGATRON_LM set to a checkout of Megatron-LM 0.20, its parser and validation read the flags, of many more plans.
"""

import json
import os
import random
import subprocess
import sys
from math import prod
from pathlib import Path

import pytest

from autoshard_cli import api
from autoshard_cli.cli.main import run
from autoshard_cli.frameworks.megatron.model_limits import megatron_model
from tests.export.megatron_flags import config_file, export, sourced
from tests.families import TEXT_CONFIGS

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
CHECKOUT = os.environ.get("MEGATRON_LM", "")
FIXED = "--memory none --zero 1 --recompute none --microbatch 1"
LARGE = {
    "runs/models/deepseek-v3.json": "--devices 8 --recipe dp=2,tp=2,pp=2,ep=4 --dim layers=5,mtp_layers=1",
    "configs/qwen3-235b.json": "--devices 8 --recipe dp=4,tp=2,ep=4,etp=2 --dim layers=2 --precision fp8-mixed",
    "runs/models/gpt-oss-120b.json": "--devices 8 --recipe dp=8,ep=8 --dim layers=2",
    "runs/models/nemotron4-15b.json": "--devices 4 --recipe tp=2,cp=2 --dim layers=2",
    "configs/gpt2.json": "--devices 6 --recipe tp=6,sp=0 --dim batch=12",
    "models/gpt2_2l.pt2": "--devices 2 --recipe dp=2",
    "models/mixtral_8x7b_2l.pt2": "--devices 2 --recipe dp=2,ep=2",
    "runs/unfused-gpt.yaml": "--devices 2 --recipe tp=2",
}
PLAIN_ROPE = {"rope_scaling": None}
FAMILIES = {
    "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gpt2", "gpt_neox", "deepseek_v2", "deepseek_v3",
    "glm4_moe", "gpt_oss", "qwen2_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "nemotron", "nemotron_h",
    "phi3",
}  # fmt: skip
# The shared small configs try rare keys, some of which Megatron-LM has no flag for.
USUAL = {
    "qwen3": {"attention_bias": False},
    "qwen3_5_text": {"attention_bias": False},
    "gpt_neox": {"attention_bias": True},
    "deepseek_v2": PLAIN_ROPE,
    "deepseek_v3": PLAIN_ROPE,
}


def megatron(jobs):
    command = [sys.executable, str(Path(__file__).with_name("megatron_build.py"))]
    environment = os.environ | {"PYTHONPATH": CHECKOUT}
    done = subprocess.run(command, input=json.dumps(jobs), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def job(text, build):
    words, environment = sourced(text)
    return {"words": words, "environment": environment, "build": build}


def buildable(folder):
    for config in TEXT_CONFIGS:
        config = config | USUAL.get(config["model_type"], {})
        if not isinstance(megatron_model(api.load(config_file(folder, config), dims={"seq": 16})), str):
            yield config


def test_each_family_has_the_planned_parameters(tmp_path):
    exports = {name: export(DATA / name, tmp_path, f"{how} {FIXED}") for name, how in LARGE.items()}
    configs = list(buildable(tmp_path))
    assert {config["model_type"] for config in configs} == FAMILIES
    for at, config in enumerate(configs):
        how = f"--devices 2 --recipe dp=2 --dim batch=2,seq=16 {FIXED}"
        exports[f"{config['model_type']} {at}"] = export(config_file(tmp_path, config), tmp_path, how)
    built = megatron({name: job(text, build=True) for name, (_, text) in exports.items()})
    for name, (plan, _) in exports.items():
        # The plan lists its parameters as they are held, with the vocabulary padded.
        assert built[name] == sum(prod(each["shape"]) for each in plan["parameters"] if each["trainable"]), name


def drawn_options(draw, has_experts):
    dp, tp, pp, cp = (draw.choice(degrees) for degrees in ([1, 2, 4, 8], [1, 2], [1, 1, 2], [1, 1, 2]))
    recipe = f"dp={dp},tp={tp},pp={pp},cp={cp}" + draw.choice(["", "", ",sp=0", ",fsdp=2"])
    if has_experts:
        recipe += f",ep={draw.choice([1, 2, 4])},etp={draw.choice([1, 1, 2])}"
    choices = [
        ["--zero 0", "--zero 1", "--zero 1", "--zero 2", "--zero 3"],
        ["--recompute none", "--recompute selective", "--recompute full"],
        ["", "", "--precision fp16-mixed", "--precision fp32", "--precision fp8-mixed"],
        ["", "--interleave 2"] if pp > 1 else [""],
        ["", "--set fused_loss=true", "--set ep_overlap=true", "--set grad_dtype=bfloat16", "--set tp_overlap=false"],
    ]
    return f"--devices {dp * tp * pp * cp} --recipe {recipe} " + " ".join(map(draw.choice, choices))


@pytest.mark.skipif(not CHECKOUT, reason="MEGATRON_LM names no checkout")
def test_its_parser_accepts_whatever_is_planned(tmp_path):
    draw, jobs, configs = random.Random(0), {}, list(buildable(tmp_path))
    while len(jobs) < 200:
        config = draw.choice(configs) | {"intermediate_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 4}
        has_experts = any("experts" in key for key in config)
        model, how = config_file(tmp_path, config), f"--dim batch=32,seq=16 {drawn_options(draw, has_experts)}"
        status = run(["export", str(model), *how.split(), "--to=megatron", f"--output={tmp_path}/flags.sh"])
        assert status in (0, 2), how
        if status == 0:
            jobs[f"{config['model_type']} {how}"] = job((tmp_path / "flags.sh").read_text(), build=False)
    assert {name: error for name, error in megatron(jobs).items() if error} == {}
