import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from autoshard_cli.cli.main import run

SAMPLES = Path(__file__).parents[2] / "samples"

CHAIN = """
name: chain
dims: {batch: 16, hidden: 32, depth: 3}
inputs: {x: {shape: [batch, hidden]}}
blocks:
  layer:
    inputs: [h]
    parameters: {w: {shape: [hidden, hidden]}}
    ops: [{name: mix, type: MatMul, inputs: [h, w]}, {name: act, type: Tanh, inputs: [mix]}]
    outputs: [act]
ops:
  - {name: layers, block: layer, repeat: depth, inputs: [x]}
  - {name: total, type: ReduceMean, inputs: [layers]}
loss: total
"""


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def autoshard(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds lesson.yaml and chain.yaml."""
    shutil.copy(SAMPLES / "lesson.yaml", tmp_path)
    (tmp_path / "chain.yaml").write_text(CHAIN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")

    def call(line, *more):
        code = run([*line.split(), *more])
        return Outcome(code, *capsys.readouterr())

    return call
