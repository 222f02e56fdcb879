"""Options with their defaults resolved against one graph, one cluster and one framework."""

from functools import cache, cached_property
from math import prod
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.model import Policy
from autoshard_cli.errors import InputError
from autoshard_cli.frameworks.base import Framework, Workload
from autoshard_cli.frameworks.registry import framework
from autoshard_cli.graph.model import Graph
from autoshard_cli.graph.transforms import padded
from autoshard_cli.plan.options import Auto, Options, Recompute
from autoshard_cli.plan.planned_graph import rewritten, with_checkpoint_quantization
from autoshard_cli.plan.precision import with_default_precision
from autoshard_cli.plan.schema import Configuration, Plan
from autoshard_cli.sharding.storage import Storage


def workload_of(graph: Graph, topology: Topology, options: Options) -> Workload:
    """Options that contradict one another are refused here, whatever the framework."""
    devices, recipe = topology.devices, options.recipe
    if options.rank >= devices:
        raise InputError(f"--rank {options.rank} is not among the {devices} devices", "Ranks start at 0.")
    if options.cost_model == "bytes" and options.target not in ("auto", "any", "mindspore"):
        raise InputError(f"--cost-model bytes predicts MindSpore, so it cannot go with --target {options.target}")
    if options.zero not in (None, 0, "auto") and options.shards_by_rows:
        raise InputError("--optimizer-shard takes the place of --zero", "Give one of the two.")
    if options.mesh and (options.cost_model == "bytes" or options.search != "dp"):
        raise InputError("--mesh needs --search dp and a target that runs on one mesh: any, jax or torch")
    if recipe and (options.mesh or options.search != "dp"):
        raise InputError("--recipe fixes the plan, so it cannot go with --mesh or --search")
    if recipe and recipe.fsdp and (options.zero == 0 or options.shards_by_rows):
        raise InputError(f"fsdp={recipe.fsdp} is the size of ZeRO's groups, so it needs --zero 1, 2 or 3")
    if options.settings.recompute_layers and options.recompute not in (None, "full"):
        raise InputError(f"recompute_layers is for --recompute full, not {options.recompute}")
    if options.lora_targets and not options.lora:
        raise InputError("--lora-targets needs --lora", "Give the adapters' rank, such as --lora 16.")
    if options.offload == "parameters" and options.zero not in (None, "auto", 3):
        raise InputError(f"--offload parameters fetches ZeRO 3's shards, so it cannot go with --zero {options.zero}")
    options = with_checkpoint_quantization(graph, with_default_precision(graph, topology.device, options))
    free_layouts = bool(options.mesh) or options.search != "dp" or any(op.strategy is not None for op in graph.ops)
    return Workload(graph, rewritten(graph, options), topology, options, free_layouts)


