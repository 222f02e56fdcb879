"""Cutting the operators into pipeline chunks."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from autoshard_cli.errors import InputError
from autoshard_cli.graph.model import Graph, Op
from autoshard_cli.graph.structure import Structure
from autoshard_cli.schedule.order import Schedule
from autoshard_cli.search.analysis import GraphAnalysis
from autoshard_cli.sharding.layout import Floats, Ints

_MOST_UNITS = 256


class Partition(Struct, frozen=True, eq=False, dict=True):
    stages: int
    interleave: int
    chunks: Ints  # of each operator; chunk c runs on stage c mod stages
    stall: float = 1.0  # a microbatch takes so many times as long as the slowest stage needs for it
    fill_drain: bool = False

    @classmethod
    def of(cls, graph: Graph, stages: int, interleave: int, chunks: Ints) -> "Partition":
        """Interleaved stages run their chunks in step, so in each turn all wait for the one with the most FLOPs.

        Early stages are a turn or two ahead of late ones. So where turns differ, a deep pipeline also loses up to half
        of the difference, except with two turns, whose forward and backward passes even each other out.
        """
        if interleave == 1:
            return cls(stages, interleave, chunks)
        flops = np.bincount(chunks, _flops(graph), stages * interleave).reshape(interleave, stages)
        in_step, alone = flops.max(1).sum(), flops.sum(0).max()
        if interleave > 2 and stages > 4:
            in_step += np.ptp(np.sort(flops)[:, stages // 2]) * (1 / 2 - 2 / stages)
        return cls(stages, interleave, chunks, round(float(in_step / alone), 12) if alone else 1.0)

    @cached_property
    def stage_of(self) -> Ints:
        return self.chunks % self.stages

    @cached_property
    def filled_and_drained(self) -> "Partition":
        return replace(self, fill_drain=True)

    def schedule(self, microbatches: int) -> Schedule:
        return Schedule(self.stages, self.interleave, microbatches, self.fill_drain)

    def turns(self, microbatches: int, slowest: int) -> Floats:
        """How often a step waits for each stage: the slowest runs every microbatch, and the others make the bubble."""
        turns = np.full(self.stages, 1 / self.interleave)
        turns[slowest] = microbatches * self.stall
        return turns


def whole(graph: Graph) -> Partition:
    return _from_starts((0,), graph, 1, 1)


@lru_cache(maxsize=4)
def layer_spans(analysis: GraphAnalysis) -> list[tuple[int, int]]:
    """The first and last position of each layer; with none, of each stretch that a weight starts."""
    if layers := analysis.structure.layers:
        return [(layer.first, layer.last) for layer in layers]
    starts = [at for at, site in enumerate(analysis.sites) if site.rule.work and any(site.weights)]
    return [(start, end - 1) for start, end in pairwise([0, *starts[1:], len(analysis.sites)])]


def _last_cut(analysis: GraphAnalysis) -> int:
    """Prediction layers share the head's weight, so they stay with the head, which comes before them."""
    model = analysis.graph.architecture
    if not model or not model.prediction_layers:
        return len(analysis.sites)
    return layer_spans(analysis)[-len(model.prediction_layers) - 1][1] + 1


