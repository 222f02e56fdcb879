"""A framework: what it can run, what that costs and keeps, and how a plan is written out for it."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Literal

from msgspec import Struct

from autoshard_cli.cluster.topology import Device, Platform, Topology
from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.memory import MemoryModel
from autoshard_cli.cost.model import CostModel, Policy
from autoshard_cli.errors import Diagnostic, InputError
from autoshard_cli.frameworks.timing import timing
from autoshard_cli.graph.model import Graph
from autoshard_cli.graph.structure import Structure, structure_of
from autoshard_cli.ops.dtypes import WIDTHS
from autoshard_cli.plan.options import Options, Precision, Switches
from autoshard_cli.plan.precision import precision_of
from autoshard_cli.plan.schema import Configuration, Plan
from autoshard_cli.sharding.fixed_order import FixedOrder
from autoshard_cli.sharding.recipe import crosses
from autoshard_cli.sharding.storage import Storage


class Workload(Struct, frozen=True, eq=False, dict=True):
    """What is to be run, where, and what the user asks of it."""

    model: Graph  # as it was read
    graph: Graph  # at its precision, with any adapters, and not padded
    topology: Topology
    options: Options
    free_layouts: bool  # operators are laid out one by one: by pins, --mesh, a heuristic, or a saved plan of that kind

    @property
    def structure(self) -> Structure:
        return structure_of(self.graph)

    @property
    def training(self) -> bool:
        return self.options.phase == "training"

    @cached_property
    def techniques(self) -> list[str]:
        options = self.options
        used = {
            "lora": options.lora,
            "freeze": options.freeze,
            f"quantize {options.quantize}": options.quantize not in (None, "none"),
            f"optimizer {options.optimizer}": self.training and options.optimizer != "adamw",
            f"offload {options.offload}": options.offload != "none",
        }
        return [name for name, is_used in used.items() if is_used]

    @cached_property
    def first_pinned(self) -> str | None:
        return next((op.name for op in self.graph.ops if op.strategy is not None), None)

    @cached_property
    def switched_on(self) -> list[str]:
        return [name for name in Switches.model_fields if getattr(self.options.settings, name)]

    @cached_property
    def precision(self) -> Precision | None:
        return precision_of(self.graph, self.options)


class Framework:
    """Each framework overrides what differs."""

    name: str
    title: str
    file_name = "sharding.py"  # that a plan's answer offers for the export
    platforms: tuple[Platform, ...] = ()  # the devices on which `--target auto` considers it

    # One layout for each recipe; any layout on a mesh; or a device matrix for each operator, in MindSpore's order.
    layouts: Literal["recipes", "meshes", "fixed order"] = "meshes"
    most_axes = 4  # of a mesh
    one_mesh = False  # the pins' device matrices must lie on the mesh too
    open_sums = True  # partial sums travel along edges, and consumers share a redistribution
    storages: tuple[Storage, ...] = tuple(map(Storage, range(4)))  # tried under `--zero auto`, the plainest first
    lacked_degrees: Mapping[str, str] = MappingProxyType({})  # those of a recipe that must be 1, and why
    has_meshes_too = False  # where no recipe fits, `runtime` has another for the workload with `free_layouts`
    counts_stage_memory = False  # it overrides `stage_memory`

    # Beyond training all weights with AdamW: "lora", "freeze", and such as "quantize nf4" or "offload optimizer".
    techniques: frozenset[str] = frozenset()

    def runtime(self, workload: Workload) -> "Framework":
        """The part of the framework that would run this, where it has several ways."""
        return self

    # What it can run

    def is_made_for(self, device: Device) -> bool:
        return device.platform is None or device.platform in self.platforms

    def objections(
        self, workload: Workload, configuration: Configuration, plan: Plan | None = None
    ) -> Iterator[Diagnostic]:
        """Why it cannot run this. The one predicate: it restricts the search, and admits the export.

        The search asks about configurations in which some fields are still at their defaults. A default must raise no
        objection, so that what is objected to in part stays so when it is complete. The last question has a `plan`.
        """
        for name in workload.switched_on:
            if getattr(self.default_switches(workload), name) is None:
                yield self.cannot(f"the switch {name}", f"Leave --set {name} out.")
        for technique in workload.techniques:
            if technique not in self.techniques:
                yield self._lacks(technique)
        for name, reason in self.lacked_degrees.items():
            if (degree := getattr(configuration.recipe, name, 1)) > 1:
                yield self.cannot(f"{name}={degree}: {reason}", f"Leave {name} out of the recipe.")
        if self.layouts == "recipes":
            yield from self._beyond_recipes(workload, configuration, plan)

    def _lacks(self, technique: str) -> Diagnostic:
        """`--offload auto` stops at the least that fits in any framework, so another may still fit with more."""
        offloads = [each for each in self.techniques if each.startswith("offload ")]
        if technique.startswith("offload ") and offloads:
            return self.cannot(f"--{technique}, only --{offloads[0]}", "Give that, or leave --target to choose.")
        return self.cannot(f"--{technique}", "Leave it out, or leave --target to choose.")

    def admits(self, workload: Workload, configuration: Configuration) -> bool:
        return next(self.objections(workload, configuration), None) is None

    def require(self, workload: Workload, configuration: Configuration, plan: Plan | None = None) -> None:
        if problems := list(self.objections(workload, configuration, plan)):
            raise InputError.of(problems)

    def cannot(self, what: str, fix: str | None = None) -> Diagnostic:
        return Diagnostic(f"{self.title} cannot express {what}", fix)

    def fixed_order(self, workload: Workload, devices: int) -> FixedOrder:
        """The candidates of a search that gives each operator a device matrix of its own."""
        settings = workload.options.settings
        alignment = settings.slice_align_size if settings.slice_align else 1
        return FixedOrder(devices, repeat_left=settings.repeat_axis == "left", alignment=alignment)

    # What that costs

    def default_switches(self, workload: Workload) -> Switches:
        """The best safe setting of each switch that it has."""
        return Switches()

    def switches(self, workload: Workload) -> Switches:
        settings, chosen = workload.options.settings, dict(self.default_switches(workload))
        # Where a framework runs recipes, one type serves both to keep gradients and to add them up.
        sums_narrowly = self.layouts == "recipes" and not settings.gradient_fp32_sync
        if chosen["grad_dtype"] and workload.precision == "bf16-true":
            chosen["grad_dtype"] = "bfloat16"
        elif chosen["grad_dtype"] and sums_narrowly and workload.graph.dtype in ("bfloat16", "float16"):
            chosen["grad_dtype"] = workload.graph.dtype
        for name, default in chosen.items():
            if default is not None and getattr(settings, name) is not None:
                chosen[name] = getattr(settings, name)
        return Switches(**chosen)

    def habits(self, workload: Workload) -> Habits:
        """What follows from the precision and the switches."""
        switches, is_true = self.switches(workload), workload.precision == "bf16-true"
        gradient_bytes = WIDTHS[switches.grad_dtype or ("bfloat16" if is_true else "float32")]
        options = workload.options
        assert options.offload != "auto"
        has_layers = bool(workload.structure.mixers and workload.structure.layers)
        usual = Habits()
        return Habits(
            optimizer=options.optimizer,
            offload=options.offload,
            gradient_bytes=gradient_bytes,
            sync_bytes=gradient_bytes if workload.options.settings.gradient_fp32_sync else 1,
            master_bytes=0 if is_true else usual.master_bytes,
            optimizer_bytes=usual.optimizer_bytes / 2 if is_true else usual.optimizer_bytes,
            **timing(self.name, switches, workload.topology.device.platform, has_layers),
        )

    def memory_model(self, workload: Workload, habits: Habits, policy: Policy) -> CostModel:
        return MemoryModel(habits, policy)

    def stage_memory(self, workload: Workload, configuration: Configuration) -> Iterable[dict[str, int]] | None:
        """Each stage's bytes by kind at its peak, where those follow from a recipe and not from each operator.

        They then replace the figures of `memory_model`, which only prunes the search and so must not exceed them.
        The search stops reading at a stage that is too large.
        """
        return None

    def constraints(self, workload: Workload) -> list[CostModel]:
        """Models that bar some of the candidates' combinations."""
        return []

    def objective(self, workload: Workload) -> CostModel | None:
        """What the search minimises, where that is not time."""
        return None

    def padding(self, workload: Workload) -> dict[str, int]:
        """The size to which it pads an axis, by the axis's role."""
        return {}

    # How it is written out

    def write(self, workload: Workload, plan: Plan) -> str:
        """The text of the export, for a plan that it admits."""
        raise InputError(f"a plan for {self.title} has no export")

    def assumptions(self, habits: Habits, configuration: Configuration) -> list[str]:
        """What its costs assume, for the plan's notes."""
        recipe = configuration.recipe
        if habits.packs_experts and recipe and crosses(recipe.tp, recipe.cp, recipe.ep, recipe.etp):
            return [
                f"{self.title} puts each group of experts on consecutive ranks: it is timed so, but listed otherwise"
            ]
        return []

    def remarks(self, workload: Workload) -> list[str]:
        """What whoever launches the export must know."""
        return []

    def _beyond_recipes(
        self, workload: Workload, configuration: Configuration, plan: Plan | None
    ) -> Iterator[Diagnostic]:
        options, settings = workload.options, workload.options.settings
        if pinned := workload.first_pinned:
            yield self.cannot(f"the pin on operator {pinned!r}", "It runs recipes only: remove the strategy.")
        if options.mesh or options.search != "dp":
            given = "--mesh" if options.mesh else f"--search {options.search}"
            yield self.cannot(
                given, f"It runs recipes only: give one, such as --recipe dp={workload.topology.devices}."
            )
        if options.shards_by_rows:
            yield self.cannot("optimizer sharding by rows", "Give --zero in its place.")
        if settings.full_batch or settings.dataset_strategy:
            yield self.cannot("inputs that arrive in a given layout", "Leave full_batch and dataset_strategy out.")
        if not settings.all_to_all and workload.structure.experts.factors:
            yield self.cannot("experts without AllToAll", "Leave --set all_to_all out.")
        if not settings.all_to_all and configuration.context == "heads":
            yield self.cannot("context=heads without AllToAll", "Leave --set all_to_all out.")
        if not settings.gradient_fp32_sync and settings.grad_dtype == "float32":
            yield self.cannot("gradient_fp32_sync=false with float32 gradients", "Leave one of the two out.")
        if plan and not (configuration.recipe and configuration.zero is not None):
            yield self.cannot("a plan that is not a recipe", "Leave out --plan, and export searches its recipes.")
