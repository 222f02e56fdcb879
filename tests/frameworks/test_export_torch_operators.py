"""Every exported PyTorch kernel, and every kind of move, on 4 processes against our own kernels on one device."""

import random
from math import prod

import autograd
import autograd.numpy as np
import numpy.testing
import pytest
import torch
from msgspec.structs import replace

from autoshard_cli.frameworks.torch.module import kernel_types
from autoshard_cli.graph.builder import GraphBuilder
from autoshard_cli.ops.library import BUILT_IN, apply
from autoshard_cli.verify.reference import run_op
from tests.export.exporting import exported
from tests.frameworks.torch_ranks import planned_collectives, run_jobs
from tests.graphs import every_strategy

RANDOM = ("Dropout", "UniformReal")
TYPES = [name for name in kernel_types() if name not in RANDOM]
CHAINS = range(32, 44)
DOMAINS = dict.fromkeys(["Sqrt", "Rsqrt", "Log", "Pow", "BatchNorm", "Acosh"], (1.1, 1.9))


def side_by_side(name):
    """A copy of each example under each strategy. Elementwise types share their rule, so one is enough for them."""
    definition, builder = BUILT_IN[name.casefold()], GraphBuilder(name, "float64")
    for example in definition.examples:
        dtypes = tuple(dtype.replace("float32", "float64") for dtype in example.dtypes)
        strategies = list(every_strategy(apply(definition, example.shapes, dtypes, example.attrs, "float64")[0], 4))
        for strategy in strategies[-1:] if definition.family in ("activation", "arithmetic") else strategies:
            op = f"op{len(builder.ops)}"
            operands = [f"{op}_x{slot}" for slot in range(len(dtypes))]
            for operand, shape, dtype in zip(operands, example.shapes, dtypes, strict=True):
                (builder.add_parameter if dtype == "float64" else builder.add_input)(operand, shape, dtype)
            builder.add_op(op, name, operands, example.attrs, strategy=strategy)
    return builder.finish()


def chain(seed):
    """Pins that disagree, around a parameter that is read three times."""
    draw, builder = random.Random(seed), GraphBuilder("chain", "float64")
    builder.add_parameter("w", [8, 8, 8])
    x = "w"
    for at in range(3):
        (x,) = builder.add_op(f"turn{at}", "Transpose", [x], {"perm": draw.sample(range(3), 3)})
        (x,) = builder.add_op(f"mix{at}", draw.choice(["Mul", "BatchMatMul"]), [x, "w"])
    graph = builder.finish(None, [x])
    pins = [draw.choice([each for each in every_strategy(op.rule, 4) if prod(each[0]) > 1]) for op in graph.ops]
    return replace(graph, ops=tuple(replace(op, strategy=pin) for op, pin in zip(graph.ops, pins, strict=True)))


def values_for(graph):
    """Floats lie where the function is defined, and indices reach every device's part without repeating."""
    draw = np.random.default_rng(0)

    def value(tensor, op):
        if tensor.dtype == "float64":
            return draw.uniform(*DOMAINS.get(op.type, (-0.9, 0.9)), tensor.shape)
        if tensor.dtype == "bool":
            return np.asarray(draw.random(tensor.shape) < 0.7)
        indexed = [f.size for f in op.rule.factors if f.name in ("v", "v0", "v1", "e", "depth")]
        bound = min(indexed or [op.attrs.get("num_segments", 7)])
        return np.asarray((np.indices(tensor.shape).sum(0) * 5 + 1) % bound, tensor.dtype)

    given = (*graph.inputs, *graph.parameters)
    return {name: value(graph.tensors[name], graph.ops[graph.consumers[name][0][0]]) for name in given}


def on_one_device(graph, values):
    def outputs(parameters):
        known = values | {name: parameters[name] for name in graph.parameters}
        for op in graph.ops:
            known.update(zip(op.outputs, run_op(op, [known[name] for name in op.inputs]), strict=True))
        return [known[name] for name in graph.outputs]

    def weighted_sum(parameters):
        floats = [x for x in outputs(parameters) if x.dtype == "float64"]
        return sum((np.sum(x * np.cos(np.arange(x.size)).reshape(x.shape)) for x in floats), 0.0)

    parameters = {name: values[name] for name in graph.parameters}
    return outputs(parameters), autograd.grad(weighted_sum)(parameters) if parameters else {}


def job(graph, values, source):
    def tensors(names):
        return {name: torch.tensor(values[name]) for name in names}

    return {"source": source, "model": tensors(graph.parameters), "batches": [tensors(graph.inputs)]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    graphs = {name: side_by_side(name) for name in TYPES} | {seed: chain(seed) for seed in CHAINS}
    plans, jobs = {}, {}
    for key, graph in graphs.items():
        plans[key], source = exported("torch", graph, 4, optimizer_shard=key in CHAINS[::2])
        jobs[key] = job(graph, values_for(graph), source)
    reports = run_jobs(jobs, tmp_path_factory.mktemp("operators"))
    return {key: (graphs[key], plans[key], reports[key]) for key in graphs}


def check(graph, report):
    assert "error" not in report, report["error"]
    outputs, gradients = on_one_device(graph, values_for(graph))
    ours = dict(zip(graph.outputs, outputs, strict=True)) | gradients
    theirs = dict.fromkeys(gradients, 0.0) | dict(zip(graph.outputs, report["results"], strict=True))
    for name, value in (theirs | report["gradients"]).items():
        tolerance = 1e-2 if graph.name == "Cast" else 1e-7
        numpy.testing.assert_allclose(torch.as_tensor(value).double(), ours[name], tolerance, 1e-9, err_msg=name)


@pytest.mark.filterwarnings("ignore:Output seems independent")
@pytest.mark.parametrize("name", TYPES)
def test_kernel_gives_one_devices_results_and_gradients(runs, name):
    graph, plan, report = runs[name]
    check(graph, report)
    planned = [(kind.replace("NeighborExchange", "AllToAll"), group) for kind, group, _ in planned_collectives(plan)]
    assert [seen[:2] for seen in report["seen"]] == planned


@pytest.mark.parametrize("seed", CHAINS)
def test_moves_between_pins_are_the_plans(runs, seed):
    graph, plan, report = runs[seed]
    check(graph, report)
    for (*seen, size), (*planned, most) in zip(report["seen"], planned_collectives(plan), strict=True):
        # An all-to-all leaves out what a slice of its result would drop.
        assert seen == planned and (size == most or (size < most and seen[0] == "AllToAll"))


def test_the_chains_hold_every_kind_of_move(runs):
    kinds = {step.kind for seed in CHAINS for step in runs[seed][1].comm}
    assert kinds >= {"Slice", "AllGather", "AllReduce", "AllToAll", "Permute"}


def test_every_type_without_a_kernel_is_known():
    lacking = {definition.name for definition in BUILT_IN.values()} - {*TYPES, *RANDOM}
    assert lacking == {
        "Assign", "AssignAdd", "AssignSub", "DSDMatmul", "GetNext", "MatmulDDS", "ReduceProd",
        "UniformCandidateSampler", "Unique", "UnsortedSegmentMax", "UnsortedSegmentMin", "AxialRotaryEmbedding",
        "CausalConv", "ClampedSwiGLU", "GatedDeltaRule", "GatedRMSNorm", "Mamba2Scan", "SelectiveScan", "TopKRouter",
        "CachedAttention", "CachedConv", "CachedDeltaRule", "CachedLatentAttention", "CachedMamba2Scan",
    }  # fmt: skip
