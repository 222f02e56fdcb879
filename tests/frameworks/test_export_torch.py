"""Exported PyTorch modules on 4 gloo processes, against the original models in one process."""

import copy
import json
import re
from dataclasses import replace
from math import prod

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

from autoshard_cli.cli.main import run
from autoshard_cli.plan.options import Recipe
from autoshard_cli.readers.model import read_model
from samples.torch import model as sample
from tests.export.exporting import SLOW_DEVICES, exported
from tests.frameworks import architectures, torch_ranks
from tests.frameworks.test_hugging_face_templates import GROUPED, SMALL, build
from tests.frameworks.torch_ranks import ROOT, Collectives, first, module_of, planned_collectives, weighted_sum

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
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
NO_DROPOUT = ("resid_pdrop", "embd_pdrop", "attn_pdrop", "hidden_dropout_prob", "attention_probs_dropout_prob")
CONFIGS = {
    "llama": GROUPED | {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 16}},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "qwen3": GROUPED | {"head_dim": 8, "tie_word_embeddings": True},
    "gemma3_text": GROUPED | {"head_dim": 6, "sliding_window": 3, "sliding_window_pattern": 2},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 24, "rotary_pct": 0.5},
    "bert": {"intermediate_size": 24},
}
ARCHIVES = ("gpt2", "t5", "mixtral", "swin", "unet", "resnet")


def trained_alone(model, batches, loss_of):
    """The losses of one optimizer step for each batch, and the first gradients."""
    optimizer, losses, gradients = torch.optim.AdamW(model.parameters(), lr=0.01), [], None
    for batch in batches:
        loss = loss_of(model, batch)
        loss.backward()
        losses.append(loss.item())
        named = model.named_parameters(remove_duplicate=False)
        gradients = gradients or {name: x.grad for name, x in named if x.grad is not None}
        optimizer.step()
        optimizer.zero_grad()
    return losses, gradients


def assert_trains_alike(report, losses, gradients):
    assert "error" not in report, report["error"]
    assert report["losses"] == pytest.approx(losses, rel=2e-5)
    scale = max(float(x.abs().max()) for x in gradients.values())
    for name, ours in report["gradients"].items():
        torch.testing.assert_close(ours.reshape(gradients[name].shape), gradients[name], rtol=1e-3, atol=2e-5 * scale)
    assert len(report["gradients"]) == len(set(map(id, gradients.values())))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    torch.export.save(torch.export.export(sample.build(), (sample.batches(1)[0],)), folder / "llama.pt2")
    (folder / "slow.yaml").write_text(SLOW_DEVICES)
    return folder


def llama_cases(folder):
    graph, batches = read_model(str(folder / "llama.pt2"), {}, None), [{"input_ids": x} for x in sample.batches(3)]
    alone = trained_alone(sample.build(), batches, lambda model, batch: model(**batch))
    plain = build(folder, {"model_type": "llama", **sample.CONFIG}, "language")
    plain.load_state_dict(sample.build().state_dict())
    of_config = read_model(str(folder), {"batch": sample.BATCH, "seq": sample.SEQ}, None)
    labelled = [batch | {"labels": batch["input_ids"]} for batch in batches]
    for name, options in LLAMA_PLANS.items():
        if "microbatch" in options:  # the archive divides by its count of labels, which takes the whole batch
            yield name, of_config, options, {"model": plain, "batches": labelled, "criterion": first}, alone
        else:
            yield name, graph, options, {"model": folder / "llama.pt2", "batches": batches, "criterion": first}, alone


def config_cases(folder):
    """The labels are transformers' own: unshifted, with some ignored. Token 0 is padding."""
    for family, settings in CONFIGS.items():
        torch.manual_seed(0)
        config = {"model_type": family, **SMALL, "num_hidden_layers": 2, "vocab_size": 48, **settings}
        model = build(folder, config | dict.fromkeys(NO_DROPOUT, 0.0), "language")
        for weight in model.parameters():
            torch.nn.init.normal_(weight, std=0.3)
        dims = {"batch": 4, "seq": 8} | ({"capacity_percent": 200} if family == "mixtral" else {})
        ids = torch.randint(0, 48, (2, 4, 8)) * (torch.arange(8) != 2)
        batches = [{"input_ids": x, "labels": x.masked_fill(x % 5 == 1, -100)} for x in ids]
        trained = copy.deepcopy(model)
        alone = trained_alone(trained, batches, lambda model, batch: model(**batch).loss)
        recipe = Recipe(dp=2, ep=2, tp=2) if family == "mixtral" else Recipe(tp=2, cp=2)
        job = {"model": model, "batches": batches, "criterion": first, "trained": trained}
        yield f"{family} config", read_model(str(folder), dims, None), {"recipe": recipe}, job, alone


