"""The process that imports PyTorch. It reads a request from standard input, and writes a trace or a refusal."""

import json
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import _disable_current_modes

from autoshard_cli.readers.hugging_face.tracing import building, inputs
from autoshard_cli.readers.hugging_face.tracing.images import TooManyImagesError, images_first, takes_square_images
from autoshard_cli.readers.hugging_face.tracing.kernels import fused_kernels
from autoshard_cli.readers.hugging_face.tracing.layers import LayerCopier, stacks
from autoshard_cli.readers.hugging_face.tracing.recorder import Name, RecordedCall, Recorder, UnknownValuesError
from autoshard_cli.readers.hugging_face.tracing.request import TraceRequest, UntraceableError
from autoshard_cli.readers.hugging_face.tracing.serialise import label, serialise

_MOST_SPELLED_OUT = 4096  # elements of a constant; a larger one is an untrained parameter
_POSITIONS = re.compile(r"(position\w*|wpe)$")
_MIXED_TYPES = re.compile(r"scalar type|dtype")
_PLAIN_STEP = {
    "use_cache": False,
    "output_router_logits": False,
    "output_attentions": False,
    "return_dict": True,
    "apply_spec_augment": False,
}


class _TooFewPositionsError(UntraceableError):
    pass


def answer(request: TraceRequest) -> dict[str, Any]:
    """Whatever transformers raises is about the config, since nothing else reaches it."""
    step = "read the config"
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            config = building.read_config(request)
            step = "build the model"
            tracer = _Tracer(request, config)
            step = "run the model without weights"
            try:
                return tracer.trace()
            except RuntimeError as error:  # some mix types in a way that only autocast allows
                if not _MIXED_TYPES.search(str(error)):
                    raise
            return _Tracer(replace(request, dtype="float32"), config).trace()
    except UntraceableError as error:
        return {"refusal": {"cause": error.cause, "fix": error.fix, "keys": error.keys}}
    except Exception as error:
        said = " ".join(str(error).split())[:300]
        cause = f"transformers {transformers.__version__} cannot {step}: {type(error).__name__}: {said}"
        return {"refusal": {"cause": cause, "fix": None, "keys": []}}


