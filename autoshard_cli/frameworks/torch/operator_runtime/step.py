"""One call of the model: the operators in order, recomputation and microbatches."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from autoshard_cli.frameworks.torch.adjoint import _Linear
from autoshard_cli.frameworks.torch.operator_runtime.block import _LAST_USE, _VARYING, Block, ModelCall
from autoshard_cli.frameworks.torch.operator_runtime.kernels import KERNELS
from autoshard_cli.frameworks.torch.operator_runtime.network import (
    _slice,
    _wide,
)
from autoshard_cli.frameworks.torch.operator_runtime.records import Axes, MeshMove, Op
from autoshard_cli.frameworks.torch.operator_runtime.settings import (
    BATCH_DIMS,
    DATA_AXES,
    FORMS,
    INPUTS,
    MICROBATCHES,
    OPERATORS,
    PARAMETERS,
    PLACEMENTS,
    RESULTS,
    SUM_GRADIENTS_IN_FLOAT32,
)

Values = dict[Any, Tensor]


class _Regathered:
    """A gathered tensor that backward needs. The shard is kept, and gathered again once for all its uses."""

    def __init__(self, gather: Callable[[], Tensor]) -> None:
        self.gather, self.uses, self.whole = gather, 0, None

    def view(self, *geometry: Any) -> Tensor:
        whole = self.gather() if self.whole is None else self.whole
        self.uses -= 1
        self.whole = whole if self.uses > 0 else None
        return whole.as_strided(*geometry)


class _Step:
    """One call of the model."""

    def __init__(self, call: ModelCall, state: Values, own: set[str]) -> None:
        """`state` has the local slices of the parameters. `own` names the inputs that hold one replica's samples."""
        self.call, self.network, self.state, self.own = call, call.network, state, own
        self.regathered: weakref.WeakKeyDictionary[Any, _Regathered] = weakref.WeakKeyDictionary()

    def weights(self) -> Values:
        """Each parameter's local rows in the plan's type. On the way back, its replicas add up their gradients."""
        found = {}
        for name, parameter in PARAMETERS.items():
            x, dtype = self.state[name], getattr(torch, parameter.dtype)
            if x.requires_grad:
                replicas = tuple(axis for axis, each in enumerate(PLACEMENTS[name]) if each.is_replicate())
                add = functools.partial(self._add_replicas, axes=replicas)
                x = _Linear.apply(x, functools.partial(torch.Tensor.to, dtype=dtype), add)
            elif parameter.gather and not parameter.frozen:
                x = x.to(dtype)
            found[name] = self._fetch(name, x) if parameter.gather_once else x
        return found

    def _add_replicas(self, gradient: Tensor, axes: Axes) -> Tensor:
        return self.network.reduce(gradient.to(_sum_dtype(gradient)), axes) if axes else gradient

    def _fetch(self, name: str, x: Tensor) -> Tensor:
        return self._moved(x, PARAMETERS[name].gather, _sum_dtype(x))

    def _moved(self, x: Tensor, moves: Iterable[MeshMove], gradient_dtype: torch.dtype | None = None) -> Tensor:
        for move in moves:
            shard, x = x.detach(), self.network.move(x, move, gradient_dtype)
            if move.again:
                gather = functools.partial(self.network.gather, shard, move.axes, move.concat)
                self.regathered[x.untyped_storage()] = _Regathered(gather)
        return x

    def _pack(self, x: Tensor) -> Any:
        source = self.regathered.get(x.untyped_storage())
        if source is None:
            return x.detach().detach  # a function that gives it back, with no cycle through its graph
        source.uses += 1
        return functools.partial(source.view, x.shape, x.stride(), x.storage_offset())

    def _run(self, op: Op, values: Values, microbatch: int) -> None:
        form, inputs = FORMS[op.form], []
        dtypes = [getattr(torch, dtype) for dtype in form.dtypes]
        for slot, name in enumerate(op.inputs):
            if name not in values:
                values[name] = self._fetch(name, values["stored", name])
            inputs.append(self._moved(values[name], (form.before or {}).get(slot, ())).to(dtypes[slot]))
        results = KERNELS[form.type](Block(self.call, op, microbatch), *inputs)
        results = results if isinstance(results, tuple) else (results,)
        for slot, (name, result) in enumerate(zip(op.outputs, results, strict=True)):
            values[name] = self._moved(result.to(dtypes[len(inputs) + slot]), (form.after or {}).get(slot, ()))

    def _run_all(self, ops: Iterable[Op], values: Values, microbatch: int) -> None:
        """Each tensor is let go after its last use."""
        for op in ops:
            self._run(op, values, microbatch)
            for name in (*op.inputs, *op.outputs):
                if name not in RESULTS and _LAST_USE.get(name, op.name) == op.name:
                    values.pop(name, None)

    def _run_on_copy(self, ops: Iterable[Op], values: Values, microbatch: int) -> Values:
        values = values.copy()
        self._run_all(ops, values, microbatch)
        return values

    def constants(self, weights: Values) -> Values:
        values = self._start(weights)
        for op in OPERATORS:
            if op.constant:
                self._run(op, values, 0)
        return {name: values[name] for op in OPERATORS if op.constant for name in op.outputs}

    @staticmethod
    def _start(weights: Values) -> Values:
        """A parameter that is still to be gathered waits under another key until its first use."""
        waiting = {name for name, each in PARAMETERS.items() if each.gather and not each.gather_once}
        return {("stored", name) if name in waiting else name: x for name, x in weights.items()}

    def _arrive(self, name: str, x: Tensor, microbatch: int) -> Tensor:
        """This device's slice of an input or a constant, for one microbatch."""
        if isinstance(x, DTensor):
            return x.to_local()
        x = x.chunk(MICROBATCHES, BATCH_DIMS[name])[microbatch] if name in BATCH_DIMS else x
        split = INPUTS[name].split if name in INPUTS else ()
        if name in self.own:
            held = tuple((axis, BATCH_DIMS[name]) for axis in DATA_AXES)
            if tuple(pair for pair in split if pair[1] == BATCH_DIMS[name])[: len(held)] == held:
                split = tuple(pair for pair in split if pair not in held)
            else:  # its first consumer wants other replicas' samples too
                x = self.network.gather(x.to(self.call.device), DATA_AXES, held)
        return _slice(x, split, self.network.place).to(self.call.device)

    def forward(self, weights: Values, given: Values, microbatch: int) -> list[Tensor]:
        values = self._start(weights) | {name: self._arrive(name, x, microbatch) for name, x in given.items()}
        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack()):
            for segment, ops in _SEGMENTS:
                if segment and torch.is_grad_enabled():
                    run = functools.partial(self._run_on_copy, ops, values, microbatch)
                    values = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
                else:
                    self._run_all(ops, values, microbatch)
        return [values[name] for name in RESULTS]

    def accumulate(self, weights: Values, given: Values) -> Tensor:
        """The loss over all microbatches. Each goes backward at once; the loss's own backward delivers the sum."""
        trained = {name: x for name, x in weights.items() if x.requires_grad}
        leaves = {name: x.detach().requires_grad_() for name, x in trained.items()}
        for leaf in leaves.values():
            leaf.grad_dtype = _wide(leaf.dtype)
        losses = []
        for microbatch in range(MICROBATCHES):
            [loss] = self.forward(weights | leaves, given, microbatch)
            if loss.requires_grad:
                loss.backward()
            losses.append(loss.detach())
        return _Accumulated.apply(torch.stack(losses).sum(), [x.grad for x in leaves.values()], *trained.values())


class _Accumulated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *weights: Tensor) -> Tensor:
        ctx.gradients, ctx.dtypes = gradients, [x.dtype for x in weights]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        for at, dtype in enumerate(ctx.dtypes):  # one at a time, so that both widths are never held at once
            gradients[at] = None if gradients[at] is None else gradients[at].mul_(scale).to(dtype)
        return None, None, *gradients


def _sum_dtype(x: Tensor) -> torch.dtype:
    return _wide(x.dtype) if SUM_GRADIENTS_IN_FLOAT32 else x.dtype


_SEGMENTS = [(segment, list(ops)) for segment, ops in itertools.groupby(_VARYING, lambda op: op.segment)]
