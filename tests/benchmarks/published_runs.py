"""Replay published training runs through `--recipe`, with default tuning, and print each error.

    python tests/benchmarks/published_runs.py [SOURCE ...]

The tables are Markdown. The exit status is 1 if the current stacks miss a target. docs/cost-model.md has the method.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import yaml

from autoshard_cli import api

DATA = Path(__file__).parents[1] / "data" / "runs"
TIME_TARGET, MEMORY_TARGET = 0.10, 0.05
HELD_OUT = {"mpt-fsdp-a100-40gb", "mpt-fsdp-small"}  # first replayed after the constants were fixed
OLDER = {"megatron-2021-table1", "megatron-2021-table2", "korthikanti-2022-table5", "mt-nlg-530b", "alpa-2022"}
RECOMPUTE = {"attention-core": "selective", "per-op": "selective"}
DEGREES = ("dp", "tp", "pp", "cp", "ep")


class Result(NamedTuple):
    source: str
    label: str
    measured: float
    time_error: float
    memory_error: float | None


def published_runs():
    """Every 16-bit run, with its source's defaults and its model's sizes. No dtype stands for 16-bit."""
    files = [yaml.safe_load((DATA / name).read_text()) for name in ("published.yaml", "more.yaml")]
    models = {name: sizes for file in files for name, sizes in file["models"].items()}
    for source in (source for file in files for source in file["sources"]):
        for run in (source["defaults"] | run for run in source["runs"]):
            if run.get("dtype") != "fp8":
                yield run | {"source": source["id"], "sizes": models[run["model"]]}


def hugging_face_config(sizes, seq):
    config = {
        "vocab_size": sizes["vocab"],
        "hidden_size": sizes["hidden"],
        "num_hidden_layers": sizes["layers"],
        "num_attention_heads": sizes["heads"],
        "max_position_embeddings": seq,
        "tie_word_embeddings": sizes.get("tied_embeddings", True),
    }
    if sizes["mlp"] == "gated":
        own = {"intermediate_size": sizes["ffn"], "num_key_value_heads": sizes["kv_heads"]}
        return config | own | {"model_type": "llama"}
    return config | {"model_type": "gpt2", "n_inner": sizes["ffn"], "resid_pdrop": 0, "embd_pdrop": 0}


def two_layers_a_stage(graph):
    """Pinned, since a recipe shares out only identical layers evenly, and DeepSeek's first is unlike the others."""
    cut = next(at for at, op in enumerate(graph.ops) if op.name.startswith("rest.1."))
    return replace(graph, ops=tuple(replace(op, stage=int(at >= cut)) for at, op in enumerate(graph.ops)))


def graph_of(run):
    sizes, dims = run["sizes"], {"batch": run["global_batch"], "seq": run["seq"]}
    if run["source"] in OLDER:
        dims |= {name: sizes[name] for name in ("layers", "hidden", "heads", "vocab") if sizes[name]}
        return api.load(DATA / "unfused-gpt.yaml", dims=dims)
    if "mla" in sizes:
        graph = api.load(DATA / "deepseek-v2.yaml", dims=dims)
        return two_layers_a_stage(graph) if run.get("pp") == 2 else graph
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(hugging_face_config(sizes, run["seq"])))
        return api.load(folder, dims=dims, dtype="bf16")


def replay(run):
    """What a source leaves unsaid is left to the planner. A run that is fully described needs no memory limit."""
    recipe = ",".join(f"{name}={run[name]}" for name in DEGREES if run.get(name, 1) > 1)
    options = {name: run.get(name) for name in ("zero", "microbatch", "interleave", "recompute")}
    options["recompute"] = RECOMPUTE.get(options["recompute"], options["recompute"])
    if "interleave" not in run:
        options["interleave"] = 1
    if options["microbatch"] and options["recompute"]:
        options["memory"] = "none"
    own_file = DATA / f"{run['device']}.yaml"
    topology = own_file if own_file.exists() else run["device"]
    given = {name: value for name, value in options.items() if value is not None}
    cost = api.plan(graph_of(run), devices=run["gpus"], topology=topology, recipe=recipe, **given).cost
    seconds = run["measured"].get("step_s") or run["derived"]["step_s"]
    gib = run["measured"].get("peak_allocated_gib")
    recompute = run["recompute"] or "unstated"
    label = f"{run['model']} {recipe} batch={run['global_batch']} seq={run['seq']} recompute={recompute}"
    return Result(
        run["source"], label, seconds, cost.step_seconds / seconds - 1, gib and cost.memory_bytes / 2**30 / gib - 1
    )


def mean_error(errors):
    known = [abs(error) for error in errors if error is not None]
    return mean(known) if known else None


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def percent(share, sign=""):
    return "" if share is None else f"{share:{sign}.1%}"


def summarise(name, results):
    if results:
        times, memories = [each.time_error for each in results], [each.memory_error for each in results]
        spread = f"{percent(min(times), '+')} to {percent(max(times), '+')}"
        row(name, len(results), percent(mean_error(times)), spread, percent(mean_error(memories)))


def main(wanted):
    results = []
    row("Source", "Run", "Measured", "Time error", "Memory error")
    row(*["---"] * 5)
    for run in published_runs():
        if not wanted or run["source"] in wanted:
            results.append(found := replay(run))
            errors = percent(found.time_error, "+"), percent(found.memory_error, "+")
            row(found.source, found.label, f"{found.measured:.3g} s", *errors)

    print()
    row("Source", "Runs", "Mean time error", "Range", "Mean memory error")
    row(*["---"] * 5)
    for source in dict.fromkeys(each.source for each in results):
        summarise(source, [each for each in results if each.source == source])
    current = [each for each in results if each.source not in OLDER]
    summarise("Current stacks, fitted on", [each for each in current if each.source not in HELD_OUT])
    summarise("Current stacks, held out", [each for each in current if each.source in HELD_OUT])
    summarise("Current stacks", current)
    summarise("Older stacks, held out", [each for each in results if each.source in OLDER])
    time, memory = mean_error(each.time_error for each in current), mean_error(each.memory_error for each in current)
    return int((time or 0) > TIME_TARGET or (memory or 0) > MEMORY_TARGET)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
