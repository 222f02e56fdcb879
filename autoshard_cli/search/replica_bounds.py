"""Cheap bounds on how far a mesh with a data axis falls short of perfect sharing, in two parts that add up.

What happens inside a replica is the same under many schedules, so it is solved once. What parameters cost depends on
the number of replicas, but little on their neighbours, so it is bounded term by term.
"""

from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from autoshard_cli.cost.channels import COMPUTE, EXCHANGE, MOVE, ONCE, PARAMETER, PASS, Channel
from autoshard_cli.search.branch import Goal
from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.pipeline import Partition
from autoshard_cli.search.pipeline_table import PipelineTable
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.mesh import Mesh
from autoshard_cli.sharding.site import Site, Stored
from autoshard_cli.sharding.storage import Storage

_NOTABLE = 0.1  # the share of all parameters that is worth a table


class ScheduleWeights(NamedTuple):
    """One schedule, as these bounds need it."""

    stages: int
    passes: int
    lines: list[tuple[float, float]]  # for each cut: a step under perfect sharing, and how often it pays for a pass
    mean_line: tuple[float, float]  # the same with every stage the mean one, which holds for any cut
    ideal: Floats
    ideal_replica: float  # one pass of the terms that are counted
    uneven_once: float  # how far a cut's line may have the work after the last microbatch above the mean stage's


class Excess(NamedTuple):
    """What parameters add to perfect sharing."""

    in_mean_stage: float
    under_any_cut: float


NO_EXCESS = Excess(0.0, 0.0)


