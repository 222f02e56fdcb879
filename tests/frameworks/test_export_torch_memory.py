"""A plan's peak memory against PyTorch's own tracker, for full-size exports on fake ranks."""

import json

import pytest
import transformers

from autoshard_cli.cli.main import run
from autoshard_cli.frameworks.torch.eager import MASKED_TOKENS
from tests.families import PUBLISHED
from tests.frameworks.torch_ranks import ROOT, module_of
from tests.frameworks.torch_tracked import native_peak, operator_peak

FILES = {path.stem: path for folder in ("configs", "runs/models") for path in (ROOT / "tests/data" / folder).iterdir()}
QWEN2 = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
WRITTEN = {
    "gemma-7b": {"model_type": "gemma"},
    "gemma-2-2b": {"model_type": "gemma2"},
    "qwen2-7b": {"model_type": "qwen2", "num_attention_heads": 28, "num_key_value_heads": 4} | QWEN2,
}
# A model, devices, batch and sequence, and options.
CASES = [
    "llama-3-8b 8 8 8192 --recipe dp=8 --zero 3 --recompute none",
    "qwen2-7b 8 8 4096",
    "llama-3-8b 8 8 8192 --recipe dp=8 --zero 3 --recompute none --freeze *_proj --freeze embed_tokens",
    "gemma-7b 16 8 4096 --recipe dp=8,tp=2 --zero 2 --recompute none --set fused_loss=true",
    "gemma-2-2b 4 4 4096 --recipe dp=4 --zero 0 --recompute none --precision bf16-true",
    "llama-3-70b 64 16 4096 --recipe dp=2,tp=4,pp=8 --zero 1 --microbatch 1 --recompute none --interleave 1",
    "llama-3-8b 16 2 65536 --recipe dp=2,cp=8 --zero 3 --set recompute_layers=8",
    "mixtral-8x7b 64 64 4096 --recipe dp=64 --zero 3 --recompute none",
    "olmoe-1b-7b 8 16 4096 --recipe dp=8,ep=4 --zero 1 --microbatch 1 --recompute none",
]
LLAMA = "samples/llama3-8b.yaml --dim=batch=8,layers=8"
GRAPHS = [
    (LLAMA, "--devices=8 --recipe=dp=8 --optimizer-shard --recompute=none"),
    (LLAMA, "--devices=8 --recipe=dp=2,tp=4 --optimizer-shard --microbatch=2 --recompute=full"),
    ("tests/data/models/llama3_8b_2l.pt2 --dim=batch=2", "--devices=2 --recipe=dp=2 --zero=0 --recompute=none"),
    ("tests/data/models/resnet50.onnx", "--devices=2 --recipe=dp=2 --zero=0 --recompute=none"),
    ("tests/data/models/vit_base_2l.onnx", "--devices=1"),
    (LLAMA, "--devices=4 --recipe=pp=4 --microbatch=1 --interleave=1 --recompute=none"),
    (LLAMA, "--devices=8 --recipe=dp=2,tp=2,pp=2 --microbatch=1 --interleave=2 --optimizer-shard --recompute=full"),
    ("tests/data/models/gpt2_2l.pt2", "--devices=1 --microbatch=1"),
    ("tests/data/models/gpt2_2l.pt2", "--devices=2 --recipe=pp=2 --microbatch=1 --interleave=1"),
]


def config_of(name):
    if name in FILES:
        return json.loads(FILES[name].read_text())
    return WRITTEN.get(name) or PUBLISHED[name]


def planned(model, options, folder):
    """The plan's cost, and its export."""
    options = [*options, *["--memory=none"] * any("--recipe" in each for each in options)]
    assert run(["plan", *model, "--target=torch", *options, f"-o{folder}/plan.json"]) == 0
    assert run(["export", *model, f"--plan={folder}/plan.json", "--to=torch", f"-o{folder}/plan.py"]) == 0
    return json.loads((folder / "plan.json").read_text())["cost"], module_of((folder / "plan.py").read_text())


def fullest_stage(cost):
    return [sum(stage["memory"].values()) for stage in cost["stages"]].index(cost["memory_bytes"])


@pytest.mark.parametrize("case", CASES)
def test_the_native_peak_is_the_tracked_one(case, tmp_path):
    name, devices, batch, seq, *options = case.split()
    (tmp_path / "config.json").write_text(json.dumps(config_of(name)))
    model = [str(tmp_path), f"--dim=batch={batch},seq={seq}"]
    cost, plan = planned(model, [f"--devices={devices}", *options], tmp_path)
    rank = fullest_stage(cost) * plan.STAGE_RANKS
    tracked = native_peak(plan, transformers.AutoConfig.from_pretrained(tmp_path), rank, int(seq) <= MASKED_TOKENS)
    print(f"planned {cost['memory_bytes'] / 2**30:.2f} GiB, tracked {tracked / 2**30:.2f}")
    assert cost["memory_bytes"] == pytest.approx(tracked, rel=0.03)


@pytest.mark.parametrize(("model", "options"), GRAPHS)
def test_the_operator_level_peak_is_the_tracked_one(model, options, tmp_path):
    path, *dims = model.split()
    cost, plan = planned([str(ROOT / path), *dims], options.split(), tmp_path)
    tracked = operator_peak(plan, fullest_stage(cost) * plan.STAGE_RANKS)
    print(f"planned {cost['memory_bytes'] / 2**30:.2f} GiB, tracked {tracked / 2**30:.2f}")
    assert cost["memory_bytes"] == pytest.approx(tracked, rel=0.03)
