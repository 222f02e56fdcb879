"""What all searches of one graph share: its problems and evaluators, each built once."""

from collections.abc import Mapping
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from autoshard_cli.cost.channels import LAUNCH, PASS, STATIC, Channel
from autoshard_cli.cost.tables import Tabulator
from autoshard_cli.errors import InputError, Where
from autoshard_cli.ops.registry import Family
from autoshard_cli.search.approximation import thinned
from autoshard_cli.search.cost_graph import CostGraph
from autoshard_cli.search.evaluator import StepEvaluator
from autoshard_cli.search.pipeline import Partition
from autoshard_cli.search.pipeline_table import PipelineTable, figures_of
from autoshard_cli.search.problem import Problem, Storages
from autoshard_cli.search.recompute import Amount, recomputation
from autoshard_cli.search.solution import Chosen
from autoshard_cli.sharding.candidates import Candidates, evenly_cut, families_of, matching
from autoshard_cli.sharding.fixed_order import Only
from autoshard_cli.sharding.layout import Floats, Ints
from autoshard_cli.sharding.mesh import Mesh, Space
from autoshard_cli.sharding.placement import Placement, cuts_of, in_fixed_order
from autoshard_cli.sharding.site import Site, Use
from autoshard_cli.sharding.storage import Storage


class Pin(NamedTuple):
    subject: str
    where: Where
    repeat_left: bool


