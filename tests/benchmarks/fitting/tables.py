"""Fit each device's curves to aiconfigurator's tables of kernels and NCCL collectives, which were timed alone."""

import csv
import gzip
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from msgspec.structs import replace
from scipy.optimize import least_squares

from autoshard_cli.cluster.tuning import Tuning
from autoshard_cli.cost.kernels import Kernels
from autoshard_cli.cost.links import Links
from autoshard_cli.readers.topology_file import read_topology

PRESETS = {
    "a100_sxm": "a100-sxm-80gb",
    "h100_sxm": "h100-sxm",
    "h200_sxm": "h200-sxm",
    "b200_sxm": "b200-sxm",
    "gb200": "gb200-nvl72",
}
KINDS = {
    "all_gather": "AllGather",
    "reduce_scatter": "ReduceScatter",
    "all_reduce": "AllReduce",
    "alltoall": "AllToAll",
}
SAME_LINKS = dict(zip(PRESETS.values(), ("NVLink 3", "NVLink 4", "NVLink 4", "NVLink 5", "NVLink 5"), strict=True))
PUBLISHED = Path(__file__).parents[2] / "data" / "runs" / "published.yaml"
WEIGHT = 8  # of a published row: the table has each size for four kinds and two types
SHORTEST_DEPTH = 256  # no model has thinner products, and they would outnumber the rest
LARGEST_GROUP = 32  # query heads for each cached one; past this the table has a fallback kernel, 15 times slower


class Curve(NamedTuple):
    constants: dict
    rows: int
    error: float  # mean absolute, on the half of the rows that the fit did not see


def read_table(path):
    with gzip.open(path, "rt") as file:
        names, *rows = csv.reader(file)
    columns = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    return {
        name: cells.astype(float) if cells[0].replace(".", "", 1).isdigit() else cells
        for name, cells in columns.items()
    }


def where(table, keep=True, **equal):
    for name, value in equal.items():
        keep = keep & (table[name] == value)
    return {name: cells[keep] for name, cells in table.items()}


def fit_curve(table, predict, **ranges):
    """`ranges` gives each constant's lowest, first and highest value. Ratios are fitted, and outliers count less."""
    measured = table["latency_ms"] / 1e3
    seen = np.random.default_rng(0).random(len(measured)) < 0.5
    low, first, high = np.log(list(ranges.values())).T

    def ratios(point):
        return predict(table, dict(zip(ranges, np.exp(point), strict=True))) / measured

    point = least_squares(lambda x: np.log(ratios(x)[seen]), first, bounds=(low, high), loss="soft_l1", f_scale=0.1).x
    constants = {name: float(value) for name, value in zip(ranges, np.exp(point), strict=True)}
    return Curve(constants, len(measured), float(np.abs(ratios(point)[~seen] - 1).mean()))


def fit_kernels(device, gemm, prefill, decode, moe):
    """Each curve builds on those before it."""
    curves, known = {}, {}

    def add(name, table, predict, **ranges):
        def with_kernels(table, constants):
            own = {key: value for key, value in constants.items() if hasattr(Tuning, key)}
            return predict(Kernels(device, Tuning(**known | own)), table, constants)

        if len(table["latency_ms"]):
            curves[name] = fit_curve(table, with_kernels, **ranges)
            known.update({key: value for key, value in curves[name].constants.items() if hasattr(Tuning, key)})

    wide = np.minimum(gemm["n"], gemm["k"]) >= SHORTEST_DEPTH
    add(
        "products",
        where(gemm, wide, gemm_dtype="bfloat16"),
        lambda kernels, t, _: kernels.product(t["m"], t["n"], t["k"], "bfloat16"),
        matmul_efficiency=(0.1, 0.7, 1),
        memory_efficiency=(0.1, 0.8, 1),
        memory_overlap=(0.01, 0.5, 1),
        kernel_seconds=(1e-7, 4e-6, 1e-4),
        wave_elements=(1, 1e5, 1e8),
    )
    add(
        "8-bit products",
        where(gemm, wide, gemm_dtype="fp8"),
        _product_after_cast,
        float8_speed=(0.1, 0.9, 1),
        cast_bytes=(1, 5, 50),
        cast_seconds=(1e-7, 1e-5, 1e-4),
    )
    add(
        "prefill attention",
        where(prefill, prefill["isl"] >= 128, attn_dtype="bfloat16"),
        _prefill,
        attention_efficiency=(0.1, 0.7, 1),
        attention_wave_rows=(1, 1e4, 1e7),
        attention_ramp_keys=(1, 200, 1e4),
        rotation_seconds=(1e-7, 1e-5, 1e-4),
    )
    cache = decode["batch_size"] * decode["step"] * _bytes_per_key(decode)
    possible = cache / device.memory_bandwidth < decode["latency_ms"] / 1e3  # some rows beat the memory's peak
    add(
        "decode attention",
        where(decode, possible & (decode["num_heads"] <= LARGEST_GROUP * decode["num_key_value_heads"])),
        _decode,
        decode_efficiency=(0.1, 0.8, 1),
        decode_wave_bytes=(1, 500, 1e5),
        decode_seconds=(1e-7, 1e-5, 1e-4),
        decode_ramp_keys=(1, 100, 1e4),
    )
    add(
        "experts",
        where(moe, moe["kernel_source"] != "moe_torch_flow_nongated", moe_dtype="bfloat16", distribution="balanced"),
        _experts,
        expert_efficiency=(0.1, 0.8, 1),
        routing_seconds=(1e-7, 1e-5, 1e-3),
    )
    return known, curves


