import re
from pathlib import Path

import pytest

from autoshard_cli.api.arguments import options_file, read_arguments
from autoshard_cli.cli.flags import Planning
from autoshard_cli.errors import InputError
from autoshard_cli.frameworks.mindspore.option_names import SYNONYMS
from autoshard_cli.plan.options import Options, Recipe, Settings

ROOT = Path(__file__).parents[2]


def test_flags_and_options_files_hold_the_same_options():
    flags = set(Planning._fields) - {"model", "config"}
    assert flags == set(options_file().model_fields) >= set(Options.model_fields) - {"settings"}


def test_the_manual_names_every_flag_and_key():
    page = (ROOT / "docs/commands.md").read_text()
    flags = [f"--{name.replace('_', '-')}" for name in Planning._fields if name not in ("model", "output")]
    keys = [name.removeprefix("costmodel_") for name in (*Settings.model_fields, *SYNONYMS)]
    assert [name for name in flags + keys if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"memory": "80GB"}, Options(memory=80 * 10**9)),
        ({"memory": "80 gib"}, Options(memory=80 * 2**30)),
        ({"memory": "None"}, Options(memory="none")),
        ({"mesh": "2X4"}, Options(mesh=(2, 4))),
        ({"mesh": "8"}, Options(mesh=(8,))),
        ({"recipe": "DP=4, tp=2"}, Options(recipe=Recipe(dp=4, tp=2))),
        ({"zero": "3", "pipeline": "Auto", "microbatch": "1_024"}, Options(zero=3, pipeline="auto", microbatch=1024)),
        ({"set": {"dataset_strategy": "((8, 1), (8,))"}}, Options(settings=Settings(dataset_strategy=((8, 1), (8,))))),
    ],
)
def test_values_as_people_type_them(flags, expected):
    assert read_arguments(flags).options == expected


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"costmodel_alpha": "2", "costmodel_beta": "50"}, {"set": {"alpha": 2, "beta": 50}}),
        ({"elementwise_op_strategy_follow": "True"}, {"set": {"elementwise_follow": True}}),
        ({"enable_alltoall": "false"}, {"set": {"all_to_all": False}}),
        ({"tensor_slice_align_enable": "true"}, {"set": {"slice_align": True}}),
        ({"enable_algo_approxi": "true"}, {"set": {"epsilon": 0.1}}),
        ({"enable_algo_approxi": "true", "algo_approxi_epsilon": "0.5"}, {"set": {"epsilon": 0.5}}),
        ({"enable_algo_approxi": "false", "algo_approxi_epsilon": "0.5"}, {}),
        ({"device_memory_capacity": "17179869184.0"}, {"memory": "16GiB"}),
        ({"run_phase": "1"}, {"phase": "inference"}),
        ({"auto_parallel_search_mode": "recursive_programming"}, {"search": "recursive"}),
        ({"search_mode": "dynamic_programming", "sharding_propagation": "true"}, {"search": "propagation"}),
        ({"sharding_propagation": "false"}, {}),
        ({"enable_parallel_optimizer": "true", "optimizer_weight_shard_size": "-1"}, {"optimizer_shard": True}),
        ({"optimizer_weight_shard_size": "2"}, {"optimizer_shard_size": 2}),
        ({"pipeline_stages": "2", "global_rank": "3"}, {"pipeline": 2, "rank": 3}),
    ],
)
def test_mindspore_names(theirs, ours):
    assert read_arguments({"set": theirs}).options == read_arguments(ours).options


def test_flags_win_over_the_file_key_by_key(tmp_path):
    config = tmp_path / "options.yaml"
    config.write_text(
        "devices: 4\ncost-model: bytes\noptimizer_shard: true\ntopology: cluster.yaml\n"
        "dim: {batch: 1e3, seq: 8}\nset: {beta: 1, gamma: 1, pipeline_stages: 2}\n"
    )
    flags = {"devices": "2", "optimizer_shard": False, "dim": {"seq": "4"}, "set": {"costmodel_beta": "7"}}
    request = read_arguments(flags, config)
    assert request.options == Options(cost_model="bytes", pipeline=2, settings=Settings(beta=7, gamma=1))
    assert (request.devices, request.dim) == ((2,), {"batch": 1000, "seq": 4})
    assert request.topology == str(tmp_path / "cluster.yaml")


def test_the_manuals_example_and_the_shipped_files_are_valid(tmp_path):
    example = tmp_path / "options.yaml"
    example.write_text(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/commands.md").read_text(), re.DOTALL)[1])
    for config in (example, ROOT / "configs/options.yaml", ROOT / "samples/ci/options.yaml"):
        assert read_arguments({}, config).options.memory == 72 * 2**30


def test_every_fault_of_an_options_file_has_its_place(tmp_path):
    config = tmp_path / "options.yaml"
    config.write_text("device: 4\nzero: 5\npipeline: true\nset:\n  alpa: 1\nrecipe: {dq: 2}\n")
    with pytest.raises(InputError) as caught:
        read_arguments({}, config)
    problems = caught.value.problems
    assert [(each.where.line, each.where.column) for each in problems] == [(1, 1), (2, 7), (3, 11), (5, 3), (6, 10)]
    assert "'devices'" in problems[0].fix
    assert "'alpha'" in problems[3].fix


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--devices 0", "--devices: expected greater than 0"),
        ("--devices 1,024", "without commas"),
        ("--devices 99999999", "--devices"),
        ("--zero 5", "--zero: expected 0, 1, 2"),
        ("--search dpp", "Did you mean 'dp'?"),
        ("--set alpa=1", "Did you mean 'alpha'?"),
        ("--set enable_all2all=1", "'enable_alltoall'"),
        ("--set overlap=1", "'tp_overlap'"),
        ("--set xyz=1", "The nearest of the"),
        ("--set beta=nan", "--set beta: expected a finite number"),
        ("--set beta", "--set beta=50"),
        ("--set beta=1 --set costmodel_beta=2", "contradicts"),
        ("--dim batch=0", "--dim batch"),
        ("--dim batch=2 --dim batch=4", "both 2 and 4"),
        ("--recipe dp=2,tq=4", "unknown degree 'tq'"),
        ("--memory lots", "--memory: 'lots' is not a size"),
        ("--format jsn", "Did you mean 'json'?"),
        ("--rank 8", "--rank 8"),
        ("--config absent.yaml", "absent.yaml: error: cannot read"),
        ("--devics 2", "--devices"),
    ],
)
def test_bad_options_exit_2_and_say_why(autoshard, arguments, said):
    done = autoshard(f"plan lesson.yaml {arguments}")
    assert (done.code, done.out) == (2, "")
    assert said in done.err


def test_the_output_of_an_options_file_is_for_plan_alone(autoshard):
    Path("options.yaml").write_text("output: saved.json\n")
    assert autoshard("plan lesson.yaml --config options.yaml").out == ""
    saved = Path("saved.json").read_text()
    assert "passed" in autoshard("check lesson.yaml --config options.yaml --against saved.json").out
    assert Path("saved.json").read_text() == saved
