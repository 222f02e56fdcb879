"""The page of `serve`, with its plot of throughput against the time for each token."""

from math import ceil, floor, log10
from typing import NamedTuple

from autoshard_cli.figures import duration
from autoshard_cli.report.html.page import render_template
from autoshard_cli.report.serving import is_answer, serving_report
from autoshard_cli.serving.result import Serving

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 740, 30, 310
_MOST_TICKS = 6
_COLOURS = ("accent", "talk", "backward", "bad", "steady", "faint")


class Dot(NamedTuple):
    x: float
    y: float
    colour: str
    label: str
    is_answer: bool


def _ticks(largest: float) -> list[float]:
    """Round numbers from 0 to past `largest`."""
    unit = 10 ** floor(log10(largest / _MOST_TICKS))
    step = next(unit * each for each in (1, 2, 5, 10) if largest <= unit * each * _MOST_TICKS * 1.001)
    return [step * at for at in range(ceil(largest / step) + 1)]


def render_serving_page(result: Serving, refusal: tuple[str, str | None] | None = None) -> str:
    points = [*result.frontier, *([] if any(is_answer(result, each) for each in result.frontier) else [result])]
    across = _ticks(max(point.tpot_seconds for point in points) * 1e3)
    up = _ticks(max(point.tokens_per_second for point in points))

    def x(milliseconds: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * milliseconds / across[-1], 1)

    def y(throughput: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * throughput / up[-1], 1)

    recipes = dict.fromkeys(point.recipe for point in points)
    colours = {recipe: _COLOURS[at % len(_COLOURS)] for at, recipe in enumerate(recipes)}
    dots = [
        Dot(
            x(point.tpot_seconds * 1e3),
            y(point.tokens_per_second),
            colours[point.recipe],
            f"{point.recipe}, {point.concurrency:,} requests: {duration(point.tpot_seconds)} a token, "
            f"{point.tokens_per_second:,.0f} tokens/s",
            is_answer(result, point),
        )
        for point in points
    ]
    target = (result.max_tpot_seconds or 0) * 1e3
    return render_template(
        "serving.html",
        report=serving_report(result, refusal),
        box=(_LEFT, _RIGHT, _TOP, _BOTTOM),
        across=[(x(tick), f"{tick:,g}") for tick in across],
        up=[(y(tick), f"{tick:,.10g}") for tick in up],
        dots=dots,
        line=dots[: len(result.frontier)],
        colours=colours,
        target=x(target) if 0 < target <= across[-1] else None,
        answer="best" if result.meets_targets else "nearest",
    )
