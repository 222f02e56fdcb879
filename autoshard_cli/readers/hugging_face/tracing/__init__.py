"""Read a config of any `model_type` by running transformers' own model on the meta device.

PyTorch runs in a process of its own, `worker.py`, and its trace is cached. This file, `request.py`,
`cache.py` and `graph.py` never import it.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from autoshard_cli.errors import InputError, Location, Tell, did_you_mean
from autoshard_cli.graph.model import Graph
from autoshard_cli.readers import limits
from autoshard_cli.readers.document import Document
from autoshard_cli.readers.hugging_face.tracing import cache
from autoshard_cli.readers.hugging_face.tracing.graph import lower_trace
from autoshard_cli.readers.hugging_face.tracing.request import DIMS, OFFLINE, PACKAGES, TraceRequest
from autoshard_cli.readers.imported.lowering.dispatch import CAPACITY


def trace_config(
    document: Document,
    dims: Mapping[str, int],
    dtype: str | None,
    default_batch: int = 64,
    tell: Tell | None = None,
) -> Graph:
    """The model that transformers builds from this config, in training mode and with a loss."""
    model_type = document.data["model_type"]
    if not isinstance(model_type, str):
        raise InputError(f"model_type must be text, not {model_type!r:.80}", None, document.where("model_type"))
    if not all(map(find_spec, PACKAGES)):
        cause = f"model_type {model_type!r:.80} is not built in, and tracing it needs torch and transformers"
        raise InputError(cause, 'Install them: pip install ".[hf]"', document.where("model_type"))
    _check_dims(dims)
    sizes = {name: size for name, size in dims.items() if name != CAPACITY}
    request = TraceRequest.of(document.data, {"batch": default_batch, **sizes}, dtype)
    trace = cache.load(request)
    if trace is None:
        if tell:
            tell(f"Tracing {model_type!r:.80} with transformers; the result is kept for next time...")
        trace = _run_worker(request)
        if refusal := trace.get("refusal"):
            raise InputError(refusal["cause"], refusal["fix"], document.where(*refusal["keys"]))
        cache.store(request, trace)

    stem = Path(document.file).stem
    try:
        graph = lower_trace(trace, model_type if stem in ("config", "<stdin>") else stem, dims, dtype or "bfloat16")
    except InputError as error:
        raise error.within(f"tracing {model_type!r:.80}", Location(document.file)) from None
    assumed = [
        f"assumed --dim {name}={size}"
        for name, size in graph.dims.items()
        if name not in dims and name not in ("layers", CAPACITY)
    ]
    return replace(graph, config=document.data, notes=(*assumed, *graph.notes))


def _check_dims(dims: Mapping[str, int]) -> None:
    for name in dims:
        if name not in DIMS:
            fix = did_you_mean(name, DIMS) or f"It has {', '.join(DIMS)}. Edit the config to change another size."
            raise InputError(f"--dim {name}: a traced model has no such dimension", fix)
    if dims.get("layers", 0) > limits.CONFIG_LAYERS:
        raise InputError(f"--dim layers: {dims['layers']:,} is past the limit of {limits.CONFIG_LAYERS:,}")
    limits.check_shape([dims.get("batch", 1), dims.get("seq", 1), dims.get("images", 1)])


def _run_worker(request: TraceRequest) -> Any:
    # -P keeps the working directory, which may be the model's repository, off the module path.
    command = [sys.executable, "-P", "-m", f"{__name__}.worker"]
    environment = os.environ | OFFLINE | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    given = json.dumps(asdict(request)).encode()
    done = subprocess.run(command, input=given, capture_output=True, env=environment, check=False)
    if done.returncode:
        errors = re.findall(r"^[\w.]*Error\b.{,300}", done.stderr.decode(errors="replace"), re.MULTILINE)
        cause = ": ".join([f"torch and transformers stopped with status {done.returncode}", *errors[-1:]])
        raise InputError(cause, 'Check that they import, or install them again: pip install ".[hf]"')
    return json.loads(done.stdout)
