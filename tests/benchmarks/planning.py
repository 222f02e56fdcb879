"""Whole commands against the time that importing the five core libraries takes, and against MindSpore's planner.

    MINDSPORE_PYTHON=... python -m tests.benchmarks.planning [WORD ...]

Times are CPU seconds, the least of three runs. Words pick the rows whose names contain them. Exits 1 on a miss.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.graphs import CONFIGS, LLAMA, ROOT, mlp

PEERS, MODELS = ROOT / "tests/data/peer-graphs", ROOT / "tests/data/models"
RUN_MODELS = ROOT / "tests/data/runs/models"
IMPORTS = [sys.executable, "-c", "import typer, pydantic, yaml, numpy, rich"]
AUTOSHARD = [Path(sys.executable).with_name("autoshard"), "plan"]
MLP = ROOT / "samples/mlp.yaml"
PEER_PATIENCE = 90  # seconds


class Case(NamedTuple):
    name: str
    model: Path
    options: str
    times: float  # the most, in imports
    megabytes: float = 500
    gap: float = 0.005


LLAMA_405B = CONFIGS / "llama-3.1-405b.json", "--devices 16384 --dim batch=2048 --dim seq=8192"
EXPERTS_256, TIGHT_EXPERTS = CONFIGS / "moe256.json", "--devices 1920 --dim batch=15360 --memory 30GiB"
WIDE_MLP = "--devices 5040 --dim batch=5040 --dim hidden=5040"
CASES = [
    Case("Llama sample, 8", LLAMA, "--devices 8", 4, 200),
    Case("Llama-3-8B config, 8", CONFIGS / "llama-3-8b.json", "--devices 8", 3),
    Case("Llama-3-70B, 1,024", CONFIGS / "llama-3-70b.json", "--devices 1024 --dim batch=1024 --dim seq=8192", 5),
    Case("Llama-3.1-405B, 16,384", *LLAMA_405B, 6),
    Case("Llama-3.1-405B, 16,384, any", LLAMA_405B[0], f"{LLAMA_405B[1]} --target any", 10),
    Case("Qwen3-235B, 768", CONFIGS / "qwen3-235b.json", "--devices 768", 10),
    Case("DeepSeek-V3, 2,048", RUN_MODELS / "deepseek-v3.json", "--devices 2048", 15),
    Case("gpt-oss-120b, 1,024", RUN_MODELS / "gpt-oss-120b.json", "--devices 1024", 15),
    Case("T5 under a tight limit, 8", MODELS / "t5_base_2l.pt2", "--devices 8 --memory 153791078", 25, gap=0.1),
    Case("256 experts under a tight limit, 1,920", EXPERTS_256, TIGHT_EXPERTS, 25),
    Case("256 experts under a tight limit, any", EXPERTS_256, f"{TIGHT_EXPERTS} --target any", 25, gap=0.1),
    Case("MLP, 5,040", MLP, WIDE_MLP, 25, gap=0.1),
    Case("MLP, 5,040, any", MLP, f"{WIDE_MLP} --target any", 25, gap=0.1),
    Case("MLP, 2,520, bytes", MLP, "--devices 2520 --dim batch=5040 --dim hidden=5040 --cost-model bytes", 5),
    Case("Llama .pt2, 8x8", MODELS / "llama3_8b_32l.pt2", "--devices 64 --mesh 8x8", 10, 300),
    Case("transformer-12, 64", PEERS / "transformer-12.yaml", "--devices 64", 5),
    Case("transformer-12, 512", PEERS / "transformer-12.yaml", "--devices 512", 20),
    Case("transformer-12, 64, bytes", PEERS / "transformer-12.yaml", "--devices 64 --cost-model bytes", 5),
    Case("transformer-12, 512, bytes", PEERS / "transformer-12.yaml", "--devices 512 --cost-model bytes", 20),
]


def measure(command, runs=3):
    """CPU seconds and megabytes."""
    found = []
    for _ in range(runs):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, command
        found.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6))
    return min(found)


def plan(model, options, runs=3):
    return measure([*AUTOSHARD, model, *options.split()], runs)


def against_imports(case):
    imports, (seconds, megabytes) = measure(IMPORTS)[0], plan(case.model, case.options)
    text = subprocess.check_output([*AUTOSHARD, case.model, *case.options.split(), "--format", "json"])
    times, gap = seconds / imports, json.loads(text)["cost"]["gap"]
    words = f"{seconds:.2f} s = {times:.1f} imports (at most {case.times}), {megabytes:.0f} MB, gap {gap:.2%}"
    return words, times <= case.times and megabytes < case.megabytes and gap <= case.gap


def serving():
    options = "--devices 8 --input-tokens 2048 --output-tokens 512 --max-tpot 30ms"
    seconds = measure([AUTOSHARD[0], "serve", CONFIGS / "llama-3-70b.json", *options.split()])[0]
    times = seconds / measure(IMPORTS)[0]
    return f"{seconds:.2f} s = {times:.1f} imports (at most 6)", times <= 6


def ten_times_the_layers():
    few, many = (plan(LLAMA, f"--devices 8 --memory none --dim layers={layers}")[0] for layers in (32, 320))
    return f"{many:.2f} s = {many / few:.1f} times as long (at most 10)", many <= 10 * few


def recursive_search():
    """Widths are drawn at random, so that there are no identical layers to solve once."""

    def with_operators(count):
        draw = random.Random(0)
        widths = [draw.choice([256, 512, 1024, 2048]) for _ in range(count // 2 + 1)]
        with tempfile.TemporaryDirectory() as folder:
            graph = Path(folder, "graph.json")
            graph.write_text(json.dumps(mlp(widths, batch=4096)))
            return plan(graph, "--devices 64 --search recursive --cost-model bytes --memory none", runs=1)

    imports, (fewer, _), (seconds, megabytes) = measure(IMPORTS)[0], with_operators(10_000), with_operators(100_000)
    words = f"{seconds:.1f} s = {seconds / imports:.0f} imports (at most 130), {megabytes:.0f} MB"
    words += f", {seconds / fewer:.1f} times as long as a tenth of them (at most 12)"
    return words, seconds <= 130 * imports and seconds <= 12 * fewer


def mindspore(document, patience=PEER_PATIENCE):
    """The CPU seconds of MindSpore's compile on 64 devices, or None if it does not finish."""
    command = [os.environ["MINDSPORE_PYTHON"], "-m", "tests.benchmarks.mindspore_search", "64"]
    try:
        done = subprocess.run(command, input=json.dumps(document), timeout=patience, text=True, capture_output=True)
    except subprocess.TimeoutExpired:
        return None
    assert done.returncode == 0, done.stderr[-2000:]
    return float(done.stdout.split()[-1])


