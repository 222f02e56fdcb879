"""What a target cannot express is refused by name, and what it searches it can express."""

import json
from pathlib import Path

import pytest

from autoshard_cli.cli.main import run
from autoshard_cli.errors import InputError
from autoshard_cli.frameworks.registry import framework
from autoshard_cli.readers.model import read_model
from tests.export.exporting import exported

MLP = [str(Path(__file__).parents[2] / "samples/mlp.yaml"), "--dim=depth=2", "--dim=batch=64"]
TWO_PRODUCTS = """
inputs: {{x: {{shape: [48, 48]}}}}
parameters: {{w1: {{shape: [48, 48]}}, w2: {{shape: [48, 48]}}}}
ops:
  - {{name: first, type: MatMul, inputs: [x, w1], strategy: {first}}}
  - {{name: second, type: {kind}, inputs: [first{operand}], strategy: {second}}}
  - {{name: loss, type: ReduceSum, inputs: [second]}}
"""


def two_products(folder, first="null", second="null", kind="MatMul", operand=", w2"):
    (folder / "graph.yaml").write_text(TWO_PRODUCTS.format(first=first, second=second, kind=kind, operand=operand))
    return str(folder / "graph.yaml")


@pytest.fixture
def refusal(tmp_path, capsys):
    """Save a plan made for any target, and export that."""

    def refuse(target, model, *options):
        saved, output = tmp_path / "plan.json", tmp_path / "exported"
        assert run(["plan", *model, *options, "--target=any", "-o", str(saved)]) == 0
        assert run(["export", *model, "--plan", str(saved), "--to", target, "-o", str(output)]) == 2
        assert not output.exists()
        return capsys.readouterr().err

    return refuse


@pytest.mark.parametrize(
    ("target", "options", "named"),
    [
        *((target, "--recipe=dp=4,pp=2", "a pipeline of 2 stages") for target in ("jax", "mindspore")),
        ("mindspore", "--recipe=dp=8 --microbatch=2", "a step of several microbatches"),
        ("mindspore", "--recipe=dp=8 --recompute=full", "recomputation"),
        ("jax", "--recipe=dp=8 --zero=1", "ZeRO 1 of parameter 'stem.weight'"),
        ("torch", "--recipe=dp=8 --zero=2", "ZeRO 2 of parameter 'stem.weight'"),
        ("mindspore", "--recipe=dp=8 --zero=3", "ZeRO 3 of parameter 'stem.weight'"),
        ("megatron", "--recipe=dp=8 --optimizer-shard", "optimizer sharding by rows"),
        ("megatron", "--recipe=dp=8 --phase=inference", "a plan for inference"),
        ("torch", "--recipe=dp=8 --set=gradients_mean=true", "a gradient that is a multiple of the true one"),
    ],
)
def test_a_feature_is_named(refusal, target, options, named):
    assert f"{framework(target).title} cannot express {named}" in refusal(target, MLP, "--devices=8", *options.split())


def test_zero_3_needs_a_dimension_that_divides(refusal):
    errors = refusal(
        "jax", [*MLP, "--dim=features=7,hidden=12"], "--devices=8", "--recipe=dp=8", "--zero=3", "--microbatch=8"
    )
    assert "ZeRO 3 of parameter 'stem.weight': no dimension of its slice [7, 12] has 8 equal blocks" in errors


def test_microbatches_on_torch_need_results_that_can_be_joined(tmp_path, refusal):
    path = tmp_path / "graph.yaml"
    path.write_text(Path(MLP[0]).read_text().replace("loss: loss", "outputs: [head, loss]"))
    errors = refusal("torch", [str(path), *MLP[1:]], "--devices=8", "--recipe=dp=8", "--zero=0", "--microbatch=4")
    assert "the result 'loss' is neither a scalar loss nor has a row for each sample" in errors


@pytest.mark.parametrize(
    ("target", "devices", "first", "second", "named"),
    [
        ("jax", 24, [[2, 1], [1, 12]], [[3, 1], [1, 8]], "operator 'second' has the device matrix [3, 1, 8]"),
        ("torch", 16, [[2, 2], [2, 4]], [[8, 1], [1, 2]], "at most 3 axes, and operator 'second'"),
        ("mindspore", 6, [[2, 1], [1, 3]], "null", "1, 2, 4 or a multiple of 8 devices, not 6"),
    ],
)
def test_pins_that_fit_no_mesh_are_named(tmp_path, refusal, target, devices, first, second, named):
    assert named in refusal(target, [two_products(tmp_path, first, second)], f"--devices={devices}")


@pytest.mark.parametrize(
    ("graph", "options", "named"),
    [
        ({"kind": "Softmax", "operand": "", "second": [[1, 8]]}, [], "Softmax does not run the strategy [[1, 8]]"),
        ({"first": [[2, 1], [1, 2]]}, ["--set=repeat_axis=left"], "operator 'first': its axes are not in the order"),
        ({"first": [[8, 1], [1, 1]], "second": [[1, 1], [1, 8]], "operand": ", w1"}, [], "'w1' in a second layout"),
    ],
)
def test_mindspore_names_a_layout_that_it_lacks(tmp_path, refusal, graph, options, named):
    assert named in refusal("mindspore", [two_products(tmp_path, **graph)], "--devices=8", *options)


@pytest.mark.parametrize(
    ("kind", "attrs", "indices", "strategy"),
    [("Gather", "{}", [16], [[1, 2], [4]]), ("GatherD", "{dim: 1}", [32, 8], [[1, 1], [1, 8]])],
)
def test_mindspore_lookups_cut_only_what_it_was_seen_to(tmp_path, refusal, kind, attrs, indices, strategy):
    (tmp_path / "graph.yaml").write_text(
        f"inputs: {{ids: {{shape: {indices}, dtype: int32}}}}\nparameters: {{table: {{shape: [32, 64]}}}}\n"
        f"ops: [{{name: rows, type: {kind}, inputs: [table, ids], attrs: {attrs}, strategy: {strategy}}}]"
    )
    assert f"operator 'rows': MindSpore's {kind}" in refusal("mindspore", [str(tmp_path / "graph.yaml")], "--devices=8")


def test_mindspore_has_no_partial_sums_on_edges(refusal):
    errors = refusal("mindspore", MLP, "--devices=8", "--recipe=tp=8", "--zero=0", "--microbatch=64")
    assert "it leaves a partial sum to its consumers" in errors


def test_torch_names_an_operator_without_a_kernel(tmp_path):
    graph = read_model(two_products(tmp_path, kind="ReduceProd", operand=""), {}, None)
    with pytest.raises(InputError, match="no kernel for operator 'second', of type 'ReduceProd'"):
        exported("torch", graph, 2)


def test_torch_drops_no_tokens_that_the_model_keeps(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 32}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral", "head_dim": 2, **sizes}))
    with pytest.raises(InputError, match="--dim capacity_percent=400"):
        exported("torch", read_model(str(tmp_path), {"seq": 8, "batch": 2}, None), 2, mesh=(2,))


def test_the_search_keeps_to_a_mesh_that_holds_the_pins(tmp_path):
    graph = read_model(two_products(tmp_path, first=[[2, 2], [2, 12]]), {}, None)
    plan, text = exported("torch", graph, 48)
    assert plan.schedule.mesh in ([48], [2, 24], [4, 12], [2, 2, 12])
    assert "def parallelize" in text


def test_a_template_is_for_mindspore(capsys):
    assert run(["export", *MLP, "--devices=2", "--to=jax", "--template", MLP[0]]) == 2
    assert "needs --to mindspore" in capsys.readouterr().err
