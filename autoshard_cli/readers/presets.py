"""Device presets. Each `topology` has the keys of a topology file.

data/fitted.json adds the constants that were fitted to measurements: a preset takes those of its own name, or of the
relatives that `kernels_of` and `links_of` name.

Speeds are dense peaks that accumulate in float32; float32 is without tensor cores. A GPU's memory is the total that
its runtime reports, which is less than the figure it is sold by. Link bandwidths are per device and one way, half of
what vendors quote. The network between nodes is that of a common cluster. Latencies that were not fitted are
Calculon's, for one collective on A100 and H100 clusters. Where sources disagree, the lower figure is taken.
"""

from typing import Any

Entry = dict[str, Any]


def _node(bandwidth: str, size: int = 8, name: str = "node") -> Entry:
    return {"name": name, "size": size, "bandwidth": bandwidth, "latency": "10 us"}


def _network(bandwidth: str) -> Entry:
    return {"name": "cluster", "size": "auto", "bandwidth": bandwidth, "latency": "20 us"}


def _torus(size: int, bandwidth: str) -> Entry:
    """An axis has the bandwidth of one link, or of two in a slice that wraps around.

    The latency is 1 us a hop over half of a ring of 16.
    """
    return {"name": "slice", "size": size, "bandwidth": bandwidth, "latency": "8 us", "per_axis": True}


SOURCES = {
    "ml-engineering": "github.com/stas00/ml-engineering@744d01e (compute/accelerator and network)",
    "llm-analysis": "github.com/cli99/llm-analysis@d841e40 (gpu_configs)",
    "autoparallel": "github.com/meta-pytorch/autoparallel@a54c252 (cost_models)",
    "calculon": "github.com/calculon-ai/calculon@caa4b11 (systems)",
    "torchtitan": "github.com/pytorch/torchtitan@b5bcd76c6 (benchmarks)",
    "scaling-book": "github.com/jax-ml/scaling-book@0819a7d (tpus.md)",
    "jax": "github.com/jax-ml/jax (jax/_src/pallas/mosaic/tpu_info.py)",
    "aiconfigurator": "github.com/ai-dynamo/aiconfigurator (src/aiconfigurator/systems)",
    "lightning": "github.com/Lightning-AI/pytorch-lightning@0099032 (fabric/utilities/throughput.py)",
    "llm-roofline": "github.com/feifeibear/LLMRoofline (hardware_dict.py)",
    "mfu-tables": "the tables of peaks by which public training code computes MFU",
    "runtime": "the total capacity in PyTorch's out-of-memory messages, as users have published them",
    "ascend-notes": (
        "github.com/ArthurChiao/arthurchiao.github.io@1127364 (_posts/2023-09-16-gpu-advanced-notes-2-zh.md)"
    ),
    "ascend-pages": (
        "boardor.com/blog/huawei-ascend-910b-outperforms-h20-910c-approaches-h100, "
        "jishuzhan.net/article/1872432607539499010"
    ),
}

_PCIE_4 = _node("31 GB/s")
_PCIE_5 = _node("63 GB/s")
_NVLINK_3 = _node("300 GB/s")
_NVLINK_4 = _node("450 GB/s")
_NVLINK_5 = _node("900 GB/s")
_NVL72 = _node("900 GB/s", size=72, name="rack")
_XGMI = _node("448 GB/s")
_ETHERNET = _network("12.5 Gb/s")
_200_GIGABIT = _network("25 GB/s")
_400_GIGABIT = _network("50 GB/s")
_800_GIGABIT = _network("100 GB/s")
# Between slices of TPUs, a host's 25 GB/s is shared by its devices.
_FOUR_A_HOST = _network("6.25 GB/s")
_EIGHT_A_HOST = _network("3.125 GB/s")

