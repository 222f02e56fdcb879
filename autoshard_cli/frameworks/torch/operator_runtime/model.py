"""The sharded model, and `parallelize`, which makes it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from autoshard_cli.frameworks.torch.adjoint import _Linear
from autoshard_cli.frameworks.torch.checks import require_agreement, require_torch
from autoshard_cli.frameworks.torch.operator_runtime.block import ModelCall
from autoshard_cli.frameworks.torch.operator_runtime.network import (
    Network,
    _count,
    _index,
    _ranks,
    make_mesh,
    stage,
)
from autoshard_cli.frameworks.torch.operator_runtime.other_stages import OTHER_STAGES, _share_norms
from autoshard_cli.frameworks.torch.operator_runtime.passes import Gradients, _Passes, _Results
from autoshard_cli.frameworks.torch.operator_runtime.records import Pairs
from autoshard_cli.frameworks.torch.operator_runtime.sends import _peer
from autoshard_cli.frameworks.torch.operator_runtime.settings import (
    BATCH_DIMS,
    DATA_AXES,
    FROM_CONFIG,
    INPUTS,
    MESH,
    MICROBATCHES,
    OPERATORS,
    PARAMETERS,
    PLACEMENTS,
    REPLICAS,
    RESULTS,
    STAGES,
    STATISTICS,
)
from autoshard_cli.frameworks.torch.operator_runtime.step import Values, _Step


def _placed(pairs: Pairs) -> list[Shard | Replicate]:
    return [Shard(dict(pairs)[axis]) if axis in dict(pairs) else Replicate() for axis in range(len(MESH))]


def _identity(x: Tensor) -> tuple[Any, ...]:
    """Equal for tied weights."""
    return x.untyped_storage(), x.storage_offset(), x.shape


class ShardedModel(torch.nn.Module):
    """The plan's operators over DTensor parameters, which keep the names that they have in the original model."""

    def __init__(self, state: dict[str, Tensor], mesh: DeviceMesh) -> None:
        super().__init__()
        self.mesh, self.network = mesh, Network(mesh)
        index = None if mesh.device_type == "cpu" else torch.accelerator.current_device_index()
        self.device = torch.device(mesh.device_type, index)
        self.seed = int(distribute_tensor(torch.randint(2**62, ()), mesh).to_local())
        self.calls = 0
        statistics = {name: placed for names, placed in STATISTICS.values() for name in names if name in state}
        held = {_identity(state[name]): name for name in statistics | PLACEMENTS}
        self.originals = {name: (held[_identity(x)], x.shape) for name, x in state.items() if _identity(x) in held}
        updaters = {name: (op.chunk % STAGES,) for op in OPERATORS for name in STATISTICS.get(op.name, [()])[0]}
        self.holders: dict[str, int] = {}  # the first stage that has each tensor
        has_training = False
        for name, placements in (statistics | PLACEMENTS).items():
            given, planned = state[name], PARAMETERS.get(name)
            whole = given.detach().reshape(planned.shape if planned else -1)
            stages, is_frozen = planned.stages if planned else updaters[name], planned is None or planned.frozen
            is_trained = given.requires_grad if isinstance(given, torch.nn.Parameter) else not is_frozen
            if STAGES > 1 and is_trained and is_frozen:
                raise ValueError(f"the model trains {name!r}, but the plan's pipeline has it frozen")
            if STAGES > 1 and not whole.is_meta:
                whole = whole.to(self.device, copy=True, memory_format=torch.contiguous_format)
                dist.broadcast(whole, 0)
            self.holders[name], has_training = stages[0], has_training or is_trained
            if stage() in stages:
                self._register(name, distribute_tensor(whole, mesh, placements).clone(), is_trained)
        if STAGES > 1 and has_training:
            self._register(OTHER_STAGES, distribute_tensor(torch.zeros(()), mesh), is_trained=True)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + OTHER_STAGES, None)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        own = {prefix + name: x for name, x in self._parameters.items() if name == OTHER_STAGES}
        super()._load_from_state_dict(state | own, prefix, *others)

    def _register(self, name: str, tensor: Tensor, is_trained: bool) -> None:
        """Under a module for each part of its name."""
        *path, leaf = name.split(".")
        try:
            module = self
            for part in path:
                if part not in module._modules:
                    module.add_module(part, torch.nn.Module())
                module = module._modules[part]
            if is_trained:
                module.register_parameter(leaf, torch.nn.Parameter(tensor))
            else:
                module.register_buffer(leaf, tensor)
        except KeyError as error:
            raise ValueError(f"PyTorch cannot hold a parameter called {name!r}: {error}") from None

    def tensors(self) -> dict[str, DTensor]:
        return dict(self.named_parameters()) | dict(self.named_buffers())

    def full_state_dict(self) -> dict[str, Tensor]:
        """Whole tensors on the CPU, under all their original names and shapes. Every rank must call it."""
        own, whole = self.tensors(), {}
        for name, holder in self.holders.items():
            found: list[Any] = [own[name].detach().full_tensor().cpu() if stage() == holder else None]
            if STAGES > 1:
                dist.broadcast_object_list(found, _peer(holder), self.network.across[tuple(range(STAGES))], self.device)
            whole[name] = found[0]
        return {name: whole[held].reshape(shape) for name, (held, shape) in self.originals.items()}

    def forward(self, *args: Tensor, **kwargs: Tensor) -> DTensor | tuple[DTensor, ...]:
        """Each input holds this replica's samples. Or it is whole and the same on every rank, or a DTensor."""
        inputs = dict(zip(INPUTS, args, strict=False))
        if len(args) > len(INPUTS) or inputs.keys() & kwargs.keys():
            raise TypeError(f"the plan's inputs are {list(INPUTS)}, and each is given once")
        given, own = self._checked(inputs | kwargs)
        self.calls += 1
        state = {name: tensor.to_local() for name, tensor in self.tensors().items()}
        statistics = {op: [state.get(name) for name in names] for op, (names, _) in STATISTICS.items()}
        call = ModelCall(self.network, self.device, self.training, hash((self.seed, self.calls)), statistics, set())
        step = _Step(call, state, own)
        weights = step.weights()
        given |= step.constants(weights)
        if MICROBATCHES * STAGES > 1:
            values = self._in_passes(step, weights, given)
        else:
            values = step.forward(weights, given, 0, 0)
        results = [self._result(values[name], result.split) for name, result in RESULTS.items()]
        return results[0] if len(results) == 1 else tuple(results)

    def _in_passes(self, step: _Step, weights: Values, given: Values) -> Values:
        parameters, passes = dict(self.named_parameters()), _Passes(step, weights, given)
        stand_in = [step.state[OTHER_STAGES]] if OTHER_STAGES in parameters else []
        trained = [*(weights[name] for name in passes.leaves), *stand_in]

        def backward(gradients: Gradients) -> Gradients:
            if stand_in:  # once every parameter has its gradient
                torch.autograd.Variable._execution_engine.queue_callback(lambda: _share_norms(parameters))
            return [*passes.backward(gradients), *[None] * len(stand_in)]

        results = passes.forward(trains=torch.is_grad_enabled() and bool(trained))
        return dict(zip(RESULTS, _Results.apply(results, backward, *trained), strict=True))

    def _checked(self, inputs: dict[str, Tensor]) -> tuple[dict[str, Tensor], set[str]]:
        """The inputs that are used, and which of them hold one replica's samples."""
        needed = [name for name, each in INPUTS.items() if not each.unused]
        if not set(needed) <= inputs.keys() <= INPUTS.keys():
            cause = f"the plan's inputs are {list(INPUTS)}, but it was given {list(inputs)}"
            if "num_items_in_batch" in set(needed) - inputs.keys():  # the user's own model has no such argument
                cause += ". Pass num_items_in_batch, the number of labels that count in the batches of all replicas"
            raise TypeError(cause)
        found, own = {}, set()
        for name in needed:
            x, (shape, dtype, split, _) = inputs[name], INPUTS[name]
            if not shape and not isinstance(x, DTensor):  # such as a count of labels
                x = torch.as_tensor(x, dtype=getattr(torch, dtype))
            share = tuple(n // REPLICAS if dim == BATCH_DIMS.get(name) else n for dim, n in enumerate(shape))
            shapes = [shape] if isinstance(x, DTensor) else [shape, share]
            if x.shape not in shapes or x.is_floating_point() != getattr(torch, dtype).is_floating_point:
                wanted = f"{dtype} {list(share)} for each replica, or {list(shape)} in all"
                raise ValueError(f"{name!r} was planned as {wanted}, but is {x.dtype} {list(x.shape)}")
            if x.requires_grad:
                raise ValueError(f"{name!r} requires a gradient, but the plan has gradients for parameters only")
            if x.shape != shape:
                own.add(name)
            elif isinstance(x, DTensor):
                x = x.full_tensor() if MICROBATCHES > 1 else x.redistribute(self.mesh, _placed(split))
            found[name] = x
        if own and (whole := [name for name in needed if name in BATCH_DIMS and name not in own]):
            raise ValueError(f"{min(own)!r} holds one replica's samples, but {whole[0]!r} holds the whole batch")
        self._require_agreement(found, own)
        return found, own

    def _require_agreement(self, inputs: dict[str, Tensor], own: set[str]) -> None:
        """Each input must be the same on all ranks that hold the same part of it."""
        tensors, parts = {}, {}
        for name, x in inputs.items():
            axes = [axis for axis, _ in INPUTS[name].split] if isinstance(x, DTensor) else []
            parts[name] = _index(DATA_AXES if name in own else axes, self.network.place)
            tensors[name] = [x.to_local() if isinstance(x, DTensor) else x]
        require_agreement(tensors, parts, dist.group.WORLD, self.device)

    def _result(self, x: Tensor, pairs: Pairs) -> DTensor:
        """DTensor hands every replica the whole gradient, and here the replicas' gradients add up to it."""
        replicas = self.mesh.size() // _count(axis for axis, _ in pairs)
        x = _Linear.apply(x, torch.Tensor.contiguous, lambda gradient: gradient / replicas)
        return DTensor.from_local(x, self.mesh, _placed(pairs))


def _state(model: Any) -> tuple[dict[str, Tensor], list[str]]:
    """The model's tensors by name, and the names of the trainable ones that it computes with."""
    if isinstance(model, torch.export.ExportedProgram):
        state, targets = model.constants | model.state_dict, model.graph_signature.inputs_to_parameters
        return state, [targets[node.name] for node in model.graph.nodes if node.name in targets and node.users]
    if isinstance(model, torch.nn.Module):
        modules = model.named_modules(remove_duplicate=False)
        state = {f"{path}.{name}".lstrip("."): x for path, module in modules for name, x in vars(module).items()}
        state = {name: x for name, x in state.items() if isinstance(x, torch.Tensor)}
        state |= dict(model.named_buffers(remove_duplicate=False))
        state |= dict(model.named_parameters(remove_duplicate=False))
        return state, [name for name, x in model.named_parameters() if x.requires_grad]
    return dict(model), list(model)


def _same_elements(shape: Sequence[int], planned: Sequence[int]) -> bool:
    """The plan may give the parts of a fused weight a dimension of their own."""
    edges = [set(itertools.accumulate(each, lambda a, b: a * b, initial=1)) for each in (shape, planned)]
    return math.prod(shape) == math.prod(planned) and edges[0] <= edges[1] and len(shape) <= len(planned)


def parallelize(model: Any, mesh: DeviceMesh | None = None) -> ShardedModel:
    """A module that computes what `model` does, sharded as planned. It starts from rank 0's values.

    `model` is an ExportedProgram, the module that was exported, or a dict of tensors by name. It is left as it is.
    """
    require_torch()
    if FROM_CONFIG and hasattr(getattr(model, "config", None), "model_type"):
        raise ValueError(
            "this module runs the graph of a config, which does not shift labels or mask padding as a transformers "
            "model does. Export the config again without --plan, pins or --mesh, for a module that runs your model."
        )
    mesh = make_mesh() if mesh is None else mesh
    if dist.get_world_size() != _ranks().numel() or mesh.mesh.tolist() != _ranks()[stage()].tolist():
        raise ValueError(f"the mesh must be {MESH}, with the ranks of this stage in order")
    state, trained = _state(model)
    state |= {name: torch.view_as_real(x) for name, x in state.items() if name in PARAMETERS and x.is_complex()}
    for name, planned in PARAMETERS.items():
        if name not in state:
            raise ValueError(f"the model has no parameter {name!r}, so the plan was made for another")
        if not _same_elements(state[name].shape, planned.shape):
            raise ValueError(f"{name!r} has the shape {list(state[name].shape)}, but was planned as {planned.shape}")
    covered = {_identity(state[name]): name for name in PARAMETERS}
    for name, planned in PARAMETERS.items():
        if not planned.frozen and (other := covered[_identity(state[name])]) != name:
            raise ValueError(f"the model ties {name!r} to {other!r}, and the plan does not")
    known = {name for names, _ in STATISTICS.values() for name in names}
    if left := [name for name in trained if name not in known and _identity(state[name]) not in covered]:
        raise ValueError(f"the plan lacks the model's parameters {left[:4]}, so it was made for another")
    sharded = ShardedModel(state, mesh)
    sharded.train(getattr(model, "training", True))
    return sharded
