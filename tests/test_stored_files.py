"""Files of every released format version still open, whole. They are never regenerated."""

import json

import pytest

from autoshard_cli import api
from tests.graphs import ROOT


def contains(now, stored):
    if isinstance(stored, dict):
        return all(key in now and contains(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(contains, now, stored))
    return now == stored


@pytest.mark.parametrize("folder", sorted((ROOT / "tests/data/stored").iterdir()), ids=lambda folder: folder.name)
def test_a_stored_plan_opens_verifies_and_is_costed_on_its_stored_graph_and_topology(folder):
    graph, stored = api.load(folder / "graph.yaml"), api.load_plan(folder / "plan.json")
    assert contains(json.loads(api.to_json(stored)), json.loads((folder / "plan.json").read_bytes()))
    assert api.verify(graph, stored).passed
    afresh = api.plan(graph, plan=folder / "plan.json", topology=folder / "topology.yaml")
    assert [op.strategy for op in afresh.ops] == [op.strategy for op in stored.ops]
