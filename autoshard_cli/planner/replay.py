"""A run's plan, settled once, and its step time under other constants."""

from msgspec.structs import replace

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.cost.tables import Tabulator
from autoshard_cli.cost.time import TimeModel
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.options import Options
from autoshard_cli.planner.framework_search import FrameworkSearch
from autoshard_cli.planner.request import Request, workload_of


class Replay:
    def __init__(self, graph: Graph, topology: Topology, options: Options) -> None:
        """`options` name a target. What they leave open is searched, under the topology's own constants."""
        search = FrameworkSearch(Request.of(workload_of(graph, topology, options), options.target))
        self.request = search.request
        self.solution = search.result.best
        self.configuration = search.configuration
        self._profile = search.setup.time_model.profile

    def step_seconds(self, topology: Topology) -> float:
        """On the same devices, with this topology's links, `tuning` and `stack`."""
        request, solution = self.request, self.solution
        habits = replace(request.framework.habits(request.workload), **topology.stack)
        tabulator = Tabulator([TimeModel(topology, habits, request.policy, self._profile)], request.policy.all_to_all)
        values = solution.problem.under(tabulator).values(solution.picks, solution.evaluator.used)
        return solution.evaluator.evaluate(values, solution.problem.passes).seconds
