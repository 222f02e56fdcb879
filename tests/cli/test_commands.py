import io
import json
from pathlib import Path

import pytest


def tamper(path, change):
    plan = json.loads(Path(path).read_text())
    change(plan)
    Path(path).write_text(json.dumps(plan))


def test_a_plan_from_standard_input_is_that_from_the_file(autoshard, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("lesson.yaml").read_bytes())))
    done = autoshard("plan - --devices 8 --format json")
    assert (done.code, done.err) == (0, "")
    assert done.out == autoshard("plan lesson.yaml --format json").out
    assert [op["strategy"] for op in done.json["ops"]] == [[[2, 1], [1, 4]], [[4, 2], [2, 1]]]


@pytest.mark.parametrize(
    ("name", "start"), [("p.JSON", "{"), ("p.html", "<!DOCTYPE"), ("p.md", "## Plan"), ("p.txt", "Strategies")]
)
def test_the_suffix_picks_the_format(autoshard, name, start):
    assert autoshard(f"plan lesson.yaml -o {name}").out == ""
    assert Path(name).read_text().startswith(start)


def test_when_nothing_fits_the_old_file_stays(autoshard):
    Path("plan.json").write_text("old")
    done = autoshard("plan lesson.yaml --memory 1KiB -o plan.json")
    assert (done.code, done.out, Path("plan.json").read_text()) == (1, "", "old")
    assert "The least that would" in done.err


def test_scaling_agrees_with_single_plans(autoshard):
    line = "plan chain.yaml --dim hidden=1024 --memory 20MiB --pipeline 1 --format json --devices"
    rows = autoshard(line, "8,1,4").json["scaling"]
    assert [(row["devices"], row["fits"]) for row in rows] == [(1, False), (4, True), (8, True)]
    assert rows[0]["memory_bytes"] > 20 * 2**20
    four, eight = (autoshard(line, count).json["cost"]["step_seconds"] for count in "48")
    assert [row["step_seconds"] for row in rows] == [None, four, eight]
    assert [row["efficiency"] for row in rows] == [None, 1, pytest.approx(four / eight / 2)]


@pytest.mark.parametrize("form", ["table", "markdown", "html"])
def test_scaling_in_every_format(autoshard, form):
    done = autoshard(f"plan lesson.yaml --devices 4,8 --format {form}")
    assert done.code == 0
    assert all(text in done.out for text in ("Fewest that fit", "100%", "needs 8 devices"))


def test_scaling_says_no_when_nothing_fits_and_refuses_what_no_count_allows(autoshard):
    assert autoshard("plan lesson.yaml --devices 8,16 --memory 1KiB").code == 1
    assert autoshard("plan lesson.yaml --devices 2,4").code == 2
    assert autoshard("verify lesson.yaml --devices 8,16").code == 2


def test_verify_runs_a_saved_plan_as_written(autoshard):
    autoshard("plan lesson.yaml --devices 16 -o plan.json")
    done = autoshard("verify lesson.yaml --plan plan.json")
    assert (done.code, "16 simulated devices" in done.out, "WRONG" in done.out) == (0, True, False)
    tamper("plan.json", lambda plan: plan["loss"].update(divisor=1))
    done = autoshard("verify lesson.yaml --plan plan.json")
    assert (done.code, "FAILED" in done.out, "WRONG" in done.out) == (1, True, True)
    found = autoshard("verify lesson.yaml --plan plan.json --format json").json
    assert (found["passed"], found["divergence"]["op"]) == (False, "second")