def mlp_beside_mindspore():
    model = PEERS / "mlp-64.yaml"
    theirs = mindspore(yaml.safe_load(model.read_bytes()), patience=4 * PEER_PATIENCE)
    assert theirs, "MindSpore did not finish"
    same, default = (plan(model, f"--devices 64 --cost-model {each}")[0] for each in ("bytes", "time"))
    words = f"its {theirs:.1f} s is {theirs / same:.0f} times our {same:.2f} s (at least 30)"
    return f"{words}, and {theirs / default:.0f} times our {default:.2f} s under the time model", theirs >= 30 * same


def one_layer_in_mindspore():
    model = PEERS / "transformer-12.yaml"
    document = yaml.safe_load(model.read_bytes())
    theirs = mindspore(document | {"ops": document["ops"][: len(document["ops"]) // 12]})
    ours = plan(model, "--devices 64 --cost-model bytes")[0]
    words = f"{theirs:.1f} s" if theirs else f"not done in {PEER_PATIENCE} s"
    return f"{words}, against our {ours:.2f} s for all twelve (at least 30 times)", (
        theirs or PEER_PATIENCE
    ) >= 30 * ours


def main(words):
    rows = {case.name: lambda case=case: against_imports(case) for case in CASES}
    rows["serve Llama-3-70B, 8"] = serving
    rows["Llama sample, ten times the layers"] = ten_times_the_layers
    rows["recursive search, 100,000 operators"] = recursive_search
    rows["MindSpore, mlp-64"] = mlp_beside_mindspore
    rows["MindSpore, one layer of transformer-12"] = one_layer_in_mindspore
    missed = False
    for name, row in rows.items():
        if not words or any(word in name for word in words):
            text, met = row()
            print(f"{name:40}{text}{'' if met else '  MISSED'}", flush=True)
            missed |= not met
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
