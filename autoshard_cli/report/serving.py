"""The reports of `serve`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from autoshard_cli.figures import counted, duration, rough, rough_count, rough_duration, size
from autoshard_cli.report.document import Cell, Facts, Report, ReportTable, Section, Toned
from autoshard_cli.report.verification import error_mark, verdict_section
from autoshard_cli.serving.result import Point, Serving

if TYPE_CHECKING:
    from autoshard_cli.verify.result import Verification

_MOST_LAYOUTS = 8
_LEFT_OUT = "bursts, unequal lengths, prefix reuse, speculative decoding, and prefill on devices of its own"


def serving_report(result: Serving, refusal: tuple[str, str | None] | None = None) -> Report:
    """`refusal` is why no engine can launch it, with a fix."""
    title = f"Serving {result.model} on {result.devices:,} x {result.topology}"
    frontier = "No other layout or concurrency is better in both time per token and throughput."
    sections = [
        Section(title, [Facts([*_answer(result), *_next_step(result, refusal)])], is_answer=True),
        Section("Frontier", [frontier, _table(result, result.frontier)]),
    ]
    if len(result.layouts) > 1:
        fitting = f"{len(result.layouts):,} of {counted(result.layouts_searched, 'layout')} fit"
        some = f"; the first {_MOST_LAYOUTS} are shown" if len(result.layouts) > _MOST_LAYOUTS else ""
        table = _table(result, result.layouts[:_MOST_LAYOUTS])
        sections.append(Section("Layouts", [f"{fitting}. Each is at its best concurrency{some}.", table]))
    return sections


def serving_gist(result: Serving) -> str:
    """The answer in one line."""
    rate = f"about {rough_count(result.tokens_per_second)} output tokens/s"
    missed = "" if result.meets_targets else ", which misses the targets"
    return f"{result.recipe} with {counted(result.concurrency, 'request')} in flight, {rate}{missed}"


def _answer(result: Serving) -> list[tuple[str, str | Toned]]:
    rows: list[tuple[str, str | Toned]] = []
    if result.misses:
        rows.append(("No", Toned(f"nothing meets the targets. In the nearest, {'; '.join(result.misses)}", "bad")))
    replicas = f"{counted(result.replicas, 'replica')} of {counted(result.devices // result.replicas, 'device')}"
    ranks = f", with attention on {result.attention_dp} data-parallel ranks" if result.attention_dp > 1 else ""
    room = "" if result.max_concurrency is None else f"; the cache holds {result.max_concurrency:,}"
    tokens = f"{result.input_tokens:,} tokens in and {result.output_tokens:,} out"
    limit = f" of {size(result.memory_limit_bytes)}" if result.memory_limit_bytes else ""
    weights = result.dtype if result.quantize == "none" else result.quantize
    rate = f"{rough_count(result.tokens_per_second)} output tokens/s"
    rows += [
        ("Layout", Toned(f"{result.recipe}: {replicas}{ranks}", "strong")),
        ("Requests", f"{result.concurrency:,} in flight, of {tokens}{room}"),
        ("First token", f"{_against(result.ttft_seconds, result.max_ttft_seconds)} (a rough guide)"),
        ("Each further", _against(result.tpot_seconds, result.max_tpot_seconds)),
        ("Throughput", f"{rate}, {rough_count(result.tokens_per_second / result.devices)} a device"),
    ]
    if result.cost_per_million_tokens is not None:
        rows.append(("Cost", f"{_cost(result)} for a million output tokens, with their prompts"))
    held = f"{size(result.weight_bytes)} of {weights} weights, {size(result.cache_bytes)} of cache"
    cache = f"{size(result.kv_bytes_per_token)} a token, {size(result.kv_bytes_per_request)} a request"
    rows += [
        ("Memory", f"{size(result.memory_bytes)}{limit} a device: {held}"),
        ("Cache", f"{cache}, in {result.kv_dtype}"),
        ("Left out", _LEFT_OUT),
    ]
    rows += [("Note", note) for note in result.notes]
    if result.unchecked:
        rows.append(
            (
                "Beware",
                Toned(f"The times are unchecked: no measured run had {' or '.join(result.unchecked)}.", "warning"),
            )
        )
    return rows


def _next_step(result: Serving, refusal: tuple[str, str | None] | None) -> list[tuple[str, str | Toned]]:
    if not result.meets_targets:
        return []
    if refusal is None:
        return [("Next", "add --to vllm or --to sglang for the launch command, or --verify to run the layout")]
    cause, fix = refusal
    text = f"--to writes no command, since an engine {cause}. {fix or ''}".rstrip()
    return [("Launch", Toned(text, "warning")), ("Next", "add --verify to run the layout")]


def _against(seconds: float, target: float | None) -> str:
    return rough_duration(seconds) if target is None else f"{duration(seconds)}; the target is {duration(target)}"


def _cost(point: Point) -> str:
    cost = point.cost_per_million_tokens
    return "" if cost is None else f"{cost:,.2f}" if cost >= 0.1 or not cost else f"{rough(cost):g}"


def is_answer(result: Serving, point: Point) -> bool:
    return (point.recipe, point.concurrency) == (result.recipe, result.concurrency)


def _table(result: Serving, points: Sequence[Point]) -> ReportTable:
    def verdict(point: Point) -> Cell:
        if is_answer(result, point):
            return Toned("best", "good") if point.meets_targets else Toned("nearest", "warning")
        if not point.meets_targets:
            return Toned("misses", "faint")
        return Toned("unchecked", "faint") if point.tokens_per_second > result.tokens_per_second else ""

    rows: list[list[Cell]] = [
        [
            point.recipe,
            f"{point.concurrency:,}",
            rough_duration(point.ttft_seconds),
            rough_duration(point.tpot_seconds),
            f"{point.tokens_per_second:,.0f}",
            _cost(point),
            size(point.memory_bytes),
            verdict(point),
        ]
        for point in points
    ]
    headings = [
        "Layout",
        ">Requests",
        ">First token",
        ">Each further",
        ">Tokens/s",
        ">Cost of 1M",
        ">Memory",
        "Verdict",
    ]
    return ReportTable(headings, rows, [">Memory"])


def serving_verification_report(result: Serving, found: "Verification") -> Report:
    rows: list[list[Cell]] = [[error.name, f"{error.relative:.1e}", error_mark(error)] for error in found.errors]
    proven = "sharded prefill and decode give the logits of one pass on one device"
    return [
        verdict_section(f"Verification of serving {result.model} as {result.recipe}", found, proven),
        Section("Largest errors", [ReportTable(["Tensor", ">Relative", "Result"], rows)]),
    ]
