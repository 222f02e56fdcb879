"""Filling in a strategy file. The keys are as MindSpore 2.10 saves them."""

import json

import pytest

from autoshard_cli.errors import InputError
from autoshard_cli.readers.model import read_model
from tests.export.exporting import exported

GRAPH = """
inputs: {x: {shape: [16, 16]}}
parameters: {w1: {shape: [16, 16]}, w2: {shape: [16, 16]}, w3: {shape: [16, 16]}}
ops:
  - {name: block.left, type: MatMul, inputs: [x, w1], strategy: [[4, 1], [1, 2]]}
  - {name: block.right, type: MatMul, inputs: [x, w2], strategy: [[2, 1], [1, 4]]}
  - {name: block.sum, type: Add, inputs: [block.right, block.left], strategy: [[2, 4], [2, 4]]}
  - {name: half, type: Mul, inputs: [block.sum], attrs: {scalar: 0.5}, strategy: [[1, 8]]}
  - {name: head, type: MatMul, inputs: [half, w3], strategy: [[1, 8], [8, 1]]}
"""
NETWORK = "Default/network-Net/"
FILLED = {
    "Default/_VirtualDataset-op0": [[1, 1]],
    NETWORK + "MatMul-op0": [[1, 8], [8, 1]],
    NETWORK + "Mul-op0": [[1, 8], []],
    NETWORK + "block-Block/Add-op0": [[2, 4], [2, 4]],
    NETWORK + "block-Block/MatMul-op0": [[2, 1], [1, 4]],  # the sum reads the right product first
    NETWORK + "block-Block/MatMul-op1": [[4, 1], [1, 2]],
}
SAVED = {key: [[1] * len(cuts) for cuts in strategy] for key, strategy in FILLED.items()}


def file_of(strategies):
    items = {key: {"parallel_strategy": strategy, "stage": 0} for key, strategy in strategies.items()}
    return {"current_stage": 0, "parallel_strategy_item": items}


def filled(folder, template):
    (folder / "graph.yaml").write_text(GRAPH)
    (folder / "saved.json").write_text(json.dumps(template))
    graph = read_model(str(folder / "graph.yaml"), {}, None)
    return json.loads(exported("mindspore", graph, 8, folder / "saved.json")[1])


def test_operators_are_matched_by_cell_type_and_order(tmp_path):
    assert filled(tmp_path, file_of(SAVED)) == file_of(FILLED)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (file_of(SAVED | {NETWORK + "ReLU-op0": [[1, 1]]}), "ReLU-op0"),
        (file_of({key: x for key, x in SAVED.items() if "Add" not in key}), "block.sum"),
        (file_of(SAVED | {NETWORK + "MatMul-op0": [[1, 1, 1], [1, 1]]}), r"operands of rank \[3, 2\]"),
        (file_of({key.replace("block-", "other-"): x for key, x in SAVED.items()}), "no operator's name says"),
        (file_of({"head": [[1, 1]]}), "'head' is not the name of an operator"),
        ({"current_stage": 0}, "parallel_strategy_item"),
    ],
)
def test_a_file_of_another_network_is_refused(tmp_path, template, cause):
    with pytest.raises(InputError, match=f"saved.json.*{cause}"):
        filled(tmp_path, template)