class SearchContext:
    def __init__(
        self,
        cost_graph: CostGraph,
        tabulator: Tabulator,
        storages: Storages,
        devices: int,
        repeat_left: bool,
        most_candidates: int | None,
        is_proportional: bool,
    ) -> None:
        """A model `is_proportional` if no cut makes a cost more than proportionally less."""
        self.is_proportional = is_proportional
        self.cost_graph = cost_graph
        self.analysis = cost_graph.analysis
        self.tabulator = tabulator
        self.storages = storages
        self.devices = devices
        self._most_candidates = most_candidates
        self.problem = lru_cache(maxsize=512)(self._problem)
        self.stored_as = cache(self._stored_as)
        self._candidates = lru_cache(maxsize=1 << 14)(self._offer)
        self.pins = {
            cost_graph.site(v): Pin(f"the dataset strategy of {name!r}", where=None, repeat_left=True)
            for name, v in cost_graph.input_variables.items()
        }
        for site, op in zip(self.analysis.sites, cost_graph.graph.ops, strict=True):
            if site.pin is not None:
                self.pins.setdefault(site, Pin(f"operator {op.name!r}", op.where, repeat_left))

    def pinned(self, site: Site, devices: int) -> Placement:
        pin = self.pins[site]
        assert site.pin is not None
        try:
            return in_fixed_order(site.rule, cuts_of(site.rule, site.pin, devices), devices, pin.repeat_left)
        except InputError as error:
            raise error.within(pin.subject, pin.where) from None

    def ideal(self, devices: int, passes: int) -> Floats:
        """Values that no placement beats: one device's, shared out perfectly and with no communication."""
        values: Floats = self.on_one_device * perfect_shares(devices, passes)
        return values

    def ideal_figures(self, table: PipelineTable, passes: int) -> Floats:
        """By kind of term, with each tensor that the table's stages send cut evenly over all of a stage's devices."""
        devices, cost_graph = self.devices // table.stages, self.cost_graph
        values = self.ideal(devices, passes)[cost_graph.kinds]
        for kind in table.sent_kinds.tolist():
            use = cost_graph.terms[cost_graph.kinds[kind]].subject
            assert isinstance(use, Use) and use.source
            arrival = self.tabulator.arrival(use, evenly_cut(use.source, use.source_port, devices, passes))
            values[kind, Channel.SEND] = arrival.values[0, Channel.SEND]
        return figures_of(values)

    @cached_property
    def operator_seconds(self) -> Floats:
        """What each operator takes on one device, for balancing stages."""
        return self.by_operator(self._without_uses[:, PASS].sum(1))

    @cached_property
    def operator_bytes(self) -> Floats:
        """The same for the state of its parameters."""
        return self.by_operator(self._without_uses[:, STATIC].sum(1))

    def by_operator(self, figures: Floats) -> Floats:
        """From a figure for each term."""
        term, position, _, _ = self.cost_graph.occurrences
        return np.bincount(position, figures[term], len(self.analysis.sites) + 1)[:-1].astype(float)

    def alone(self, space: Space, passes: int, storages: Storages | None = None) -> Problem:
        """The problem without the pins, which bounds any problem that has them."""
        sites = [each if isinstance(each, Site) else None for each in self.cost_graph.variables]
        candidates = [None if site is None else self._candidates(space, site, passes, None, ()) for site in sites]
        return Problem(self.cost_graph, self.tabulator, passes, candidates, storages or self.storages)

    @cached_property
    def on_one_device(self) -> Floats:
        """[term, channel], in one pass over the whole batch."""
        values = self._one_device.values([0] * len(self.cost_graph.variables))
        values[:, [Channel.BARRED, Channel.TIE]] = 0
        return values

    @cached_property
    def _without_uses(self) -> Floats:
        """The same for operators and parameters alone, which have all of its time and state."""
        is_counted = np.array([not isinstance(term.subject, Use) for term in self.cost_graph.terms])
        return self._one_device.values([0] * len(self.cost_graph.variables), is_counted)

    @cached_property
    def _one_device(self) -> Problem:
        return self.alone(Mesh.of(), 1, {variable: offered[:1] for variable, offered in self.storages.items()})

    def evaluator(self, partition: Partition, amount: Amount) -> StepEvaluator:
        return _evaluator(self.cost_graph, partition, amount)

    def _stored_as(self, storage: Storage) -> Storages:
        """The same for every parameter. One that is not offered its like, being frozen, takes the plainest."""
        return {
            variable: (storage,) if any(storage.is_like(each) for each in offered) else offered[:1]
            for variable, offered in self.storages.items()
        }

    def settled(self, placements: Mapping[int, Placement], passes: int, storages: Storages | None = None) -> Problem:
        """The problem in which each operator's variable has only the given placement."""
        candidates = [
            self._candidates(Only(placements[variable]), site, passes, None, ()) if isinstance(site, Site) else None
            for variable, site in enumerate(self.cost_graph.variables)
        ]
        return Problem(self.cost_graph, self.tabulator, passes, candidates, storages or self.storages)

    def _problem(self, space: Space | Chosen, devices: int, passes: int, storage: Storage | None = None) -> Problem:
        """With a `storage`, no parameter has another."""
        storages = self.storages if storage is None else self.stored_as(storage)
        if isinstance(space, Chosen):
            return self.settled(space.placements, passes, storages)
        candidates = [
            self._candidates(space, site, passes, devices if self.pins else None, self._pinned_neighbours.get(v, ()))
            if isinstance(site, Site)
            else None
            for v, site in enumerate(self.cost_graph.variables)
        ]
        problem = Problem(self.cost_graph, self.tabulator, passes, candidates, storages)
        return thinned(problem, self._most_candidates) if self._most_candidates else problem

    def _offer(
        self, space: Space, site: Site, passes: int, devices: int | None, neighbours: tuple[tuple[int, Site, int], ...]
    ) -> Candidates:
        """`devices` is None where pins play no part."""
        if devices and site.pin is not None:
            return Candidates.of(site, passes, [self.pinned(site, devices)])
        offered = space.candidates(site, passes)
        # In MindSpore's order only a Reshape has no strategy of its own, and so takes whatever lies beside it.
        if not devices or not neighbours or not (isinstance(space, Mesh) or site.family is Family.RESHAPE):
            return offered
        layouts = [(port, self.pinned(other, devices).layout(other.rule, at)) for port, other, at in neighbours]
        extra = [each for port, lies in layouts for each in matching(site, passes, port, lies.matrix, lies.roles)]
        return Candidates(site, passes, [*families_of(site.rule, extra), *offered.families])

    @cached_property
    def variables_under_pins(self) -> frozenset[int]:
        """Those that are pinned, and the views beside them."""
        variables = self.cost_graph.variables
        pinned = (at for at, site in enumerate(variables) if isinstance(site, Site) and site.pin is not None)
        return frozenset([*pinned, *self._pinned_neighbours])

    @cached_property
    def _pinned_neighbours(self) -> dict[int, tuple[tuple[int, Site, int], ...]]:
        """A view is offered the layouts of the pins beside it, which need not fit the mesh."""
        found: dict[int, tuple[tuple[int, Site, int], ...]] = {}
        for use, scope in self.cost_graph.terms if self.pins else ():
            if isinstance(use, Use) and use.source and len(scope) == 2:
                ends = [(scope[0], use.source, use.source_port), (scope[1], use.target, use.target_port)]
                for (variable, site, port), (_, other, other_port) in (ends, ends[::-1]):
                    if site.rule.view and other.pin is not None:
                        found[variable] = (*found.get(variable, ()), (port, other, other_port))
        return found


def perfect_shares(devices: int | Ints, passes: int | Ints) -> Floats:
    """Of what one device takes for the whole batch. The last axis is the channel."""
    shares = np.multiply.outer(1 / np.multiply(devices, passes), np.ones(len(Channel)))
    shares[..., [*STATIC, Channel.UPDATE, Channel.SEND_BUFFERS]] = np.divide(1, devices)[..., None]
    shares[..., LAUNCH], shares[..., Channel.SEND] = 1, 0
    return shares


@lru_cache(maxsize=256)
def _evaluator(cost_graph: CostGraph, partition: Partition, amount: Amount) -> StepEvaluator:
    """It holds no costs, so the frameworks share it."""
    return StepEvaluator(cost_graph, partition, recomputation(cost_graph.analysis, partition, amount))
