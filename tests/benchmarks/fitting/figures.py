"""What is said of the errors: means, ranges and regret, and the docs' tables."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from autoshard_cli.planner.confidence import EVERY_RUN, kind_of

ROOT = Path(__file__).parents[3]
_FEWEST_RUNS = 5  # of which "four in five" can be said

# The most that the mean error may be, on models left out of the fit.
TARGETS = {
    "NeMo, dense, 16 bits": (0.06, lambda run: run.source == "nemo-dense" and run.options.precision != "fp8-mixed"),
    "NeMo, dense, FP8": (0.06, lambda run: run.source == "nemo-dense" and run.options.precision == "fp8-mixed"),
    "Megatron-Bridge, dense": (0.10, lambda run: run.source == "bridge-dense"),
    "MaxText on TPUs": (0.10, lambda run: run.source == "maxtext-tpu"),
    "NeMo and Megatron-Bridge, experts": (0.15, lambda run: run.source in ("nemo-moe", "bridge-moe")),
}


def grouped(runs, key):
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def mean_error(errors, runs):
    """`errors` holds each run's predicted over measured time, less 1."""
    return float(np.mean([abs(errors[run]) for run in runs]))


def against_targets(errors):
    """Name, runs, mean error and target."""
    for name, (target, belongs) in TARGETS.items():
        runs = [run for run in errors if belongs(run)]
        yield name, len(runs), mean_error(errors, runs), target


def middle_four_fifths(errors, runs):
    """Of measured over predicted time. Runs count as they do in the fit, and a few give a wider range than many."""
    counts = Counter(run.family for run in runs)
    ratios, weights = [1 / (1 + errors[run]) for run in runs], [counts[run.family] ** -0.5 for run in runs]
    tail = max(0.0, 0.1 - 0.5 / sum(weights))
    return [float(each) for each in np.quantile(ratios, [tail, 1 - tail], weights=weights, method="inverted_cdf")]


def checked(by_model, by_source, current):
    """For the product: each kind of current run, and every run with its whole source left out."""
    kinds = grouped(current, lambda run: kind_of(run.replay.request.workload, run.options.target))
    kinds = {kind: runs for kind, runs in kinds.items() if len(runs) >= _FEWEST_RUNS}
    found = {}
    for kind, runs in {**kinds, EVERY_RUN: list(by_source)}.items():
        workloads = [run.replay.request.workload for run in runs]
        found[kind] = {
            "runs": len(runs),
            "range": middle_four_fifths(by_source if kind == EVERY_RUN else by_model, runs),
            "devices": sorted({each.topology.device.name for each in workloads}),
            "precisions": sorted({each.precision for each in workloads if each.precision}),
            "most_devices": max(run.devices for run in runs),
            "longest_sequence": max(run.dims["seq"] for run in runs),
        }
    return found


def regrets(predicted):
    """For each job of a sweep: its layouts, and how much slower the one predicted fastest ran than the best."""
    for job, runs in grouped(predicted, lambda run: run.note).items():
        yield job, len(runs), min(runs, key=predicted.get).seconds / min(run.seconds for run in runs) - 1


def stalled(runs):
    """A run that took half as long again as the same layout with a smaller microbatch, or as one with twice its
    stages, was not slowed by its layout: it was short of memory, or on a bad node. No prediction is consulted."""

    def outruns(other, run):
        own, theirs = run.options, other.options
        if (other.note, theirs.recipe.tp) != (run.note, own.recipe.tp) or run.seconds <= 1.5 * other.seconds:
            return False
        if theirs.recipe.pp == own.recipe.pp:
            return theirs.microbatch < own.microbatch
        return (theirs.recipe.pp, theirs.microbatch) == (2 * own.recipe.pp, own.microbatch)

    return [run for run in runs if any(outruns(other, run) for other in runs)]


def table(header, rows):
    return "".join("| " + " | ".join(map(str, row)) + " |\n" for row in (header, ["---"] * len(header), *rows))


def write_table(page, name, text):
    """In place of the one between a page's two comments of that name."""
    path = ROOT / page
    marked = rf"(<!-- {name} -->\n).*?(<!-- end of {name} -->)"
    written, found = re.subn(marked, lambda match: match[1] + text + match[2], path.read_text(), flags=re.DOTALL)
    assert found == 1, f"{page} has no place for {name}"
    path.write_text(written)
