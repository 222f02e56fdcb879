"""The `serve` command."""

import inspect
from collections.abc import Mapping
from typing import Annotated, Any

import typer
from msgspec.structs import asdict

from autoshard_cli.cli.flags import Format, Model, Output, Planning, Text, choice, option
from autoshard_cli.cli.output import Destination, remark
from autoshard_cli.errors import InputError

_FORMATS = ("none", "fp8", "int8", "int4", "nf4", "mxfp4", "nvfp4")

InputTokens = Annotated[Text, option("N", "Of a request's prompt. Default: 1024.")]
OutputTokens = Annotated[Text, option("N", "That a request generates. Default: 256.")]
MaxTtft = Annotated[Text, option("TIME", "Target for the time to the first token, as 500ms.")]
MaxTpot = Annotated[Text, option("TIME", "Target for the time of each further token, as 30ms.")]
KvDtype = Annotated[Text, choice(("bf16", "fp16", "fp8"), "Of the cache. Default: 16 bits.")]
Concurrency = Annotated[Text, option("N", "Requests in flight on all the devices. Default: searched.")]


def serve(
    model: Model,
    devices: Annotated[Text, option("N", "Device count. Default: the topology's.", "--devices")] = None,
    topology: Annotated[Text, option("FILE|PRESET", "The cluster. Default: h100-sxm.", "--topology")] = None,
    memory: Annotated[Text, option("SIZE|none", "Limit per device, as 72GiB. Default: 90% of the device.")] = None,
    input_tokens: InputTokens = None,
    output_tokens: OutputTokens = None,
    max_ttft: MaxTtft = None,
    max_tpot: MaxTpot = None,
    quantize: Annotated[Text, choice(_FORMATS, "How weights are stored. Default: as in the checkpoint.")] = None,
    kv_dtype: KvDtype = None,
    price: Annotated[Text, option("2.50", "Of a device-hour, for the cost of a million tokens.", "--price")] = None,
    recipe: Annotated[Text, option("dp=2,tp=4", "Cost this layout: dp, tp, pp, ep, etp.")] = None,
    concurrency: Concurrency = None,
    dim: Annotated[list[str] | None, option("NAME=N", "Change a size of the model. Repeatable.", "--dim")] = None,
    to: Annotated[Text, choice(("vllm", "sglang"), "Print this engine's launch command.")] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Run the layout's steps on simulated devices.")] = False,
    summary: Annotated[bool, typer.Option("--summary", help="Print the answer without the tables.")] = False,
    format: Format = None,
    output: Output = None,
) -> None:
    """Plan the serving of a language model.

    Finds the layout and the number of requests with the most throughput under the latency targets. Exits 1, with the
    nearest, if none meets them.

    \b
    Examples:
      autoshard serve config.json --devices 8 --input-tokens 2048 --output-tokens 512 --max-tpot 30ms
      autoshard serve config.json --devices 8 --recipe dp=2,tp=4 --concurrency 64 --to vllm
      autoshard serve config.json --devices 8 --verify
    """
    from autoshard_cli.api.arguments import read_arguments
    from autoshard_cli.api.serving import read_serving_options, search_serving
    from autoshard_cli.cli.startup import read_flag
    from autoshard_cli.plan.values import pairs
    from autoshard_cli.readers.model import read_model
    from autoshard_cli.report.serving import serving_gist, serving_report
    from autoshard_cli.serving.launch import launch_command, refusals

    options = read_serving_options({
        "devices": devices, "topology": topology, "memory": memory, "input_tokens": input_tokens,
        "output_tokens": output_tokens, "max_ttft": max_ttft, "max_tpot": max_tpot, "quantize": quantize,
        "kv_dtype": kv_dtype, "price": price, "recipe": recipe, "concurrency": concurrency, "to": to,
    })  # fmt: skip
    if verify and to:
        raise InputError("--verify and --to each print a result of their own", "Run one after the other.")
    sizes = read_flag("--dim", dim or None, lambda items: pairs(items, "--dim layers=2"))
    dims = read_arguments({"dim": sizes}).dim or {}
    if unused := sorted(dims.keys() & {"batch", "seq"}):
        raise InputError(f"--dim {unused[0]} is for training", "Give --concurrency, --input-tokens or --output-tokens.")
    destination = Destination.of(output, format, model, f"{model}/config.json", topology)._replace(summary=summary)
    search = search_serving(read_model(model, dims, None, tell=remark), options)
    result = search.result()
    if verify:
        from autoshard_cli.report.serving import serving_verification_report
        from autoshard_cli.serving.verification import verify_serving

        found = verify_serving(search.model.architecture, search.best.layout, search.topology)
        data = {"format_version": 1, "recipe": result.recipe, **asdict(found)}
        destination = destination.saying("verification passed" if found.passed else "verification FAILED")
        destination.show(data, lambda: serving_verification_report(result, found))
        raise typer.Exit(not found.passed)
    destination, refusal = destination.saying(serving_gist(result)), next(refusals(search), None)
    if options.to and result.meets_targets:
        destination.write(launch_command(options.to, search))
    elif options.to:
        nearest = f"The nearest is --recipe {result.recipe} --concurrency {result.concurrency}"
        remark(
            f"error: no layout meets the targets, so no command is written\n  {nearest}: {'; '.join(result.misses)}."
        )
    elif destination.format == "html" and not summary:
        from autoshard_cli.report.html.frontier import render_serving_page

        destination.write(render_serving_page(result, refusal))
    else:
        destination.show(result, lambda: serving_report(result, refusal))
    raise typer.Exit(not result.meets_targets)


def verify_as_served(flags: Planning, serving: Mapping[str, Text]) -> None:
    given: dict[str, Any] = {name: value for name, value in flags._asdict().items() if value not in (None, [])}
    if given.get("phase") == "inference":
        del given["phase"]
    if foreign := [name for name in given if name not in inspect.signature(serve).parameters]:
        raise InputError(f"--{foreign[0].replace('_', '-')} does not apply to serving", "Leave it out.")
    given.update(serving)
    serve(**given, verify=True)
