"""Every way to cut a graph into so many stages and to recompute it, bounded all at once.

Each way is a row. Its time is the evaluator's, less the sums of tied gradients. Its memory is what the evaluator finds
when a stage has run its last forward pass, less the temporaries; or, if that is more, the parameters' state and the
largest temporary. So neither is above the evaluator's, or the framework's own count of memory.
"""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from autoshard_cli.cost.channels import ONCE, PASS, REDONE, STATIC, Channel, Costs
from autoshard_cli.schedule.order import Schedule, stretch
from autoshard_cli.search.cost_graph import CostGraph
from autoshard_cli.search.evaluator import sent
from autoshard_cli.search.pipeline import Partition, layer_spans, layers_by_chunk, whole
from autoshard_cli.search.recompute import KEPT, Amount, Series, places_in_chunk, segments_of
from autoshard_cli.sharding.layout import Bools, Floats, Ints

# A bound needs only these sums of a term's channels, which are called its figures.
_ALONE = (Channel.SAVED, Channel.HELD, Channel.SEND, Channel.SEND_BUFFERS, Channel.WORKING)
_SUMS = (PASS, REDONE, ONCE, STATIC, *([channel] for channel in _ALONE))
_PASS, _REDONE, _ONCE, _STATIC, _SAVED, _HELD, _SEND, _SEND_BUFFERS, _WORKING = range(len(_SUMS))
_SUMMING = np.array([[float(channel in channels) for channels in _SUMS] for channel in Channel])[1:]
_SUMS_WITH = [[at for at, channels in enumerate(_SUMS) if channel in channels] for channel in Channel]
FIGURES = len(_SUMS)


class Pipeline(NamedTuple):
    partition: Partition
    series: tuple[Series, ...]  # the amounts that it may recompute


class Row(NamedTuple):
    partition: Partition
    amount: Amount


class Bounds(NamedTuple):
    """For each row. One whose interleaving does not suit the microbatches takes for ever."""

    seconds: Floats
    memory: Floats


class TimeWeights(NamedTuple):
    """[row, entry of a line]"""

    each_pass: Floats
    once: Floats


def figures_of(values: Floats) -> Floats:
    """From [term, channel]."""
    figures: Floats = values[..., 1:] @ _SUMMING
    return figures


def add_figures(figures: Mapping[int, Floats], kind: int | slice, costs: Costs) -> None:
    """Each figure has an array [kind, recipe]."""
    for channel, cost in costs.items():
        if isinstance(cost, float) and not cost:
            continue
        for figure in _SUMS_WITH[channel]:
            figures[figure][kind] += cost


@lru_cache(maxsize=4)
def checkpoints(cost_graph: CostGraph) -> Ints:
    """The occurrences in which a tensor first arrives at a layer from outside it."""
    _, position, previous, producer = cost_graph.occurrences[:, cost_graph.passed_on]
    layers = segments_of(cost_graph.analysis, whole(cost_graph.graph), "full")
    found: Ints = cost_graph.passed_on[(previous == producer) & (layers[producer] != layers[position])]
    return found


@lru_cache(maxsize=64)
def table_of(cost_graph: CostGraph, pipelines: tuple[Pipeline, ...]) -> "PipelineTable":
    return PipelineTable(cost_graph, pipelines)


