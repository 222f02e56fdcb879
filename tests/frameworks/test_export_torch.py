"""Exports of operator-level layouts on 4 gloo processes, against the original models in one process."""

import copy
import dataclasses
import json
import re
from math import prod

import pytest
import torch
import torch.distributed as dist
import transformers
from msgspec.structs import replace
from torch.testing._internal.distributed.fake_pg import FakeStore

from autoshard_cli.cli.main import run
from autoshard_cli.plan.options import Recipe
from autoshard_cli.readers.model import read_model
from samples.torch import model as sample
from tests.export.exporting import SLOW_DEVICES, exported
from tests.frameworks import architectures, torch_ranks
from tests.frameworks.one_process import archive, assert_trains_alike, predictor, trained_alone
from tests.frameworks.torch_ranks import (
    ROOT,
    Collectives,
    Predictor,
    first,
    module_of,
    planned_collectives,
)

ONE_PASS = {"settings": {"grad_accumulation_step": 1}}
LLAMA_PLANS = {
    "searched": ONE_PASS,
    "data parallel": ONE_PASS | {"recipe": Recipe(dp=4), "zero": 0},
    "fully sharded": ONE_PASS | {"recipe": Recipe(dp=4), "zero": 3},
    "tensor parallel": ONE_PASS | {"recipe": Recipe(tp=4)},
    "both, by rows": ONE_PASS | {"recipe": Recipe(dp=2, tp=2), "optimizer_shard": True},
    "context parallel": ONE_PASS | {"recipe": Recipe(cp=4)},
    "recomputed": ONE_PASS | {"recipe": Recipe(dp=2, tp=2), "recompute": "full", "zero": 3},
    "in microbatches": {"recipe": Recipe(dp=2, tp=2), "microbatch": 1, "optimizer_shard": True},
    "all at once": {"recipe": Recipe(dp=2, tp=2), "microbatch": 2, "recompute": "full", "zero": 3},
}
ARCHIVES = ("gpt2", "t5", "mixtral", "swin", "unet", "resnet")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    torch.export.save(torch.export.export(sample.build(), (sample.batches(1)[0],)), folder / "llama.pt2")
    (folder / "slow.yaml").write_text(SLOW_DEVICES)
    return folder


def llama_cases(folder):
    graph, batches = read_model(str(folder / "llama.pt2"), {}, None), [{"input_ids": x} for x in sample.batches(3)]
    counted = [batch | {"num_items_in_batch": batch["input_ids"][:, 1:].numel()} for batch in batches]
    whole = graph, {"model": folder / "llama.pt2", "batches": counted, "criterion": first}
    alone = trained_alone(sample.build(), batches, lambda model, batch: model(**batch))
    graph, model, batches = predictor(folder)
    in_parts = graph, {"model": model, "batches": batches, "criterion": first}
    predicted = trained_alone(copy.deepcopy(model), batches, lambda model, batch: model(**batch))
    for name, options in LLAMA_PLANS.items():
        (graph, job), expected = (in_parts, predicted) if "microbatch" in options else (whole, alone)
        yield name, graph, options, job | {"feed": "own"}, expected
    yield "whole batches", whole[0], LLAMA_PLANS["both, by rows"], whole[1], alone
    for feed in ("own by rank", "whole by rank"):
        yield feed, whole[0], LLAMA_PLANS["both, by rows"], whole[1] | {"feed": feed}, alone


def archive_cases(folder):
    """ResNet is exported in training mode, so that it keeps running statistics."""
    for name in ARCHIVES:
        model, inputs = architectures.build(name)
        graph, job, alone = archive(model.train(name == "resnet"), inputs, folder)
        yield f"{name} archive", graph, {"pipeline": 1}, job | {"trained": model}, alone


def uneven_cases(folder):
    """Every token chooses the first expert, which a plan gives room for only half of them."""
    torch.manual_seed(0)
    config = transformers.GptOssConfig(**architectures.DECODER, head_dim=8, num_local_experts=4, num_experts_per_tok=2)
    model, inputs = (
        architectures.FirstOutput(transformers.GptOssForCausalLM(config), ["input_ids"]),
        architectures.text(),
    )
    model.net.model.layers[0].mlp.router.bias.data[0] += 9
    graph, job, alone = archive(model, inputs, folder)
    yield "uneven routing", graph, {"recipe": Recipe(dp=4, ep=2), "zero": 0}, job, alone


