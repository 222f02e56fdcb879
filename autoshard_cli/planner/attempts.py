"""One framework's try at a workload, and the choice among them that `--target auto` makes."""

from contextlib import suppress
from functools import cached_property
from math import ceil

from msgspec.structs import replace

from autoshard_cli.errors import InputError, NoPlanFitsError
from autoshard_cli.figures import size
from autoshard_cli.frameworks.base import Workload
from autoshard_cli.frameworks.registry import NAMES, framework
from autoshard_cli.plan.schema import Alternative, Plan
from autoshard_cli.planner.framework_search import FrameworkSearch
from autoshard_cli.planner.request import Request
from autoshard_cli.search.agenda import Progress
from autoshard_cli.search.solution import Solution

_FEW_DEVICES = 16
_PLATFORMS = {"nvidia": "NVIDIA GPUs", "amd": "AMD GPUs", "tpu": "TPUs", "ascend": "Ascend NPUs"}


class Attempt:
    """Each answer is worked out when it is first asked for, since the least memory is slow to find."""

    def __init__(self, workload: Workload, name: str, progress: Progress | None = None) -> None:
        self.name, self._workload, self._progress = name, workload, progress

    @cached_property
    def outcome(self) -> FrameworkSearch | InputError | NoPlanFitsError:
        """A search that has its result, or why there is none."""
        search = self._search
        if isinstance(search, InputError) or not (error := _failure(search)):
            return search
        if not (isinstance(error, NoPlanFitsError) and self._may_retry):
            return error
        on_meshes = self._started(replace(self._workload, free_layouts=True))
        if isinstance(on_meshes, InputError):
            return error
        if not (other := _failure(on_meshes)):
            return on_meshes
        return other if isinstance(other, NoPlanFitsError) and other.least < error.least else error

    def plan(self) -> Plan:
        if not isinstance(self.outcome, FrameworkSearch):
            raise self.outcome
        try:
            return self.outcome.plan()
        except InputError as error:  # some objections need the whole plan
            self.outcome = error
            raise

    @property
    def lacks_a_plan(self) -> bool:
        """Nothing fits, and only its least memory is still to be found."""
        search = self._search
        if isinstance(search, InputError) or self._workload.options.recipe or self._may_retry:
            return False
        return _lacks_a_plan(search)

    @property
    def quick_solution(self) -> Solution | None:
        """Without a second try on meshes."""
        search = self._search
        if isinstance(search, InputError) or _lacks_a_plan(search) or _failure(search):
            return None
        return search.result.best

    def may_fit_in(self, memory: int) -> bool:
        search = self._search
        return not self.lacks_a_plan or (isinstance(search, FrameworkSearch) and search.may_fit_in(memory))

    @property
    def row(self) -> Alternative:
        if isinstance(self._search, FrameworkSearch) and self.lacks_a_plan and not self._search.request.by_recipe:
            return Alternative(target=self.name, reason=f"no plan fits; --target {self.name} says what it needs")
        outcome = self.outcome
        if isinstance(outcome, InputError):
            return Alternative(target=self.name, reason=outcome.problems[0].cause)
        if isinstance(outcome, NoPlanFitsError):
            least = size(outcome.least, round_up=True)
            return Alternative(target=self.name, reason=f"it needs at least {least} on a device")
        best = outcome.result.best.outcome
        figures = {"step_seconds": best.seconds, "memory_bytes": ceil(best.memory)}
        return Alternative(target=self.name, configuration=outcome.configuration, **figures)

    @cached_property
    def _search(self) -> FrameworkSearch | InputError:
        candidate = framework(self.name)
        # A port may run a framework elsewhere, so `--target` itself is taken at its word.
        is_tried = self._workload.options.target == "auto" and self._workload.options.cost_model == "time"
        if is_tried and self.name in NAMES and not candidate.is_made_for(self._workload.topology.device):
            made_for = " and ".join(_PLATFORMS[each] for each in candidate.platforms)
            return InputError(f"{candidate.title} is made for {made_for}")
        return self._started(self._workload)

    def _started(self, workload: Workload) -> FrameworkSearch | InputError:
        try:
            return FrameworkSearch(Request.of(workload, self.name), self._progress)
        except InputError as error:
            return error

    @property
    def _may_retry(self) -> bool:
        """On a few devices, cuts for each operator can fit in far less than any recipe."""
        workload = self._workload
        has_meshes = framework(self.name).runtime(workload).has_meshes_too
        return has_meshes and workload.topology.devices <= _FEW_DEVICES and not workload.options.recipe


def fastest_framework(workload: Workload, progress: Progress | None) -> Plan:
    attempts = [Attempt(workload, name, progress) for name in NAMES]
    plan = _fastest_plan(attempts) or _plan_for_no_framework(workload, attempts, progress)
    plan.alternatives = [attempt.row for attempt in attempts if attempt.name != plan.target]
    return plan


def _fastest_plan(attempts: list[Attempt]) -> Plan | None:
    finished = [each for each in attempts if not each.lacks_a_plan and isinstance(each.outcome, FrameworkSearch)]
    for attempt in sorted(finished, key=lambda each: each.row.step_seconds or 0.0):
        with suppress(InputError):
            return attempt.plan()
    return None


def _plan_for_no_framework(workload: Workload, attempts: list[Attempt], progress: Progress | None) -> Plan:
    """A given recipe that is too large in every framework that runs it does not fit."""
    outcomes = (each.outcome for each in attempts if not each.lacks_a_plan)
    errors = [each for each in outcomes if isinstance(each, NoPlanFitsError)]
    if not (errors and workload.options.recipe):
        try:
            return Attempt(workload, "any", progress).plan()
        except NoPlanFitsError as error:
            errors.insert(0, error)
    for attempt in attempts:
        if attempt.may_fit_in(min(each.least for each in errors)) and isinstance(attempt.outcome, NoPlanFitsError):
            errors.append(attempt.outcome)
    raise min(errors, key=lambda each: each.least)


def _lacks_a_plan(search: FrameworkSearch) -> bool:
    with suppress(InputError):
        return search.lacks_a_plan()
    return False


def _failure(search: FrameworkSearch) -> InputError | NoPlanFitsError | None:
    try:
        _ = search.result
    except (InputError, NoPlanFitsError) as error:
        return error
    return None