class PipelineTable:
    """It counts in *blocks* of operators, which no row cuts. A model has few sorts of them, as layers are alike."""

    def __init__(self, cost_graph: CostGraph, pipelines: Sequence[Pipeline]) -> None:
        analysis = cost_graph.analysis
        self.stages, self._training = pipelines[0].partition.stages, analysis.training
        self.rows: list[Row] = []
        self.series: list[range] = []  # of rows
        for partition, all_series in pipelines:
            for series in all_series:
                self.series.append(range(len(self.rows), len(self.rows) + len(series)))
                self.rows += [Row(partition, amount) for amount in series]
        self._partitions = [each.partition for each in pipelines]
        self._partition_of = np.repeat(np.arange(len(pipelines)), [sum(map(len, each.series)) for each in pipelines])
        self.interleaves = np.array([row.partition.interleave for row in self.rows])
        self._stalls = np.array([row.partition.stall for row in self.rows])
        modes = np.array([row.amount.mode for row in self.rows])
        is_uneven = np.array([len(set(layers_by_chunk(analysis.structure, each))) > 1 for each in self._partitions])
        # How many techniques a run has to get right.
        self.techniques = np.sum([self.interleaves > 1, is_uneven[self._partition_of], modes != "none"], axis=0)

        selective = (modes == "selective")[:, None]
        starts = _block_starts(cost_graph, self._partitions, set(modes))
        self._sort_of, self._counts = _sorts(cost_graph, starts)
        self._starts = at = np.array(starts)
        self._chunks = np.array([each.chunks[at] for each in self._partitions])
        places = np.array([places_in_chunk(analysis, each)[at] for each in self._partitions])[self._partition_of]
        self._is_checkpointed = (
            places < np.array([[row.amount.layers] for row in self.rows]) * (modes == "full")[:, None]
        )
        self._is_redone = self._is_checkpointed
        if selective.any():
            cores = np.array([segments_of(analysis, each, "selective")[at] != KEPT for each in self._partitions])
            self._is_redone = np.where(selective, cores[self._partition_of], self._is_checkpointed)

        # Stages come before rows in these arrays, since numpy is slow to reduce a short last axis.
        row_and_stage = self._chunks[self._partition_of] % self.stages * len(self.rows) + np.c_[: len(self.rows)]
        self._cells = self._sort_of * (self.stages * len(self.rows)) + row_and_stage
        self._every = self._count(np.ones(self._cells.shape))
        self.sent_kinds, sends, self._send_ends = self._count_sends(cost_graph)
        self._running = np.vstack([self._every, self._count(self._is_redone), sends])
        self._holding = cache(self._holding_of)
        self._under = cache(self._under_schedule)

    def bounds(self, figures: Floats, passes: int) -> Bounds:
        """`figures` has a line for each kind of term."""
        barred, memory = self._under(passes)[0], self.stage_bytes(figures, passes)
        every = self._counts[0] @ figures
        each, once = self._each(every, figures), self._by_stage(every[:, _ONCE] @ self._every)
        seconds = self.step_seconds(np.maximum.reduce(each), np.add.reduce(each), passes) + np.maximum.reduce(once)
        of_sorts = np.maximum.reduce((self._counts[0] > 0) * figures[:, _WORKING], 1)
        temporary = np.maximum.reduce((self._every > 0) * of_sorts[:, None])
        memory = np.maximum(memory, self._by_stage(every[:, _STATIC] @ self._every + temporary))
        return Bounds(seconds + barred, np.maximum.reduce(memory))

    def lines(self, kinds: Ints, figures: Mapping[int, Floats], recipes: int) -> Floats:
        """From [kind, recipe] of each figure, a line for each recipe. It has all that a row's bounds depend on."""
        every, saved, held = self._counts[:, :, kinds]
        sends = (self.sent_kinds[:, None] == kinds).astype(float)
        counts = {_PASS: every, _REDONE: every, _SEND: sends, _ONCE: every}
        counts |= {_STATIC: every, _SAVED: saved, _HELD: held, _SEND_BUFFERS: sends}
        lines, start = np.zeros((recipes, sum(map(len, counts.values())))), 0
        for figure, each in counts.items():
            if figure in figures:
                lines[:, start : start + len(each)] = (each @ figures[figure]).T
            start += len(each)
        return lines

    def time_weights(self, line: Floats) -> TimeWeights:
        """Times the start of any line they bound time. They are exact where the slowest stages are this line's."""
        each, once = line[: len(self._running)], line[len(self._running) :][: len(self._every)]
        slowest, last = self._at_most(each, self._running), self._at_most(once, self._every)
        in_all_stages = self._running.reshape(len(self._running), self.stages, -1).sum(1).T
        bubble = (in_all_stages - slowest) / self.interleaves[:, None]
        return TimeWeights(np.hstack([self._stalls[:, None] * slowest, np.zeros_like(last)]), np.hstack([bubble, last]))

    def memory_weights(self, line: Floats, in_flight: int) -> Floats:
        """The same for the end of a line, memory, and the fullest stages."""
        holding = self._holding(in_flight)
        return self._at_most(line[-len(holding) :], holding)

    def suited(self, passes: int) -> Ints:
        """The rows that can run so many microbatches."""
        return np.flatnonzero(self._under(passes)[0] == 0)

    def filling(self, passes: int) -> int:
        """As many microbatches as fill the stages."""
        return self._partitions[0].schedule(passes).when_full().microbatches

    def _at_most(self, figures: Floats, counts: Floats) -> Floats:
        """[row, count], on the stage on which the counts of these figures add up to the most."""
        stages: Ints = self._by_stage(figures @ counts).argmax(0)
        return counts.T.take(stages * len(self.rows) + np.arange(len(self.rows)), 0)

    @cached_property
    def frugal(self) -> Ints:
        """For each row, the one with as many layers on each stage that interleaves least and recomputes most."""
        keys, found = [], dict[object, int]()
        for number, (partition, amount) in enumerate(self.rows):
            keys.append(self._stage_sizes[partition])
            other = self.rows[found.setdefault(keys[-1], number)]
            if _frugality(partition, amount) > _frugality(other.partition, other.amount):
                found[keys[-1]] = number
        return np.array([found[key] for key in keys])

    @cached_property
    def _stage_sizes(self) -> dict[Partition, bytes]:
        return {each: np.bincount(each.stage_of).tobytes() for each in self._partitions}

    def stage_seconds(self, figures: Floats) -> Floats:
        """[stage, row]: in one microbatch."""
        return self._each(self._counts[0] @ figures, figures)

    def step_seconds(self, slowest: Floats, total: Floats, passes: int) -> Floats:
        """Until the last microbatch is done, from what one takes on each row's slowest stage and on all of them."""
        seconds: Floats = passes * self._stalls * slowest + (total - slowest) / self.interleaves
        return seconds

    def shares(self, cost_graph: CostGraph, terms: Bools) -> tuple[Floats, Floats]:
        """[stage, row]: the least share of any of the terms' occurrences that a stage runs, and that it runs again."""
        term, position, _, _ = cost_graph.occurrences[:, terms[cost_graph.occurrences[0]]]
        by_block = np.zeros((len(terms), len(self._starts)))
        np.add.at(by_block, (term, np.searchsorted(self._starts, position, "right") - 1), 1)
        patterns = [each / each.sum() for each in {row.tobytes(): row for row in by_block[terms]}.values()]

        def least(is_counted: Floats) -> Floats:
            return self._by_stage(np.min([self._count(is_counted * each).sum(0) for each in patterns], 0).round(14))

        return least(np.ones(self._cells.shape)), least(self._is_redone)

    def stage_bytes(self, figures: Floats, passes: int) -> Floats:
        """[stage, row]"""
        every, saved, held = self._counts @ figures
        sizes = every[:, _STATIC], saved[:, _SAVED], held[:, _HELD], figures[self.sent_kinds, _SEND_BUFFERS]
        return self._by_stage(np.concatenate(sizes) @ self._under(passes)[1])

    def stretches(self, passes: int) -> Floats:
        """For each row, a step's time over that of one microbatch through every stage, if stages are equal."""
        return stretch(self.stages, self.interleaves, passes)

    def _each(self, by_sort: Floats, figures: Floats) -> Floats:
        seconds = np.concatenate([by_sort[:, _PASS], by_sort[:, _REDONE], figures[self.sent_kinds, _SEND]])
        return self._by_stage(seconds @ self._running)

    def _by_stage(self, lines: Floats) -> Floats:
        return lines.reshape(self.stages, -1)

    def _under_schedule(self, passes: int) -> tuple[Floats, Floats]:
        interleaves = Schedule(self.stages, interleave=2, microbatches=passes).is_valid
        return np.where(interleaves | (self.interleaves == 1), 0.0, np.inf), self._holding(self.filling(passes))

    def _holding_of(self, passes: int) -> Floats:
        """How often each sort of block has its parameters, tensors and checkpoint held, and each send its buffers."""
        most = np.full(self._cells.shape, passes) if self._partitions[0].fill_drain else self._most_in_flight
        held = np.minimum(most, passes) * self._training
        kept, checkpointed = self._count(held * ~self._is_redone), self._count(held * self._is_checkpointed)
        return np.vstack([self._every, kept, checkpointed, self._send_ends])

    @cached_property
    def _most_in_flight(self) -> Floats:
        """[row, block]"""
        pairs = zip(self._partitions, self._chunks, strict=True)
        found: Floats = np.array([_in_flight(each.schedule(2 * self.stages))[chunks] for each, chunks in pairs])
        return found.take(self._partition_of, 0)

    def _count(self, weights: Floats) -> Floats:
        """From [row, block] to [sort, stage and row]."""
        lines = self.stages * len(self.rows)
        return np.bincount(self._cells.ravel(), weights.ravel(), lines * self._counts.shape[1]).reshape(-1, lines)

    def _count_sends(self, cost_graph: CostGraph) -> tuple[Ints, Floats, Floats]:
        """The kinds that are sent, and [kind, stage and row]: how often a stage waits for one, and is an end of one."""
        arrivals = [sent(cost_graph, each) for each in self._partitions]
        term, position, _, producer = cost_graph.occurrences[:, np.concatenate(arrivals)]
        kinds, columns = np.unique(cost_graph.term_keys[0][term], return_inverse=True)
        partitions = np.repeat(np.arange(len(arrivals)), list(map(len, arrivals)))
        stage_of = np.array([each.stage_of for each in self._partitions])

        def at(operators: Ints) -> Floats:
            counts = np.zeros((len(kinds), self.stages, len(arrivals)))
            np.add.at(counts, (columns, stage_of[partitions, operators], partitions), 1)
            return counts.take(self._partition_of, 2).reshape(len(kinds), self.stages * len(self.rows))

        received = at(position)
        return kinds, received * (2 if self._training else 1), received + at(producer)


