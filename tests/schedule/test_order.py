"""The closed forms against the order itself, run pass by pass."""

from collections import Counter
from itertools import product

import numpy as np
import pytest

from autoshard_cli.plan.options import Options
from autoshard_cli.planner.pipelines import Pipelines
from autoshard_cli.planner.request import Request, workload_of
from autoshard_cli.planner.setup import Setup
from autoshard_cli.readers.model import read_model
from autoshard_cli.readers.topology_file import read_topology
from autoshard_cli.schedule.order import Pass, Schedule
from autoshard_cli.search.pipeline import Partition
from tests.graphs import CONFIGS

SCHEDULES = [Schedule(*each) for each in product((1, 2, 4, 5), (1, 2, 3), (1, 4, 5, 20), (False, True))]
VALID = [each for each in SCHEDULES if each.is_valid]


@pytest.mark.parametrize("schedule", VALID, ids=str)
def test_a_stage_holds_at_most_what_is_in_flight(schedule):
    for stage in range(schedule.stages):
        held, most = Counter(), 0
        for each in schedule.order(stage):
            held[each.chunk] += -1 if each.backward else 1
            most = max(most, held.total())
        assert set(held.values()) == {0}
        assert most == schedule.in_flight()[stage :: schedule.stages].sum()


def simulated(schedule, chunk_seconds):
    """A step, in which each pass waits for its input. Backward takes twice as long as forward."""
    last = schedule.stages * schedule.interleave - 1
    queues = [schedule.order(stage)[::-1] for stage in range(schedule.stages)]
    free, ends = [0.0] * schedule.stages, {}
    while any(queues):
        done = len(ends)
        for stage, queue in enumerate(queues):
            for each in queue[-1:]:
                needs = each._replace(chunk=each.chunk + (1 if each.backward else -1))
                needs = Pass(False, each.microbatch, last) if needs.chunk > last else needs
                if needs.chunk < 0 or needs in ends:
                    start = max(free[stage], ends.get(needs, 0))
                    free[stage] = ends[queue.pop()] = (
                        start + (2 if each.backward else 1) / 3 * chunk_seconds[each.chunk]
                    )
        assert len(ends) > done
    return max(free)


@pytest.mark.parametrize("schedule", VALID, ids=str)
def test_the_step_takes_as_long_as_its_turns(schedule):
    stages, interleave, microbatches, _ = schedule
    turns = Partition(stages, interleave, np.arange(stages * interleave)).turns(microbatches, 0)
    assert simulated(schedule, [1 / interleave] * (stages * interleave)) == pytest.approx(turns.sum())


@pytest.mark.parametrize(
    ("config", "stages"),
    [("llama-3-8b", 2), ("llama-3-8b", 4), ("llama-3-70b", 8), ("qwen3-235b", 12), ("llama-3.1-405b", 16)],
)
def test_unequal_chunks_stall_as_they_do_in_a_simulation(config, stages):
    graph = read_model(str(CONFIGS / f"{config}.json"), {}, None)
    request = Request.of(workload_of(graph, read_topology(None, stages), Options()), "megatron")
    flops = [op.rule.flops * op.rule.work.density if op.rule.work else 0 for op in request.graph.ops]
    found = []
    for partition, _ in Pipelines(request, Setup(request).timed).of(stages, for_recipes=True):
        by_stage = np.bincount(partition.stage_of, flops)
        found.append((partition.turns(4 * stages, by_stage.argmax()) @ by_stage, partition))
    best = min(predicted for predicted, _ in found)
    for predicted, partition in found:
        if predicted <= 1.1 * best:
            true = simulated(partition.schedule(4 * stages), np.bincount(partition.chunks, flops))
            assert true == pytest.approx(predicted, rel=0.05)
