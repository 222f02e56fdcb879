"""A plan as a Python module that runs it on PyTorch: the operators and their collectives as data, then a runtime."""

from collections.abc import Sequence
from math import lcm, prod
from typing import Any

from autoshard_cli.errors import Diagnostic, InputError, locate
from autoshard_cli.frameworks.grid import Cuts, Grid, pairs_of
from autoshard_cli.frameworks.source import CallSource, call, copied, merged_imports, render, table_keys
from autoshard_cli.frameworks.torch.attributes import attributes
from autoshard_cli.frameworks.torch.operator_runtime.records import Axes, MeshMove
from autoshard_cli.frameworks.torch.routes import Handover, among_experts, handovers
from autoshard_cli.graph.model import Graph, Op
from autoshard_cli.ops.dtypes import FLOAT_WIDTHS
from autoshard_cli.ops.rule import Cut
from autoshard_cli.plan.schema import Plan, PlannedParameter
from autoshard_cli.search.analysis import GraphAnalysis
from autoshard_cli.search.pipeline import layer_spans

_RECORDS = "torch/operator_runtime/records"
_KERNELS = ("products", "statistics", "indexing", "windows", "sequences", "kernels")
_RUNTIME = (
    "torch/checks",
    "torch/adjoint",
    *(f"torch/operator_runtime/{each}" for each in ("network", "block", *_KERNELS, "step")),
    *(f"../schedule/{each}" for each in ("order", "simulation")),
    *(f"torch/operator_runtime/{each}" for each in ("sends", "passes", "other_stages", "model")),
)
_STRIDED = "from torch.distributed.tensor.placement_types import _StridedShard"
_PASS = -1  # the runtime counts microbatches along one more axis
_CONFIG_DIMS = {"batch", "seq", "layers", "vocab", "hidden", "heads"}


def torch_module(graph: Graph, plan: Plan) -> str:
    if problems := operator_problems(graph):
        raise InputError.of(problems)
    return _Module(Grid("torch", graph, plan)).text()


def kernel_types() -> list[str]:
    """The types of operator that the runtime has a kernel for."""
    return table_keys("torch/operator_runtime/kernels")


