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
    stages: tuple[int, ...] = (0,)  # that hold a copy
    frozen: bool = False
    gather: tuple[MeshMove, ...] = ()  # from the stored rows to the slice that is used
    gather_once: bool = False  # for all microbatches


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    split: Pairs
    unused: bool = False


class Result(NamedTuple):
    shape: tuple[int, ...]  # of this device's slice
    dtype: str
    split: Pairs
    chunk: int = 0


class Route(NamedTuple):
    """A tensor that one chunk of the pipeline hands to another."""

    tensor: str
    source: int
    target: int
    shape: tuple[int, ...]  # of this device's slice of a microbatch
    dtype: str
    gradient: bool = False  # comes back
    routed: bool = False  # its shape depends on the tokens' choice of experts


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
    chunk: int = 0
    constant: bool = False  # every device computes it whole
    segment: int = 0  # operators that share a number above 0 run again in backward