_A100: Entry = {
    "platform": "nvidia",
    "memory": "79.15 GiB",
    "memory_bandwidth": "2039 GB/s",
    "host_bandwidth": "31 GB/s",
    "flops": {"bfloat16": "312 TFLOP/s", "float16": "312 TFLOP/s", "float32": "19.5 TFLOP/s"},
}
_H100: Entry = {
    "platform": "nvidia",
    "memory": "79.2 GiB",
    "memory_bandwidth": "3350 GB/s",
    "host_bandwidth": "63 GB/s",
    "flops": {"float8": "1979 TFLOP/s", "bfloat16": "989 TFLOP/s", "float16": "989 TFLOP/s", "float32": "67 TFLOP/s"},
}
_B200: Entry = {
    "platform": "nvidia",
    "memory": "178.35 GiB",
    "memory_bandwidth": "8000 GB/s",
    "host_bandwidth": "63 GB/s",
    "flops": {"float8": "4500 TFLOP/s", "bfloat16": "2250 TFLOP/s", "float16": "2250 TFLOP/s", "float32": "80 TFLOP/s"},
}
_GB200: Entry = {
    "platform": "nvidia",
    "memory": "184.3 GiB",
    "memory_bandwidth": "8000 GB/s",
    "host_bandwidth": "225 GB/s",
    "flops": {"float8": "5000 TFLOP/s", "bfloat16": "2500 TFLOP/s", "float16": "2500 TFLOP/s", "float32": "80 TFLOP/s"},
}
_MI300X: Entry = {
    "platform": "amd",
    "memory": "192 GiB",
    "memory_bandwidth": "5300 GB/s",
    "host_bandwidth": "63 GB/s",
    "flops": {
        "float8": "2610 TFLOP/s",
        "bfloat16": "1307 TFLOP/s",
        "float16": "1307 TFLOP/s",
        "float32": "163.4 TFLOP/s",
    },
}

