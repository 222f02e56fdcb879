"""Prove a serving layout: its sharded prefill and decode steps must give the logits of one unsharded pass."""

from collections.abc import Mapping
from itertools import cycle, islice
from math import lcm

import numpy
from msgspec.structs import replace

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.figures import counted
from autoshard_cli.graph.architecture import Architecture, Attention, Experts, LatentAttention, Layer, Mlp
from autoshard_cli.graph.model import Graph
from autoshard_cli.models.generation import build_step
from autoshard_cli.models.scope import Cache
from autoshard_cli.ops.kernel import Array
from autoshard_cli.plan.options import Options
from autoshard_cli.plan.schema import Plan
from autoshard_cli.planner.planner import make_plan
from autoshard_cli.serving.layouts import ServingLayout
from autoshard_cli.verify.draw import draw
from autoshard_cli.verify.reading import read_executable
from autoshard_cli.verify.reference import run_unsharded
from autoshard_cli.verify.result import Divergence, TensorError, Verification
from autoshard_cli.verify.simulation import Simulation
from autoshard_cli.verify.steps import FaultyPlanError
from autoshard_cli.verify.truth import TOLERANCE, Truth, true_values

_STEPS = (("prefill", 4), ("second prefill chunk", 2), ("decode", 1), ("second decode", 1))
_LENGTH = sum(tokens for _, tokens in _STEPS)
_SPAN = 3  # of a window or a chunk, so that the steps pass its end
_WIDTH = 12
_DTYPE = "float32"


def verify_serving(model: Architecture, layout: ServingLayout, topology: Topology) -> Verification:
    twin, batch = small_twin(model, layout), 2 * layout.stage.attention_dp
    whole = build_step(twin, batch, _LENGTH, _DTYPE, None)
    drawn = draw(whole, trained=False).values
    weights = {name: drawn[name] for name in whole.parameters}
    logits = run_unsharded(whole, weights | {"input_ids": drawn["input_ids"]})[whole.outputs[0]]
    errors: list[TensorError] = []
    carried: dict[str, Array] = {}
    start, divergence = 0, None
    for label, tokens in _STEPS:
        cache, span = Cache(start=start, length=_LENGTH, dtype=_DTYPE), slice(start, start + tokens)
        graph = build_step(twin, batch, tokens, _DTYPE, cache)
        empty = {name: numpy.zeros(graph.tensors[name].shape) for name in cache.states}
        values = run_unsharded(graph, weights | empty | carried | {"input_ids": drawn["input_ids"][:, span]})
        compared, divergence = _simulate(graph, step_plan(graph, layout, topology), values, logits[:, span])
        errors += [replace(each, name=f"{label}: logits") for each in compared if each.name == graph.outputs[0]]
        if divergence:
            divergence = replace(divergence, reason=f"in the {label} step, {divergence.reason}")
            break
        carried, start = {before: values[after] for before, after in cache.states.items()}, start + tokens
    return Verification(divergence is None, tuple(errors), divergence, _ran(twin, layout), _not_run(layout))


def step_plan(graph: Graph, layout: ServingLayout, topology: Topology) -> Plan:
    """The planner's own, for one replica."""
    recipe = layout.stage.recipe(layout.pp).model_copy(update={"sp": 0})
    options = Options(phase="inference", target="any", recipe=recipe, zero=0, memory="none", interleave=1, microbatch=2)
    return make_plan(graph, replace(topology, devices=recipe.devices), options)


def _simulate(
    graph: Graph, plan: Plan, values: Mapping[str, Array], logits: Array
) -> tuple[list[TensorError], Divergence | None]:
    """Every tensor, the next cache too, is held against one device's step, and the logits against the full pass."""
    truths = true_values(graph, values)
    truths[graph.outputs[0]] = Truth(logits, truths[graph.outputs[0]].terms)
    try:
        simulation = Simulation(graph, read_executable(graph, plan), truths)
        with numpy.errstate(all="ignore"):
            simulation.forward()
    except FaultyPlanError as error:
        return [], error.divergence
    return simulation.errors, simulation.divergence


def small_twin(model: Architecture, layout: ServingLayout) -> Architecture:
    """It keeps every kind of layer, and the counts of heads and experts."""
    width = 2 * lcm(layout.stage.tp, layout.stage.etp)
    kinds = [_small_layer(kind, width) for kind in dict.fromkeys(model.layers)]
    layers = tuple(islice(cycle(kinds), max(len(kinds), layout.pp)))
    return replace(model, layers=layers, hidden=_WIDTH, vocab=5 * width, vision=None, max_positions=_LENGTH)


def _small_layer(layer: Layer, width: int) -> Layer:
    mixer, mlp = layer.mixer, layer.mlp
    if isinstance(mixer, Attention):
        temperature = mixer.temperature and (mixer.temperature[0], _SPAN)
        mixer = replace(mixer, window=mixer.window and _SPAN, chunk=mixer.chunk and _SPAN, temperature=temperature)
    elif isinstance(mixer, LatentAttention):
        mixer = replace(mixer, q_rank=mixer.q_rank and _WIDTH, kv_rank=_WIDTH, nope_dim=mixer.rope_dim, value_dim=4)
    if isinstance(mlp, Experts):
        shared = mlp.shared and replace(mlp.shared, width=width)
        mlp = replace(mlp, expert=replace(mlp.expert, width=width), shared=shared, latent=mlp.latent and _WIDTH)
    elif isinstance(mlp, Mlp):
        mlp = replace(mlp, width=width)
    return replace(layer, mixer=mixer, mlp=mlp)


def _ran(twin: Architecture, layout: ServingLayout) -> tuple[str, ...]:
    devices = counted(layout.stage.devices * layout.pp, "simulated device")
    return (
        f"Two chunks of prefill and two steps of decode ran on {devices}, each from the cache that the last one left.",
        f"The model was a narrow twin with all the heads and experts, and {counted(len(twin.layers), 'layer')}: "
        f"every kind. Windows and chunks held {_SPAN} tokens.",
        "On every rank, the logits were compared with one pass over the whole sequence on one device, and every other "
        f"tensor and the cache with that device's step, in float64, to a relative {TOLERANCE:g}.",
    )


def _not_run(layout: ServingLayout) -> tuple[str, ...]:
    said = ["The real sizes, quantised numbers and an engine's own kernels were not run."]
    if layout.replicas > 1:
        said.append(f"One of the {layout.replicas} replicas ran: they exchange nothing.")
    return tuple(said)
