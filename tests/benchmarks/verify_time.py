"""Time `autoshard verify` on large plans, each in a process of its own. Exits 1 if one fails or misses its target.

Run it from the repository root: python tests/benchmarks/verify_time.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

AUTOSHARD = [sys.executable, "-c", "from autoshard_cli.cli.main import main; main()"]
LLAMA = "samples/llama3-8b.yaml"
GIGABYTES = 2
CASES = [  # the model and its sizes, the planning options, and the target in seconds
    (LLAMA, "--devices 8", 30),
    (f"{LLAMA} --dim batch=64", "--devices 64", 120),
    (f"{LLAMA} --dim batch=256", "--devices 64 --recipe dp=4,tp=4,pp=4", 120),
    (f"{LLAMA} --dim batch=2048 --dim layers=126", "--devices 16384 --recipe dp=128,tp=8,pp=16", 120),
]


def measure(arguments):
    """CPU seconds, wall seconds and peak gigabytes."""
    started = time.perf_counter()
    _, _, usage = os.wait4(subprocess.Popen([*AUTOSHARD, *arguments]).pid, 0)
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def main():
    missed = False
    for model, options, target in CASES:
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder) / "verified.json"
            arguments = f"{model} {options}".split()
            planning, _, _ = measure(["plan", *arguments, "-o", str(Path(folder) / "plan.json")])
            seconds, wall, gigabytes = measure(["verify", *arguments, "-o", str(report)])
            result = json.loads(report.read_text())
        missed |= not result["passed"] or seconds > target or gigabytes > GIGABYTES
        print(f"{model} {options}: {'passed' if result['passed'] else result['divergence']}")
        print(
            f"  {seconds:.1f} CPU s of {target} ({seconds / planning:.1f} x planning), {wall:.1f} s, {gigabytes:.2f} GB"
        )
        print(*(f"  {sentence}" for sentence in [result["ran"][1], *result["not_run"]]), sep="\n", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
