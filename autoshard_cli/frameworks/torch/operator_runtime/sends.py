"""Tensors on their way between the chunks of a pipeline, and their gradients on the way back."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autoshard_cli.frameworks.torch.operator_runtime.network import STAGE_RANKS, stage
from autoshard_cli.frameworks.torch.operator_runtime.records import Route
from autoshard_cli.frameworks.torch.operator_runtime.settings import STAGES


class _Message(NamedTuple):
    route: Route
    microbatch: int
    backward: bool

    @property
    def stages(self) -> tuple[int, int]:
        """The sender and the receiver."""
        source, target = self.route.source % STAGES, self.route.target % STAGES
        return (target, source) if self.backward else (source, target)


def _peer(other_stage: int) -> int:
    return int(other_stage * STAGE_RANKS + dist.get_rank() % STAGE_RANKS)


class _Sends:
    """Those of one rank. A message between two chunks of its own stays where it was put."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: dict[_Message, Tensor] = {}
        self.shapes: dict[tuple[Route, int], torch.Size] = {}
        self.receiving: dict[_Message, dist.Work] = {}
        self.sending: list[tuple[dist.Work, Tensor]] = []

    def put(self, message: _Message, x: Tensor) -> None:
        self.tensors[message] = x.detach()

    def take(self, message: _Message) -> Tensor:
        if message in self.receiving:
            self.receiving.pop(message).wait()
        return self.tensors.pop(message)

    def start(self, message: _Message) -> None:
        """Both ends call it, and neither waits for the tensor."""
        (sender, receiver), (route, microbatch, backward) = message.stages, message
        if not backward:
            self.shapes[route, microbatch] = self._shape(message)
        shape, dtype = self.shapes[route, microbatch], getattr(torch, route.dtype)
        if sender == stage() and message not in self.tensors:  # no gradient reached it
            self.tensors[message] = torch.zeros(shape, dtype=dtype, device=self.device)
        if sender == receiver:
            return
        if sender == stage():
            x = self.tensors.pop(message).contiguous()
            self.sending.append((dist.isend(x, _peer(receiver)), x))
        else:
            x = self.tensors[message] = torch.empty(shape, dtype=dtype, device=self.device)
            self.receiving[message] = dist.irecv(x, _peer(sender))

    def finish(self) -> None:
        """Wait for what is being sent, and let it go."""
        while self.sending:
            self.sending.pop()[0].wait()

    def _shape(self, message: _Message) -> torch.Size:
        (sender, receiver), route = message.stages, message.route
        if sender == stage():
            shape = self.tensors[message].shape
            if route.routed and sender != receiver:
                dist.send(torch.tensor(shape, device=self.device), _peer(receiver))
            return shape
        if not route.routed:
            return torch.Size(route.shape)
        extents = torch.tensor(route.shape, device=self.device)
        dist.recv(extents, _peer(sender))
        return torch.Size(extents.tolist())
