"""The tasks of the joint search. Each stands for many plans, and the later ones for fewer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

from autoshard_cli.schedule.order import stretch
from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.mean_stage import MeanStage
from autoshard_cli.search.pipeline_table import Pipeline, PipelineTable
from autoshard_cli.search.problem import Ban, Problem
from autoshard_cli.search.solution import Chosen, Solution
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.mesh import Mesh, Space
from autoshard_cli.sharding.storage import Storage


class ScheduleChoice(Struct, frozen=True, eq=False):
    """A number of stages and of microbatches, and what may be chosen under them."""

    stages: int
    passes: int
    most_interleave: int
    spaces: Sequence[Space | Chosen]
    pipelines: Callable[[], tuple[Pipeline, ...]]  # the cuts take time, so they are made only if they are needed
    recut: Callable[[Solution], tuple[Pipeline, ...]] | None = None  # further ones that suit a plan's own costs
    bans: tuple[Ban, ...] = ()
    storage: Storage | None = None  # of every parameter, if it is not searched

    @property
    def least_stretch(self) -> float:
        """A step's time over that of one microbatch through every stage, if stages are equal."""
        interleave = self.most_interleave if self.passes % self.stages == 0 else 1
        return stretch(self.stages, interleave, self.passes)

    def problem(self, context: SearchContext, space: Space | Chosen) -> Problem:
        return context.problem(space, context.devices // self.stages, self.passes, self.storage)


class UnboundedMesh(NamedTuple):
    """It waits to be bounded with many others."""

    schedule: ScheduleChoice
    mesh: Mesh
    mean_stage: MeanStage
    price: int | None = None  # the one that told most about its parameters, once they have been weighed


class MeshTask(NamedTuple):
    schedule: ScheduleChoice
    space: Space | Chosen
    row_bounds: Floats | float = 0.0  # for the rows of the schedule's table


class Cuts(NamedTuple):
    """A problem's floors, and what they say of each row of a table."""

    table: PipelineTable
    floors: Floats
    stage_seconds: Floats  # [stage, row]
    seconds: Floats


class PlanTask(NamedTuple):
    schedule: ScheduleChoice
    space: Space | Chosen
    cuts: Cuts
    rows: range  # of one series
    bans: tuple[Ban, ...]
    starts: Sequence[Sequence[int]]  # the picks of plans that were good nearby


Task = ScheduleChoice | UnboundedMesh | MeshTask | PlanTask
