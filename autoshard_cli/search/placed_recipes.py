"""Recipes laid out in batches. Frameworks ask about much the same recipes, and then share the placements."""

from collections import deque
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from autoshard_cli.search.cost_graph import CostGraph
from autoshard_cli.search.drafts import degrees_of
from autoshard_cli.sharding.layout import Ints
from autoshard_cli.sharding.matrices import distinct_rows, row_bytes
from autoshard_cli.sharding.recipe import RecipeLayouts, layout_of

_SPARE_ROWS = 256  # a batch with twice the rows, and so many more, is still quicker to cost than a new one to lay out


class Placed(NamedTuple):
    layouts: RecipeLayouts  # maybe of other recipes too
    rows: Ints  # of each that was asked for


def placed(cost_graph: CostGraph, kinds: tuple[int, ...], keys: Ints) -> Placed:
    """`keys` is [degrees and then passes, recipe]. The operators of these `kinds` of term will be asked about."""
    names, recent = row_bytes(keys.T), _recent(cost_graph, kinds)
    rows = {name: row for row, name in enumerate(dict.fromkeys(names))}
    for known, layouts in recent:
        if len(known) <= 2 * len(rows) + _SPARE_ROWS and rows.keys() <= known.keys():
            return Placed(layouts, np.array([known[name] for name in names]))
    *degrees, passes = np.frombuffer(b"".join(rows), np.int64).reshape(len(rows), -1).T
    first, sort = distinct_rows(*degrees)
    head_groups = cost_graph.analysis.structure.head_groups
    distinct = [layout_of(each, head_groups) for each in degrees_of(np.array(degrees).T[first])]
    layouts = RecipeLayouts(distinct, sort, passes.copy())
    recent.append((rows, layouts))
    return Placed(layouts, np.array([rows[name] for name in names]))


@lru_cache(maxsize=8)
def _recent(cost_graph: CostGraph, kinds: tuple[int, ...]) -> deque[tuple[dict[bytes, int], RecipeLayouts]]:
    return deque(maxlen=4)
