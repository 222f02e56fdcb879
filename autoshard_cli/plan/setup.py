"""The skeleton and the workbenches of one request."""

from autoshard_cli.cost.memory import MemoryModel
from autoshard_cli.cost.model import CostModel
from autoshard_cli.cost.tables import Tabulator
from autoshard_cli.cost.time import TimeModel
from autoshard_cli.plan.request import Request
from autoshard_cli.search.skeleton import Skeleton
from autoshard_cli.search.survey import Survey
from autoshard_cli.search.workbench import Workbench

_MOST_UNTIED_OPERATORS = 64


class Setup:
    def __init__(self, request: Request, may_tie: bool = True) -> None:
        graph, open_sums = request.graph, request.target.open_sums
        survey = Survey(graph, request.policy.training, complete_sums=not open_sums)

        def fans_out(name: str) -> bool:
            return open_sums and all(graph.ops[at].strategy is None for at, _ in graph.consumers[name])

        ties = may_tie and len(graph.ops) - len(graph.constant_ops) > _MOST_UNTIED_OPERATORS
        self.request = request
        self.skeleton = Skeleton(survey, survey.layers if ties else (), request.storages, fans_out)
        self.time_model = TimeModel(request.topology, request.policy)
        self.timed = self._bench(self.time_model)
        self.searched = self.timed  # under the cost model that the search minimises

    def _bench(self, model: CostModel) -> Workbench:
        request = self.request
        tabulator = Tabulator([model, MemoryModel(request.topology.tuning, request.policy)], request.policy.all_to_all)
        return Workbench(self.skeleton, tabulator, request.devices, request.options.settings.repeat_axis == "left")