def dropout_cases(folder):
    graph, model, batches = predictor(folder, 0.3)
    job = {"model": model, "batches": batches[:1], "criterion": first}
    for recompute in ("none", "full"):
        options = ONE_PASS | {"recipe": Recipe(dp=2, tp=2), "recompute": recompute}
        yield f"dropout, {recompute}", graph, options, job, Predictor()(**batches[0]).item()


@pytest.fixture(scope="module")
def runs(folder):
    cases = [case for source in (llama_cases, archive_cases, uneven_cases, dropout_cases) for case in source(folder)]
    jobs, found = {}, {}
    for name, graph, options, job, alone in cases:
        plan, source = exported("torch", graph, 4, topology=str(folder / "slow.yaml"), **options)
        found[name] = {"plan": plan, "alone": alone, "trained": job.pop("trained", None)}
        jobs[name] = job | {"source": source}
    reports = torch_ranks.run_jobs(jobs, folder)
    return {name: reports[name] | found[name] for name in found}


@pytest.mark.parametrize("name", LLAMA_PLANS)
def test_llama_takes_three_steps_as_one_process_does(runs, name):
    assert_trains_alike(runs[name], *runs[name]["alone"])
    assert len(runs[name]["losses"]) == 3
    stored = {each.name: prod(each.stored_slice) for each in runs[name]["plan"].parameters if each.trainable}
    assert {name: prod(shape) for name, shape in runs[name]["stored"].items()} == stored


@pytest.mark.parametrize("name", [name for name, options in LLAMA_PLANS.items() if "microbatch" not in options])
def test_forward_collectives_are_the_plans(runs, name):
    assert runs[name]["seen"] == planned_collectives(runs[name]["plan"])


@pytest.mark.parametrize("name", ["fully sharded", "tensor parallel"])
def test_backward_gathers_again_what_the_plan_does_not_keep(runs, name):
    def gathered(collectives):
        return sum(size for kind, _, size in collectives if kind == "AllGather")

    steps = runs[name]["plan"].comm
    adjoints = sum(step.bytes for step in steps if step.kind == "ReduceScatter" and step.role != "mirror")
    again = sum(step.bytes for step in steps if step.gather_again)
    assert again / 2 < gathered(runs[name]["seen in backward"]) - adjoints <= again


def test_microbatches_share_one_gather_and_one_sum_of_gradients(runs):
    report = runs["in microbatches"]
    assert report["plan"].schedule.microbatches == 4
    over_data = [each for each in report["seen"] + report["seen in backward"] if each[1] == [0, 2] and each[2] > 4]
    assert len(over_data) == 2 * sum(step.role == "optimizer" and step.axes == [1] for step in report["plan"].comm) > 0


@pytest.mark.parametrize("name", ["whole batches", *(f"{x} archive" for x in ARCHIVES)])
def test_other_models_train_as_one_process_does(runs, name):
    assert_trains_alike(runs[name], *runs[name]["alone"])


def test_imported_experts_drop_no_token(runs):
    assert "AllToAll" in {step.kind for step in runs["uneven routing"]["plan"].comm}
    assert_trains_alike(runs["uneven routing"], *runs["uneven routing"]["alone"])


def test_replicas_are_the_recipes(runs):
    assert [runs[name]["replicas"] for name in ("data parallel", "both, by rows", "tensor parallel")] == [4, 2, 1]


@pytest.mark.parametrize("feed", ["own by rank", "whole by rank"])
def test_ranks_that_disagree_are_refused(runs, feed):
    assert "ranks 0 and 1 work on the same samples, but passed different 'input_ids'" in runs[feed]["error"]


def test_batch_norm_keeps_its_running_statistics(runs):
    report = runs["resnet archive"]
    expected = {name: x for name, x in report["trained"].named_buffers() if "running" in name}
    assert expected
    torch.testing.assert_close({name: report["state"][name] for name in expected}, expected, rtol=1e-4, atol=1e-5)


def test_the_whole_state_loads_into_the_original_model(runs):
    report = runs["gpt2 archive"]
    expected = report["trained"].state_dict()
    torch.testing.assert_close(report["state"], {name: expected[name] for name in report["state"]}, rtol=0, atol=0.011)
    assert not report["trained"].load_state_dict(report["state"], strict=False).missing_keys


def test_recomputation_draws_the_same_dropout_masks(runs):
    kept, recomputed = runs["dropout, none"], runs["dropout, full"]
    assert kept["losses"][0] != pytest.approx(kept["alone"], rel=1e-4)
    torch.testing.assert_close(recomputed["gradients"], kept["gradients"])