def balanced(
    analysis: GraphAnalysis, seconds: Floats, stages: int, interleave: int, layer_in_each: bool = False
) -> Partition | None:
    """Stages of nearly equal `seconds`, cut between layers where there are enough of those.

    The embedding or the head may have a chunk to itself, unless there is to be a `layer_in_each`.
    """
    starts = _between_layers(analysis, layer_in_each)
    if not (ends_between_layers := len(starts) >= stages * interleave):
        starts = [at for at in range(len(analysis.sites)) if at not in analysis.graph.constant_ops]
    if len(starts) < stages * interleave:
        return None
    starts = [0, *starts[1 :: max(1, len(starts) // max(_MOST_UNITS, 2 * stages * interleave))]]
    # As rounded shares, so that frameworks whose loads are in proportion have the work in common.
    loads = tuple((np.add.reduceat(seconds, starts) / (seconds.sum() or 1)).round(12).tolist())
    if analysis.structure.layers and ends_between_layers:
        sizes = _in_step(loads, stages, interleave)
    else:
        sizes = _balance(loads, stages * interleave, 1)
    firsts = tuple(starts[unit] for unit in (0, *accumulate(sizes[:-1])))
    return _from_starts(firsts, analysis.graph, stages, interleave)


@lru_cache(maxsize=8)
def _between_layers(analysis: GraphAnalysis, layer_in_each: bool) -> list[int]:
    """The positions at which a chunk may start."""
    spans = layer_spans(analysis)
    edges = (
        {first for first, _ in spans[1:]}
        if layer_in_each
        else {at for first, last in spans for at in (first, last + 1)}
    )
    return sorted(at for at in {0, *edges} if at <= _last_cut(analysis) and at < len(analysis.sites))


@lru_cache(maxsize=512)
def _in_step(loads: tuple[float, ...], stages: int, interleave: int) -> list[int]:
    """The units in each chunk, for layers that are alike. In each turn, all stages have as many as can be.

    The longer turns come last, where fewer microbatches are in flight. What a stage has more or less than the usual
    one goes to the turn with the embedding or with the head.
    """
    units = _balance(loads, stages, 1)
    if min(units) < interleave:
        units = _balance(loads, stages, interleave)
    usual = max(interleave, max(units[1:-1], default=max(units) - 1))
    by_stage = []
    for stage, total in enumerate(units):
        sizes = [(usual + turn) // interleave for turn in range(interleave)]
        for turn in range(interleave) if stage == 0 else reversed(range(interleave)):
            sizes[turn] = max(1, sizes[turn] + total - sum(sizes))
        by_stage.append(sizes)
    return [size for turn in zip(*by_stage, strict=True) for size in turn]


def even(analysis: GraphAnalysis, stages: int, interleave: int) -> Partition | None:
    """The same number of layers in every chunk, as a hand recipe has."""
    each, left = divmod(len(layer_spans(analysis)), stages * interleave)
    return None if left else by_layers(analysis, [each] * (stages * interleave), stages)


def by_layers(analysis: GraphAnalysis, counts: Sequence[int], stages: int) -> Partition:
    """So many layers in each chunk. The first also has what comes before the layers, and the last what follows."""
    spans = layer_spans(analysis)
    if sum(counts) != len(spans) or len(counts) % stages:
        cause = f"stage_layers shares {sum(counts)} layers over {len(counts)} chunks"
        raise InputError(cause, f"The model has {len(spans)} layers, and the {stages} stages need equally many chunks.")
    edges = [first for first, _ in spans] + [spans[-1][1] + 1]
    starts = [0, *(min(edges[layers], _last_cut(analysis)) for layers in accumulate(counts[:-1]))]
    if any(start >= end for start, end in pairwise([*starts, len(analysis.sites)])):
        raise InputError("stage_layers leaves a chunk with nothing to run")
    partition = _from_starts(tuple(starts), analysis.graph, stages, len(counts) // stages)
    for at, op in _with_stages(analysis.graph) if stages > 1 else ():
        if op.stage != (stage := partition.stage_of[at]):
            cause = f"operator {op.name!r} is pinned to stage {op.stage}, but stage_layers puts it on stage {stage}"
            raise InputError(cause, "Leave out one of the two.", op.where)
    return partition


@lru_cache(maxsize=4)
def _with_stages(graph: Graph) -> list[tuple[int, Op]]:
    return [(at, op) for at, op in enumerate(graph.ops) if op.stage is not None]


def pinned(graph: Graph, stages: int) -> Partition:
    """An operator without a `stage` runs as early as its inputs allow; with no staged input, as late as it may."""
    chunks: list[int | None] = []
    for op in graph.ops:
        made = [chunks[graph.producers[name][0]] for name in op.inputs if name in graph.producers]
        earliest = max((stage for stage in made if stage is not None), default=None)
        if op.stage is not None and op.stage >= stages:
            raise InputError(f"operator {op.name!r} is pinned to stage {op.stage} of {stages}", None, op.where)
        if op.stage is not None and earliest is not None and op.stage < earliest:
            cause = f"operator {op.name!r} is pinned to stage {op.stage}, but reads a result of stage {earliest}"
            raise InputError(cause, "Data may only flow to later stages.", op.where)
        chunks.append(earliest if op.stage is None else op.stage)
    for at in reversed(range(len(chunks))):
        if chunks[at] is None:
            users = [chunks[use] or 0 for name in graph.ops[at].outputs for use, _ in graph.consumers[name]]
            chunks[at] = min(users, default=0)
    if empty := sorted(set(range(stages)) - set(chunks)):
        raise InputError(f"stage {empty[0]} of {stages} has no operator", "Number the stages from 0, with no gap.")
    return Partition(stages, 1, np.array(chunks, np.int64))


@lru_cache(maxsize=512)
def layers_by_chunk(structure: Structure, partition: Partition) -> tuple[int, ...]:
    """Empty if a stage ends inside a layer, or parts what comes before the layers or after them."""
    if not structure.layers:
        return ()
    chunks, count = partition.chunks, partition.stages * partition.interleave
    firsts, lasts = _layer_ends(structure)
    outside = [(at, 0) for at in range(firsts[0])] + [(at, count - 1) for at in range(lasts[-1] + 1, len(chunks))]
    strays = any(chunks[at] != chunk for at, chunk in outside if at not in structure.graph.constant_ops)
    if strays or (chunks[firsts] != chunks[lasts]).any():
        return ()
    return tuple(np.bincount(chunks[firsts], minlength=count).tolist())


@lru_cache(maxsize=4)
def _layer_ends(structure: Structure) -> Ints:
    return np.array([(layer.first, layer.last) for layer in structure.layers]).T


@lru_cache(maxsize=512)
def _from_starts(starts: tuple[int, ...], graph: Graph, stages: int, interleave: int) -> Partition:
    """Equal cuts are one object, so that whatever is worked out for them is shared."""
    chunks = np.repeat(np.arange(len(starts)), np.diff([*starts, len(graph.ops)]))
    return Partition.of(graph, stages, interleave, chunks)


@lru_cache(maxsize=4)
def _flops(graph: Graph) -> Floats:
    return np.array([op.rule.flops * op.rule.work.density if op.rule.work else 0 for op in graph.ops], float)


@lru_cache(maxsize=16)
def _best_parts(loads: tuple[float, ...], least: int) -> tuple[Floats, list[Floats]]:
    """The cost of each stretch; and that of the best first parts, by their number and where they end, so far."""
    sums = np.concatenate([[0], np.cumsum(loads)])
    ends = np.arange(len(sums))
    eighth_powers = np.square(np.square(np.square(sums[None, :] - sums[:, None])))
    cost = np.where(ends[None, :] - ends[:, None] >= least, eighth_powers, np.inf)
    return cost, [cost[0]]


@lru_cache(maxsize=256)
def _balance(loads: tuple[float, ...], parts: int, least: int) -> list[int]:
    """How many consecutive loads each part takes, at least `least`; a high power of the sums keeps the largest low."""
    cost, best = _best_parts(loads, least)
    while len(best) < parts - 1:
        best.append((best[-1][:, None] + cost).min(0))
    cuts = [len(loads)]
    for before in reversed(best[: parts - 1]):
        totals = before + cost[:, cuts[-1]]
        # On a tie the earlier stages, which hold the most microbatches, take less.
        cuts.append(int((totals <= totals.min() * (1 + 1e-9)).argmax()))
    return [end - start for start, end in pairwise([0, *reversed(cuts)])]