PRESETS: dict[str, Entry] = {
    "v100-sxm2": {
        "sources": ["autoparallel", "llm-analysis", "ml-engineering", "calculon", "runtime"],
        "kernels_of": "a100-sxm-80gb",
        "links_of": "a100-sxm-80gb",
        "topology": {
            "device": {
                "platform": "nvidia",
                "memory": "31.7 GiB",
                "memory_bandwidth": "900 GB/s",
                "host_bandwidth": "15.7 GB/s",
                "flops": {"float16": "125 TFLOP/s", "float32": "15.7 TFLOP/s"},
            },
            "levels": [_node("150 GB/s")],
        },
    },
    "a100-sxm-80gb": {
        "sources": ["llm-analysis", "ml-engineering", "calculon", "runtime"],
        "topology": {"device": _A100, "levels": [_NVLINK_3, _200_GIGABIT]},
    },
    "a100-sxm-40gb": {
        "sources": ["llm-analysis", "ml-engineering", "calculon", "runtime"],
        "kernels_of": "a100-sxm-80gb",
        "links_of": "a100-sxm-80gb",
        "topology": {
            "device": _A100 | {"memory": "39.49 GiB", "memory_bandwidth": "1555 GB/s"},
            "levels": [_NVLINK_3, _200_GIGABIT],
        },
    },
    "a100-pcie-80gb": {
        "sources": ["ml-engineering", "runtime"],
        "kernels_of": "a100-sxm-80gb",
        "topology": {"device": _A100 | {"memory_bandwidth": "1935 GB/s"}, "levels": [_PCIE_4, _200_GIGABIT]},
    },
    "a100-pcie-40gb": {
        "sources": ["llm-analysis", "ml-engineering", "runtime"],
        "kernels_of": "a100-sxm-80gb",
        "topology": {
            "device": _A100 | {"memory": "39.49 GiB", "memory_bandwidth": "1555 GB/s"},
            "levels": [_PCIE_4, _200_GIGABIT],
        },
    },
    "a10g": {
        "sources": ["mfu-tables", "lightning", "runtime"],
        "note": "125 TFLOP/s is also given, which is the A10's. The network, 100 Gb/s a node, is assumed.",
        "kernels_of": "a100-sxm-80gb",
        "topology": {
            "device": {
                "platform": "nvidia",
                "memory": "21.98 GiB",
                "memory_bandwidth": "600 GB/s",
                "host_bandwidth": "31 GB/s",
                "flops": {"bfloat16": "70 TFLOP/s", "float16": "70 TFLOP/s", "float32": "31.2 TFLOP/s"},
            },
            "levels": [_PCIE_4, _ETHERNET],
        },
    },
    "l40s": {
        "sources": ["ml-engineering", "aiconfigurator", "runtime"],
        "kernels_of": "h100-sxm",  # both are held back by their power limit
        "topology": {
            "device": {
                "platform": "nvidia",
                "memory": "44.39 GiB",
                "memory_bandwidth": "864 GB/s",
                "host_bandwidth": "31 GB/s",
                "flops": {
                    "float8": "733 TFLOP/s",
                    "bfloat16": "362 TFLOP/s",
                    "float16": "362 TFLOP/s",
                    "float32": "91.6 TFLOP/s",
                },
            },
            "levels": [_PCIE_4, _200_GIGABIT],
        },
    },
    "rtx-4090": {
        "sources": ["mfu-tables", "lightning", "llm-roofline", "runtime"],
        "note": (
            "Twice these speeds are also given, for sums kept in 16 bits. The network, 100 Gb/s a node, is assumed."
        ),
        "kernels_of": "a100-sxm-80gb",
        "topology": {
            "device": {
                "platform": "nvidia",
                "memory": "23.52 GiB",
                "memory_bandwidth": "1008 GB/s",
                "host_bandwidth": "31 GB/s",
                "flops": {
                    "float8": "330 TFLOP/s",
                    "bfloat16": "165 TFLOP/s",
                    "float16": "165 TFLOP/s",
                    "float32": "82.6 TFLOP/s",
                },
            },
            "levels": [_PCIE_4, _ETHERNET],
        },
    },
    "rtx-5090": {
        "sources": ["mfu-tables", "aiconfigurator", "runtime"],
        "note": (
            "Twice these speeds are also given, for sums kept in 16 bits. The network, 100 Gb/s a node, is assumed."
        ),
        "kernels_of": "a100-sxm-80gb",
        "topology": {
            "device": {
                "platform": "nvidia",
                "memory": "31.36 GiB",
                "memory_bandwidth": "1792 GB/s",
                "host_bandwidth": "63 GB/s",
                "flops": {
                    "float8": "419 TFLOP/s",
                    "bfloat16": "209.5 TFLOP/s",
                    "float16": "209.5 TFLOP/s",
                    "float32": "104.8 TFLOP/s",
                },
            },
            "levels": [_PCIE_5, _ETHERNET],
        },
    },
    "h100-sxm": {
        "sources": ["ml-engineering", "calculon", "runtime"],
        "topology": {"device": _H100, "levels": [_NVLINK_4, _400_GIGABIT]},
    },
    "h100-pcie": {
        "sources": ["ml-engineering", "lightning", "runtime"],
        "kernels_of": "h100-sxm",
        "topology": {
            "device": {
                **_H100,
                "memory_bandwidth": "2000 GB/s",
                "flops": {
                    "float8": "1513 TFLOP/s",
                    "bfloat16": "756 TFLOP/s",
                    "float16": "756 TFLOP/s",
                    "float32": "51 TFLOP/s",
                },
            },
            "levels": [_PCIE_5, _200_GIGABIT],
        },
    },
    "h800-sxm": {
        "sources": ["aiconfigurator", "llm-roofline", "runtime"],
        "kernels_of": "h100-sxm",
        "links_of": "h100-sxm",
        "topology": {"device": _H100, "levels": [_node("200 GB/s"), _400_GIGABIT]},
    },
    "h20": {
        "sources": ["aiconfigurator", "llm-roofline", "runtime"],
        "note": "The part with 96 GB; there is also one with 141.",
        "kernels_of": "a100-sxm-80gb",  # neither is held back by its power limit
        "links_of": "h100-sxm",
        "topology": {
            "device": {
                **_H100,
                "memory": "95 GiB",
                "memory_bandwidth": "4000 GB/s",
                "flops": {
                    "float8": "294 TFLOP/s",
                    "bfloat16": "148 TFLOP/s",
                    "float16": "148 TFLOP/s",
                    "float32": "44 TFLOP/s",
                },
            },
            "levels": [_NVLINK_4, _200_GIGABIT],
        },
    },
    "h200-sxm": {
        "sources": ["ml-engineering", "torchtitan", "calculon", "runtime"],
        "topology": {
            "device": _H100 | {"memory": "139.8 GiB", "memory_bandwidth": "4800 GB/s"},
            "levels": [_NVLINK_4, _400_GIGABIT],
        },
    },
    "gh200": {
        "sources": ["ml-engineering", "llm-roofline", "runtime"],
        "note": "The part with 96 GB; there is also one with 141. A node of four, linked in pairs, is assumed.",
        "devices": 4,
        "kernels_of": "h200-sxm",
        "topology": {
            "device": _H100 | {"memory": "95 GiB", "memory_bandwidth": "4000 GB/s", "host_bandwidth": "450 GB/s"},
            "levels": [_node("450 GB/s", size=4), _200_GIGABIT],
            "tuning": {"direct_links": True},
        },
    },
    "b200-sxm": {
        "sources": ["ml-engineering", "calculon", "runtime"],
        "topology": {"device": _B200, "levels": [_NVLINK_5, _400_GIGABIT]},
    },
    "b300-sxm": {
        "sources": ["ml-engineering", "aiconfigurator"],
        "note": "288 GB and 8,000 GB/s are also given. The memory is what nvidia-smi reports, less 1 GiB.",
        "kernels_of": "b200-sxm",
        "links_of": "b200-sxm",
        "topology": {
            "device": _B200 | {"memory": "267.6 GiB", "memory_bandwidth": "7750 GB/s"},
            "levels": [_NVLINK_5, _800_GIGABIT],
        },
    },
    "gb200-nvl72": {
        "sources": ["ml-engineering", "aiconfigurator", "runtime"],
        "note": (
            "Between racks, 200 and 800 Gb/s are also given; this is the ConnectX-7's rate. Two GPUs share the host's "
            "link."
        ),
        "devices": 72,
        "topology": {"device": _GB200, "levels": [_NVL72, _400_GIGABIT]},
    },
    "gb300-nvl72": {
        "sources": ["ml-engineering", "aiconfigurator"],
        "note": "The memory is what nvidia-smi reports, less 1 GiB. Between racks, the ConnectX-8's rate.",
        "devices": 72,
        "kernels_of": "gb200-nvl72",
        "links_of": "gb200-nvl72",
        "topology": {"device": _GB200 | {"memory": "276.5 GiB"}, "levels": [_NVL72, _800_GIGABIT]},
    },
    # No run on an AMD device was fitted. The products' efficiency is that of ml-engineering's best single one, times
    # 0.8: an H100 sustains a little more of its own best.
    "mi300x": {
        "sources": ["ml-engineering", "calculon"],
        "kernels_of": "h100-sxm",
        "topology": {"device": _MI300X, "levels": [_XGMI], "tuning": {"matmul_efficiency": 0.41, "direct_links": True}},
    },
    "mi325x": {
        "sources": ["ml-engineering"],
        "note": "The network, one Pollara 400 adapter a device, is assumed.",
        "kernels_of": "h100-sxm",
        "topology": {
            "device": _MI300X | {"memory": "256 GiB", "memory_bandwidth": "6000 GB/s"},
            "levels": [_XGMI, _400_GIGABIT],
            "tuning": {"matmul_efficiency": 0.48, "direct_links": True},
        },
    },
    "mi355x": {
        "sources": ["ml-engineering"],
        "note": "The network, one Pollara 400 adapter a device, is assumed.",
        "kernels_of": "h100-sxm",
        "topology": {
            "device": {
                **_MI300X,
                "memory": "288 GiB",
                "memory_bandwidth": "8000 GB/s",
                "flops": {
                    "float8": "5000 TFLOP/s",
                    "bfloat16": "2500 TFLOP/s",
                    "float16": "2500 TFLOP/s",
                    "float32": "157.3 TFLOP/s",
                },
            },
            "levels": [_node("535.5 GB/s"), _400_GIGABIT],
            "tuning": {"matmul_efficiency": 0.5, "direct_links": True},
        },
    },
    "tpu-v4": {
        "sources": ["scaling-book", "ml-engineering"],
        "devices": 64,
        "wraps_at": 64,
        "topology": {
            "device": {
                "platform": "tpu",
                "memory": "32 GiB",
                "memory_bandwidth": "1200 GB/s",
                "host_bandwidth": "15 GB/s",
                "flops": {"bfloat16": "275 TFLOP/s"},
            },
            "levels": [_torus(4096, "45 GB/s"), _FOUR_A_HOST],
            "tuning": {"torus_axes": 3, "usable_memory": 0.96},
        },
    },
    "tpu-v5e": {
        "sources": ["scaling-book", "ml-engineering"],
        "wraps_at": 256,
        "topology": {
            "device": {
                "platform": "tpu",
                "memory": "16 GiB",
                "memory_bandwidth": "820 GB/s",
                "host_bandwidth": "15 GB/s",
                "flops": {"bfloat16": "197 TFLOP/s"},
            },
            "levels": [_torus(256, "45 GB/s"), _EIGHT_A_HOST],
            "tuning": {"torus_axes": 2, "usable_memory": 0.96},
        },
    },
    "tpu-v5p": {
        "sources": ["scaling-book", "ml-engineering"],
        "devices": 64,
        "wraps_at": 64,
        "topology": {
            "device": {
                "platform": "tpu",
                "memory": "95 GiB",
                "memory_bandwidth": "2760 GB/s",
                "host_bandwidth": "15 GB/s",
                "flops": {"bfloat16": "459 TFLOP/s"},
            },
            "levels": [_torus(8960, "90 GB/s"), _FOUR_A_HOST],
            "tuning": {"torus_axes": 3, "usable_memory": 0.96},
        },
    },
    "tpu-v6e": {
        "sources": ["scaling-book", "ml-engineering", "jax"],
        "note": "920 TFLOP/s and 1,640 GB/s are also given.",
        "wraps_at": 256,
        "kernels_of": "tpu-v5e",
        "topology": {
            "device": {
                "platform": "tpu",
                "memory": "32 GiB",
                "memory_bandwidth": "1600 GB/s",
                "host_bandwidth": "32 GB/s",
                "flops": {"float8": "918 TFLOP/s", "bfloat16": "918 TFLOP/s"},
            },
            "levels": [_torus(256, "90 GB/s"), _EIGHT_A_HOST],
            "tuning": {"torus_axes": 2, "usable_memory": 0.96},
        },
    },
    "tpu-v7": {
        "sources": ["ml-engineering", "jax"],
        "note": "A device is a chip, which JAX shows as two. The host's links and the largest slice are assumed.",
        "devices": 64,
        "wraps_at": 64,
        "kernels_of": "tpu-v5p",
        "topology": {
            "device": {
                "platform": "tpu",
                "memory": "206 GB",
                "memory_bandwidth": "7400 GB/s",
                "host_bandwidth": "32 GB/s",
                "flops": {"float8": "4600 TFLOP/s", "bfloat16": "2307 TFLOP/s"},
            },
            "levels": [_torus(9216, "100 GB/s"), _FOUR_A_HOST],
            "tuning": {"torus_axes": 3, "usable_memory": 0.96},
        },
    },
    "ascend-910b": {
        "sources": ["ascend-notes", "ascend-pages", "runtime"],
        "note": (
            "No datasheet is public. These are the lowest figures for the variants with 64 GB, which are given up to "
            "400 TFLOP/s and 1,600 GB/s; lower ones still are given for no stated variant. The links' 392 GB/s is taken"
            " to be both ways, and float32 to run at a quarter of the speed."
        ),
        "topology": {
            "device": {
                "platform": "ascend",
                "memory": "60.96 GiB",
                "memory_bandwidth": "1200 GB/s",
                "host_bandwidth": "31 GB/s",
                "flops": {"bfloat16": "295 TFLOP/s", "float16": "295 TFLOP/s", "float32": "74 TFLOP/s"},
            },
            "levels": [_node("196 GB/s"), _200_GIGABIT],
            "tuning": {"direct_links": True},
        },
    },
}

LEFT_OUT = {
    "h100-hbm2e-96gb": "its peak speed and its NVLink bandwidth are not published",
    "ascend-910": "no figure was found for its memory or its memory bandwidth",
}
