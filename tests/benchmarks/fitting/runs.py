"""Every measured run in tests/data/runs, in one form."""

import json
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import yaml
from msgspec.structs import replace

from autoshard_cli import api
from autoshard_cli.api.arguments import read_arguments
from autoshard_cli.calibration.runs_file import read_runs
from autoshard_cli.plan.options import Options
from autoshard_cli.planner.replay import Replay
from autoshard_cli.readers.topology_file import read_topology

DATA = Path(__file__).parents[2] / "data" / "runs"
RUNS_FILES = ("nemo-dense", "nemo-moe", "bridge-dense", "bridge-moe", "maxtext-tpu", "finetune-a100")
UNFUSED = {"megatron-2021-table1", "megatron-2021-table2", "korthikanti-2022-table5", "mt-nlg-530b", "alpa-2022"}
RECOMPUTE = {"attention-core": "selective"}
DEGREES = ("dp", "tp", "pp", "cp", "ep")


@dataclass(eq=False)
class Run:
    source: str
    model: str  # runs of one model are left out together, whatever their source and however many layers they kept
    file: Path | str  # or the text of a config
    dims: dict
    topology: str
    devices: int
    options: Options
    seconds: float
    note: str = ""
    replay: Replay | None = field(default=None, repr=False)

    @property
    def family(self):
        return self.source, self.model, self.topology, self.options.precision or "bf16-mixed"

    @property
    def label(self):
        options = self.options
        named = {key: getattr(options, key) for key in ("microbatch", "recompute", "lora", "quantize")}
        named |= {key: self.dims[key] for key in ("batch", "seq")}
        words = [self.model, self.topology, options.recipe, options.precision]
        return " ".join([*map(str, filter(None, words)), *(f"{key}={each}" for key, each in named.items() if each)])

    def cluster(self):
        own_file = DATA / f"{self.topology}.yaml"
        if own_file.exists():  # a variant of the H100
            return replace(read_topology(str(own_file), self.devices), tuning=read_topology("h100-sxm", 8).tuning)
        return read_topology(self.topology, self.devices)

    def settle(self):
        """What a source leaves unsaid is left to the planner. A memory limit would make it recompute what the run
        may have offloaded, so there is one only where the microbatch is open."""
        if self.replay is None:
            cluster = self.cluster()
            memory = "none" if self.options.microbatch else cluster.device.memory
            options = self.options.model_copy(update={"memory": memory})
            self.replay = Replay(_graph(self.file, tuple(self.dims.items())), cluster, options)
        return self.replay

    def predicted(self):
        return self.settle().step_seconds(self.cluster())


@cache
def _graph(file, dims):
    if isinstance(file, Path):
        return api.load(file, dims=dict(dims))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(file)
        return api.load(folder, dims=dict(dims))


def model_name(name):
    """Without the marks of a minor version or of a cut in depth."""
    name = name.replace("llama31", "llama3").removesuffix("-layers")
    stem, _, last = name.rpartition("-")
    return stem if last.removesuffix("l").isdigit() else name


def runs_file(source):
    for row in read_runs(DATA / f"{source}.csv"):
        given = row.arguments
        place = given.topology, given.devices[0]
        yield Run(
            source, model_name(row.model.stem), row.model, given.dim, *place, given.options, row.step_seconds, row.note
        )


def published(*names):
    files = [yaml.safe_load((DATA / f"{name}.yaml").read_text()) for name in names]
    models = {name: sizes for file in files for name, sizes in file["models"].items()}
    for source in (source for file in files for source in file["sources"]):
        for row in (source["defaults"] | row for row in source["runs"]):
            if _is_described(row, models[row["model"]]):
                yield _published_run(source["id"], row, models[row["model"]])


def _is_described(row, sizes):
    return (
        row.get("derived", {}).get("script_matches_table", True)
        and row["recompute"] not in ("partial", "per-op")  # policies that no plan has
        and (sizes["vocab"] or sizes["mlp"] == "plain")
    )


