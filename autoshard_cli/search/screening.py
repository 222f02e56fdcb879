"""The first steps of the joint search, which rule most meshes out before any is solved on its own."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from autoshard_cli.search.agenda import Agenda, Effort
from autoshard_cli.search.branch import Goal
from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.fewer_passes import FewerPasses
from autoshard_cli.search.mean_stage import MeanStages
from autoshard_cli.search.mesh_bounds import MeshBounds
from autoshard_cli.search.pipeline_table import table_of
from autoshard_cli.search.tasks import MeshTask, ScheduleChoice, Task, UnboundedMesh
from autoshard_cli.sharding.mesh import AxisUse, Mesh

_ROUNDING = 1 + 1e-9
_BATCHES = {Effort.WEIGHING: 4096, Effort.BOUNDING: 512}
_FEW = 3  # meshes, which are as quickly solved one by one
_SHARING_WORK = 400_000


class Screening:
    def __init__(self, context: SearchContext, goal: Goal, agenda: Agenda[Task]) -> None:
        self._context, self._goal, self._agenda = context, goal, agenda
        self._mean_stages, self._fewer_passes = MeanStages(context), FewerPasses(context)
        self._has_rows = any(each.by_rows for offered in context.storages.values() for each in offered)

    def share_perfectly(self, schedule: ScheduleChoice, bound: float) -> None:
        """One device's work and memory over the stage's devices. No cut makes either more than proportionally less."""
        context, pipelines = self._context, schedule.pipelines()
        if not pipelines:
            return
        table = table_of(context.cost_graph, pipelines)
        figures = context.ideal_figures(table, schedule.passes)
        seconds, memory = table.bounds(figures, schedule.passes)
        seconds[memory > self._goal.limit * _ROUNDING] = np.inf
        bound, mean_stage = max(bound, seconds.min()), None
        self._goal.work += _SHARING_WORK
        for space in schedule.spaces if bound < np.inf else ():
            if isinstance(space, Mesh) and not context.pins and AxisUse.FREE not in space.roles:
                mean_stage = mean_stage or self._mean_stages.of(
                    table, figures, seconds < np.inf, schedule.passes, self._goal.limit
                )
                self._agenda.add(Effort.WEIGHING, bound, UnboundedMesh(schedule, space, mean_stage))
            else:
                self._agenda.add(Effort.SOLVING, bound, MeshTask(schedule, space))

    def bound(self, task: UnboundedMesh, bound: float) -> None:
        """With the best of those that wait at the same step."""
        self._bound_meshes(Effort.WEIGHING if task.price is None else Effort.BOUNDING, [(bound, task)])

    def _bound_meshes(self, effort: Effort, batch: list[tuple[float, UnboundedMesh]]) -> bool:
        """By their large parameters, and next time by all their terms. Whether there were any."""
        agenda, size = self._agenda, _BATCHES[effort]
        while agenda.waiting(effort) < size and self._prepare(effort):
            pass
        while len(batch) < size and (entry := agenda.pop(effort)):
            bound, task = entry
            assert isinstance(task, UnboundedMesh)
            if (inherited := self._inherited(task)) < self._goal.cutoff:
                batch.append((bound, task))
            else:
                agenda.close(inherited)
        alike = defaultdict[object, list[tuple[float, UnboundedMesh]]](list)
        for bound, task in batch:
            schedule = task.schedule
            # Shards of rows travel at other times in a step of one microbatch.
            alike[task.mesh.roles, schedule.storage, self._has_rows and schedule.passes > 1].append((bound, task))
        for entries in alike.values():
            if len(entries) < _FEW:
                for bound, task in entries:
                    agenda.add(Effort.SOLVING, bound, MeshTask(task.schedule, task.mesh))
            elif effort is Effort.WEIGHING:
                self._weigh_parameters(*zip(*entries, strict=True))
            else:
                self._eliminate(*zip(*entries, strict=True))
        return bool(batch)

    def _inherited(self, task: UnboundedMesh) -> float:
        schedule, mesh, stage, _ = task
        return (stage.start + self._fewer_passes.least(schedule, mesh, stage.stretch) - stage.shared) / _ROUNDING

    def _weigh_parameters(self, before: Sequence[float], tasks: Sequence[UnboundedMesh]) -> None:
        bounds, prices = self._bounds_on(tasks).by_parameters()
        for task, bound, price in zip(tasks, np.maximum(before, bounds / _ROUNDING).tolist(), prices, strict=True):
            self._agenda.add(Effort.BOUNDING, bound, task._replace(price=price))

    def _eliminate(self, before: Sequence[float], tasks: Sequence[UnboundedMesh]) -> None:
        found = self._bounds_on(tasks).by_elimination([each.price or 0 for each in tasks])
        for (schedule, mesh, stage, price), earlier, rounded, excess in zip(tasks, before, *found, strict=True):
            if not price:
                self._fewer_passes.note(schedule, mesh, stage.stretch, stage.shared + excess)
            by_row = rounded / _ROUNDING
            if (bound := max(earlier, float(by_row.min()))) < self._goal.cutoff:
                self._agenda.add(Effort.SOLVING, bound, MeshTask(schedule, mesh, by_row))
            else:
                self._agenda.close(bound)

    def _bounds_on(self, tasks: Sequence[UnboundedMesh]) -> MeshBounds:
        schedules, meshes, stages, _ = zip(*tasks, strict=True)
        return MeshBounds(self._context, self._goal, self._mean_stages, meshes, stages, schedules[0].storage)

    def _prepare(self, effort: Effort) -> bool:
        """A call costs as much as dozens of meshes, so the steps before it go ahead until there are enough."""
        if effort is Effort.BOUNDING:
            return self._bound_meshes(Effort.WEIGHING, [])
        if entry := self._agenda.pop(Effort.SHARING):
            assert isinstance(entry[1], ScheduleChoice)
            self.share_perfectly(entry[1], entry[0])
        return bool(entry)
