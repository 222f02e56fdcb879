"""The pipelines and microbatch counts that a request leaves open."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import compress
from math import gcd, lcm, prod

import numpy as np

from autoshard_cli.cost.channels import ONCE, PASS
from autoshard_cli.errors import InputError
from autoshard_cli.factoring import divisors
from autoshard_cli.planner.request import Request
from autoshard_cli.schedule.one_f_one_b import Schedule
from autoshard_cli.search import pipeline
from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.joint import ScheduleChoice
from autoshard_cli.search.pipeline import Partition, layers_by_chunk
from autoshard_cli.search.pipeline_table import Pipeline
from autoshard_cli.search.recompute import Amount, Series, amounts
from autoshard_cli.search.solution import Chosen, Solution
from autoshard_cli.sharding.mesh import AxisUse, Mesh, Space

_INTERLEAVES = (1, 2, 3, 4, 6, 8, 12)
_MOST_STAGES_IN_LAYERS = 64  # past these, stages and chunks end only between layers
_MOST_CHUNKS_IN_LAYERS = 32
_WORTH_A_RECUT = 1.01


class Schedules:
    def __init__(self, request: Request, context: SearchContext) -> None:
        self.request = request
        self.context = context
        self.analysis = context.analysis
        self._layers = len(self.analysis.structure.layers)
        self.pipelines = cache(self._pipelines)
        self._interleaves = cache(self._chunks_tried)
        self._pinned_replicas = cache(self._cut_by_pins)

    def of(self, spaces: Callable[[int], Sequence[Space | Chosen]], stages: Sequence[int]) -> list[ScheduleChoice]:
        found = []
        for count in stages:
            interleaves = self._interleaves(count)
            if len(stages) == 1 and not self.pipelines(count, even=False):
                continue
            by_replicas: dict[tuple[int, int], list[tuple[int, Space | Chosen]]] = {}
            for place, space in enumerate(spaces(self.request.devices // count)):
                by_replicas.setdefault(self._replicas(space, count), []).append((place, space))
            pipelines = partial(self.pipelines, count, even=False)
            recut = self._recut if self._cuts_freely(count) and self.request.options.search == "dp" else None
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
        return max(self._interleaves(stages))

    def suits(self, passes: int, replicas: int, stages: int) -> bool:
        return self._divides(passes, replicas, self._pinned_replicas(stages))

    @cached_property
    def stage_counts(self) -> list[int]:
        request = self.request
        if request.stages != "auto":
            return [request.stages]
        most = self._most_parts(_MOST_STAGES_IN_LAYERS)
        counts = [n for n in divisors(request.devices) if n == 1 or (n <= most and request.admits(stages=n))]
        if isinstance(request.options.interleave, int) and request.options.interleave > 1:
            counts = counts[1:]
        pins = [lcm(*(prod(cuts) for cuts in site.pin or ())) for site in self.context.pins]
        return [n for n in counts if n == 1 or all(request.devices // n % cut == 0 for cut in pins)]

    def refusal(self) -> InputError:
        """Why the options leave no schedule at all."""
        request, batch = self.request, self.analysis.batch.size
        if request.stages != "auto" and not self.pipelines(request.stages, even=False):
            if request.framework.layouts == "recipes":
                cause = f"{request.framework.title} ends stages between layers, and the model has {self._layers}"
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

    def _pipelines(self, stages: int, even: bool) -> tuple[Pipeline, ...]:
        """With `even`, for recipes."""
        partitions = [each for n in self._interleaves(stages) for each in self._partitions(stages, n, even)]
        return tuple(Pipeline(partition, self._amounts(partition)) for partition in partitions)

    def _recut(self, plan: Solution) -> tuple[Pipeline, ...]:
        """Cuts that balance what the operators take on the plan's own mesh, where that is worth while."""
        partition, passes = plan.evaluator.partition, plan.problem.passes
        values, stages = plan.values, partition.stages
        seconds = self.context.by_operator(values[:, PASS].sum(1) + values[:, ONCE].sum(1) / passes)

        def slowest(each: Partition) -> float:
            return float(np.bincount(each.stage_of, seconds).max())

        fixed = min(slowest(each.partition) for each in self.pipelines(stages, even=False))
        if fixed <= _WORTH_A_RECUT * seconds.sum() / stages:
            return ()
        found = (pipeline.balanced(self.analysis, seconds, stages, each) for each in self._interleaves(stages))
        better = (each for each in found if each and slowest(each) * _WORTH_A_RECUT < fixed)
        return tuple(Pipeline(each, self._amounts(each)) for each in better)

    def _cuts_freely(self, stages: int) -> bool:
        return stages > 1 and not (self.request.pinned_stages or self.request.options.settings.stage_layers)

    def _most_parts(self, inside_layers: int) -> int:
        """One for each layer, the embedding and the head; or, where a layer may be cut, one for each operator."""
        graph, between_layers = self.request.graph, self._layers + 2 if self._layers else 1
        if self.request.framework.layouts == "recipes":
            return between_layers
        return max(between_layers, min(inside_layers, len(graph.ops) - len(graph.constant_ops)))

    def _amounts(self, partition: Partition) -> tuple[Series, ...]:
        request = self.request
        if layers := request.options.settings.recompute_layers:
            return ((Amount("full", layers),),)
        found = amounts(self.analysis, partition, request.recompute)
        if request.recompute != "auto":
            return tuple(found)
        return tuple(series for series in found if self._admits(partition, series[0]))

    def _admits(self, partition: Partition, amount: Amount) -> bool:
        """Some frameworks recompute all of a chunk's layers or none."""
        layers = list(layers_by_chunk(self.analysis.structure, partition))
        if amount.mode != "full" or amount.layers >= max(layers, default=0) or "full" not in self._modes:
            return amount.mode in self._modes
        cut = {"stages": partition.stages, "interleave": partition.interleave, "layers": layers}
        return self.request.admits(**cut, recompute="full", recomputed_layers=amount.layers)

    @cached_property
    def _modes(self) -> set[str]:
        return {mode for mode in ("full", "selective") if self.request.admits(recompute=mode)} | {"none"}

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

    def _chunks_tried(self, stages: int) -> list[int]:
        asked = self.request.options.interleave
        if isinstance(asked, int):
            return [asked]
        if counts := self.request.options.settings.stage_layers:
            return [max(1, len(counts) // stages)]
        searched = (asked or not self.request.plain) and self.analysis.training and not self.request.pinned_stages
        if not (searched and stages > 1 and self.request.admits(stages=stages, interleave=2)):
            return [1]
        most = self._most_parts(_MOST_CHUNKS_IN_LAYERS) // stages
        equal = divisors(self._layers // stages) if self._layers and self._layers % stages == 0 else ()
        if self.request.options.recipe and equal:  # a hand recipe shares its layers out equally
            return list(equal)
        tried = {*_INTERLEAVES, *equal, self._layers // stages, most}
        return sorted(n for n in tried if n == 1 or 1 < n <= most)

    def _partitions(self, stages: int, interleave: int, even: bool) -> list[Partition]:
        """A framework that runs recipes ends its stages only between layers."""
        found = dict.fromkeys(filter(None, self._cuts(stages, interleave, even)))
        if stages > 1 and self.request.framework.layouts == "recipes":
            return [partition for partition in found if layers_by_chunk(self.analysis.structure, partition)]
        return list(found)

    def _cuts(self, stages: int, interleave: int, even: bool) -> list[Partition | None]:
        request, context = self.request, self.context
        if counts := request.options.settings.stage_layers:
            given = pipeline.by_layers(self.analysis, counts, stages)
            return [given] if given.interleave == interleave else []
        if not self._cuts_freely(stages):
            only = pipeline.pinned(request.graph, stages) if stages > 1 else pipeline.whole(request.graph)
            return [only] if interleave == 1 else []
        equal = pipeline.even(self.analysis, stages, interleave) if even else None
        if equal and request.options.recipe:  # a hand recipe shares its layers out equally
            return [equal]
        loads = [context.operator_seconds]
        if not request.plain and not request.options.recipe and context.operator_bytes.any():
            loads.append(context.operator_bytes)
        found = [equal, *(pipeline.balanced(self.analysis, each, stages, interleave) for each in loads)]
        if even and stages * interleave <= self._layers:  # not every framework runs a chunk without a layer
            bare = (cut and 0 in layers_by_chunk(self.analysis.structure, cut) for cut in found[1:])
            found += [
                pipeline.balanced(self.analysis, each, stages, interleave, True) for each in compress(loads, list(bare))
            ]
        return found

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
