"""The Python API: `load` a model, `plan` it, and `verify` the plan. See docs/python-api.md."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autoshard_cli.api.arguments import read_arguments
from autoshard_cli.api.job import Job, read_saved
from autoshard_cli.api.occasion import as_planned, settled
from autoshard_cli.errors import InputError, NoPlanFitsError
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.schema import Plan
from autoshard_cli.readers.model import read_model

if TYPE_CHECKING:
    from autoshard_cli.verify.result import Verification

__all__ = ["Graph", "InputError", "NoPlanFitsError", "Plan", "load", "load_plan", "plan", "to_json", "verify"]


@contextmanager
def _collection_paused() -> Iterator[None]:
    """Python's cycle collector would walk every record of a plan many times as they are made, and find little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collection_paused()
def load(model: str | os.PathLike[str], *, dims: Mapping[str, int] | None = None, dtype: str | None = None) -> Graph:
    """Read a graph file, a `.pt2` or ONNX file, or a Hugging Face config."""
    arguments = read_arguments({"dim": dict(dims or {}), "dtype": dtype})
    return read_model(os.fspath(model), arguments.dim or {}, arguments.dtype)


@_collection_paused()
def plan(graph: Graph, **options: Any) -> Plan:
    """Find the best plan. `options` are the keys of an options file, such as `devices=8, memory="72GiB"`."""
    if misplaced := sorted(options.keys() & {"dim", "dims", "dtype", "format", "output"}):
        raise InputError(
            f"plan() takes no {misplaced[0]!r}", "Sizes and types belong to load(), and text to to_json()."
        )
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in options.items()}
    arguments = read_arguments(given)
    saved = read_saved(arguments)
    return Job(settled(graph, arguments, saved), arguments, saved).plan()


@_collection_paused()
def verify(graph: Graph, plan: Plan) -> "Verification":
    """Run the plan, exactly as it is, on simulated devices, and compare it with one device."""
    from autoshard_cli.planner.saved import require_same_graph
    from autoshard_cli.verify.run import verify_plan

    graph = as_planned(graph, plan)
    require_same_graph(graph, plan)
    return verify_plan(graph, plan)


def to_json(plan: Plan) -> str:
    """The text that `--format json` writes."""
    from autoshard_cli.report.json_text import render_json

    return render_json(plan)


@_collection_paused()
def load_plan(path: str | os.PathLike[str]) -> Plan:
    """Read a saved plan as written."""
    from autoshard_cli.plan.plan_file import read_plan

    return read_plan(Path(path))
