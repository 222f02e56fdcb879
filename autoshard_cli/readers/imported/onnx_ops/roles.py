"""Decide which tensors of an ONNX graph are data, trained or constant. The format does not say."""

import re
from collections import defaultdict
from typing import Any

from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.readers.imported.onnx_ops.node import DTYPES

_WEIGHT_SLOTS = {
    "MatMul": (1,), "Gemm": (1, 2), "Conv": (1, 2), "ConvTranspose": (1, 2), "PRelu": (1,), "LSTM": (1, 2, 3),
    "GRU": (1, 2, 3), "RNN": (1, 2, 3), "BatchNormalization": (1, 2), "LayerNormalization": (1, 2),
    "RMSNormalization": (1,), "GroupNormalization": (1, 2),
}  # fmt: skip
_STATISTIC_SLOTS = {"BatchNormalization": (3, 4)}
_VIEWS = {"Transpose", "Reshape", "Unsqueeze", "Squeeze", "Cast", "Identity"}
_WEIGHT_NAME = re.compile(r"(^|[._/])(weight|bias|gamma|beta|kernel)(_\w+)?$")
_BUFFER_NAME = re.compile(r"(running_mean|running_var|inv_freq|_cached?|mask|masked_bias)$")
_MODULE_PATH = re.compile(r"\w+(\.\w+)*\.[a-zA-Z_]\w*")
_SIGNATURE_LINE = re.compile(r"^\w+: (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'", re.MULTILINE)


def metadata(proto: Any) -> dict[str, str]:
    return {each.key: each.value for each in proto.metadata_props}


class Roles:
    def __init__(self, model: Any) -> None:
        self.graph = graph = model.graph
        self.is_from_torch = model.producer_name == "pytorch"
        self.is_scripted = not any(node.metadata_props for node in graph.node)
        self.uses: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        nodes = list(graph.node)
        for node in nodes:
            nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
            for slot, name in enumerate(node.input):
                self.uses[name].append((node, slot))
        # PyTorch's current exporter lists its parameters, and says which of them a folded constant came from.
        signature = metadata(graph).get("pkg.torch.export.ExportedProgram.graph_signature", "")
        self.listed = {name: kind == "PARAMETER" for kind, name in _SIGNATURE_LINE.findall(signature)}
        self.folded: set[str] = set()
        for info in graph.value_info:
            sources = re.findall(r"'([^']*)'", metadata(info).get("pkg.onnxscript.optimizer.folded_from", ""))
            if any(map(self.listed.get, sources)):
                self.listed[info.name] = True
                self.folded.add(info.name)

    def fills(self, name: str, slots: dict[str, Any], depth: int = 4) -> bool:
        """Whether a tensor, or a view of it, is one of these inputs of some node."""
        return any(
            slot in slots.get(node.op_type, ())
            or (depth and node.op_type in _VIEWS and not slot and self.fills(node.output[0], slots, depth - 1))
            for node, slot in self.uses[name]
        )

    def is_weight(self, name: str) -> bool:
        """Whether its name or its use says so."""
        return self.fills(name, _WEIGHT_SLOTS) or bool(_WEIGHT_NAME.search(name))

    def is_buffer(self, name: str) -> bool:
        if name in self.listed:
            return not self.listed[name]
        return bool(_BUFFER_NAME.search(name)) or self.fills(name, _STATISTIC_SLOTS)

    def is_trained(self, name: str, size: int) -> bool:
        """Of a stored float tensor."""
        if name in self.listed or self.is_buffer(name):
            return not self.is_buffer(name)
        if self.is_weight(name):
            return True
        if not self.is_from_torch:
            return size > 1 and not self.fills(name, {"Resize": (1, 2), "Upsample": (1,), "OneHot": (2,)})
        if self.listed:
            return False
        # PyTorch keeps the names of what the model holds. The TorchScript exporter calls a folded weight onnx::...
        return bool(_MODULE_PATH.fullmatch(name)) or (size > 1 and self.is_scripted and not name.startswith("/"))

    def is_filled_weight(self, node: Any, stored: set[str]) -> bool:
        """Whether a ConstantOfShape stands for a stored tensor, as in models that were stripped of their weights."""
        value = next((each.t.data_type for each in node.attribute if each.name == "value"), 1)
        return not self.is_from_torch and node.input[0] in stored and is_float(DTYPES.get(value, ""))

    def given_weights(self, inputs: list[Any]) -> set[str]:
        """The graph inputs that are weights. Exporters list them after the data."""
        weights: set[str] = set()
        for info in inputs[1:]:
            kind, name = info.type.tensor_type, info.name
            if not all(dim.HasField("dim_value") for dim in kind.shape.dim):
                continue
            is_float_tensor = is_float(DTYPES.get(kind.elem_type, ""))
            is_named = _WEIGHT_NAME.search(name) or (_MODULE_PATH.fullmatch(name) and "past" not in name)
            is_used = self.fills(name, _WEIGHT_SLOTS | {"Gather": (0,)}) and not self.graph.initializer
            if (is_float_tensor and (is_named or is_used or weights)) or (weights and is_named):
                weights.add(name)
        return weights
