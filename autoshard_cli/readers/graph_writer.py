"""Write any graph as a graph file that reads back as the same graph."""

from collections.abc import Mapping
from itertools import count
from typing import Any

import yaml

from autoshard_cli.graph.axes import trace_axis
from autoshard_cli.graph.builder import GraphBuilder
from autoshard_cli.graph.model import Graph, Op, Parameter, Tensor
from autoshard_cli.readers.name_patterns import name_members, unused_name
from autoshard_cli.readers.repeats import Repeat, find_repeats
from autoshard_cli.readers.yaml_tree import plain_value


class _Line(dict[str, Any]):
    """A mapping that is written on one line."""


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    style = None if isinstance(plain_value(text), str) else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)
_Dumper.add_representer(_Line, lambda dumper, line: dumper.represent_mapping("tag:yaml.org,2002:map", line, True))


def write_graph(graph: Graph) -> str:
    """Repeated layers become blocks. Operators keep their order, and they and the parameters their names."""
    sections = _Writer(graph).sections()
    return yaml.dump(sections, None, _Dumper, default_flow_style=None, sort_keys=False, allow_unicode=True, width=-1)


def _present(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value not in (None, {}, [])}


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.batch = trace_axis(graph, "batch", 0)
        # A static export has no dims, but its reader names the batch.
        given = [graph.tensors[name] for name in graph.inputs]
        named = {name: size for each in given for name, size in zip(each.dim_names, each.shape, strict=True) if name}
        self.dims = named | dict(graph.dims)
        self.used_dims: set[str] = set()
        self.settings = dict(zip(graph.ops, self._settings(), strict=True))
        self.references = {name: name for name in graph.tensors} | {op.outputs[0]: op.name for op in graph.ops}
        self.parameters = dict.fromkeys(graph.parameters)  # those that no block holds
        self.blocks: dict[str, Any] = {}
        self.uses: set[str] = set()

    def sections(self) -> dict[str, Any]:
        graph, written = self.graph, 0
        steps: list[dict[str, Any]] = []
        for repeat in find_repeats(graph, lambda op: repr(self.settings[op])):
            steps += [
                self._step(op, op.name, self.references) for op in graph.ops[written : repeat.layers[0].positions[0]]
            ]
            steps.append(self._block_use(repeat))
            written = repeat.layers[-1].positions.stop
        steps += [self._step(op, op.name, self.references) for op in graph.ops[written:]]
        inputs = {name: self._tensor(name) for name in graph.inputs}
        parameters = {name: self._tensor(name) for name in self.parameters}
        own = [op.definition for op in graph.ops if op.definition.declaration]
        return _present({
            "name": graph.name,
            "notes": list(graph.notes),
            "dtype": graph.dtype,
            "dims": {name: size for name, size in self.dims.items() if name in self.used_dims},
            "rules": {d.name: _Line(d.declaration or {}, **({"opaque": True} if d.opaque else {})) for d in own},
            "inputs": inputs,
            "parameters": parameters,
            "blocks": self.blocks,
            "ops": steps,
            "loss": graph.loss and self.references[graph.loss],
            "outputs": [self.references[name] for name in graph.outputs],
        })  # fmt: skip

    def _block_use(self, repeat: Repeat) -> dict[str, Any]:
        graph, first = self.graph, repeat.layers[0]
        ops = [graph.ops[layer.positions.start : layer.positions.stop] for layer in repeat.layers]
        full_names = [
            [*layer.parameters, *(op.name for op in own)] for layer, own in zip(repeat.layers, ops, strict=True)
        ]
        naming = name_members(list(zip(*full_names, strict=True)))
        weights, members = naming.members[: len(first.parameters)], naming.members[len(first.parameters) :]
        made = [
            f"{name}:{slot}" if slot else name
            for name, op in zip(members, ops[0], strict=True)
            for slot in range(len(op.outputs))
        ]
        slots = [*repeat.carried, *(slot for slot in range(len(first.arguments)) if slot not in repeat.carried)]
        inputs: list[str] = []
        for slot in slots:
            inputs.append(unused_name("h" if slot in repeat.carried else "shared", [*naming.members, *inputs]))
        arguments = [first.arguments[slot] for slot in slots]
        local = dict(zip([*first.parameters, *first.made, *arguments], [*weights, *made, *inputs], strict=True))
        block = unused_name("layer", self.blocks)
        self.blocks[block] = _present({
            "inputs": inputs,
            "parameters": {local[name]: self._tensor(name) for name in first.parameters},
            "ops": [self._step(op, name, local) for op, name in zip(ops[0], members, strict=True)],
            "outputs": [made[number] for number in repeat.carried.values()],
        })  # fmt: skip

        copies = "layers" if self.dims.get("layers") == len(ops) else len(ops)
        self.used_dims.add(str(copies))
        name = self._name_of_use(naming.prefix, {name for names in full_names for name in names})
        use = {"name": name, "block": block, "repeat": copies, "inputs": [self.references[each] for each in arguments]}
        for copy, layer in enumerate(repeat.layers):
            self.references |= {full: f"{name}.{copy}.{member}" for full, member in zip(layer.made, made, strict=True)}
            for parameter in layer.parameters:
                del self.parameters[parameter]
        for slot, number in enumerate(repeat.carried.values()):
            self.references[repeat.layers[-1].made[number]] = f"{name}:{slot}" if slot else name
        use |= _present(
            {"prefix": None if naming.prefix == f"{name}.{{i}}." else naming.prefix, "names": naming.exceptions}
        )
        return use if naming.exceptions else _Line(use)

    def _name_of_use(self, prefix: str | None, members: set[str]) -> str:
        """A name under which no reference to a member can be mistaken for another tensor."""
        others = {*self.graph.inputs, *self.graph.parameters, *(op.name for op in self.graph.ops)} - members | self.uses
        name = prefix.removesuffix(".{i}.") if prefix and prefix.endswith(".{i}.") else "layers"
        spare = (f"layers_{number}" for number in count(2))
        while any(other == name or other.startswith((f"{name}.", f"{name}:")) for other in others):
            name = next(spare)
        self.uses.add(name)
        return name

    def _step(self, op: Op, name: str, references: Mapping[str, str]) -> _Line:
        inputs = _present({"inputs": [references[tensor] for tensor in op.inputs]})
        return _Line(name=name, type=op.type, **inputs, **self.settings[op])

    def _settings(self) -> list[dict[str, Any]]:
        """For each operator, what its line holds after the inputs."""
        graph, settings = self.graph, []
        # A builder tells which names of dimensions a reader would infer, and so which must be written.
        reader = GraphBuilder(graph.name, graph.dtype, {id(op.definition): op.definition for op in graph.ops}.values())
        reader.tensors.update((name, graph.tensors[name]) for name in (*graph.inputs, *graph.parameters))
        for op in graph.ops:
            output, defaults = graph.tensors[op.outputs[0]], op.definition.attrs
            attrs = {key: value for key, value in op.attrs.items() if repr(value) != repr(defaults.get(key))}
            reader.add_op(op.name, op.type, op.inputs, attrs)
            inferred = reader.tensors[output.name].dim_names
            reader.tensors[output.name] = output
            if "shape" in attrs and "shape" in op.definition.kinds:
                attrs["shape"] = self._target_shape(output, attrs["shape"])
                stated = tuple(size if size in self.dims else None for size in attrs["shape"])
                inferred = stated if any(stated) else inferred
            names = None if inferred == output.dim_names else list(output.dim_names)
            pins = {"strategy": op.strategy, "stage": op.stage}
            settings.append(_present({"attrs": attrs, **pins, "dim_names": names}))
        return settings

    def _target_shape(self, output: Tensor, given: list[int]) -> list[int | str]:
        """A `shape` attribute that follows the batch, so that --dim still works on the file."""
        sizes = self._sizes(output)
        at, batch = self.batch.dims.get(output.name), self.batch.size
        if at is not None and batch > 1 and self.dims.get("batch") == batch and isinstance(sizes[at], int):
            multiple = output.shape[at] // batch
            sizes[at] = f"{multiple} * batch" if multiple > 1 else "batch"
            self.used_dims.add("batch")
        return [-1 if old == -1 else new for old, new in zip(given, sizes, strict=True)]

    def _sizes(self, tensor: Tensor) -> list[int | str]:
        pairs = zip(tensor.dim_names, tensor.shape, strict=True)
        sizes = [name if name and self.dims.get(name) == size else size for name, size in pairs]
        self.used_dims.update(size for size in sizes if isinstance(size, str))
        return sizes

    def _tensor(self, name: str) -> _Line:
        tensor, plain = self.graph.tensors[name], Parameter()._asdict()
        traits = self.graph.parameters.get(name, Parameter())._asdict()
        line = _Line(shape=self._sizes(tensor), **({} if tensor.dtype == self.graph.dtype else {"dtype": tensor.dtype}))
        line.update((key, value) for key, value in traits.items() if value != plain[key])
        return line