def test_a_saved_plan_is_costed_afresh_or_refused(autoshard):
    autoshard("plan chain.yaml --devices 4 --topology a100-sxm-80gb --recipe dp=4 -o plan.json")
    saved = Path("plan.json").read_text()
    assert autoshard("plan chain.yaml --plan plan.json --recipe dp=4 --format json").out == saved
    other = autoshard("plan chain.yaml --plan plan.json --topology h100-sxm --format json").json
    assert other["cost"]["step_seconds"] != json.loads(saved)["cost"]["step_seconds"]
    assert autoshard("plan chain.yaml --plan plan.json --memory 1KiB").code == 1
    for arguments in ("--devices 8", "--zero 3", "--set beta=1", "--dim depth=2"):
        assert autoshard(f"plan chain.yaml --plan plan.json {arguments}").code == 2
    assert autoshard("verify chain.yaml --plan plan.json --dim batch=32").code == 2


def test_check_budgets(autoshard):
    cost = autoshard("plan lesson.yaml --format json").json["cost"]
    seconds, memory = cost["step_seconds"], cost["memory_bytes"]
    assert autoshard(f"check lesson.yaml --max-step-time {seconds * 1001:f}ms --max-memory {memory}").code == 0
    for budget, failed in [
        (f"--max-step-time {seconds * 999:f}ms", "step time"),
        (f"--max-memory {memory - 1}", "memory"),
        ("--memory 1KiB", "fits"),
    ]:
        done = autoshard(f"check lesson.yaml {budget} --format json")
        assert (done.code, [each["check"] for each in done.json["checks"] if not each["passed"]]) == (1, [failed])
    assert autoshard("check lesson.yaml --max-step-time soon").code == 2


@pytest.mark.parametrize(("budget", "said"), [(32, "53.1% over the budget"), (1, "49x the budget")])
def test_check_gives_a_large_excess_as_a_factor(autoshard, budget, said):
    memory = autoshard("plan lesson.yaml --format json").json["cost"]["memory_bytes"]
    assert said in autoshard(f"check lesson.yaml --max-memory {memory * budget // 49}").out


def test_check_reports_drift_whatever_the_rank(autoshard):
    autoshard("plan lesson.yaml --rank 5 -o plan.json")
    assert autoshard("check lesson.yaml --against plan.json --rank 2 --memory 1GiB").code == 0
    Path("lesson.yaml").write_text(Path("lesson.yaml").read_text().replace("((4, 2), (2, 1))", "((2, 4), (4, 1))"))
    done = autoshard("check lesson.yaml --against plan.json")
    assert done.code == 1
    assert all(text in done.out for text in ("((4,2), (2,1))", "((2,4), (4,1))", "AllToAll", "step time"))


def test_check_takes_the_cluster_of_the_committed_plan(autoshard):
    autoshard("plan lesson.yaml --devices 16 --topology a100-sxm-80gb -o plan.json")
    assert autoshard("check lesson.yaml --against plan.json").code == 0
    assert autoshard("check lesson.yaml --against plan.json --topology h100-sxm").code == 1


def test_diff(autoshard):
    autoshard("plan chain.yaml --devices 4 --recipe dp=4 -o old.json")
    autoshard("plan chain.yaml --devices 4 --recipe dp=4 --rank 3 -o same.json")
    autoshard("plan chain.yaml --devices 4 --recipe dp=2,pp=2 -o new.json")
    assert autoshard("diff old.json same.json").code == 0
    done = autoshard("diff old.json new.json --format json")
    assert (done.code, done.json["differ"]) == (1, True)
    assert "layers.1.mix" in [change["name"] for change in done.json["strategies"]]
    assert "| Operator | Old | New |" in autoshard("diff old.json new.json --format markdown").out
    assert autoshard("diff old.json chain.yaml").code == 2


def test_explain(autoshard):
    found = autoshard("explain lesson.yaml --op first --format json").json
    weight = found["tensors"][1]["holdings"]
    assert weight == [{"slice": [[0, 32], [32 * i, 32 * i + 32]], "ranks": [i, i + 4]} for i in range(4)]
    assert found["alternatives"]
    text = autoshard("explain lesson.yaml --op first").out
    assert all(part in text for part in ("m k+, k+ n -> m n", "[0:32, 96:128]", "Alternatives", "forward compute"))
    assert "final" in autoshard("explain chain.yaml --devices 2 --search-trace").out
    assert "Did you mean 'first'?" in autoshard("explain lesson.yaml --op frist").err
    assert autoshard("explain lesson.yaml").code == 2


