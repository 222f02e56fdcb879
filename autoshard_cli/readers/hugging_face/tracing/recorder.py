"""Record the ATen operators that a model calls on meta tensors, in the form that a `torch.export` archive has."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from msgspec import Struct
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from autoshard_cli.readers.hugging_face.tracing.request import UntraceableError

_MOST_CALLS = 1_000_000
_MOST_CALLS_RUNNING = 10_000  # by one module, with none of another between them
_MOST_EVALUATED = 2**26  # elements of a tensor that is really computed, because a branch depends on it
_MOST_KEPT = 2**22  # elements of a real tensor whose values are remembered
_READS_VALUES = {"aten::item", "aten::_local_scalar_dense", "aten::is_nonzero", "aten::equal", "aten::allclose"}
_MAKE_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)


class Name(Struct, frozen=True):
    """A tensor of the trace."""

    number: int


class RecordedCall(Struct, frozen=True, dict=True):
    operator: Any
    args: Any  # with a Name for each tensor
    kwargs: Any
    outputs: tuple[Name, ...]
    module: str

    @cached_property
    def operands(self) -> list[Name]:
        return [each for each in tree_leaves((self.args, self.kwargs)) if isinstance(each, Name)]


class TensorMetadata(Struct, frozen=True):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, tensor: Any) -> "TensorMetadata":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class UnknownValuesError(UntraceableError):
    """The model asked for a tensor's elements, and they cannot be worked out."""


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[RecordedCall] = []
        self.layouts: list[TensorMetadata] = []  # by a name's number
        self.known: dict[Name, Any] = {}  # real tensors: constants, and a sample of each input
        self.module = ""
        self.is_building = True
        self._running = 0
        self._names: dict[int, tuple[Name, Any]] = {}  # holding each tensor keeps its id from being used again

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Without autograd's dispatch, whole operators such as `linear` arrive here, and not their parts."""
        with torch.inference_mode(), torch.enable_grad(), torch.device("meta"), _RealData(self), self:
            yield

    def new_name(self, layout: TensorMetadata) -> Name:
        self.layouts.append(layout)
        return Name(len(self.layouts) - 1)

    def bind(self, tensor: Any, name: Name | None = None) -> Name:
        name = name or self.new_name(TensorMetadata.of(tensor))
        self._names[id(tensor)] = (name, tensor)
        return name

    def name(self, tensor: Any) -> Name:
        if id(tensor) not in self._names:
            name = self.bind(tensor)
            if not tensor.is_meta and tensor.numel() <= _MOST_KEPT:
                with _disable_current_modes():
                    self.known[name] = tensor.clone()
        return self._names[id(tensor)][0]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = operator._schema
        if schema.name in _READS_VALUES:
            return operator(*tree_map_only(torch.Tensor, self.values, args), **kwargs)
        first = args[0] if args else None
        operands, options = tree_map_only(torch.Tensor, self.name, (args, kwargs))
        if not self.is_building and not schema.is_mutable:  # a model that names the CPU must not allocate there
            args = tree_map_only(torch.Tensor, lambda each: each if each.is_meta else each.to("meta"), args)
            args, kwargs = tree_map_only(torch.device, lambda _: torch.device("meta"), (args, kwargs))
        result = operator(*args, **kwargs)
        tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if (
            schema.is_mutable
            and tensors
            and TensorMetadata.of(tensors[0]) == self.layouts[self.name(tensors[0]).number]
        ):
            # The tensor keeps its name, and the reader follows the write.
            self._append(operator, operands, options, [self.new_name(TensorMetadata.of(each)) for each in tensors])
        elif tensors and (schema.is_mutable or result is not first):
            self._append(operator, operands, options, list(map(self.bind, tensors)))
            if not torch.is_grad_enabled() and not self.is_building:
                for each in (each for each in tensors if each.is_floating_point()):
                    self._append(torch.ops.aten.detach.default, (self.name(each),), {}, [self.bind(each)])
        return result

    def _append(self, operator: Any, args: Any, kwargs: Any, outputs: Sequence[Name]) -> None:
        self._running = self._running + 1 if self.calls and self.calls[-1].module == self.module else 1
        if self._running > _MOST_CALLS_RUNNING and not self.is_building:
            cause = f"{self.module or 'the model'} loops over more than {_MOST_CALLS_RUNNING:,} operators"
            raise UntraceableError(cause, "If it takes one position at a time, a low --dim seq can be traced.")
        self.extend([RecordedCall(operator, args, kwargs, tuple(outputs), self.module)])

    def extend(self, calls: Iterable[RecordedCall]) -> None:
        self.calls += calls
        if len(self.calls) > _MOST_CALLS:
            raise UntraceableError(f"the model calls more than {_MOST_CALLS:,} operators", "Lower --dim layers.")

    def needed_for(self, result: Name) -> list[RecordedCall]:
        """The calls that `result` depends on, with the writes to any tensor that they may share memory with."""
        bases: dict[Name, Name] = {}
        for call in self.calls:
            if any(each.alias_info for each in call.operator._schema.returns) and call.operands:
                bases |= dict.fromkeys(call.outputs, bases.get(call.operands[0], call.operands[0]))
        needed, shared, found = {result}, {bases.get(result, result)}, []
        for call in reversed(self.calls):
            is_write = call.operator._schema.is_mutable and bases.get(call.outputs[0]) in shared
            if is_write or not needed.isdisjoint(call.outputs):
                found.append(call)
                needed.update(operands := call.operands)
                shared.update(bases.get(each, each) for each in operands)
        return found[::-1]

    def values(self, tensor: Any) -> Any:
        return self.evaluate(self.name(tensor)) if tensor.is_meta else tensor

    def evaluate(self, wanted: Name) -> Any:
        """The real tensor, on the sample inputs. Random draws are high, so that LayerDrop keeps every layer."""
        calls = self.needed_for(wanted)
        made = {name for call in calls for name in call.outputs}
        given = {wanted, *(name for call in calls for name in call.operands)} - made
        if not given <= self.known.keys():
            raise UnknownValuesError(f"the steps of {self.module or 'the model'} depend on the values of weights")
        if any(torch.Size(self.layouts[name.number].shape).numel() > _MOST_EVALUATED for name in made):
            raise UnknownValuesError(f"{self.module or 'the model'} branches on a tensor too large to work out")
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            real = {name: self.known[name].clone() for name in given}
            for call in calls:
                args, kwargs = tree_map_only(Name, real.__getitem__, (call.args, call.kwargs))
                args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
                result = call.operator(*args, **kwargs)
                if call.operator._schema.name in ("aten::rand", "aten::uniform_"):
                    result.fill_(1)
                real.update(zip(call.outputs, tree_leaves(result), strict=False))
        return real[wanted]


def _as_index(index: Any) -> Any:
    """PyTorch would make a list of positions into a meta tensor."""
    if isinstance(index, list | range) and index and all(isinstance(each, int) for each in index):
        with _disable_current_modes():
            return torch.tensor(index, device="cpu")
    return index


class _RealData(TorchFunctionMode):
    """Keep the numbers that go into a meta tensor from Python, and supply those that are read back out."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] = {}) -> Any:
        if function is torch.Tensor.tolist:
            real = self.recorder.values(args[0])
            with _disable_current_modes():
                return real.tolist()
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = tuple(map(_as_index, args[1])) if isinstance(args[1], tuple) else _as_index(args[1])
            args = (args[0], index, *args[2:])
        if function in _MAKE_FROM_DATA and args and not isinstance(args[-1], torch.Tensor):
            data = tree_map_only(torch.Tensor, self.recorder.values, args[-1])
            dtype = kwargs.get("dtype") or (args[0].dtype if function is torch.Tensor.new_tensor else None)
            with _disable_current_modes():
                real = torch.tensor(data, dtype=dtype, device="cpu")
            return real.to(kwargs.get("device") or "meta")
        return function(*args, **(kwargs or {}))
