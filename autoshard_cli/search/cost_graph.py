"""The shape of the cost graph: its variables, its terms, and where in the model each term occurs.

It depends on neither mesh, schedule nor framework, so it is built once. With `tied`, identical layers share their
variables, and one term stands for all its occurrences.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from autoshard_cli.cost.cover import cover_flops
from autoshard_cli.graph.model import Graph, Tensor
from autoshard_cli.graph.repeats import Run
from autoshard_cli.search.analysis import GraphAnalysis
from autoshard_cli.sharding.layout import Floats, Ints
from autoshard_cli.sharding.site import Site, Stored, Use

NOWHERE = -1  # in an array of positions: before the first operator


class Term(NamedTuple):
    """An operator (one variable), a use's arrival (one) or edge (two), or a parameter (its storage and its user)."""

    subject: Site | Use | Stored
    scope: tuple[int, ...]


class Holder(NamedTuple):
    """Whose choice fixes the layout in which a tensor is held."""

    variable: int
    port: int


class CostGraph:
    def __init__(
        self,
        analysis: GraphAnalysis,
        tied: Sequence[Run],
        fan_out: Callable[[str], bool],
        arrivals: Mapping[str, tuple[int, ...]],
    ) -> None:
        """`arrivals` gives the cuts of the inputs that do not simply arrive as their first consumer wants."""
        self.analysis = analysis
        self.graph: Graph = analysis.graph
        self.tied = bool(tied)
        self.variables: list[Site | Stored] = []
        self.terms: list[Term] = []
        self.operator_variables: dict[int, int] = {}
        self.input_variables: dict[str, int] = {}
        self.fan_variables: dict[str, int] = {}
        self.storage_variables: dict[str, int] = {}
        self.sources: dict[str, Holder] = {}
        self.uses: dict[tuple[int, int], Use] = {}  # by operator position and input slot
        self.fan_uses: dict[str, Use] = {}
        self._occurrences: list[tuple[int, int, int, int]] = []
        self.occurring_tensors: list[str] = []
        self._numbers: dict[Hashable, int] = {}
        self._term_numbers: dict[Hashable, int] = {}
        self._first_copy = {
            at: first for run in tied for copy in run.copies for at, first in zip(copy, run.copies[0], strict=True)
        }
        self._buckets = Counter(p.fusion for p in self.graph.parameters.values() if p.trainable and p.fusion)
        self._cover = cover_flops(self.graph, analysis.weights)
        self._last_use: dict[str, int] = {}
        self._equal_use = cache(Use)  # one object for all the layers
        self._kept: set[str] = set()
        self.parameter_terms: dict[str, int] = {}

        for name, cuts in arrivals.items():
            site = analysis.fan_site(self.graph.tensors[name], pin=(cuts,))
            self.input_variables[name] = self._variable(site, NOWHERE, name)
            self.sources[name], self._last_use[name] = Holder(self.input_variables[name], 1), NOWHERE
        for position, op in enumerate(self.graph.ops):
            if position not in self.graph.constant_ops:
                self._add_operator(position)
                for slot, name in enumerate(op.outputs):
                    if len(self.graph.consumers[name]) > 1 and fan_out(name):
                        self._add_fan(position, slot, self.graph.tensors[name])
        for name in sorted({*self.graph.outputs, self.graph.objective} & set(self._last_use)):
            source = self.sources[name]
            site = self.site(source.variable)
            end = Use(site, source.port, analysis.fan_site(self.graph.tensors[name]), target_port=0)
            self._occur(
                name, end, (source.variable,), len(self.graph.ops), self._last_use[name], self.graph.producers[name][0]
            )

    def site(self, variable: int) -> Site:
        subject = self.variables[variable]
        assert isinstance(subject, Site)
        return subject

    @cached_property
    def occurrences(self) -> Ints:
        """Four rows: the term, its operator's position, and for an arrival the tensor's last use and its producer."""
        return np.array(self._occurrences, np.int64).T

    @cached_property
    def term_keys(self) -> Ints:
        """Three rows: a number for each term's kind of table, and its first and last variable."""
        seen: dict[object, int] = {}
        return np.array([(seen.setdefault((s, len(at)), len(seen)), at[0], at[-1]) for s, at in self.terms]).T

    @cached_property
    def kinds(self) -> Ints:
        """The first term of each kind. Where equal operators are placed alike, it stands for the others."""
        return np.unique(self.term_keys[0], return_index=True)[1]

    def least_by_kind(self, values: Floats) -> Floats:
        """From [term, channel]."""
        order, starts = self._by_kind
        least: Floats = np.minimum.reduceat(values[order], starts)
        return least

    @cached_property
    def _by_kind(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.term_keys[0], kind="stable")
        return order, np.searchsorted(self.term_keys[0][order], np.arange(len(self.kinds)))

    @cached_property
    def passed_on(self) -> Ints:
        """The occurrences in which one operator's output arrives at another."""
        term, position, _, producer = self.occurrences
        return np.flatnonzero(self.is_arrival[term] & (producer >= 0) & (position < len(self.graph.ops)))

    @cached_property
    def layer_marks(self) -> tuple[Ints, Ints]:
        """The position at which each layer starts, and whether each position lies in a layer."""
        layers, inside = self.analysis.structure.layers, np.zeros(len(self.graph.ops), np.int64)
        for layer in layers:
            inside[layer.first : layer.last + 1] = 1
        return np.array([layer.first for layer in layers], np.int64), inside

    @cached_property
    def source_ports(self) -> Ints:
        return np.array([term.subject.source_port if isinstance(term.subject, Use) else 0 for term in self.terms])

    @cached_property
    def is_arrival(self) -> Ints:
        return np.array([isinstance(subject, Use) and len(scope) == 1 for subject, scope in self.terms])

    @cached_property
    def is_parameter(self) -> Ints:
        return np.array([isinstance(subject, Stored) for subject, _ in self.terms])

    @cached_property
    def may_work(self) -> Ints:
        """Whether each term can need memory while its operator runs."""
        computes: Ints = np.array([not (isinstance(s, Site) and s.rule.view) for s, _ in self.terms])
        return computes & ~self.is_arrival

    @cached_property
    def may_save(self) -> Ints:
        """Whether each term can keep anything for backward."""
        subjects = [term.subject for term in self.terms]
        return np.array(
            [bool(s.saved_outputs) if isinstance(s, Site) else isinstance(s, Use) and s.saves for s in subjects]
        )

    @cached_property
    def shared_parameter_terms(self) -> dict[str, int]:
        return {name: term for name, term in self.parameter_terms.items() if len(self.graph.consumers[name]) > 1}

    def _add_operator(self, position: int) -> None:
        op, site = self.graph.ops[position], self.analysis.sites[position]
        variable = self.operator_variables[position] = self._variable(site, position, "operator")
        self._occur(op.outputs[0], site, (variable,), position)
        for slot, name in enumerate(op.inputs):
            if name in self.sources:
                use = self._use(name, site, slot, self.analysis.saves(position, slot))
                self._connect(name, use, variable, position)
            else:
                use = self._equal_use(None, 0, site, slot)
                self._introduce(name, use, variable, position)
            self.uses[position, slot] = use
        for slot, name in enumerate(op.outputs):
            self.sources[name] = Holder(variable, len(op.inputs) + slot)
            self._last_use[name] = position

    def _introduce(self, name: str, use: Use, variable: int, position: int) -> None:
        """Inputs and parameters take the layout of their first use; constants are sliced anew for each."""
        if name in self.graph.producers:
            return
        self.sources[name] = Holder(variable, use.target_port)
        if parameter := self.graph.parameters.get(name):
            trained = self.analysis.training and name in self.graph.differentiated
            bucket = self._buckets[parameter.fusion] or 1
            cover, is_tied = self._cover[name], len(self.graph.consumers[name]) > 1
            stored = Stored(use.target, use.target_port, trained, bucket, cover, parameter.stored_bytes, is_tied)
            storage = self.storage_variables[name] = self._variable(
                stored, position, ("storage", parameter.trainable, parameter.optimizer_shard)
            )
            self.parameter_terms[name] = self._occur(name, stored, (storage, variable), position)
        else:
            self._occur(name, use, (variable,), position, position - 1)
            self._last_use[name] = position

    def _add_fan(self, position: int, slot: int, tensor: Tensor) -> None:
        """A layout that all consumers start from, so that those who want the same one pay for it once."""
        site = self.analysis.fan_site(tensor)
        variable = self.fan_variables[tensor.name] = self._variable(site, position, slot)
        first_use = self.graph.consumers[tensor.name][0][0]
        saves = any(self.analysis.saves(*use) for use in self.graph.consumers[tensor.name])
        use = self.fan_uses[tensor.name] = self._use(tensor.name, site, 0, saves)
        self._occur(tensor.name, use, (self.sources[tensor.name].variable, variable), first_use)
        self.sources[tensor.name] = Holder(variable, 1)

    def _use(self, name: str, target: Site, slot: int, saves: bool) -> Use:
        source, root = self.sources[name], self.analysis.roots.get(name, name)
        first = saves and root not in self._kept
        if saves:
            self._kept.add(root)
        keeps = first and root in self.analysis.kept_by_producer
        parameter = name in self.graph.parameters
        return self._equal_use(self.site(source.variable), source.port, target, slot, saves, first, keeps, parameter)

    def _connect(self, name: str, use: Use, variable: int, position: int) -> None:
        source = self.sources[name].variable
        self._occur(name, use, (source, variable), position)
        if name in self._last_use:
            producer = self.graph.producers.get(name, (NOWHERE,))[0]
            self._occur(name, use, (source,), position, self._last_use[name], producer)
            self._last_use[name] = position

    def _variable(self, subject: Any, position: int, job: Hashable) -> int:
        number = self._numbers.setdefault((subject, self._first_copy.get(position, position), job), len(self.variables))
        if number == len(self.variables):
            self.variables.append(subject)
        return number

    def _occur(
        self,
        tensor: str,
        subject: Any,
        scope: tuple[int, ...],
        position: int,
        previous: int = NOWHERE,
        producer: int = NOWHERE,
    ) -> int:
        number = self._term_numbers.setdefault((subject, scope), len(self.terms))
        if number == len(self.terms):
            self.terms.append(Term(subject, scope))
        self._occurrences.append((number, position, previous, producer))
        self.occurring_tensors.append(tensor)
        return number
