"""A step of several passes: microbatches through the chunks of a pipeline, which may have one stage."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from autoshard_cli.frameworks.torch.adjoint import _Linear
from autoshard_cli.frameworks.torch.operator_runtime.network import _count, _wide, stage
from autoshard_cli.frameworks.torch.operator_runtime.sends import _Message, _peer, _Sends
from autoshard_cli.frameworks.torch.operator_runtime.settings import (
    BATCH_DIMS,
    FILL_DRAIN,
    INTERLEAVE,
    MICROBATCHES,
    PARAMETERS,
    RESULTS,
    ROUTES,
    STAGES,
)
from autoshard_cli.frameworks.torch.operator_runtime.step import Values, _microbatch_of, _Step
from autoshard_cli.schedule.order import Pass, Schedule
from autoshard_cli.schedule.simulation import simulate

Gradients = Sequence[Tensor | None]


def _taken(chunk: int, microbatch: int, backward: bool) -> list[_Message]:
    routes = [x for x in ROUTES if (x.source == chunk and x.gradient if backward else x.target == chunk)]
    return [_Message(route, microbatch, backward) for route in routes]


def _made(chunk: int, microbatch: int, backward: bool) -> list[_Message]:
    routes = [x for x in ROUTES if (x.target == chunk and x.gradient if backward else x.source == chunk)]
    return [_Message(route, microbatch, backward) for route in routes]


@functools.cache
def _agenda(own: int) -> list[Pass | _Message]:
    """What a stage runs, sends and receives. All stages follow one simulated clock, so none can wait in a circle."""
    timed: list[tuple[float, bool, Pass | _Message]] = []
    for each in simulate(Schedule(STAGES, INTERLEAVE, MICROBATCHES, FILL_DRAIN), [(1, 2)] * STAGES):
        if each.stage == own:
            timed.append((each.start, True, Pass(each.backward, each.microbatch, each.chunk)))
        timed += [(each.end, False, x) for x in _made(each.chunk, each.microbatch, each.backward) if own in x.stages]
    return [event for *_, event in sorted(timed, key=lambda entry: entry[:2])]


def _accumulate(gradients: Values, name: str, leaf: Tensor) -> None:
    """In float32, without a float32 copy of each microbatch's gradient."""
    if name in gradients:
        gradients[name].add_(leaf.grad)
    else:
        gradients[name] = leaf.grad.to(_wide(leaf.dtype))
    leaf.grad = None


