"""The base of the cost models that only bar what a framework cannot run."""

from autoshard_cli.cost.channels import Costs
from autoshard_cli.cost.model import Edge, Replicas
from autoshard_cli.sharding.candidates import Candidates
from autoshard_cli.sharding.site import Use


class Constraint:
    """Bars nothing. A subclass overrides the method that sees what it bars."""

    def operator(self, candidates: Candidates) -> Costs:
        return {}

    def arrival(self, use: Use, source: Candidates, port: int) -> Costs:
        return {}

    def edge(self, edge: Edge) -> Costs:
        return {}

    def parameter(self, replicas: Replicas, user: Candidates, rows: slice) -> Costs:
        return {}
