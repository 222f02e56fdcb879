"""From a plan's JSON back to a solution, checking that each choice in it is one that the graph allows."""

from math import prod

import numpy as np

from autoshard_cli.errors import InputError
from autoshard_cli.frameworks.placements import plainest
from autoshard_cli.graph.axes import microbatch_obstacle
from autoshard_cli.graph.model import Op
from autoshard_cli.plan.schema import Configuration, Map, Plan, PlannedOp, PlannedParameter, map_axes
from autoshard_cli.planner.configuration import configuration_of
from autoshard_cli.planner.request import Request
from autoshard_cli.planner.setup import Setup
from autoshard_cli.search.cost_graph import CostGraph
from autoshard_cli.search.evaluator import StepEvaluator
from autoshard_cli.search.pipeline import Partition
from autoshard_cli.search.recompute import Recomputation, segments_of
from autoshard_cli.search.solution import Solution
from autoshard_cli.sharding.candidates import cuttable, on_mesh
from autoshard_cli.sharding.mesh import AxisUse, Mesh
from autoshard_cli.sharding.placement import REPEAT, Finish, Placement
from autoshard_cli.sharding.recipe import RecipeLayout
from autoshard_cli.sharding.site import Site
from autoshard_cli.sharding.storage import Storage


def restore(request: Request, saved: Plan) -> tuple[Setup, Solution]:
    """The solution is costed by the request's cost model."""
    try:
        return _restore(request, saved)
    except InputError as error:
        raise error.within("the saved plan", None) from None


def _restore(request: Request, saved: Plan) -> tuple[Setup, Solution]:
    parameters = {parameter.name: parameter for parameter in saved.parameters}

    def storages(name: str) -> tuple[Storage, ...]:
        if name not in parameters:
            raise InputError(f"parameter {name!r} is missing")
        return (_storage(request, saved, parameters[name]),)

    setup = Setup(
        request,
        may_tie=False,
        open_sums=any(use.partial for op in saved.ops for use in op.outputs),
        shared={layout.tensor for op in saved.ops for layout in op.shared},
        storages=storages,
    )
    cost_graph, graph, passes = setup.cost_graph, request.graph, saved.schedule.microbatches
    evaluator = _evaluator(cost_graph, saved, request.habits.fill_drain)
    devices = request.devices // evaluator.partition.stages
    if passes < 1 or cost_graph.analysis.batch.size % passes:
        raise InputError(f"{passes} microbatches do not divide the batch of {cost_graph.analysis.batch.size}")
    if passes > 1 and (obstacle := microbatch_obstacle(graph, cost_graph.analysis.batch)):
        raise InputError(f"microbatches would change the result: {obstacle}")

    scattering = {step.op for step in saved.comm if (step.role, step.kind) == ("forward", "ReduceScatter")}
    placements = {v: setup.timed.pinned(cost_graph.site(v), devices) for v in cost_graph.input_variables.values()}
    for position, variable in cost_graph.operator_variables.items():
        op, planned, site = graph.ops[position], saved.ops[position], cost_graph.site(variable)
        placement = _placement(op, planned, site, op.name in scattering)
        placements[variable] = _checked(op, site, passes, devices, placement)
        if op.strategy is not None and placement.strategy(op.rule) != op.strategy:
            raise InputError(f"operator {op.name!r} is now pinned to another strategy", None, op.where)
        shared = {layout.tensor: layout for layout in planned.shared}
        for slot, name in enumerate(op.outputs):
            if (fan := cost_graph.fan_variables.get(name)) is not None:
                made = placement.layout(op.rule, len(op.inputs) + slot)
                matrix = tuple(shared[name].device_matrix) if name in shared else made.matrix
                roles = _roles(matrix, shared[name].map) if name in shared else made.roles
                placements[fan] = _checked(
                    op, cost_graph.site(fan), passes, devices, Placement(matrix, roles, Finish.REDUCE)
                )

    picks = [0] * len(cost_graph.variables)
    mesh = saved.schedule.mesh and Mesh.of(*((size, AxisUse.FREE) for size in saved.schedule.mesh))
    if mesh and prod(mesh.matrix) != devices:
        raise InputError(f"its mesh does not hold {devices} devices")
    return setup, Solution.of(mesh or None, setup.searched.settled(placements, passes), evaluator, picks)


