"""Which operators run again in backward instead of keeping their tensors."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from autoshard_cli.search.pipeline import Partition, layer_spans
from autoshard_cli.search.survey import Survey
from autoshard_cli.sharding.layout import Ints

Mode = Literal["none", "selective", "full"]


class Amount(NamedTuple):
    mode: Mode
    layers: int = 0  # under `full`, how many of each chunk's layers, from its first


@dataclass(frozen=True, eq=False)
class Recomputation:
    mode: Mode
    segments: Ints  # of each operator; -1 if it is not recomputed. Only a segment's inputs are kept.


def ladders(survey: Survey, partition: Partition, wanted: Mode | Literal["auto"]) -> list[list[Amount]]:
    """The amounts to consider. Along each list, time only rises and memory only falls."""
    if wanted == "none" or not survey.training:
        return [[Amount("none")]]
    most = max(Counter(int(partition.chunks[first]) for first, _ in layer_spans(survey)).values())
    if wanted != "auto":
        return [[Amount(wanted, most)]]
    found = [[Amount("none"), *(Amount("full", layers) for layers in range(1, most + 1))]]
    # Fused attention keeps no scores, so recomputing it alone gains nothing.
    return found + [[Amount("selective")]] * any(len(core) > 1 for core in survey.attention_cores)


def recomputation(survey: Survey, partition: Partition, amount: Amount) -> Recomputation:
    segments = np.full(len(survey.sites), -1)
    if amount.mode == "selective":
        for number, core in enumerate(survey.attention_cores):
            if partition.chunks[core[0]] == partition.chunks[core[-1]]:
                segments[core] = number
    elif amount.mode == "full":
        taken: Counter[int] = Counter()
        for number, (first, last) in enumerate(layer_spans(survey)):
            chunk = int(partition.chunks[first])
            taken[chunk] += 1
            if taken[chunk] <= amount.layers:
                segments[first : last + 1][partition.chunks[first : last + 1] == chunk] = number
    return Recomputation(amount.mode, segments)
