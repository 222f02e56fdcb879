"""What a verification found."""

from typing import Literal

from msgspec import Struct


class TensorError(Struct, frozen=True):
    """The largest difference from one device, over every element on every rank. Both figures are finite."""

    name: str
    kind: Literal["output", "loss", "gradient"]
    absolute: float
    relative: float  # to the tensor's largest true value, or to its rounding noise if that is larger
    passed: bool


class Divergence(Struct, frozen=True):
    """The first place where the plan departs from one device."""

    op: str
    rank: int
    reason: str

    def __str__(self) -> str:
        return f"operator {self.op!r}, rank {self.rank}: {self.reason}"


class Verification(Struct, frozen=True):
    passed: bool
    errors: tuple[TensorError, ...]  # empty when the plan cannot be run as written
    divergence: Divergence | None  # None exactly when it passed
    ran: tuple[str, ...]  # sentences: what was run
    not_run: tuple[str, ...]  # sentences: what was shrunk, replaced or left out
