"""What a kernel sees of the device that runs it.

A kernel is `kernel(shard, *inputs)` and returns one array or a tuple of them. It takes every size that may be cut or
shrunk from `shard`, never from its attributes. A kernel with exchanges is a generator: it yields one `Share` for each
of its rule's exchanges, in order, and is sent the result.
"""

import importlib
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from msgspec import Struct

from autoshard_cli.ops.rule import Dims, Rule, Shape

Array = Any
Kernel = Callable[..., Any]


class _DifferentiableNumpy:
    """`autograd.numpy`, imported on first use because planning never runs a kernel."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(importlib.import_module("autograd.numpy"), name)
        setattr(self, name, value)
        return value


np: Any = _DifferentiableNumpy()


class Share(Struct, frozen=True):
    """One device's part in an exchange."""

    value: Array
    ties: Array = 1  # for max and min: how many local elements attain `value`, so that all ties share the gradient
    fill: float = 0.0  # for a halo: what lies beyond the tensor's edge


class Shard(Struct, frozen=True):
    """The block of an operator's factors that one device computes. Unsharded, it is all of them."""

    rule: Rule
    attrs: Mapping[str, Any]
    sizes: tuple[int, ...]  # of each factor, here
    offsets: tuple[int, ...]
    seed: int  # the operator's, the same on every device

    def size(self, factor: str) -> int:
        return self.sizes[self.rule.index(factor)]

    def offset(self, factor: str) -> int:
        return self.offsets[self.rule.index(factor)]

    def full(self, factor: str) -> int:
        return self.rule.factors[self.rule.index(factor)].size

    def shape(self, dims: Dims) -> Shape:
        return tuple(prod(self.sizes[f] for f in dim) for dim in dims)

    @property
    def output_shape(self) -> Shape:
        return self.shape(self.rule.outputs[0])
