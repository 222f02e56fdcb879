"""Compare predicted peak memory with what Megatron-LM's allocator recorded.

    python -m tests.benchmarks.megatron_memory

The table is Markdown. The exit status is 1 if the runs that did not shape the model miss the target.
"""

import csv
import json
import sys
import tempfile
from math import log2
from pathlib import Path
from statistics import mean

import yaml

from autoshard_cli import api
from autoshard_cli.graph.architecture import Architecture, Attention, Experts, Layer, Mlp, Rope, Router
from autoshard_cli.graph.builder import GraphBuilder
from autoshard_cli.models.experts import routing_block
from autoshard_cli.models.transformer import build, top_scope
from autoshard_cli.readers.topology_file import fitted
from tests.benchmarks.fitting.steps import under

DATA = Path(__file__).parents[1] / "data" / "runs"
TARGET = 0.03
GIB = 2**30
ACTIVATIONS = {"gelu": "gelu", "relu2": "relu2", "swiglu": "silu"}


def imbalance_of(value):
    groups = fitted().frameworks
    return under({"frameworks": groups | {"layers": groups["layers"] | {"routing_imbalance": value}}})


def ci_rows():
    with (DATA / "megatron-memory.csv").open() as file:
        return [{key: yaml.safe_load(text) for key, text in row.items()} for row in csv.DictReader(file)]


def ci_graph(row):
    """Without biases, which are a thousandth of the parameters."""
    rope, dims = Rope() if row["rope"] else None, {"batch": row["global_batch"], "seq": row["seq"]}
    attention = Attention(
        heads=row["heads"], kv_heads=row["kv_heads"], head_dim=row["hidden"] // row["heads"], rope=rope
    )
    mlp = Mlp(width=row["ffn"], activation=ACTIVATIONS[row["mlp"]], gated=row["mlp"] == "swiglu")
    if row["experts"]:
        mlp = Experts(count=row["experts"], top_k=row["top_k"], expert=mlp, router=Router(normalized=True))
        dims |= {"routing_block": routing_block(row["seq"], mlp.count, mlp.top_k, 100), "capacity_percent": 100}
    model = Architecture(
        model_type="", text_model_type="", class_name="", layers_path="model.layers", vocab=row["vocab"],
        hidden=row["hidden"], layers=(Layer(mixer=attention, mlp=mlp, dropout=row["dropout"]),) * row["layers"],
        max_positions=row["seq"], learned_positions=not rope, embedding_dropout=row["dropout"], tied=bool(row["tied"]),
    )  # fmt: skip
    return build(model, top_scope(model, GraphBuilder(row["case"], "bfloat16"), dims))


