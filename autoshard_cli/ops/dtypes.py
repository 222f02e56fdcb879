"""Element types, under their canonical names."""

import re
from collections.abc import Iterable

from autoshard_cli.errors import InputError, did_you_mean

FLOAT_WIDTHS = {"float8": 1, "bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
WIDTHS = FLOAT_WIDTHS | {"bool": 1, "int8": 1, "uint8": 1, "int16": 2, "int32": 4, "int64": 8}

SHORT_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}  # as Megatron-LM and DeepSpeed spell them

_SPELLINGS = {name: name for name in WIDTHS} | {
    "fp8": "float8", "bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16", "fp32": "float32",
    "f32": "float32", "float": "float32", "fp64": "float64", "f64": "float64", "double": "float64", "int": "int32",
    "long": "int64", "boolean": "bool", "bool_": "bool",
}  # fmt: skip


def parse_dtype(text: str) -> str:
    spelling = re.sub(r"^(torch|mindspore|ms|mstype)\.", "", text.strip().lower())
    if spelling not in _SPELLINGS:
        raise InputError(f"unknown dtype {text!r}", did_you_mean(spelling, WIDTHS) or f"Use {', '.join(WIDTHS)}.")
    return _SPELLINGS[spelling]


def is_float(dtype: str) -> bool:
    return dtype in FLOAT_WIDTHS


def widest(dtypes: Iterable[str]) -> str:
    """The type of a result: floats win over integers, and integers over booleans."""
    return max(dtypes, key=lambda dtype: (is_float(dtype), dtype != "bool", WIDTHS[dtype]))


def parse_float_dtype(text: str) -> str:
    if not is_float(dtype := parse_dtype(text)):
        raise InputError(f"dtype {text!r} is not a float type", f"Use {', '.join(FLOAT_WIDTHS)}.")
    return dtype
