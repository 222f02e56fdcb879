import io
import json
import sys

import pytest
import yaml

from autoshard_cli.errors import locate
from autoshard_cli.graph.model import Parameter
from autoshard_cli.readers.model import read_model
from tests.readers.helpers import ROOT, contents, graph_of, refusal

MLP = """\
name: two-block-mlp
dtype: bfloat16
dims: {batch: 64, ffn: 4 * hidden, hidden: 1024, depth: 2}
inputs:
  x: {shape: [batch, hidden]}
parameters:
  head: {shape: [hidden, 16]}
blocks:
  mlp:
    inputs: [h]
    parameters: {w1: {shape: [hidden, ffn]}, w2: {shape: [ffn, hidden]}}
    ops:
      - {name: up, type: MatMul, inputs: [h, w1]}
      - {name: act, type: GeLU, inputs: [up]}
      - {name: down, type: MatMul, inputs: [act, w2]}
    outputs: [down]
ops:
  - {name: layers, block: mlp, repeat: depth, inputs: [x]}
  - {name: logits, type: MatMul, inputs: [layers, head], strategy: [[2, 4], [4, 1]]}
  - {name: total, type: ReduceMean, inputs: [logits], attrs: {axis: [], keep_dims: false}}
loss: total
outputs: [logits]
"""
X = "inputs: {x: {shape: [4, 6]}}\n"


def test_blocks_expand_in_order():
    graph = graph_of(MLP)
    layers = [f"layers.{n}.{op}" for n in (0, 1) for op in ("up", "act", "down")]
    assert [op.name for op in graph.ops] == [*layers, "logits", "total"]
    assert graph.ops[3].inputs == ("layers.0.down", "layers.1.w1")
    assert graph.ops[6].strategy == ((2, 4), (4, 1))
    assert (graph.parameter_count, graph.forward_flops) == (16_793_600, 2_149_580_800)
    assert (graph.loss, graph.outputs) == ("total", ("logits",))
    assert graph.tensors["layers.1.act"].dim_names == ("batch", "ffn")
    assert str(locate(graph.ops[3].where)) == "g.yaml:13:9"


def test_overrides_reach_derived_dimensions_and_stated_types():
    graph = graph_of(MLP.replace("16]}", "16], dtype: fp32}"), {"hidden": 8, "depth": 3}, "float16")
    assert graph.tensors["layers.2.w1"].shape == (8, 32)
    assert {tensor.dtype for tensor in graph.tensors.values()} == {"float16"}


def test_nested_blocks_carry_several_outputs_and_share_parameters():
    graph = graph_of("""
        inputs: {x: {shape: [4, 4]}, y: {shape: [4, 4]}, mask: {shape: [4]}}
        parameters: {tied: {shape: [4, 4], fusion: 2, optimizer_shard: no}}
        blocks:
          outer:
            inputs: [a, b, m]
            ops: [{name: inner, block: swap, repeat: 2, inputs: [a, b, m]}]
            outputs: [inner, "inner:1"]
          swap:
            inputs: [a, b, m]
            ops:
              - {name: sum, type: Add, inputs: [mm, m], stage: 0}
              - {name: mm, type: MatMul, inputs: [a, tied]}
            outputs: [b, sum]
        ops:
          - {name: end, type: Add, inputs: ["net:1", net.0.inner.1.mm]}
          - {name: net, block: outer, repeat: 2, inputs: [x, y, mask], stage: 1}
    """)
    ops = {op.name: op for op in graph.ops}
    assert ops["net.0.inner.1.mm"].inputs == ("y", "tied")
    assert ops["net.1.inner.0.mm"].inputs == ("net.0.inner.0.sum", "tied")
    assert ops["net.1.inner.1.sum"].inputs == ("net.1.inner.1.mm", "mask")
    assert ops["end"].inputs == ("net.1.inner.1.sum", "net.0.inner.1.mm")
    assert [op.stage for op in graph.ops] == [1, 0] * 4 + [None]
    assert graph.parameters == {"tied": Parameter(True, 2, False)}


def test_an_operator_listed_late_does_not_split_a_layer():
    text = MLP.replace("inputs: [h]", "inputs: [h, m]").replace("GeLU, inputs: [up]", "Mul, inputs: [up, m]")
    late = "  - {name: mask, type: Fill, attrs: {shape: [ffn], value: 1 / 2}}\nloss:"
    graph = graph_of(text.replace("inputs: [x]", "inputs: [x, mask]").replace("loss:", late))
    assert [op.name for op in graph.ops[:3]] == ["mask", "layers.0.up", "layers.0.act"]
    assert graph.ops[0].attrs["value"] == 0.5


def test_members_may_have_other_names():
    use = "repeat: depth, prefix: 'h/{i+1}/', names: {up: 'mm_{2*i}', act: [a, b]}"
    graph = graph_of(MLP.replace("repeat: depth", use).replace("[logits]\n", "[layers.1.up]\n"))
    assert [op.name for op in graph.ops[:6]] == ["mm_0", "a", "h/1/down", "mm_2", "b", "h/2/down"]
    assert graph.outputs == ("mm_2",)


