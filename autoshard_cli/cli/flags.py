"""The flags that commands share. They arrive as text, and `api.arguments` validates them as it does an options file."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Annotated, Any, NamedTuple

import typer

Text = str | None
Command = Callable[..., None]

OPTIMIZERS = ("adamw", "adamw-8bit", "adafactor", "muon", "sgd")
OFFLOADS = ("none", "optimizer", "parameters", "auto")
PRECISIONS = ("bf16-mixed", "bf16-true", "fp16-mixed", "fp8-mixed", "fp32")
FORMATS = ("table", "json", "html", "markdown", "compact")
TARGETS = ("jax", "torch", "mindspore", "megatron", "torchtitan", "deepspeed")


def option(metavar: str, description: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=description, show_default=False)


def choice(words: Sequence[str], description: str, *names: str) -> Any:
    def complete(incomplete: str) -> list[str]:
        return [word for word in words if word.startswith(incomplete)]

    return typer.Option(*names, metavar="|".join(words), help=description, show_default=False, autocompletion=complete)


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A graph file (- is standard input), a .pt2 or .onnx file, or a Hugging Face config.json or its folder.",
        show_default=False,
    ),
]
Format = Annotated[Text, choice(FORMATS, "Default: table, or by the suffix of -o.", "--format")]
Output = Annotated[Text, option("FILE", "Write here, whole or not at all.", "-o", "--output")]


class Planning(NamedTuple):
    """What every command that takes MODEL accepts."""

    model: Model
    devices: Annotated[Text, option("N", "Device count. Default: the topology's.", "--devices")] = None
    topology: Annotated[Text, option("FILE|PRESET", "The cluster. Default: h100-sxm.", "--topology")] = None
    memory: Annotated[Text, option("SIZE|none", "Limit per device, as 80GiB. Default: 90% of the device.")] = None
    dim: Annotated[list[str] | None, option("NAME=N", "Set a named dimension. Repeatable.", "--dim")] = None
    dtype: Annotated[Text, option("TYPE", "Compute type of float tensors, such as bf16.", "--dtype")] = None
    precision: Annotated[Text, choice(PRECISIONS, "Default: bf16-mixed for a config, else by the types.")] = None
    optimizer: Annotated[Text, choice(OPTIMIZERS, "Default: adamw.")] = None
    lora: Annotated[Text, option("RANK", "Freeze the model and train adapters of this rank.")] = None
    lora_targets: Annotated[Text, option("q_proj,v_proj", "Default: every linear module of the layers.")] = None
    freeze: Annotated[list[str] | None, option("PATTERN", "Parameters that are not trained. Repeatable.")] = None
    quantize: Annotated[Text, choice(("nf4", "int8", "fp8", "none"), "How frozen weights are stored.")] = None
    offload: Annotated[Text, choice(OFFLOADS, "What lives in host memory. Default: none.")] = None
    phase: Annotated[Text, choice(("training", "inference"), "Default: training.")] = None
    search: Annotated[Text, choice(("dp", "recursive", "propagation", "data-parallel"), "Default: dp.")] = None
    cost_model: Annotated[Text, choice(("time", "bytes"), "bytes is MindSpore's objective. Default: time.")] = None
    target: Annotated[
        Text, choice(("auto", "any", *TARGETS), "Plan for this framework. Default: auto, the fastest.")
    ] = None
    mesh: Annotated[Text, option("8x8", "Search this logical mesh only.")] = None
    recipe: Annotated[Text, option("dp=4,tp=8", "Cost this recipe: dp, tp, pp, cp, ep, etp, fsdp, sp.")] = None
    zero: Annotated[Text, choice(("0", "1", "2", "3", "auto"), "ZeRO level. Default: auto.")] = None
    optimizer_shard: Annotated[
        bool | None, typer.Option(help="Store each parameter cut over its replicas.", show_default=False)
    ] = None
    optimizer_shard_size: Annotated[Text, option("K", "Cut it over only K replicas.")] = None
    recompute: Annotated[Text, choice(("none", "selective", "full", "auto"), "Default: auto.")] = None
    pipeline: Annotated[Text, option("N|auto", "Pipeline stages. Default: auto.")] = None
    interleave: Annotated[Text, option("V|auto", "Chunks per stage. Default: auto.")] = None
    microbatch: Annotated[Text, option("N|auto", "Samples per replica in one pass. Default: auto.")] = None
    tokens: Annotated[Text, option("15e12", "Also give the days and device-hours of a run this long.")] = None
    price: Annotated[Text, option("2.50", "And its cost, at this price for a device-hour.")] = None
    plan: Annotated[Text, option("FILE", "Use this saved plan; do not search.")] = None
    rank: Annotated[Text, option("R", "Whose groups to show. Default: 0.")] = None
    set: Annotated[list[str] | None, option("KEY=VALUE", "A tuning key, by our or MindSpore's name. Repeatable.")] = (
        None
    )
    config: Annotated[Text, option("FILE", "These options as YAML. Flags win.")] = None
    summary: Annotated[bool | None, typer.Option(help="Print the answer without the tables.", show_default=False)] = (
        None
    )
    format: Format = None
    output: Output = None


def with_planning(command: Command) -> Command:
    """Give a command the fields of `Planning` as flags, and hand them to it as its first argument."""
    own = list(inspect.signature(command).parameters.values())[1:]
    parameters = [
        each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *inspect.signature(Planning).parameters.values())
    ]

    @wraps(command)
    def run(**values: Any) -> None:
        # Under our chain of imports, numpy's typing loops lie where CPython maps and frees a stack block for each call.
        import numpy  # noqa: F401

        command(Planning(**{name: values.pop(name) for name in Planning._fields}), **values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
