"""What is asked of the tracer, and how it says no."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

PACKAGES = ("torch", "transformers")
DIMS = ("batch", "seq", "layers", "images", "capacity_percent")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "0"}

# These name code to fetch and run, or describe the checkpoint and not the model.
_IGNORED_KEYS = {
    "auto_map", "custom_pipelines", "trust_remote_code", "attn_implementation", "experts_implementation",
    "quantization_config", "dtype", "torch_dtype", "transformers_version",
}  # fmt: skip


class TraceRequest(Struct, frozen=True):
    config: dict[str, Any]
    dims: dict[str, int]
    dtype: str
    names_own_code: bool

    @classmethod
    def of(cls, config: Mapping[str, Any], dims: Mapping[str, int], dtype: str | None) -> "TraceRequest":
        """PyTorch has too few float8 operators to run a model in that type, so that trace is retyped afterwards."""
        traced = "bfloat16" if dtype in (None, "float8") else str(dtype)
        return cls(_described(config), dict(dims), traced, "auto_map" in config)


def _described(value: Any) -> Any:
    """Without the ignored keys and transformers' private ones, at any depth."""
    if isinstance(value, Mapping) and value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])  # how transformers writes what JSON lacks
    if isinstance(value, Mapping):
        return {k: _described(v) for k, v in value.items() if k not in _IGNORED_KEYS and not k.startswith("_")}
    return list(map(_described, value)) if isinstance(value, list) else value


class UntraceableError(Exception):
    """`keys` lead to the place in the config that is at fault."""

    def __init__(self, cause: str, fix: str | None = None, *keys: str) -> None:
        super().__init__(cause)
        self.cause, self.fix, self.keys = cause, fix, keys
