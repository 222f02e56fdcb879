"""Operator-level exports with stages or microbatches, on 4 gloo processes, against one process."""

import copy
import random

import numpy.testing
import pytest
import torch
from msgspec.structs import replace

from autoshard_cli.graph.builder import GraphBuilder
from autoshard_cli.plan.options import Recipe
from tests.export.exporting import SLOW_DEVICES, exported
from tests.frameworks import architectures
from tests.frameworks.one_process import archive, assert_trains_alike, predictor, trained_alone
from tests.frameworks.test_export_torch_operators import job, on_one_device, values_for
from tests.frameworks.torch_ranks import first, run_jobs
from tests.graphs import every_strategy

MAX_NORM = 0.05
WITH_LOSS = {
    "two stages of two": {"recipe": Recipe(tp=2, pp=2), "microbatch": 2, "interleave": 1},
    "four stages": {"pipeline": 4, "microbatch": 1, "interleave": 1},
    "one microbatch": {"recipe": Recipe(dp=2, pp=2), "microbatch": 4, "interleave": 1, "zero": 0},
    "interleaved": {"recipe": Recipe(dp=2, pp=2), "microbatch": 1, "interleave": 2, "optimizer_shard": True},
    "recomputed": {"recipe": Recipe(dp=2, pp=2), "microbatch": 2, "recompute": "full", "zero": 3},
}
IN_TWO = {"settings": {"grad_accumulation_step": 2}}
# The caller computes the loss of these. GPT-2 ties its embedding, T5's encoder and U-Net's skips jump stages.
ARCHIVES = {
    "gpt2": ("gpt2", IN_TWO | {"pipeline": 2}),
    "gpt2, no pipeline": ("gpt2", IN_TWO | {"pipeline": 1, "recipe": Recipe(dp=2, tp=2)}),
    "gpt2, replicas": ("gpt2", IN_TWO | {"recipe": Recipe(dp=2, pp=2)}),
    "t5": ("t5", IN_TWO | {"pipeline": 4}),
    "t5, interleaved": ("t5", IN_TWO | {"pipeline": 2, "interleave": 3}),
    "mixtral": ("mixtral", IN_TWO | {"recipe": Recipe(dp=2, ep=2, pp=2)}),
    "swin": ("swin", IN_TWO | {"pipeline": 2, "recompute": "full"}),
    "unet": ("unet", {"pipeline": 4}),
    "resnet": ("resnet", {"pipeline": 2}),
}
BRANCHING = range(16)


def clipped_alone(model, batches):
    """The norm of each step's gradients, and the first batch's loss after the last."""
    optimizer, norms = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for batch in batches:
        model(**batch).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms, model(**batches[0]).item()


def cases_with_loss(folder):
    graph, model, batches = predictor(folder)
    work = {"model": model, "batches": batches, "criterion": first, "feed": "own"}
    alone = trained_alone(copy.deepcopy(model), batches, lambda model, batch: model(**batch))
    for name, options in WITH_LOSS.items():
        yield name, graph, options, work, alone
    clipped = clipped_alone(copy.deepcopy(model), batches)
    yield (
        "clipped",
        graph,
        WITH_LOSS["interleaved"],
        work | {"max_norm": MAX_NORM, "checkpoint": folder / "dcp"},
        clipped,
    )


def archive_cases(folder):
    for architecture in dict.fromkeys(each for each, _ in ARCHIVES.values()):
        model, inputs = architectures.build(architecture)
        graph, work, alone = archive(model.train(architecture == "resnet"), inputs, folder)
        for name, (each, options) in ARCHIVES.items():
            if each == architecture:
                yield name, graph, options, work | {"trained": model}, alone
        if architecture == "gpt2":
            yield "whole batches", graph, ARCHIVES["gpt2, replicas"][1], work | {"feed": "whole"}, alone
        if architecture == "mixtral":
            dispatch = next(at for at, op in enumerate(graph.ops) if op.attrs.get("dropless"))
            ops = tuple(replace(op, stage=int(at > dispatch + 1)) for at, op in enumerate(graph.ops))
            yield "cut among the experts", replace(graph, ops=ops), IN_TWO, work, alone


