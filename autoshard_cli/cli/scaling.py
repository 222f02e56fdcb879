"""One job on a list of device counts."""

import gc

from msgspec.structs import replace

from autoshard_cli.api.job import Job
from autoshard_cli.cli.startup import search
from autoshard_cli.errors import InputError, NoPlanFitsError
from autoshard_cli.readers.topology_file import read_topology
from autoshard_cli.report.scaling import ScalingPoint, with_efficiency

_SEARCHES_PER_FULL_COLLECTION = 4  # it also frees what the caches have since dropped, but takes three times as long


def scale(job: Job) -> list[ScalingPoint]:
    """Plan for each device count. A count that the options rule out is a row, unless they rule out every one."""
    counts = sorted(set(job.arguments.devices))
    read_topology(job.arguments.topology, counts[-1])
    points: list[ScalingPoint] = []
    refusals = []
    for count in counts:
        if points:
            gc.collect(0 if len(points) % _SEARCHES_PER_FULL_COLLECTION else 2)  # the last search's tables
        try:
            points.append(ScalingPoint.of(search(replace(job, arguments=job.arguments._replace(devices=(count,))))))
        except NoPlanFitsError as error:
            points.append(ScalingPoint(count, False, str(error), memory_bytes=error.least))
        except InputError as error:
            refusals.append(error)
            points.append(ScalingPoint(count, False, error.problems[0].cause))
    if len(refusals) == len(counts):
        raise refusals[0]
    return with_efficiency(points)