class Request(Struct, frozen=True, eq=False, dict=True):
    workload: Workload
    framework: Framework
    padding: dict[str, int]

    @classmethod
    def of(cls, workload: Workload, target: str) -> "Request":
        runtime = framework(target).runtime(workload)
        return cls(workload, runtime, runtime.padding(workload))

    @classmethod
    def of_plan(cls, graph: Graph, topology: Topology, plan: Plan, target: str | None = None) -> "Request":
        """The request under which a saved plan is costed again, for its own framework or for `target`."""
        options = plan.origin.options
        free_layouts = not (plan.configuration and plan.configuration.recipe)
        workload = Workload(graph, rewritten(graph, options), topology, options, free_layouts)
        padding = plan.model.padded if target in (None, plan.target) else {}  # only its own framework pads so
        return cls(workload, framework(target or plan.target).runtime(workload), padding)

    def changed(self, graph: Graph | None = None, **options: Any) -> "Request":
        workload = replace(
            self.workload, graph=graph or self.workload.graph, options=self.options.model_copy(update=options)
        )
        return replace(self, workload=workload)

    @cached_property
    def graph(self) -> Graph:
        """As it is planned, with its padding."""
        return padded(self.workload.graph, self.padding)

    @property
    def topology(self) -> Topology:
        return self.workload.topology

    @property
    def options(self) -> Options:
        return self.workload.options

    @property
    def devices(self) -> int:
        return self.topology.devices

    @property
    def limit(self) -> float:
        return self.topology.memory_limit(self.options.memory)

    @cached_property
    def policy(self) -> Policy:
        settings = self.options.settings
        return Policy(self.workload.training, settings.all_to_all, settings.parallel_optimizer_comm_recompute)

    @cached_property
    def habits(self) -> Habits:
        return replace(self.framework.habits(self.workload), **self.topology.stack)

    @cached_property
    def undecided(self) -> Configuration:
        """The configuration before the search has chosen anything."""
        return Configuration(precision=self.workload.precision, switches=self.framework.switches(self.workload))

    def admits(self, **chosen: Any) -> bool:
        """Whether the framework can run a plan with these fields of a `Configuration`."""
        return self.framework.admits(self.workload, self.undecided.model_copy(update=chosen))

    @property
    def by_recipe(self) -> bool:
        return bool(self.options.recipe) or self.framework.layouts == "recipes"

    @cached_property
    def pinned_stages(self) -> int | None:
        return max((op.stage + 1 for op in self.graph.ops if op.stage is not None), default=None)

    @cached_property
    def plain(self) -> bool:
        """The user is asking about particular strategies, so nothing else is chosen for them."""
        pinned = self.pinned_stages or any(op.strategy is not None for op in self.graph.ops)
        return bool(pinned) or self.options.cost_model == "bytes"

    @property
    def by_heuristic(self) -> bool:
        return self.options.search in ("recursive", "propagation")

    @cached_property
    def arrivals(self) -> dict[str, tuple[int, ...]]:
        """The cuts in which inputs arrive, where the options fix them."""
        settings, inputs = self.options.settings, self.graph.inputs
        if settings.dataset_strategy is None:
            return {name: (1,) * len(self.graph.tensors[name].shape) for name in inputs if settings.full_batch}
        if len(settings.dataset_strategy) != len(inputs):
            cause = f"dataset_strategy lists {len(settings.dataset_strategy)} inputs, but the graph has {len(inputs)}"
            raise InputError(cause, f"Give one list of cuts for each of {', '.join(inputs)}.")
        return dict(zip(inputs, settings.dataset_strategy, strict=True))

    @cached_property
    def stages(self) -> int | Auto:
        options = self.options
        asked = {
            "--pipeline": options.pipeline if options.pipeline != "auto" else None,
            "--recipe": options.recipe and options.recipe.pp,
        }
        if options.mesh:
            stages, left = divmod(self.devices, prod(options.mesh))
            if left or (stages > 1 and options.pipeline is None and not self.pinned_stages):
                raise InputError(
                    f"--mesh holds {prod(options.mesh)} devices, not {self.devices}",
                    f"Give --devices {prod(options.mesh) * (asked['--pipeline'] or self.pinned_stages or 1)}, or "
                    "another mesh. It is that of one stage: its size times --pipeline is the device count.",
                )
            asked["--mesh"] = stages
        given = {name: count for name, count in asked.items() if count}
        if len(set(given.values())) > 1:
            raise InputError(" but ".join(f"{name} means {count} stages" for name, count in given.items()))
        fixed = next(iter(given.values()), None) or self.pinned_stages
        if options.settings.stage_layers and not fixed:
            raise InputError("stage_layers needs the number of stages", "Give --pipeline, or pp in --recipe.")
        if fixed and self.devices % fixed:
            raise InputError(f"{fixed} pipeline stages do not divide {self.devices} devices")
        searched = options.pipeline == "auto" or (not self.plain and options.search == "dp")
        return fixed or ("auto" if searched else 1)

    @property
    def recompute(self) -> Recompute | Auto:
        if self.options.settings.recompute_layers:
            return "full"
        return self.options.recompute or ("none" if self.plain else "auto")

    @cached_property
    def microbatch(self) -> int | Auto | None:
        """None means one pass over the whole batch."""
        searched = not (self.plain or self.by_heuristic) and self.admits(microbatches=2)
        return self.options.microbatch or ("auto" if searched else None)

    @cached_property
    def storage_choices(self) -> tuple[Storage, ...]:
        """For a parameter that is trained."""
        options = self.options
        if options.shards_by_rows:
            return (Storage(by_rows=True, group=options.optimizer_shard_size or 0),)
        if isinstance(options.zero, int):
            return (Storage.of(options.zero, options.recipe),)
        if (options.recipe and options.recipe.fsdp) or options.offload == "parameters":
            return (Storage.of(3, options.recipe),)
        if options.zero is None and self.plain:
            return (Storage(),)
        return tuple(each for each in self.framework.storages if each.by_rows or self.admits(zero=each.zero))

    def storages(self, name: str) -> tuple[Storage, ...]:
        parameter = self.graph.parameters[name]
        trained = self.policy.training and name in self.graph.differentiated
        # MindSpore's option leaves frozen parameters whole.
        if not parameter.optimizer_shard or (self.options.shards_by_rows and not parameter.trainable):
            return (Storage(),)
        return self.storage_choices if trained else _without_state(self.storage_choices)


@cache
def _without_state(storages: tuple[Storage, ...]) -> tuple[Storage, ...]:
    """With no gradient and no optimizer state, only sharding the weights themselves means anything."""
    return tuple(dict.fromkeys(each if each.shards_weights else Storage() for each in storages))
