"""Stepping over equal layers gives the count of a walk through each of them."""

import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from autoshard_cli import api
from autoshard_cli.frameworks.torch.memory import NativeMemory, optimizer_of
from autoshard_cli.frameworks.torch.run import RunSettings
from autoshard_cli.frameworks.torch.units import parts_of
from autoshard_cli.frameworks.torchtitan.memory import TitanMemory
from autoshard_cli.plan.options import Recipe

CONFIGS = Path(__file__).parents[1] / "data" / "configs"


@pytest.mark.parametrize("config", ["llama-3-8b.json", "mixtral-8x7b.json"])
def test_equal_layers_count_as_if_each_were_a_kind_of_its_own(config):
    graph, rng = api.load(CONFIGS / config), random.Random(0)
    parts = parts_of(graph)
    unlike = replace(parts, kinds=tuple(kind._replace() for kind in parts.kinds))
    for _ in range(40):
        stages, chunks = rng.choice([(1, (32,)), (2, (17, 15)), (2, (9, 4, 3, 16))])
        run = RunSettings(
            Recipe(dp=rng.choice([2, 6]), tp=rng.choice([1, 2]), pp=stages),
            zero=rng.randrange(4),
            microbatch=1,
            microbatches=stages * rng.choice([1, 2, 8]),
            sequence=rng.choice([128, 4096]),
            chunks=chunks,
            recomputed_layers=rng.choice([0, 1, 5, 32]),
            compute_dtype="bfloat16",
            weight_dtype="float32",
            gradient_dtype="float32",
            fused_loss=rng.random() < 0.5,
            compile=False,
        )
        for memory in (NativeMemory, TitanMemory):
            stepped, walked = (memory.stages(graph.architecture, p, run, optimizer_of(run)) for p in (parts, unlike))
            assert list(stepped) == [pytest.approx(stage, abs=1) for stage in walked]
