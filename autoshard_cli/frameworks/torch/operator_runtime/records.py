"""The records in which the plan is written."""

from typing import Any, NamedTuple

Axes = tuple[int, ...]  # of the mesh
Pairs = tuple[tuple[int, int], ...]  # an axis, and the dimension that it cuts


class MeshMove(NamedTuple):
    """Among the ranks that differ on `axes` of the mesh. `concat` and `split` pair an axis with a dimension."""

    kind: str
    axes: Axes = ()
    concat: Pairs = ()
    split: Pairs = ()
    again: bool = False  # backward gathers again, instead of keeping the result


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    frozen: bool = False
    gather: tuple[MeshMove, ...] = ()  # from the stored rows to the slice that is used
    gather_once: bool = False  # for all microbatches


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    split: Pairs
    unused: bool = False


class Form(NamedTuple):
    """What one device does for an operator."""

    type: str
    factors: dict[str, tuple[int, Axes]]  # the size of each here, and the axes that cut it; -1 counts microbatches
    shapes: tuple[tuple[int, ...], ...]  # of the outputs here
    dtypes: tuple[str, ...]  # of the inputs, then the outputs
    attrs: dict[str, Any] | None = None
    talk: Axes = ()  # the axes along which the kernel exchanges statistics or halos
    before: dict[int, tuple[MeshMove, ...]] | None = None  # the moves into each input
    after: dict[int, tuple[MeshMove, ...]] | None = None  # the moves out of each output


class Op(NamedTuple):
    name: str
    form: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constant: bool = False  # every device computes it whole
    segment: int = 0  # operators that share a number above 0 run again in backward