class _Tracer:
    def __init__(self, request: TraceRequest, config: Any) -> None:
        self.request = request
        self.recorder = recorder = Recorder()
        construct = building.constructor(config, request.dtype)
        with recorder.recording():  # so that masks and rotary tables are known by how they were made
            self.model = model = construct().train()
        recorder.is_building = False
        saved = model.state_dict(keep_vars=True)
        buffers = [(name, each) for name, each in model.named_buffers() if name in saved]
        self.weights = {
            recorder.bind(each): {"name": name, "trained": each.requires_grad, "is_buffer": is_buffer}
            for tensors, is_buffer in ((model.named_parameters(), False), (buffers, True))
            for name, each in tensors
        }
        self.notes = [f"{type(model).__name__} was traced with transformers {transformers.__version__}"]
        if request.names_own_code:
            self.notes.append("the code that auto_map names was not run: this is transformers' own model of the type")
        for section in (each.config for each in model.modules() if isinstance(each, transformers.PreTrainedModel)):
            vars(section).update({key: value for key, value in _PLAIN_STEP.items() if key in vars(section)})
        LayerCopier(recorder, model)

    def trace(self) -> dict[str, Any]:
        sizes = {"seq": inputs.default_seq(self.model.config), **self.request.dims}
        if "images" not in sizes and takes_square_images(self.model):
            try:
                return self._trace(sizes | {"images": 1})
            except TooManyImagesError:
                raise
            except Exception:  # its vision tower needs more than pixels; a fault that has another cause comes again
                self.recorder.module = ""
        try:
            return self._trace(sizes)
        except _TooFewPositionsError:  # RoBERTa's table starts with rows for padding
            if "seq" in self.request.dims or sizes["seq"] <= inputs.SEQ_STEP:
                raise
        return self._trace(sizes | {"seq": sizes["seq"] - inputs.SEQ_STEP})

    def _trace(self, sizes: dict[str, int]) -> dict[str, Any]:
        model, recorder = self.model, self.recorder
        has_images = "images" in sizes and takes_square_images(model)
        wanted = inputs.inputs_of(model, has_images)
        dims = {name: sizes[name] for each in wanted.values() for name in each.dims if isinstance(name, str)}
        dims |= self._depth()
        if unused := sorted(self.request.dims.keys() - dims.keys()):
            raise UntraceableError(f"--dim {unused[0]}: {type(model).__name__} has no such dimension when it is traced")
        tensors = {name: self._input(each, inputs.shape_of(each, sizes)) for name, each in wanted.items()}
        given = {
            recorder.name(tensors[name]): {"name": name, "dim_names": [d if d in dims else None for d in each.dims]}
            for name, each in wanted.items()
        }
        placing = images_first(model) if has_images else nullcontext()
        with fused_kernels(model), self._following_modules(), recorder.recording(), placing:
            if has_images:
                tensors["pixel_values"] = tensors["pixel_values"].flatten(0, 1)
            output = model(**tensors)
        logits = getattr(output, "logits", None)
        result = recorder.name(output[0] if logits is None else logits)
        return self._written(result, given) | {"has_logits": logits is not None, "dims": dims}

    def _depth(self) -> dict[str, int]:
        depths = [len(stack) for _, stack in stacks(self.model)]
        layers = self.request.dims.get("layers") or getattr(
            building.text_section(self.model.config), "num_hidden_layers", None
        )
        return {"layers": layers} if layers in depths else {}

    def _input(self, given: inputs.TracedInput, shape: list[int]) -> Any:
        dtype = torch.int64 if given.is_tokens else getattr(torch, self.request.dtype)
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        if given.is_tokens:
            self.recorder.known[self.recorder.bind(tensor)] = inputs.sample_tokens(self.model.config, shape)
        return tensor

    @contextmanager
    def _following_modules(self) -> Iterator[None]:
        recorder, outer = self.recorder, []
        paths = {module: path for path, module in self.model.named_modules()}

        def enter(module: Any, args: Any) -> None:
            outer.append(recorder.module)
            recorder.module = paths.get(module, recorder.module)

        def leave(*_: Any) -> None:
            recorder.module = outer.pop()

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield

    def _check_positions(self, calls: list[RecordedCall]) -> None:
        """A meta tensor lets a lookup go past the end of its table."""
        for call in calls:
            if call.operator is torch.ops.aten.embedding.default and _POSITIONS.search(call.module):
                rows = self.recorder.layouts[call.args[0].number].shape[0]
                with suppress(UnknownValuesError):
                    if (last := int(self.recorder.evaluate(call.args[1]).max())) >= rows:
                        cause = f"the sequence needs {last + 1:,} positions, but {call.module} has only {rows:,}"
                        raise _TooFewPositionsError(cause, "Lower --dim seq, or grow the table in the config.")

    def _idle_towers(self, calls: list[RecordedCall]) -> list[str]:
        """A note on the stacks of layers that the step never enters, such as an audio encoder."""
        entered = {f"{call.module}." for call in calls}
        idle = [
            path
            for path, stack in stacks(self.model)
            if any(True for _ in stack.parameters()) and not any(each.startswith(f"{path}.") for each in entered)
        ]
        return [f"the step does not run {', '.join(idle[:3])}; those weights are counted and stored"] if idle else []

    def _written(self, result: Name, given: dict[Name, Any]) -> dict[str, Any]:
        recorder = self.recorder
        calls = recorder.needed_for(result)
        self._check_positions(calls)
        made = {name for call in calls for name in call.outputs}
        weights, constants = dict(self.weights), {}
        for call in calls:
            for name in call.operands:
                if name in made or name in weights or name in given:
                    continue
                if name in recorder.known and recorder.known[name].numel() <= _MOST_SPELLED_OUT:
                    with _disable_current_modes():
                        constants[name] = recorder.known[name].tolist()
                else:
                    weights[name] = {"name": f"constant_{name.number}", "trained": False, "is_buffer": True}
        sections = {"inputs": given, "weights": weights, "constants": constants}
        return {
            "graph": serialise(calls, recorder.layouts, [*given, *weights, *constants]),
            "result": label(result),
            "dtype": self.request.dtype,
            "notes": [*self.notes, *self._idle_towers(calls)],
            **{key: {label(name): each for name, each in section.items()} for key, section in sections.items()},
        }


def main() -> None:
    request = TraceRequest(**json.load(sys.stdin))
    with redirect_stdout(sys.stderr):
        found = answer(request)
    sys.stdout.write(json.dumps(found))


if __name__ == "__main__":
    main()
