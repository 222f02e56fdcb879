"""A plan, exactly as `--format json` writes it.

Axes are counted from the right of a device matrix. Ranks are row-major coordinates in it, plus the first rank of the
stage: stages are equal, contiguous blocks of ranks.
"""

from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from autoshard_cli.plan.options import ContextMethod, Options, Precision, Recipe, Recompute, Switches


@lru_cache(maxsize=4096)
def _rounded(figure: float) -> float:
    """The last digits of a sum depend on its order, and a committed plan should not."""
    return float(f"{figure:.12g}")


Figure = Annotated[float, Field(allow_inf_nan=False), AfterValidator(_rounded)]

REPEAT_AXIS = "repeat"  # among a schedule's `axes`, one along which devices do the same work
NO_PIPELINE = "no pipeline"  # among the words of `Plan.space`, where the framework runs none on such a graph

Map = list[int | list[int]]
"""For each dimension: -1 if uncut, else the axis that cuts it, or several axes, major first."""


def map_axes(entry: int | list[int]) -> list[int]:
    """The axes that one entry of a map names, major first."""
    return entry if isinstance(entry, list) else [] if entry == -1 else [entry]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Model(Record):
    name: str
    operators: int
    parameters: int
    forward_flops: int
    opaque: list[str]
    dims: dict[str, int]
    notes: list[str]
    total_parameters: int | None = None  # trained or frozen
    padded: dict[str, int] = Field(default_factory=dict)  # the sizes of padded axes, as {"vocabulary": 50304}


class Origin(Record):
    """What the plan was made from."""

    graph: str  # a digest of operators, shapes and types
    topology: str  # a digest of `stated_topology` and the device count
    options: Options
    stated_topology: dict[str, Any] | None = None  # the keys of the topology file, or {"device": PRESET}
    given_dims: dict[str, int] = Field(default_factory=dict)  # the sizes that `--dim` gave a config


class Hardware(Record):
    topology: str
    device: str
    memory: int  # of one device; the default limit leaves a preset's allocator some of it
    levels: list[tuple[str, int]]  # name and size, innermost first


class TensorUse(Record):
    tensor: str
    shape: list[int]
    slice: list[int]
    map: Map
    dtype: str
    dim_names: list[str | None]
    # axes over which an output is still a partial sum when it leaves its operator
    partial: list[int] = Field(default_factory=list)


class SharedLayout(Record):
    """The layout from which all consumers of a tensor start."""

    tensor: str
    device_matrix: list[int]
    map: Map


class PlannedOp(Record):
    name: str
    type: str
    stage: int
    strategy: list[list[int]]
    device_matrix: list[int]
    factors: list[str | None]  # the rule's factor that each axis cuts, from the left; None repeats the work
    repeated_calc: int
    candidates: int
    inputs: list[TensorUse]
    outputs: list[TensorUse]
    loss_divisor: int
    shared: list[SharedLayout] = Field(default_factory=list)  # outputs that are moved once, for all their consumers
    chunk: int = 0  # position in the pipeline; chunk c runs on stage c mod stages
    layer: tuple[int, int, int] | None = None  # in a run of identical layers: the run, the copy, the place in it
    pinned: bool = False
    constant: bool = False  # depends on neither data nor weights: every stage that needs it computes it whole
    recomputed: bool = False
    keeps_own_result: bool = False  # `cross_batch` skipped its reduction
    forward_seconds: Figure = 0.0  # of compute, for one microbatch
    backward_seconds: Figure = 0.0
    saved_bytes: int = 0  # kept for backward, for one microbatch


class PlannedParameter(Record):
    """Held by each stage that uses it, in the layout that its first consumer wants."""

    name: str
    shape: list[int]
    stored_slice: list[int]  # under ZeRO 3, one dimension: a share of the flattened, padded slice
    slice: list[int]
    device_matrix: list[int]
    map: Map
    dtype: str
    trainable: bool
    stages: list[int]
    zero: int = 0
    shard_size: int | None = None  # for a checkpoint under optimizer sharding: how many shards, and how far apart
    shard_step: int | None = None
    gradient_scale: Figure = 1.0  # the computed gradient over the true one
    memory_bytes: int = 0  # weights, gradient and optimizer state on one device


class Step(Record):
    """One move of data. A group is the ranks of `stage` that differ only on `axes`, in ascending order.

    A group combines its members' values with `reduce` and joins them as `concat` says; each member then keeps the part
    that `split` gives it. Both hold (axis, dimension) pairs, major axis first.
    """

    role: Literal["forward", "redistribution", "mirror", "optimizer", "pipeline"]
    kind: Literal[
        "AllReduce", "AllGather", "ReduceScatter", "AllToAll", "Permute", "NeighborExchange", "Send", "Slice", "RealDiv"
    ]
    op: str
    tensor: str
    reduce: Literal["sum", "max", "min", "prod"] | None = None
    group: str | None = None  # None for a local step
    bytes: int = 0  # of the larger of one device's input and output
    seconds: Figure = 0.0  # with its adjoint, once, before any overlap
    fusion: int = 0
    reuse: bool = False
    rank_list: list[int] | None = None  # given with the reuse tag
    stage: int = 0
    device_matrix: list[int]
    axes: list[int] = Field(default_factory=list)
    concat: list[tuple[int, int]] = Field(default_factory=list)
    split: list[tuple[int, int]] = Field(default_factory=list)
    input: int | None = None  # the input slot of `op` that a redistribution feeds
    shared: bool = False  # a redistribution whose result replaces `tensor` for all its consumers
    exchange: int | None = None  # which of the rule's exchanges a forward step is; None completes the output `tensor`
    # a Send's two ends, or the stages whose copies of a parameter a mirror joins
    stages: list[int] = Field(default_factory=list)
    flat: bool = False  # acts on the flattened slice, padded to a multiple of the group
    when: Literal["microbatch", "step"] = "microbatch"
    gather_again: bool = False  # the shard is what is saved, and the gather repeats in backward
    mean: bool = False  # the gradient is divided by the size of the group
    form: str | None = None  # MindSpore's name for a mirror or an optimizer gather
    dtype: str | None = None  # in which a mirror sums
    parameter_micro: bool = False


