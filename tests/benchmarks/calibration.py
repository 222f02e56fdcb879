"""How well six runs of one job predict its other layouts, on the sweeps of tests/data/runs/sweep-h100.csv.

    python -m tests.benchmarks.calibration [--write]

With --write it renews the table in docs/calibration.md. The exit status is 1 if the mean error is past the target.
"""

import sys
from random import Random
from statistics import mean, median

from autoshard_cli.calibration.constants import constants_of, with_values
from autoshard_cli.calibration.fit import fit
from autoshard_cli.calibration.observations import of_run
from autoshard_cli.calibration.runs_file import read_runs
from autoshard_cli.readers.topology_file import read_topology
from tests.benchmarks.fitting.figures import grouped, stalled, table, write_table
from tests.benchmarks.fitting.runs import DATA, runs_file

KNOWN, TARGET = 6, 0.07
SEEDS = range(200, 208)  # not those with which the fit's method was chosen


def fitted_to(runs):
    return fit(runs, constants_of(runs[0].topology, [run.habits for run in runs]))


def errors(runs, values):
    return [(run, abs(run.predict(with_values(run.topology, values)) / run.seconds - 1)) for run in runs]


def mean_of(found):
    return mean(error for _, error in found)


def figures(runs, stalls):
    """The six may be stalled runs in every column."""
    before, after = [], []
    for seed in SEEDS:
        known = Random(seed).sample(runs, KNOWN)
        rest = [run for run in runs if run not in known]
        before += errors(rest, {})
        after += errors(rest, fitted_to(known))
    steady = [(run, error) for run, error in after if run not in stalls]
    floor = errors(runs, fitted_to(runs))
    return mean_of(before), mean_of(after), median(error for _, error in after), mean_of(steady), mean_of(floor)


def main(arguments):
    sweep, rows = list(runs_file("sweep-h100")), read_runs(DATA / "sweep-h100.csv")
    observed = {run: of_run(row, read_topology("h100-sxm", run.devices)) for run, row in zip(sweep, rows, strict=True)}
    stalls = [observed[run] for run in stalled(sweep)]
    jobs = grouped(sweep, lambda run: run.note)
    results = [(job, len(runs), figures([observed[run] for run in runs], stalls)) for job, runs in jobs.items()]
    overall = [mean(column) for column in zip(*(found for _, _, found in results), strict=True)]
    results.append(("Mean", len(sweep), overall))
    header = ["Model and devices", "Layouts", "Preset", "After six", "Median", "Not stalled", "Fitted to all"]
    text = table(header, [[job, count, *(f"{each:.1%}" for each in found)] for job, count, found in results])
    print(text, end="")
    if "--write" in arguments:
        write_table("docs/calibration.md", "accuracy", text)
    return overall[1] > TARGET


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
