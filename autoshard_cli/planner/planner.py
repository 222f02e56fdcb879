"""From a graph, a cluster and options to a plan, for the framework that is named or else the fastest."""

from typing import get_args

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.errors import InputError, NoPlanFitsError
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.options import Offload, Options
from autoshard_cli.plan.schema import Plan
from autoshard_cli.planner.attempts import Attempt, fastest_framework
from autoshard_cli.planner.request import workload_of
from autoshard_cli.search.agenda import Progress


def make_plan(graph: Graph, topology: Topology, options: Options, progress: Progress | None = None) -> Plan:
    if options.offload == "auto":
        return _with_least_offloading(graph, topology, options, progress)
    workload = workload_of(graph, topology, options)
    target = options.target
    if options.cost_model == "bytes":
        target = "mindspore"
    elif target == "auto" and (options.search != "dp" or _has_pins(graph)):
        target = "any"
    if target == "auto":
        return fastest_framework(workload, progress)
    return Attempt(workload, target, progress).plan()


def _with_least_offloading(graph: Graph, topology: Topology, options: Options, progress: Progress | None) -> Plan:
    """A plan that a framework runs with offloading comes before one that none runs without."""
    unlaunchable, refusals = [], []
    for offload in get_args(Offload):
        try:
            plan = make_plan(graph, topology, options.model_copy(update={"offload": offload}), progress)
        except NoPlanFitsError as error:
            refusals.append(error)
        except InputError:
            if offload == "none":
                raise
        else:
            if plan.target != "any" or not plan.alternatives:
                return plan
            unlaunchable.append(plan)
    if unlaunchable:
        return unlaunchable[0]
    raise min(refusals, key=lambda error: error.least)


def _has_pins(graph: Graph) -> bool:
    return any(op.strategy is not None or op.stage is not None for op in graph.ops)
