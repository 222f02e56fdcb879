"""A plan as a Python module of JAX partition specs, with the code that applies them."""

from autoshard_cli.errors import InputError
from autoshard_cli.frameworks.base import Workload
from autoshard_cli.frameworks.grid import Cuts, Grid
from autoshard_cli.frameworks.jax.layers import layer_positions, saved_results
from autoshard_cli.frameworks.jax.maxtext import maxtext_settings
from autoshard_cli.frameworks.jax.reduction import loss_reduction
from autoshard_cli.frameworks.jax.shards import may_stay_whole, shard_dimension
from autoshard_cli.frameworks.source import CallSource, call, copied, merged_imports, render
from autoshard_cli.graph.model import Graph, Op
from autoshard_cli.ops.registry import Family
from autoshard_cli.plan.schema import Plan, PlannedOp, PlannedParameter

_RUNTIME = [f"jax/runtime/{name}" for name in ("mesh", "placement", "operators", "accumulation")]


def stored_cuts(graph: Graph, plan: Plan, most_axes: int) -> dict[str, Cuts]:
    """Raises InputError if the plan lies on no mesh, or has shards that no spec gives."""
    grid = Grid("jax", graph, plan, most_axes)
    return {each.name: _stored(grid, each) for each in plan.parameters}


def _stored(grid: Grid, parameter: PlannedParameter) -> Cuts:
    cuts = grid.cuts(parameter.device_matrix, parameter.map)
    if parameter.name not in grid.gathers:
        return cuts
    axes = grid.move(grid.gathers[parameter.name]).axes
    dim = shard_dimension(parameter.slice, grid.count(axes))
    if dim is None and not may_stay_whole(parameter.shape):
        raise InputError(
            f"JAX cannot express ZeRO 3 of parameter {parameter.name!r}: no dimension of its slice {parameter.slice} "
            f"has {grid.count(axes)} equal blocks",
            "Shard over fewer replicas with fsdp= in --recipe, or give --optimizer-shard, which leaves it whole.",
        )
    return tuple(each + axes if at == dim else each for at, each in enumerate(cuts))


def jax_module(workload: Workload, plan: Plan, most_axes: int) -> str:
    graph = workload.graph
    grid = Grid("jax", graph, plan, most_axes)
    names = grid.names

    def spec(cuts: Cuts) -> CallSource:
        named = [tuple(names[axis] for axis in axes) for axes in cuts]
        return call("P", *(each[0] if len(each) == 1 else each or None for each in named))

    outputs, computed = _results(grid)
    layers = layer_positions(graph, plan)
    gathered_once = {name for name, step in grid.gathers.items() if step.when == "step"}
    assert plan.configuration
    maxtext, obstacles = maxtext_settings(workload, plan.configuration)
    return render(
        "jax.py.jinja",
        plan,
        imports=merged_imports(_RUNTIME),
        runtime=copied(*_RUNTIME),
        mesh=dict(zip(names, grid.sizes, strict=True)),
        maxtext=maxtext,
        obstacles=obstacles,
        loss_is_mean=loss_reduction(graph) != "sum",
        batch=grid.batch.size,
        frozen=[name for name in graph.parameters if name not in graph.differentiated],
        batch_dims={name: grid.batch.dims[name] for name in graph.inputs if name in grid.batch.dims},
        layers={name: (graph.ops[each[0]].name, graph.ops[each[-1]].name) for name, each in layers.items()},
        saved=saved_results(graph, plan, layers),
        recomputed=[op.name for op in plan.ops if op.recomputed and not op.constant],
        fused=[op.name for op, planned in zip(graph.ops, plan.ops, strict=True) if _is_fused(op, planned)],
        gathered_again=_gathered_again(graph, plan),
        gathered_once={
            each.name: spec(grid.cuts(each.device_matrix, each.map))
            for each in plan.parameters
            if each.name in gathered_once and plan.schedule.microbatches > 1
        },
        parameters={each.name: spec(_stored(grid, each)) for each in plan.parameters},
        inputs={name: spec(grid.arriving(name)) for name in graph.inputs},
        outputs={name: spec(cuts) for name, cuts in outputs.items()},
        computed={name: spec(cuts) for name, cuts in computed.items()},
        operands={
            op.name: [(name, spec(grid.wanted(at, slot))) for slot, name in enumerate(op.inputs)]
            for at, op in enumerate(graph.ops)
        },
        shapes={name: tensor.shape for name, tensor in graph.tensors.items()},
    )


def _results(grid: Grid) -> tuple[dict[str, Cuts], dict[str, Cuts]]:
    """Every result as its consumers find it, and those that are computed in another layout as they are computed."""
    outputs, computed = {}, {}
    for position, op in enumerate(grid.plan.ops):
        for slot, made in enumerate(op.outputs):
            cuts = grid.published(position, slot)
            is_shared = any(each.tensor == made.tensor for each in op.shared)
            if grid.axes(op.device_matrix, made.partial):
                # A spec cannot say "still a partial sum", so it names the layout in which the sum is completed.
                cuts = cuts if is_shared else grid.wanted(*grid.graph.consumers[made.tensor][0])
            elif is_shared:
                computed[made.tensor] = grid.cuts(op.device_matrix, made.map)
            outputs[made.tensor] = cuts
    return outputs, computed


def _is_fused(op: Op, planned: PlannedOp) -> bool:
    """JAX would keep the intermediate values of these, and the plan counts only their inputs."""
    keeps_inputs = op.rule.saved.inputs != ()
    return keeps_inputs and op.definition.family in (Family.ACTIVATION, Family.NORM) and not planned.recomputed


def _gathered_again(graph: Graph, plan: Plan) -> list[str]:
    """The operators that read a tensor whose gather repeats in backward, apart from those that run again anyway."""
    steps = [step for step in plan.comm if step.gather_again]
    readers = {step.op for step in steps}
    for step in steps:
        if step.role == "optimizer":
            readers.update(graph.ops[at].name for at, _ in graph.consumers[step.tensor])
    return [op.name for op in plan.ops if op.name in readers and not op.recomputed]
