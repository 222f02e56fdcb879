"""A solution written out as a plan. Whatever search found it, the time model costs it here."""

from math import ceil, inf
from typing import NamedTuple

import numpy as np

from autoshard_cli.cost.optimizer import state_bytes
from autoshard_cli.graph.flops import needed_flops
from autoshard_cli.plan.options import Recipe
from autoshard_cli.plan.origin import graph_digest, topology_digest
from autoshard_cli.plan.schema import (
    Baseline,
    Configuration,
    Cost,
    Hardware,
    Loss,
    Model,
    Origin,
    Plan,
    PlannedSchedule,
)
from autoshard_cli.planner import breakdown
from autoshard_cli.planner.axis_names import mesh_axis_names
from autoshard_cli.planner.comm import Communication
from autoshard_cli.planner.confidence import confidence
from autoshard_cli.planner.configuration import as_run
from autoshard_cli.planner.listing import Listing
from autoshard_cli.planner.request import Request
from autoshard_cli.planner.setup import Setup
from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.solution import Chosen, Solution
from autoshard_cli.sharding.layout import Matrix, coarsen
from autoshard_cli.sharding.mesh import Mesh
from autoshard_cli.sharding.placement import Placement
from autoshard_cli.sharding.recipe import RecipeLayout
from autoshard_cli.sharding.site import Site, Stored


class Proof(NamedTuple):
    """What the search learnt besides the solution."""

    bound: float
    space: str
    baselines: list[Baseline]
    recipe: Recipe | None


def assemble(setup: Setup, found: Solution, proof: Proof, configuration: Configuration) -> Plan:
    request, graph, topology = setup.request, setup.request.graph, setup.request.topology
    sites = [v for v, subject in enumerate(setup.cost_graph.variables) if isinstance(subject, Site)]
    placements = {variable: found.placement(variable) for variable in sites}
    model, as_read = request.workload.graph, request.workload.model
    mesh = found.space.matrix if isinstance(found.space, Mesh | RecipeLayout) else None
    if mesh and not (request.options.mesh or setup.timed.pins):
        mesh, placements = _on_coarsest_mesh(mesh, placements)
    if mesh and not any(each.matrix == mesh for each in placements.values()):
        mesh = None
    storages = {variable: (found.storage(variable),) for variable in found.problem.storages}

    def costed(context: SearchContext) -> Solution:
        problem = context.settled(placements, found.problem.passes, storages)
        return Solution.of(found.space, problem, found.evaluator, [0] * len(found.picks))

    solution = as_run(request, costed(setup.timed), configuration)
    comm = Communication(setup, solution)
    listing = Listing(comm, mesh, found.problem.domains)
    axes = []
    if mesh is not None:
        axes = mesh_axis_names({v: setup.cost_graph.site(v) for v in sites}, placements, len(mesh) or 1)
    loss = None
    if request.policy.training:
        position, slot = graph.producers[graph.objective]
        loss = Loss(op=graph.ops[position].name, tensor=graph.objective, divisor=listing.divisor(position, slot))
    if setup.searched is setup.timed:
        objective = solution.outcome.seconds
    else:
        # Candidates are priced in bulk, which can route a move otherwise than the steps that are printed.
        objective = (found if isinstance(found.space, Chosen) else costed(setup.searched)).outcome.seconds
    return Plan(
        devices=request.devices,
        rank=request.options.rank,
        model=Model(
            name=graph.name,
            operators=len(graph.ops),
            parameters=model.parameter_count,
            total_parameters=sum(
                as_read.tensors[name].elements for name, each in as_read.parameters.items() if not each.buffer
            ),
            padded=request.padding,
            forward_flops=model.forward_flops,
            opaque=[op.name for op in graph.ops if op.definition.opaque],
            dims=dict(graph.dims),
            notes=[*graph.notes, *request.framework.assumptions(request.habits, configuration)],
        ),
        hardware=Hardware(
            topology=topology.name,
            device=topology.device.name,
            memory=topology.device.memory,
            levels=[(level.name, level.size) for level in topology.levels],
        ),
        origin=Origin(
            graph=graph_digest(as_read),
            topology=topology_digest(topology),
            options=request.options.model_copy(update={"rank": 0}),
            stated_topology=dict(topology.stated),
            given_dims=dict(sorted(as_read.given_dims.items())),
        ),
        space=proof.space,
        schedule=_schedule(solution, configuration, mesh, axes),
        inputs=listing.inputs(),
        ops=listing.operators(),
        parameters=listing.parameters(),
        comm=comm.steps,
        groups=comm.groups,
        loss=loss,
        cost=_cost(setup, solution, objective, min(proof.bound, objective)),
        baselines=proof.baselines,
        recipe=proof.recipe,
        target=request.framework.name,
        configuration=configuration,
    )


