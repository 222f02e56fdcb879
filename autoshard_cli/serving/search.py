"""Cost every layout at every concurrency, and keep the best and the frontier."""

from collections.abc import Callable, Iterator
from functools import cache
from math import ceil, inf, isinf
from typing import NamedTuple

import numpy as np

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.errors import InputError, NoPlanFitsError
from autoshard_cli.figures import counted, duration, percent, size
from autoshard_cli.graph.architecture import Architecture
from autoshard_cli.serving.batching import steady_state
from autoshard_cli.serving.engine import MOST_REQUESTS, fitted_engine
from autoshard_cli.serving.layouts import ServingLayout, Stage, every_layout, layout_of
from autoshard_cli.serving.memory import StageMemory
from autoshard_cli.serving.model import ServedModel
from autoshard_cli.serving.options import ServingOptions
from autoshard_cli.serving.result import Point, Serving
from autoshard_cli.serving.step import StepTime
from autoshard_cli.serving.work import StageWork
from autoshard_cli.sharding.layout import Floats

_FRONTIER_POINTS = 10
# No measured run checks a pipeline's time, so its gain must pass the error on those that are checked, which is 8%.
_PIPELINE_MARGIN = 0.1


class Curve(NamedTuple):
    """One layout, by concurrency."""

    layout: ServingLayout
    memory: StageMemory
    concurrency: Floats
    ttft: Floats
    tpot: Floats
    throughput: Floats
    excess: Floats  # the largest ratio of a figure to its target, or of requests to the cache's room; at least 1

    @property
    def best(self) -> int:
        return int(np.lexsort((-self.throughput, self.excess))[0])

    @property
    def rank(self) -> tuple[float, float]:
        """Lower is better: first the targets, then the throughput."""
        margin = _PIPELINE_MARGIN if self.layout.pp > 1 else 0
        return self.excess[self.best], -self.throughput[self.best] / (1 + margin)


