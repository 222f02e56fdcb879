"""What the native PyTorch export refuses, and its memory against recorded runs. tests/frameworks runs the export."""

import csv
import json
from pathlib import Path

import pytest

from autoshard_cli.cli.main import run

RUNS = Path(__file__).parents[1] / "data/runs"
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64, "pad_token_id": 0}
SMALL |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}


def rows_of(name, tolerance):
    return [(row, tolerance) for row in csv.DictReader((RUNS / name).read_text().splitlines())]


@pytest.mark.parametrize(("row", "tolerance"), rows_of("fsdp2-memory.csv", 0.03) + rows_of("finetune-a100.csv", 0.1))
def test_memory_is_that_of_recorded_runs(row, tolerance, capsys):
    apart = ("model", "batch", "seq", "set", "step_seconds", "peak_memory")
    options = [f"--{name.replace('_', '-')}={value}" for name, value in row.items() if value and name not in apart]
    options += [f"--set={each}" for each in row["set"].split()]
    model = [str(RUNS / row["model"]), f"--dim=batch={row['batch']},seq={row['seq']}"]
    assert run(["plan", *model, *options, "--memory=none", "--format=json"]) == 0
    planned = json.loads(capsys.readouterr().out)["cost"]["memory_bytes"] / 2**30
    assert planned == pytest.approx(float(row["peak_memory"].split()[0]), rel=tolerance)


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ({"model_type": "llama"}, "--recipe=tp=4", "tp * cp = 4, which does not divide the 2 key-value heads"),
        ({"model_type": "llama", "vocab_size": 63}, "--recipe=dp=2,tp=2", "does not divide the vocabulary of 63"),
        ({"model_type": "llama"}, "--recipe=dp=2,cp=2 --set=context=ring", "context=ring"),
        ({"model_type": "llama"}, "--recompute=selective", "selective recomputation"),
        ({"model_type": "llama"}, "--recipe=dp=2,pp=2 --microbatch=4", "fewer microbatches"),
        ({"model_type": "llama"}, "--optimizer=adafactor", "--optimizer adafactor"),
        ({"model_type": "llama"}, "--freeze=mlp --quantize=nf4", "quantised weights without adapters"),
        ({"model_type": "llama"}, "--recipe=dp=2,tp=2 --lora=4 --quantize=nf4", "whole blocks of 64"),
        ({"model_type": "phi3"}, "--recipe=dp=2,tp=2", "several projections one after another"),
        ({"model_type": "olmo2"}, "--recipe=dp=2,tp=2", "a norm over all heads"),
        ({"model_type": "gemma2"}, "--recipe=dp=2,cp=2", "sinks or a cap"),
        ({"model_type": "bert"}, "--recipe=dp=2,pp=2", "does not predict the next token"),
        ({"model_type": "mixtral"}, "--recipe=dp=2,tp=2,etp=2", "etp=2"),
        ({"model_type": "mixtral"}, "--recipe=dp=2,tp=2,sp=0", "sp=0 with experts"),
        ({"model_type": "mixtral", "output_router_logits": True}, "--pipeline=2", "output_router_logits"),
    ],
)
def test_what_the_runtime_cannot_do_is_refused_by_name(config, options, reason, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | config))
    assert run(["export", str(tmp_path), "--devices=4", "--dim=batch=8,seq=16", "--to=torch", *options.split()]) == 2
    assert reason in " ".join(capsys.readouterr().err.split())


def test_a_refused_offload_names_the_one_that_runs(capsys):
    line = ["export", str(RUNS.parent / "configs/gpt2.json"), "--devices=2", "--to=torch"]
    assert run([*line, "--offload=optimizer"]) == 2
    assert "cannot express --offload optimizer, only --offload parameters" in capsys.readouterr().err
    assert run([*line, "--offload=parameters"]) == 0