def test_attributes_take_expressions_and_leave_words_alone():
    graph = graph_of("""
        dims: {batch: 4, heads: 2, mean: 3, tanh: 5}
        inputs: {x: {shape: [batch, heads * mean]}}
        ops:
          - {name: r, type: Reshape, inputs: [x], attrs: {shape: [batch, heads, -1]}}
          - {name: g, type: GeLU, inputs: r, attrs: {approximate: tanh}}
          - {name: c, type: Cast, inputs: [g], attrs: {dtype: BF16}}
    """)
    assert graph.tensors["c"].shape == (4, 2, 3)
    assert graph.tensors["c"].dim_names == ("batch", "heads", None)
    assert graph.tensors["c"].dtype == "bfloat16"


def test_own_rules():
    graph = graph_of(
        X + "dims: {n: 5}\nrules: {Twice: '... -> ..., ...', Widen: {rule: m k+ -> m n, flops: 2, sizes: {n: n}}}\n"
        "ops: [{name: t, type: twice, inputs: [x], attrs: {mode: fast}}, {name: w, type: Widen, inputs: ['t:1']}]"
    )
    assert (graph.tensors["w"].shape, graph.forward_flops) == ((4, 5), 2 * 4 * 6 * 5)


@pytest.mark.parametrize(
    "saved",
    [
        MLP.encode("utf-8-sig"),
        MLP.encode("utf-16"),
        b"\xfe\xff" + MLP.encode("utf-16-be"),
        MLP.replace("\n", "\r\n").encode("utf-16"),
        f"---\nformat_version: 1\n{MLP}---\n",
        MLP.replace("bfloat16", "BF16").replace("MatMul", "matmul"),
        MLP.replace("1024", "1_024").replace("64", "6.4e1").replace("16]", '"16"]'),
        MLP.replace("[[2, 4], [4, 1]]", '"((2, 4), (4, 1,))"').replace("false", "No"),
        "x-mm: &mm {type: MatMul, name: other}\n" + MLP.replace("type: MatMul", "<<: *mm"),
        MLP + "rules:\n# none yet\n",
        yaml.safe_dump(yaml.safe_load(MLP)),
    ],
    ids=range(11),
)
def test_as_people_save_and_type_it(saved):
    assert contents(graph_of(saved)) == contents(graph_of(MLP))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("file", ["g.json", "<stdin>"])
def test_json(encoding, file):
    saved = json.dumps({"$schema": "graph.json", **yaml.safe_load(MLP)}, indent="\t").encode(encoding)
    assert contents(graph_of(saved, file=file)) == contents(graph_of(MLP))


@pytest.mark.parametrize("name", ["no", "on", "007", "1.10", "1e9", "True", "null", "2024-01-01", "重み", "वज़न", "a b"])
def test_names_stay_text(name):
    assert graph_of(MLP.replace("head", name)).ops[6].inputs[1] == name
    assert graph_of(MLP.replace("logits", name)).outputs == (name,)


@pytest.mark.parametrize("name", ["on", "隠れ", "वज़न"])
def test_names_of_dimensions_stay_text(name):
    text = MLP.replace("hidden", name) + "\n"
    text = text.replace(
        "loss:", f"  - {{name: r, type: Reshape, inputs: [x], attrs: {{shape: [{name}, batch]}}}}\nloss:"
    )
    graph = graph_of(text)
    assert (graph.tensors["head"].dim_names, graph.tensors["r"].shape) == ((name, None), (1024, 64))


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(MLP.encode())))
    assert contents(read_model("-", {}, None)) == contents(graph_of(MLP))


