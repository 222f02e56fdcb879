"""MindSpore compiles exported strategies, and derives the plan's layouts and groups. MINDSPORE_PYTHON has it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from autoshard_cli.readers.model import read_model
from tests.export.exporting import SLOW_DEVICES, exported

ROOT = Path(__file__).parents[2]
RANK = 5
ATTENTION = """
inputs: {x: {shape: [8, 16, 64]}}
parameters:
  {gain: {shape: [64]}, bias: {shape: [64]}, wq: {shape: [8, 64, 64]}, wk: {shape: [8, 64, 64]}, wo: {shape: [16, 64]}}
ops:
  - {name: norm, type: LayerNorm, inputs: [x, gain, bias], attrs: {begin_norm_axis: -1, begin_params_axis: -1}}
  - {name: q, type: BatchMatMul, inputs: [norm, wq]}
  - {name: k, type: BatchMatMul, inputs: [norm, wk], strategy: [[2, 1, 1], [2, 1, 4]]}
  - {name: keys, type: Transpose, inputs: [k], attrs: {perm: [0, 2, 1]}}
  - {name: scaled, type: Mul, inputs: [keys], attrs: {scalar: 0.125}}
  - {name: scores, type: BatchMatMul, inputs: [q, scaled], strategy: [[2, 1, 4], [2, 4, 1]]}
  - {name: shares, type: Softmax, inputs: [scores]}
  - {name: rows, type: Reshape, inputs: [shares], attrs: {shape: [128, 16]}}
  - {name: out, type: MatMul, inputs: [rows, wo]}
  - {name: total, type: ReduceSum, inputs: [out]}
loss: total
"""
CLASSIFIER = """
inputs: {ids: {shape: [32], dtype: int32}, labels: {shape: [32], dtype: int32}}
parameters: {table: {shape: [256, 128]}, w1: {shape: [128, 512]}, b1: {shape: [512]}, w2: {shape: [64, 512]}}
ops:
  - {name: embed, type: Gather, inputs: [table, ids]}
  - {name: up, type: MatMul, inputs: [embed, w1]}
  - {name: biased, type: BiasAdd, inputs: [up, b1]}
  - {name: act, type: ReLU, inputs: [biased]}
  - {name: logits, type: MatMul, inputs: [act, w2], attrs: {transpose_b: true}}
  - {name: hot, type: OneHot, inputs: [labels], attrs: {depth: 64}}
  - {name: losses, type: SoftmaxCrossEntropyWithLogits, inputs: [logits, hot]}
  - {name: mean, type: ReduceMean, inputs: [losses]}
loss: mean
"""
# How each type is built and called, where that is not `Type()` on its inputs.
PRIMITIVES = {
    "LayerNorm": ("-1, -1", ""),
    "MatMul": ("{transpose_a}, {transpose_b}", ""),
    "Transpose": ("", ", tuple({perm})"),
    "Reshape": ("", ", tuple({shape})"),
    "Gather": ("", ", {axis}"),
    "Mul": ("", ", {scalar}"),
    "OneHot": ("", ", {depth}, ms.Tensor(1.0), ms.Tensor(0.0)"),
}
SCRIPT = """
import mindspore as ms, numpy as np, sharding

class Network(ms.nn.Cell):
    def __init__(self):
        super().__init__()
        {members}

    def construct(self, {inputs}):
        {body}

def build():
    network = Network()
    sharding.configure_parameters(network)
    step = ms.nn.TrainOneStepCell(network, ms.nn.SGD(network.trainable_params())).set_train()
    return step, [ms.Tensor(np.zeros(shape, dtype)) for shape, dtype in {batch}]
"""
CASES = {
    "sample": (None, {}),
    "sample, by rows": (None, {"search": "data-parallel", "optimizer_shard": True, "optimizer_shard_size": 4}),
    "attention": (ATTENTION, {}),
    "classifier": (CLASSIFIER, {}),
}


def script_of(graph):
    def spelled(name):
        return f"self.{name}" if name in graph.parameters else name.replace(":", "_")

    members = [f"self.{x} = ms.Parameter(np.zeros({graph.tensors[x].shape}, 'float32'))" for x in graph.parameters]
    body = []
    for op in graph.ops:
        settings, constants = (each.format(**op.attrs) for each in PRIMITIVES.get(op.type, ("", "")))
        members.append(f"self.{op.name} = sharding.shard({op.name!r}, ms.ops.{op.type}({settings}))")
        body.append(
            f"{', '.join(map(spelled, op.outputs))} = self.{op.name}({', '.join(map(spelled, op.inputs))}{constants})"
        )
    batch = [(graph.tensors[name].shape, graph.tensors[name].dtype) for name in graph.inputs]
    members, body = "\n        ".join(members), "\n        ".join([*body, f"return {graph.loss}"])
    return SCRIPT.format(members=members, inputs=", ".join(graph.inputs), body=body, batch=batch)


def compiled(folder, *mode, rank=RANK):
    command = [os.environ["MINDSPORE_PYTHON"], ROOT / "tests/frameworks/mindspore_compile.py", folder, str(rank), *mode]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "report.json").read_text())


def prepared(case, folder):
    text, options = CASES[case]
    (folder / "slow.yaml").write_text(SLOW_DEVICES)
    (folder / "graph.yaml").write_text(text or (ROOT / "samples/mindspore/network.yaml").read_text())
    graph = read_model(str(folder / "graph.yaml"), {}, None)
    if text:
        (folder / "train.py").write_text(script_of(graph))
    else:
        shutil.copy(ROOT / "samples/mindspore/train.py", folder)

    def export(template=None):
        return exported("mindspore", graph, 8, template, str(folder / "slow.yaml"), rank=RANK, **options)

    (folder / "sharding.py").write_text(export()[1])
    return export


def owners(matrix, tensor_map):
    """For each dimension, the part of it that each rank holds."""
    matrix, tensor_map = np.ravel(matrix), np.ravel(tensor_map)
    places = np.unravel_index(np.arange(8), matrix)
    return [[0] * 8 if axis < 0 else places[-1 - axis].tolist() for axis in tensor_map]


def assert_agrees(plan, report):
    for op in plan.ops:
        if op.type != "Reshape":
            ours = [owners(op.device_matrix, use.map) for use in op.inputs + op.outputs if use.map]
            theirs = [owners(*layout) for layout in report["operators"][op.name]]
            assert [each for each in theirs if each] == ours, op.name
    steps = [step for step in plan.comm if step.group and step.role != "redistribution"]
    assert sorted(report["groups"]) == sorted([step.role, step.kind, plan.groups[step.group]] for step in steps)
    assert report["stored"].items() >= {each.name: each.stored_slice for each in plan.parameters}.items()


@pytest.mark.parametrize("case", CASES)
def test_mindspore_derives_the_plans_layouts_and_groups(tmp_path, case):
    plan, _ = prepared(case, tmp_path)()
    assert_agrees(plan, compiled(tmp_path))


@pytest.mark.parametrize("case", ["sample", "attention"])
def test_mindspore_loads_its_own_file_filled_in(tmp_path, case):
    export, path = prepared(case, tmp_path), tmp_path / "strategies.json"
    compiled(tmp_path, "SAVE", rank=0)
    saved = json.loads(path.read_text())
    plan, text = export(path)
    assert json.loads(text) != saved
    path.write_text(text)
    assert_agrees(plan, compiled(tmp_path, "LOAD"))