class ServingSearch:
    def __init__(
        self,
        name: str,
        model: Architecture,
        topology: Topology,
        options: ServingOptions,
        admits: Callable[[ServingLayout], bool] = lambda _: True,
    ) -> None:
        self.name, self.topology, self.options = name, topology, options
        self.model = ServedModel(model, options, topology.device, batch=2 * topology.devices)
        self.limit = topology.memory_limit(options.memory)
        self._time = StepTime(topology, fitted_engine())
        self.work: Callable[[Stage], StageWork] = cache(lambda stage: StageWork(self.model, stage))
        if options.recipe:
            layouts = [layout_of(options.recipe, self.model, topology.devices)]
        else:
            layouts = list(filter(admits, every_layout(self.model, topology.devices)))
        if not layouts:
            raise InputError(f"no layout of {name} takes exactly {topology.devices} devices", "Give another --devices.")
        self._memories = {each: StageMemory(self.work(each.stage), each.pp, self.limit) for each in layouts}
        self.curves = [self._curve(layout, memory) for layout, memory in self._memories.items() if memory.capacity]
        if not self.curves:
            raise self._nothing_fits()
        self.curves.sort(key=lambda curve: curve.rank)
        self.best = self.curves[0]

    def _curve(self, layout: ServingLayout, memory: StageMemory) -> Curve:
        options, ranks = self.options, layout.recipe.dp
        if options.concurrency:
            concurrency = np.array([float(options.concurrency)])
        else:
            concurrency = ranks * np.arange(1.0, min(memory.capacity, MOST_REQUESTS) + 1)
        asked, room = np.ceil(concurrency / layout.replicas), memory.capacity * layout.stage.attention_dp
        lengths = float(options.input_tokens), float(options.output_tokens)
        ttft, tpot, request = steady_state(self._time, self.work(layout.stage), layout, asked, room, *lengths)
        ratios = np.maximum(asked / room, 1), ttft / (options.max_ttft or inf), tpot / (options.max_tpot or inf)
        throughput = concurrency * options.output_tokens / request
        return Curve(layout, memory, concurrency, ttft, tpot, throughput, np.max(ratios, axis=0))

    def _nothing_fits(self) -> NoPlanFitsError:
        layout = min(self._memories, key=lambda each: sum(self._memories[each].held(1)))
        held = self._memories[layout].held(1)
        message = (
            f"error: {self.name} does not fit on {counted(self.topology.devices, 'device')}: even one request needs "
            f"{size(sum(held))} on a device, and the limit is {size(self.limit)}\n"
            f"  The nearest layout is {layout.recipe}: {size(held.weights)} of weights, {size(held.cache)} of cache "
            f"and {size(held.working)} to work in.\n  Give more --devices"
        )
        excess = sum(held) - self.limit
        if self.model.format == "none" and held.weights / 2 > excess:  # 8 bits save half at the most
            message += ", or --quantize fp8"
        if self.model.kv_dtype != "float8" and held.cache / 2 > excess:
            message += ", or --kv-dtype fp8"
        return NoPlanFitsError(message + ".", sum(held))

    def point(self, curve: Curve, at: int) -> Point:
        layout, memory, price = curve.layout, curve.memory, self.options.price
        held = memory.held(self.running(curve, at))
        throughput = float(curve.throughput[at])
        return Point(
            recipe=str(layout.recipe),
            replicas=layout.replicas,
            attention_dp=layout.stage.attention_dp,
            concurrency=int(curve.concurrency[at]),
            max_concurrency=None if isinf(memory.capacity) else int(memory.capacity) * layout.recipe.dp,
            ttft_seconds=float(curve.ttft[at]),
            tpot_seconds=float(curve.tpot[at]),
            tokens_per_second=throughput,
            cost_per_million_tokens=None if price is None else price * self.topology.devices / 3600 / throughput * 1e6,
            memory_bytes=sum(held),
            weight_bytes=held.weights,
            cache_bytes=held.cache,
            meets_targets=bool(curve.excess[at] <= 1),
        )

    @staticmethod
    def running(curve: Curve, at: int) -> int:
        """The requests of one data-parallel rank."""
        return int(min(ceil(curve.concurrency[at] / curve.layout.recipe.dp), curve.memory.capacity))

    def frontier(self) -> list[Point]:
        """Points that no other beats in both time per token and throughput, spaced evenly in the ratio of the first.

        They meet the target for the first token, if any does. The answer is among them if it meets the targets, since
        the pipelines that were passed over for it are left out.
        """
        owners = np.concatenate([np.full(len(curve.tpot), at) for at, curve in enumerate(self.curves)])
        places = np.concatenate([np.arange(len(curve.tpot)) for curve in self.curves])
        ttft, tpot, throughput, excess = (
            np.concatenate([getattr(curve, name) for curve in self.curves])
            for name in ("ttft", "tpot", "throughput", "excess")
        )
        passed_over = (excess <= 1) & (throughput > self.best.throughput[self.best.best])
        room = np.array([curve.memory.capacity * curve.layout.recipe.dp for curve in self.curves])
        fits = np.concatenate([curve.concurrency for curve in self.curves]) <= room[owners]
        order = np.lexsort((-throughput, tpot))
        for wanted in (fits, ~passed_over, ttft <= (self.options.max_ttft or inf)):
            order = order[wanted[order]] if wanted[order].any() else order
        record = np.maximum.accumulate(throughput[order])
        order = order[np.concatenate([[True], record[1:] > record[:-1]])]
        marks = np.geomspace(tpot[order[0]], tpot[order[-1]], _FRONTIER_POINTS)
        kept = (owners[order] == 0) & (places[order] == self.best.best)
        kept[np.abs(tpot[order, None] - marks).argmin(0)] = True
        return [self.point(self.curves[owners[at]], places[at]) for at in order[kept]]

    def result(self) -> Serving:
        options, model = self.options, self.model
        layouts = [self.point(curve, curve.best) for curve in self.curves]
        return Serving(
            **dict(layouts[0]),
            model=self.name,
            topology=self.topology.name,
            devices=self.topology.devices,
            memory_limit_bytes=None if isinf(self.limit) else int(self.limit),
            input_tokens=options.input_tokens,
            output_tokens=options.output_tokens,
            max_ttft_seconds=options.max_ttft,
            max_tpot_seconds=options.max_tpot,
            dtype=model.dtype,
            quantize=model.format,
            kv_dtype=model.kv_dtype,
            kv_bytes_per_request=model.request_bytes,
            kv_bytes_per_token=round(model.request_bytes / options.length),
            stage_layers=model.stage_layers(self.best.layout.pp),
            layouts_searched=len(self._memories),
            misses=self._misses(layouts[0]),
            notes=list(self._notes(layouts)),
            unchecked=self._unchecked(),
            frontier=self.frontier(),
            layouts=layouts,
        )

    def _misses(self, point: Point) -> list[str]:
        found = []
        if point.max_concurrency is not None and point.concurrency > point.max_concurrency:
            found.append(f"the cache holds {point.max_concurrency:,} of the {point.concurrency:,} requests")
        for subject, seconds, most, flag in (
            ("the first token", point.ttft_seconds, self.options.max_ttft, "--max-ttft"),
            ("each further token", point.tpot_seconds, self.options.max_tpot, "--max-tpot"),
        ):
            if most and seconds > most:
                found.append(f"{subject} takes {duration(seconds)}, and {flag} is {duration(most)}")
        return found

    def _notes(self, layouts: list[Point]) -> Iterator[str]:
        options, model = self.options, self.model
        lengths = {
            "input_tokens": f"prompts of {options.input_tokens:,} tokens",
            "output_tokens": f"replies of {options.output_tokens:,} tokens",
        }
        if assumed := [name for name in lengths if name not in options.model_fields_set]:
            flags = " and ".join(f"--{name.replace('_', '-')}" for name in assumed)
            yield f"{' and '.join(map(lengths.__getitem__, assumed))} are assumed; give yours with {flags}"
        if not (options.max_tpot or options.max_ttft or options.concurrency):
            yield "latency has no limit; set one with --max-tpot or --max-ttft"
        fastest = max(layouts, key=lambda point: (point.meets_targets, point.tokens_per_second))
        if fastest.meets_targets and (gain := fastest.tokens_per_second / layouts[0].tokens_per_second - 1) > 0:
            yield (
                f"--recipe {fastest.recipe} is passed over: no measured run checks a pipeline, "
                f"and its gain of {percent(gain)} is within the error"
            )
        if options.length > model.longest_request:
            yield f"a request is longer than the model's {model.longest_request:,} positions"
        if model.architecture.vision:
            yield "the vision tower is held, but no request has an image"

    def _unchecked(self) -> list[str]:
        model, device = self.model, self.topology.device
        features = {
            "experts": model.experts,
            "recurrent layers": model.is_recurrent,
            "a pipeline": self.best.layout.pp > 1,
            f"{model.format} weights": model.format not in ("none", "fp8"),
            "a device other than NVIDIA's": device.platform != "nvidia",
        }
        return [name for name, applies in features.items() if applies]