def operator_problems(graph: Graph) -> list[Diagnostic]:
    """Why the runtime cannot run this graph, under any plan."""
    known = set(kernel_types())
    lacking = {op.type: op for op in reversed(graph.ops) if op.type not in known or op.definition.declaration}
    fix = "Write it with the operators that `autoshard ops` lists, or export --to jax, where the code stays yours."
    problems = [
        Diagnostic(f"--to torch has no kernel for operator {op.name!r}, of type {op.type!r}", fix, locate(op.where))
        for op in reversed(lacking.values())
    ]
    if fused := next(iter(graph.regrouped), None):
        problems.append(Diagnostic(f"--to torch cannot cut the fused weight {fused!r} by heads", "Plan with --recipe."))
    if narrow := [name for name, tensor in graph.tensors.items() if tensor.dtype == "float8"]:
        problems.append(Diagnostic(f"--to torch cannot compute {narrow[0]!r} in float8", "Plan with --dtype bfloat16."))
    if (dims := graph.dims).keys() >= {"capacity_percent", "experts", "top_k"}:
        dropless = -(-100 * dims["experts"] // dims["top_k"])
        if dims["capacity_percent"] < dropless:
            cause = "--to torch would drop the tokens that find their expert full, and the config's model drops none"
            fix = f"Plan the model's torch.export archive, or make room for all with --dim capacity_percent={dropless}."
            problems.append(Diagnostic(cause, fix))
    return problems


class _Module:
    def __init__(self, grid: Grid) -> None:
        self.grid, self.graph, self.plan = grid, grid.graph, grid.plan
        self.passes = self.plan.schedule.microbatches
        self.parameters = {each.name: each for each in self.plan.parameters}
        graph = self.graph
        self.results = list(dict.fromkeys((graph.objective, *graph.outputs) if self.plan.loss else graph.outputs))

    def text(self) -> str:
        graph, grid = self.graph, self.grid
        forms: dict[str, tuple[int, CallSource]] = {}
        operators = []
        for position, (op, segment) in enumerate(zip(graph.ops, self._segments(), strict=True)):
            form = self._form(position, op)
            number = forms.setdefault(repr(form), (len(forms), form))[0]
            planned = self.plan.ops[position]
            place = {"chunk": planned.chunk, "constant": planned.constant, "segment": segment}
            operators.append(call("Op", op.name, number, op.inputs, op.outputs, **place))
        routed = among_experts(graph)
        is_strided = any(sorted(axes) != list(axes) for each in self.plan.parameters for axes in grid.stored(each))
        data_axes = self._data_axes()
        return render(
            "torch_operators.py.jinja",
            self.plan,
            mesh=dict(zip(grid.names, grid.sizes, strict=True)),
            placements={name: self._placements(grid.stored(each)) for name, each in self.parameters.items()},
            data_axes=data_axes,
            replicas=grid.count(data_axes),
            parameters={name: self._parameter(each) for name, each in self.parameters.items()},
            inputs={name: self._input(name) for name in graph.inputs},
            batch_blocks=lcm(grid.count(data_axes), *map(self._batch_parts, self.results)),
            results={name: self._result(name) for name in self.results},
            routes=[self._route(each, each.tensor in routed) for each in handovers(graph, self.plan)],
            batch_dims={name: grid.batch.dims[name] for name in self._shared_out() if name in grid.batch.dims},
            statistics=self._statistics(),
            forms=dict(forms.values()),
            operators=operators,
            imports=merged_imports([_RECORDS, *_RUNTIME], _STRIDED if is_strided else ""),
            records=copied(_RECORDS),
            runtime=copied(*_RUNTIME),
            from_config="input_ids" in graph.inputs and graph.dims.keys() >= _CONFIG_DIMS,
        )

    def _shared_out(self) -> list[str]:
        """What each replica or microbatch takes its share of."""
        constants = [name for at in sorted(self.graph.constant_ops) for name in self.graph.ops[at].outputs]
        return [*self.graph.inputs, *constants, *self.results] if self.passes > 1 else list(self.graph.inputs)

    def _data_axes(self) -> Axes:
        """The axes that cut the batch in most of the arithmetic, where every input can be shared out by samples."""
        batch = self.grid.batch
        extents = {self.graph.tensors[name].shape[batch.dims[name]] for name in self.graph.inputs if name in batch.dims}
        if extents != {batch.extent}:
            return ()
        axes = tuple(axis for axis, name in enumerate(self.grid.names) if name.startswith("data"))
        while batch.extent % (self.passes * self.grid.count(axes)):
            axes = axes[:-1]
        return axes

    def _segments(self) -> list[int]:
        """Recomputed operators go in numbered runs, which end where a layer does."""
        if self.plan.schedule.recompute == "none":
            return [0] * len(self.plan.ops)
        starts = {first for first, _ in layer_spans(GraphAnalysis(self.graph, training=True, complete_sums=False))}
        found, number, is_open = [], 0, False
        for position, op in enumerate(self.plan.ops):
            is_open = is_open and position not in starts and (op.recomputed or op.constant)
            if op.recomputed and not is_open:
                number, is_open = number + 1, True
            found.append(number if op.recomputed else 0)
        return found

    def _placements(self, cuts: Cuts) -> tuple[CallSource, ...]:
        """DTensor cuts from the left axis to the right. An axis that goes out of turn is strided."""
        found = [call("Replicate")] * len(self.grid.sizes)
        for dim, axes in enumerate(cuts):
            for place, axis in enumerate(axes):
                stride = self.grid.count(tuple(major for major in axes[:place] if major > axis))
                found[axis] = call("_StridedShard", dim, split_factor=stride) if stride > 1 else call("Shard", dim)
        return tuple(found)

    def _parameter(self, parameter: PlannedParameter) -> CallSource:
        gather = self.grid.gathers.get(parameter.name)
        move = gather and self.grid.move(gather)
        stages = tuple(parameter.stages)
        if any(at in self.graph.constant_ops for at, _ in self.graph.consumers[parameter.name]):
            stages = tuple(range(self.plan.schedule.stages))  # each computes all the constants
        return call(
            "Parameter",
            tuple(parameter.shape),
            parameter.dtype,
            stages=stages if stages != (0,) else None,
            frozen=not parameter.trainable,
            gather=_moves([move._replace(concat=tuple((axis, 0) for axis in move.axes))] if move else []),
            gather_once=gather and gather.when == "step",
        )

    def _input(self, name: str) -> CallSource:
        tensor = self.graph.tensors[name]
        cuts = pairs_of(self.grid.arriving(name))
        return call("Input", tensor.shape, tensor.dtype, cuts, unused=not self.graph.consumers[name])

    def _result(self, name: str) -> CallSource:
        pairs, chunk = pairs_of(self._cuts(name)), self.plan.ops[self.graph.producers[name][0]].chunk
        return call("Result", self._slice(name, 1), self._dtype(name), pairs, chunk=chunk)

    def _route(self, handover: Handover, is_routed: bool) -> CallSource:
        name = handover.tensor
        has_gradient = name in self.graph.descendants_of_trained
        return call(
            "Route",
            *handover,
            self._slice(name, self.passes),
            self._dtype(name),
            gradient=has_gradient,
            routed=is_routed,
        )

    def _cuts(self, name: str) -> Cuts:
        return self.grid.published(*self.graph.producers[name])

    def _slice(self, name: str, passes: int) -> tuple[int, ...]:
        """The shape of one device's part of an operator's output."""
        extents = zip(self.graph.tensors[name].shape, self._cuts(name), strict=True)
        shape = [extent // self.grid.count(axes) for extent, axes in extents]
        if name in self.grid.batch.dims:
            shape[self.grid.batch.dims[name]] //= passes
        return tuple(shape)

    def _batch_parts(self, name: str) -> int:
        dim = self.grid.batch.dims.get(name)
        return 1 if dim is None or self.passes == 1 else self.grid.count(self._cuts(name)[dim])

    def _dtype(self, name: str, is_constant: bool = False) -> str:
        """Half precision cannot count positions, and would give a loss to three digits. Tables are rounded on use."""
        tensor = self.graph.tensors[name]
        is_wide = is_constant or (name == self.graph.loss and not tensor.shape)
        return "float32" if is_wide and FLOAT_WIDTHS.get(tensor.dtype, 4) < 4 else tensor.dtype

    def _form(self, position: int, op: Op) -> CallSource:
        """All about an operator but its names, so that the layers of a model share their forms."""
        planned, rule, grid = self.plan.ops[position], op.rule, self.grid
        axes = [grid.factor_axes(planned, factor.name) for factor in rule.factors]
        talking = sorted(a for each, f in zip(axes, rule.factors, strict=True) if f.cut is Cut.EXCHANGE for a in each)
        sizes = [factor.size // grid.count(each) for factor, each in zip(rule.factors, axes, strict=True)]
        if self.passes > 1 and not planned.constant and (batch := grid.batch.factors.get(position)) is not None:
            axes[batch], sizes[batch] = (_PASS, *axes[batch]), sizes[batch] // self.passes
        before = [_moves(self._moves_into(position, slot)) for slot in range(len(op.inputs))]
        after = [_moves(grid.moves_after(name)) for name in op.outputs]
        return call(
            "Form",
            op.type,
            {factor.name: (size, each) for factor, size, each in zip(rule.factors, sizes, axes, strict=True)},
            tuple(tuple(prod(sizes[f] for f in dim) for dim in dims) for dims in rule.outputs),
            tuple(self._dtype(name, planned.constant) for name in op.inputs + op.outputs),
            attrs=attributes(op),
            talk=tuple(talking),
            before={slot: moves for slot, moves in enumerate(before) if moves},
            after={slot: moves for slot, moves in enumerate(after) if moves},
        )

    def _moves_into(self, position: int, slot: int) -> Sequence[MeshMove]:
        op = self.plan.ops[position]
        parameter = self.parameters.get(op.inputs[slot].tensor)
        if op.constant and parameter and (pairs := pairs_of(self.grid.cuts(parameter.device_matrix, parameter.map))):
            return [MeshMove("AllGather", tuple(sorted(axis for axis, _ in pairs)), pairs)]
        return self.grid.moves_into(op.name, slot)

    def _statistics(self) -> dict[str, Any]:
        """For each BatchNorm in training, the buffers of its running statistics and how they are placed."""
        found = {}
        for position, op in enumerate(self.graph.ops):
            if op.attrs.get("is_training") and not op.definition.declaration:
                module = op.inputs[1].removesuffix("weight")
                cuts, given = self.grid.wanted(position, 1), [self.parameters.get(name) for name in op.inputs[3:]]
                if any(not each or self.grid.stored(each) != cuts for each in given):
                    cause = f"--to torch cannot update the running statistics of operator {op.name!r}"
                    raise InputError(cause, "Make them parameters of its own, with optimizer_shard: false.", op.where)
                names = op.inputs[3:] or (f"{module}running_mean", f"{module}running_var")
                found[op.name] = (names, self._placements(cuts))
        return found


def _moves(moves: Sequence[MeshMove]) -> tuple[CallSource, ...]:
    return tuple(call("MeshMove", m.kind, axes=m.axes, concat=m.concat, split=m.split, again=m.again) for m in moves)
