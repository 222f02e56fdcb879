"""The errors for plans that need more memory than the limit."""

from math import ceil

from autoshard_cli.errors import NoPlanFitsError
from autoshard_cli.figures import size
from autoshard_cli.planner.breakdown import memory_by_kind
from autoshard_cli.planner.request import Request
from autoshard_cli.search.solution import Solution


def no_plan_fits(request: Request, smallest: Solution) -> NoPlanFitsError:
    least = ceil(smallest.outcome.memory)
    where = f"each of {request.devices} devices" if request.devices > 1 else "one device"
    enough = size(least, round_up=True)
    message = (
        f"no plan fits in {size(request.limit)} on {where}. "
        f"The least that would is {enough} (--memory {enough.replace(' ', '')}): {_parts(smallest)}."
    )
    capacity = request.topology.device.memory
    if request.options.memory is None and least <= capacity:
        message += f"\n  The device has {size(capacity)}, of which the default limit leaves some to the allocator."
    return NoPlanFitsError(message, least)


def saved_plan_does_not_fit(request: Request, saved: Solution) -> NoPlanFitsError:
    needed = size(saved.outcome.memory, round_up=True)
    return NoPlanFitsError(
        f"the saved plan needs {needed} on a device, over {size(request.limit)}: {_parts(saved)}.",
        ceil(saved.outcome.memory),
    )


def _parts(solution: Solution) -> str:
    stages = solution.stage_memory or [memory_by_kind(solution, solution.outcome.peak)]
    kinds = sorted(max(stages, key=lambda stage: sum(stage.values())).items(), key=lambda pair: -pair[1])
    return ", ".join(f"{kind} {size(count)}" for kind, count in kinds if count)
