"""What the picture of the devices can highlight: a step's groups, or a tensor's slices."""

from typing import Any

from autoshard_cli.plan.schema import PlannedOp, Step, TensorUse, map_axes
from autoshard_cli.report.document import visible
from autoshard_cli.report.plan_tables import collective


class Views:
    """Numbers each distinct view. Two ranks belong together if their coordinates agree on the axes in `same`."""

    def __init__(self) -> None:
        self.listed: list[dict[str, Any]] = []
        self._numbers: dict[str, int] = {}

    def of_group(self, step: Step, name: str) -> int:
        same = [axis for axis in range(len(step.device_matrix)) if axis not in step.axes]
        label = f"{collective(step)} of {name} ({step.role})"
        return self._add(label, step.device_matrix, step.stages or [step.stage], same=same)

    def of_slices(self, op: PlannedOp, use: TensorUse, label: str) -> int:
        cuts = list(map(map_axes, use.map))
        same = [axis for axes in cuts for axis in axes]
        names = [name and visible(name) for name in use.dim_names]
        return self._add(label, op.device_matrix, [op.stage], same=same, cuts=cuts, slice=use.slice, names=names)

    def _add(self, label: str, matrix: list[int], stages: list[int], **more: Any) -> int:
        view = {"label": visible(label), "matrix": matrix, "stages": stages, **more}
        number = self._numbers.setdefault(repr(view), len(self.listed))
        if number == len(self.listed):
            self.listed.append(view)
        return number
