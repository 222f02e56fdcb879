"""Random chains of views, simplified as they are built, against numpy."""

import random

import numpy as np
import pytest

from autoshard_cli.readers.imported.lowering import elementwise, indexing, products, slices, views
from autoshard_cli.readers.imported.lowering.assembly import assemble
from autoshard_cli.readers.imported.lowering.constants import constant
from autoshard_cli.readers.imported.lowering.draft import INPUT, PARAMETER, Draft
from autoshard_cli.verify.reference import run_unsharded


class Chain:
    """Each step takes a value and its array, and returns the next pair."""

    def __init__(self, seed):
        self.draw, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.draft, self.fed, self.flops = Draft("float32", False), {}, 0

    def leaf(self, kind, shape):
        name = f"t{len(self.fed)}"
        self.fed[name] = self.numbers.standard_normal(shape)
        roles = {"is_data": True, "attrs": {"dim_names": ()}} if kind == INPUT else {"is_learned": True}
        return self.draft.leaf(kind, name, shape, "float32", **roles), self.fed[name]

    def reshape(self, x, a):
        shape, left = [], a.size
        while len(shape) < self.draw.randrange(5):
            shape.append(self.draw.choice([n for n in range(1, min(left, 24) + 1) if left % n == 0]))
            left //= shape[-1]
        return views.reshape(x, [*shape, left]), a.reshape([*shape, left])

    def regroup(self, x, a):
        lead = a.size // a.shape[-1]
        parts = self.draw.choice([n for n in (1, 2, 3) if lead % n == 0])
        shape = self.draw.choice([(lead,), (parts, lead // parts)]) + a.shape[-1:]
        return views.reshape(x, shape), a.reshape(shape)

    def transpose(self, x, a):
        perm = self.draw.sample(range(a.ndim), a.ndim)
        return views.transpose(x, perm), a.transpose(perm)

    def broadcast(self, x, a):
        axis = self.draw.randint(0, a.ndim)
        shape = (*a.shape[:axis], 2, *a.shape[axis:])
        return views.broadcast(views.unsqueeze(x, axis), shape), np.broadcast_to(np.expand_dims(a, axis), shape)

    def take(self, x, a):
        axis = self.draw.randrange(a.ndim)
        start, step = self.draw.randrange(a.shape[axis]), self.draw.choice([1, 1, 2, -1])
        return slices.take(x, axis, start, None, step), a[(slice(None),) * axis + (slice(start, None, step),)]

    def halves(self, x, a):
        axis = self.draw.randrange(a.ndim)
        half = a.shape[axis] // 2
        parts = slices.split(x, axis, [half, a.shape[axis] - half])
        return slices.concat(parts[::-1], axis), np.roll(a, -half, axis)

    def gate(self, x, a):
        axis = self.draw.choice([at for at, n in enumerate(a.shape) if n % 2 == 0] or [None])
        if axis is None:
            return x, a
        return elementwise.subtract(*slices.split(x, axis, [a.shape[axis] // 2] * 2)), np.subtract(
            *np.split(a, 2, axis)
        )

    def gather(self, x, a):
        axis = self.draw.randrange(a.ndim)
        ids = self.draw.choice([self.numbers.integers(-a.shape[axis], a.shape[axis], (2, 2)), np.arange(a.shape[axis])])
        return indexing.gather(x, axis, constant(self.draft, ids, "int64")), a.take(ids, axis)

    def total(self, x, a):
        axis = self.draw.randrange(a.ndim)
        return elementwise.reduce("ReduceSum", x, axis, True), a.sum(axis, keepdims=True)

    def dense(self, x, a):
        (weight, w), (bias, b) = self.leaf(PARAMETER, (a.shape[-1], 12)), self.leaf(PARAMETER, (12,))
        self.flops += 24 * a.size
        return elementwise.add(products.matmul(x, weight), bias), a @ w + b


STEPS = [
    "reshape",
    "reshape",
    "regroup",
    "transpose",
    "broadcast",
    "take",
    "halves",
    "gate",
    "gather",
    "total",
    "dense",
]


@pytest.mark.parametrize("first_seed", [0, 100, 200])
def test_simplifying_changes_neither_values_nor_flops(first_seed):
    for seed in range(first_seed, first_seed + 100):
        chain = Chain(seed)
        x, array = chain.leaf(INPUT, (2, 3, 4))
        for step in chain.draw.choices(STEPS, k=7):
            x, array = getattr(chain, step)(x, array)
        graph = assemble(chain.draft, "chain", [elementwise.unary("Neg", x)], {})
        np.testing.assert_allclose(run_unsharded(graph, chain.fed)[graph.outputs[0]], -array, atol=1e-9, err_msg=seed)
        assert graph.forward_flops == chain.flops, seed
