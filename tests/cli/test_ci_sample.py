import re
import shlex
import subprocess
from pathlib import Path

import yaml

SAMPLE = Path(__file__).parents[2] / "samples/ci"


def test_the_workflow_passes_until_the_model_changes(autoshard):
    """`make` says what it would run, and that runs in this process."""
    Path("options.yaml").write_text((SAMPLE / "options.yaml").read_text())
    Path("build").mkdir()

    def make(*targets):
        command = ["make", "--dry-run", "--file", SAMPLE / "Makefile", "MODEL=lesson.yaml", *targets]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        return [
            autoshard("", *shlex.split(line.partition("||")[0])[1:]) for line in lines if line.startswith("autoshard")
        ]

    steps = yaml.safe_load((SAMPLE / "github-actions.yml").read_text())["jobs"]["plan"]["steps"]
    calls = [re.search(r"-C samples/ci ([^>]+)", step.get("run", "")) for step in steps]
    targets = [target for call in calls if call for target in call[1].split()]
    assert [done.code for done in make("plan", *targets)] == [0] * 6
    assert Path("build/report.html").exists()

    Path("lesson.yaml").write_text(Path("lesson.yaml").read_text().replace("classes: 16", "classes: 32"))
    assert "differ" in make("--always-make", "diff")[-1].out
    assert [done.code for done in make("check")] == [1]