class ReplicaBounds:
    def __init__(self, context: SearchContext, goal: Goal) -> None:
        self.context, self._goal = context, goal
        cost_graph = context.cost_graph
        self._occurrences = occurrences = np.bincount(cost_graph.occurrences[0])
        bound = [isinstance(subject, Site) and not subject.unbound for subject in cost_graph.variables]
        counted = np.array([all(bound[v] for v in term.scope) for term in cost_graph.terms]) & ~cost_graph.is_arrival
        # A term that only the first or last layer has would be paid for by one stage alone.
        self._counted = counted & (4 * occurrences > occurrences.max())
        self._weights = np.zeros((len(cost_graph.terms), len(Channel)))
        self._weights[:, COMPUTE + EXCHANGE + MOVE] = (occurrences * self._counted)[:, None]
        self._seconds: dict[Mesh, dict[int, float]] = {}  # of one pass, by the parts that the batch is in
        self._shares = cache(self._shares_of_stages)
        self._replica = cache(Mesh.replica)
        self._parameter = cache(self._parameter_seconds)

        kind_of = cost_graph.term_keys[0]
        self._repeats = np.bincount(kind_of, occurrences)[kind_of]  # of each term's kind
        stored = {int(term): s for term in cost_graph.kinds if isinstance(s := cost_graph.terms[term].subject, Stored)}
        sizes = {term: self._repeats[term] * each.site.port_bytes(1)[each.port] for term, each in stored.items()}
        least = _NOTABLE * sum(sizes.values())
        self._notable = {term: self._is_in_layers(term) for term, size in sizes.items() if size > least}

    def weights(
        self, table: PipelineTable, figures: Floats, seconds: Floats, passes: int, stretch: float
    ) -> ScheduleWeights:
        """`seconds` is each row's time under perfect sharing, or infinite."""
        ideal = self.context.ideal(self.context.devices // table.stages, passes)
        slowest = table.stage_seconds(figures).argmax(0)
        lines = []
        for rows in table.series:
            for row in (rows[at] for at in np.flatnonzero(seconds[rows] < np.inf)[:1]):
                partition = table.rows[row].partition
                times = partition.turns(passes, slowest[row]) @ self._shares(partition)
                lines.append((float(seconds[row]), float(times)))
        in_pass, once = (float(self._occurrences @ ideal[:, channels].sum(1)) for channels in (PASS, ONCE))
        mean_line = (stretch * in_pass + once / table.stages, stretch)
        self._goal.work += 20_000 * (4 + len(lines))
        uneven = float(table.once_seconds(figures).max()) - once / table.stages
        return ScheduleWeights(
            table.stages, passes, lines, mean_line, ideal, float(np.vdot(self._weights, ideal)), uneven
        )

    def known(self, weights: ScheduleWeights, mesh: Mesh, parameters: Excess = NO_EXCESS) -> float:
        """A bound on a step, from the replicas solved so far.

        More replicas never make one faster. A smaller microbatch never takes longer, nor less than in proportion.
        """
        replicas, inner = self._replica(mesh)
        parts, seconds = weights.passes * replicas, weights.ideal_replica
        for solved, figure in self._seconds.get(inner, {}).items():
            if solved % parts == 0:
                seconds = max(seconds, figure)
            elif parts % solved == 0 and not self.context.analysis.frees_cuts(parts, prod(inner.matrix)):
                seconds = max(seconds, figure * solved / parts)
        excess = seconds - weights.ideal_replica
        by_cut = min([start + times * excess for start, times in weights.lines])
        mean = weights.mean_line[0] + weights.mean_line[1] * excess
        return max(mean + parameters.in_mean_stage, by_cut + parameters.under_any_cut)

    def solve(self, mesh: Mesh, parts: int) -> None:
        """One replica, on one of so many parts of the batch."""
        inner = self._replica(mesh)[1]
        solved = self._seconds.setdefault(inner, {})
        if parts not in solved:
            answer = self.context.alone(inner, parts).solve(self._weights, cutoff=-np.inf)
            solved[parts] = answer.bound
            self._goal.work += answer.work

    def of_parameters(self, weights: ScheduleWeights, mesh: Mesh, passes: int, storage: Storage | None) -> Excess:
        """Each at the cheapest entry of its table, whatever its neighbours. Fewer `passes` never cost more in all."""
        mean, any_cut, least_times = 0.0, 0.0, min(times for _, times in weights.lines)
        for term, in_layers in self._notable.items():
            in_pass, once = self._parameter(term, mesh, passes, storage)
            in_pass = in_pass * (passes / weights.passes)
            after = (once - weights.ideal[term, ONCE].sum()) / weights.stages
            mean += self._repeats[term] * (weights.mean_line[1] * in_pass + after).min()
            # Each line pays for a layer's parameters as often as for the rest of the layer.
            any_cut += self._repeats[term] * (least_times * in_pass + after if in_layers else after).min()
        self._goal.work += 30_000 * len(self._notable)
        return Excess(max(0.0, mean), max(0.0, any_cut - weights.uneven_once))

    def _parameter_seconds(self, term: int, mesh: Mesh, passes: int, storage: Storage | None) -> tuple[Floats, Floats]:
        """Of each entry: in a microbatch, and once."""
        context, before = self.context, self.context.tabulator.work
        stored, (variable, _) = context.cost_graph.terms[term]
        assert isinstance(stored, Stored)
        storages = context.storages if storage is None else context.stored_as(storage)
        table = context.tabulator.parameter(stored, storages[variable], mesh.candidates(stored.site, passes))
        self._goal.work += context.tabulator.work - before
        return table.total(PARAMETER), table.total(ONCE)

    def _is_in_layers(self, term: int) -> bool:
        """Every parameter of its kind belongs to an operator that is counted."""
        cost_graph = self.context.cost_graph
        kinds, _, users = cost_graph.term_keys
        counted = {
            cost_graph.terms[each].scope[0]
            for each in np.flatnonzero(self._counted)
            if len(cost_graph.terms[each].scope) == 1
        }
        return counted.issuperset(users[kinds == kinds[term]].tolist())

    def _shares_of_stages(self, partition: Partition) -> Floats:
        """For each stage, the least share that it has of any counted term's occurrences."""
        term, position, _, _ = self.context.cost_graph.occurrences
        columns, which = np.cumsum(self._counted) - 1, self._counted[term]
        if not which.any():
            return np.zeros(partition.stages)
        cells = partition.stage_of[position[which]] * (columns[-1] + 1) + columns[term[which]]
        counts = np.bincount(cells, minlength=partition.stages * (columns[-1] + 1)).reshape(partition.stages, -1)
        shares: Floats = (counts / self._occurrences[self._counted]).min(1)
        return shares