def test_every_fault_is_reported_in_one_run():
    message = refusal(
        graph_of,
        """\
inputs:
  x: {shape: [4, 6]}
  x: {shape: [4, 6]}
parameters:
  w: {shape: [5, 3], trainible: false}
ops:
  - {name: a, type: MatMul, inputs: [x, w]}
  - {name: after_a, type: ReLU, inputs: [a]}
  - {name: b, type: Add, inputs: [x, c]}
  - {name: c, type: ReLU, inputs: [b]}
  - {name: d, type: ReLU, inputs: [after_aa]}
  - {name: e, type: Rellu, input: [x]}
loss: d
""",
    )
    places = [line.split(": ")[0] for line in message.splitlines() if "error:" in line]
    assert places == [f"g.yaml:{at}" for at in ("3:3", "5:22", "7:5", "9:5", "11:36", "12:21", "12:28")]
    for words in (
        "duplicate key 'x'",
        "'trainable'?",
        "[4, 6] and [5, 3]",
        "'b' needs 'c' needs 'b'",
        "'after_a'",
        "'ReLU'",
    ):
        assert words in message


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "4 * hidden",
            "4 * hiden",
            "3:24: error: dimension 'ffn': no dimension is named 'hiden'\n  Did you mean 'hidden'?",
        ),
        ("1024", "ffn / 4", "3:24: error: dimensions form a cycle: 'ffn' needs 'hidden' needs 'ffn'"),
        ("1024", "1,024", "3:49: error: dims.024: expected a number"),
        ("16]", "1,024]", "7:28: error: tensor 'head': '024' is not a number"),
        ("16]", "hidden / 3]", "7:26: error: tensor 'head': 'hidden / 3' is 1024/3, which is not a whole number"),
        ("16]", "0]", "7:26: error: tensor 'head': 0 is less than 1"),
        ("{shape: [hidden, 16]}", "{}", "7:9: error: parameters.head: missing key 'shape'"),
        ("{shape: [hidden, 16]}", "[hidden, 16]", "7:9: error: parameters.head: expected a mapping, found a list"),
        ("bfloat16", "int8", "2:8: error: dtype 'int8' is not a float type"),
        ("[act, w2]", "[act, w1]", "15:9: error: operator 'layers.0.down': shapes [64, 4096] and [1024, 4096]"),
        ("[act, w2]", "[act, logits]", "15:50: error: no tensor is named 'logits'\n  Pass it to the block"),
        ("[down]", "[dawn]", "16:15: error: no tensor is named 'dawn'\n  Did you mean 'down'"),
        ("[layers, head]", "['layers:1', head]", "19:43: error: no tensor is named 'layers:1'\n  The last output"),
        ("[layers, head]", "[layers.2.up, head]", "19:43: error: no tensor is named 'layers.2.up'"),
        ("[down]", "[down, up]", "18:5: error: operator 'layers': block 'mlp' has more outputs than inputs"),
        ("block: mlp", "block: mpl", "18:27: error: operator 'layers': no block is named 'mpl'"),
        ("type: GeLU", "block: mlp", "9:3: error: blocks form a cycle: 'mlp' needs 'mlp'"),
        ("type: GeLU", "type: GeLU, repeat: 2", "14:33: error: operator 'act': 'repeat' goes with 'block'"),
        ("type: GeLU, ", "", "14:9: error: operator 'act' needs either a 'type' or a 'block'"),
        ("inputs: [x]", "inputs: [x, x]", "18:55: error: operator 'layers': block 'mlp' takes 1 inputs, not 2"),
        ("[[2, 4], [4, 1]]", "[2, 4]", "19:68: error: operator 'logits': cannot read the strategy [2, 4]"),
        ("[[2, 4], [4, 1]]", "[[0, 4], [4, 1]]", "19:68: error: operator 'logits': a cut must be from 1"),
        ("axis: []", "axis: [hiden]", "20:69: error: operator 'total': no dimension is named 'hiden'"),
        ("loss: total", "loss: head", "21:7: error: 'head' cannot be a result"),
        ("loss: total", "format_version: 2", "21:17: error: format_version: expected 1, found 2"),
        ("  x: {", "\tx: {", "5:1: error: not valid YAML"),
        ("loss: total", "loss: !!python/name:os.getcwd ''", "21:7: error: the tag"),
        ("loss: total", "loss: *total", "21:7: error: no anchor is named 'total'"),
        ("loss: total", "---\nloss: total", "22:1: error: the file holds a second YAML document"),
    ],
)
def test_one_fault_gives_one_placed_error(old, new, words):
    message = refusal(graph_of, MLP.replace(old, new))
    assert message.startswith(f"g.yaml:{words}")
    assert message.count("error:") == 1


def test_faults_outside_the_text(tmp_path):
    assert "Did you mean 'batch'?" in refusal(graph_of, MLP, {"bach": 2})
    assert "--dim batch: 0 is less than 1" in refusal(graph_of, MLP, {"batch": 0})
    assert "'head' is used twice" in refusal(graph_of, MLP.replace("name: total", "name: head"))
    assert "the file is empty" in refusal(graph_of, "# nothing\n")
    assert "Line 2 has a no-break space" in refusal(graph_of, MLP.replace("dtype: ", "dtype:\xa0"))
    assert "Remove the ```" in refusal(graph_of, f"```yaml\n{MLP}```")
    assert "no operators" in refusal(graph_of, "ops: []")
    assert "g.yaml:2: error: not a text file" in refusal(graph_of, "ops: []\nname: é".encode("latin-1"))
    assert "g.json:2:8: error: not valid JSON" in refusal(graph_of, '{\n"ops": }', file="g.json")
    assert "g.json:2:1: error: duplicate key 'ops'" in refusal(graph_of, '{"ops": [],\n"ops": []}', file="g.json")
    assert "holds weights" in refusal(read_model, "model.safetensors", {}, None)
    assert "config.json: error: cannot read" in refusal(read_model, str(tmp_path), {}, None)
    assert "mlp.yaml'" in refusal(read_model, str(ROOT / "samples/mlp.yml"), {}, None)


def test_the_llama_sample_is_llama_3_8b():
    path = ROOT / "samples/llama3-8b.yaml"
    graph = read_model(str(path), {"batch": 32, "seq": 2048}, None)
    assert graph.parameter_count == 8_030_261_248
    # PyTorch's FlopCounterMode on the real model, which also counts a small product for the rotary table.
    assert graph.forward_flops == pytest.approx(1_054_019_334_176_768, rel=1e-8)
    assert len(path.read_text().splitlines()) < 80
