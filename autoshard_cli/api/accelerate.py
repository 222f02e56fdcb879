"""The plan that `export --accelerate` writes, and its configuration."""

from msgspec.structs import replace

from autoshard_cli.api.job import Job
from autoshard_cli.errors import NoPlanFitsError, Tell
from autoshard_cli.frameworks.accelerate import accelerate_config, fsdp_searches, require_fsdp_model
from autoshard_cli.plan.schema import Plan
from autoshard_cli.planner.request import Request, workload_of
from autoshard_cli.search.agenda import Progress


def plan_for_accelerate(job: Job, target: str, tell: Tell, progress: Progress | None) -> Plan:
    """accelerate runs any DeepSpeed file, but only some of PyTorch's plans."""
    if target != "torch" or job.saved:
        return job.plan_for(target, tell, progress)
    options = job.arguments.options
    workload = workload_of(job.graph, job.topology, options.model_copy(update={"offload": "none"}))
    require_fsdp_model(workload)
    plans, too_large = [], []
    for settled in fsdp_searches(workload):
        arguments = job.arguments._replace(options=settled.model_copy(update={"offload": options.offload}))
        try:
            plans.append(replace(job, arguments=arguments).plan_for(target, tell, progress))
        except NoPlanFitsError as error:
            too_large.append(error)
    if not plans:
        raise min(too_large, key=lambda error: error.least)
    return min(plans, key=lambda plan: plan.cost.step_seconds)


def accelerate_text(job: Job, plan: Plan, deepspeed_file: str | None) -> str:
    return accelerate_config(Request.of_plan(job.graph, job.topology, plan).workload, plan, deepspeed_file)
