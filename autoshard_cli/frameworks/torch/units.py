"""A model's parameters as FSDP2's units, each of which is gathered and reduced as a whole."""

from collections import defaultdict
from functools import lru_cache
from math import prod
from typing import NamedTuple

from msgspec import Struct

from autoshard_cli.frameworks.torch.run import RunSettings
from autoshard_cli.graph.architecture import Layer
from autoshard_cli.graph.model import Graph
from autoshard_cli.ops.dtypes import WIDTHS

BLOCK = 64  # the quantised weights that share a scale

# The dimension of a weight that tensor parallelism cuts, by transformers' name for its module.
CUTS = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "query_key_value", "sinks"], 0),
    **dict.fromkeys(["gate_proj", "up_proj", "dense_h_to_4h"], 0),
    **dict.fromkeys(["o_proj", "dense", "down_proj", "dense_4h_to_h"], 1),
    **dict.fromkeys(["embed_tokens", "embed_in", "lm_head", "embed_out"], 0),
}


class Weight(NamedTuple):
    shape: tuple[int, ...]
    trained: bool
    cut: int | None  # the dimension that tensor parallelism cuts
    is_adapter: bool
    code_bytes: float | None  # for each element of a quantised weight


Weights = tuple[Weight, ...]


class LayerKind(NamedTuple):
    layer: Layer
    weights: Weights
    experts: Weights  # a unit of their own
    is_trained: bool  # its own matrices are, and not only adapters
    adapted: float  # the share of its matrices that have adapters
    trains_vectors: bool  # a norm's gain, or a bias


class Parts(Struct, frozen=True, eq=False):
    """The parameters of each unit, before any layout."""

    kinds: tuple[LayerKind, ...]  # of each layer; equal ones are one object
    embedding: Weights
    head: Weights
    root: Weights  # all the rest, and an embedding that is the head too


class Unit(NamedTuple):
    """Bytes on one device."""

    stored: float = 0.0  # its shard of the weights
    trained: float = 0.0  # elements of that shard which have a gradient
    gathered: float = 0.0
    gradient: float = 0.0  # as backward makes it
    reduced: float = 0.0  # the gradient, in the type in which ranks add it up
    last_gradient: float = 0.0  # that of its last weight
    shards: int = 1
    is_reordered: bool = False  # it is not sharded along its first dimension, which costs a copy each way
    widened: float = 0.0  # its largest quantised weight, while a product uses it, with the indices that made it


def cut_of(name: str) -> int | None:
    path = name.split(".")
    dim = next((CUTS[part] for part in path if part in CUTS), None)
    is_whole = "lora_A" in path if dim == 0 else "lora_B" in path or "bias" in path
    return None if "experts" in path or is_whole else dim


@lru_cache(maxsize=8)
def parts_of(graph: Graph) -> Parts:
    model = graph.architecture
    assert model is not None
    prefix, found = f"{model.layers_path}.", defaultdict[object, list[Weight]](list)
    for name, parameter in graph.parameters.items():
        module = name.removesuffix(".weight").rpartition(".")[2]
        unit: object = "root"
        if name.startswith(prefix):
            unit = int(name.removeprefix(prefix).partition(".")[0]), ".experts." in name
        elif module in (model.names.embedding, model.names.head) and not (model.tied and model.head == "language"):
            unit = "embedding" if module == model.names.embedding else "head"
        # A vision tower that is given no images gets no gradient.
        is_trained = parameter.trainable and bool(graph.consumers[name])
        code_bytes = parameter.stored_bytes and (1.0 if parameter.stored_bytes >= 1 else 0.5)
        found[unit].append(Weight(graph.tensors[name].shape, is_trained, cut_of(name), ".lora_" in name, code_bytes))
    kinds = [_kind(layer, tuple(found[at, False]), tuple(found[at, True])) for at, layer in enumerate(model.layers)]
    first = {kind: kind for kind in kinds}
    return Parts(tuple(first[kind] for kind in kinds), *(tuple(found[unit]) for unit in ("embedding", "head", "root")))


def _kind(layer: Layer, weights: Weights, experts: Weights) -> LayerKind:
    matrices = [weight for weight in weights + experts if len(weight.shape) > 1 and not weight.is_adapter]
    adapted = sum(weight.is_adapter for weight in weights) / 2 / max(1, len(matrices))
    trains_vectors = any(weight.trained for weight in weights if len(weight.shape) == 1)
    return LayerKind(layer, weights, experts, any(weight.trained for weight in matrices), adapted, trains_vectors)


def unit_of(weights: Weights, run: RunSettings, are_experts: bool = False) -> Unit:
    ranks, shards = (run.recipe.ep, run.expert_shards) if are_experts else (run.recipe.tp, run.shards)
    return _unit(weights, ranks, shards, are_experts, (run.compute_dtype, run.weight_dtype, run.gradient_dtype))


@lru_cache(maxsize=4096)
def _unit(weights: Weights, ranks: int, shards: int, are_experts: bool, dtypes: tuple[str, ...]) -> Unit:
    compute, master, reduced = (WIDTHS[each] for each in dtypes)
    elements, is_reordered, widened = {False: 0.0, True: 0.0}, False, 0.0
    for weight in weights:
        cut = 0 if are_experts else weight.cut
        size = prod(weight.shape) / (1 if cut is None else ranks)
        rows = weight.shape[0] // ranks if cut == 0 else weight.shape[0]
        if are_experts and rows % shards and len(weight.shape) > 2 and weight.shape[-1] % shards == 0:
            is_reordered = True
        elif are_experts or len(weight.shape) == 2:  # FSDP pads the rows
            size *= -(-rows // shards) * shards / rows
        if weight.code_bytes:
            widened = max(widened, size * (compute + WIDTHS["int32"] * weight.code_bytes))
            size *= weight.code_bytes / compute + 1 / BLOCK
        elements[weight.trained] += size
    trained, frozen = elements[True], elements[False]
    return Unit(
        stored=(trained * master + frozen * compute) / shards,
        trained=trained / shards,
        gathered=(trained + frozen) * compute,
        gradient=trained * compute,
        reduced=trained * reduced,
        last_gradient=size * compute if trained and weights[-1].trained else 0.0,
        shards=shards,
        is_reordered=is_reordered,
        widened=widened,
    )
