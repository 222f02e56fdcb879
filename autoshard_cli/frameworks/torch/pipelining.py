"""What `torch.distributed.pipelining` asks of a transformer's stages, in the native runtime and in torchtitan."""

from collections.abc import Iterator

from autoshard_cli.plan.schema import Configuration


def of_stages(configuration: Configuration) -> Iterator[str]:
    """Until the search has chosen the microbatch, only what the options fix is judged."""
    if (configuration.layers or configuration.microbatch) and not configuration.has_whole_layers:
        yield "a stage that is not one or more whole layers"
    if configuration.microbatch and configuration.microbatches < configuration.stages:
        yield f"a pipeline of {configuration.stages} stages with fewer microbatches than that"
