"""When nothing fits: the smallest change of each kind under which a plan does, with that plan's figures."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from autoshard_cli.api.job import Job
from autoshard_cli.cluster.topology import Topology
from autoshard_cli.errors import InputError, NoPlanFitsError
from autoshard_cli.figures import duration, size
from autoshard_cli.frameworks.registry import NAMES, framework
from autoshard_cli.graph.model import Graph
from autoshard_cli.graph.structure import structure_of
from autoshard_cli.plan.options import Options
from autoshard_cli.planner.attempts import Attempt
from autoshard_cli.planner.request import workload_of
from autoshard_cli.readers.topology_file import read_topology

Resize = Callable[[Mapping[str, int], int], Graph]
"""Reads the model again, with some dimensions changed and for a device count."""

_MOST_DOUBLINGS = 10
_SHORTEST_SEQUENCE = 512
_LORA_RANK = 16


class Remedy(NamedTuple):
    flags: str
    options: Options
    dims: Mapping[str, int] = {}
    devices: int | None = None


def with_remedies(error: NoPlanFitsError, job: Job, resize: Resize | None) -> NoPlanFitsError:
    """Only a transformer's training is searched quickly enough to be searched again several times."""
    options = job.arguments.options
    if job.saved or options.phase != "training" or not structure_of(job.graph).mixers:
        return error
    if options.mesh or options.search != "dp" or options.cost_model != "time":
        return error
    kinds = (_more_devices(job, error.least), _shorter(job) if resize else (), *_lighter(options))
    rows = [row for remedies in kinds if (row := _first_that_fits(job, remedies, resize))]
    if not rows:
        return error
    width = max(len(flags) for flags, _ in rows)
    lines = [f"    {flags:{width}}  {figures}" for flags, figures in rows]
    return NoPlanFitsError("\n".join([str(error), "  Any one of these would fit:", *lines]), error.least)


def _more_devices(job: Job, least: int) -> Iterator[Remedy]:
    options, devices = job.arguments.options, job.topology.devices
    limit = job.topology.memory_limit(options.memory)
    for doublings in range(1, _MOST_DOUBLINGS + 1):
        more, recipe = devices << doublings, options.recipe
        if least >> doublings > limit:  # memory shrinks at best in proportion
            continue
        if recipe is None:
            yield Remedy(f"--devices {more}", options, devices=more)
        else:
            wider = recipe.model_copy(update={"dp": recipe.dp << doublings})
            yield Remedy(
                f"--devices {more} --recipe {wider}", options.model_copy(update={"recipe": wider}), devices=more
            )


def _shorter(job: Job) -> Iterator[Remedy]:
    seq = job.graph.dims.get("seq", 0)
    while seq % 2 == 0 and (seq := seq // 2) >= _SHORTEST_SEQUENCE:
        yield Remedy(f"--dim seq={seq}", job.arguments.options, {"seq": seq})


def _lighter(options: Options) -> Iterator[list[Remedy]]:
    """Each kind of change, the mildest first."""

    def remedy(**fields: Any) -> Remedy:
        flags = " ".join(f"--{name} {value}" for name, value in fields.items())
        return Remedy(flags, options.model_copy(update=fields))

    if options.recompute in ("none", "selective"):
        yield [remedy(recompute="auto")]
    if not options.settings.fused_loss:
        fused = options.settings.model_copy(update={"fused_loss": True})
        yield [Remedy("--set fused_loss=true", options.model_copy(update={"settings": fused}))]
    if options.optimizer == "adamw" and not options.lora:
        yield [remedy(optimizer="adamw-8bit")]
    if options.offload == "none":
        yield [remedy(offload="optimizer"), remedy(offload="parameters")]
    if not options.lora:
        yield [remedy(lora=_LORA_RANK), remedy(lora=_LORA_RANK, quantize="nf4")]
    elif not options.quantize:
        yield [remedy(quantize="nf4")]


def _first_that_fits(job: Job, remedies: Iterable[Remedy], resize: Resize | None) -> tuple[str, str] | None:
    for remedy in remedies:
        with suppress(InputError):
            topology = read_topology(job.arguments.topology, remedy.devices) if remedy.devices else job.topology
            graph = resize(remedy.dims, topology.devices) if resize and (remedy.dims or remedy.devices) else job.graph
            if figures := _best(graph, topology, remedy.options):
                return remedy.flags, figures
    return None


def _best(graph: Graph, topology: Topology, options: Options) -> str | None:
    """Among plans that can be launched: `auto` does not fall back on `any` here."""
    workload = workload_of(graph, topology, options)
    attempts = (Attempt(workload, name) for name in (NAMES if options.target == "auto" else [options.target]))
    found = [(best.outcome, each.name) for each in attempts if (best := each.quick_solution)]
    if not found:
        return None
    outcome, name = min(found, key=lambda each: each[0].seconds)
    return f"{size(outcome.memory)}, {duration(outcome.seconds)} a step, {framework(name).title}"
