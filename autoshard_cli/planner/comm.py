"""A solution's communication, step by step in execution order."""

from functools import cache

from autoshard_cli.cluster.groups import axes_of, group_name, members
from autoshard_cli.cost.model import Replicas
from autoshard_cli.plan.schema import Step
from autoshard_cli.planner.setup import Setup
from autoshard_cli.planner.step_fields import LOCAL_KINDS, Fields, StepFields
from autoshard_cli.search.cost_graph import Holder
from autoshard_cli.search.solution import Solution
from autoshard_cli.sharding.layout import REPLICATED, Layout, Matrix
from autoshard_cli.sharding.site import Stored, Use


class Communication:
    """`solution` has one candidate for each operator."""

    def __init__(self, setup: Setup, solution: Solution) -> None:
        self.solution, self.cost_graph, self.request = solution, setup.cost_graph, setup.request
        self.graph = setup.request.graph
        self.fields = StepFields(
            self.request, setup.time_model, solution.evaluator.partition.stages, solution.problem.passes
        )
        self.devices = self.fields.devices
        self.stage_of: list[int] = solution.evaluator.stage_of.tolist()
        self.steps: list[Step] = []
        self.groups: dict[str, list[int]] = {}
        self.layout = cache(self._layout)
        self._replicas = cache(self._replicas_of)
        self._equal_replicas = cache(Replicas)
        self._moves = cache(self._moves_to)
        self._forward = cache(lambda variable: self.fields.forward(solution.problem.candidates(variable)))
        self._group = cache(self._name_group)
        present: set[tuple[str, int]] = set()
        for position, variable in self.cost_graph.operator_variables.items():
            self._add_inputs(position, variable, present)
            self._add_outputs(position, variable)

    def replicas(self, name: str) -> Replicas:
        return self._replicas(self.cost_graph.storage_variables[name], self.cost_graph.sources[name].variable)

    def stages_using(self, name: str) -> list[int]:
        return sorted({self.stage_of[position] for position, _ in self.graph.consumers[name]})

    def _layout(self, variable: int, port: int) -> Layout:
        only = self.solution.problem.candidates(variable)
        return only.placement(0).layout(only.site.rule, port)

    def _replicas_of(self, variable: int, user: int) -> Replicas:
        stored, problem = self.cost_graph.variables[variable], self.solution.problem
        assert isinstance(stored, Stored)
        (family,) = problem.candidates(user).families
        return self._equal_replicas(stored, self.solution.storage(variable), family, problem.passes > 1)

    def _moves_to(self, use: Use, source: Holder | None, variable: int) -> list[Step]:
        wanted = self.layout(variable, use.target_port)
        held = self.layout(*source) if source else Layout(wanted.matrix, (REPLICATED,) * len(wanted.matrix))
        return self.fields.moves(use, held, wanted)

    def _add_inputs(self, position: int, variable: int, present: set[tuple[str, int]]) -> None:
        op, stage = self.graph.ops[position], self.stage_of[position]
        for slot, name in enumerate(op.inputs):
            source = self.cost_graph.sources.get(name)
            if source and (name, stage) not in present:
                present.add((name, stage))
                if name in self.graph.parameters:
                    self._add_parameter(name, {"op": op.name, "tensor": name, "stage": stage})
                elif (origin := self.stage_of[self.graph.producers.get(name, (position,))[0]]) != stage:
                    sent = self.fields.send(self.cost_graph.uses[position, slot], self.layout(*source))
                    self._add(sent, {"op": op.name, "tensor": name, "stage": origin, "stages": [origin, stage]})
            for step in self._moves(self.cost_graph.uses[position, slot], source, variable):
                self._add(step, {"op": op.name, "tensor": name, "stage": stage, "input": slot})

    def _add_outputs(self, position: int, variable: int) -> None:
        op, stage = self.graph.ops[position], self.stage_of[position]
        for slot, step in self._forward(variable):
            self._add(step, {"op": op.name, "tensor": op.outputs[slot], "stage": stage})
        for port, name in enumerate(op.outputs, len(op.inputs)):
            if name in self.cost_graph.fan_variables:
                made, shared = self.layout(variable, port), self.layout(*self.cost_graph.sources[name])
                first, slot = self.graph.consumers[name][0]
                where = {
                    "op": self.graph.ops[first].name,
                    "tensor": name,
                    "stage": stage,
                    "input": slot,
                    "shared": True,
                }
                for step in self.fields.moves(self.cost_graph.fan_uses[name], made, shared):
                    self._add(step, where)

    def _add_parameter(self, name: str, where: Fields) -> None:
        replicas, stages = self.replicas(name), self.stages_using(name)
        found = self.fields.storage(replicas)
        first_use = self.graph.consumers[name][0][0]
        if len(stages) > 1 and replicas.stored.trained and where["stage"] == self.stage_of[first_use]:
            # The stages add up their gradients before any of them updates its shard and publishes it.
            found = [self.fields.tie(replicas).model_copy(update={"stages": stages}), *found]
        for step in found:
            tied = step.role == "mirror" and len(stages) > 1
            self._add(step, where | {"fusion": self.graph.parameters[name].fusion, "parameter_micro": tied})

    def _add(self, step: Step, where: Fields) -> None:
        if step.kind not in LOCAL_KINDS:
            stages = tuple(where.get("stages") or step.stages or [where["stage"]])
            group = self._group(tuple(step.device_matrix), tuple(step.axes), stages)
            reuse = not where.get("fusion")
            where = where | {"group": group, "reuse": reuse, "rank_list": self.groups[group] if reuse else None}
        self.steps.append(step.model_copy(update=where))

    def _name_group(self, matrix: Matrix, axes: tuple[int, ...], stages: tuple[int, ...]) -> str:
        place = self.request.options.rank % self.devices
        within = members(axes_of(matrix, [len(matrix) - 1 - axis for axis in axes]), place)
        ranks = sorted(stage * self.devices + rank for stage in stages for rank in within)
        self.groups[name := group_name(ranks)] = ranks
        return name
