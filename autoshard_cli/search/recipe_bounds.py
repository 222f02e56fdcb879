"""Figures that a recipe's own are never below. The model is costed in parts, each of which many recipes share."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, lru_cache
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from autoshard_cli.cost.channels import Channel, Costs
from autoshard_cli.cost.model import Replicas
from autoshard_cli.search.context import SearchContext, perfect_shares
from autoshard_cli.search.cost_graph import CostGraph, Term
from autoshard_cli.search.drafts import CONTEXTS, Decided, Drafts
from autoshard_cli.search.pipeline_table import FIGURES, PipelineTable, add_figures, checkpoints
from autoshard_cli.search.placed_recipes import placed
from autoshard_cli.sharding.layout import Floats, Ints
from autoshard_cli.sharding.matrices import distinct_rows, row_bytes
from autoshard_cli.sharding.mesh import shares_out
from autoshard_cli.sharding.recipe import crosses
from autoshard_cli.sharding.site import Site, Stored, Use
from autoshard_cli.sharding.storage import Storage


class Batch:
    """The figures of some kinds of term under some keys. Only those that any term has take room."""

    def __init__(self, kinds: int, keys: int) -> None:
        self.figures = defaultdict[int, Floats](lambda: np.zeros((kinds, keys)))
        self.is_barred = np.zeros(keys, bool)
        self._kinds = kinds

    def add(self, kind: int | slice, costs: Costs) -> None:
        add_figures(self.figures, kind, costs)
        if Channel.BARRED in costs:
            self.is_barred |= np.asarray(costs[Channel.BARRED]) > 0

    def take(self, keys: Ints) -> "Batch":
        some = Batch(self._kinds, len(keys))
        some.is_barred = self.is_barred.take(keys)
        some.figures.update((figure, each.take(keys, 1)) for figure, each in self.figures.items())
        return some

    def joined(self, other: "Batch") -> "Batch":
        if not len(self.is_barred):
            return other
        both = Batch(self._kinds, len(self.is_barred) + len(other.is_barred))
        both.is_barred = np.append(self.is_barred, other.is_barred)
        for figure in sorted({*self.figures, *other.figures}):
            both.figures[figure] = np.hstack([self.figures[figure], other.figures[figure]])
        return both


Costing = Callable[[Sequence[int], Ints], Batch]
"""From kinds of term, and keys as [field, key]."""


class Part:
    """Some kinds of term, with a column of figures for each key that has been asked about."""

    def __init__(self, kinds: Sequence[int], cost: Costing) -> None:
        self.kinds = np.array(kinds, np.int64)
        self.known = Batch(len(kinds), 0)
        self._cost = cost
        self._columns: dict[bytes, int] = {}

    def columns(self, *keys: Ints) -> Ints:
        first, sort = distinct_rows(*keys)
        distinct, columns = np.stack([field.take(first) for field in keys], axis=1), self._columns
        known = len(columns)
        found = np.array([columns.setdefault(name, len(columns)) for name in row_bytes(distinct)], np.int64)
        if len(columns) > known:
            self.known = self.known.joined(self._cost(self.kinds.tolist(), distinct[found >= known].T))
        return found.take(sort)

    def lines(self, table: PipelineTable, columns: Ints) -> tuple[Floats, Ints]:
        """`PipelineTable.lines` of the distinct columns, and which of those each is."""
        distinct, which = np.unique(columns, return_inverse=True)
        figures = {figure: each.take(distinct, 1) for figure, each in self.known.figures.items()}
        return table.lines(self.kinds, figures, len(distinct)), which

    def figures(self, column: int) -> Floats:
        """[kind, figure]"""
        found = np.zeros((len(self.kinds), FIGURES))
        for figure, each in self.known.figures.items():
            found[:, figure] = each[:, column]
        return found


class Known(NamedTuple):
    part: Part
    columns: Ints  # of each draft


class RecipeBounds:
    def __init__(self, context: SearchContext) -> None:
        self.context = context
        self.storages: list[Storage] = []  # which drafts name by their place
        self._kinds = kinds = _kinds_of(context.cost_graph, context.variables_under_pins)
        self.has_experts = bool(kinds.experts)
        self._activations = Part(kinds.activations, self._cost_activations)
        self._experts = Part(kinds.experts, self._cost_activations)
        self._parameters = Part(kinds.parameters, self._cost_parameters)
        self._expert_parameters = Part(kinds.expert_parameters, self._cost_parameters)
        self._part = cache(Part)  # where the kinds vary from call to call

    def number(self, storage: Storage) -> int:
        if storage not in self.storages:
            self.storages.append(storage)
        return self.storages.index(storage)

    def known(self, drafts: Drafts, decided: Decided, sent: Iterable[int]) -> list[Known]:
        """What is still open is bounded by perfect sharing. A term that is in no part counts for nothing.

        `sent` has the kinds that the drafts' stages may send.
        """
        kinds, found, open_kinds = self._kinds, [], list(self._kinds.pinned)
        has_recipe, has_storage = Decided.RECIPE in decided, Decided.STORAGE in decided
        if Decided.GRID in decided:
            found.append(self._among_experts(drafts))
        else:
            open_kinds += kinds.experts
        if Decided.GRID in decided and has_storage:
            found.append(self._parameters_of_experts(drafts))
        else:
            open_kinds += kinds.expert_parameters
        if has_recipe:
            found.append(self._outside_experts(drafts))
        else:
            open_kinds += kinds.activations
        if has_recipe and has_storage:
            found += [self._other_parameters(drafts), self._whole_stage(drafts, sent)]
        else:
            open_kinds += kinds.parameters + kinds.across_replicas + kinds.checkpoints
        return [*found, self._ideal(drafts, tuple(open_kinds))] if open_kinds else found

    def _ideal(self, drafts: Drafts, kinds: tuple[int, ...]) -> Known:
        part = self._part(kinds, self._cost_ideal)
        return Known(part, part.columns(drafts.pp, drafts.passes))

    def _outside_experts(self, drafts: Drafts) -> Known:
        """One replica on its share of the batch, since more replicas make nothing in it cheaper."""
        dp, tp, _, cp, _, _, sp, context, passes = drafts[:9]
        one, (ep, etp) = np.ones_like(dp), self._splits(drafts, cp, context)
        return Known(self._activations, self._activations.columns(one, tp, one, cp, ep, etp, sp, context, passes * dp))

    def _splits(self, drafts: Drafts, cp: Ints, context: Ints) -> tuple[Ints, Ints]:
        """An `ep` and `etp` that split `tp` and `cp` into the same axes as the drafts' own; 1 where that cannot matter.

        Such an axis may cut a dimension that the whole degree does not divide, outside the experts too.
        """
        structure, tp, cuts = self.context.analysis.structure, drafts.tp, drafts.tp * cp
        matters = (self._kinds.widest_tp % tp > 0) | (structure.sequence.extent % cuts > 0)
        matters |= (context == CONTEXTS.index("heads")) & (structure.head_groups % cuts > 0)
        inner, outer = np.gcd(drafts.etp, cuts), np.gcd(drafts.ep * drafts.etp, cuts)  # devices within each split
        inner = np.where(matters & (inner != tp) & (inner != cuts), inner, 1)
        outer = np.where(matters & (outer != tp) & (outer != cuts), outer, inner)
        return outer // inner, inner

    def _whole_stage(self, drafts: Drafts, sent: Iterable[int]) -> Known:
        """What depends on the other replicas, or on where the next stage is."""
        dp, tp, _, cp, _, _, sp, context, passes = drafts[:9]
        one, known = np.ones_like(dp), self._kinds
        kinds = tuple(sorted({*known.across_replicas, *known.checkpoints, *known.arrivals.intersection(sent)}))
        part = self._part(kinds, self._cost_activations)
        return Known(part, part.columns(dp, tp, one, cp, *self._splits(drafts, cp, context), sp, context, passes))

    def _among_experts(self, drafts: Drafts) -> Known:
        """In the fewest replicas that hold the grid. The plainest recipe stands for any on that grid."""
        dp, tp, _, cp, ep, etp, sp, _, passes = drafts[:9]
        inner, one = ep * etp // np.gcd(ep * etp, tp * cp), np.ones_like(dp)
        keys = inner, tp, one, cp, ep, etp, sp, 0 * one, passes * (dp // inner)
        return Known(self._experts, self._experts.columns(*keys))

    def _other_parameters(self, drafts: Drafts) -> Known:
        dp, tp, _, cp, _, _, sp, context, passes, storage, shard_devices = drafts
        one = np.ones_like(dp)
        if not self._kinds.sequence_cuts_parameters:
            dp, cp, sp, context = dp * cp, one, one, 0 * one
        keys = dp, tp, one, cp, *self._splits(drafts, cp, context), sp, context, passes, storage, shard_devices // tp
        return Known(self._parameters, self._parameters.columns(*keys))

    def _parameters_of_experts(self, drafts: Drafts) -> Known:
        dp, tp, _, cp, ep, etp, _, _, passes, storage, shard_devices = drafts
        one = np.ones_like(dp)
        cross = crosses(tp, cp, ep, etp)  # only then do `tp` and `cp` matter
        devices, tp, cp = dp * tp * cp, np.where(cross, tp, 1), np.where(cross, cp, 1)
        degrees = devices // (tp * cp), tp, one, cp, ep, etp, one, 0 * one
        keys = *degrees, passes, storage, shard_devices // (ep * etp)
        return Known(self._expert_parameters, self._expert_parameters.columns(*keys))

    def _cost_ideal(self, kinds: Sequence[int], keys: Ints) -> Batch:
        context, (stages, passes) = self.context, keys
        values = context.on_one_device[context.cost_graph.kinds[list(kinds)]]
        shares = perfect_shares(context.devices // stages, passes)
        batch = Batch(len(kinds), len(stages))
        for channel in np.flatnonzero(values.any(0)).tolist():
            batch.add(slice(None), {Channel(channel): np.multiply.outer(values[:, channel], shares[:, channel])})
        return batch

    def _cost_activations(self, kinds: Sequence[int], keys: Ints) -> Batch:
        layouts, rows = placed(self.context.cost_graph, tuple(kinds), keys)
        batch = Batch(len(kinds), layouts.count)
        for place, kind in enumerate(kinds):
            subject, scope = self._kinds.terms[kind]
            assert not isinstance(subject, Stored)
            ends = (layouts.candidates(self.context.cost_graph.site(variable)) for variable in scope)
            batch.add(place, self.context.tabulator.in_pairs(subject, *ends))
        return batch.take(rows)

    def _cost_parameters(self, kinds: Sequence[int], keys: Ints) -> Batch:
        batch, (passes, storages, groups) = Batch(len(kinds), keys.shape[1]), keys[8:]
        layouts, layout_rows = placed(self.context.cost_graph, tuple(kinds), keys[:9])
        # Shards of rows travel at other times in a step of one microbatch.
        by_rows = np.array([storage.by_rows for storage in self.storages]).take(storages)
        first, sort = distinct_rows(storages, by_rows * (passes > 1))
        for number, storage_number in enumerate(storages[first].tolist()):
            rows = np.flatnonzero(sort == number)
            users, stored_as = layouts.among(layout_rows[rows]), self.context.stored_as(self.storages[storage_number])
            accumulates, own_groups = passes[rows] > 1, groups[rows] if groups[rows].any() else None
            some = Batch(len(kinds), len(rows))
            for place, kind in enumerate(kinds):
                stored, (variable, _) = self._kinds.terms[kind]
                assert isinstance(stored, Stored)
                user, (storage,) = users(stored.site), stored_as[variable]
                replicas = Replicas(stored, storage, user.families[0], accumulates, own_groups)
                some.add(place, self.context.tabulator.in_pairs(replicas, user))
            batch.is_barred[rows] = some.is_barred
            for figure, each in some.figures.items():
                batch.figures[figure][:, rows] = each
        return batch


class _Kinds:
    """The kinds of term in each part."""

    def __init__(self, cost_graph: CostGraph, under_pins: frozenset[int]) -> None:
        self._cost_graph = cost_graph
        # A pin overrides the recipe's placement, so these are only ever bounded by perfect sharing.
        is_pinned = [not under_pins.isdisjoint(term.scope) for term in cost_graph.terms]
        self.pinned = sorted(set(cost_graph.term_keys[0][is_pinned].tolist()))
        self.terms = [cost_graph.terms[term] for term in cost_graph.kinds]
        between_layers = set(cost_graph.term_keys[0][cost_graph.occurrences[0][checkpoints(cost_graph)]].tolist())
        activations, self.experts = self._by_side(_is_activation)
        self.across_replicas = [kind for kind in activations if _joins_samples(self.terms[kind].subject)]
        self.activations = [kind for kind in activations if kind not in self.across_replicas]
        self.parameters, self.expert_parameters = self._by_side(lambda term: isinstance(term.subject, Stored))
        self.arrivals = set(self._by_side(lambda term: isinstance(term.subject, Use) and len(term.scope) == 1)[0])
        self.checkpoints = sorted(self.arrivals & between_layers)

    @cached_property
    def sequence_cuts_parameters(self) -> bool:
        """As it does a table of positions, or the heads' own parameters under `context=heads`."""
        stored = (subject for subject, _ in self.terms if isinstance(subject, Stored))
        return any(
            s.site.mixes or (s.site.sequence is not None and s.site.incidence[s.site.sequence, s.port]) for s in stored
        )

    @cached_property
    def widest_tp(self) -> int:
        """It divides every width and vocabulary outside the experts. Key-value heads have an axis of their own."""
        sites = (site for site, _ in self.terms if isinstance(site, Site) and site.model and site.expert is None)
        sizes = {prod(site.rule.factors[factor].size for factor in site.model) for site in sites}
        return gcd(*sizes - {self._cost_graph.analysis.structure.head_groups})

    def _by_side(self, wanted: Callable[[Term], bool]) -> tuple[list[int], list[int]]:
        """Those wholly outside the experts, and those wholly among them."""
        found: tuple[list[int], list[int]] = [], []
        for kind, term in enumerate(self.terms):
            sites = (self._cost_graph.variables[variable] for variable in term.scope)
            sides = {site.expert is not None for site in sites if isinstance(site, Site)}
            if len(sides) == 1 and wanted(term) and kind not in self.pinned:
                found[sides.pop()].append(kind)
        return found


def _joins_samples(subject: object) -> bool:
    """As a loss or a batch normalisation does."""
    return isinstance(subject, Site) and subject.batch is not None and not shares_out(subject, 1)


def _is_activation(term: Term) -> bool:
    return isinstance(term.subject, Site) or (isinstance(term.subject, Use) and len(term.scope) == 2)


_kinds_of = lru_cache(maxsize=4)(_Kinds)
