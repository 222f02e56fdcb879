"""From flags to a job, and from a job to a plan."""

from dataclasses import asdict, replace

from autoshard_cli.api.job import Job
from autoshard_cli.api.request import read_request
from autoshard_cli.api.values import pairs
from autoshard_cli.cli.flags import Planning
from autoshard_cli.cli.output import Destination
from autoshard_cli.cli.progress import progress_bar
from autoshard_cli.errors import InputError
from autoshard_cli.plan.schema import Plan
from autoshard_cli.readers.model import read_model


def start(flags: Planning, *inputs: str | None, output_from_file: bool = False) -> tuple[Job, Destination]:
    """Read the options and the model. `inputs` are further files that the output must not overwrite."""
    given = asdict(flags)
    model, config = given.pop("model"), given.pop("config")
    for name, example in (("dim", "batch=64"), ("set", "beta=50")):
        try:
            given[name] = given[name] and pairs(given[name], f"--{name} {example}")
        except InputError as error:
            raise error.within(f"--{name}", None) from None
    request = read_request(given, config)
    if not output_from_file:  # an options file's `output` is its plan, which no other result may replace
        request = replace(request, output=flags.output)
        inputs = (*inputs, request.plan)
    destination = Destination.of(request.output, request.format, model, config, request.topology, *inputs)
    return Job(read_model(model, request.dim or {}, request.dtype), request), destination


def search(job: Job, as_written: bool = False) -> Plan:
    with progress_bar("Searching") as progress:
        return job.plan_as_written(progress) if as_written else job.plan(progress)
