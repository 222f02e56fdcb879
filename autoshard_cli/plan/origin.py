"""Digests of what a plan was made from."""

import hashlib
import json

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.graph.model import Graph, Op


def graph_digest(graph: Graph) -> str:
    """Of what is computed. Pins are left out: they steer a search, and a saved plan needs none."""
    attrs = {key: _given_attributes(op) for key, op in {id(op.attrs): op for op in graph.ops}.items()}
    ops = [(op.name, op.type, op.inputs, attrs[id(op.attrs)]) for op in graph.ops]
    given = [graph.tensors[name] for name in sorted({*graph.inputs, *graph.parameters})]
    frozen = sorted(name for name, parameter in graph.parameters.items() if not parameter.trainable)
    return _digest([ops, [(t.name, t.shape, t.dtype) for t in given], frozen, graph.outputs, graph.loss])


def topology_digest(topology: Topology) -> str:
    """Of what the user stated, so that a new constant or a refitted preset is not a change of theirs."""
    return _digest([topology.stated, topology.devices])


def _given_attributes(op: Op) -> str:
    """Without the defaults, so that a new attribute leaves the digests of stored plans valid."""
    defaults = op.definition.attrs
    return json.dumps({k: v for k, v in op.attrs.items() if k not in defaults or v != defaults[k]}, sort_keys=True)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, check_circular=False).encode()).hexdigest()[:16]
