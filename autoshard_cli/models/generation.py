"""The graphs of a language model that generates: a step over new tokens, with the cache as its state."""

from msgspec.structs import replace

from autoshard_cli.graph.architecture import Architecture
from autoshard_cli.graph.builder import GraphBuilder
from autoshard_cli.graph.model import Graph
from autoshard_cli.models.decoder import decoder
from autoshard_cli.models.scope import Cache
from autoshard_cli.models.transformer import top_scope


def build_step(model: Architecture, batch: int, seq: int, dtype: str, cache: Cache | None) -> Graph:
    """Prefill is a step of many tokens, and decode a step of one. Without a cache it is a pass over whole sequences.

    The first output is the logits. `cache.states` is filled in.
    """
    layers = tuple(replace(each, dropout=0.0) for each in model.layers)
    model = replace(model, layers=layers, embedding_dropout=0.0, prediction_layers=())
    if model.vision:
        model = replace(model, vision=replace(model.vision, images=0))
    # Routed alone, a token finds a slot at each of its experts, so none is dropped.
    dims = {"batch": batch, "seq": seq, "routing_block": 1, "capacity_percent": 100}
    builder = GraphBuilder(model.model_type, dtype)
    top = top_scope(model, builder, dims).with_stack(cache=cache)
    top.input("input_ids", top.stack.batch, top.stack.seq, dtype="int64")
    logits = decoder(top, model)
    return builder.finish(outputs=[logits, *(cache.states.values() if cache else ())], dims=dims)
