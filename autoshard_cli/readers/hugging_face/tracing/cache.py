"""Traces on disk, as compressed JSON. A cache that is damaged or cannot be written only costs time."""

import gzip
import hashlib
import json
import os
import zlib
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from autoshard_cli.readers.hugging_face.tracing.request import PACKAGES, TraceRequest

_UNUSABLE = (OSError, RuntimeError, metadata.PackageNotFoundError)  # RuntimeError: the user has no home folder


def load(request: TraceRequest) -> Any:
    """The trace, or None."""
    try:
        path = _path(request)
        entry = json.loads(gzip.decompress(path.read_bytes()))
        return entry["trace"] if entry["key"] == path.name else None
    except (*_UNUSABLE, EOFError, zlib.error, ValueError, LookupError, TypeError):
        return None


def store(request: TraceRequest, trace: Any) -> None:
    with suppress(*_UNUSABLE):
        path = _path(request)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{os.urandom(6).hex()}.tmp")
        try:
            draft.write_bytes(gzip.compress(json.dumps({"key": path.name, "trace": trace}).encode(), 3))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _path(request: TraceRequest) -> Path:
    """Named by all that a trace depends on: the request, the two packages' versions and the tracer's own source."""
    key = hashlib.sha256(json.dumps([asdict(request), *map(metadata.version, PACKAGES)], sort_keys=True).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        key.update(source.read_bytes())
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "autoshard" / "traces" / f"{key.hexdigest()[:32]}.json.gz"
