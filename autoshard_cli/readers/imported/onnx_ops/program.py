"""Lower the nodes of an ONNX graph, in order."""

import re
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, shape_inference

from autoshard_cli.errors import InputError
from autoshard_cli.ops.call import require
from autoshard_cli.ops.rule import Shape
from autoshard_cli.readers.imported.converters import keep_whole, refuse_control_flow
from autoshard_cli.readers.imported.lowering.constants import constant, elements, listed
from autoshard_cli.readers.imported.lowering.draft import PARAMETER, Draft, Value
from autoshard_cli.readers.imported.onnx_ops.arithmetic import ARITHMETIC
from autoshard_cli.readers.imported.onnx_ops.functions import definition_of
from autoshard_cli.readers.imported.onnx_ops.layers import LAYERS
from autoshard_cli.readers.imported.onnx_ops.needed import needed_nodes
from autoshard_cli.readers.imported.onnx_ops.node import DTYPES, OnnxNode, dtype_of
from autoshard_cli.readers.imported.onnx_ops.roles import Roles, metadata
from autoshard_cli.readers.imported.onnx_ops.shapes import SHAPES
from autoshard_cli.readers.imported.onnx_ops.stored import StoredTensors
from autoshard_cli.readers.imported.symbols import Dimensions, Extent, symbols_in

CONVERTERS = ARITHMETIC | SHAPES | LAYERS
STANDARD_DOMAINS = ("", "ai.onnx")
_SHAPED_BY_DATA = ("NonZero", "Unique", "Compress", "NonMaxSuppression")
_CODES = {dtype: code for code, dtype in reversed(DTYPES.items())} | {"int16": onnx.TensorProto.INT16}


def extents(info: Any) -> list[Extent]:
    """A dimension with neither a size nor a name is empty text."""
    dims = info.type.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "" for d in dims]


def _module(node: Any) -> str | None:
    """The path of the PyTorch module that a node came from, as either exporter records it."""
    if scopes := metadata(node).get("pkg.torch.onnx.name_scopes"):
        return str(["", *re.findall(r"'([^']*)'", scopes)[:-1]][-1])
    if not node.name.startswith("/"):
        return None
    path: list[str] = []
    for part in node.name.split("/")[1:-1]:  # a container's child repeats the container: /layers.0/layers.0.1
        path = [*path[:-1], part] if path and part.startswith(f"{path[-1]}.") else [*path, part]
    return ".".join(path)


