"""A module of the model that is being built: it names operators and weights by its path."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from autoshard_cli.errors import Where
from autoshard_cli.graph.architecture import Activation, ModuleNames, Norm
from autoshard_cli.graph.builder import DimNames, GraphBuilder

_ACTIVATIONS = {
    "silu": "SiLU", "relu": "ReLU", "relu2": "SquaredReLU", "gelu": "GeLU", "gelu_tanh": "GeLU",
    "quick_gelu": "FastGeLU",
}  # fmt: skip

State = tuple[tuple[int, ...], str | None]
"""The shape of one request's part of a cache, and its type if that is not the graph's."""


class NamedSize(int):
    """An extent that has a name among the graph's dims."""

    name: str


class Cache(Struct, frozen=True, kw_only=True):
    """What makes a graph one step of generation: its mixers read a state and write the next."""

    start: int  # the position of the step's first token
    length: int  # of a whole request, in tokens
    dtype: str  # of keys and values
    states: dict[str, str] = field(default_factory=dict)  # each input that is a state, and the output that replaces it


class Stack(Struct, frozen=True, kw_only=True):
    """What the layers of one stack share: the text model's, or a vision tower's."""

    builder: GraphBuilder
    dims: Mapping[str, int]
    batch: int
    seq: int
    hidden: int
    norm: Norm
    names: ModuleNames
    where: Where = None
    plain_rope: bool = False  # leave rotary scaling out
    idle: bool = False  # declare the weights, and no operators
    regrouped: dict[str, tuple[int, ...]] = field(default_factory=dict)
    cache: Cache | None = None

    @property
    def start(self) -> int:
        return self.cache.start if self.cache else 0


def sized(dims: Mapping[str, int], name: str, extent: int) -> int:
    """`extent`, under `name` if that dim has this size."""
    if dims.get(name) != extent:
        return int(extent)
    size = NamedSize(extent)
    size.name = name
    return size


def whole_if_possible(number: float) -> float:
    """As a graph file's expressions give it, so that an imported config has the same digest."""
    return int(number) if number == int(number) else number


def _dim_names(shape: tuple[int, ...]) -> DimNames:
    return tuple([extent.name if isinstance(extent, NamedSize) else None for extent in shape])


class Scope(NamedTuple):
    stack: Stack
    path: str = ""  # empty, or ending in a dot

    def within(self, module: str) -> "Scope":
        return Scope(self.stack, f"{self.path}{module}.") if module else self

    def with_stack(self, **changes: Any) -> "Scope":
        return Scope(replace(self.stack, **changes), self.path)

    def size(self, name: str, extent: int) -> int:
        return sized(self.stack.dims, name, extent)

    def input(self, name: str, *shape: int, dtype: str | None = None) -> str:
        """Inputs are named from the top of the model."""
        if not self.stack.idle:
            self.stack.builder.add_input(name, tuple(map(int, shape)), dtype, _dim_names(shape))
        return name

    def weight(self, name: str, *shape: int, parts: tuple[int, ...] = ()) -> str:
        """`parts` are the rows that each part has in a group, where transformers stores part after part."""
        name = self.path + name
        self.stack.builder.add_parameter(name, tuple(map(int, shape)), None, _dim_names(shape))
        if parts and sum(parts) < shape[0]:
            self.stack.regrouped[name] = parts
        return name

    def outputs(self, name: str, type_name: str, *inputs: str, names: DimNames = (), **attrs: Any) -> tuple[str, ...]:
        if self.stack.idle:
            return ("",) * int(attrs.get("output_num", 1))
        builder, where = self.stack.builder, self.stack.where
        return builder.add_op(self.path + name, type_name, inputs, attrs, where=where, dim_names=names)

    def op(self, name: str, type_name: str, *inputs: str, **attrs: Any) -> str:
        return self.outputs(name, type_name, *inputs, **attrs)[0]

    def cached(self, name: str, type_name: str, states: Mapping[str, State], *inputs: str, **attrs: Any) -> str:
        """An operator that takes `states` as its last inputs, and gives the next ones as its last outputs."""
        assert self.stack.cache
        before = [
            self.input(f"{self.path}{kind}", self.stack.batch, *shape, dtype=dtype)
            for kind, (shape, dtype) in states.items()
        ]
        result, *after = self.outputs(name, type_name, *inputs, *before, **attrs)
        self.stack.cache.states.update(zip(before, after, strict=True))
        return result

    def reshape(self, name: str, x: str, *shape: int) -> str:
        names = _dim_names(shape)
        return self.op(name, "Reshape", x, names=names if any(names) else (), shape=list(map(int, shape)))

    def split(self, name: str, x: str, axis: int, *extents: int) -> tuple[str, ...]:
        unequal = list(map(int, extents)) if len(set(extents)) > 1 else None
        return self.outputs(name, "Split", x, axis=axis, output_num=len(extents), size_splits=unequal)

    def linear(self, name: str, x: str, outputs: int, inputs: int, bias: bool, parts: tuple[int, ...] = ()) -> str:
        is_transposed = self.stack.names.transposed_linears
        shape = (inputs, outputs) if is_transposed else (outputs, inputs)
        weights = [self.weight(f"{name}.weight", *shape, parts=parts)]
        if bias:
            weights.append(self.weight(f"{name}.bias", outputs, parts=parts))
        return self.op(name, "Dense", x, *weights, transpose_b=not is_transposed)

    def stacked_linear(self, name: str, x: str, count: int, outputs: int, bias: bool) -> tuple[str, ...]:
        """Several projections in one weight. They get a dimension of their own, so a cut takes the same of each."""
        if self.stack.names.transposed_linears:
            shape, equation = (self.stack.hidden, count, outputs), "bsk,kpn->bspn"
        else:
            shape, equation = (count, outputs, self.stack.hidden), "bsk,pnk->bspn"
        x = self.op(name, "Einsum", x, self.weight(f"{name}.weight", *shape), equation=equation)
        if bias:
            x = self.op("biased", "Add", x, self.weight(f"{name}.bias", count, outputs))
        return self.split("split", x, 2, *[1] * count)

    def norm(self, name: str, x: str, width: int | None = None, norm: Norm | None = None) -> str:
        width, norm = width or self.stack.hidden, norm or self.stack.norm
        weight = self.weight(f"{name}.weight", width)
        if norm.kind == "rms":
            return self.op(name, "RMSNorm", x, weight, epsilon=norm.epsilon)
        bias = self.weight(f"{name}.bias", width)
        return self.op(
            name, "LayerNorm", x, weight, bias, begin_norm_axis=-1, begin_params_axis=-1, epsilon=norm.epsilon
        )

    def activation(self, name: str, x: str, kind: Activation) -> str:
        if kind == "gelu":
            return self.op(name, "GeLU", x, approximate="none")
        return self.op(name, _ACTIVATIONS[kind], x)

    def dropout(self, name: str, x: str, rate: float) -> str:
        return self.op(name, "Dropout", x, keep_prob=1 - rate) if rate else x

    def scaled(self, name: str, x: str, factor: float) -> str:
        return x if factor == 1 else self.op(name, "Mul", x, scalar=whole_if_possible(factor))

    def token(self, name: str, x: str, index: int) -> str:
        return self.op(name, "StridedSlice", x, begin=[0, index], end=[0, 0], end_mask=1, shrink_axis_mask=2)

    def loss(self, logits: str, labels: str) -> str:
        return self.op("loss", "SparseSoftmaxCrossEntropyWithLogits", logits, labels)
