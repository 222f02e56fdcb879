"""A plan's answer, which fits on one screen: what to launch, what it costs, and the command that writes it out."""

from collections.abc import Iterator
from math import prod

from autoshard_cli import figures
from autoshard_cli.figures import counted, rough_duration, size
from autoshard_cli.frameworks.registry import framework
from autoshard_cli.plan.schema import Alternative, Budget, Plan
from autoshard_cli.report import phrases
from autoshard_cli.report.background import fits
from autoshard_cli.report.cautions import cautions
from autoshard_cli.report.document import Aside, Block, Cell, Code, Facts, ReportTable, Section, Toned
from autoshard_cli.report.folding import fold

_CONTEXT_METHODS: dict[object, str] = {"ring": "ring attention", "heads": "context cut by heads in attention"}
_ANY_GRAPH = "torch, jax or mindspore"  # the frameworks that take a strategy for each operator


def summary(plan: Plan, export_command: str | None = None) -> Section:
    blocks: list[Block] = [Facts([fact for fact in _facts(plan) if str(fact[1])])]
    if plan.alternatives:
        blocks.append(_alternatives(plan))
    if export_command:
        blocks.append(Code([export_command]))
    return Section(f"Plan for {plan.model.name} on {counted(plan.devices, 'device')}", blocks, is_answer=True)


def gist(plan: Plan) -> str:
    """The answer in one line."""
    runner = "no framework" if plan.target == "any" else framework(plan.target).title
    cost = f"about {rough_duration(plan.cost.step_seconds)} a step, {size(plan.cost.memory_bytes)} per device"
    return f"a plan for {runner}; {phrases.layout_text(plan)}; {cost}"


def _facts(plan: Plan) -> Iterator[tuple[str, str | Toned]]:
    yield "Framework", _framework(plan)
    yield "Layout", Toned(_layout(plan), "strong")
    yield "Batch", _batch(plan)
    yield "Settings", ", ".join([_settings(plan), *_savings(plan)])
    yield "Padding", _padding(plan)
    yield "Step time", Toned(_step_time(plan), "strong")
    yield "Memory", _memory(plan)
    yield "Budget", _budget(plan.budget) if plan.budget else ""
    yield "Hardware", Aside(phrases.hardware_text(plan.hardware), None)
    yield "Beware", Aside(" ".join(str(each) for each in cautions(plan) if isinstance(each, Toned)), "warning")
    yield "Note", Aside("; ".join(note.rstrip(".") for note in plan.model.notes), None)


def _padding(plan: Plan) -> str:
    model = plan.model
    if not model.padded:
        return ""
    axes = ", ".join(f"{axis} to {extent:,}" for axis, extent in model.padded.items())
    added = sum(prod(each.shape) for each in plan.parameters if each.trainable) - model.parameters
    if not added:
        return axes
    return f"{axes}, which adds {figures.amount(added)} parameters ({figures.percent(added / model.parameters)})"


def _budget(budget: Budget) -> str:
    parts = [figures.days(budget.days), f"{figures.rough_count(budget.device_hours)} device-hours"]
    if budget.cost is not None:
        parts.append(f"a cost of {figures.rough_count(budget.cost)} at {budget.price:g} a device-hour")
    return f"{figures.amount(budget.tokens)} tokens: {', '.join(parts)}"


def _framework(plan: Plan) -> Toned:
    if plan.target != "any":
        return Toned(f"{framework(plan.target).title} (--target {plan.target})", "strong")
    if plan.alternatives:
        return Toned("any: no framework runs this model with these options, so there is nothing to export", "warning")
    if plan.origin.options.target == "auto":
        cause = "pins" if plan.origin.options.search == "dp" else "a heuristic search"
        return Toned(f"any: with {cause}, no framework is chosen. To launch it, give --target {_ANY_GRAPH}", None)
    return Toned("any: bound to none. For a plan to launch, give --target a framework", None)


def _layout(plan: Plan) -> str:
    recipe = plan.configuration and plan.configuration.recipe
    return phrases.layout_text(plan) + (f" ({recipe})" if recipe and plan.devices > 1 else "")


