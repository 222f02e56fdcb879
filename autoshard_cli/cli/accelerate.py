"""`export --accelerate`: the export, and a configuration for `accelerate launch` beside it."""

import os
from pathlib import Path

from autoshard_cli.api.accelerate import accelerate_text, plan_for_accelerate
from autoshard_cli.api.job import Job
from autoshard_cli.cli.flags import Planning
from autoshard_cli.cli.output import YAML_SUFFIXES, Destination, remark
from autoshard_cli.cli.progress import progress_bar
from autoshard_cli.errors import InputError
from autoshard_cli.planner.export import export_plan
from autoshard_cli.report.summary import gist


def export_with_accelerate(
    flags: Planning, job: Job, target: str, template: str | None, destination: Destination, file: str
) -> None:
    """Neither file is written unless both can be."""
    if target not in ("torch", "deepspeed"):
        raise InputError(f"--accelerate goes with --to torch or --to deepspeed, not {target}")
    if target == "deepspeed" and destination.path is None:
        raise InputError("--accelerate points at DeepSpeed's file, so that needs a name", "Give -o deepspeed.json.")
    if Path(file).suffix not in YAML_SUFFIXES:
        raise InputError(f"--accelerate writes YAML, so {file!r} must end in .yaml")
    if destination.path and os.path.realpath(destination.path) == os.path.realpath(file):
        raise InputError("-o and --accelerate name one file", "Give each a name of its own.")
    beside = Destination.of(file, None, flags.model, flags.config, job.arguments.topology, job.arguments.plan)
    with progress_bar("Searching") as progress:
        plan = plan_for_accelerate(job, target, remark, progress)
    text = export_plan(target, job.graph, job.topology, plan, Path(template) if template else None, remark)
    config = accelerate_text(job, plan, str(destination.path) if target == "deepspeed" else None)
    destination.saying(gist(plan)).write(text)
    beside.write(config)
    if target == "torch":
        remark(
            "accelerate shards the model itself: use its file with the keywords at its top, or the module, not both."
        )
