"""Installed outside the checkout, from a wheel and from a git URL, autoshard does its main job."""

import json
import shutil
import subprocess
import sys
import venv

import pytest

from tests.graphs import CONFIGS, LLAMA, ROOT


def from_wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT], check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def from_git(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_plan_verify_and_export(source, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "-q", source(tmp_path)], check=True)
    shutil.copy(LLAMA, tmp_path / "llama.yaml")
    shutil.copy(CONFIGS / "gpt2.json", tmp_path / "config.json")

    def autoshard(line):
        return subprocess.check_output([tmp_path / "env/bin/autoshard", *line.split()], cwd=tmp_path, text=True)

    assert json.loads(autoshard("plan llama.yaml --devices 8 --format json"))["model"]["parameters"] == 8_030_261_248
    assert "<svg" in autoshard("plan config.json --devices 8 --format html")
    assert json.loads(autoshard("verify config.json --devices 4 --format json"))["passed"]
    for target in ("jax", "torch", "megatron"):
        assert autoshard(f"export config.json --devices 8 --to {target}")
