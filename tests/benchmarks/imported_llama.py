"""Plan the 32-layer Llama export on an 8x8 mesh, against the time that importing the core libraries takes.

Run it from the repository root: python tests/benchmarks/imported_llama.py. Exits 1 if it misses a target.
"""

import os
import subprocess
import sys

IMPORT = "import numpy, pydantic, rich.console, rich.table, typer, yaml; from pydantic import BaseModel"
PLAN = "from autoshard_cli.cli.main import main; main()"
ARGUMENTS = ["plan", "tests/data/models/llama3_8b_32l.pt2", "--devices", "64", "--mesh", "8x8"]
TIMES, MEGABYTES = 10, 300


def measure(*command):
    """The least CPU seconds and the most megabytes of three runs."""
    runs = []
    for _ in range(3):
        process = subprocess.Popen([sys.executable, "-c", *command], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command} failed")
        runs.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6))
    return min(seconds for seconds, _ in runs), max(megabytes for _, megabytes in runs)


def main():
    (baseline, _), (seconds, megabytes) = measure(IMPORT), measure(PLAN, *ARGUMENTS)
    print(f"{seconds:.2f} CPU s: {seconds / baseline:.1f} times the imports' {baseline:.2f} s (at most {TIMES})")
    print(f"{megabytes:.0f} MB (under {MEGABYTES})")
    return seconds > TIMES * baseline or megabytes >= MEGABYTES


if __name__ == "__main__":
    sys.exit(main())
