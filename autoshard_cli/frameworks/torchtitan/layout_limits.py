"""Which layouts and schedules torchtitan runs. Each reason follows "torchtitan cannot express"."""

from collections.abc import Iterator

from autoshard_cli.frameworks.torch import pipelining
from autoshard_cli.frameworks.torchtitan.model_limits import TitanModel
from autoshard_cli.plan.options import Recipe
from autoshard_cli.plan.schema import Configuration

_MASK_BLOCK = 128  # tokens; FlexAttention's mask is cut between blocks


def of_recipe(titan: TitanModel, recipe: Recipe) -> Iterator[str]:
    tp, cp, sequence = recipe.tp, recipe.cp, titan.sequence
    heads = getattr(titan.attention, "kv_heads", titan.attention.heads)
    if heads % tp:
        yield f"tp={tp}, which does not divide the {heads} key-value heads"
    if titan.model.vocab % tp:
        yield f"tp={tp}, which does not divide the vocabulary of {titan.model.vocab}"
    if cp > 1 and sequence % (cp * _MASK_BLOCK):
        yield f"cp={cp} for {sequence} tokens: each device needs whole blocks of {_MASK_BLOCK}"
    elif sequence % (parts := (tp if recipe.sp else 1) * (2 * cp if cp > 1 else 1)):
        yield f"a sequence of {sequence} tokens in {parts} parts"
    if (recipe.fsdp or cp) % cp:
        yield f"fsdp={recipe.fsdp} with cp={cp}: it always shards over cp"
    if not titan.experts:
        return
    if tp > 1 and recipe.ep == 1:
        yield "tp within the experts, as costed: with tp, give an ep"
    if tp > 1 and not recipe.sp:
        yield "sp=0 with experts, which take each token once"


def of_sharding(recipe: Recipe, configuration: Configuration) -> Iterator[str]:
    """Only a pipeline's schedule holds FSDP2's collectives back until the step's last microbatch."""
    zero, copies = configuration.zero, recipe.dp * recipe.cp
    if zero == 0 and (recipe.cp > 1 or recipe.ep not in (1, recipe.tp)):
        yield "ZeRO 0 with cp or ep: it shards over those devices"
    if recipe.pp > 1:
        if zero in (2, 3):
            yield f"ZeRO {zero} in a pipeline, whose stages keep whole gradients as ZeRO 1 does"
    elif configuration.microbatches > 1:
        if zero in (1, 2):
            yield f"ZeRO {zero} with several microbatches: it gathers and reduces for each, as ZeRO 3 does"
        elif (zero == 0 and copies > 1) or recipe.fsdp not in (None, copies):
            yield "mirrored weights with several microbatches: it would sum their gradients after each"


def of_schedule(titan: TitanModel, configuration: Configuration) -> Iterator[str]:
    stages, microbatches = configuration.stages, configuration.microbatches
    if configuration.recompute == "selective":
        yield "selective recomputation: its own recomputes every second product, and not attention"
    if configuration.context == "heads":
        yield "context=heads: it gathers keys and values"
    if configuration.switches.tp_overlap and configuration.recipe and not configuration.recipe.sp:
        yield "tp_overlap with sp=0: it overlaps only the gathers and scatters of sequence parallelism"
    if stages == 1:
        return
    if titan.model.tied:
        yield "a pipeline for a model whose head is its embedding"
    yield from pipelining.of_stages(configuration)
    if configuration.microbatch and configuration.interleave > 1 and microbatches > stages and microbatches % stages:
        yield f"interleaving with {microbatches} microbatches, which is no multiple of the {stages} stages"