def _on_coarsest_mesh(mesh: Matrix, placements: dict[int, Placement]) -> tuple[Matrix, dict[int, Placement]]:
    matrix, rows = coarsen(
        mesh, np.array([each.factors for each in placements.values()], np.int64).reshape(-1, len(mesh))
    )
    pairs = zip(placements.items(), rows.tolist(), strict=True)
    return matrix, {variable: each._replace(matrix=matrix, factors=tuple(row)) for (variable, each), row in pairs}


def _schedule(
    solution: Solution, configuration: Configuration, mesh: Matrix | None, axes: list[str]
) -> PlannedSchedule:
    segments = solution.evaluator.recomputation.segments
    has_passes = configuration.stages * configuration.microbatches > 1
    return PlannedSchedule(
        mesh=None if mesh is None else list(mesh or [1]),
        stages=configuration.stages,
        interleave=configuration.interleave,
        microbatches=configuration.microbatches,
        microbatch=configuration.microbatch,
        order="fill-drain" if has_passes and solution.evaluator.partition.fill_drain else "1F1B",
        recompute=configuration.recompute,
        recomputed_layers=len(set(segments[segments >= 0].tolist())),
        axes=axes,
    )


def _cost(setup: Setup, solution: Solution, objective: float, bound: float) -> Cost:
    request, analysis, seconds = setup.request, setup.cost_graph.analysis, solution.outcome.seconds
    flops = needed_flops(request.workload.graph, request.policy.training)
    peak = setup.time_model.roofline.peak(
        "float8" if request.workload.precision == "fp8-mixed" else request.graph.dtype
    )
    samples = analysis.batch.size / seconds if analysis.batch.factors and seconds else None
    has_tokens = samples and analysis.sequence.factors and analysis.structure.mixers
    low, high, unchecked = confidence(request.workload, request.framework.name)
    return Cost(
        objective=objective,
        lower_bound=bound,
        gap=max(0.0, round(objective / bound - 1, 9)) if bound > 0 else float(objective > 0),
        step_seconds=seconds,
        step_seconds_range=(low * seconds, high * seconds),
        unchecked=unchecked,
        memory_bytes=ceil(solution.outcome.memory),
        memory_limit=None if request.limit == inf else int(request.limit),
        host_memory_bytes=_host_memory(request, solution),
        time=breakdown.time_by_kind(solution),
        stages=breakdown.stage_costs(solution),
        live_at_peak=breakdown.live_at_peak(solution),
        mfu=flops / (seconds * request.devices * peak) if seconds else 0.0,
        samples_per_second=samples,
        tokens_per_second=samples * analysis.sequence.extent if samples and has_tokens else None,
    )


def _host_memory(request: Request, solution: Solution) -> int | None:
    """No topology states the host's memory, so what offloading asks of it is only said."""
    habits, cost_graph = request.habits, solution.problem.cost_graph
    if habits.offload == "none":
        return None
    total = 0.0
    for name, variable in cost_graph.storage_variables.items():
        stored, tensor = cost_graph.variables[variable], request.graph.tensors[name]
        assert isinstance(stored, Stored)
        if stored.trained:
            total += tensor.elements * (state_bytes(stored, habits) + habits.master_bytes + habits.gradient_bytes)
        if habits.offload == "parameters":
            total += stored.quantised_bytes * tensor.elements if stored.quantised_bytes else tensor.bytes
    return ceil(total)
