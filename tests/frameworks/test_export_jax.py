"""Exported JAX modules on 8 simulated devices, against the same JAX code on one."""

import os
import re
import subprocess
import sys
from functools import cache, partial
from math import prod
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autoshard_cli.cli.main import run
from autoshard_cli.plan.options import Recipe
from autoshard_cli.readers.model import read_model
from samples.jax import train
from tests.export.exporting import SLOW_DEVICES, exported, imported

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

SAMPLES = Path(__file__).parents[2] / "samples"
MLP_DIMS = {"batch": 64, "features": 48, "hidden": 64, "classes": 16, "depth": 2}
PLANS = {
    "searched": {},
    "on a 2x4 mesh": {"mesh": (2, 4), "zero": 0},
    "data parallel": {"recipe": Recipe(dp=8), "zero": 0},
    "fully sharded": {"recipe": Recipe(dp=8), "zero": 3},
    "tensor parallel": {"recipe": Recipe(tp=8), "zero": 0},
    "both, by rows": {"recipe": Recipe(dp=2, tp=4), "optimizer_shard": True},
}
CASES = [(model, plan) for model in ("mlp", "transformer") for plan in PLANS]


def mlp_loss(apply, parameters, x, labels):
    h = apply("stem", jnp.matmul, x, parameters["stem"]["weight"])
    for index, layer in enumerate(parameters["layers"]):
        y = apply(f"layers.{index}.up", jnp.matmul, h, layer["up"]["weight"])
        y = apply(f"layers.{index}.act", jax.nn.gelu, y)
        y = apply(f"layers.{index}.down", jnp.matmul, y, layer["down"]["weight"])
        h = apply(f"layers.{index}.sum", jnp.add, h, y)
    return apply("loss", train.cross_entropy, apply("head", jnp.matmul, h, parameters["head"]["weight"]), labels)


def mlp_initial(shapes):
    random = np.random.default_rng(0)

    def weight(name):
        return {"weight": random.normal(0, 0.1, shapes[f"{name}.weight"]).astype("float32")}

    layers = [{name: weight(f"layers.{index}.{name}") for name in ("up", "down")} for index in range(2)]
    batch = {
        "x": random.normal(size=shapes["x"]).astype("float32"),
        "labels": random.integers(16, size=64, dtype="int32"),
    }
    return {"stem": weight("stem"), "layers": layers, "head": weight("head")}, batch


MODELS = {
    "mlp": (SAMPLES / "mlp.yaml", MLP_DIMS, mlp_loss, mlp_initial),
    "transformer": (
        SAMPLES / "jax/transformer.yaml",
        {"hidden": 64, "seq": 16, "vocab": 128},
        train.loss,
        train.initial,
    ),
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    (folder / "slow.yaml").write_text(SLOW_DEVICES)

    @cache
    def prepare(model, name):
        path, dims, loss, initial = MODELS[model]
        graph = read_model(str(path), dims, "float32")
        plan, text = exported("jax", graph, 8, topology=str(folder / "slow.yaml"), **PLANS[name])
        module = imported(text, folder / f"plan{len(list(folder.iterdir()))}.py")
        parameters, batch = initial(module.SHAPES)
        placed = module.shard_parameters(parameters), {key: module.shard_input(key, x) for key, x in batch.items()}
        return plan, module, loss, (parameters, batch), placed

    return prepare


@cache
def on_one_device(loss):
    return jax.jit(jax.value_and_grad(partial(loss, lambda _, function, *operands: function(*operands))))


def collective_bytes(hlo):
    """The larger of one device's input and output, over all collectives."""
    total = 0
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
    for shapes, kind, rest in re.findall(rf"= (.*?) ({kinds})(?:-start)?\((.*)", hlo):
        size = sum(4 * prod(map(int, filter(None, dims.split(",")))) for dims in re.findall(r"[fs]32\[(.*?)\]", shapes))
        assert kind != "reduce-scatter" or "replica_groups={{" in rest
        total += size * (len(re.search(r"\{\{(.*?)\}", rest)[1].split(",")) if kind == "reduce-scatter" else 1)
    return total


@pytest.mark.parametrize(("model", "name"), CASES)
def test_loss_and_gradients_equal_one_devices(prepared, model, name):
    _, module, loss, (parameters, batch), placed = prepared(model, name)
    expected, wanted = on_one_device(loss)(parameters, **batch)
    shardings = module.parameter_shardings(parameters)
    step = jax.jit(
        lambda p, b: jax.value_and_grad(partial(loss, module.apply))(p, **b), out_shardings=(None, shardings)
    )
    value, gradients = step(*placed)
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    for ours, theirs in zip(jax.tree.leaves(gradients), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


@pytest.mark.parametrize(("model", "name"), CASES)
def test_parameter_bytes_on_each_device_are_the_plans(prepared, model, name):
    plan, _, _, _, (parameters, _) = prepared(model, name)
    compiled = jax.jit(lambda tree: tree, keep_unused=True).lower(parameters).compile()
    assert compiled.memory_analysis().argument_size_in_bytes == sum(4 * prod(p.stored_slice) for p in plan.parameters)


@pytest.mark.parametrize(("model", "name"), CASES)
def test_forward_collective_bytes_are_the_plans(prepared, model, name):
    plan, module, loss, _, (parameters, batch) = prepared(model, name)
    hlo = jax.jit(partial(loss, module.apply)).lower(parameters, **batch).compile().as_text()
    ours = sum(step.bytes for step in plan.comm if step.role != "mirror")
    # XLA makes one collective for each dimension that a step joins or splits, as docs/export.md shows.
    dimensions = [(step, len({dim for _, dim in step.concat or step.split})) for step in plan.comm if step.group]
    repeated = sum(step.bytes * (count - 1) for step, count in dimensions if count > 1)
    assert 0.9 * ours <= collective_bytes(hlo) <= 1.1 * ours + repeated
    if "recipe" in PLANS[name]:
        assert collective_bytes(hlo) == pytest.approx(ours, rel=0.1)


@pytest.mark.parametrize("model", MODELS)
def test_the_plans_differ(prepared, model):
    assert len({str(prepared(model, name)[1].OPERANDS) for name in PLANS}) >= 3


def test_a_tree_or_a_tensor_that_is_not_the_plans_is_refused(prepared):
    _, module, _, (parameters, _), _ = prepared("mlp", "searched")
    with pytest.raises(ValueError, match=r"the plan lacks \['extra'\], and the tree lacks \[\]"):
        module.shard_parameters(parameters | {"extra": np.zeros(3)})
    with pytest.raises(ValueError, match=r"'stem.weight' has the shape \(64, 48\), but was planned with \(48, 64\)"):
        module.shard_parameters(parameters | {"stem": {"weight": np.zeros((64, 48))}})
    with pytest.raises(ValueError, match="is for 8 devices, but there are 4"):
        module.make_mesh(jax.devices()[:4])
    renamed = module.shard_parameters({"params": parameters}, rename=lambda name: name.removeprefix("params."))
    assert renamed["params"]["head"]["weight"].sharding.spec == module.PARAMETERS["head.weight"]


def test_the_sample_trains(tmp_path):
    model, script = SAMPLES / "jax/transformer.yaml", SAMPLES / "jax/train.py"
    assert run(["export", str(model), "--devices", "8", "--to", "jax", "-o", str(tmp_path / "sharding.py")]) == 0
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(tmp_path)}
    output = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, check=True
    ).stdout
    first, second, third = map(float, re.findall(r"loss (\S+)", output))
    assert first > second > third
