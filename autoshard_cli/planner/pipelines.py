"""The ways to cut a graph into so many stages and their chunks, and what each may recompute."""

from functools import cache, cached_property

import numpy as np

from autoshard_cli.cost.channels import ONCE, PASS
from autoshard_cli.factoring import divisors
from autoshard_cli.planner.request import Request
from autoshard_cli.search import pipeline
from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.pipeline import Partition, layers_by_chunk
from autoshard_cli.search.pipeline_table import Pipeline
from autoshard_cli.search.recompute import Amount, Series, amounts
from autoshard_cli.search.solution import Solution

_INTERLEAVES = (1, 2, 3, 4, 6, 8, 12)
_MOST_STAGES_IN_LAYERS = 64  # past these, stages and chunks end only between layers
_MOST_CHUNKS_IN_LAYERS = 32
_WORTH_A_RECUT = 1.01


class Pipelines:
    def __init__(self, request: Request, context: SearchContext) -> None:
        self.request = request
        self.context = context
        self.analysis = context.analysis
        self._layers = len(self.analysis.structure.layers)
        self.of = cache(self._pipelines_of)
        self.interleaves = cache(self._chunks_tried)
        self.most_stages = self._most_parts(_MOST_STAGES_IN_LAYERS)

    def _pipelines_of(self, stages: int, for_recipes: bool) -> tuple[Pipeline, ...]:
        partitions = [each for n in self.interleaves(stages) for each in self._partitions(stages, n, for_recipes)]
        return tuple(map(self._pipeline, partitions))

    def _pipeline(self, partition: Partition) -> Pipeline:
        as_run = partition.filled_and_drained if self.request.habits.fill_drain else partition
        return Pipeline(as_run, self._amounts(partition))

    def recut(self, plan: Solution) -> tuple[Pipeline, ...]:
        """Cuts that balance what the operators take on the plan's own mesh, where that is worth while."""
        partition, passes = plan.evaluator.partition, plan.problem.passes
        values, stages = plan.values, partition.stages
        seconds = self.context.by_operator(values[:, PASS].sum(1) + values[:, ONCE].sum(1) / passes)

        def slowest(each: Partition) -> float:
            return float(np.bincount(each.stage_of, seconds).max())

        fixed = min(slowest(each.partition) for each in self.of(stages, for_recipes=False))
        if fixed <= _WORTH_A_RECUT * seconds.sum() / stages:
            return ()
        found = (pipeline.balanced(self.analysis, seconds, stages, each) for each in self.interleaves(stages))
        better = (each for each in found if each and slowest(each) * _WORTH_A_RECUT < fixed)
        return tuple(map(self._pipeline, better))

    def cuts_freely(self, stages: int) -> bool:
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

    def _partitions(self, stages: int, interleave: int, for_recipes: bool) -> list[Partition]:
        """A framework that runs recipes ends its stages only between layers."""
        found = dict.fromkeys(filter(None, self._cuts(stages, interleave, for_recipes)))
        if stages > 1 and self.request.framework.layouts == "recipes":
            return list(filter(self._can_run, found))
        return list(found)

    def _can_run(self, partition: Partition) -> bool:
        """Not every framework runs a chunk without a layer."""
        layers = list(layers_by_chunk(self.analysis.structure, partition))
        if 0 in layers:
            return self.request.admits(stages=partition.stages, interleave=partition.interleave, layers=layers)
        return bool(layers)

    def _cuts(self, stages: int, interleave: int, for_recipes: bool) -> list[Partition | None]:
        request, context = self.request, self.context
        if counts := request.options.settings.stage_layers:
            given = pipeline.by_layers(self.analysis, counts, stages)
            return [given] if given.interleave == interleave else []
        if not self.cuts_freely(stages):
            only = pipeline.pinned(request.graph, stages) if stages > 1 else pipeline.whole(request.graph)
            return [only] if interleave == 1 else []
        equal = pipeline.even(self.analysis, stages, interleave) if for_recipes else None
        if equal and request.options.recipe and not request.habits.balances_stages:
            return [equal]  # a hand recipe shares its layers out equally
        loads = [context.operator_seconds]
        if not request.plain and not request.options.recipe and context.operator_bytes.any():
            loads.append(context.operator_bytes)
        found = [equal, *(pipeline.balanced(self.analysis, each, stages, interleave) for each in loads)]
        if for_recipes and stages * interleave <= self._layers:  # for those that need a layer in each chunk
            for load, cut in zip(loads, found[1:], strict=True):
                if cut and 0 in layers_by_chunk(self.analysis.structure, cut):
                    found.append(pipeline.balanced(self.analysis, load, stages, interleave, layer_in_each=True))
        return found