def _batch(plan: Plan) -> str:
    cost, passes = plan.cost, phrases.microbatch_text(plan)
    if plan.schedule.order == "fill-drain" and plan.origin.options.phase == "training":
        passes += "; all go forward before any goes back (fill-drain)"
    if not cost.samples_per_second:
        return passes
    samples = round(cost.samples_per_second * cost.step_seconds)
    if not cost.tokens_per_second:
        return f"{counted(samples, 'sample')}, in {passes}"
    tokens = round(cost.tokens_per_second / cost.samples_per_second)
    return f"{counted(samples, 'sequence')} of {counted(tokens, 'token')}, in {passes}"


def _settings(plan: Plan) -> str:
    if plan.origin.options.phase == "inference":
        sharded = any(each.stored_slice != each.slice for each in plan.parameters)
        parts = ["inference", phrases.zero_text(plan) if sharded else ""]
    else:
        parts = [phrases.zero_text(plan), phrases.recomputation_text(plan)]
    context = _CONTEXT_METHODS.get(plan.configuration and plan.configuration.context)
    return ", ".join(filter(None, [*parts, phrases.precision_text(plan), context]))


def _savings(plan: Plan) -> Iterator[str]:
    options, model = plan.origin.options, plan.model
    if options.lora:
        yield f"LoRA of rank {options.lora}"
    if options.lora or options.freeze:
        yield f"{figures.amount(model.parameters)} parameters trained"
    if options.quantize not in (None, "none"):
        yield f"frozen weights in {options.quantize}"
    if options.optimizer != "adamw":
        yield options.optimizer
    if options.offload != "none":
        yield f"{options.offload} in host memory"
    if plan.cost.host_memory_bytes:
        yield f"which takes at least {size(plan.cost.host_memory_bytes)} over all nodes"


def _step_time(plan: Plan) -> str:
    cost = plan.cost
    parts = [f"about {rough_duration(cost.step_seconds)}"]
    if cost.step_seconds_range:
        parts[0] += " (likely {} to {})".format(*map(rough_duration, cost.step_seconds_range))
    if cost.tokens_per_second:
        parts.append(f"{figures.rough(cost.tokens_per_second):,.10g} tokens/s")
    elif cost.samples_per_second:
        parts.append(f"{figures.rough(cost.samples_per_second):,.10g} samples/s")
    if cost.mfu:
        parts.append(f"MFU {_whole_percent(cost.mfu)}")
    return ", ".join(parts)


def _whole_percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def _memory(plan: Plan) -> str | Toned:
    used, limit = plan.cost.memory_bytes, plan.cost.memory_limit
    if not limit:
        return f"{size(used)} per device, with no limit"
    text = f"{size(used)} of {size(limit)} per device ({_whole_percent(used / limit)})"
    if plan.origin.options.memory is None and limit < plan.hardware.memory:
        text += f"; {size(plan.hardware.memory - limit)} more is headroom"
    return text if fits(plan) else Toned(f"{text}: does not fit", "bad")


def _alternatives(plan: Plan) -> ReportTable:
    def row(alike: list[Alternative]) -> list[Cell]:
        first, names = alike[0], ", ".join(each.target for each in alike)
        if first.step_seconds is None:
            return [names, "", "", Aside(" ".join((first.reason or "").split()), "faint")]
        recipe = first.configuration and first.configuration.recipe
        ratio = first.step_seconds / plan.cost.step_seconds if plan.cost.step_seconds else 1
        slower = f"({figures.change(1, ratio)})" if ratio >= figures.MANY_TIMES else f"({round((ratio - 1) * 100):+d}%)"
        return [
            names,
            f"{rough_duration(first.step_seconds)} {slower:>7}",
            size(first.memory_bytes or 0),
            str(recipe) if recipe else "a layout for each operator",
        ]

    fastest_first = sorted(plan.alternatives, key=lambda each: (each.step_seconds is None, each.step_seconds or 0))
    rows = list(map(row, fold(fastest_first, lambda each: each.reason or each.target)))
    return ReportTable(["Other --target", ">Step time", ">Memory", "Layout, or why there is none"], rows)
