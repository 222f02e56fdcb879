"""Freezing, LoRA and quantisation, as rewrites of the graph."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from msgspec.structs import replace

from autoshard_cli.errors import InputError, did_you_mean
from autoshard_cli.figures import names
from autoshard_cli.graph.builder import GraphBuilder
from autoshard_cli.graph.model import Graph, Op
from autoshard_cli.graph.structure import structure_of
from autoshard_cli.ops.rule import Cut

# Bytes for each element. NF4 has a byte for each block of 64, and a float32 for each 256 of those.
STORED_BYTES = {"nf4": 0.5 + 1 / 64 + 4 / (64 * 256), "int8": 1.0, "fp8": 1.0}


class LayerProduct(NamedTuple):
    """A product of the layers whose second operand is a parameter."""

    position: int
    weight: str

    @property
    def module(self) -> str:
        return self.weight.removesuffix(".weight")


def frozen(graph: Graph, patterns: Sequence[str]) -> Graph:
    """A pattern is a run of whole parts of a name, such as `embed_tokens` or `layers.1`, and may have wildcards."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = {name for name in graph.parameters if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")}
        if not found:
            parts = {part for name in graph.parameters for part in name.split(".")}
            example = next(iter(graph.parameters), "w")
            fix = did_you_mean(pattern, parts) or f"Parameters have names such as {example!r}."
            raise InputError(f"--freeze {pattern!r} matches no parameter", fix)
        chosen |= found
    return _changed(graph, chosen, trainable=False)


def with_lora(graph: Graph, rank: int, targets: Sequence[str] | None) -> Graph:
    """Everything is frozen, and each target module adds to its output that of two thin products, as in PEFT."""
    modules = _targets(graph, targets)
    builder = GraphBuilder(graph.name, graph.dtype, (op.definition for op in graph.ops if op.definition.declaration))
    builder.tensors = dict(graph.tensors)
    builder.parameters = {name: each._replace(trainable=False) for name, each in graph.parameters.items()}
    for position, op in enumerate(graph.ops):
        if position in modules:
            _add_adapter(builder, op, modules[position].module, rank)
        else:
            builder.ops.append(op)
    return replace(graph, tensors=builder.tensors, parameters=builder.parameters, ops=tuple(builder.ops))


def adapted_modules(graph: Graph) -> list[str]:
    return [name.removesuffix(".lora_A.weight") for name in graph.parameters if name.endswith(".lora_A.weight")]


def quantized(graph: Graph, stored_bytes: float, weights: Sequence[str]) -> Graph:
    return _changed(graph, set(weights), stored_bytes=stored_bytes)


def linear_modules(graph: Graph, experts: bool = False) -> list[LayerProduct]:
    """Experts are not modules, but one stacked parameter, so they must be asked for."""
    structure = structure_of(graph)
    found = []
    for at in structure.layer_products:
        op = graph.ops[at]
        is_matmul = op.rule.work and op.rule.work.unit == "matmul" and len(op.inputs) > 1
        if is_matmul and op.inputs[1] in graph.parameters and (experts or at not in structure.experts.factors):
            found.append(LayerProduct(at, op.inputs[1]))
    return found


def _changed(graph: Graph, chosen: set[str], **fields: Any) -> Graph:
    parameters = {name: each._replace(**fields) if name in chosen else each for name, each in graph.parameters.items()}
    return replace(graph, parameters=parameters)


def _targets(graph: Graph, targets: Sequence[str] | None) -> Mapping[int, LayerProduct]:
    modules = [each for each in linear_modules(graph) if _contracted_dim(graph.ops[each.position]) is not None]
    modules = [each for each in modules if len(graph.consumers[each.weight]) == 1]
    if not modules:
        raise InputError("--lora needs linear modules, and the model has none")
    known = list(dict.fromkeys(each.module.rpartition(".")[2] for each in modules))
    chosen = [] if targets else modules
    for target in targets or ():
        found = [each for each in modules if f".{each.module}".endswith(f".{target}")]
        if not found:
            fix = did_you_mean(target, known) or f"The linear modules are {names(known, 12)}."
            raise InputError(f"--lora-targets: no linear module of the layers is named {target!r}", fix)
        chosen += found
    return {each.position: each for each in chosen}


def _contracted_dim(op: Op) -> int | None:
    """The weight's dimension that meets the input's last, where that is the only sum."""
    rule = op.rule
    summed = [(index,) for index, factor in enumerate(rule.factors) if factor.cut is Cut.SUM]
    if len(summed) != 1 or rule.inputs[0][-1] != summed[0] or summed[0] not in rule.inputs[1]:
        return None
    return rule.inputs[1].index(summed[0])


def _add_adapter(builder: GraphBuilder, op: Op, module: str, rank: int) -> None:
    """The sum takes the module's name, so that its consumers stay as they are."""
    rows, weight, base = op.inputs[0], builder.tensors[op.inputs[1]], f"{op.name}.base_layer"
    output = builder.tensors.pop(op.outputs[0])
    builder.tensors[base] = replace(output, name=base)
    builder.ops.append(replace(op, name=base, outputs=(base,)))
    contracted = _contracted_dim(op)
    narrowed = [rank if dim == contracted else extent for dim, extent in enumerate(weight.shape)]
    down, up = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
    builder.add_parameter(down, [rank, builder.tensors[rows].shape[-1]], weight.dtype)
    builder.add_parameter(up, narrowed, weight.dtype)
    given = {key: value for key, value in op.attrs.items() if value != op.definition.attrs.get(key)}
    given.pop("has_bias", None)
    thin = builder.add_op(f"{op.name}.lora_A", "Dense", [rows, down])
    wide = builder.add_op(f"{op.name}.lora_B", op.type, [*thin, up], given)
    builder.add_op(op.name, "Add", [base, *wide], dim_names=output.dim_names)
