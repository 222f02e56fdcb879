"""What the original models do in one process, for the exports to be held against."""

import copy

import pytest
import torch

from autoshard_cli.readers.model import read_model
from samples.torch import model as sample
from tests.frameworks import architectures
from tests.frameworks.torch_ranks import Predictor, weighted_sum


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


def predictor(folder, dropout=0.0):
    """Its graph, itself, and three batches."""
    torch.manual_seed(2)
    targets = torch.randn(3, sample.BATCH, sample.SEQ, sample.CONFIG["vocab_size"])
    batches = [{"input_ids": x, "target": y} for x, y in zip(sample.batches(3), targets, strict=True)]
    model = Predictor(dropout)
    torch.export.save(torch.export.export(model, tuple(batches[0].values())), folder / "predictor.pt2")
    return read_model(str(folder / "predictor.pt2"), {}, None), model, batches


def archive(model, inputs, folder):
    """Its graph, a job that trains it for one step, and the same step alone, which changes `model`."""
    graph = read_model(str(architectures.export(model, inputs, "pt2", folder)), {}, None)
    batches = [dict(zip(graph.inputs, inputs.values(), strict=True))]
    job = {"model": copy.deepcopy(model), "batches": batches, "feed": "own"}
    return graph, job, trained_alone(model, batches, lambda model, batch: weighted_sum([model(*batch.values())]))