def _published_run(source, row, sizes):
    dims, own = {"batch": row["global_batch"], "seq": row["seq"]}, row.get("other", {})
    if source in UNFUSED:
        file = DATA / "unfused-gpt.yaml"
        dims |= {name: sizes[name] for name in ("layers", "hidden", "heads", "vocab") if sizes[name]}
    else:
        file = json.dumps(_config(sizes, row["seq"]))
    degrees = {name: row[name] for name in DEGREES if row.get(name, 1) > 1}
    if "tp" in degrees and not row.get("sequence_parallel", True):
        degrees["sp"] = 0
    if "experts" in sizes and "tp" in degrees:
        degrees["etp"] = degrees["tp"]
    switches = {"tp_overlap": bool(row.get("tp_overlap") or own.get("use-mc2")) and "sp" not in degrees}
    if source.startswith("simumax") and "cp" in degrees:
        switches["context"] = "heads"
    if "num-layer-list" in own:
        switches["stage_layers"] = own["num-layer-list"]
    target = "megatron"
    if source.startswith("mpt"):
        target = "torch"
    elif source.startswith("torchtitan"):
        target, switches["compile"] = "torchtitan", row["compiled"]
    elif source in ("mt-nlg-530b", "alpa-2022"):
        target = "any"
    options = {
        "target": target,
        "recipe": ",".join(f"{name}={count}" for name, count in degrees.items()),
        "precision": "fp8-mixed" if row.get("dtype") == "fp8" else None,
        "zero": row.get("zero"),
        "microbatch": row.get("microbatch"),
        "interleave": row.get("interleave", 1),
        "recompute": RECOMPUTE.get(row["recompute"], row["recompute"]),
        "set": switches,
    }
    given = read_arguments({name: value for name, value in options.items() if value is not None}).options
    seconds = row["measured"].get("step_s") or row["derived"]["step_s"]
    return Run(source, model_name(row["model"]), file, dims, row["device"], row["gpus"], given, seconds)


def _config(sizes, seq):
    config = {
        "vocab_size": sizes["vocab"],
        "hidden_size": sizes["hidden"],
        "num_hidden_layers": sizes["layers"],
        "num_attention_heads": sizes["heads"],
        "max_position_embeddings": seq,
        "tie_word_embeddings": sizes.get("tied_embeddings", True),
    }
    if sizes["mlp"] == "plain":
        return config | {
            "model_type": "gpt2",
            "n_inner": sizes["ffn"],
            "resid_pdrop": 0,
            "embd_pdrop": 0,
            "attn_pdrop": 0,
        }
    config |= {"intermediate_size": sizes.get("ffn"), "num_key_value_heads": sizes.get("kv_heads", sizes["heads"])}
    if latent := sizes.get("mla"):
        return (
            config
            | {
                "model_type": "deepseek_v2",
                "tie_word_embeddings": False,
                "first_k_dense_replace": sizes["dense_layers"],
                "n_routed_experts": sizes["experts"],
                "num_experts_per_tok": sizes["top_k"],
                "moe_intermediate_size": sizes["expert_ffn"],
                "n_shared_experts": sizes["shared_expert_ffn"] // sizes["expert_ffn"],
                "qk_nope_head_dim": latent["qk_head_dim"],
                "qk_rope_head_dim": latent["qk_pos_emb_head_dim"],
            }
            | {key: latent[key] for key in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
        )
    if "experts" in sizes:
        routed = {"num_local_experts": sizes["experts"], "num_experts_per_tok": sizes["top_k"]}
        return config | routed | {"model_type": "mixtral", "intermediate_size": sizes["expert_ffn"]}
    return config | {"model_type": "llama"}


def measured_runs():
    return [
        *(run for source in RUNS_FILES for run in runs_file(source)),
        *published("published", "more"),
        *published("ascend-mindspeed"),
    ]
