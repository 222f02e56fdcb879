"""Seeded random graphs and options. AUTOSHARD_EXAMPLES sets how many each property test runs."""

import os
from contextlib import suppress
from math import prod

from msgspec.structs import replace

from autoshard_cli.errors import InputError
from autoshard_cli.graph.builder import GraphBuilder
from autoshard_cli.graph.model import Parameter
from autoshard_cli.ops.library import BUILT_IN
from tests.graphs import every_strategy

EXTENTS = (1, 2, 3, 4, 4, 5, 6, 6, 8, 8, 10, 12, 12, 14, 18, 22, 24)
UNARY = [d.name for d in BUILT_IN.values() if d.family == "activation" and d.arity == (1, 1) and not d.kinds]
BINARY = ["Add", "Add", "Add", "Sub", "Mul", "Mul", "Div", "Maximum", "Minimum", "Pow", "FloorDiv", "Atan2"]
REDUCTIONS = ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"]


def seeds(default):
    first = int(os.environ.get("AUTOSHARD_FIRST_SEED", 0))
    return range(first, first + int(os.environ.get("AUTOSHARD_EXAMPLES", default)))


def factorisation(random, number, parts):
    """`parts` whole numbers whose product is `number`."""
    found = []
    for _ in range(parts - 1):
        found.append(random.choice([each for each in range(1, number + 1) if number % each == 0]))
        number //= found[-1]
    return [*found, number]


class Grower:
    """Adds operators at random. With `by_sample`, dimension 0 stays the batch and samples never meet."""

    def __init__(self, random, by_sample=False):
        self.random, self.first = random, int(by_sample)
        self.builder = GraphBuilder("random")
        self.pool = []

    def shape(self, name):
        return list(self.builder.tensors[name].shape)

    def op(self, kind, *inputs, **attrs):
        return self.builder.add_op(f"op{len(self.builder.ops)}", kind, inputs, attrs)

    def weight(self, shape):
        """A new parameter, or often one that another operator reads too."""
        alike = [name for name in self.builder.parameters if self.shape(name) == list(shape)]
        if alike and self.random.random() < 0.5:
            return self.random.choice(alike)
        name = f"w{len(self.builder.parameters)}"
        self.builder.add_parameter(name, shape, parameter=Parameter(trainable=self.random.random() < 0.9))
        return name

    def data(self, shape, dtype=None):
        name = f"x{len(self.builder.inputs)}"
        self.builder.add_input(name, shape, dtype)
        return name

    def axis(self, x):
        return self.random.randrange(self.first, len(self.shape(x)))

    def partner(self, x):
        return self.random.choice([name for name in self.pool if self.shape(name) == self.shape(x)] or [x])

    def grow(self):
        x = self.pool[-1] if self.random.random() < 0.7 else self.random.choice(self.pool)
        moves = [self.unary, self.branch, self.branch, self.broadcast, self.product, self.product, self.product]
        moves += [self.reshape, self.reshape, self.transpose, self.reduce, self.normalise, self.regroup, self.other]
        with suppress(InputError):
            made = self.random.choice(moves)(x)
            self.pool += [name for name in made if self.is_usable(name)]

    def is_usable(self, name):
        tensor = self.builder.tensors[name]
        return tensor.dtype == "float32" and self.first < len(tensor.shape) < 5 and tensor.elements < 20_000

    def unary(self, x):
        return self.op(self.random.choice(UNARY), x)

    def branch(self, x):
        return self.op(self.random.choice(BINARY), x, self.partner(x))

    def broadcast(self, x):
        shape = [extent if self.random.random() < 0.7 else 1 for extent in self.shape(x)[self.axis(x) :]]
        return self.op(self.random.choice(BINARY), *self.random.sample([x, self.weight(shape)], 2))

    def product(self, x):
        inner, outer = self.shape(x)[-1], self.random.choice([*EXTENTS, *self.shape(x)[-1:] * 8])
        match self.random.randrange(5):
            case 3:
                halves = self.op("Split", self.weight([inner, 2 * outer]), axis=1, output_num=2)
                return self.op("Mul", *self.op("MatMul", x, halves[0]), *self.op("MatMul", x, halves[1]))
            case 0:
                return self.op("Dense", x, self.weight([outer, inner]), self.weight([outer]))
            case 1:
                return self.op("MatMul", x, *self.op("Transpose", self.weight([outer, inner]), perm=[1, 0]))
            case 2 if len(self.shape(x)) > 2 * self.first:
                return self.op("BatchMatMul", x, self.partner(x), transpose_b=True)
        return self.op("MatMul", x, self.weight([inner, outer]), forward_reduce_scatter=self.random.random() < 0.3)

    def reshape(self, x):
        kept, rest = self.shape(x)[: self.first], prod(self.shape(x)[self.first :])
        return self.op("Reshape", x, shape=kept + factorisation(self.random, rest, self.random.randint(1, 3)))

    def transpose(self, x):
        axes = range(self.first, len(self.shape(x)))
        return self.op("Transpose", x, perm=[*range(self.first), *self.random.sample(axes, len(axes))])

    def reduce(self, x):
        kind = self.random.choice([*REDUCTIONS, "ArgMaxWithValue"])
        return self.op(kind, x, axis=self.axis(x), keep_dims=self.random.random() < 0.5)

    def normalise(self, x):
        last = self.shape(x)[-1:]
        match self.random.randrange(3):
            case 0:
                return self.op(self.random.choice(["Softmax", "LogSoftmax"]), x, axis=self.axis(x))
            case 1:
                return self.op("RMSNorm", x, self.weight(last))
        return self.op("LayerNorm", x, self.weight(last), self.weight(last), begin_norm_axis=-1, begin_params_axis=-1)

    def regroup(self, x):
        match self.random.randrange(4):
            case 0:
                return self.op("Split", x, axis=self.axis(x), output_num=2)
            case 1:
                return self.op("Tile", x, multiples=[1] * (len(self.shape(x)) - 1) + [2])
        return self.op(self.random.choice(["Concat", "Stack"]), x, self.partner(x), axis=self.axis(x))

    def other(self, x):
        shape = self.shape(x)
        match self.random.randrange(6):
            case 0:
                return self.op("Dropout", x, keep_prob=0.7)
            case 1:
                table = self.weight([self.random.choice(EXTENTS), shape[-1]])
                ids = self.builder.inputs[0]
                if self.builder.tensors[ids].dtype != "int32" or self.shape(ids) != shape[:-1]:
                    ids = ids if self.first else self.data(shape[:-1], "int32")
                return self.op("Add", x, *self.op("Gather", table, ids, axis=0))
            case 2:
                return self.op("Add", x, *self.op("Sin", *self.op("Range", start=0.5, limit=shape[-1], delta=1.0)))
            case 3 if len(shape) == 4:
                return self.op("Attention", x, self.partner(x), self.partner(x), causal=True)
            case 4 if len(shape) == 3:
                return self.op("Conv1D", x, self.weight([4, shape[1], 3]), pad_mode="same")
        return self.op("Select", *self.op("Greater", x, self.partner(x)), x, self.partner(x))

    def finish(self):
        last = self.pool[-1] if self.pool[-1] in self.builder.tensors.keys() - self.builder.inputs else None
        loss = last or self.op("Tanh", self.pool[-1])[0]
        if self.random.random() < 0.7:
            loss = self.op(self.random.choice(REDUCTIONS[:2]), loss)[0]
        return self.builder.finish(loss)


