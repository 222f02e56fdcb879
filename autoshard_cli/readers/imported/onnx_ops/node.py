"""What an ONNX converter is told. It is called as `converter(node, *inputs)`, with None for an omitted input."""

from typing import Any

from msgspec import Struct

from autoshard_cli.errors import InputError
from autoshard_cli.readers.imported.lowering.constants import listed
from autoshard_cli.readers.imported.lowering.draft import Draft, Value

# onnx.TensorProto.DataType. Unsigned and four-bit types have the nearest type that is planned.
DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "int16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16",
    11: "float64", 12: "int32", 13: "int64", 16: "bfloat16", 17: "float8", 18: "float8", 19: "float8", 20: "float8",
    21: "uint8", 22: "int8", 23: "float8", 24: "float8",
}  # fmt: skip


def dtype_of(code: int) -> str:
    if code not in DTYPES:
        kind = {8: "strings", 14: "complex numbers", 15: "complex numbers"}.get(code, f"element type {code}")
        raise InputError(f"tensors of {kind} cannot be planned")
    return DTYPES[code]


class OnnxNode(Struct, frozen=True):
    draft: Draft
    attrs: dict[str, Any]
    opset: int
    outputs: int

    def get(self, name: str, default: Any = None) -> Any:
        return self.attrs.get(name, default)

    def numbers(self, name: str, given: Value | None) -> list[Any]:
        """An argument that older opsets give as an attribute and newer ones as an input. Empty if it is absent."""
        if given:
            return listed(given, name)
        found = self.attrs.get(name, [])
        return found if isinstance(found, list) else [found]

    def number(self, name: str, given: Value | None, default: Any = None) -> Any:
        return next(iter(self.numbers(name, given)), default)
