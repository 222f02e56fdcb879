"""Archives that are wrong, damaged or unusual."""

import json
import random
import zipfile
from pathlib import Path

import pytest

from autoshard_cli.errors import InputError
from autoshard_cli.readers.imported import archive as archive_reader
from autoshard_cli.readers.imported.pt2 import read_pt2

MODELS = Path(__file__).parents[2] / "data" / "models"
LLAMA, GPT2, MIXTRAL = (MODELS / name for name in ("llama3_8b_2l.pt2", "gpt2_2l.pt2", "mixtral_8x7b_2l.pt2"))


def program_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(f"{path.stem}/models/model.json"))


def nodes_of(program, target):
    return [node for node in program["graph_module"]["graph"]["nodes"] if target in node["target"]]


def zipped(folder, entries):
    with zipfile.ZipFile(folder / "model.pt2", "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return folder / "model.pt2"


def saved(folder, program):
    return zipped(folder, {"model/models/model.json": json.dumps(program)})


def refusal(path, **dims):
    with pytest.raises(InputError) as caught:
        read_pt2(path, dims, None)
    assert str(caught.value).startswith(f"{path}: error: ")
    return str(caught.value)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"readme.txt": ""}, "holds no exported program"),
        ({"archive/data.pkl": ""}, "a pickle from torch.save"),
        ({"m/models/a.json": "", "m/models/b.json": ""}, "several programs: a, b"),
        ({"m/models/model.json": '{"schema_version": {"major": 9}}'}, "schema version 9 is unknown"),
        ({"m/models/model.json": '{"graph_mod'}, "truncated"),
        ({"m/models/model.json": "[" * 100_000}, "truncated"),
        ({"m/models/model.json": "[]"}, "not a well-formed torch.export archive"),
    ],
)
def test_a_wrong_archive_is_refused_by_name(entries, message, tmp_path):
    assert message in refusal(zipped(tmp_path, entries))


def test_a_missing_or_truncated_file_is_refused(tmp_path):
    assert "No such file" in refusal(tmp_path / "model.pt2")
    (tmp_path / "model.pt2").write_bytes(GPT2.read_bytes()[:4000])
    assert "truncated" in refusal(tmp_path / "model.pt2")


def test_an_entry_is_not_expanded_past_the_limit(monkeypatch):
    monkeypatch.setattr(archive_reader, "MAX_JSON_BYTES", 1000)
    assert "past the limit of 1,000" in refusal(GPT2)


@pytest.mark.parametrize(
    ("path", "dims", "message"),
    [
        (LLAMA, {}, "dimension 0 of 'input_ids' is symbolic and has no value\n  Set it with --dim batch=N."),
        (LLAMA, {"batch": 8, "bacth": 8}, "the model has no dimension 'bacth'\n  Did you mean 'batch'?"),
        (LLAMA, {"batch": 8, "s72": 4}, "contradicts --dim batch"),
        (LLAMA, {"batch": 8, "seq": 512}, "--dim seq=512: the file was exported with this dimension fixed at 2048"),
        (GPT2, {"batch": 8}, "fixed at 32"),
    ],
)
def test_a_wrong_dimension_names_the_flag(path, dims, message):
    assert message in refusal(path, **dims)


@pytest.mark.parametrize("dims", [{"batch": 6}, {"s72": 6}, {"batch": 6, "seq": 2048}])
def test_a_symbol_answers_to_both_its_names(dims):
    graph = read_pt2(LLAMA, dims, None)
    assert (graph.dims, graph.tensors[graph.outputs[0]].shape) == ({"batch": 6}, (6, 2048, 128256))


def test_an_operator_without_a_rule_is_kept_whole(tmp_path):
    program = program_of(LLAMA)
    for node in nodes_of(program, "silu"):
        node["target"] = "torch.ops.mine.swirl.default"
    graph = read_pt2(saved(tmp_path, program), {"batch": 2}, None)
    kept = [(op.name, op.type, op.rule.output_shapes) for op in graph.ops if op.definition.opaque]
    assert kept == [(f"model.layers.{n}.mlp.act_fn", "mine_swirl", ((2, 2048, 14336),)) for n in (0, 1)]


def test_a_result_of_another_shape_than_the_files_is_not_guessed_at(tmp_path):
    program = program_of(LLAMA)
    nodes_of(program, "aten.transpose")[0]["inputs"][2]["arg"] = {"as_int": 3}
    graph = read_pt2(saved(tmp_path, program), {"batch": 2}, None)
    assert [op.type for op in graph.ops if op.definition.opaque] == ["aten_transpose"]
    assert "the file gives it the shape [2, 32, 2048, 128]" in graph.notes[0]


def places(tree):
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        if key not in ("device", "strides", "module_call_graph"):
            yield tree, key
            yield from places(child)


@pytest.mark.parametrize("path", [LLAMA, MIXTRAL, GPT2], ids=lambda path: path.stem)
def test_a_damaged_program_is_read_or_refused(path, tmp_path, rounds=20):
    program, draw = program_of(path), random.Random(0)
    spots, outcomes = list(places(program)), set()
    odd = [None, 0, 1, -1, 3, 2**40, 2**70, 0.5, True, "", "x", [], {}, [0], {"as_int": 0}, {"as_none": True}]
    for _ in range(rounds):
        tree, key = draw.choice(spots)
        kept = tree[key]
        peers = [other[name] for other, name in spots if name == key and type(other[name]) is type(kept)]
        tree[key] = json.loads(json.dumps(draw.choice(draw.choice([odd, peers]))))
        try:
            outcomes.add(bool(read_pt2(saved(tmp_path, program), {"batch": 4} if path == LLAMA else {}, None).ops))
        except InputError:
            outcomes.add(False)
        tree[key] = kept
    assert outcomes == {True, False}


def test_damaged_bytes_are_read_or_refused(tmp_path, rounds=40):
    draw, refused = random.Random(0), 0
    for _ in range(rounds):
        data = bytearray(GPT2.read_bytes())
        data[draw.randrange(len(data))] = draw.randrange(256)
        (tmp_path / "model.pt2").write_bytes(data)
        try:
            assert read_pt2(tmp_path / "model.pt2", {}, None).parameter_count == 53_561_088
        except InputError:
            refused += 1
    assert refused
