"""Fit the time model's constants, and write them, their errors on left-out runs, and the docs' tables.

    python -m tests.benchmarks.fit [FOLDER]

FOLDER has aiconfigurator's tables of kernels. Without it, the curves last fitted to them are kept, and only what whole
runs decide is fitted again. It takes about three minutes. docs/constants.md has the method.
"""

import json
import sys
from pathlib import Path

import numpy as np
import yaml

from autoshard_cli.errors import InputError, NoPlanFitsError
from tests.benchmarks.fitting import figures
from tests.benchmarks.fitting.figures import ROOT, grouped, mean_error, table, write_table
from tests.benchmarks.fitting.runs import DATA, measured_runs, runs_file
from tests.benchmarks.fitting.steps import UNLIKE_ANY_PLAN, Fit, constants_to_fit, first_values, under
from tests.benchmarks.fitting.tables import fit_tables
from tests.benchmarks.megatron_memory import fitted_imbalance, imbalance_lines

FITTED = ROOT / "autoshard_cli" / "readers" / "data" / "fitted.json"
CURVES, LEFT_OUT = DATA / "curves.yaml", DATA / "left-out.yaml"
COSTS, CONSTANTS, RUNS = "docs/cost-model.md", "docs/constants.md", "docs/published-runs.md"


def rounded(data):
    if isinstance(data, dict):
        return {key: rounded(value) for key, value in data.items()}
    if isinstance(data, list):
        return [rounded(value) for value in data]
    return float(f"{data:.3g}") if isinstance(data, float) else data


def write_data(path, data, what):
    text = yaml.safe_dump(rounded(data), sort_keys=False, default_flow_style=None, width=116)
    path.write_text(f"# {what}\n# tests/benchmarks/fit.py writes this file.\n{text}")


def settled(runs):
    """Those that the product can express. The others are named."""
    found = []
    for run in runs:
        try:
            run.settle()
            found.append(run)
        except (InputError, NoPlanFitsError) as error:
            print(f"not replayed: {run.source} {run.label}: {str(error).splitlines()[0]}", file=sys.stderr)
    return found


def left_out(fit, runs, key):
    """Each run's error under the constants that are fitted without its group, and those constants."""
    errors, points = {}, {}
    for name, group in grouped(runs, key).items():
        points[name] = fit.without(set(group))
        errors.update(zip(group, np.expm1(fit.errors(points[name], group)), strict=True))
    return errors, points


def write_constants(data, curves):
    for section in ("kernels", "links"):
        devices = list(data[section])
        keys = dict.fromkeys(key for name in devices for key in data[section][name])
        rows = [[f"`{key}`", *(_figure(data[section][name].get(key)) for name in devices)] for key in keys]
        write_table(CONSTANTS, section, table(["", *devices], rows))
    groups = data["frameworks"].items()
    rows = [[name, ", ".join(f"`{key}` {_figure(value)}" for key, value in group.items())] for name, group in groups]
    write_table(CONSTANTS, "frameworks", table(["Holds for", "Constants"], rows))
    errors = curves["errors"]
    kinds = dict.fromkeys(kind for device in reversed(errors.values()) for kind in device)
    rows = [[kind, *(f"{each[kind]:.0%}" if kind in each else "" for each in errors.values())] for kind in kinds]
    write_table(CONSTANTS, "curves", table(["", *errors], rows))


def _figure(value):
    if value is None:
        return ""
    return f"{value * 1e6:.3g} us" if value < 1e-3 else f"{float(f'{value:.3g}'):,.10g}"


def write_errors(fit, by_model, by_source, kinds, sweep):
    targets = figures.against_targets(by_model)
    rows = [[name, count, f"{error:.1%}", f"{target:.0%}"] for name, count, error, target in targets]
    headline = table(["Runs", "Count", "Mean error, model left out", "Target"], rows)
    write_table(COSTS, "targets", headline)

    rows = []
    for source, runs in grouped(by_model, lambda run: run.source).items():
        own = [by_model[run] for run in runs]
        means = [f"{mean_error(errors, runs):.1%}" for errors in (by_model, by_source)]
        rows.append(
            [
                source,
                len(runs),
                "yes" if runs[0] in fit.runs else "no",
                means[0],
                f"{min(own):+.0%} to {max(own):+.0%}",
                means[1],
            ]
        )
    sources = table(["Source", "Runs", "Fitted on", "Model left out", "Its range", "Source left out"], rows)
    write_table(RUNS, "sources", sources)

    rows = [[kind, each["runs"], "{:.2f} to {:.2f}".format(*each["range"])] for kind, each in kinds.items()]
    write_table(COSTS, "ranges", table(["Kind", "Runs", "Measured over predicted"], rows))

    regrets = list(figures.regrets(sweep))
    stalls = figures.stalled(sweep)
    sound = [regret for _, _, regret in figures.regrets({run: sweep[run] for run in sweep if run not in stalls})]
    rows = [
        [job, count, f"{regret:.1%}", f"{own:.1%}"] for (job, count, regret), own in zip(regrets, sound, strict=True)
    ]
    rows.append(["Mean", len(sweep), f"{np.mean([each[2] for each in regrets]):.1%}", f"{np.mean(sound):.1%}"])
    choices = table(["Model and devices", "Layouts", "Slower than the best", "Without stalled runs"], rows)
    write_table(RUNS, "sweep", choices)

    rows = [
        [run.source, run.label, f"{run.seconds:.3g} s", f"{by_model[run]:+.1%}", f"{by_source[run]:+.1%}"]
        for run in by_model
    ]
    write_table(RUNS, "runs", table(["Source", "Run", "Measured", "Model left out", "Source left out"], rows))
    print(headline, sources, choices, sep="\n")


def main(folder=None):
    if folder:
        write_data(CURVES, fit_tables(Path(folder)), "Curves of kernels and collectives timed alone, and their errors.")
    curves = yaml.safe_load(CURVES.read_text())
    constants = constants_to_fit(curves["kernels"])
    runs = measured_runs()
    fit = Fit(first_values(curves), constants)
    with under(fit.data(fit.first)):  # so that what a source leaves open does not depend on an earlier fit
        runs = settled(runs)
    data = rounded(fit.data(fit.solve(runs)))
    data["frameworks"]["layers"]["routing_imbalance"] = fitted_imbalance(imbalance_lines().values())

    by_model, points = left_out(fit, runs, lambda run: run.model)
    by_source, _ = left_out(fit, runs, lambda run: run.source)
    by_model = {run: by_model[run] for run in runs}
    kinds = figures.checked(by_model, by_source, [run for run in runs if run.source not in UNLIKE_ANY_PLAN])
    with under(data):
        sweep = {run: run.predicted() for run in settled(runs_file("sweep-h100"))}

    FITTED.write_text(json.dumps(rounded(data | {"checked": kinds}), indent=1) + "\n")
    gated = {run.model for run in runs if any(belongs(run) for _, belongs in figures.TARGETS.values())}
    folds = {model: fit.values(points[model]).tolist() for model in sorted(gated)}
    write_data(LEFT_OUT, folds, "For each model, the values of `constants_to_fit` that the other models' runs give.")
    write_constants(data, curves)
    write_errors(fit, by_model, by_source, kinds, sweep)


if __name__ == "__main__":
    main(*sys.argv[1:])