_in_flight = lru_cache(maxsize=1024)(Schedule.in_flight)


def _frugality(partition: Partition, amount: Amount) -> tuple[int, bool, int]:
    return -partition.interleave, amount.mode == "full", amount.layers


def _block_starts(cost_graph: CostGraph, partitions: Sequence[Partition], modes: set[str]) -> tuple[int, ...]:
    analysis = cost_graph.analysis
    marks = [each.chunks for each in partitions]
    if "selective" in modes:
        marks.append(segments_of(analysis, whole(cost_graph.graph), "selective"))
    changes = np.flatnonzero(np.diff(marks).any(0)) + 1
    edges = {edge for first, last in layer_spans(analysis) for edge in (first, last + 1) if "full" in modes}
    return tuple(sorted({0, *edges, *changes.tolist()} - {len(analysis.sites)}))


@lru_cache(maxsize=16)
def _sorts(cost_graph: CostGraph, starts: tuple[int, ...]) -> tuple[Ints, Floats]:
    """The sort of each block, and [all, saving or checkpoint; sort; kind]: how often each kind of term occurs."""
    term, position, _, producer = cost_graph.occurrences
    operators, kinds = len(cost_graph.graph.ops), len(cost_graph.kinds)
    position = np.where(position == operators, producer, position)
    cells = (np.searchsorted(starts, position, "right") - 1) * kinds + cost_graph.term_keys[0][term]
    subsets = cells, cells[~cost_graph.is_arrival[term]], cells[checkpoints(cost_graph)]
    block, kind = np.divmod(np.concatenate(subsets), kinds)
    columns = np.repeat(np.arange(len(subsets)), list(map(len, subsets))) * kinds + kind
    order = np.lexsort((columns, block))
    numbers: dict[bytes, int] = {}
    contents = np.split(columns[order], np.searchsorted(block[order], np.arange(1, len(starts))))
    sort_of = np.array([numbers.setdefault(each.tobytes(), len(numbers)) for each in contents])
    counts = np.array([np.bincount(np.frombuffer(each, np.int64), minlength=len(subsets) * kinds) for each in numbers])
    return sort_of, np.ascontiguousarray(counts.reshape(-1, len(subsets), kinds).transpose(1, 0, 2), float)