def test_an_imported_graph_gives_the_same_plan(autoshard):
    assert autoshard("import chain.yaml --dim batch=8 -o graph.yaml").code == 0
    autoshard("plan chain.yaml --dim batch=8 --devices 2 -o plan.json")
    assert autoshard("check graph.yaml --against plan.json").code == 0


@pytest.mark.parametrize(
    ("target", "word"), [("jax", "PartitionSpec"), ("torch", "parallelize"), ("mindspore", "shard")]
)
def test_export_searches_for_its_target_or_takes_a_saved_plan(autoshard, target, word):
    searched = autoshard(f"export chain.yaml --devices 4 --to {target.upper()}")
    assert (searched.code, word in searched.out) == (0, True)
    autoshard(f"plan chain.yaml --devices 4 --target {target} -o plan.json")
    assert autoshard(f"export chain.yaml --plan plan.json --to {target} -o out.py").code == 0
    assert Path("out.py").read_text() == searched.out


def test_export_refuses_a_wrong_target(autoshard):
    assert "Did you mean 'torch'?" in autoshard("export chain.yaml --to pytorch").err
    assert "contradicts" in autoshard("export chain.yaml --to jax --target torch").err


def test_reference(autoshard):
    assert "m k+, k+ n -> m n" in autoshard("ops").out
    assert "transpose_b" in autoshard("ops matmul").out
    assert "Did you mean 'MatMul'" in autoshard("ops MatMull").err
    presets = {each["name"]: each for each in autoshard("topologies --format json").json["presets"]}
    assert presets["h100-sxm"]["device"]["memory"] == pytest.approx(80 * 2**30, rel=0.02)
    assert "h100-sxm" in autoshard("topologies").out


@pytest.mark.parametrize(
    ("kind", "key"), [("graph", "blocks"), ("topology", "levels"), ("options", "cost-model"), ("plan", "comm")]
)
def test_schemas(autoshard, kind, key):
    schema = autoshard(f"schema {kind}").json
    assert key in schema["properties"]
    assert schema["additionalProperties"] is False


GPT2 = str(Path(__file__).parents[1] / "data/configs/gpt2.json")


def test_a_config_takes_its_batch_and_sequence_from_the_saved_plan(autoshard):
    sizes = "--devices 2 --dim layers=1,batch=6 --dim seq=10"
    autoshard(f"plan {sizes} --target torch -o plan.json", GPT2)
    assert autoshard("plan --dim layers=1 --plan plan.json --format json", GPT2).out == Path("plan.json").read_text()
    exported = autoshard("export --dim layers=1 --plan plan.json --to torch", GPT2)
    assert (exported.code, exported.out) == (0, autoshard(f"export {sizes} --to torch", GPT2).out)
    other = autoshard("plan --dim layers=1,batch=12 --plan plan.json --format json", GPT2).json["model"]["dims"]
    assert (other["batch"], other["seq"]) == (12, 10)


def test_forgotten_flags_are_named(autoshard):
    flags = "--dim batch=32 --dtype bfloat16"
    autoshard(f"plan chain.yaml --devices 4 --target jax {flags} -o plan.json")
    for command in ("verify", "export --to jax"):
        done = autoshard(f"{command} chain.yaml --plan plan.json")
        assert (done.code, done.out, flags in done.err) == (2, "", True)
    assert flags in autoshard("plan chain.yaml --plan plan.json").out


