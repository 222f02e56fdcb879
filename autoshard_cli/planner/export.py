"""Hand a plan to a framework, as one file."""

from collections import Counter
from pathlib import Path

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.errors import Diagnostic, InputError, NoPlanFitsError, Tell
from autoshard_cli.figures import duration, size
from autoshard_cli.frameworks.registry import framework
from autoshard_cli.graph.model import Graph
from autoshard_cli.graph.structure import structure_of
from autoshard_cli.plan.options import Memory, Options
from autoshard_cli.plan.schema import Plan
from autoshard_cli.planner.planner import make_plan
from autoshard_cli.planner.request import Request, workload_of
from autoshard_cli.planner.saved import adopt, outgrew_its_limit


def export_plan(
    target: str, graph: Graph, topology: Topology, plan: Plan, template: Path | None, tell: Tell = lambda _: None
) -> str:
    """The file's text. What the target cannot express is refused by name, and `tell` gets remarks for the user."""
    if template and target != "mindspore":
        raise InputError("--template fills in a MindSpore strategy file, so it needs --to mindspore")
    request = Request.of_plan(graph, topology, plan, target)
    assert plan.configuration
    request.framework.require(request.workload, plan.configuration, plan)
    if plan.cost.memory_limit is not None and plan.cost.memory_bytes > plan.cost.memory_limit:
        tell(
            f"warning: as costed now, the saved plan needs {size(plan.cost.memory_bytes)} on a device, over the limit "
            f"of {size(plan.cost.memory_limit)}. Leave out --plan for one that fits."
        )
    for remark in request.framework.remarks(request.workload):
        tell(remark)
    if host := plan.cost.host_memory_bytes:
        tell(f"Offloading needs at least {size(host)} of host memory, over all nodes.")
    if template is None:
        return request.framework.write(request.workload, plan)
    from autoshard_cli.frameworks.mindspore.template import fill_template

    text = fill_template(graph, plan, template)
    tell(
        "A strategy file holds no context settings, such as optimizer sharding. "
        "Export again without --template for a module that sets them and loads the file."
    )
    return text


def saved_plan_for(target: str, graph: Graph, topology: Topology, saved: Plan, memory: Memory, tell: Tell) -> Plan:
    """A saved plan, costed as `target` runs it: the same recipe and settings, or else the same layouts."""
    if saved.target == target and saved.configuration:
        return adopt(graph, topology, saved, memory=memory)
    options = _same_settings(graph, saved, target)
    title = framework(target).title
    try:
        if options and _goes_by_recipe(graph, topology, saved, options):
            plan = _replanned(graph, topology, saved, options, memory)
        else:
            plan = adopt(graph, topology, saved, memory=memory, target=target)
            request = Request.of_plan(graph, topology, plan)
            assert plan.configuration
            request.framework.require(request.workload, plan.configuration, plan)
    except InputError as error:
        if saved.target == target:
            raise
        other = Diagnostic(
            f"the plan was saved without --target {target}", "Save it again with that, or leave out --plan."
        )
        raise InputError.of([other, *error.problems]) from None
    except NoPlanFitsError as error:
        advice = f"Leave out --plan to search among {title}'s own plans."
        message = f"with the saved plan's layout and settings in {title}, {error}\n  {advice}"
        raise NoPlanFitsError(message, error.least) from None
    cost = plan.cost
    tell(
        f"As {title} runs it, the saved plan takes {duration(cost.step_seconds)} a step and {size(cost.memory_bytes)}."
    )
    return plan


def _goes_by_recipe(graph: Graph, topology: Topology, saved: Plan, options: Options) -> bool:
    """Or else by its layouts. Without a configuration only those say what was planned, so they stand if they can."""
    if saved.model.padded:
        return True  # its layouts are for sizes that the model has only in the plan's own framework
    requests = [Request.of(workload_of(graph, topology, options), options.target)]
    if saved.configuration is None:
        requests.append(Request.of_plan(graph, topology, saved, options.target))
    return all(request.framework.layouts == "recipes" for request in requests)


def _replanned(graph: Graph, topology: Topology, saved: Plan, options: Options, memory: Memory) -> Plan:
    try:
        return make_plan(graph, topology, options.model_copy(update={"memory": memory or options.memory}))
    except NoPlanFitsError:
        if saved.configuration or not outgrew_its_limit(saved, graph, topology, memory):
            raise
    plan = make_plan(graph, topology, options.model_copy(update={"memory": "none"}))
    plan.cost.memory_limit = saved.cost.memory_limit
    return plan


def _same_settings(graph: Graph, saved: Plan, target: str) -> Options | None:
    """The options that fix the saved plan's recipe and schedule; None if it is no recipe."""
    options, schedule, stated = saved.origin.options, saved.schedule, saved.configuration
    recipe = stated.recipe if stated else saved.recipe
    if recipe is None:
        return None
    if stated is None and structure_of(graph).experts.factors:
        recipe = recipe.model_copy(update={"etp": recipe.tp})  # a plan that states no `etp` cuts its experts by `tp`
    recomputed = stated.recomputed_layers if stated else _most_recomputed(graph, saved)
    settings = {
        "grad_accumulation_step": schedule.microbatches,
        "recompute_layers": recomputed if schedule.recompute == "full" and recomputed else None,
        "stage_layers": tuple(stated.layers) if stated and stated.stages > 1 and stated.layers else None,
        "context": stated.context if stated else None,
    }
    fixed = {
        "target": target,
        "recipe": recipe,
        "mesh": None,
        "zero": stated.zero if stated else max((parameter.zero for parameter in saved.parameters), default=0),
        "recompute": schedule.recompute,
        "interleave": schedule.interleave,
        "microbatch": None,
        "settings": options.settings.model_copy(update=settings),
    }
    return options.model_copy(update=fixed)


def _most_recomputed(graph: Graph, saved: Plan) -> int:
    """Layers in one chunk."""
    ends = (saved.ops[layer.last] for layer in structure_of(graph).layers)
    return max(Counter(op.chunk for op in ends if op.recomputed).values(), default=0)
