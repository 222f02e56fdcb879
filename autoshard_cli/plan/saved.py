"""Saved plans: reading one, and costing its choices afresh."""

from math import isclose
from pathlib import Path

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.errors import InputError
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.assemble import Proof, assemble
from autoshard_cli.plan.breakdown import saved_plan_does_not_fit
from autoshard_cli.plan.origin import graph_digest, topology_digest
from autoshard_cli.plan.planner import Planner
from autoshard_cli.plan.request import Request
from autoshard_cli.plan.restore import restore
from autoshard_cli.plan.schema import Plan
from autoshard_cli.plan.setup import Setup
from autoshard_cli.readers.document import read_document
from autoshard_cli.readers.limits import FileLimits

_LIMITS = FileLimits(bytes=512 * 2**20, values=10**8)
_AGAIN = "Leave --plan out to search again."


def read_plan(path: Path) -> Plan:
    return read_document(path, Plan, _LIMITS)


def require_same_graph(graph: Graph, saved: Plan) -> None:
    if saved.origin.graph != graph_digest(graph):
        _require_same_operators(graph, saved)
        changed = [name for name, size in graph.dims.items() if saved.model.dims.get(name, size) != size]
        hint = " ".join(f"--dim {name}={saved.model.dims[name]}" for name in changed)
        cause = "the saved plan was made for other shapes, types or attributes"
        raise InputError(cause, f"It was made with {hint}." if hint else _AGAIN)


def adopt(graph: Graph, topology: Topology, saved: Plan, rank: int) -> Plan:
    """The saved plan's choices with every figure and step worked out anew, for this graph and this cluster."""
    _require_same_operators(graph, saved)
    if saved.devices != topology.devices:
        raise InputError(f"the saved plan is for {saved.devices} devices, not {topology.devices}", _AGAIN)
    request = Request(graph, topology, saved.origin.options.model_copy(update={"rank": rank}))
    setup, solution = restore(request, saved)
    if solution.outcome.memory > request.limit:
        raise saved_plan_does_not_fit(request, solution)

    unchanged = (saved.origin.graph, saved.origin.topology) == (graph_digest(graph), topology_digest(topology))
    unchanged &= saved.cost.memory_limit in (request.limit, None if request.options.memory == "none" else 0)
    if unchanged and isclose(solution.outcome.seconds, saved.cost.objective, rel_tol=1e-9):
        proof = Proof(saved.cost.lower_bound, saved.space, saved.baselines, saved.recipe)
    else:
        # What the first search proved no longer holds.
        planner = Planner(Setup(request))
        baselines = planner.describe(planner.data_parallel_baselines())
        proof = Proof(planner.perfect_sharing(), "the saved plan alone, against perfect sharing", baselines, None)
    plan = assemble(setup, solution, proof)
    for op, before in zip(plan.ops, saved.ops, strict=True):
        op.candidates = before.candidates
    return plan


def _require_same_operators(graph: Graph, saved: Plan) -> None:
    for op, planned in zip(graph.ops, saved.ops, strict=False):
        if (op.name, op.type, op.inputs) != (planned.name, planned.type, tuple(use.tensor for use in planned.inputs)):
            cause = f"the graph has changed since the plan was saved, first at operator {op.name!r}"
            raise InputError(cause, _AGAIN, op.where)
    if len(graph.ops) != len(saved.ops):
        raise InputError(f"the saved plan has {len(saved.ops)} operators, and the graph {len(graph.ops)}", _AGAIN)
