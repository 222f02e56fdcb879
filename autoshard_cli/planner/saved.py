"""A saved plan's choices, costed afresh."""

from math import inf, isclose

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.errors import InputError
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.options import Memory
from autoshard_cli.plan.origin import graph_digest, topology_digest
from autoshard_cli.plan.planned_graph import rewritten
from autoshard_cli.plan.schema import Plan
from autoshard_cli.planner.assemble import Proof, assemble
from autoshard_cli.planner.baselines import baseline_rows, perfect_sharing
from autoshard_cli.planner.configuration import as_run
from autoshard_cli.planner.overflow import saved_plan_does_not_fit
from autoshard_cli.planner.request import Request
from autoshard_cli.planner.restore import restore, restored_configuration
from autoshard_cli.planner.setup import Setup

_BASELINE_TOLERANCE = 1e-3
_AGAIN = "Leave --plan out to search again."


def require_same_graph(graph: Graph, saved: Plan) -> None:
    if saved.origin.graph != graph_digest(graph):
        _require_same_operators(graph, saved)
        raise InputError("the saved plan was made for other shapes, types or attributes", _fix(graph, saved))


def _fix(graph: Graph, saved: Plan) -> str:
    flags = _lost_flags(graph, saved)
    return f"It was made with {flags}." if flags else _AGAIN


def _lost_flags(graph: Graph, saved: Plan) -> str:
    """The flags that would give the graph the saved plan's sizes and float type."""
    sizes = saved.model.dims
    flags = [f"--dim {name}={sizes[name]}" for name, size in graph.dims.items() if sizes.get(name, size) != size]
    before = {use.tensor: use.dtype for op in saved.ops for use in op.inputs}
    given = [name for name in (*graph.parameters, *graph.inputs) if graph.tensors[name].dtype == graph.dtype]
    dtypes = {before[name] for name in given if name in before and not saved.origin.options.precision} - {graph.dtype}
    return " ".join(flags + [f"--dtype {dtype}" for dtype in dtypes if len(dtypes) == 1])


def adopt(
    graph: Graph, topology: Topology, saved: Plan, rank: int = 0, memory: Memory = None, target: str | None = None
) -> Plan:
    """The saved plan's choices with every figure and step worked out anew, for this graph and this cluster."""
    _require_same_operators(graph, saved)
    if saved.devices != topology.devices:
        raise InputError(f"the saved plan is for {saved.devices} devices, not {topology.devices}", _AGAIN)
    request = Request.of_plan(graph, topology, saved, target).changed(
        rank=rank, memory=memory or saved.origin.options.memory
    )
    setup, solution = restore(request, saved)
    configuration = restored_configuration(setup, solution, saved)
    solution = as_run(request, solution, configuration)
    overflow = saved_plan_does_not_fit(request, solution) if solution.outcome.memory > request.limit else None
    changes_framework = saved.configuration is not None and target not in (None, saved.target)
    if overflow and (changes_framework or not outgrew_its_limit(saved, graph, topology, memory)):
        raise overflow
    unchanged = (saved.origin.graph, saved.origin.topology) == (graph_digest(graph), topology_digest(topology))
    unchanged &= (saved.cost.memory_limit or inf) == request.limit
    if unchanged and not target and isclose(solution.outcome.seconds, saved.cost.objective, rel_tol=1e-9):
        proof, alternatives = (
            Proof(saved.cost.lower_bound, saved.space, saved.baselines, saved.recipe),
            saved.alternatives,
        )
    else:
        # What the first search proved no longer holds.
        tied, space = Setup(request), "nothing: a saved plan, bounded by perfect sharing"
        proof, alternatives = Proof(perfect_sharing(tied), space, baseline_rows(tied, _BASELINE_TOLERANCE), None), []
    plan = assemble(setup, solution, proof, configuration)
    plan.alternatives = alternatives
    if overflow:
        plan.model.notes.append(f"as costed now, {str(overflow).rstrip('.')}")
    if flags := _lost_flags(graph, saved):
        plan.model.notes.append(f"the plan was saved with {flags}; these figures are for the model as given now")
    for op, before in zip(plan.ops, saved.ops, strict=True):
        op.candidates = before.candidates
    return plan


def outgrew_its_limit(saved: Plan, graph: Graph, topology: Topology, memory: Memory) -> bool:
    """It fitted when it was saved, and only our figures have changed since, so it must still open."""
    if memory is not None or saved.origin.graph != graph_digest(graph):
        return False
    if saved.origin.stated_topology is None:
        return saved.hardware.topology == topology.name
    return saved.origin.topology == topology_digest(topology)


def _require_same_operators(model: Graph, saved: Plan) -> None:
    graph = rewritten(model, saved.origin.options)
    for op, planned in zip(graph.ops, saved.ops, strict=False):
        if (op.name, op.type, op.inputs) != (planned.name, planned.type, tuple(use.tensor for use in planned.inputs)):
            cause = f"the graph has changed since the plan was saved, first at operator {op.name!r}"
            raise InputError(cause, _fix(model, saved), op.where)
    if len(graph.ops) != len(saved.ops):
        cause = f"the saved plan has {len(saved.ops)} operators, and the graph {len(graph.ops)}"
        raise InputError(cause, _fix(model, saved))
