"""From flags to a job, and from a job to a plan."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from autoshard_cli.api.arguments import read_arguments
from autoshard_cli.api.job import Job, read_saved
from autoshard_cli.api.occasion import as_planned, occasion_of
from autoshard_cli.cli.flags import Planning
from autoshard_cli.cli.output import Destination, remark
from autoshard_cli.cli.progress import progress_bar
from autoshard_cli.errors import InputError, NoPlanFitsError
from autoshard_cli.graph.model import Graph, Occasion
from autoshard_cli.plan.schema import Plan
from autoshard_cli.plan.values import pairs
from autoshard_cli.readers.model import read_model

Given = TypeVar("Given")
Value = TypeVar("Value")


def read_flag(name: str, given: Given | None, parse: Callable[[Given], Value]) -> Value | None:
    try:
        return None if given is None else parse(given)
    except InputError as error:
        raise error.within(name, None) from None


def start(flags: Planning, *inputs: str | None, output_from_file: bool = False) -> tuple[Job, Destination]:
    """Read the options and the model. `inputs` are further files that the output must not overwrite."""
    given = flags._asdict()
    model, config = given.pop("model"), given.pop("config")
    given["dim"] = read_flag("--dim", flags.dim or None, lambda items: pairs(items, "--dim batch=64"))
    given["freeze"] = flags.freeze or None
    given["set"] = read_flag("--set", flags.set or None, lambda items: pairs(items, "--set beta=50"))
    arguments = read_arguments(given, config)
    if not output_from_file:  # an options file's `output` is its plan, which no other result may replace
        arguments = arguments._replace(output=flags.output)
        inputs = (*inputs, arguments.plan)
    inputs = (*inputs, model, f"{model}/config.json", config, arguments.topology)
    destination = Destination.of(arguments.output, arguments.format, *inputs)._replace(summary=arguments.summary)
    saved = read_saved(arguments)
    graph = read_model(model, arguments.dim or {}, arguments.dtype, occasion_of(arguments, saved), remark)
    return Job(as_planned(graph, saved) if saved else graph, arguments, saved), destination


def search(job: Job, as_written: bool = False) -> Plan:
    with progress_bar("Searching") as progress:
        return job.plan_as_written(progress) if as_written else job.plan(progress)


def search_or_advise(job: Job, model: str) -> Plan:
    """If nothing fits, the error also says what would."""

    def resize(dims: Mapping[str, int], devices: int) -> Graph:
        occasion = Occasion(devices=(devices,), inference=job.arguments.options.phase == "inference")
        return read_model(model, {**(job.arguments.dim or {}), **dims}, job.arguments.dtype, occasion)

    try:
        return search(job)
    except NoPlanFitsError as error:
        from autoshard_cli.api.remedies import with_remedies

        with progress_bar("Looking for what would fit"):
            raise with_remedies(error, job, None if model == "-" else resize) from None