def last_stage(row, graph, devices):
    """Its bytes by kind. The CI reports the last rank alone."""
    dp, chunks = devices // (row["tp"] * row["pp"] * row["cp"]), row["layers"] // row["pp"]
    interleave = chunks // (row["layers_per_chunk"] or chunks)
    recipe = ",".join(f"{name}={row[name]}" for name in ("tp", "pp", "cp", "ep", "etp", "sp"))
    each = [row["layers"] // (row["pp"] * interleave)] * (row["pp"] * interleave)
    plan = api.plan(
        graph, devices=devices, target="megatron", memory="none", interleave=interleave,
        recipe=f"dp={dp},{recipe}",
        set={"fused_loss": bool(row["fused_loss"]), "stage_layers": each},
        **{name: row[name] for name in ("zero", "microbatch", "recompute")},
    )  # fmt: skip
    return plan.cost.stages[-1].memory


def ci_memory(row):
    """Where the device count is not public, it is the power of two that best explains the memory between steps."""
    graph = ci_graph(row)
    if row["gpus"]:
        return last_stage(row, graph, row["gpus"])
    least = row["pp"] * max(row["tp"], row["ep"] * row["etp"])
    memory = last_stage(row, graph, least)
    optimizer = row["between_steps_gib"] * GIB - memory["weights"] - memory["gradients"]
    return last_stage(row, graph, least * 2 ** max(round(log2(memory["optimizer"] / optimizer)), 0))


def simumax_runs():
    """One row for each layout: the others differ only in their batch."""
    files = [yaml.safe_load((DATA / name).read_text()) for name in ("published.yaml", "more.yaml")]
    models, found = {name: sizes for file in files for name, sizes in file["models"].items()}, {}
    for source in (source for file in files for source in file["sources"] if source["id"].startswith("simumax")):
        for run in (source["defaults"] | run for run in source["runs"]):
            recipe = ",".join(f"{name}={run[name]}" for name in ("dp", "tp", "pp", "cp", "ep") if name in run)
            found.setdefault(
                f"{run['model']} {recipe} seq={run['seq']}", run | {"recipe": recipe} | models[run["model"]]
            )
    return found


def simumax_config(run):
    config = {
        "model_type": "llama", "vocab_size": run["vocab"], "hidden_size": run["hidden"],
        "intermediate_size": run["ffn"], "num_hidden_layers": run["layers"], "num_attention_heads": run["heads"],
        "num_key_value_heads": run.get("kv_heads", run["heads"]),
    }  # fmt: skip
    if "mla" not in run:
        return config
    return config | {
        "model_type": "deepseek_v2", "first_k_dense_replace": run["dense_layers"], "n_routed_experts": run["experts"],
        "num_experts_per_tok": run["top_k"], "moe_intermediate_size": run["expert_ffn"],
        "n_shared_experts": run["shared_expert_ffn"] // run["expert_ffn"],
    }  # fmt: skip


def simumax_peak(run):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(simumax_config(run)))
        graph = api.load(folder, dims={"batch": run["global_batch"], "seq": run["seq"]})
    stages = run.get("pp", 1)
    settings = {"stage_layers": [run["layers"] // stages] * stages} | ({"context": "heads"} if "cp" in run else {})
    given = {name: run[name] for name in ("recipe", "zero", "microbatch", "interleave", "recompute")}
    with imbalance_of(0):  # its script pads every expert to a capacity factor of 1
        plan = api.plan(
            graph, devices=run["gpus"], topology=run["device"], target="megatron", memory="none", set=settings, **given
        )
    return plan.cost.memory_bytes


def imbalance_lines():
    """Each run with experts: its error under balanced routing, and what one unit of `routing_imbalance` adds."""

    def error(row, imbalance):
        with imbalance_of(imbalance):
            return sum(ci_memory(row).values()) / GIB / row["peak_gib"] - 1

    return {row["case"]: (error(row, 0), error(row, 1) - error(row, 0)) for row in ci_rows() if row["experts"]}


def fitted_imbalance(lines):
    """By least squares."""
    return -sum(error * slope for error, slope in lines) / sum(slope**2 for _, slope in lines)


def left_out_errors():
    """Of each run with experts, under the imbalance that the other layouts give."""
    lines = imbalance_lines()
    for case, (error, slope) in lines.items():
        others = [line for other, line in lines.items() if other.removesuffix("_sm") != case.removesuffix("_sm")]
        yield error + slope * fitted_imbalance(others)


def results():
    """Each run's group and name, and its predicted and measured GiB."""
    for row in ci_rows():
        group = "CI, experts" if row["experts"] else "CI, dense" if row["hidden"] > 512 else "CI, hidden size 512"
        yield group, row["case"], sum(ci_memory(row).values()) / GIB, row["peak_gib"]
    for name, run in simumax_runs().items():
        yield "SimuMax", name, simumax_peak(run) / GIB, run["measured"]["peak_allocated_gib"]


def main():
    errors = {}
    for group, name, predicted, measured in results():
        errors.setdefault(group, []).append(predicted / measured - 1)
        print(f"{name}: {predicted:.2f} GiB, measured {measured:.2f} ({predicted / measured - 1:+.1%})", flush=True)
    errors["CI, experts, layout left out"] = list(left_out_errors())
    print("\n| Runs | Layouts | Mean absolute error | Mean error | Range |\n|---|---|---|---|---|")
    for group, each in errors.items():
        span = f"{min(each):+.1%} to {max(each):+.1%}"
        print(f"| {group} | {len(each)} | {mean(map(abs, each)):.1%} | {mean(each):+.1%} | {span} |")
    return mean(map(abs, errors["SimuMax"])) > TARGET


if __name__ == "__main__":
    sys.exit(main())
