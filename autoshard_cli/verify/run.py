"""Prove a plan by running it on simulated devices and comparing it with one device."""

from collections.abc import Sequence

import numpy
from msgspec.structs import replace

from autoshard_cli import figures
from autoshard_cli.graph.axes import microbatch_obstacle, trace_axis
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.planned_graph import planned_graph
from autoshard_cli.plan.schema import Plan
from autoshard_cli.verify.budget import Trial, TrialBudget, choose_trial, largest_tensor
from autoshard_cli.verify.draw import draw
from autoshard_cli.verify.reading import read_executable
from autoshard_cli.verify.result import Divergence, Verification
from autoshard_cli.verify.simulation import Simulation
from autoshard_cli.verify.steps import FaultyPlanError
from autoshard_cli.verify.truth import TOLERANCE, true_gradients, true_values

_DEFAULT_BUDGET = TrialBudget()


def verify_plan(graph: Graph, plan: Plan, budget: TrialBudget = _DEFAULT_BUDGET) -> Verification:
    """Run the plan exactly as written. A wrong plan fails; only one too large to run raises InputError."""
    graph = planned_graph(graph, plan)
    try:
        trial = choose_trial(graph, read_executable(graph, plan), budget)
        with numpy.errstate(all="ignore"):
            found = _run(graph, plan, trial)
    except FaultyPlanError as error:
        found = Verification(False, (), error.divergence, (), ("The plan cannot be run as it is written.",))
    divergence = _admitted(graph, plan, found.divergence)
    return replace(found, passed=divergence is None, divergence=divergence)


def _run(real: Graph, plan: Plan, trial: Trial) -> Verification:
    executable = trial.executable
    graph, values, squeezed = draw(trial.graph, trained=executable.divisor is not None)
    simulation = Simulation(graph, executable, true_values(graph, values))
    simulation.forward()
    divergence = simulation.divergence
    blind = [error.name for error in simulation.errors if numpy.isnan(values[error.name]).any()]
    if executable.divisor is not None:
        shape = graph.tensors[graph.objective].shape
        weights = numpy.random.default_rng(1).normal(size=shape) if shape else numpy.ones(())
        gradients = true_gradients(graph, values, weights)
        simulation.backward(weights, gradients)
        telling = [name for name, truth in gradients.items() if truth.is_telling]
        blind += [name for name in graph.parameters if name in gradients and name not in telling]
        divergence = divergence or _common_scale(plan, simulation, telling) or simulation.divergence

    order = {name: position for position, name in enumerate(graph.tensors)}
    errors = sorted(simulation.errors, key=lambda error: (error.kind == "gradient", order[error.name]))
    not_run = (*_left_out(real, plan, trial), *_caveats(real, plan, squeezed, blind))
    return Verification(divergence is None, tuple(errors), divergence, _what_ran(plan, trial), not_run)


def _common_scale(plan: Plan, simulation: Simulation, names: Sequence[str]) -> Divergence | None:
    """Blame the loss if every gradient is off by one factor."""
    ratios = {f"{ratio:.6g}" if (ratio := simulation.ratios.get(name)) else None for name in names}
    if len(ratios) != 1 or None in ratios or plan.loss is None:
        return None
    rank = simulation.executable.rank(simulation.executable.instructions[plan.loss.op].stage, 0)
    reason = f"every gradient is {ratios.pop()} times one device's; see the loss divisor, which is {plan.loss.divisor}"
    return Divergence(plan.loss.op, rank, f"{reason}, and the mirrors")


def _admitted(graph: Graph, plan: Plan, found: Divergence | None) -> Divergence | None:
    """Add what the plan itself, or the graph, says against it."""
    stage_size = plan.devices // max(1, plan.schedule.stages)
    causes = [
        Divergence(op.name, op.stage * stage_size, f"under cross_batch each device keeps its own result of {op.name!r}")
        for op in plan.ops
        if op.keeps_own_result
    ]
    causes += [
        Divergence(
            plan.loss.op,
            min(parameter.stages, default=0) * stage_size,
            f"loss_repeated_mean and gradients_mean scale the gradient of {parameter.name!r} by "
            f"{parameter.gradient_scale:.6g}",
        )
        for parameter in plan.parameters
        if plan.loss and parameter.gradient_scale != 1 and parameter.name in graph.differentiated
    ]
    causes += [
        Divergence(
            op.name, op.stage * stage_size, f"loss_divisor is {op.loss_divisor} on {op.name!r}, unlike loss.divisor"
        )
        for op in plan.ops
        if plan.loss and op.name == plan.loss.op and op.loss_divisor != plan.loss.divisor
    ]
    if found and plan.schedule.microbatches > 1 and (why := microbatch_obstacle(graph, trace_axis(graph, "batch", 0))):
        causes.append(replace(found, reason=f"the batch cannot be run in microbatches, because {why}"))
    if found and causes:
        return replace(found, reason=f"{found.reason} ({causes[0].reason})")
    return found or next(iter(causes), None)


def _what_ran(plan: Plan, trial: Trial) -> tuple[str, ...]:
    executable, graph = trial.executable, trial.graph
    stages = len({instruction.stage for instruction in executable.instructions.values()})
    sizes = f"on a shrunken twin that keeps every cut ({largest_tensor(graph)})" if trial.shrunken else "at full size"
    where = figures.counted(len(executable.ranks) * stages, "simulated device")
    where += f" in {stages} stages" if stages > 1 else ""
    passes = f" in {executable.passes} microbatches" if executable.passes > 1 else ""
    steps = figures.counted(len(plan.comm), "step")
    compared = "Every tensor" if executable.divisor is None else "Every tensor and every parameter's gradient"
    return (
        f"All groups, stages and slice shapes were followed at full size, through {steps}.",
        f"{figures.counted(len(graph.ops), 'operator')} ran on {where}{passes}, {sizes}.",
        f"{compared} was compared on every rank with one device, in float64, to a relative {TOLERANCE:g}.",
    )


def _left_out(real: Graph, plan: Plan, trial: Trial) -> list[str]:
    said = ["The real sizes were not run."] if trial.shrunken else []
    said += trial.reductions
    said += [
        f"One device ran the {axis} padded to {size:,} too, so the model without padding was not compared."
        for axis, size in plan.model.padded.items()
    ]
    if trial.executable.divisor is None:
        why = "the plan has no loss" if plan.loss is None else f"no trainable parameter moves {real.objective!r}"
        said.append(f"No gradients were compared, because {why}.")
    return said


def _caveats(graph: Graph, plan: Plan, squeezed: Sequence[str], blind: Sequence[str]) -> list[str]:
    unknown = list(dict.fromkeys(op.type for op in graph.ops if op.definition.kernel is None))
    recomputed = [op.name for op in plan.ops if op.recomputed]
    sentences = (
        (unknown, "There is no kernel for {}. A stand-in with the same rule ran, which does not test the rule itself."),
        (squeezed, "The inputs of {} were squeezed into a range that gives finite values and slopes, in both runs."),
        (blind, "One device gets zero or NaN for {}, so that comparison proves little."),
        (recomputed, "Backward ran every operator again from its inputs, not from the fewer tensors kept for {}."),
    )
    return [sentence.format(figures.names(list(map(repr, names)), 3)) for names, sentence in sentences if names]
