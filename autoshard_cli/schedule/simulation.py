"""When each pass of a schedule starts and ends, given how long each stage takes."""

from collections.abc import Sequence
from typing import NamedTuple

from autoshard_cli.schedule.order import Pass, Schedule


class TimedPass(NamedTuple):
    stage: int
    backward: bool
    microbatch: int
    chunk: int
    start: float
    end: float


def simulate(schedule: Schedule, times: Sequence[tuple[float, float]]) -> list[TimedPass]:
    """`times` holds each stage's forward and backward seconds for one microbatch, shared evenly among its chunks."""
    stages = schedule.stages
    last_chunk = stages * schedule.interleave - 1
    queues = [schedule.order(stage)[::-1] for stage in range(stages)]
    free = [0.0] * stages
    ends: dict[Pass | None, float] = {None: 0.0}
    passes = []
    waiting = list(range(stages))
    while waiting:
        stage = waiting.pop()
        while queues[stage] and (needed := _needed(queues[stage][-1], last_chunk)) in ends:
            current = queues[stage].pop()
            start = max(free[stage], ends[needed])
            ends[current] = free[stage] = start + times[stage][current.backward] / schedule.interleave
            if free[stage] > start:
                passes.append(TimedPass(stage, *current, start, free[stage]))
            waiting.append((stage + (-1 if current.backward else 1)) % stages)
    return passes


def _needed(current: Pass, last_chunk: int) -> Pass | None:
    """The pass whose result this one takes."""
    if not current.backward:
        return current._replace(chunk=current.chunk - 1) if current.chunk else None
    if current.chunk == last_chunk:
        return current._replace(backward=False)
    return current._replace(chunk=current.chunk + 1)
