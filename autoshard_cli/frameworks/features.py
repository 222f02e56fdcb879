"""Objections that several frameworks share. Each yields nothing where its feature is not in use."""

from collections.abc import Callable, Iterator
from functools import lru_cache

from autoshard_cli.errors import Diagnostic, InputError
from autoshard_cli.frameworks.base import Framework, Workload
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.schema import Configuration, Plan

SEARCH_AGAIN = "Leave out --plan, and export searches within what the framework can run."
ONE_PASS = "Plan one pass with a smaller --dim batch, and accumulate gradients in the training loop."


def ends_in_loss(graph: Graph) -> bool:
    """Its one result is a scalar, so a pass over a microbatch can go backward as soon as it has gone forward."""
    return graph.outputs == (graph.objective,) and not graph.tensors[graph.objective].shape


def pipeline(framework: Framework, configuration: Configuration) -> Iterator[Diagnostic]:
    if configuration.stages > 1:
        yield framework.cannot(f"a pipeline of {configuration.stages} stages", "Plan with --pipeline 1.")


def microbatches(framework: Framework, configuration: Configuration, unless: str = "") -> Iterator[Diagnostic]:
    if configuration.microbatches > 1:
        yield framework.cannot(f"a step of several microbatches{unless}", ONE_PASS)


def recomputation(framework: Framework, configuration: Configuration) -> Iterator[Diagnostic]:
    if configuration.recompute != "none":
        yield framework.cannot("recomputation", "Plan with --recompute none.")


def zero(framework: Framework, configuration: Configuration, plan: Plan | None, *levels: int) -> Iterator[Diagnostic]:
    """For a framework that shards by rows."""
    fix = "Plan with --optimizer-shard, which shards weights and optimizer state by rows."
    if found := next((each for each in plan.parameters if each.zero in levels), None) if plan else None:
        yield framework.cannot(f"ZeRO {found.zero} of parameter {found.name!r}", fix)
    elif plan is None and configuration.zero in levels:
        yield framework.cannot(f"ZeRO {configuration.zero}", fix)


def fp8(framework: Framework, workload: Workload) -> Iterator[Diagnostic]:
    if workload.precision == "fp8-mixed":
        yield framework.cannot("fp8-mixed", "Give --precision bf16-mixed.")


def untrue_gradients(framework: Framework, workload: Workload) -> Iterator[Diagnostic]:
    """MindSpore's settings and attributes under which gradients are not those of one device."""
    settings = workload.options.settings
    if workload.training and (settings.gradients_mean or not settings.loss_repeated_mean):
        fix = "Leave gradients_mean and loss_repeated_mean at their defaults."
        yield framework.cannot("a gradient that is a multiple of the true one", fix)
    if name := _first_cross_batch(workload.graph):
        fix = "Remove the attribute, so that the devices add up their results."
        yield framework.cannot(f"cross_batch on operator {name!r}", fix)


@lru_cache(maxsize=4)
def _first_cross_batch(graph: Graph) -> str | None:
    return next((op.name for op in graph.ops if op.rule.cross_batch is not None), None)


def refusals(check: Callable[[], object]) -> Iterator[Diagnostic]:
    """What a step of the export raises, as objections."""
    try:
        check()
    except InputError as error:
        yield from error.problems
