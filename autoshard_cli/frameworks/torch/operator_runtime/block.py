"""What a kernel is given."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autoshard_cli.frameworks.torch.operator_runtime.network import (
    Network,
    _count,
    _index,
)
from autoshard_cli.frameworks.torch.operator_runtime.records import Axes, Op
from autoshard_cli.frameworks.torch.operator_runtime.settings import (
    FORMS,
    OPERATORS,
    RESULTS,
)

Kernel = Callable[..., Tensor | tuple[Tensor, ...]]  # kernel(block, *inputs)

_USED = {*RESULTS, *(name for op in OPERATORS if not op.constant for name in op.inputs)}


class ModelCall(NamedTuple):
    """What the kernels of one call of the model share."""

    network: Network
    device: torch.device
    training: bool
    seed: int
    statistics: dict[str, list[Any]]  # the running mean and variance of each batch normalisation
    updated: set[str]  # those that have seen this batch, so that recomputation leaves them alone


class Block:
    """What a kernel sees: this device's block of one operator, during one microbatch."""

    def __init__(self, call: ModelCall, op: Op, microbatch: int) -> None:
        self.call, self.op, self.name, self.form = call, op, op.name, FORMS[op.form]
        self.network, self.device, self.training = call.network, call.device, call.training
        self.place = (*call.network.place, microbatch)
        self.attrs, self.shape = self.form.attrs or {}, self.form.shapes[0]
        self.dtype = getattr(torch, self.form.dtypes[len(op.inputs)])

    def size(self, factor: str) -> int:
        return self.form.factors[factor][0]

    def axes(self, factor: str) -> Axes:
        return self.form.factors[factor][1]

    def full(self, factor: str) -> int:
        return self.size(factor) * _count(self.axes(factor))

    def offset(self, factor: str) -> int:
        return self.size(factor) * _index(self.axes(factor), self.place)

    def positions(self, factor: str) -> Tensor:
        return self.offset(factor) + torch.arange(self.size(factor), device=self.device)

    def total(self, x: Tensor) -> Tensor:
        return self.network.total(x, self.form.talk)

    def largest(self, x: Tensor) -> Tensor:
        return self.network.reduce(x.detach(), self.form.talk, dist.ReduceOp.MAX)

    @contextlib.contextmanager
    def random(self) -> Iterator[None]:
        """Replicas of a block draw the same numbers, and so does its recomputation. Other blocks draw their own."""
        on_cpu, devices = self.device.type == "cpu", torch.get_device_module(self.device)
        generator = torch.default_generator if on_cpu else devices.default_generators[self.device.index]
        state = generator.get_state()
        offsets = [self.offset(factor) for factor in self.form.factors]
        generator.manual_seed(hash((self.call.seed, *self.name.encode(), *offsets)) % 2**63)
        try:
            yield
        finally:
            generator.set_state(state)
