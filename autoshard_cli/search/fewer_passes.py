"""What a mesh's bound under some microbatches says of the same mesh under more."""

from collections import defaultdict
from collections.abc import Hashable

from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.tasks import ScheduleChoice


class FewerPasses:
    """More microbatches never make the same work faster, so only the bubble can shrink.

    A bound is the least of a sum in which the time of one microbatch has some `weight`, and memory has none.
    """

    def __init__(self, context: SearchContext) -> None:
        self._context = context
        self._known = defaultdict[Hashable, list[tuple[int, float, float]]](list)

    def note(self, schedule: ScheduleChoice, space: Hashable, weight: float, least: float) -> None:
        self._known[space, schedule.stages, schedule.storage].append((schedule.passes, weight, least))

    def least(self, schedule: ScheduleChoice, space: Hashable, weight: float) -> float:
        known, found = self._known.get((space, schedule.stages, schedule.storage), ()), 0.0
        if known and not self._context.analysis.frees_cuts(schedule.passes, self._context.devices // schedule.stages):
            for passes, its_weight, least in known:
                if schedule.passes % passes == 0:
                    shrinking = (weight / schedule.passes) / (its_weight / passes)
                    found = max(found, least * min(1.0, shrinking))
        return found
