"""The commands that take MODEL. Each imports what it needs when it runs, which keeps `--help` quick."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict

from autoshard_cli.cli.flags import TARGETS, Planning, Text, choice, option, with_planning
from autoshard_cli.cli.output import YAML_SUFFIXES, remark
from autoshard_cli.cli.serve_command import (
    Concurrency,
    InputTokens,
    KvDtype,
    MaxTpot,
    MaxTtft,
    OutputTokens,
    verify_as_served,
)
from autoshard_cli.errors import InputError, NoPlanFitsError, did_you_mean
from autoshard_cli.report.document import Section


@with_planning
def plan(flags: Planning) -> None:
    """Find the best plan and print it.

    \b
    Examples:
      autoshard plan graph.yaml --devices 8
      autoshard plan config.json --devices 512 --dim batch=512 --dim seq=8192
      autoshard plan model.pt2 --devices 64 --recipe dp=8,tp=8 -o plan.json
      autoshard plan graph.yaml --devices 8,16,32,64    # a scaling table
    """
    from autoshard_cli.cli.export_line import export_line
    from autoshard_cli.cli.startup import search_or_advise, start
    from autoshard_cli.report.plan_tables import plan_report
    from autoshard_cli.report.summary import gist, summary

    job, destination = start(flags, output_from_file=True)
    if len(job.arguments.devices) > 1:
        from autoshard_cli.cli.scaling import scale
        from autoshard_cli.report.scaling import scaling_report

        points = scale(job)
        data = {"format_version": 1, "model": job.graph.name, "scaling": points}
        destination.show(data, lambda: scaling_report(job.graph.name, points, job.graph.notes))
        raise typer.Exit(not any(point.fits for point in points))
    found = search_or_advise(job, flags.model)
    command, destination = export_line(flags, found.target), destination.saying(gist(found))
    if destination.format == "compact":
        from autoshard_cli.plan.compact import compact

        destination.show(compact(found), list)
    elif destination.summary:
        destination.show(found, lambda: [summary(found, command)])
    elif destination.format == "html":
        from autoshard_cli.report.html.plan_page import render_plan_page

        destination.write(render_plan_page(found, command))
    else:
        destination.show(found, lambda: plan_report(found, command))


@with_planning
def verify(
    flags: Planning,
    input_tokens: InputTokens = None,
    output_tokens: OutputTokens = None,
    max_ttft: MaxTtft = None,
    max_tpot: MaxTpot = None,
    kv_dtype: KvDtype = None,
    concurrency: Concurrency = None,
) -> None:
    """Prove the plan by running it on simulated devices.

    Exits 1 if an output, the loss or a gradient differs from one device's. A saved plan runs exactly as written.
    With any option that only `serve` has, it runs the prefill and decode steps of that command's layout instead.

    \b
    Examples:
      autoshard verify graph.yaml --devices 8
      autoshard verify graph.yaml --plan plan.json
    """
    from autoshard_cli.cli.progress import progress_bar
    from autoshard_cli.cli.startup import search, start
    from autoshard_cli.report.verification import verification_report
    from autoshard_cli.verify.run import verify_plan

    serving = {
        "input_tokens": input_tokens, "output_tokens": output_tokens, "max_ttft": max_ttft, "max_tpot": max_tpot,
        "kv_dtype": kv_dtype, "concurrency": concurrency,
    }  # fmt: skip
    if any(value is not None for value in serving.values()):
        verify_as_served(flags, serving)
    job, destination = start(flags)
    found = search(job, as_written=True)
    with progress_bar("Verifying"):
        result = verify_plan(job.graph, found)
    destination = destination.saying("verification passed" if result.passed else "verification FAILED")
    destination.show({"format_version": 1, **asdict(result)}, lambda: verification_report(found, result))
    raise typer.Exit(not result.passed)


@with_planning
def explain(
    flags: Planning,
    op: Annotated[Text, option("NAME", "The operator, or the end of its name.")] = None,
    search_trace: Annotated[bool, typer.Option("--search-trace", help="List the search's eliminations.")] = False,
) -> None:
    """Say why an operator has its strategy, or what the search did.

    \b
    Examples:
      autoshard explain graph.yaml --devices 8 --op layers.0.up
      autoshard explain graph.yaml --devices 8 --search-trace
    """
    from autoshard_cli.cli.progress import progress_bar
    from autoshard_cli.cli.startup import search, start
    from autoshard_cli.planner import explain as planner
    from autoshard_cli.report.explanation import operator_named, story_report, tell, trace_report

    if op is None and not search_trace:
        raise InputError("there is nothing to explain", "Give --op NAME or --search-trace.")
    job, destination = start(flags)
    op = None if op is None else operator_named(op, job.graph)  # before a search that may be long
    found = search(job)
    data: dict[str, object] = {"format_version": 1}
    sections: list[Section] = []
    with progress_bar("Explaining"):
        if op is not None:
            story = tell(found, planner.explain_op(job.graph, job.topology, job.arguments.options, found, op))
            data |= asdict(story.explanation) | {"op": story.op, "tensors": story.tensors, "comm": story.comm}
            sections += story_report(found, story)
        if search_trace:
            data["trace"] = trace = planner.search_trace(job.graph, job.topology, job.arguments.options, found)
            sections += trace_report(found, trace)
    destination.show(data, lambda: sections)


@with_planning
def check(
    flags: Planning,
    max_step_time: Annotated[Text, option("TIME", "Fail above this step time, as 250ms or 1.5s.")] = None,
    max_memory: Annotated[Text, option("SIZE", "Fail above this peak memory, as 72GiB.")] = None,
    against: Annotated[Text, option("PLAN.json", "Fail if the plan is no longer this one.")] = None,
) -> None:
    """Gate a build on budgets and on a committed plan.

    Exits 1 if nothing fits, a budget is passed, or the plan has drifted.

    \b
    Examples:
      autoshard check graph.yaml --devices 8 --max-step-time 1.5s --max-memory 72GiB
      autoshard check graph.yaml --config options.yaml --against plan.json
    """
    from autoshard_cli.cli.startup import read_flag, search, start
    from autoshard_cli.plan.plan_file import read_plan
    from autoshard_cli.readers.units import parse_duration, parse_size
    from autoshard_cli.report.check import Gates, check_report, judge, no_plan

    gates = Gates(
        read_flag("--max-step-time", max_step_time, parse_duration),
        read_flag("--max-memory", max_memory, parse_size),
        None if against is None else read_plan(Path(against)),
    )
    job, destination = start(flags, against)
    if gates.against and job.arguments.plan is None:
        job = job.on_cluster_of(gates.against)
    try:
        found = search(job)
        verdict = judge(found, gates)
    except NoPlanFitsError as error:
        found, verdict = None, no_plan(str(error))
    destination.saying("the check passed" if verdict.passed else "the check FAILED").show(
        {"format_version": 1, **asdict(verdict)}, lambda: check_report(job.graph.name, verdict, gates, found)
    )
    raise typer.Exit(not verdict.passed)


@with_planning
def export(
    flags: Planning,
    to: Annotated[str, choice(TARGETS, "The framework.")],
    template: Annotated[Text, option("FILE", "A strategy file that MindSpore saved, to fill in.")] = None,
    accelerate: Annotated[Text, option("FILE", "Also write a configuration for accelerate launch.")] = None,
) -> None:
    """Write the plan for a framework to launch.

    Searches only what that framework can run.

    \b
    Examples:
      autoshard export model.pt2 --devices 8 --to torch -o sharding.py
      autoshard export config.json --devices 512 --to megatron -o flags.sh
      autoshard export config.json --devices 8 --to deepspeed -o deepspeed.json --accelerate accelerate.yaml
    """
    from autoshard_cli.cli.progress import progress_bar
    from autoshard_cli.cli.startup import start
    from autoshard_cli.planner.export import export_plan
    from autoshard_cli.report.summary import gist

    target = to.casefold()
    if target not in TARGETS:
        raise InputError(f"--to: unknown framework {to!r}", did_you_mean(to, TARGETS) or f"Use {', '.join(TARGETS)}.")
    job, destination = start(flags, template)
    if job.arguments.options.target not in ("auto", "any", target):
        raise InputError(f"--to {target} contradicts --target {job.arguments.options.target}", "Leave --target out.")
    if accelerate is not None:
        from autoshard_cli.cli.accelerate import export_with_accelerate

        export_with_accelerate(flags, job, target, template, destination, accelerate)
        return
    with progress_bar("Searching") as progress:
        found = job.plan_for(target, remark, progress)
    filled = Path(template) if template else None
    destination.saying(gist(found)).write(export_plan(target, job.graph, job.topology, found, filled, remark))


@with_planning
def import_model(flags: Planning) -> None:
    """Write any model as an editable graph file.

    Of the planning options, only --dim and --dtype change the file.

    \b
    Examples:
      autoshard import model.pt2 -o graph.yaml
      autoshard import config.json --dim batch=64 --dim seq=4096 -o graph.yaml
    """
    from autoshard_cli.cli.startup import start
    from autoshard_cli.readers.document import Document
    from autoshard_cli.readers.graph_writer import write_graph
    from autoshard_cli.report.json_text import render_json

    job, destination = start(flags)
    text = write_graph(job.graph)
    if destination.format == "json" and not str(destination.path).lower().endswith(YAML_SUFFIXES):
        text = render_json(Document(text.encode(), "graph.yaml").data)
    destination.write(text)
