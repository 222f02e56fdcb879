"""A language model as it is served: one layer of each kind, with its weights and cache in their stored types."""

from functools import cached_property
from math import prod

import numpy as np
from msgspec.structs import replace

from autoshard_cli.cluster.topology import Device
from autoshard_cli.errors import InputError
from autoshard_cli.graph.architecture import Architecture, Attention, Experts, GatedDeltaNet, LatentAttention, Mamba2
from autoshard_cli.graph.model import Graph
from autoshard_cli.graph.recognition import recognise
from autoshard_cli.models.generation import build_step
from autoshard_cli.models.scope import Cache
from autoshard_cli.search.analysis import GraphAnalysis
from autoshard_cli.search.cost_graph import CostGraph
from autoshard_cli.serving.options import ServingOptions
from autoshard_cli.serving.weights import stored_format, stored_widths
from autoshard_cli.sharding.layout import Ints

VOCABULARY_MULTIPLE = 64  # to which both engines pad it


def language_model(graph: Graph) -> Architecture:
    model = recognise(graph)
    if isinstance(model, str):
        fix = "Give the config.json of a built-in family, or plan one forward pass with `plan --phase inference`."
        raise InputError(f"serve cannot tell what cache {graph.name} needs: {model}", fix)
    mixers = [layer.mixer for layer in model.layers]
    if model.head != "language" or any(isinstance(m, Attention | LatentAttention) and not m.causal for m in mixers):
        fix = "Plan its one forward pass with `plan --phase inference`."
        raise InputError(f"{graph.name} generates no tokens: that takes causal attention and a language head", fix)
    return model


def step_cost_graph(graph: Graph) -> CostGraph:
    """As the planner lays a recipe out: a sum may travel along an edge, and consumers share a layout."""
    return CostGraph(GraphAnalysis(graph, training=False, complete_sums=False), (), lambda _: True, {})


class ServedModel:
    """Its *parts* are the embedding, each kind of layer, and the head."""

    def __init__(self, model: Architecture, options: ServingOptions, device: Device, batch: int) -> None:
        """`batch` is that of the graph, which every count of data-parallel ranks must divide."""
        if model.learned_positions and options.length > model.max_positions:
            cause = f"a request has {options.length:,} tokens, but the model has only {model.max_positions:,} positions"
            raise InputError(cause, "Lower --input-tokens or --output-tokens.")
        self.architecture, self.batch = model, batch
        self.dtype = "float16" if "float16" in device.flops and "bfloat16" not in device.flops else "bfloat16"
        self.kv_dtype = options.kv_dtype or self.dtype
        self.format = stored_format(model, options.quantize)
        self.kinds = tuple(dict.fromkeys(model.layers))
        self.experts = [kind.mlp for kind in self.kinds if isinstance(kind.mlp, Experts)]
        self.is_recurrent = any(isinstance(kind.mixer, GatedDeltaNet | Mamba2) for kind in self.kinds)
        self.cache = Cache(start=options.length - 1, length=options.length, dtype=self.kv_dtype)
        vocab = model.vocab + -model.vocab % VOCABULARY_MULTIPLE
        self.graph = build_step(replace(model, layers=self.kinds, vocab=vocab), batch, 1, self.dtype, self.cache)
        self.cost_graph = step_cost_graph(self.graph)
        self.widths = stored_widths(self.graph, model, self.format)
        self.head = len(self.kinds) + 1

    @cached_property
    def parts(self) -> list[int]:
        """The part of each operator."""
        names = self.architecture.names
        prefix = ".".join(filter(None, (names.text_model, names.layers))) + "."
        last = max(at for at, op in enumerate(self.graph.ops) if op.name.startswith(prefix))
        found, part = [], 0
        for at, op in enumerate(self.graph.ops):
            if op.name.startswith(prefix):
                part = 1 + int(op.name.removeprefix(prefix).partition(".")[0])
            found.append(part if at <= last else self.head)
        return found

    def stage_layers(self, stages: int) -> list[int]:
        """As vLLM shares them out: the spare layers go to the stages before the last, which has the head."""
        even, spare = divmod(len(self.architecture.layers), stages)
        return [even + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages)]

    def stage_parts(self, stages: int) -> Ints:
        """[stage, part]: how often a stage runs each."""
        counts = np.zeros((stages, self.head + 1), np.int64)
        np.add.at(counts, (np.repeat(np.arange(stages), self.stage_layers(stages)), np.array(self._layer_parts)), 1)
        counts[0, 0] = counts[-1, -1] = 1
        return counts

    @cached_property
    def _layer_parts(self) -> list[int]:
        return [1 + self.kinds.index(layer) for layer in self.architecture.layers]

    @cached_property
    def request_bytes(self) -> int:
        """The cache of one request at its full length, over all layers, unsharded."""
        counts, graph = self.stage_parts(1)[0].tolist(), self.graph
        states = self.cache.states.values()
        return sum(counts[self.parts[graph.producers[n][0]]] * graph.tensors[n].bytes for n in states) // self.batch

    @cached_property
    def idle_bytes(self) -> int:
        """A vision tower's weights, which an engine loads even where no request has an image."""
        return sum(self.graph.tensors[name].bytes for name in self.graph.parameters if not self.graph.consumers[name])

    @cached_property
    def longest_request(self) -> int:
        """The positions that the config states, or that YaRN stretches them to."""
        ropes = [kind.mixer.rope for kind in self.kinds if isinstance(kind.mixer, Attention | LatentAttention)]
        yarns = [rope.scaling for rope in ropes if rope and rope.scaling.get("rope_type") == "yarn"]
        spans = [prod(each.get(key, 1) for key in ("factor", "original_max_position_embeddings")) for each in yarns]
        return int(max([self.architecture.max_positions, *spans]))