class _Passes:
    """They add up gradients behind leaves of their own, and the backward pass of the results delivers the sums."""

    def __init__(self, step: _Step, weights: Values, given: Values) -> None:
        self.step, self.given, self.sends = step, given, _Sends(step.call.device)
        self.leaves = {name: x.detach().requires_grad_() for name, x in weights.items() if x.requires_grad}
        self.gradients: Values = {}
        for name, leaf in self.leaves.items():
            leaf.register_post_accumulate_grad_hook(functools.partial(_accumulate, self.gradients, name))
        self.weights, self.is_spent = weights | self.leaves, False
        self.results = {name: self._zeros(name) for name in RESULTS}
        self.result_gradients: dict[str, Tensor] = {}
        # An edge leads into a pass's graph without keeping the tensor that left it.
        self.edges: dict[tuple[int, int], dict[str, GradientEdge]] = {}

    def _zeros(self, name: str) -> Tensor:
        shape, dtype = RESULTS[name].shape, getattr(torch, RESULTS[name].dtype)
        is_sum = not shape and dtype.is_floating_point
        return torch.zeros(shape, dtype=_wide(dtype) if is_sum else dtype, device=self.step.call.device)

    def forward(self, trains: bool) -> list[Tensor]:
        """The results, on every stage. If the one result is the loss, the backward passes run in between."""
        at_once = trains and not FILL_DRAIN
        if at_once:
            self.result_gradients = {name: torch.ones_like(x) for name, x in self.results.items()}
        with torch.set_grad_enabled(trains):
            self._run(event for event in _agenda(stage()) if at_once or not event.backward)
        if at_once:
            self._add_copies()
        results, self.results = self.results, {}
        for name, x in results.items() if STAGES > 1 else ():
            dist.broadcast(x, _peer(RESULTS[name].chunk % STAGES), self.step.network.across[tuple(range(STAGES))])
        return list(results.values())

    def backward(self, given: Gradients) -> list[Tensor | None]:
        """The weights' gradients, from those of the results. Each stage reads those of the results that it made."""
        if self.is_spent:
            raise RuntimeError("this call of the model has gone backward already, and its tensors are freed")
        if FILL_DRAIN:
            self.result_gradients = {name: x for name, x in zip(RESULTS, given, strict=True) if x is not None}
            self._run(event for event in _agenda(stage()) if event.backward)
            self._add_copies()
        self.weights, self.given, self.result_gradients, self.is_spent = {}, {}, {}, True
        found = []
        for name in list(self.leaves):  # one at a time, so that both widths are never held at once
            dtype, total = self.leaves.pop(name).dtype, self.gradients.pop(name, None)
            if total is not None and not FILL_DRAIN:
                total.mul_(given[0])
            found.append(None if total is None else total.to(dtype))
        return found

    def _run(self, events: Iterable[Pass | _Message]) -> None:
        for event in events:
            if isinstance(event, _Message):
                self.sends.start(event)
            else:
                (self._backward_pass if event.backward else self._forward_pass)(event.chunk, event.microbatch)
                self.sends.finish()
        self.sends.finish()

    def _forward_pass(self, chunk: int, microbatch: int) -> None:
        received = ((each.route.tensor, self._enter(each)) for each in _taken(chunk, microbatch, backward=False))
        values = self.step.forward(self.weights, self.given, microbatch, chunk, received)
        for message in _made(chunk, microbatch, backward=False):
            self.sends.put(message, values[message.route.tensor])
        for name, result in RESULTS.items():
            if result.chunk == chunk:
                part = self._part(name, self.results[name], microbatch)
                part += values[name].detach().reshape(part.shape)
        self.edges[chunk, microbatch] = {name: get_gradient_edge(x) for name, x in values.items() if x.requires_grad}

    def _enter(self, message: _Message) -> Tensor:
        """As a leaf would be, but kept only if an operator saves it."""
        x = self.sends.take(message)
        if not message.route.gradient:
            return x
        send_back = functools.partial(self.sends.put, message._replace(backward=True))
        return _Linear.apply(torch.empty(0, requires_grad=True), lambda _: x, send_back)

    def _backward_pass(self, chunk: int, microbatch: int) -> None:
        gradients = [(each.route.tensor, self.sends.take(each)) for each in _taken(chunk, microbatch, backward=True)]
        for name, x in self.result_gradients.items():
            if RESULTS[name].chunk == chunk:
                part, dim = self._part(name, x, microbatch), BATCH_DIMS.get(name)
                gradients.append((name, part if dim is None else part.flatten(dim, dim + 1)))
        edges = self.edges.pop((chunk, microbatch))
        if roots := [(edges[name], x) for name, x in gradients if name in edges]:
            torch.autograd.backward(*zip(*roots, strict=True))

    @staticmethod
    def _part(name: str, x: Tensor, microbatch: int) -> Tensor:
        """Of this device's slice of a result. One without a batch dimension is a sum over the microbatches."""
        if name not in BATCH_DIMS:
            return x
        parts = _count(axis for axis, dim in RESULTS[name].split if dim == BATCH_DIMS[name])
        return _microbatch_of(x, BATCH_DIMS[name], parts, microbatch)

    def _add_copies(self) -> None:
        """The stages that hold a copy of one parameter add up their gradients."""
        for name, leaf in self.leaves.items():
            if len(stages := PARAMETERS[name].stages) > 1:
                if name not in self.gradients:
                    self.gradients[name] = leaf.new_zeros(leaf.shape, dtype=_wide(leaf.dtype))
                self.gradients[name] = self.gradients[name].contiguous()
                dist.all_reduce(self.gradients[name], group=self.step.network.across[stages])


class _Results(torch.autograd.Function):
    """Joins the passes' results to the weights."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], backward: Callable[[Gradients], Gradients], *_: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.backward_passes = backward
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.backward_passes(gradients)
