"""What MindSpore runs, and what its own search demands and minimises.

Its parts are imported when they are used: on most devices `--target auto` asks only for its platform.
"""

from collections.abc import Iterator

from msgspec.structs import asdict, replace

from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.model import CostModel
from autoshard_cli.errors import Diagnostic
from autoshard_cli.frameworks import features
from autoshard_cli.frameworks.base import Framework, Workload
from autoshard_cli.plan.schema import Configuration, Plan
from autoshard_cli.sharding.fixed_order import FixedOrder
from autoshard_cli.sharding.storage import Storage

_NODE = 8  # devices


class MindSpore(Framework):
    name = "mindspore"
    title = "MindSpore"
    platforms = ("ascend",)
    layouts = "fixed order"
    open_sums = False
    storages = (Storage(), Storage(by_rows=True))

    def objections(
        self, workload: Workload, configuration: Configuration, plan: Plan | None = None
    ) -> Iterator[Diagnostic]:
        yield from super().objections(workload, configuration, plan)
        devices = workload.topology.devices
        if devices % _NODE and _NODE % devices:
            yield Diagnostic(f"MindSpore runs on 1, 2, 4 or a multiple of 8 devices, not {devices}")
        if workload.options.mesh:
            yield self.cannot("--mesh", "Each of its operators has a device matrix of its own: leave --mesh out.")
        yield from features.pipeline(self, configuration)
        yield from features.microbatches(self, configuration)
        yield from features.recomputation(self, configuration)
        yield from features.zero(self, configuration, plan, 1, 2, 3)
        yield from features.fp8(self, workload)
        if plan and configuration.stages == 1:
            from autoshard_cli.frameworks.mindspore.layouts import layout_objections

            yield from layout_objections(workload.graph, plan)

    def fixed_order(self, workload: Workload, devices: int) -> FixedOrder:
        from autoshard_cli.frameworks.mindspore.candidates import MindSporeOrder

        plain = super().fixed_order(workload, devices)
        return MindSporeOrder(**asdict(plain), fully_use_devices=workload.options.settings.fully_use_devices)

    def habits(self, workload: Workload) -> Habits:
        return replace(super().habits(workload), balances_context=False)

    def constraints(self, workload: Workload) -> list[CostModel]:
        from autoshard_cli.frameworks.mindspore.equal_layouts import EqualLayouts

        options = workload.options
        return [EqualLayouts(options.settings.elementwise_follow)] if options.search == "dp" else []

    def objective(self, workload: Workload) -> CostModel | None:
        from autoshard_cli.frameworks.mindspore.bytes import BytesModel

        settings = workload.options.settings
        if workload.options.cost_model == "time":
            return None
        refinement = settings.communi_threshold, settings.communi_const, settings.communi_bias
        return BytesModel(settings.alpha, settings.beta, settings.gamma, *refinement, workload.training)

    def write(self, workload: Workload, plan: Plan) -> str:
        from autoshard_cli.frameworks.mindspore.module import mindspore_module

        return mindspore_module(workload.graph, plan)


FRAMEWORK = MindSpore()