def test_a_forgotten_target_is_named(autoshard):
    autoshard("plan chain.yaml --recipe dp=8 --zero 1 -o plan.json")
    assert "saved without --target torch" in autoshard("export chain.yaml --plan plan.json --to torch").err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("verify plan.json", "a saved plan is not a model"),
        ("verify chain.yaml --plan chain.yaml", "not a saved plan"),
        ("diff plan.json chain.yaml", "chain.yaml: error: not a saved plan"),
        ("plan meta-llama/Llama-3.1-8B", "save its config.json"),
        ("plan https://huggingface.co/gpt2", "save its config.json"),
        ("plan models/chain.yaml", "cannot read the file"),
        ("plan chain.yaml --plan plan.json --mesh 2x4", "not made with --mesh 2x4"),
    ],
)
def test_a_mix_up_gets_one_message(autoshard, line, words):
    autoshard("plan chain.yaml -o plan.json")
    done = autoshard(line)
    assert (done.code, done.err.count("error:"), words in done.err) == (2, 1, True)


@pytest.mark.parametrize("line", ["diff plan.json plan.json", "verify chain.yaml --plan plan.json"])
def test_an_absurd_number_in_a_saved_plan_is_placed(autoshard, line):
    autoshard("plan chain.yaml -o plan.json")
    tamper("plan.json", lambda plan: plan["loss"].update(divisor=10**400))
    column = Path("plan.json").read_text().index(str(10**400)) + 1
    done = autoshard(line)
    assert (done.code, done.err) == (2, f"plan.json:1:{column}: error: a number is past the limit of 50 digits\n")


@pytest.mark.parametrize(
    ("file", "number", "encoding"),
    [("plan.json", "1" * 60, "utf-16"), ("plan.yaml", "_".join(["100"] * 20), "utf-8")],
    ids=["utf-16", "underscores"],
)
def test_an_absurd_number_is_found_however_it_is_spelt(autoshard, file, number, encoding):
    autoshard("plan chain.yaml -o plan.json")
    tamper("plan.json", lambda plan: plan["loss"].update(divisor="NUMBER"))
    Path(file).write_text(Path("plan.json").read_text().replace('"NUMBER"', number), encoding=encoding)
    done = autoshard(f"diff {file} {file}")
    assert (done.code, "past the limit of 50 digits" in done.err) == (2, True)


@pytest.mark.parametrize(("given", "meant"), [("layers.{1-2}.mix", "layers.1.mix"), (".act", "layers.0.act")])
def test_explain_takes_names_as_tables_print_them(autoshard, given, meant):
    assert autoshard(f"explain chain.yaml --format json --op {given}").json["op"]["name"] == meant


def test_explain_does_not_guess_between_operators(autoshard):
    done = autoshard("explain --op c_proj", GPT2)
    assert (done.code, "h.0.attn.c_proj, transformer.h.0.mlp.c_proj" in done.err) == (2, True)


def test_import_to_json_reads_back(autoshard):
    autoshard("import chain.yaml -o graph.json")
    assert (
        autoshard("plan graph.json --format json").json["ops"] == autoshard("plan chain.yaml --format json").json["ops"]
    )


