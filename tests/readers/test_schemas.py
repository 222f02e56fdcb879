import json

import jsonschema
import pytest
import yaml

from autoshard_cli.readers.schemas import graph_schema, topology_schema
from tests.readers.helpers import ROOT


def faults(schema, data):
    jsonschema.Draft202012Validator.check_schema(json.loads(json.dumps(schema, allow_nan=False)))
    return [error.json_path for error in jsonschema.Draft202012Validator(schema).iter_errors(data)]


@pytest.mark.parametrize(
    ("schema", "path"),
    [(graph_schema, f"samples/{name}.yaml") for name in ("lesson", "mlp", "wide-and-deep", "llama3-8b")]
    + [(topology_schema, f"configs/{name}.yaml") for name in ("h100-cluster", "custom-device")],
)
def test_editors_accept_the_examples(schema, path):
    data = yaml.safe_load((ROOT / path).read_text())
    assert faults(schema(), data | {"$schema": "schema.json", "x-anchors": [1]}) == []


def test_editors_mark_faults():
    steps = [{"name": "a"}, {"name": "b", "type": "Neg", "input": []}, {"name": "c", "type": "Own", "strategy": [1]}]
    graph = {"rules": {"Own": "... -> ..."}, "inputs": {"x": {}}, "ops": steps}
    assert sorted(faults(graph_schema(), graph)) == ["$.inputs.x", "$.ops[0]", "$.ops[1]", "$.ops[2].strategy"]
