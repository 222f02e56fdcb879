"""One choice for every variable of a problem, with what it costs."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from autoshard_cli.search.evaluator import Outcome, StepEvaluator
from autoshard_cli.search.problem import Problem
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.mesh import Space
from autoshard_cli.sharding.placement import Placement
from autoshard_cli.sharding.storage import Storage


class Chosen(Struct, frozen=True, eq=False):
    """A placement for each operator's variable, from a search that does not use the solver."""

    placements: Mapping[int, Placement]


class Solution(Struct, frozen=True, eq=False):
    space: Space | Chosen | None
    problem: Problem
    evaluator: StepEvaluator
    picks: Sequence[int]
    values: Floats  # [term, channel]
    outcome: Outcome
    stage_memory: list[dict[str, int]] | None = None  # by kind, where the framework counts it in its own way

    @classmethod
    def of(
        cls, space: Space | Chosen | None, problem: Problem, evaluator: StepEvaluator, picks: Sequence[int]
    ) -> "Solution":
        values = problem.values(picks, evaluator.used)
        return cls(space, problem, evaluator, picks, values, evaluator.evaluate(values, problem.passes))

    def with_memory(self, stages: Iterable[dict[str, int]] | None) -> "Solution":
        if not (listed := list(stages or ())):
            return self
        outcome = replace(self.outcome, memory=max(sum(stage.values()) for stage in listed))
        return replace(self, outcome=outcome, stage_memory=listed)

    def changed(self, picks: Sequence[int]) -> "Solution":
        values = self.problem.changed(self.values, self.picks, picks, self.evaluator.used)
        outcome = self.evaluator.evaluate(values, self.problem.passes)
        return Solution(self.space, self.problem, self.evaluator, picks, values, outcome)

    def placement(self, variable: int) -> Placement:
        return self.problem.candidates(variable).placement(self.picks[variable])

    def storage(self, variable: int) -> Storage:
        return self.problem.storages[variable][self.picks[variable]]

    def weigh(self, weights: Floats) -> float:
        return float(np.vdot(weights[:, 1:], self.values[:, 1:]))
