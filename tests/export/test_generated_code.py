"""Generated modules are clean Python, stand alone, and hold a user's names as data."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from autoshard_cli.frameworks.source import literal
from autoshard_cli.graph.builder import GraphBuilder
from autoshard_cli.plan.options import Recipe
from autoshard_cli.readers.model import read_model
from tests.export.exporting import exported

ROOT = Path(__file__).parents[2]
TARGETS = ("jax", "torch", "mindspore")
AWKWARD = ['"""; import os #', "it's\na line\\", "{{ 7 * 7 }} {% raw %}", "вес\u2028\x00", "\U0001f600 $(date)"]


def awkward_graph():
    builder = GraphBuilder(" ".join(AWKWARD[:2]))
    builder.add_input(AWKWARD[0], [8, 8])
    builder.add_parameter(AWKWARD[1], [8, 8])
    builder.add_op(AWKWARD[2], "MatMul", AWKWARD[:2])
    builder.add_op(AWKWARD[3], "Maximum", [AWKWARD[2]], {"scalar": float("-inf")})
    builder.add_op(AWKWARD[4], "ReduceSum", [AWKWARD[3]])
    return builder.finish(AWKWARD[4])


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 4}
    (folder / "config.json").write_text(json.dumps(config))
    llama = read_model(str(folder), {"batch": 4, "seq": 8}, None)
    found = {f"awkward_{target}": exported(target, awkward_graph(), 4)[1] for target in TARGETS}
    for target in TARGETS:
        how = {"search": "data-parallel"} if target == "mindspore" else {"recipe": Recipe(dp=2, tp=2)}
        graph = replace(llama, config=None) if target == "torch" else llama
        found[f"llama_{target}"] = exported(target, graph, 4, optimizer_shard=True, **how)[1]
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "mixtral"}))
    mixtral = read_model(str(folder), {"batch": 4, "seq": 8}, None)
    for name, recipe in (("plain", Recipe(dp=2)), ("every_technique", Recipe(tp=2, cp=2, pp=2, ep=2))):
        found[f"native_{name}"] = exported("torch", mixtral, recipe.devices, recipe=recipe)[1]
    for name, text in found.items():
        (folder / f"{name}.py").write_text(text)
    return folder, found


@pytest.mark.parametrize("settings", [["--isolated"], ["--config", ROOT / "pyproject.toml"]], ids=["default", "ours"])
def test_ruff_finds_nothing(modules, settings):
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", *settings, modules[0]]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_module_imports_its_framework_and_the_standard_library(modules):
    for name, text in modules[1].items():
        nodes = list(ast.walk(ast.parse(text)))
        imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        allowed = {*TARGETS, "numpy", *["transformers", "safetensors", "peft"] * name.startswith("native")}
        assert {each.partition(".")[0] for each in imported} - sys.stdlib_module_names <= allowed, name


def test_copied_modules_define_each_name_once(modules):
    for name, text in modules[1].items():
        body = ast.parse(text).body
        defined = [node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        defined += [ast.unparse(node.targets[0]) for node in body if isinstance(node, ast.Assign)]
        assert len(defined) == len(set(defined)), name


@pytest.mark.parametrize("target", TARGETS)
def test_names_are_string_constants(modules, target):
    text = modules[1][f"awkward_{target}"]
    constants = {node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant)}
    assert constants >= set(AWKWARD[target == "mindspore" :])
    assert text.isascii()
    assert ast.get_docstring(ast.parse(text)).startswith("A sharding plan for")


@pytest.mark.parametrize("name", ["speculative-decoding: draft", "coding: unicode_escape\nraise SystemExit #"])
def test_a_name_is_not_taken_for_the_encoding(name):
    text = exported("jax", replace(awkward_graph(), name=name), 1)[1]
    assert ast.dump(ast.parse(text.encode())) == ast.dump(ast.parse(text))


@pytest.mark.parametrize("target", ["jax", "torch"])
def test_one_device_has_a_mesh_of_one(target):
    assert 'MESH = {\n    "model": 1,\n}' in exported(target, awkward_graph(), 1)[1]


def test_the_same_input_gives_the_same_bytes(modules):
    assert exported("torch", awkward_graph(), 4)[1] == modules[1]["awkward_torch"]


@pytest.mark.parametrize(
    "value",
    [{"a": (1,), "b": ()}, {"rows": [[0.5] * 70] * 2}, [tuple(AWKWARD) * 4], {"x": ((*range(80),),)}, (True, None)],
)
def test_a_literal_reads_back_and_fits_the_line(value):
    assert ast.literal_eval(literal(value)) == value
    assert max(map(len, literal(value).splitlines())) <= 120
