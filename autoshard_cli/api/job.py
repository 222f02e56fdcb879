"""The arguments of a command, carried out on one graph."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from autoshard_cli.api.arguments import Arguments, flag
from autoshard_cli.api.occasion import settled
from autoshard_cli.cluster.topology import Topology
from autoshard_cli.errors import InputError, Tell
from autoshard_cli.figures import product
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.budget import budget_of
from autoshard_cli.plan.precision import require_type
from autoshard_cli.plan.schema import Plan
from autoshard_cli.readers.topology_file import presets, read_topology

Progress = Callable[[int, int], None]
_APPLY_TO_A_SAVED_PLAN = ("rank", "memory")


def preset_of(saved: Plan) -> str:
    """The preset that a plan was made for. A plan does not hold a topology file, so the user must name that again."""
    if saved.hardware.topology not in presets():
        raise InputError(f"the saved plan is for the topology {saved.hardware.topology!r}", "Give it with --topology.")
    return saved.hardware.topology


def read_saved(arguments: Arguments) -> Plan | None:
    """The plan that `--plan` names, as written."""
    if arguments.plan is None:
        return None
    from autoshard_cli.plan.plan_file import read_plan

    saved = read_plan(Path(arguments.plan))
    made_with = dict(saved.origin.options) | dict(saved.origin.options.settings) | {"devices": saved.devices}
    # The other value that stands for what the plan has: the one that was chosen, or the one that chose it.
    precision = saved.configuration and saved.configuration.precision
    resolved = {"target": saved.target, "precision": precision, "offload": "auto"}
    for name, value in {**arguments.given, "devices": one_count(arguments) or saved.devices}.items():
        if name not in _APPLY_TO_A_SAVED_PLAN and value not in (made_with[name], resolved.get(name, made_with[name])):
            cause = f"{arguments.plan} was not made with {flag(name)} {product(value) if name == 'mesh' else value}"
            raise InputError(cause, "Leave the option out, or leave --plan out to search again.")
    return saved


def one_count(arguments: Arguments) -> int | None:
    if len(arguments.devices) > 1:
        raise InputError("--devices takes one count here", "A list is for `autoshard plan`, without --plan.")
    return next(iter(arguments.devices), None)


class Job(Struct, frozen=True, dict=True):
    graph: Graph
    arguments: Arguments
    saved: Plan | None

    @cached_property
    def topology(self) -> Topology:
        if self.saved is None:
            return read_topology(self.arguments.topology, one_count(self.arguments))
        return read_topology(self.arguments.topology or preset_of(self.saved), self.saved.devices)

    def on_cluster_of(self, other: Plan) -> "Job":
        """Without `--topology`, take another plan's, and its device count unless one is given."""
        if self.arguments.topology is not None:
            return self
        devices = self.arguments.devices or (other.devices,)
        arguments = self.arguments._replace(topology=preset_of(other), devices=devices)
        return replace(self, graph=settled(self.graph, arguments, self.saved), arguments=arguments)

    def plan(self, progress: Progress | None = None) -> Plan:
        """Search, or cost the saved plan afresh."""
        tokens, price = self.arguments.tokens, self.arguments.price
        if price is not None and tokens is None:
            raise InputError("--price needs --tokens", "Give the length of the run, such as --tokens 15e12.")
        plan = self._plan(progress)
        plan.budget = budget_of(plan, tokens, price) if tokens else None
        return plan

    def _plan(self, progress: Progress | None) -> Plan:
        options = self.arguments.options
        if self.saved is None:
            from autoshard_cli.planner.planner import make_plan

            if self.arguments.dtype and not options.precision:
                require_type(self.topology.device, self.arguments.dtype)
            return make_plan(self.graph, self.topology, options, progress)
        from autoshard_cli.planner.saved import adopt

        return adopt(self.graph, self.topology, self.saved, options.rank, options.memory)

    def plan_for(self, target: str, tell: Tell, progress: Progress | None = None) -> Plan:
        """The plan that `export` writes: the framework's best, or the saved one as that framework runs it."""
        options = self.arguments.options
        if self.saved is None:
            arguments = self.arguments._replace(options=options.model_copy(update={"target": target}))
            return replace(self, arguments=arguments).plan(progress)
        from autoshard_cli.planner.export import saved_plan_for
        from autoshard_cli.planner.saved import require_same_graph

        # A file for other shapes than were planned and verified would fail only on the cluster.
        require_same_graph(self.graph, self.saved)
        return saved_plan_for(target, self.graph, self.topology, self.saved, options.memory, tell)

    def plan_as_written(self, progress: Progress | None = None) -> Plan:
        """Search, or take the saved plan with nothing recomputed, so that a fault in it shows."""
        if self.saved is None:
            return self.plan(progress)
        from autoshard_cli.planner.saved import require_same_graph

        require_same_graph(self.graph, self.saved)
        return self.saved