class OnnxProgram:
    def __init__(self, model: Any, folder: Path, draft: Draft, dimensions: Dimensions, roles: Roles) -> None:
        self.model, self.draft, self.dimensions, self.roles = model, draft, dimensions, roles
        self.opset = next(each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS)
        self.values: dict[str, Any] = {}
        self.stored = StoredTensors(folder, draft, roles)

    def run(self, graph: Any) -> list[Value]:
        self.values.update(self.stored.initializers(graph.initializer))
        require(not graph.sparse_initializer, "sparse weights cannot be planned")
        infos = {info.name: info for info in (*graph.value_info, *graph.output)}
        nodes, needed = needed_nodes(graph)
        for node in nodes:
            try:
                self.values.update(zip(node.output, self._lower(node, infos, needed), strict=False))
            except InputError as error:
                raise error.within(f"{node.op_type} node {node.name or node.output[0]!r}", None) from None
        returned = [self._read(info.name) for info in graph.output]
        return [value for each in returned for value in (each if isinstance(each, list) else [each])]

    def _read(self, name: str) -> Any:
        require(name in self.values, f"nothing computes {name!r} before it is used")
        return self.values[name]

    def _attribute(self, attribute: Any, name: str) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.stored.literal(value, name)
        if isinstance(value, float):
            return float(f"{value:.8g}")
        return value.decode() if isinstance(value, bytes) else value

    def _lower(self, node: Any, infos: Mapping[str, Any], needed: set[str]) -> list[Any]:
        module = _module(node)
        self.draft.module = (node.name if module is None and not self.roles.is_from_torch else module) or ""
        inputs = [self._read(name) if name else None for name in node.input]
        attrs = {each.name: self._attribute(each, node.output[0]) for each in node.attribute}
        kind = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        if kind == "If" and inputs[0] and elements(inputs[0]) is not None:
            return self.run(attrs["then_branch" if listed(inputs[0], "condition")[0] else "else_branch"])
        if any(isinstance(value, onnx.GraphProto) for value in attrs.values()):
            refuse_control_flow(kind)
        if stored := self._as_stored(kind, node, inputs, attrs):
            return [stored]
        require(kind not in _SHAPED_BY_DATA, "the shape of its result depends on the data, so it cannot be planned")
        obstacle = None
        if kind in CONVERTERS:
            try:
                found = CONVERTERS[kind](OnnxNode(self.draft, attrs, self.opset, len(node.output)), *inputs)
                results = [found] if isinstance(found, Value) else list(found)
                require(needed.isdisjoint(node.output[len(results) :]), f"its result {len(results)} has no rule")
                return results
            except InputError as error:
                obstacle = error
        if expanded := self._expanded(node):
            return expanded
        declared = self._results(node, infos)
        if declared is None:
            raise obstacle or InputError(
                "it has no rule, and the file does not give the shapes of its results",
                "Add them to the graph's value_info, or export the model with standard operators.",
            )
        operands = [each for each in inputs if isinstance(each, Value)]
        scalars = {name: value for name, value in attrs.items() if isinstance(value, int | float | str)}
        values = iter(keep_whole(self.draft, f"onnx.{kind}", operands, declared, scalars, obstacle))
        return [next(values) if name else None for name in node.output]

    def _expanded(self, node: Any) -> list[Any] | None:
        """The results of a standard operator that ONNX defines by others, if each of those has a rule."""
        steps = definition_of(node, self.opset, self._types(node))
        needed = {name for step in steps for name in (*step.input, *node.output) if name}
        count = len(self.draft.values)
        try:
            for step in steps:
                self.values.update(zip(step.output, self._lower(step, {}, needed), strict=False))
        except InputError:
            return None
        is_whole = any(x.operation and x.operation.definition.opaque for x in self.draft.values[count:])
        return [self.values.get(name) for name in node.output] if steps and not is_whole else None

    def _as_stored(self, kind: str, node: Any, inputs: list[Any], attrs: Mapping[str, Any]) -> Value | None:
        """The nodes that stand for a stored tensor."""
        name = node.output[0]
        if kind == "Constant":
            ((key, value),) = attrs.items()
            return (
                value if key == "value" else constant(self.draft, value, "float32" if "float" in key else "int64", name)
            )
        if kind == "ConstantOfShape" and self.roles.is_filled_weight(node, self.stored.names):
            shape = tuple(listed(inputs[0], "shape"))
            dtype = attrs["value"].dtype if "value" in attrs else "float32"
            return self.stored.weight(name, shape, dtype, self.roles.is_trained(name, prod(shape)))
        # The TorchScript exporter stores equal tensors once. Equal matrices are tied; equal vectors are just untrained.
        if (
            kind == "Identity"
            and node.input[0] in self.stored.names
            and inputs[0].type == PARAMETER
            and inputs[0].rank < 2
        ):
            return self.stored.weight(
                name, inputs[0].shape, inputs[0].dtype, self.roles.is_trained(name, inputs[0].size)
            )
        return None

    def _results(self, node: Any, infos: Mapping[str, Any]) -> list[tuple[Shape, str]] | None:
        """The shapes and types of a node's results, from ONNX's own inference or else from the file."""
        inferred = self._inferred(node)
        results = []
        for name in filter(None, node.output):
            for info in filter(None, (inferred.get(name), infos.get(name))):
                dims = extents(info)
                symbols = {symbol for dim in dims if isinstance(dim, str) for symbol in symbols_in(dim)}
                if info.type.tensor_type.HasField("shape") and symbols <= set(self.dimensions.values):
                    results.append((tuple(map(self.dimensions.size, dims)), dtype_of(info.type.tensor_type.elem_type)))
                    break
            else:
                return None
        return results

    def _types(self, node: Any) -> dict[str, Any]:
        operands = {name: value for name in node.input if isinstance(value := self.values.get(name), Value)}
        return {name: helper.make_tensor_type_proto(_CODES[x.dtype], x.shape) for name, x in operands.items()}

    def _inferred(self, node: Any) -> dict[str, Any]:
        types = self._types(node)
        known = {
            name: helper.make_tensor(name, _CODES[x.dtype], x.shape, listed(x, name))
            for name in types
            if (x := self.values[name]).size <= 64 and elements(x) is not None
        }
        try:
            schema = onnx.defs.get_schema(node.op_type, self.opset, node.domain)
            found = shape_inference.infer_node_outputs(
                schema, node, types, known, opset_imports=list(self.model.opset_import)
            )
        except (onnx.defs.SchemaError, shape_inference.InferenceError, onnx.checker.ValidationError, KeyError):
            return {}
        return {name: helper.make_value_info(name, kind) for name, kind in found.items()}
