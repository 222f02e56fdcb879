"""Everything that a user can ask of the planner."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt

Auto = Literal["auto"]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Recipe(Strict):
    """Degrees of a hand configuration. `ep` subdivides `dp`, and `tp` includes sequence parallelism."""

    dp: PositiveInt = 1
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    cp: PositiveInt = 1
    ep: PositiveInt = 1

    def __str__(self) -> str:
        return ",".join(f"{name}={degree}" for name, degree in self if degree > 1) or "dp=1"


class Settings(Strict):
    """The keys of `--set`."""

    alpha: NonNegativeFloat = 1.0
    beta: NonNegativeFloat = 400.0
    gamma: Annotated[float, Field(ge=0, le=1)] = 0.001
    communi_threshold: NonNegativeFloat = 2048.0
    communi_const: NonNegativeFloat = 3072.0
    communi_bias: NonNegativeFloat = 1024.0
    fully_use_devices: bool = True
    elementwise_follow: bool = False
    slice_align: bool = False
    slice_align_size: PositiveInt = 16
    repeat_axis: Literal["right", "left"] = "right"
    epsilon: Annotated[float, Field(gt=0, le=1)] | None = None
    all_to_all: bool = True
    loss_repeated_mean: bool = True
    gradients_mean: bool = False
    gradient_fp32_sync: bool = True
    grad_accumulation_step: PositiveInt | None = None
    parallel_optimizer_comm_recompute: bool = False
    optimizer_weight_shard_aggregated_save: bool = False
    full_batch: bool = False
    dataset_strategy: tuple[tuple[PositiveInt, ...], ...] | None = None


class Options(Strict):
    """None leaves a choice to its default, which may depend on the graph's pins."""

    memory: PositiveInt | Literal["none"] | None = None  # bytes per device; None is the device's
    phase: Literal["training", "inference"] = "training"
    search: Literal["dp", "recursive", "propagation", "data-parallel"] = "dp"
    cost_model: Literal["time", "bytes"] = "time"
    target: Literal["any", "mindspore", "jax", "torch", "megatron"] = "any"
    mesh: tuple[PositiveInt, ...] | None = None
    recipe: Recipe | None = None
    zero: Literal[0, 1, 2, 3] | Auto | None = None
    optimizer_shard: bool = False
    optimizer_shard_size: PositiveInt | None = None
    recompute: Literal["none", "selective", "full"] | Auto | None = None
    pipeline: PositiveInt | Auto | None = None
    interleave: PositiveInt | Auto | None = None
    microbatch: PositiveInt | Auto | None = None
    rank: Annotated[int, Field(ge=0)] = 0
    settings: Settings = Settings()