class Loss(Record):
    op: str
    tensor: str
    divisor: int  # VirtualDiv: every device's loss gradient is divided by this


class PlannedSchedule(Record):
    mesh: list[int] | None  # of one stage; None when operators have their own device matrices
    stages: int = 1
    interleave: int = 1
    microbatches: int = 1  # passes in one step; shapes in `ops` are those of the whole batch
    microbatch: int | None = None  # samples per replica in one pass
    order: Literal["1F1B", "fill-drain"] = "1F1B"  # of the passes
    recompute: Recompute = "none"
    recomputed_layers: int = 0
    axes: list[str] = Field(default_factory=list)  # what each axis of the mesh does, such as "data" or "tensor"


class Configuration(Record):
    """The settings that a framework is launched with. An exporter reads them and searches nothing."""

    recipe: Recipe | None = None  # None where each operator has a layout of its own
    zero: int | None = None  # None where parameters differ, or are sharded by rows
    microbatch: int | None = None  # samples per replica in one pass
    microbatches: int = 1
    stages: int = 1
    interleave: int = 1
    layers: list[int] = Field(default_factory=list)  # in each chunk of the pipeline
    recompute: Recompute = "none"
    recomputed_layers: int = 0  # under `full`: of each chunk, from its first
    context: ContextMethod | None = None
    precision: Precision | None = None  # None for types that no precision names
    switches: Switches = Switches()

    @property
    def has_whole_layers(self) -> bool:
        """Every chunk is one or more of them."""
        return bool(self.layers) and 0 not in self.layers


class StageCost(Record):
    forward_seconds: Figure  # for one microbatch, with exposed communication
    backward_seconds: Figure
    memory: dict[str, int]  # bytes on one device, by kind


class Cost(Record):
    objective: Figure
    lower_bound: Figure
    gap: Figure  # objective / lower_bound - 1
    step_seconds: Figure
    memory_bytes: int
    memory_limit: int | None
    time: dict[str, Figure]  # seconds of one step, by kind; they add up to step_seconds
    stages: list[StageCost]
    live_at_peak: list[str]
    mfu: Figure
    samples_per_second: Figure | None = None
    tokens_per_second: Figure | None = None
    step_seconds_range: tuple[Figure, Figure] | None = None  # where four in five comparable measured runs fall
    host_memory_bytes: int | None = None  # that offloading needs, over all nodes
    unchecked: list[str] = []  # what the plan has that no measured run had


class Baseline(Record):
    name: str
    step_seconds: Figure
    memory_bytes: int
    fits: bool
    recipe: Recipe | None = None
    configuration: Configuration | None = None  # under which it has these figures


class Alternative(Record):
    """Another framework's best plan, or why it has none."""

    target: str
    step_seconds: Figure | None = None
    memory_bytes: int | None = None
    configuration: Configuration | None = None
    reason: str | None = None


class Budget(Record):
    """Of a whole run, at the plan's step time."""

    tokens: int
    days: Figure
    device_hours: Figure
    price: Figure | None = None  # of one device for an hour
    cost: Figure | None = None


class Plan(Record):
    format_version: Literal[1] = 1
    devices: int
    rank: int
    model: Model
    hardware: Hardware
    origin: Origin
    space: str  # what was searched, in words; the bound holds within it
    schedule: PlannedSchedule
    # those that do not simply arrive as their first consumer wants
    inputs: list[SharedLayout] = Field(default_factory=list)
    ops: list[PlannedOp]
    parameters: list[PlannedParameter]
    comm: list[Step]  # in execution order
    groups: dict[str, list[int]]  # for `rank`, or on another stage for the rank at the same place in it
    loss: Loss | None  # None for inference
    cost: Cost
    baselines: list[Baseline]
    recipe: Recipe | None = None  # the plain recipe that this plan is, or is within 1% of
    target: str = "any"  # the framework that it was costed for
    configuration: Configuration | None = None
    alternatives: list[Alternative] = Field(default_factory=list)  # under `--target auto`
    budget: Budget | None = None  # with `--tokens`

    @model_validator(mode="after")
    def _target_of_a_plan_that_names_none(self) -> "Plan":
        options = self.origin.options
        if "target" not in self.model_fields_set and options.target != "auto":
            self.target = "mindspore" if options.cost_model == "bytes" else options.target
        return self
