import os
import re
import resource
import subprocess
import sys
import sysconfig
import time
from importlib.metadata import version
from pathlib import Path

import pytest

from autoshard_cli.cli import progress

COMMANDS = ["plan", "verify", "explain", "check", "diff", "import", "export", "ops", "topologies", "schema"]
MAIN = [sys.executable, "-c", "from autoshard_cli.cli.main import main; main()"]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_examples(autoshard, command):
    done = autoshard(f"{command} --help")
    assert done.code == 0
    assert re.search(rf"Examples:\n +autoshard {command}", done.out)


def test_help_imports_nothing_heavy():
    script = "import sys; from autoshard_cli.cli.main import run; run(['plan', '--help']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"numpy", "pydantic", "yaml", "rich", "jinja2"}.isdisjoint(loaded)


def test_version(autoshard):
    assert autoshard("--version").out == f"autoshard {version('autoshard')}\n"


def test_completion(autoshard, monkeypatch):
    monkeypatch.setenv("_AUTOSHARD_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "autoshard plan --search d")
    monkeypatch.setenv("COMP_CWORD", "3")
    assert autoshard("").out.split() == ["dp", "data-parallel"]


def test_colour_needs_a_terminal_and_no_no_color(autoshard, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    plain = autoshard("topologies").out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    coloured = autoshard("topologies").out
    monkeypatch.setenv("NO_COLOR", "1")
    assert coloured != plain == autoshard("topologies").out == re.sub(r"\x1b\[[0-9;]*m", "", coloured)


def test_json_is_the_same_under_another_hash_seed_and_locale(autoshard):
    arguments = ["plan", "chain.yaml", "--devices", "4", "--format", "json"]
    environment = os.environ | {"PYTHONHASHSEED": "7", "LC_ALL": "C"}
    done = subprocess.run([*MAIN, *arguments], capture_output=True, text=True, env=environment)
    assert done.stdout == autoshard("", *arguments).out


def test_one_line_says_what_was_written(autoshard):
    done = autoshard("plan chain.yaml --devices 4 --recipe dp=4 --target jax -o plan.json")
    assert done.out == ""
    assert re.fullmatch(r"Wrote plan.json: a plan for JAX; data 4; about .* a step, .* per device.\n", done.err)
    assert autoshard("verify chain.yaml --plan plan.json -o v.md").err == "Wrote v.md: verification passed.\n"
    assert autoshard("topologies -o t.md").err == "Wrote t.md.\n"
    assert autoshard("plan chain.yaml --plan plan.json").err == ""


def test_a_closed_standard_error_changes_nothing(autoshard):
    arguments = [*MAIN, "plan", "lesson.yaml", "-o", "plan.json"]
    done = subprocess.run(arguments, stdout=subprocess.PIPE, preexec_fn=lambda: os.close(2))
    assert (done.returncode, done.stdout) == (0, b"")
    assert Path("plan.json").read_text() == autoshard("plan lesson.yaml --format json").out


def test_a_verdict_comes_last(autoshard):
    assert autoshard("verify lesson.yaml").out.splitlines()[-1].startswith("Result  passed")
    autoshard("plan chain.yaml --devices 2 -o plan.json")
    drifted = autoshard("check chain.yaml --devices 4 --against plan.json").out
    assert drifted.split("\n\n")[-1].startswith("Check of chain failed") and not drifted.startswith("Check of")


def test_the_memory_that_is_named_is_readable_and_enough(autoshard):
    line = "plan chain.yaml --devices 4 --dim hidden=1000 --summary --memory"
    enough = re.search(r"\(--memory ([\d.]+MiB)\)", autoshard(f"{line} 1MiB").err)[1]
    assert autoshard(f"{line} {enough}").code == 0


def test_a_closed_pipe_is_quiet():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*MAIN, "topologies"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("to_file", [True, False])
def test_a_full_disk_leaves_one_line_and_no_partial_file(tmp_path, to_file):
    target = tmp_path / "presets.txt"
    target.write_text("old")
    with (tmp_path / "stdout").open("w") as stdout:
        done = subprocess.run(
            [*MAIN, "topologies", *(["-o", target] if to_file else [])],
            stdout=stdout,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        )
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1)
    assert target.read_text() == "old"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["presets.txt", "stdout"]


@pytest.mark.parametrize("where", ["autoshard_cli.planner.planner.make_plan", "pathlib.Path.replace"])
@pytest.mark.parametrize(("failure", "code"), [(KeyboardInterrupt, 130), (ZeroDivisionError, 3)])
def test_ctrl_c_and_bugs_leave_no_traceback_and_no_file(autoshard, monkeypatch, where, failure, code):
    def fail(*_):
        raise failure

    monkeypatch.delenv("AUTOSHARD_DEBUG", raising=False)
    monkeypatch.setattr(where, fail)
    done = autoshard("plan lesson.yaml -o plan.json")
    assert (done.code, "Traceback" in done.err) == (code, False)
    assert sorted(each.name for each in Path().iterdir()) == ["chain.yaml", "lesson.yaml"]


@pytest.mark.parametrize("target", [".", "absent/plan.json", "lesson.yaml", "./lesson.yaml", "x" * 300])
def test_outputs_that_cannot_or_must_not_be_written(autoshard, target):
    before = Path("lesson.yaml").read_text()
    assert autoshard("plan lesson.yaml -o", target).code == 2
    assert Path("lesson.yaml").read_text() == before


def test_writing_keeps_a_link_and_a_mode(autoshard):
    Path("real.txt").touch(mode=0o600)
    Path("link.txt").symlink_to("real.txt")
    autoshard("topologies -o link.txt")
    assert Path("link.txt").is_symlink()
    assert ("h100" in Path("real.txt").read_text(), Path("real.txt").stat().st_mode & 0o777) == (True, 0o600)


def test_errors_escape_control_characters(autoshard):
    assert "\x1b" not in autoshard("plan", "\x1b[2Jabsent.yaml").err


def test_the_progress_bar_waits_and_needs_a_terminal(capsys, monkeypatch):
    with progress.progress_bar("Searching") as report:
        assert report is None
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 60)
    with progress.progress_bar("Searching") as report:
        report(1, 2)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    shown, deadline = "", time.monotonic() + 30
    with progress.progress_bar("Searching") as report:
        report(1, 2)
        while "50%" not in shown and time.monotonic() < deadline:
            time.sleep(0.05)
            shown += sys.stderr.getvalue()
    assert "Searching" in shown
    assert "50%" in shown


@pytest.mark.parametrize("line", ["topologies >&-", "plan - <&-"])
def test_a_closed_stream_is_no_bug(line):
    command = Path(sysconfig.get_path("scripts")) / "autoshard"
    done = subprocess.run(["bash", "-c", f'"$0" {line}', command], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("error:")) == (2, 1)
