"""A schedule, as the bounds on its meshes need it.

A step's time, plus a price for each byte over the limit, is a bound whatever the price. It is that of perfect sharing,
plus a weighted sum of what a mesh adds to each term. The weights are ones that every cut into stages reaches.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from autoshard_cli.cost.channels import ONCE, PASS, REDONE, STATIC
from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.pipeline_table import PipelineTable
from autoshard_cli.sharding.layout import Bools, Floats

SUMS = (PASS, ONCE, STATIC, REDONE)  # of a term's channels: each has a weight
_PASS, _ONCE, _STATIC, _REDONE = range(len(SUMS))
# Of all the memory, in perfectly shared steps.
PRICES = np.array([0, 0.03, 0.06, 0.1, 0.16, 0.25, 0.4, 0.7, 1.5, 4, 16])
_MANY_LAYERS = 16


class MeanStage(NamedTuple):
    passes: int
    ideal: Floats  # [sum, term]: over all its occurrences, under perfect sharing
    totals: Floats  # [sum, rare or common term]: of `ideal`
    weights: Floats  # [price, rare or common term, sum]; that of recomputation is the highest of any row
    starts: Floats  # [price, row]: the bound under perfect sharing; infinite where that cannot fit
    redone: Floats  # by row: how much of that highest weight it has
    stretch: float  # the weight of a microbatch's time
    shared: float  # the weighted sum under perfect sharing, with no price and no recomputation
    start: float  # the bound under the same


class MeanStages:
    def __init__(self, context: SearchContext) -> None:
        self._context, cost_graph = context, context.cost_graph
        self.occurrences = occurrences = np.bincount(cost_graph.occurrences[0]) * ~cost_graph.is_arrival
        # Where there are many layers, what only the ends of the model have matters less than how stages share those.
        self.is_common = occurrences > (occurrences.max() / 4 if occurrences.max() >= _MANY_LAYERS else 0)
        self._shares = cache(lambda table: table.shares(cost_graph, self.is_common))

    def of(self, table: PipelineTable, figures: Floats, may_fit: Bools, passes: int, limit: float) -> MeanStage:
        """From the `figures` of perfect sharing, which also say the rows that `may_fit`."""
        stages, (shares, redone_shares) = table.stages, self._shares(table)
        each, most = table.stage_seconds(figures), shares.max(0).clip(1 / stages)
        slowest = _largest_with_share(each, shares >= most)
        seconds = np.where(may_fit, table.step_seconds((slowest * each).sum(0), each.sum(0), passes), np.inf)
        stretch = table.step_seconds(most, np.ones_like(most), passes)[may_fit].min()
        redone = passes * (slowest * redone_shares).sum(0) * may_fit

        spare, prices = np.zeros(len(seconds)), np.zeros(len(PRICES))
        if limit < np.inf:
            sizes = table.stage_bytes(figures, passes)
            spare = limit - (_largest_with_share(sizes, shares >= 1 / stages) * sizes).sum(0)
            prices = PRICES * seconds.min() / limit
        weights = np.zeros((len(prices), 2, len(SUMS)))
        rare, common = weights[:, 0], weights[:, 1]
        common[:, _PASS], common[:, _STATIC], common[:, _REDONE] = stretch, prices / stages, redone.max()
        weights[..., _ONCE] = 1 / stages
        if stages == 1:  # otherwise the slowest and the fullest stage may have no rare term
            rare[:, _PASS], rare[:, _STATIC] = common[:, _PASS], common[:, _STATIC]

        values = self._context.ideal(self._context.devices // stages, passes)
        ideal = np.array([values[:, channels].sum(1) for channels in SUMS]) * self.occurrences
        starts = seconds + ideal[_ONCE].sum() / stages - prices[:, None] * spare
        totals = ideal @ np.array([~self.is_common, self.is_common]).T
        shared = (weights[0].T * totals)[[_PASS, _ONCE]].sum()
        redone, start = redone / (redone.max() or 1), float(starts[0].min())
        return MeanStage(passes, ideal, totals, weights, starts, redone, float(stretch), float(shared), start)


def _largest_with_share(by_stage: Floats, has_share: Bools) -> Floats:
    """[stage, row]: all the weight on the largest stage that has its share of the layers, or else as much on each."""
    is_largest = np.arange(len(by_stage))[:, None] == np.where(has_share, by_stage, -1).argmax(0)
    return np.where(has_share.any(0), is_largest, 1 / len(by_stage))