def _product_after_cast(kernels, t, constants):
    """The table's figure includes scaling and casting the input, which a framework does in its own way."""
    cast = constants["cast_seconds"] + constants["cast_bytes"] * t["m"] * t["k"] / kernels.bandwidth
    return cast + kernels.product(t["m"], t["n"], t["k"], "float8")


def _prefill(kernels, t, constants):
    """The table's figure includes the kernel that rotates queries and keys and fills the cache."""
    token_bytes = t["batch_size"] * t["isl"] * t["head_dim"] * 2
    moved = token_bytes * 2 * (t["num_heads"] + t["num_key_value_heads"])
    rotation = constants["rotation_seconds"] + (moved + token_bytes * 3 * t["num_key_value_heads"]) / kernels.bandwidth
    rows = t["batch_size"] * t["isl"] * t["num_heads"]
    return rotation + kernels.attention(rows, t["isl"] / 2, t["head_dim"], moved, "bfloat16")


def _bytes_per_key(t):
    return 2 * t["num_key_value_heads"] * t["head_dim"] * np.where(t["kv_cache_dtype"] == "fp8", 1, 2)


def _decode(kernels, t, _):
    return kernels.decode_attention(
        t["batch_size"], t["step"] + 1, _bytes_per_key(t), 4 * t["num_heads"] * t["head_dim"]
    )


def _experts(kernels, t, constants):
    """The table's figure is of a gated block: sorting the tokens, two products with a gate between, and the sum."""
    rows = np.maximum(t["num_tokens"] * t["topk"] / t["moe_ep_size"], 1)
    experts = np.minimum(rows, t["num_experts"] / t["moe_ep_size"])
    hidden, width = t["hidden_size"], t["inter_size"]
    up = kernels.expert_product(rows, experts, 2 * width, hidden, "bfloat16")
    down = kernels.expert_product(rows, experts, hidden, width, "bfloat16")
    moved = 2 * (rows * 3 * (hidden + width) + t["num_tokens"] * hidden)
    return constants["routing_seconds"] + up + down + moved / kernels.bandwidth


def collectives_of(preset, nccl):
    """The table stops at 512 MiB, and leaves out the host's time. Published bus bandwidths supply both."""
    sizes = nccl["message_size"] * np.where(nccl["nccl_dtype"] == "half", 2, 1)
    rows = list(zip(map(KINDS.get, nccl["op_name"]), nccl["num_gpus"], sizes, nccl["latency_ms"], strict=True))
    tabled = len(rows)
    for table in yaml.safe_load(PUBLISHED.read_text())["collectives"]:
        setup, ranks = table["setup"], table["setup"]["ranks"]
        if (
            SAME_LINKS[setup["device"]] == SAME_LINKS[preset]
            and setup["nodes"] == 1
            and setup.get("note") != "ring only"
        ):
            kind = KINDS[setup["op"].replace("-", "_")]
            sent = (2 if kind == "AllReduce" else 1) * (ranks - 1) / ranks
            rows += [(kind, ranks, size, size * sent / rate / 1e6) for size, rate in table["busbw"].items()] * WEIGHT
    columns = [*map(np.array, zip(*rows, strict=True)), np.arange(len(rows)) >= tabled]
    return dict(zip(("kind", "num_gpus", "bytes", "latency_ms", "launched"), columns, strict=True))


def fit_links(preset, nccl):
    topology, nccl = read_topology(preset, 8), collectives_of(preset, nccl)
    kinds, sizes = nccl["kind"], nccl["bytes"]

    def predict(table, constants):
        launch = constants.pop("collective_seconds") * table["launched"]
        node = replace(topology.levels[0], latency=constants.pop("latency"))
        links = Links(replace(topology, levels=(node,), tuning=Tuning(**constants)))
        seconds = np.zeros(len(sizes))
        for kind, ranks in set(zip(kinds.tolist(), table["num_gpus"].tolist(), strict=True)):
            rows = (kinds == kind) & (table["num_gpus"] == ranks)
            seconds[rows] = links.price((int(ranks),), np.array([1])).seconds(kind, sizes[rows])
        return launch + seconds

    ranges = {
        "latency": (1e-7, 1e-5, 1e-4),
        "link_efficiency": (0.1, 0.8, 1),
        "pair_efficiency": (0.1, 0.8, 1),
        "collective_seconds": (1e-7, 1e-5, 1e-4),
        "fill_share": (0.01, 1, 10),
    }
    if preset != "a100-sxm-80gb":  # its switch cannot sum
        ranges["switch_reduction"] = (0.1, 0.7, 1)
    return fit_curve(nccl, predict, **ranges)


def fit_tables(folder):
    """The constants of kernels and of links, and every curve's error, each by preset."""
    names = ("gemm", "prefill-attention", "decode-attention", "moe", "nccl")
    tables = [read_table(folder / f"{name}.csv.gz") for name in names]
    kernels, links, curves = {}, {}, {}
    for system, preset in PRESETS.items():
        *own, nccl = (where(table, system=system) for table in tables)
        kernels[preset], curves[preset] = fit_kernels(read_topology(preset, None).device, *own)
        curves[preset]["collectives"] = fit_links(preset, nccl)
        links[preset] = curves[preset]["collectives"].constants
    errors = {preset: {name: curve.error for name, curve in own.items()} for preset, own in curves.items()}
    return {"kernels": kernels, "links": links, "errors": errors}
