"""The nodes of an ONNX graph that its outputs need, so that one with no fixed shape stops nothing unless it matters."""

from typing import Any

from onnx import helper

MASKED_WRITE = "<MaskedWrite>"


def _reads(node: Any) -> list[str]:
    inner = [name for each in node.attribute for step in each.g.node for name in _reads(step)]
    return [*node.input, *inner, *(info.name for each in node.attribute for info in each.g.output)]


def _masked_write(node: Any, producers: dict[str, Any]) -> Any:
    """PyTorch exports `x[mask] = number` as a scatter to the mask's positions, whose count depends on the data."""

    def source(name: str, *steps: str) -> str | None:
        for step in steps:
            if name not in producers or producers[name].op_type != step:
                return None
            name = producers[name].input[0]
        return name

    if node.op_type != "ScatterND" or any(each.s != b"none" for each in node.attribute):
        return node
    mask, value = source(node.input[1], "Transpose", "NonZero"), source(node.input[2], "Reshape", "Expand")
    if mask is None or value is None:
        return node
    write = helper.make_node(MASKED_WRITE, [node.input[0], mask, value], node.output, node.name)
    write.metadata_props.extend(node.metadata_props)
    return write


def needed_nodes(graph: Any) -> tuple[list[Any], set[str]]:
    """In order, with the names that they and the graph's outputs read."""
    producers = {name: node for node in graph.node for name in node.output}
    nodes, names = [], {info.name for info in graph.output}
    for node in reversed(graph.node):
        if not names.isdisjoint(node.output):
            nodes.append(_masked_write(node, producers))
            names.update(filter(None, _reads(nodes[-1])))
    return nodes[::-1], names
