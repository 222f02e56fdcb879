"""Standard operators that ONNX defines as functions of simpler ones."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import helper


def _function(schema: Any, node: Any, opset: int, types: Mapping[str, Any]) -> Any:
    if versions := [each for each in schema.function_opset_versions if each <= opset]:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(max(versions)))
    if versions := [each for each in schema.context_dependent_function_opset_versions if each <= opset]:
        inputs = [types.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
        body = schema.get_context_dependent_function_with_opset_version(max(versions), node.SerializeToString(), inputs)
        return onnx.FunctionProto.FromString(body)
    return onnx.FunctionProto()


def definition_of(node: Any, opset: int, types: Mapping[str, Any]) -> list[Any]:
    """The nodes that compute this one's outputs from its inputs; none if ONNX gives no definition."""
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return []
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    try:
        function = _function(schema, node, opset, types)
    except (RuntimeError, onnx.shape_inference.InferenceError):  # the definition does not cover these types
        return []
    defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.name}
    attributes = defaults | {each.name: each for each in node.attribute}
    outer = dict.fromkeys(["", *function.input], "") | dict(zip(function.input, node.input, strict=False))
    outer |= {inner: name for inner, name in zip(function.output, node.output, strict=False) if name}
    steps = []
    for step in function.node:
        inputs, outputs = ([outer.get(n, f"{node.output[0]}/{n}") for n in side] for side in (step.input, step.output))
        steps.append(helper.make_node(step.op_type, inputs, outputs, node.name, domain=step.domain))
        steps[-1].metadata_props.extend(node.metadata_props)
        for own in step.attribute:
            if given := attributes.get(own.ref_attr_name) if own.ref_attr_name else own:
                steps[-1].attribute.append(given)
                steps[-1].attribute[-1].name = own.name
    return steps
