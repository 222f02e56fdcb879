"""The one evaluator: from each term's figures to a step's time and the fullest device's memory.

Both are maxima of sums. Fixing where the maximum lies gives weights on the terms, which the solver can minimise,
and whose sum is never above the true figure.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from autoshard_cli.cost.channels import ONCE, PASS, REDONE, STATIC, Channel
from autoshard_cli.search.cost_graph import CostGraph
from autoshard_cli.search.pipeline import Partition
from autoshard_cli.search.recompute import KEPT, Recomputation
from autoshard_cli.sharding.layout import Floats, Ints

_CHANNELS = len(Channel)


class Focus(NamedTuple):
    """The stages that are slowest in each microbatch, and in the work after the last one."""

    each: int
    once: int


class Outcome(Struct, frozen=True):
    seconds: float
    memory: float
    focus: Focus
    peak: int  # the place at which memory is fullest


class Spans(NamedTuple):
    """Figures that are in memory from one place to another. Places are positions, sorted by stage."""

    cells: Ints  # term * channels + channel
    first: Ints
    last: Ints
    occurrences: Ints


def crowding(memory: Floats, level: float) -> Floats:
    """A share for each place, by how far it is filled past `level`. If none is, the fullest have them."""
    excess = (memory - level).clip(0) if memory.max() > level else memory >= memory.max() * (1 - 1e-12)
    shares: Floats = excess / excess.sum()
    return shares


@lru_cache(maxsize=512)
def sent(cost_graph: CostGraph, partition: Partition) -> Ints:
    """The occurrences in which a tensor first arrives at a stage from another."""
    term, position, _, producer = cost_graph.occurrences
    stage_of, arrivals = partition.stage_of, cost_graph.passed_on
    crossing = arrivals[stage_of[position[arrivals]] != stage_of[producer[arrivals]]]
    routes = producer[crossing] * partition.stages + stage_of[position[crossing]]
    first = np.unique(routes << 16 | cost_graph.source_ports[term[crossing]], return_index=True)[1]
    found: Ints = crossing[first]
    return found


class StepEvaluator:
    def __init__(self, cost_graph: CostGraph, partition: Partition, recomputation: Recomputation) -> None:
        self.cost_graph, self.partition, self.recomputation = cost_graph, partition, recomputation
        self.training = cost_graph.analysis.training
        self._ways = 2 if self.training else 1  # a tensor is sent, and its gradient comes back
        term, position, previous, producer = cost_graph.occurrences
        chunks, segments = partition.chunks, np.append(recomputation.segments, [KEPT, KEPT])
        self.stage_of = partition.stage_of
        self.positions = np.argsort(self.stage_of, kind="stable")  # by place
        self.stage_ends = np.searchsorted(self.stage_of[self.positions], np.arange(partition.stages), "right") - 1
        places = np.argsort(self.positions)

        is_result = position == len(chunks)
        position = np.where(is_result, producer, position)
        chunk, stage, place = chunks[position], self.stage_of[position], places[position]
        stage_end = self.stage_ends[stage]
        redone = segments[position] != KEPT
        arrives = cost_graph.is_arrival[term]
        computed = arrives & (producer >= 0) & ~is_result
        # A segment keeps what it reads from outside, unless an earlier segment keeps it already.
        checkpoint = computed & redone & (segments[previous] != segments[position])
        checkpoint &= (previous == producer) | (segments[previous] == KEPT)

        shape = (partition.stages * partition.interleave, len(cost_graph.terms))
        cell, ones = chunk * shape[1] + term, np.ones(len(term))

        def count(which: Ints | slice) -> Floats:
            return np.bincount(cell[which], ones[which], shape[0] * shape[1]).reshape(shape).astype(float, copy=False)

        every, again = count(slice(None)), count(np.flatnonzero(redone))
        self._kept, self._checkpoints = every - again, count(np.flatnonzero(checkpoint))
        self.counts, self.redone = self._by_stage(every), self._by_stage(again)
        crossing = sent(cost_graph, partition)
        self.sends = self._by_stage(count(crossing))
        self._send_ends = self.sends.copy()
        np.add.at(self._send_ends, (self.stage_of[producer[crossing]], term[crossing]), 1)
        skipped = chunk[crossing] - chunks[producer[crossing]] - 1
        self._skips = term[crossing], skipped, (stage[crossing], self.stage_of[producer[crossing]])
        # A caller that computes the loss does so on every stage, so each is sent the results that the others make.
        self._returned = count(np.flatnonzero(is_result & partition.fill_drain))
        self.sends += (self._returned.sum(0) - self._by_stage(self._returned)) / self._ways
        # What a stage's layers share counts as in the mean layer.
        layer_starts, is_in_layer = cost_graph.layer_marks
        layers = np.bincount(self.stage_of[layer_starts], minlength=partition.stages).clip(1)
        shares = np.where(is_in_layer[position], 1 / layers[stage], 1)
        self._buffers = self._by_stage(np.bincount(cell, shares, shape[0] * shape[1]).reshape(shape))
        self.ties = np.zeros_like(self.counts)
        for name, shared in cost_graph.shared_parameter_terms.items():
            users = list(dict.fromkeys(self.stage_of[at] for at, _ in cost_graph.graph.consumers[name]))
            self.counts[users[1:], shared] += 1
            self.ties[users, shared] += len(users) > 1

        def spans(which: Ints, channel: Channel, first: Ints, last: Ints) -> tuple[Ints, ...]:
            return term[which] * _CHANNELS + channel, first[which], last[which], which

        working = np.flatnonzero(cost_graph.may_work[term])
        self._working = term[working], place[working]
        parts = [spans(working, Channel.WORKING, place, place)]
        if self.training:
            segment_ends = np.zeros(segments.max() + 2, np.int64)
            np.maximum.at(segment_ends, segments[:-2], places)
            freed = np.where(redone, segment_ends[segments[position]], stage_end)
            parts.append(spans(np.flatnonzero(cost_graph.may_save[term] & ~arrives), Channel.SAVED, place, freed))
            parts.append(spans(np.flatnonzero(checkpoint), Channel.HELD, place, stage_end))
            stored = np.flatnonzero(cost_graph.is_parameter[term])
            parts.append(spans(stored, Channel.LATE, np.append(-1, self.stage_ends)[stage] + 1, place))
        else:
            stage_start = np.append(-1, self.stage_ends)[stage] + 1
            here = (previous >= 0) & (self.stage_of[np.maximum(previous, 0)] == stage)
            since = np.where(here, places[np.maximum(previous, 0)] + 1, stage_start)
            parts.append(spans(np.flatnonzero(arrives), Channel.HELD, since, np.where(is_result, stage_end, place)))
        self.spans = Spans(*map(np.concatenate, zip(*parts, strict=True)))
        self.work = 70_000 + 10 * len(self.spans.cells) + 3 * self.counts.size  # of one evaluation, in table entries
        self._in_flight: dict[int, tuple[Floats, Floats]] = {}
        # The terms that count for anything here.
        self.used = ~cost_graph.is_arrival | self.sends.any(0) | self._returned.any(0)
        self.used[self.spans.cells // _CHANNELS] = True

    def evaluate(self, values: Floats, passes: int) -> Outcome:
        """`values` is [term, channel]."""
        each, once = self.stage_seconds(values)
        focus = Focus(int(each.argmax()), int(once.argmax()))
        memory = self.memory_by_place(values, passes)
        peak = int(memory.argmax())
        turns = self.partition.turns(passes, focus.each)
        seconds = turns @ each + once[focus.once] + values[:, Channel.BARRED].sum()
        return Outcome(float(seconds), float(memory[peak]), focus, peak)

    def stage_seconds(self, values: Floats) -> tuple[Floats, Floats]:
        """Of each stage: in one microbatch, and once in a step."""
        each = self.counts @ values[:, PASS].sum(1) + self.redone @ values[:, REDONE].sum(1)
        each += self._ways * (self.sends @ values[:, Channel.SEND])
        return each, self.counts @ values[:, ONCE].sum(1) + self.ties @ values[:, Channel.TIE]

    def memory_by_place(self, values: Floats, passes: int) -> Floats:
        kept, checkpoints = self._other_microbatches(passes)
        base = self.counts @ values[:, STATIC].sum(1) + kept @ values[:, Channel.SAVED]
        base += checkpoints @ values[:, Channel.HELD] + self._buffers @ values[:, Channel.BUFFERS]
        base += self._send_ends @ values[:, Channel.SEND_BUFFERS]
        sizes, places = values.ravel()[self.spans.cells], len(self.positions)
        change = np.bincount(self.spans.first, sizes, places + 1) - np.bincount(self.spans.last + 1, sizes, places + 1)
        memory: Floats = np.cumsum(change[:places]) + base[self.stage_of[self.positions]]
        return memory

    def time_weights(self, passes: int, focus: Focus) -> Floats:
        last = np.eye(self.partition.stages)[focus.once]
        return self.weights_of_stages(self.partition.turns(passes, focus.each), last)

    def weights_of_stages(self, turns: Floats, last: Floats) -> Floats:
        """Given how often a step waits for each stage's microbatch, and for its work after the last one."""
        weights = np.zeros((len(self.cost_graph.terms), _CHANNELS))
        weights[:, PASS] = (turns @ self.counts)[:, None]
        weights[:, REDONE] += (turns @ self.redone)[:, None]
        weights[:, Channel.SEND] = self._ways * (turns @ self.sends)
        weights[:, ONCE] = (last @ self.counts)[:, None]
        weights[:, Channel.TIE] = last @ self.ties
        return weights

    def memory_weights(self, passes: int, place: int) -> Floats:
        shares = np.zeros(len(self.positions))
        shares[place] = 1
        return self.weights_of_places(shares, passes)

    def weights_of_places(self, shares: Floats, passes: int) -> Floats:
        """Of the mean of the memory at all places, each with its share."""
        before = np.append(0, np.cumsum(shares))
        alive = (before[self.spans.last + 1] - before[self.spans.first]).clip(0)
        stages = np.diff(before[np.append(0, self.stage_ends + 1)])
        kept, checkpoints = self._other_microbatches(passes)
        weights = np.zeros((len(self.cost_graph.terms), _CHANNELS))
        weights += np.bincount(self.spans.cells, alive, weights.size).reshape(weights.shape)
        weights[:, Channel.BARRED] = ~self.cost_graph.is_arrival
        weights[:, STATIC] += (stages @ self.counts)[:, None]
        weights[:, Channel.BUFFERS] += stages @ self._buffers
        weights[:, Channel.SEND_BUFFERS] += stages @ self._send_ends
        weights[:, Channel.SAVED] += stages @ kept
        weights[:, Channel.HELD] += stages @ checkpoints
        return weights

    def room(self, floors: Floats, passes: int, limit: float) -> Floats:
        """The most that each term's temporaries can be under the limit, when all else is at its floor."""
        terms, places = self._working
        fullest = np.zeros(len(floors))
        np.maximum.at(fullest, terms, self.memory_by_place(floors, passes)[places])
        room: Floats = limit * (1 + 1e-12) - fullest + floors[:, Channel.WORKING]
        return np.where(self.cost_graph.may_work, room, np.inf)

    def alive_at(self, place: int) -> Ints:
        return np.flatnonzero((self.spans.first <= place) & (place <= self.spans.last))

    def _other_microbatches(self, passes: int) -> tuple[Floats, Floats]:
        schedule = self.partition.schedule(passes).when_full()
        if schedule.microbatches not in self._in_flight:
            others = (schedule.in_flight()[:, None] - 1) * self.training
            held = self._by_stage(others * self._checkpoints) + self._waiting(schedule.microbatches)
            self._in_flight[schedule.microbatches] = self._by_stage(others * self._kept), held
        return self._in_flight[schedule.microbatches]

    def _waiting(self, passes: int) -> Floats:
        """The slices that wait outside any pass: tensors and gradients that skip chunks, and the returned results."""
        waiting, (terms, skipped, ends) = np.zeros_like(self.counts), self._skips
        for stages in ends[: self._ways]:
            np.add.at(waiting, (stages, terms), np.minimum(skipped, passes - 1))
        if passes * self.partition.stages > 1:
            waiting += passes * self._ways * self._returned.sum(0)
        return waiting

    def _by_stage(self, by_chunk: Floats) -> Floats:
        by_stage: Floats = by_chunk.reshape(self.partition.interleave, self.partition.stages, -1).sum(0)
        return by_stage
