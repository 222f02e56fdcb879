"""Run one layer of each kind, and copy its calls for the others.

Two layers are of one kind if their modules, settings, weights' shapes and arguments are alike, and neither uses its
index. So a layer that scales by its depth, or leaves state behind for a later one, is run in its own right.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any, NoReturn

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map_only

from autoshard_cli.readers.hugging_face.tracing.recorder import Name, RecordedCall, Recorder, TensorMetadata
from autoshard_cli.readers.hugging_face.tracing.request import UntraceableError

_INDEX = re.compile(r"(layer|block)_(idx|id|index|number|num)")
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
_OF_EVERY_MODULE = {*vars(torch.nn.Module()), "forward"} - {"training"}


class _HiddenIndex:
    """Stands for a layer's index, and fails when it is used."""

    def _fail(self, *_: object) -> NoReturn:
        raise TypeError("the layer uses its index")

    __eq__ = __ne__ = __bool__ = __hash__ = __str__ = __repr__ = _fail


class _Template(Struct, frozen=True):
    path: str
    given: list[Name]  # the layer's arguments and weights
    calls: list[RecordedCall]
    result: Any  # with a Name for each tensor


def stacks(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost lists of modules, with their paths."""
    for name, child in module.named_children():
        if isinstance(child, torch.nn.ModuleList):
            yield f"{path}{name}", child
        else:
            yield from stacks(child, f"{path}{name}.")


class LayerCopier:
    def __init__(self, recorder: Recorder, model: Any) -> None:
        self.recorder = recorder
        self.templates: dict[object, _Template | None] = {}  # None: layers of this kind cannot be copied
        layers = {layer: f"{path}.{at}" for path, stack in stacks(model) for at, layer in stack.named_children()}
        for layer, path in layers.items():
            layer.forward = update_wrapper(partial(self._forward, layer, path, layer.forward), layer.forward)

    def _forward(self, layer: Any, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        kind, tensors = _kind(layer, (args, kwargs))
        if kind is not None and kind not in self.templates:
            start, given = len(self.recorder.calls), list(map(self.recorder.name, tensors))
            self.templates[kind] = None
            try:
                with _hidden_indices(layer):
                    result = forward(*args, **kwargs)
            except UntraceableError:
                raise
            except Exception:  # a fault that has another cause comes again below
                del self.recorder.calls[start:]
                self.recorder.module = path
            else:
                kind_after, tensors_after = _kind(layer, (args, kwargs))
                is_unchanged = kind_after == kind and list(map(self.recorder.name, tensors_after)) == given
                if is_unchanged and _is_plain(tree_flatten(result)[0]):
                    named = tree_map_only(torch.Tensor, self.recorder.name, result)
                    self.templates[kind] = _Template(path, given, self.recorder.calls[start:], named)
                return result
        template = self.templates.get(kind)
        return self._copy(template, path, tensors) if template else forward(*args, **kwargs)

    def _copy(self, template: _Template, path: str, tensors: list[Any]) -> Any:
        recorder = self.recorder
        names = dict(zip(template.given, map(recorder.name, tensors), strict=True))
        made = dict(zip(template.given, tensors, strict=True))

        def renamed(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(renamed, value))
            return names.get(value, value) if isinstance(value, Name) else value

        def copied(call: RecordedCall) -> RecordedCall:
            args, kwargs = renamed(call.args), {key: renamed(value) for key, value in call.kwargs.items()}
            names.update({name: recorder.new_name(recorder.layouts[name.number]) for name in call.outputs})
            is_inside = f"{call.module}.".startswith(f"{template.path}.")
            module = path + call.module.removeprefix(template.path) if is_inside else call.module
            return replace(call, args=args, kwargs=kwargs, outputs=renamed(call.outputs), module=module)

        def tensor(name: Name) -> Any:
            if name not in made:
                layout = recorder.layouts[name.number]
                with _disable_current_modes():
                    made[name] = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")
                recorder.bind(made[name], renamed(name))
            return made[name]

        recorder.extend(list(map(copied, template.calls)))
        return tree_map_only(Name, tensor, template.result)


def _is_plain(leaves: list[Any]) -> bool:
    return all(isinstance(each, (torch.Tensor, *_PLAIN)) for each in leaves)


def _is_index(name: str, value: object) -> bool:
    return isinstance(value, int) and _INDEX.fullmatch(name) is not None


def _kind(layer: Any, arguments: Any) -> tuple[object, list[Any]]:
    """What layers of one kind have in common, or None if an argument may hold state; and the tensors that they take."""
    leaves, structure = tree_flatten(arguments)
    if not _is_plain(leaves):
        return None, []
    for path, module in layer.named_modules(remove_duplicate=False):
        own = {k: v for k, v in vars(module).items() if k not in _OF_EVERY_MODULE and not _is_index(k, v)}
        own |= {**module._parameters, **module._buffers}
        leaves += [path, type(module), *own, *tree_flatten(list(own.values()))[0]]
    tensors = {id(each): each for each in leaves if isinstance(each, torch.Tensor)}
    places = {key: at for at, key in enumerate(tensors)}

    def described(leaf: Any) -> object:
        if isinstance(leaf, torch.Tensor):
            return places[id(leaf)], TensorMetadata.of(leaf)
        return repr(leaf) if isinstance(leaf, _PLAIN) else id(leaf)

    return (str(structure), torch.is_grad_enabled(), *map(described, leaves)), list(tensors.values())


@contextmanager
def _hidden_indices(layer: Any) -> Iterator[None]:
    indices = [(vars(m), k, v) for m in layer.modules() for k, v in vars(m).items() if _is_index(k, v)]
    for attributes, name, _ in indices:
        attributes[name] = _HiddenIndex()
    try:
        yield
    finally:
        for attributes, name, index in indices:
            attributes[name] = index
