"""What FSDP2 gathers, reduces and lets go of as a backward pass goes by."""

from typing import NamedTuple

from autoshard_cli.frameworks.torch.units import Unit


class Held(NamedTuple):
    """Bytes at one moment, beside the weights and the optimizer's state."""

    gradients: float = 0.0
    activations: float = 0.0
    temporaries: float = 0.0

    def by_kind(self, weights: float, optimizer: float) -> dict[str, int]:
        """As a plan lists a stage's memory."""
        kinds = {"weights": weights, "gradients": self.gradients, "optimizer": optimizer} | self._asdict()
        return {kind: round(size) for kind, size in kinds.items()}


class Fsdp(NamedTuple):
    """How a run's units behave."""

    frees: bool  # a unit's gathered weights after each use, and not only after the step's last pass
    accumulates_whole: bool  # gradients are reduced only in the last pass
    microbatches: int
    weight_width: float  # bytes on the device for an element of a shard


class BackwardWalk:
    """What is held as a backward pass goes by."""

    def __init__(self, fsdp: Fsdp, activations: float, has_gradients: bool) -> None:
        self.fsdp, self.activations, self.has_gradients = fsdp, activations, has_gradients
        self.gradients = 0.0
        self.resident = 0.0  # the root's weights and gradient; less what the pass has let go of, under ZeRO 1 and 2
        self.reducing = 0.0  # the input of the latest reduction, which lives until the next one
        self.stale = 0.0
        self.peak = Held()
        self._most = float("-inf")

    def gathered(self, unit: Unit) -> float:
        return unit.gathered if self.fsdp.frees else 0.0

    def prefetched(self, unit: Unit) -> float:
        """The buffer that a gather arrives in."""
        return unit.gathered if self.fsdp.frees and unit.shards > 1 else 0.0

    def note(self, temporaries: float) -> None:
        temporaries += self.resident + self.reducing + self.stale
        if (total := self.gradients + self.activations + temporaries) > self._most:
            self._most, self.peak = total, Held(self.gradients, self.activations, temporaries)

    def reduce(self, unit: Unit, gathered: float, beside: float) -> None:
        """A unit's backward is over: its gradient is copied into one buffer, and that is reduced to a shard."""
        if not unit.gathered:
            return
        fsdp = self.fsdp
        self.note(beside + gathered + unit.gradient)
        # Under ZeRO 1 and 2 the step's last pass lets go of the weights. Only it reduces under ZeRO 1.
        is_last = fsdp.microbatches == 1 + self.has_gradients
        if not fsdp.frees and is_last:
            self.resident -= unit.gathered
        self.reducing = 0.0
        if fsdp.accumulates_whole:
            self.note(beside + unit.reduced + unit.reduced / unit.shards - unit.gathered * (not is_last))
            self.resident -= unit.reduced * is_last
            self.gradients += 0.0 if self.has_gradients else unit.reduced
            return
        shard, kept = unit.reduced / unit.shards, unit.trained * fsdp.weight_width
        # The last weight's gradient outlives the copy.
        last = unit.last_gradient * (unit.shards > 1)
        self.note(beside + unit.reduced + unit.gradient + last * unit.is_reordered)
        self.note(beside + unit.reduced + last + shard + kept * (kept != shard))
        self.reducing = unit.reduced
        self.gradients += 0.0 if self.has_gradients else kept