def test_the_sample_runs_under_torchrun(folder, monkeypatch):
    assert (
        run(["export", str(folder / "llama.pt2"), "--devices=4", "--to=torch", f"--output={folder}/sharding.py"]) == 0
    )
    monkeypatch.setenv("PYTHONPATH", str(folder))
    output = torch_ranks.torchrun(4, ROOT / "samples/torch/train.py", cwd=folder)
    model, expected = sample.build(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for input_ids in sample.batches(3):
        (loss := model(input_ids)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert list(map(float, re.findall(r"loss (\S+)", output))) == pytest.approx(expected, rel=2e-5)


@pytest.fixture
def rank_37_of_64():
    dist.init_process_group("fake", store=FakeStore(), rank=37, world_size=64)
    yield
    dist.destroy_process_group()


@pytest.fixture
def wide_llama(tmp_path):
    config = {"model_type": "llama", **sample.CONFIG, "num_attention_heads": 8, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    graph = read_model(str(tmp_path), {"batch": 16, "seq": 32}, None)
    graph = replace(graph, architecture=None, config=None)  # as `autoshard import` writes it
    plan, source = exported("torch", graph, 64, recipe=Recipe(dp=8, tp=8), optimizer_shard=True, rank=37, **ONE_PASS)
    return plan, module_of(source), transformers.AutoConfig.from_pretrained(tmp_path)


@pytest.mark.usefixtures("rank_37_of_64")
def test_a_64_rank_plan_runs_on_the_fake_process_group(wide_llama):
    """The model starts on the meta device, as one too large for a single process does."""
    plan, module, config = wide_llama
    with torch.device("meta"):
        original = transformers.LlamaForCausalLM(config)
    model = module.parallelize(dict(original.named_parameters())).to_empty(device="cpu")
    ids = torch.zeros(16, 32, dtype=torch.long)
    with Collectives() as collectives:
        loss = model(input_ids=ids, labels=ids)
    loss.backward()
    assert list(module.MESH.values()) == plan.schedule.mesh == [8, 2, 4]
    *steps, (kind, group, size) = planned_collectives(plan)
    assert collectives.seen == [*steps, (kind, group, 2 * size)]  # the loss is summed in float32
    assert loss.dtype == torch.float32
    gradients = {name: list(x.grad.to_local().shape) for name, x in model.named_parameters()}
    assert gradients == {each.name: each.stored_slice for each in plan.parameters}


def test_a_call_without_the_count_of_labels_is_told_what_that_is(folder):
    _, source = exported("torch", read_model(str(folder / "llama.pt2"), {}, None), 1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        model = module_of(source).parallelize(sample.build())
        with pytest.raises(TypeError, match="Pass num_items_in_batch, the number of labels that count"):
            model(sample.batches(1)[0])
    finally:
        dist.destroy_process_group()


@pytest.mark.usefixtures("rank_37_of_64")
def test_a_model_or_a_batch_that_is_not_the_plans_is_refused(wide_llama):
    _, module, config = wide_llama

    def parallelize(**changes):
        model = transformers.LlamaForCausalLM(dataclasses.replace(config, **changes))
        return module.parallelize(dict(model.named_parameters(remove_duplicate=False)))

    with pytest.raises(ValueError, match=r"the plan lacks the model's parameters \['model.layers.2"):
        parallelize(num_hidden_layers=3)
    with pytest.raises(ValueError, match=r"the model has no parameter 'model.layers.1"):
        parallelize(num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"has the shape \[32, 64\], but was planned as \(128, 64\)"):
        parallelize(intermediate_size=32)
    with pytest.raises(ValueError, match=r"the model ties 'model.embed_tokens.weight' to 'lm_head.weight'"):
        parallelize(tie_word_embeddings=True)
    model, ids = parallelize(), torch.zeros(16, 32, dtype=torch.long)
    with pytest.raises(
        ValueError, match=r"as int64 \[2, 32\] for each replica, or \[16, 32\] in all, but is .* \[3, 32"
    ):
        model(ids[:3], ids[:3])
    with pytest.raises(ValueError, match="'input_ids' holds one replica's samples, but 'labels' holds the whole batch"):
        model(ids[:2], ids)
    with pytest.raises(TypeError, match="the plan's inputs are"):
        model(ids)
    with pytest.raises(ValueError, match="Export the config again without --plan"):
        module.parallelize(transformers.LlamaForCausalLM(config))