def random_graph(random):
    grower = Grower(random)
    grower.pool.append(grower.data(random.choices(EXTENTS, k=random.randint(1, 3))))
    for _ in range(random.randint(1, 9)):
        grower.grow()
    return grower.finish()


def random_model(random):
    """Identical layers over a batch, which pipelines and microbatches need. Its head may share the embedding."""
    grower = Grower(random, by_sample=True)
    batch, hidden, words = random.choice([4, 8, 12, 24]), random.choice([4, 6, 8, 12]), random.choice([6, 7, 8, 12])
    ids = grower.data([batch, *random.choices([2, 3, 4, 6], k=random.randint(0, 1))], "int32")
    grower.builder.add_parameter("table", [words, hidden])
    (x,) = first = grower.op("Gather", "table", ids, axis=0)
    recipe, layers = random.random(), random.randint(2, 5)
    for layer in range(layers):
        grower.random, grower.pool = type(random)(recipe), [x]
        grower.weight = _own_weights(grower, layer)
        for _ in range(grower.random.randint(1, 4)):
            grower.grow()
        size = prod(grower.shape(grower.pool[-1])[1:])
        (flat,) = grower.op("Reshape", grower.pool[-1], shape=[batch, size])
        (mixed,) = grower.op("MatMul", flat, grower.weight([size, prod(grower.shape(x)[1:])]))
        (x,) = grower.op("Add", x, *grower.op("Reshape", mixed, shape=grower.shape(x)))
    if random.random() < 0.3:
        (x,) = grower.op("Mul", x, *first)
    head = "table" if random.random() < 0.5 else grower.weight([words, hidden])
    (logits,) = grower.op("MatMul", x, head, transpose_b=True)
    if random.random() < 0.5:
        return grower.builder.finish(grower.op("SparseSoftmaxCrossEntropyWithLogits", logits, ids)[0])
    grower.random, grower.pool = random, [logits]
    return grower.finish()


def _own_weights(grower, layer):
    def weight(shape):
        name = f"layer{layer}.w{len(grower.builder.parameters)}"
        grower.builder.add_parameter(name, shape)
        return name

    return weight


def with_pins(random, graph, devices, share):
    def pinned(op):
        return replace(op, strategy=random.choice(list(every_strategy(op.rule, devices))))

    return replace(graph, ops=tuple(pinned(op) if random.random() < share else op for op in graph.ops))


def random_options(random):
    settings = {"all_to_all": random.random() < 0.8, "repeat_axis": random.choice(["left", "right"])}
    rare = [{"full_batch": True}, {"epsilon": 0.5}, {"fully_use_devices": False}, {"elementwise_follow": True}]
    options = {"settings": settings | random.choice([{}] * 8 + [*rare, {"grad_accumulation_step": 2}])}
    options |= random.choice(
        [{}, {}, {"zero": 1}, {"zero": 2}, {"zero": 3}, {"optimizer_shard": True}]
        + [{"optimizer_shard": True, "optimizer_shard_size": size} for size in (2, 3)]
    )
    options |= random.choice(
        [{}] * 8
        + [{"search": search} for search in ("data-parallel", "recursive", "propagation")]
        + [{"target": target} for target in ("mindspore", "jax", "torch", "megatron")]
        + [{"cost_model": "bytes"}, {"phase": "inference"}]
    )
    return options | {"recompute": random.choice([None, None, "selective", "full"])}
