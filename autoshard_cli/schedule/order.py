"""The order of a pipeline's passes: one forward, one backward (1F1B) as in Megatron-LM, or fill-drain as in GPipe."""

from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Chunks = TypeVar("Chunks", float, NDArray[Any])


def stretch(stages: Chunks | int, interleave: Chunks, microbatches: Chunks | int) -> Chunks:
    """A step's time over that of one microbatch through every stage, if stages are equal."""
    ratio: Chunks = (microbatches + (stages - 1) / interleave) / stages
    return ratio


class Pass(NamedTuple):
    backward: bool
    microbatch: int
    chunk: int


class Schedule(NamedTuple):
    """Chunk c of the model runs on stage c mod `stages`."""

    stages: int = 1
    interleave: int = 1  # chunks on each stage
    microbatches: int = 1
    fill_drain: bool = False  # every forward pass comes before any backward one. It takes as long, and holds more.

    @property
    def is_valid(self) -> bool:
        """Interleaving goes in rounds of one microbatch for each stage."""
        return self.interleave == 1 or (self.stages > 1 and self.microbatches % self.stages == 0)

    def warm_up(self, stage: int) -> int:
        """The forward passes that a stage runs before it starts to alternate."""
        if self.fill_drain:
            return self.microbatches * self.interleave
        behind = self.stages - stage - 1
        return behind if self.interleave == 1 else 2 * behind + (self.interleave - 1) * self.stages

    def when_full(self) -> "Schedule":
        """With as many microbatches as it takes to fill every chunk, at the most."""
        return self if self.fill_drain else self._replace(microbatches=min(self.microbatches, 2 * self.stages))

    def in_flight(self) -> NDArray[np.float64]:
        """For each chunk, the microbatches that it holds when its stage holds the most."""
        if self.fill_drain:
            return np.full(self.stages * self.interleave, float(self.microbatches))
        total = np.linspace(self.warm_up(0), self.warm_up(self.stages - 1), self.stages).round() + 1
        # Chunks fill in turn, a round each, and what is left over starts the first chunk's next round.
        held = (total - self.stages * np.arange(self.interleave)[:, None]).clip(0, self.stages)
        held[0] += total - held.sum(0)
        in_flight: NDArray[np.float64] = np.minimum(held.ravel(), self.microbatches)
        return in_flight

    def order(self, stage: int) -> list[Pass]:
        """What a stage runs in one step."""
        forward, backward = [], []
        for start in range(0, self.microbatches, self.stages):
            for turn in range(self.interleave):
                for microbatch in range(start, min(start + self.stages, self.microbatches)):
                    forward.append(Pass(False, microbatch, turn * self.stages + stage))
                    backward.append(Pass(True, microbatch, (self.interleave - 1 - turn) * self.stages + stage))
        ahead = min(len(forward), self.warm_up(stage))
        steady = [each for pair in zip(forward[ahead:], backward, strict=False) for each in pair]
        return forward[:ahead] + steady + backward[len(forward) - ahead :]
