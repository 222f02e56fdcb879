"""One pass of a microbatch through a chunk of the model: the operators in order, and recomputation."""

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
from autoshard_cli.frameworks.torch.operator_runtime.block import Block, ModelCall
from autoshard_cli.frameworks.torch.operator_runtime.kernels import KERNELS
from autoshard_cli.frameworks.torch.operator_runtime.network import (
    _slice,
    _wide,
)
from autoshard_cli.frameworks.torch.operator_runtime.records import Axes, MeshMove, Op
from autoshard_cli.frameworks.torch.operator_runtime.settings import (
    BATCH_BLOCKS,
    BATCH_DIMS,
    DATA_AXES,
    FORMS,
    INPUTS,
    MICROBATCHES,
    OPERATORS,
    PARAMETERS,
    PLACEMENTS,
    REPLICAS,
    RESULTS,
    ROUTES,
    SUM_GRADIENTS_IN_FLOAT32,
)

Values = dict[Any, Tensor]


class _Chunk:
    """The operators that a stage runs in one pass. Without a pipeline, that is all of them."""

    def __init__(self, number: int) -> None:
        ops = [op for op in OPERATORS if op.chunk == number and not op.constant]
        self.segments = [(segment, list(each)) for segment, each in itertools.groupby(ops, lambda op: op.segment)]
        self.last_use = {name: op.name for op in ops for name in op.inputs}
        self.leaving = {name for name, result in RESULTS.items() if result.chunk == number}
        self.leaving |= {route.tensor for route in ROUTES if route.source == number}


_chunk = functools.cache(_Chunk)


def _microbatch_of(x: Tensor, dim: int, parts: int, microbatch: int) -> Tensor:
    """A view of `x`, which is one of so many `parts` of the batch. It has a further dimension, for the blocks."""
    return x.unflatten(dim, (BATCH_BLOCKS // parts, MICROBATCHES, -1)).select(dim + 1, microbatch)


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
            if name not in self.state:  # it is another stage's
                continue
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
            chunk = _chunk(op.chunk)
            for name in (*op.inputs, *op.outputs):
                if name not in chunk.leaving and chunk.last_use.get(name, op.name) == op.name:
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
        if MICROBATCHES > 1 and (dim := BATCH_DIMS.get(name)) is not None:
            x = _microbatch_of(x, dim, REPLICAS if name in self.own else 1, microbatch).flatten(dim, dim + 1)
        split = INPUTS[name].split if name in INPUTS else ()
        if name in self.own:
            held = tuple((axis, BATCH_DIMS[name]) for axis in DATA_AXES)
            if tuple(pair for pair in split if pair[1] == BATCH_DIMS[name])[: len(held)] == held:
                split = tuple(pair for pair in split if pair not in held)
            else:  # its first consumer wants other replicas' samples too
                x = self.network.gather(x.to(self.call.device), DATA_AXES, held)
        return _slice(x, split, self.network.place).to(self.call.device)

    def forward(
        self, weights: Values, given: Values, microbatch: int, number: int, received: Iterable[tuple[str, Tensor]] = ()
    ) -> Values:
        """What leaves the chunk of that `number`."""
        chunk, values = _chunk(number), self._start(weights) | dict(received)
        values |= {name: self._arrive(name, x, microbatch) for name, x in given.items() if name in chunk.last_use}
        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack()):
            for segment, ops in chunk.segments:
                if segment and torch.is_grad_enabled():
                    run = functools.partial(self._run_on_copy, ops, values, microbatch)
                    values = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
                else:
                    self._run_all(ops, values, microbatch)
        return {name: values[name] for name in chunk.leaving}


def _sum_dtype(x: Tensor) -> torch.dtype:
    return _wide(x.dtype) if SUM_GRADIENTS_IN_FLOAT32 else x.dtype
