"""The measured serving runs, and the fit of an engine's constants to them."""

import csv
from collections import defaultdict
from functools import cache

import numpy as np

from autoshard_cli.api.serving import read_serving_options, search_serving
from autoshard_cli.readers.model import read_model
from autoshard_cli.serving.batching import steady_state
from autoshard_cli.serving.engine import EngineConstants
from autoshard_cli.serving.step import StepTime
from tests.benchmarks.fitting.runs import DATA

FLAGS = ("topology", "devices", "recipe", "quantize", "input_tokens", "output_tokens", "concurrency")
START = EngineConstants().model_dump()
PRIOR = 0.5  # the spread of a constant's logarithm around its start
SPREADS = 0.1, 0.5  # of the logarithm of a time per token, and of a time to the first token
INDEPENDENT_RUNS = 60  # runs of one model share most of their error, so together they count as so many


@cache
def graph_of(model):
    return read_model(str(DATA / model), {}, None)


class Sweep:
    """The runs of one model on one layout."""

    def __init__(self, rows, float8_cache):
        self.rows, self.model, searches = rows, rows[0]["model"], {}
        for row in rows:
            if (lengths := (row["input_tokens"], row["output_tokens"])) not in searches:
                flags = {name: row[name] or None for name in FLAGS}
                flags["kv_dtype"] = flags["quantize"] if float8_cache else None
                searches[lengths] = search_serving(graph_of(self.model), read_serving_options(flags))
        self.search = next(iter(searches.values()))
        self.asked, self.inputs, self.outputs, *measured = (
            np.array([float(row[name]) for row in rows])
            for name in ("concurrency", "input_tokens", "output_tokens", "tpot_ms", "ttft_ms")
        )
        self.measured = np.array(measured) / 1e3
        room = [searches[row["input_tokens"], row["output_tokens"]].best.memory.capacity for row in rows]
        self.room = np.array(room, float)

    def errors(self, engine):
        """[time per token or to the first, run]: the logarithm of predicted over measured."""
        layout, time = self.search.best.layout, StepTime(self.search.topology, engine)
        work = self.search.work(layout.stage)
        latency = steady_state(time, work, layout, self.asked, self.room, self.inputs, self.outputs)
        return np.log(np.array([latency.tpot, latency.ttft]) / self.measured)


def sweeps(float8_cache=True):
    """The source does not state the cache's type. Its fp8 runs hold more requests than a 16-bit cache has room for."""
    groups = defaultdict(list)
    with (DATA / "serving.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            groups[row["model"], row["topology"], row["recipe"], row["quantize"]].append(row)
    return [Sweep(rows, float8_cache) for rows in groups.values()]


def errors(engine, some):
    return np.concatenate([sweep.errors(engine) for sweep in some], axis=1)


def medians(logarithms):
    return np.median(np.abs(np.expm1(logarithms)), axis=1)


def fit(some, rounds=8):
    """Gauss-Newton on the constants' logarithms, with a loss that outliers cannot lead, and a pull to the start."""

    def engine(point):
        return EngineConstants(**{name: START[name] * float(np.exp(x)) for name, x in zip(START, point, strict=True)})

    def residuals(point):
        return (errors(engine(point), some) / np.array(SPREADS)[:, None]).ravel()

    point, identity = np.zeros(len(START)), np.eye(len(START))
    share = INDEPENDENT_RUNS * len({sweep.model for sweep in some}) / sum(len(sweep.rows) for sweep in some)
    for _ in range(rounds):
        found = residuals(point)
        slopes = np.array([(residuals(point + 0.02 * each) - found) / 0.02 for each in identity])
        weighted = slopes * share / np.sqrt(1 + found**2)
        point -= np.linalg.solve(weighted @ slopes.T + identity / PRIOR**2, weighted @ found + point / PRIOR**2)
    return engine(point)


def left_out(every):
    """For each model, the constants that are fitted without it."""
    models = dict.fromkeys(sweep.model for sweep in every)
    return {model: fit([sweep for sweep in every if sweep.model != model]) for model in models}
