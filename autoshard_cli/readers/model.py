"""Read any model: a graph file, a torch.export archive, an ONNX file or a Hugging Face config."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from autoshard_cli.errors import InputError, Location, Tell
from autoshard_cli.graph.model import Graph, Occasion
from autoshard_cli.graph.transforms import without_loss
from autoshard_cli.ops.dtypes import parse_float_dtype
from autoshard_cli.readers.document import Document
from autoshard_cli.readers.expressions import refuse_zeros

_WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".gguf", ".h5", ".pkl")
_HUB_NAME = re.compile(r"https?://.*|[\w-]+/[\w.-]+(?<!\.yaml)(?<!\.yml)(?<!\.json)", re.IGNORECASE)


def read_model(
    source: str,
    dims: Mapping[str, int],
    dtype: str | None,
    occasion: Occasion = Occasion(),  # noqa: B008
    tell: Tell | None = None,
) -> Graph:
    """`source` is a path, or `-` for standard input. `dims` and `dtype` override the model's own.

    `occasion` settles what a config leaves open. `tell` gets a remark before a long wait.
    """
    dtype = None if dtype is None else parse_float_dtype(dtype)
    return _in_order(_read(source, dims, dtype, occasion, tell))


def _read_config(
    document: Document, dims: Mapping[str, int], dtype: str | None, tell: Tell | None, occasion: Occasion
) -> Graph:
    from autoshard_cli.readers.hugging_face.config import read_config

    given = {**occasion.given_dims, **dims}
    graph = _in_order(read_config(document, given, dtype, occasion, tell))
    if occasion.inference:
        graph = _for_inference(graph)
    reread = partial(_read_config, document, dims, dtype, tell)
    return replace(graph, given_dims=given, occasion=occasion, reread=reread)


def _for_inference(graph: Graph) -> Graph:
    generates = any(op.attrs.get("causal") for op in graph.ops) or "CausalLM" in str(graph.config)
    if not generates or (graph.architecture and graph.architecture.head != "language"):
        return without_loss(graph)
    note = "this is one forward pass, which holds no key-value cache: to generate tokens, use `autoshard serve`"
    return replace(without_loss(graph), notes=(note, *graph.notes))


def _read_export(read: Callable[..., Graph], path: Path, dims: Mapping[str, int], dtype: str | None) -> Graph:
    return replace(read(path, dims, dtype), released=lambda: _in_order(read(path, dims, dtype, as_released=True)))


def _in_order(graph: Graph) -> Graph:
    # By first use, so that a model gives the same plan whichever kind of file holds it.
    order = dict.fromkeys(name for op in graph.ops for name in op.inputs if name in graph.parameters)
    return replace(graph, parameters={name: graph.parameters[name] for name in (*order, *sorted(graph.parameters))})


def _read(source: str, dims: Mapping[str, int], dtype: str | None, occasion: Occasion, tell: Tell | None) -> Graph:
    path = Path(source)
    suffix = path.suffix.lower()
    if suffix in (".pt2", ".onnx"):
        refuse_zeros(dims)
    if source != "-" and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        source = str(path / "config.json")
    elif suffix == ".pt2":
        from autoshard_cli.readers.imported.pt2 import read_pt2

        return _read_export(read_pt2, path, dims, dtype)
    elif suffix == ".onnx":
        from autoshard_cli.readers.imported.onnx_file import read_onnx

        return _read_export(read_onnx, path, dims, dtype)
    elif suffix in _WEIGHT_SUFFIXES:
        fix = "Give the model's config.json, a torch.export archive (.pt2), an ONNX file or a graph file."
        raise InputError(f"a {suffix} file holds weights, not a graph", fix, Location(source))
    elif _HUB_NAME.fullmatch(source) and not os.path.exists(path.parts[0]):  # noqa: PTH110 - never raises
        fix = "autoshard downloads nothing. For a model on the Hugging Face Hub, save its config.json and give that."
        raise InputError("there is no such file or folder", fix, Location(source))
    document = Document.open(source)
    if isinstance(document.data, dict) and "model_type" in document.data:
        return _read_config(document, dims, dtype, tell, occasion)
    if isinstance(document.data, dict) and "ops" not in document.data and Path(source).name == "config.json":
        fix = 'A Hugging Face config names its family there, as in "model_type": "llama".'
        raise InputError("missing key 'model_type'", fix, document.where())
    if isinstance(document.data, dict) and {"format_version", "origin"} <= document.data.keys():
        fix = f"Give the model that it was made for, and --plan {source}."
        raise InputError("a saved plan is not a model", fix, Location(document.file))
    from autoshard_cli.readers.graph_file import read_graph

    return read_graph(document, dims, dtype)
