"""The counts of stages and of microbatches that a request leaves open."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from math import gcd, lcm, prod

from autoshard_cli.errors import InputError
from autoshard_cli.factoring import divisors
from autoshard_cli.planner.pipelines import Pipelines
from autoshard_cli.planner.request import Request
from autoshard_cli.schedule.order import Schedule
from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.solution import Chosen
from autoshard_cli.search.tasks import ScheduleChoice
from autoshard_cli.sharding.mesh import AxisUse, Mesh, Space


class Schedules:
    def __init__(self, request: Request, context: SearchContext) -> None:
        self.request = request
        self.context = context
        self.analysis = context.analysis
        self.pipelines = Pipelines(request, context)
        self._pinned_replicas = cache(self._cut_by_pins)

    def of(self, spaces: Callable[[int], Sequence[Space | Chosen]], stages: Sequence[int]) -> list[ScheduleChoice]:
        found = []
        for count in stages:
            interleaves = self.pipelines.interleaves(count)
            if len(stages) == 1 and not self.pipelines.of(count, for_recipes=False):
                continue
            by_replicas: dict[tuple[int, int], list[tuple[int, Space | Chosen]]] = {}
            for place, space in enumerate(spaces(self.request.devices // count)):
                by_replicas.setdefault(self._replicas(space, count), []).append((place, space))
            pipelines = partial(self.pipelines.of, count, for_recipes=False)
            recut = (
                self.pipelines.recut
                if self.pipelines.cuts_freely(count) and self.request.options.search == "dp"
                else None
            )
            for passes in self.passes:
                suited = sorted(
                    each for key, alike in by_replicas.items() if self._divides(passes, *key) for each in alike
                )
                if suited and any(Schedule(count, each, passes).is_valid for each in interleaves):
                    offered = [space for _, space in suited]
                    found.append(ScheduleChoice(count, passes, max(interleaves), offered, pipelines, recut))
        return found

    def most_passes(self, replicas: int, stages: int) -> int:
        return max(passes for passes in self.passes if self.suits(passes, replicas, stages))

    def most_interleave(self, stages: int) -> int:
        return max(self.pipelines.interleaves(stages))

    def suits(self, passes: int, replicas: int, stages: int) -> bool:
        return self._divides(passes, replicas, self._pinned_replicas(stages))

    @cached_property
    def stage_counts(self) -> list[int]:
        request = self.request
        if request.stages != "auto":
            return [request.stages]
        most = self.pipelines.most_stages
        counts = [n for n in divisors(request.devices) if n == 1 or (n <= most and request.admits(stages=n))]
        if isinstance(request.options.interleave, int) and request.options.interleave > 1:
            counts = counts[1:]
        pins = [lcm(*(prod(cuts) for cuts in site.pin or ())) for site in self.context.pins]
        return [n for n in counts if n == 1 or all(request.devices // n % cut == 0 for cut in pins)]

    def refusal(self) -> InputError:
        """Why the options leave no schedule at all."""
        request, batch = self.request, self.analysis.batch.size
        if request.stages != "auto" and not self.pipelines.of(request.stages, for_recipes=False):
            if request.framework.layouts == "recipes":
                layers = len(self.analysis.structure.layers)
                cause = f"{request.framework.title} ends stages between layers, and the model has {layers}"
                return InputError(cause, "Ask for fewer stages or chunks.")
            return InputError(f"{len(request.graph.ops)} operators are too few for that many pipeline chunks")
        if self.passes == [1] and self._obstacle and isinstance(request.microbatch, int):
            return InputError(f"--microbatch {request.microbatch} would change the result: {self._obstacle}")
        return InputError(
            f"no schedule divides the batch of {batch} as the options ask",
            "The batch must be replicas * microbatch * passes, and interleaving needs a pipeline whose stage count "
            "divides the passes.",
        )

    def words(self) -> list[str]:
        request, found = self.request, []
        if len(self.stage_counts) > 1:
            found.append(f"up to {self.stage_counts[-1]} stages, cut for time or for memory")
        if len(self.passes) > 1 and request.microbatch == "auto":
            found.append("every microbatch size")
        if request.recompute == "auto" and self.analysis.training:
            found.append("recomputation by layer")
        if request.recompute == "selective" and not self.analysis.structure.attention_cores:
            found.append("no attention for selective recomputation to redo")
        return found

    @property
    def _obstacle(self) -> str | None:
        return self.analysis.structure.microbatch_obstacle

    @cached_property
    def passes(self) -> list[int]:
        if steps := self.request.options.settings.grad_accumulation_step:
            if not self._obstacle and (batch := self.analysis.batch.size) % steps:
                raise InputError(f"grad_accumulation_step={steps} does not divide the batch of {batch}")
            if steps > 1 and self._obstacle:
                raise InputError(f"grad_accumulation_step={steps} would change the result: {self._obstacle}")
            return [steps]
        if self.request.microbatch is None or self._obstacle:
            return [1]
        accumulates = self.request.options.cost_model == "bytes" or self.request.admits(microbatches=2)
        return list(divisors(self.analysis.batch.size)) if accumulates else [1]

    def _replicas(self, space: Space | Chosen, stages: int) -> tuple[int, int]:
        """Into how many parts the mesh's data axes cut the batch, and the placements that are fixed."""
        devices, pinned = self.request.devices // stages, self._pinned_replicas(stages)
        if isinstance(space, Mesh):
            return space.degree(AxisUse.DATA, AxisUse.SHARED_DATA, AxisUse.EXPERT), pinned
        if isinstance(space, Chosen):
            sites = {(self.context.cost_graph.site(v), placement) for v, placement in space.placements.items()}
            return 1, lcm(pinned, *(placement.cut([site.batch]) for site, placement in sites if site.batch is not None))
        if isinstance(self.request.microbatch, int) and all(site.batch is None for site in self.context.pins):
            return gcd(devices, self.analysis.batch.size // self.request.microbatch or 1), pinned
        return 1, pinned

    def _cut_by_pins(self, stages: int) -> int:
        context, devices = self.context, self.request.devices // stages
        return lcm(
            *(context.pinned(site, devices).cut([site.batch]) for site in context.pins if site.batch is not None)
        )

    def _divides(self, passes: int, data: int, pinned: int) -> bool:
        batch, size = self.analysis.batch.size, self.request.microbatch
        replicas = lcm(data, pinned)
        if isinstance(size, int):
            return passes * replicas * size == batch
        return batch % (passes * (replicas if passes > 1 else data)) == 0
