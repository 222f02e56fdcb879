"""Write recorded calls as the JSON graph of a `torch.export` archive."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from autoshard_cli.readers.hugging_face.tracing.recorder import Name, RecordedCall, TensorMetadata
from autoshard_cli.readers.hugging_face.tracing.request import UntraceableError

# torch._export.serde.schema.ScalarType
_SCALAR_TYPES = {
    torch.uint8: 1, torch.int8: 2, torch.int16: 3, torch.int32: 4, torch.int64: 5, torch.float16: 6, torch.float32: 7,
    torch.float64: 8, torch.complex32: 9, torch.complex64: 10, torch.complex128: 11, torch.bool: 12, torch.bfloat16: 13,
    torch.float8_e4m3fn: 29, torch.float8_e5m2: 30,
}  # fmt: skip
_POSITIONAL, _KEYWORD = 1, 2


def label(name: Name) -> str:
    return f"t{name.number}"


def serialise(
    calls: Sequence[RecordedCall], layouts: Sequence[TensorMetadata], leaves: Iterable[Name]
) -> dict[str, Any]:
    names = [*leaves, *(name for call in calls for name in call.outputs)]
    metas = {layout: _meta(layout) for layout in {layouts[name.number] for name in names}}
    return {
        "nodes": list(map(_node, calls)),
        "tensor_values": {label(name): metas[layouts[name.number]] for name in names},
    }


def _meta(layout: TensorMetadata) -> dict[str, Any]:
    if layout.dtype not in _SCALAR_TYPES:
        raise UntraceableError(f"tensors of the type {layout.dtype} cannot be planned")
    sizes, strides = ([{"as_int": each} for each in numbers] for numbers in (layout.shape, layout.strides))
    return {"dtype": _SCALAR_TYPES[layout.dtype], "sizes": sizes, "strides": strides}


def _node(call: RecordedCall) -> dict[str, Any]:
    positional = zip(call.operator._schema.arguments, call.args, strict=False)
    inputs = [{"name": each.name, "arg": _argument(value), "kind": _POSITIONAL} for each, value in positional]
    inputs += [{"name": name, "arg": _argument(value), "kind": _KEYWORD} for name, value in call.kwargs.items()]
    return {
        "target": str(call.operator),
        "inputs": inputs,
        "outputs": list(map(_argument, call.outputs)),
        "metadata": {"nn_module_stack": f",{call.module},"},
    }


def _argument(value: Any) -> dict[str, Any]:
    if isinstance(value, Name):
        return {"as_tensor": {"name": label(value)}}
    if isinstance(value, list | tuple):
        if value and all(isinstance(each, Name) for each in value):
            return {"as_tensors": [{"name": label(each)} for each in value]}
        if any(isinstance(each, Name) for each in value):
            return {"as_optional_tensors": list(map(_argument, value))}
        return {"as_ints": list(value)}
    if isinstance(value, bool | int | float | str):
        return {f"as_{type(value).__name__}": value}
    return {"as_none": True}  # also a type, a device or a memory format: the result's record has what matters of them
