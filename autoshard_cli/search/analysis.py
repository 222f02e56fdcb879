"""What the search needs to know about a graph before any mesh is chosen."""

from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from autoshard_cli.graph.model import Graph, Op, Strategy, Tensor
from autoshard_cli.graph.structure import structure_of
from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.ops.registry import Family
from autoshard_cli.ops.rule import Factor, Rule, Shape
from autoshard_cli.sharding.site import Site

_FEW = 12


class _Port(NamedTuple):
    """What a site depends on in one of its tensors."""

    dtype: str
    gradient: bool
    weight: bool
    trainable: bool
    saved: bool  # by its producer, and by no consumer
    ids: bool
    result: bool


class GraphAnalysis:
    def __init__(self, graph: Graph, training: bool, complete_sums: bool) -> None:
        """With `complete_sums`, no operator leaves a partial sum to its edges."""
        self.graph = graph
        self.training = training
        self.structure = structure = structure_of(graph)
        self.batch, self.sequence, self.experts = structure.batch, structure.sequence, structure.experts
        self._complete_sums = complete_sums
        self._results = {*graph.outputs, graph.objective}
        self._gradients = graph.differentiated if training else frozenset()
        self._interned: dict[tuple[Any, ...], Site] = {}

        self.roots: dict[str, str] = {}  # the tensor that each view aliases
        self.weights = structure.weights
        self._involved = {name for name, parameter in graph.parameters.items() if parameter.trainable}
        self._ids = {name for name in graph.inputs if not is_float(graph.tensors[name].dtype)}
        for op in graph.ops:
            if self._ids.issuperset(op.inputs):
                self._ids.update(name for name in op.outputs if not is_float(graph.tensors[name].dtype))
            if op.rule.view:
                self.roots.update(dict.fromkeys(op.outputs[:1], self.roots.get(op.inputs[0], op.inputs[0])))
            if not self._involved.isdisjoint(op.inputs):
                self._involved.update(op.outputs)

        self._saved_inputs = [self._find_saved_inputs(op) for op in graph.ops]
        saved = {op.inputs[slot] for op, slots in zip(graph.ops, self._saved_inputs, strict=True) for slot in slots}
        self._kept_by_consumer = {self.roots.get(name, name) for name in saved}
        self.kept_by_producer = {op.outputs[i] for op in graph.ops if self._trains(op) for i in op.rule.saved.outputs}
        self.sites = self._sites()

    @cached_property
    def _around_layers(self) -> set[int]:
        """The embedding, head and loss of a model that is otherwise all layers."""
        inside = {at for run in self.structure.repeats for copy in run.copies for at in copy}
        outside = set(range(len(self.graph.ops))) - inside - self.graph.constant_ops
        return outside if inside and len(outside) <= _FEW else set()

    def frees_cuts(self, parts: int, devices: int) -> bool:
        """Whether a batch in so many parts allows cuts that a larger one does not.

        What shares a dimension with the batch can be cut only once each device has a single sample.
        """
        return self._batch_nests and devices % max(1, self.batch.size // parts) == 0

    @cached_property
    def _batch_nests(self) -> bool:
        return any(major == site.batch for site in set(self.sites) for major, _ in site.rule.nested_factors)

    def saves(self, position: int, slot: int) -> bool:
        return slot in self._saved_inputs[position]

    def fan_site(self, tensor: Tensor, pin: Strategy | None = None) -> Site:
        """An identity operator on `tensor`."""
        graph, name, model = self.graph, tensor.name, self.structure.model_axes.factors
        users = [(graph.ops[at].rule.inputs[slot], model[at]) for at, slot in graph.consumers[name] if at in model]
        carried = [
            dim for dims, factors in users for dim, members in enumerate(dims) if factors and factors[0] in members
        ]
        return self._intern(
            rule=_identity(tensor.shape, tensor.dtype),
            family=Family.SHAPE,
            dtypes=(tensor.dtype,) * 2,
            gradients=(name in self._gradients,) * 2,
            weights=(name in self.weights,),
            trainable=(False,),
            saved_outputs=(),
            batch=self.batch.dims.get(name),
            sequence=self.sequence.dims.get(name),
            expert=self.experts.dims.get(name),
            model=tuple(carried[:1]),
            mixes=False,
            unbound=name in graph.producers and graph.producers[name][0] in self._around_layers,
            gathers=bool(users) and not carried,
            on_ids=name in self._ids,
            completes=True,
            pin=pin,
        )

    def _trains(self, op: Op) -> bool:
        return not self._gradients.isdisjoint(op.outputs)

    def _find_saved_inputs(self, op: Op) -> tuple[int, ...]:
        saved = op.rule.saved
        if saved.inputs == () or not self._trains(op):
            return ()
        listed = [slot for slot in range(len(op.inputs)) if saved.inputs is None or slot in saved.inputs]
        return tuple(
            slot
            for slot in listed
            if op.inputs[slot] in self._involved
            and self.roots.get(op.inputs[slot], op.inputs[slot]) not in self.graph.parameters
            and (not saved.crosswise or any(op.inputs[other] in self._gradients for other in listed if other != slot))
        )

    def _port(self, tensor: Tensor) -> _Port:
        name, parameters = tensor.name, self.graph.parameters
        return _Port(
            tensor.dtype,
            name in self._gradients,
            name in self.weights,
            name in parameters and parameters[name].trainable,
            name in self.kept_by_producer and name not in self._kept_by_consumer,
            name in self._ids,
            name in self._results or not self.graph.consumers[name],
        )

    def _sites(self) -> list[Site]:
        ports = {name: self._port(tensor) for name, tensor in self.graph.tensors.items()}
        site, structure = cache(self._site), self.structure
        return [
            site(
                op.rule,
                op.definition.family,
                op.strategy,
                tuple(map(ports.__getitem__, op.inputs + op.outputs)),
                batch=self.batch.factors.get(at),
                sequence=self.sequence.factors.get(at),
                expert=self.experts.factors.get(at),
                model=structure.model_axes.factors.get(at, ()),
                mixes=at in structure.mixers,
                unbound=at in self._around_layers or (op.rule.lookup and op.inputs[0] in self.weights),
            )
            for at, op in enumerate(self.graph.ops)
        ]

    def _site(self, rule: Rule, family: Family, pin: Strategy | None, ports: tuple[_Port, ...], **setting: Any) -> Site:
        inputs, outputs = ports[: len(rule.inputs)], ports[len(rule.inputs) :]
        trains, is_result = any(port.gradient for port in outputs), any(port.result for port in outputs)
        return self._intern(
            rule=rule,
            family=family,
            dtypes=tuple(port.dtype for port in ports),
            gradients=tuple(trains and port.gradient for port in ports),
            weights=tuple(port.weight for port in inputs),
            trainable=tuple(port.trainable for port in inputs),
            saved_outputs=tuple(slot for slot, port in enumerate(outputs) if port.saved),
            **setting,
            gathers=False,
            on_ids=all(port.ids for port in ports),
            completes=self._complete_sums or is_result or pin is not None or rule.cross_batch is not None,
            pin=pin,
        )

    def _intern(self, **fields: Any) -> Site:
        key = tuple(fields.values())
        if key not in self._interned:
            self._interned[key] = Site(**fields)
        return self._interned[key]


@lru_cache(maxsize=4096)
def _identity(shape: Shape, dtype: str) -> Rule:
    dims = tuple((dim,) for dim in range(len(shape)))
    factors = tuple(Factor(f"d{dim}", extent) for dim, extent in enumerate(shape))
    return Rule(factors, (dims,), (dims,), (dtype,), (dims,), view=True, linear=True)
