"""Each measurement, with the means to predict it on any topology."""

from collections.abc import Callable
from functools import cache, partial
from math import sqrt
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from autoshard_cli.calibration.nccl_log import COLLECTIVES, Sweep
from autoshard_cli.calibration.runs_file import MeasuredRun
from autoshard_cli.cluster.topology import Topology
from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.links import Links
from autoshard_cli.errors import InputError, Location, NoPlanFitsError
from autoshard_cli.figures import size
from autoshard_cli.graph.model import Graph, Occasion
from autoshard_cli.plan.options import Options
from autoshard_cli.planner.planner import make_plan
from autoshard_cli.planner.replay import Replay
from autoshard_cli.readers.model import read_model
from autoshard_cli.sharding.layout import Matrix

_TYPICAL_MESSAGE = 2**25  # bytes; much smaller ones tell little of training
_STEADY = 40  # a log's line is the mean of many repeats, and so seldom an outlier


class Observation(Struct, frozen=True):
    where: Location
    label: str
    topology: Topology  # before calibration, at the size on which it was measured
    seconds: float | None
    predict: Callable[[Topology], float]
    weight: float = 1.0
    outlier: float = 4.5  # from this many times the noise, an error stops counting for more
    habits: Habits | None = None  # of a run's framework; None for a collective
    memory: tuple[float, int | str] | None = None  # predicted, and measured or "oom"


def of_sweep(sweep: Sweep, topology: Topology) -> list[Observation]:
    """`topology` has the sweep's hosts. A whole sweep weighs as much as a few runs."""
    kind, node = COLLECTIVES[sweep.program], topology.levels[0].size
    assert kind
    matrix: Matrix = (sweep.ranks,)
    mask = 0b1
    if sweep.per_host and sweep.per_host < sweep.ranks < topology.devices and node % sweep.per_host == 0:
        matrix, mask = (sweep.ranks // sweep.per_host, node // sweep.per_host, sweep.per_host), 0b101

    def predict(message: int, candidate: Topology) -> float:
        return float(Links(candidate).price(matrix, np.array([mask])).seconds(kind, message)[0])

    weight = 1 / sqrt(len(sweep.seconds))
    return [
        Observation(
            sweep.where,
            f"{sweep.program} of {size(message)} on {sweep.ranks}",
            topology,
            seconds,
            partial(predict, message),
            weight * float(np.clip(sqrt(message / _TYPICAL_MESSAGE), 0.1, 3)),
            outlier=_STEADY,
        )
        for message, seconds in sweep.seconds.items()
    ]


def of_run(run: MeasuredRun, topology: Topology) -> Observation:
    arguments = run.arguments
    graph = _graph(run.model, tuple((arguments.dim or {}).items()), arguments.dtype, topology.devices)
    replay = _replay(graph, topology, arguments.options)
    chosen, request = replay.configuration, replay.request
    label = f"{graph.name} {chosen.recipe or topology.devices}, microbatch {chosen.microbatch}"
    memory = None if run.peak_memory is None else (replay.solution.outcome.memory, run.peak_memory)
    balanced = replay
    if chosen.stages > 1 and arguments.options.recipe and not request.habits.balances_stages:
        options = arguments.options.model_copy(update={"target": request.framework.name})
        balanced = _replay(graph, replace(topology, stack={**topology.stack, "balances_stages": True}), options)

    def predict(candidate: Topology) -> float:
        return (balanced if candidate.stack.get("balances_stages") else replay).step_seconds(candidate)

    return Observation(run.where, label, topology, run.step_seconds, predict, habits=request.habits, memory=memory)


@cache
def _graph(model: Path, dims: tuple[tuple[str, int], ...], dtype: str | None, devices: int) -> Graph:
    return read_model(str(model), dict(dims), dtype, Occasion(devices=(devices,)))


def _replay(graph: Graph, topology: Topology, options: Options) -> Replay:
    """What a row leaves open is planned as usual. The run took place, so it stands even where we say it cannot fit."""

    def within(memory: object) -> Replay:
        limited = options.model_copy(update={"memory": memory})
        if limited.target == "auto":
            limited = limited.model_copy(update={"target": make_plan(graph, topology, limited).target})
        return Replay(graph, topology, limited)

    if options.offload == "auto":
        raise InputError("a measured run cannot have offload auto", "Say what it offloaded.")
    try:
        return within(options.memory or topology.device.memory)
    except NoPlanFitsError:
        return within("none")
