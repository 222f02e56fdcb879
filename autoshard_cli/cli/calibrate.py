"""The `calibrate` command."""

from typing import Annotated

from msgspec.structs import asdict

from autoshard_cli.cli.flags import Format, Text, option
from autoshard_cli.cli.output import Destination


def calibrate(
    topology: Annotated[Text, option("FILE|PRESET", "What to start from. Default: the runs', or h100-sxm.")] = None,
    devices: Annotated[Text, option("N", "The device count of a log or a run that does not state its own.")] = None,
    nccl: Annotated[list[str] | None, option("LOG", "Output of nccl-tests. Repeatable.")] = None,
    runs: Annotated[list[str] | None, option("FILE", "A CSV of measured runs. Repeatable.")] = None,
    format: Format = None,
    output: Annotated[Text, option("FILE", "Write the topology file here.", "-o", "--output")] = None,
) -> None:
    """Fit a topology to your own measurements.

    \b
    Examples:
      autoshard calibrate --topology h100-sxm --runs runs.csv -o cluster.yaml
      autoshard calibrate --topology h100-sxm --nccl all_reduce.log --nccl other.log,ranks=16,collective=alltoall
    """
    import json

    import yaml

    from autoshard_cli.api.arguments import read_arguments
    from autoshard_cli.api.job import one_count
    from autoshard_cli.calibration.calibrate import calibrate as fit_topology
    from autoshard_cli.calibration.report import calibration_report
    from autoshard_cli.cli.progress import progress_bar

    count = one_count(read_arguments({"devices": devices}))
    file = Destination.of(output, None, topology, *(nccl or ()), *(runs or ()))
    printed = Destination.of(None, format)
    with progress_bar("Calibrating"):
        result = fit_topology(topology, count, nccl or (), runs or ())
    if output and output.casefold().endswith(".json"):
        file.write(json.dumps(result.topology, indent=2) + "\n")
    elif output:
        file.write(yaml.safe_dump(result.topology, sort_keys=False, default_flow_style=None))
    if output != "-":
        printed.show({"format_version": 1, **asdict(result)}, lambda: calibration_report(result, output))
