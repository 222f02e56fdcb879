"""What the devices of a layout hold, and so how many requests fit."""

from math import floor, inf, isinf
from typing import NamedTuple

import numpy as np

from autoshard_cli.ops.dtypes import WIDTHS
from autoshard_cli.serving.engine import MOST_REQUESTS, RUNTIME_SHARE, STEP_TOKENS
from autoshard_cli.serving.work import StageWork

_STREAMS = 3  # tensors of the model's width that outlive a kernel: the residual, the embeddings and a branch's input


class ServedBytes(NamedTuple):
    """Bytes on one device."""

    weights: int
    cache: int
    working: int  # activations, logits and the runtime's own


class StageMemory:
    def __init__(self, work: StageWork, stages: int, limit: float) -> None:
        model, counts = work.model, work.model.stage_parts(stages)
        self.limit = limit
        self._weights = counts @ np.array([part.weight_bytes for part in work.parts])
        self._weights[-1] += work.tied_bytes * (stages > 1)
        self._request = counts @ np.array([part.cache_bytes for part in work.parts])
        token = max(part.working_bytes for part in work.parts[:-1])
        token += _STREAMS * model.architecture.hidden * WIDTHS[model.dtype]
        self._activations = STEP_TOKENS * token
        self._logits = 2 * model.architecture.vocab * WIDTHS["float32"]  # and their probabilities, of a request
        self._runtime = 0.0 if isinf(limit) else RUNTIME_SHARE * limit

    def _by_stage(self, requests: int) -> list[ServedBytes]:
        """Activations are freed before logits are made."""
        working = self._runtime + max(self._activations, min(requests, MOST_REQUESTS) * self._logits)
        pairs = zip(self._weights.tolist(), self._request.tolist(), strict=True)
        return [ServedBytes(round(weights), round(requests * request), round(working)) for weights, request in pairs]

    def held(self, requests: int) -> ServedBytes:
        """On the fullest device, when each data-parallel rank has so many requests at their full length."""
        return max(self._by_stage(requests), key=sum)

    @property
    def capacity(self) -> float:
        """The requests that one data-parallel rank can hold."""
        if isinf(self.limit):
            return inf
        room = self.limit - self._weights - self._runtime

        def fitting(working: float, each: float = 0) -> int:
            return floor(float(np.min((room - working) / np.maximum(self._request + each, 1))))

        beside_logits = max(fitting(0, self._logits), fitting(MOST_REQUESTS * self._logits))
        return max(0, min(fitting(self._activations), beside_logits))
