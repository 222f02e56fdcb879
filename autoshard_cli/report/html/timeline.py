"""One step as a lane for each stage, drawn to scale: what is inked is busy, and the gaps are idle."""

from collections.abc import Sequence

from msgspec import Struct

from autoshard_cli.figures import counted, duration, percent
from autoshard_cli.plan.schema import Plan
from autoshard_cli.report.folding import fold
from autoshard_cli.schedule.order import Schedule
from autoshard_cli.schedule.simulation import TimedPass, simulate

WIDTH = 1000
_MOST_CHUNK_PASSES = 128  # forward, on one stage: more would be under two pixels wide
_FEWEST_SIMULATED = 16
_THICKNESS = 0.84  # of a lane
_AFTER_THE_PASSES = ("gradient_sync", "optimizer")


class Stroke(Struct, frozen=True):
    classes: str
    path: str
    width: float = _THICKNESS


class Strip(Struct, frozen=True):
    title: str
    strokes: list[Stroke]
    ticks: list[str]


class Timeline(Struct, frozen=True):
    stages: int
    strips: list[Strip]
    keys: dict[str, str]  # what each class of stroke stands for
    caption: str
    width: int = WIDTH


def draw_timeline(plan: Plan) -> Timeline:
    schedule, cost = plan.schedule, plan.cost
    stages, step = schedule.stages, cost.step_seconds
    times = [(stage.forward_seconds, stage.backward_seconds) for stage in cost.stages]
    simulated = _simulated(schedule.microbatches, stages, schedule.interleave)
    passes = simulate(Schedule(stages, schedule.interleave, simulated, schedule.order == "fill-drain"), times)
    # Between its start and its end a long step repeats itself, at the pace of the slowest stage.
    span, slowest = max((each.end for each in passes), default=0), max(map(sum, times))
    steady = (schedule.microbatches - simulated) * slowest
    last_pass_ends = step - sum(cost.time.get(kind, 0) for kind in _AFTER_THE_PASSES)
    stretch = last_pass_ends / (span + steady) if span else 0  # the cost model's closed form decides the length
    passes = [each._replace(start=each.start * stretch, end=each.end * stretch) for each in passes]
    middle, steady = span * stretch / 2, steady * stretch

    scale = WIDTH / (step or 1)
    keys = {"forward": "forward", **({"backward": "backward"} if any(each.backward for each in passes) else {})}
    if steady:
        start = [each._replace(end=min(each.end, middle)) for each in passes if each.start < middle]
        end = [
            each._replace(start=max(each.start, middle) + steady, end=each.end + steady)
            for each in passes
            if each.end > middle
        ]
        strokes = _strokes(start + end, scale)
        for stage, seconds in enumerate(times):
            path = _line(stage, middle * scale, (middle + steady) * scale)
            strokes.append(Stroke("steady", path, _THICKNESS * sum(seconds) / slowest))
        keys["steady"] = "passes too many to draw, as thick as the stage is busy"
    else:
        strokes = _strokes(passes, scale)
    if last_pass_ends < step:
        strokes.append(Stroke("update", "".join(_line(at, last_pass_ends * scale, WIDTH) for at in range(stages))))
        keys["update"] = "gradient sync and optimizer"
    strips = [Strip("The whole step", strokes, _ticks(step))]
    if steady:
        strips.append(Strip("Its start, enlarged", _strokes(start, WIDTH / middle), _ticks(middle)))
    shades = ", in alternating shades" if schedule.microbatches > 1 else ""
    caption = f"{counted(schedule.microbatches, 'microbatch', 'microbatches')}{shades}."
    if bubble := cost.time.get("bubble"):
        caption += (
            f" Gaps are idle: the bubble, in which the slowest stage waits, is {percent(bubble / step)} of the step."
        )
    return Timeline(stages, strips, keys, caption)


def _simulated(microbatches: int, stages: int, interleave: int) -> int:
    """All of the microbatches, or enough to fill and drain the pipeline, and to end on the same part of a round."""
    if microbatches * interleave <= _MOST_CHUNK_PASSES:
        return microbatches
    rounds = max(3, _FEWEST_SIMULATED // stages)
    return min(microbatches, rounds * stages + microbatches % stages)


def _strokes(passes: Sequence[TimedPass], scale: float) -> list[Stroke]:
    return [
        Stroke(
            f"{'backward' if alike[0].backward else 'forward'} {'odd' if alike[0].microbatch % 2 else 'even'}",
            "".join(_line(each.stage, each.start * scale, each.end * scale) for each in alike),
        )
        for alike in fold(passes, lambda each: (each.backward, each.microbatch % 2))
    ]


def _line(stage: int, start: float, end: float) -> str:
    return f"M{start:.2f} {stage}.5H{end:.2f}"


def _ticks(seconds: float) -> list[str]:
    return [duration(seconds * quarter / 4) for quarter in range(5)]