def test_a_narrow_terminal_keeps_words_whole(autoshard, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    autoshard("plan --dim layers=2 --recipe dp=8 --zero 1 -o plan.json", GPT2)
    text = autoshard("plan --dim layers=2 --plan plan.json", GPT2).out
    assert text.count("ReduceSc") == text.count("ReduceScatter") > 0
    assert "((8,1,1,1))" in text
    assert autoshard("plan chain.yaml --devices 2,4").out.count("Step time") == 1


def test_a_name_that_is_not_unicode_does_not_stop_a_diff(autoshard):
    autoshard("plan chain.yaml -o plan.json")
    tamper("plan.json", lambda plan: plan["model"].update(name="\ud800"))
    assert autoshard("diff plan.json plan.json").code == 0


def test_a_folders_config_is_not_overwritten(autoshard):
    Path("model").mkdir()
    Path("model/config.json").write_text(text := Path(GPT2).read_text())
    assert autoshard("plan model -o model/config.json").code == 2
    assert Path("model/config.json").read_text() == text


def test_a_plan_saved_as_yaml_reads_back(autoshard):
    for line in ("plan chain.yaml -o plan.json", "plan chain.yaml -o plan.yaml", "import chain.yaml -o graph.yaml"):
        autoshard(line)
    assert autoshard("diff plan.json plan.yaml").code == 0
    assert Path("graph.yaml").read_text().startswith("name: chain")


def test_a_topology_file_does_not_pass_for_the_preset_of_its_name(autoshard):
    Path("h100-sxm.yaml").write_text("{device: h100-sxm, levels: [{size: 8, bandwidth: 1 GB/s, latency: 5 us}]}")
    assert autoshard("plan chain.yaml --topology h100-sxm.yaml -o plan.json").code == 0
    done = autoshard("plan chain.yaml --plan plan.json")
    assert (done.code, "Give it with --topology" in done.err) == (2, True)


def test_every_command_reads_the_compact_form(autoshard):
    for name in ("plan.json", "plan.lock"):
        autoshard(f"plan chain.yaml --devices 4 --target jax -o {name}")
    assert Path("plan.lock").read_text() == autoshard("plan chain.yaml --devices 4 --target jax --format compact").out
    assert autoshard("diff plan.json plan.lock").code == 0
    assert autoshard("check chain.yaml --target jax --against plan.lock").code == 0
    assert autoshard("check chain.yaml --target jax --against plan.lock --dim batch=32").code == 1
    for command in ("plan --format json", "verify", "export --to jax"):
        whole, compact = (autoshard(f"{command} chain.yaml --plan plan.{suffix}") for suffix in ("json", "lock"))
        assert (compact.code, compact.out) == (0, whole.out)


def test_a_diff_says_what_changed_in_a_topology(autoshard):
    def plan(name, bandwidth, more=""):
        levels = f"levels: [{{name: node, size: 4, bandwidth: {bandwidth}, latency: 5 us}}]"
        Path(f"{name}.yaml").write_text(f"device: h100-sxm\n{levels}\n{more}")
        autoshard(f"plan chain.yaml --topology {name}.yaml -o {name}.json")

    plan("old", "450 GB/s")
    plan("same", "3600 Gb/s", "# the same link, in other words")
    plan("new", "50 GB/s", "tuning: {matmul_efficiency: 0.5}")
    assert autoshard("diff old.json same.json").code == 0
    overview = autoshard("diff old.json new.json --format json").json["overview"]
    assert [tuple(each.values()) for each in overview if each["name"].startswith("topology")] == [
        ("topology levels[0].bandwidth", "450 GB/s", "50 GB/s"),
        ("topology tuning.matmul_efficiency", None, "0.5"),
    ]


def test_a_plan_of_the_first_release_has_the_same_topology_and_options(autoshard):
    stored = Path(__file__).parents[1] / "data/stored/1"
    line = f"check {stored}/graph.yaml --against {stored}/plan.json --format json --topology"
    options = json.loads((stored / "plan.json").read_text())["origin"]["options"]
    Path("options.json").write_text(json.dumps({k: v for k, v in options.items() if v and k != "target"}))
    drift = autoshard(f"{line} {stored}/topology.yaml --config options.json").json["drift"]
    assert ([each for each in drift["overview"] if "topology" in each["name"]], drift["options"]) == ([], [])
    other = autoshard(f"{line} h100-sxm --devices 8 --config options.json").json["drift"]["overview"]
    assert {"topology name", "topology levels"} <= {each["name"] for each in other}


def test_a_diff_ends_with_its_verdict_and_then_the_framework_and_the_layout(autoshard):
    autoshard("plan chain.yaml --devices 4 --recipe dp=4 --target jax -o old.json")
    autoshard("plan chain.yaml --devices 4 --recipe dp=2,pp=2 --target any -o new.json")
    lines = [" ".join(line.split()) for line in autoshard("diff old.json new.json").out.splitlines()]
    verdict = lines.index("Plans for chain differ")
    assert "" not in lines[verdict:]
    assert lines[verdict + 1 : verdict + 3] == ["Framework jax -> any", "Layout data 4 -> data 2 x pipeline 2"]