def archive_cases(folder):
    """ResNet is exported in training mode, so that it keeps running statistics."""
    for name in ARCHIVES:
        model, inputs = architectures.build(name)
        graph = read_model(str(architectures.export(model.train(name == "resnet"), inputs, "pt2", folder)), {}, None)
        batches, original = [dict(zip(graph.inputs, inputs.values(), strict=True))], copy.deepcopy(model)
        alone = trained_alone(model, batches, lambda model, batch: weighted_sum([model(*batch.values())]))
        yield f"{name} archive", graph, {}, {"model": original, "batches": batches, "trained": model}, alone


def dropout_cases(folder):
    config = {"model_type": "gpt2", **SMALL, "num_hidden_layers": 2, **dict.fromkeys(NO_DROPOUT, 0.3)}
    model, ids = build(folder, config, "language"), torch.randint(1, 50, (4, 8))
    graph = read_model(str(folder), {"batch": 4, "seq": 8}, None)
    job = {"model": model, "batches": [{"input_ids": ids, "labels": ids}], "criterion": first}
    for recompute in ("none", "full"):
        options = ONE_PASS | {"recipe": Recipe(dp=2, tp=2), "recompute": recompute}
        yield f"dropout, {recompute}", graph, options, job, model.eval()(ids, labels=ids).loss.item()
        model.train()


@pytest.fixture(scope="module")
def runs(folder):
    cases = [case for source in (llama_cases, config_cases, archive_cases, dropout_cases) for case in source(folder)]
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


@pytest.mark.parametrize("name", [*(f"{x} config" for x in CONFIGS), *(f"{x} archive" for x in ARCHIVES)])
def test_other_models_train_as_one_process_does(runs, name):
    assert_trains_alike(runs[name], *runs[name]["alone"])


def test_batch_norm_keeps_its_running_statistics(runs):
    report = runs["resnet archive"]
    expected = {name: x for name, x in report["trained"].named_buffers() if "running" in name}
    assert expected
    torch.testing.assert_close({name: report["state"][name] for name in expected}, expected, rtol=1e-4, atol=1e-5)


def test_the_whole_state_loads_into_the_original_model(runs):
    """GPT-2 ties two weights, and the plan gives its fused projection another shape."""
    report = runs["gpt2 config"]
    expected = report["trained"].state_dict()
    for name in ("lm_head.weight", "transformer.wte.weight", "transformer.h.1.attn.c_attn.weight"):
        torch.testing.assert_close(report["state"][name], expected[name], rtol=0, atol=1e-3)
    report["trained"].load_state_dict(report["state"])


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
    plan, source = exported("torch", graph, 64, recipe=Recipe(dp=8, tp=8), optimizer_shard=True, rank=37, **ONE_PASS)
    return plan, module_of(source), transformers.AutoConfig.from_pretrained(tmp_path)


@pytest.mark.usefixtures("rank_37_of_64")
def test_a_64_rank_plan_runs_on_the_fake_process_group(wide_llama):
    """The model starts on the meta device, as one too large for a single process does."""
    plan, module, config = wide_llama
    with torch.device("meta"):
        original = transformers.LlamaForCausalLM(config)
    model = module.parallelize(original).to_empty(device="cpu")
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


@pytest.mark.usefixtures("rank_37_of_64")
def test_a_model_or_a_batch_that_is_not_the_plans_is_refused(wide_llama):
    _, module, config = wide_llama

    def parallelize(**changes):
        return module.parallelize(transformers.LlamaForCausalLM(replace(config, **changes)))

    with pytest.raises(ValueError, match=r"the plan lacks the model's parameters \['model.layers.2"):
        parallelize(num_hidden_layers=3)
    with pytest.raises(ValueError, match=r"the model has no parameter 'model.layers.1"):
        parallelize(num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"has the shape \[32, 64\], but was planned as \(128, 64\)"):
        parallelize(intermediate_size=32)
    with pytest.raises(ValueError, match=r"the model ties 'model.embed_tokens.weight' to 'lm_head.weight'"):
        parallelize(tie_word_embeddings=True)
    model, ids = parallelize(), torch.zeros(16, 32, dtype=torch.long)
    with pytest.raises(ValueError, match=r"'input_ids' was planned as int64 \[16, 32\], but is torch.int64 \[2, 32\]"):
        model(ids[:2], ids[:2])
    with pytest.raises(TypeError, match="the plan's inputs are"):
        model(ids)
    with pytest.raises(ValueError, match="attends to every token"):
        model(input_ids=ids, labels=ids, attention_mask=ids)
