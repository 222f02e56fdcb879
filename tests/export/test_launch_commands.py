"""The torchrun command of each export, as bash reads it, starts the planned ranks on the planned servers."""

import ast
import os
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from autoshard_cli.cli.main import run

ROOT = Path(__file__).parents[2]
CONFIG = f"{ROOT}/tests/data/configs/llama-3-8b.json --dim layers=1,seq=128,batch=24 --pipeline 1"
EXPORTS = {
    "megatron": (f"{CONFIG} --to megatron", "pretrain_gpt.py"),
    "torchtitan": (f"{CONFIG} --to torchtitan", "torchtitan.train"),
    "a config in torch": (f"{CONFIG} --to torch", "train.py"),
    "a graph in torch": (f"{ROOT}/samples/mlp.yaml --dim batch=24 --to torch", "train.py"),
}


def launch(text, **variables):
    if "\nlaunch() {" in text:
        command = f"{text}launch --lr 1"
    else:
        (command,) = (part for part in ast.get_docstring(ast.parse(text)).split("\n\n") if "torchrun" in part)
    script = f'torchrun() {{ printf "%s\\n" "$@"; }}\n{command}'
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize(
    ("preset", "servers"), [("h100-sxm", [2]), ("h100-sxm", [8, 4]), ("gb200-nvl72", [4, 4, 4])], ids=str
)
def test_each_server_starts_its_own_ranks(capsys, name, preset, servers):
    """An H100 server has 8 GPUs, and a tray of an NVL72 rack has 4."""
    options, program = EXPORTS[name]
    devices = sum(servers)
    assert run(f"export {options} --topology {preset} --devices {devices} --recipe dp={devices}".split()) == 0
    text, is_alone = capsys.readouterr().out, len(servers) == 1
    for node, processes in enumerate(servers):
        words = launch(text, NODE_RANK=str(node), MASTER_ADDR="first").stdout.splitlines()
        expected = {"--nproc-per-node": str(processes)}
        if not is_alone:
            expected |= {"--nnodes": str(len(servers)), "--node-rank": str(node), "--master-addr": "first"}
        assert dict(pairwise(words[: words.index(program)])).items() >= expected.items()
        assert name != "megatron" or words[-2:] == ["--lr", "1"]
    # Otherwise every server would take itself for the first, and wait for the others.
    assert ("NODE_RANK" in launch(text).stderr) != is_alone


@pytest.mark.parametrize(("name", "is_shown"), [("num_items_in_batch", True), ("scale", False)])
def test_a_module_shows_the_count_of_labels_only_if_it_takes_one(tmp_path, capsys, name, is_shown):
    (tmp_path / "graph.yaml").write_text(f"""
inputs: {{x: {{shape: [4, 8]}}, {name}: {{shape: []}}}}
parameters: {{w: {{shape: [8, 8]}}}}
ops: [{{name: y, type: MatMul, inputs: [x, w]}}, {{name: z, type: Div, inputs: [y, {name}]}}]
""")
    assert run(["export", str(tmp_path / "graph.yaml"), "--devices=1", "--to=torch"]) == 0
    text = capsys.readouterr().out
    assert ("num_items_in_batch=" in ast.get_docstring(ast.parse(text))) == is_shown
    assert "# on 1 device of" in text