def _evaluator(cost_graph: CostGraph, saved: Plan, fill_drain: bool) -> StepEvaluator:
    graph, stages, interleave = cost_graph.graph, saved.schedule.stages, saved.schedule.interleave
    chunks = [op.chunk for op in saved.ops]
    if min(stages, interleave) < 1 or saved.devices % stages or stages * interleave > len(chunks):
        raise InputError(f"{stages} stages of {interleave} chunks are impossible")
    if set(chunks) != set(range(stages * interleave)) or any(op.stage != op.chunk % stages for op in saved.ops):
        raise InputError("its operators' stages and chunks do not match its schedule")
    for position, op in enumerate(graph.ops):
        sources = [graph.producers[name][0] for name in op.inputs if name in graph.producers]
        if any(chunks[at] > chunks[position] for at in sources if at not in graph.constant_ops):
            raise InputError(f"operator {op.name!r} reads a result of a later stage")
        if stages > 1 and op.stage not in (None, chunks[position] % stages):  # one stage sets the pins aside
            raise InputError(f"operator {op.name!r} is now pinned to another stage", None, op.where)
    partition = Partition.of(graph, stages, interleave, np.array(chunks, np.int64))
    partition = partition.filled_and_drained if fill_drain else partition
    mode = saved.schedule.recompute
    segments = np.where([op.recomputed for op in saved.ops], segments_of(cost_graph.analysis, partition, mode), -1)
    return StepEvaluator(cost_graph, partition, Recomputation(mode, segments))


def _placement(op: Op, planned: PlannedOp, site: Site, scatters: bool) -> Placement:
    numbers: dict[str | None, int] = {factor.name: index for index, factor in enumerate(op.rule.factors)}
    numbers[None] = REPEAT
    if len(planned.factors) != len(planned.device_matrix) or not numbers.keys() >= set(planned.factors):
        raise InputError(f"operator {op.name!r} cuts factors that its rule, {op.rule}, does not have")
    finish = Finish.SCATTER if scatters and op.rule.scatters else Finish.REDUCE
    if not site.completes and any(use.partial for use in planned.outputs):
        finish = Finish.CARRY
    if planned.device_matrix == [1] and planned.factors == [None]:
        return Placement((), (), finish)
    return Placement(tuple(planned.device_matrix), tuple(numbers[name] for name in planned.factors), finish)


def _roles(matrix: tuple[int, ...], tensor_map: Map) -> tuple[int, ...]:
    dims = {a: dim for dim, entry in enumerate(tensor_map) for a in map_axes(entry)}
    return tuple(dims.get(axis, REPEAT) for axis in reversed(range(len(matrix))))


def _checked(op: Op, site: Site, passes: int, devices: int, placement: Placement) -> Placement:
    if len(placement.matrix) > 64 or min(placement.matrix, default=1) < 1 or prod(placement.matrix) != devices:
        raise InputError(f"the device matrix of operator {op.name!r} does not hold {devices} devices")
    axes = [(size, factor) for size, factor in zip(placement.matrix, placement.factors, strict=True) if size > 1]
    allowed = all(factor == REPEAT or factor in cuttable(site.rule) for _, factor in axes)
    matrix, choices = tuple(size for size, _ in axes), tuple((factor,) for _, factor in axes)
    known = all(REPEAT <= factor < len(site.rule.factors) for factor in placement.factors)
    if not (allowed and known and len(on_mesh(site, passes, matrix, choices).factors)):
        raise InputError(f"the cuts of operator {op.name!r} do not fit its shapes", "Leave --plan out to search again.")
    return placement


def _storage(request: Request, saved: Plan, parameter: PlannedParameter) -> Storage:
    stated = saved.configuration
    if parameter.zero not in range(4):
        raise InputError(f"parameter {parameter.name!r} has no ZeRO level from 0 to 3")
    if parameter.zero:
        return Storage.of(parameter.zero, stated.recipe if stated else None)
    if parameter.stored_slice != parameter.slice:
        return Storage(by_rows=True, group=saved.origin.options.optimizer_shard_size or 0)
    if stated and stated.zero and request.framework.layouts == "recipes":
        # A parameter with one shard is listed without ZeRO, and yet passes through the buffers of the plan's level.
        common = Storage.of(stated.zero, stated.recipe)
        if any(map(common.is_like, request.storages(parameter.name))):
            return common
    return Storage()


def restored_configuration(setup: Setup, solution: Solution, saved: Plan) -> Configuration:
    """Worked out anew. It keeps the saved recipe only if the operators and parameters lie as that says."""
    found, stated = configuration_of(setup.request, solution), saved.configuration
    levels = {parameter.zero for parameter in saved.parameters} - {0}
    if stated is None or not levels <= {stated.zero}:
        return found.model_copy(update={"zero": max(levels, default=found.zero) if len(levels) < 2 else None})
    found = found.model_copy(update={"zero": stated.zero})
    if stated.recipe is None or stated.recipe.devices != saved.devices or stated.recipe.pp != found.stages:
        return found
    layout = RecipeLayout.of(stated.recipe, stated.context, setup.cost_graph.analysis.structure.head_groups)
    variables = setup.cost_graph.operator_variables.values()
    placed = {(setup.cost_graph.site(variable), solution.placement(variable)) for variable in variables}
    for site, placement in placed:
        if site.pin is None and plainest(placement) != plainest(
            layout.candidates(site, found.microbatches).placement(0)
        ):
            return found
    microbatch = max(1, setup.cost_graph.analysis.batch.size // found.microbatches // stated.recipe.dp)
    return found.model_copy(update={"recipe": stated.recipe, "context": stated.context, "microbatch": microbatch})