def branching(seed):
    """Tensors skip stages, stages share parameters or have none, and results leave from any stage."""
    draw, builder = random.Random(seed), GraphBuilder("branching", "float64")
    stages = draw.choice([2, 4])
    builder.add_input("x", [8, 4], "float64")
    for name in "uv":
        builder.add_parameter(name, [4, 4])
    made = {"x": 0}
    for at, stage in enumerate([*range(stages), *draw.choices(range(stages), k=6)]):
        known = [name for name, origin in made.items() if origin <= stage]
        kind = draw.choice(["MatMul", "Mul", "Tanh"]) if at else "MatMul"
        others = {"MatMul": [draw.choice("uv") if at else "u"], "Mul": [draw.choice(known)], "Tanh": []}[kind]
        (name,) = builder.add_op(f"op{at}", kind, [draw.choice(known[-3:]), *others], stage=stage)
        made[name] = stage
    (last,) = builder.add_op("last", "MatMul", [draw.choice(list(made)), "v"], stage=stages - 1)
    read = {name for op in builder.ops for name in op.inputs}
    graph = builder.finish(None, [name for name in [*made, last] if name not in read])
    pins = [draw.choice(list(every_strategy(op.rule, 4 // stages))) for op in graph.ops]
    graph = replace(graph, ops=tuple(replace(op, strategy=pin) for op, pin in zip(graph.ops, pins, strict=True)))
    return graph, {"settings": {"grad_accumulation_step": draw.choice([1, 2, 4])}}


def branching_cases(_):
    for seed in BRANCHING:
        graph, options = branching(seed)
        values = values_for(graph)
        yield seed, graph, options, job(graph, values, None), on_one_device(graph, values)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, jobs, found = tmp_path_factory.mktemp("pipelines"), {}, {}
    (folder / "slow.yaml").write_text(SLOW_DEVICES)
    for source in (cases_with_loss, archive_cases, branching_cases):
        for name, graph, options, work, alone in source(folder):
            plan, text = exported("torch", graph, 4, topology=str(folder / "slow.yaml"), **options)
            jobs[name] = work | {"source": text}
            found[name] = {"plan": plan, "alone": alone, "trained": jobs[name].pop("trained", None)}
    reports = run_jobs(jobs, folder)
    return {name: reports[name] | found[name] for name in found}


@pytest.mark.parametrize("name", [*WITH_LOSS, *ARCHIVES, "whole batches", "cut among the experts"])
def test_passes_train_as_one_process_does(runs, name):
    schedule = runs[name]["plan"].schedule
    assert schedule.stages * schedule.microbatches > 1
    assert schedule.order == ("1F1B" if name in WITH_LOSS else "fill-drain")
    assert_trains_alike(runs[name], *runs[name]["alone"])


@pytest.mark.parametrize("seed", BRANCHING)
def test_any_flow_between_stages_gives_one_devices_results_and_gradients(runs, seed):
    report, (outputs, gradients) = runs[seed], runs[seed]["alone"]
    assert "error" not in report, report["error"]
    for ours, expected in zip(report["results"], outputs, strict=True):
        numpy.testing.assert_allclose(ours, expected, atol=1e-10)
    for name, expected in gradients.items():
        numpy.testing.assert_allclose(report["gradients"][name], expected, atol=1e-10)


def test_pytorchs_own_clipping_finds_the_whole_norm_on_every_stage(runs):
    """The run is also saved, and resumed in a new model, before its last step."""
    report, (norms, loss) = runs["clipped"], runs["clipped"]["alone"]
    assert "error" not in report, report["error"]
    assert min(norms) > MAX_NORM
    assert report["norms"] == [pytest.approx([norm] * 4, rel=1e-4) for norm in norms]
    assert report["evaluated"] == pytest.approx([loss] * 4, rel=1e-4)


@pytest.mark.parametrize("name", ["four stages", "interleaved", "gpt2"])
def test_a_rank_holds_its_own_stages_parameters_alone(runs, name):
    plan = runs[name]["plan"]
    stages = {each.name: each.stages for each in plan.parameters if each.trainable}
    for rank, held in enumerate(runs[name]["held"]):
        stage = rank * plan.schedule.stages // 4
        assert held & stages.keys() == {name for name in stages if stage in stages[name]} < stages.keys()


@pytest.mark.parametrize("name", [*WITH_LOSS, "t5", "t5, interleaved", "unet"])
def test_each_stage_receives_what_the_plan_sends_it(runs, name):
    """A rank's forward messages are the plan's, and their gradients go the other way."""
    plan = runs[name]["plan"]
    sends = [step for step in plan.comm if step.kind == "Send"]
    for rank, seen in enumerate(runs[name]["seen by rank"]):
        stage = rank * plan.schedule.stages // 4
        forward = sum(step.bytes for step in sends if step.stages[1] == stage)
        backward = sum(step.bytes for step in sends if step.stages[0] == stage)
        received = sum(size for kind, _, size in seen if kind == "Receive") / plan.schedule.microbatches
        assert received == forward + backward


def test_the_whole_state_gathers_every_stages_parameters_and_statistics(runs):
    report = runs["resnet"]
    expected = {name: x for name, x in report["trained"].named_buffers() if "running" in name}
    torch.testing.assert_close({name: report["state"][name] for name in expected}, expected, rtol=1e-4, atol=1e-5)
    assert report["state"].keys() >= dict(report["trained"].named_parameters()).keys()
