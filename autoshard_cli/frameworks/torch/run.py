"""A configuration as the native runtime runs it. The export writes these values, and the memory model reads them."""

from functools import lru_cache
from typing import NamedTuple

from autoshard_cli.frameworks.base import Workload
from autoshard_cli.graph.model import Graph
from autoshard_cli.graph.structure import structure_of
from autoshard_cli.plan.options import Recipe
from autoshard_cli.plan.schema import Configuration


class RunSettings(NamedTuple):
    recipe: Recipe
    zero: int
    microbatch: int
    microbatches: int
    sequence: int
    chunks: tuple[int, ...]  # layers in each
    recomputed_layers: int  # of each chunk
    compute_dtype: str
    weight_dtype: str
    gradient_dtype: str
    fused_loss: bool
    compile: bool
    optimizer: str = "adamw"
    layers_path: str = "model.layers"
    also_recomputed: tuple[str, ...] = ()  # layers of other lists, such as a vision tower's or an encoder's
    offload: bool = False  # of the parameters, with their gradients and state

    @classmethod
    def of(cls, workload: Workload, configuration: Configuration) -> "RunSettings":
        recipe, switches = configuration.recipe, configuration.switches
        assert recipe is not None
        batch, sequence = workload.graph.tensors["input_ids"].shape
        compute_dtype = workload.graph.dtype
        has_master = workload.training and workload.precision != "bf16-true"
        weight_dtype = "float32" if has_master else compute_dtype
        path, paths = _layers_of(workload.graph)
        chunks, others = tuple(configuration.layers), tuple[str, ...]()
        recomputed = configuration.recomputed_layers if configuration.recompute == "full" else 0
        if recipe.pp == 1:
            others = tuple(each for each in paths[:recomputed] if not each.startswith(f"{path}."))
            chunks, recomputed = (sum(each.startswith(f"{path}.") for each in paths),), recomputed - len(others)
        return cls(
            recipe=recipe,
            zero=configuration.zero or 0,
            microbatch=batch // (recipe.dp * configuration.microbatches),
            microbatches=configuration.microbatches,
            sequence=sequence,
            chunks=chunks,
            recomputed_layers=recomputed,
            layers_path=path,
            also_recomputed=others,
            compute_dtype=compute_dtype,
            weight_dtype=weight_dtype,
            gradient_dtype=switches.grad_dtype or weight_dtype,
            fused_loss=bool(switches.fused_loss),
            compile=bool(switches.compile),
            optimizer=workload.options.optimizer,
            offload=workload.options.offload == "parameters",
        )

    @property
    def sequence_parallel(self) -> bool:
        return self.recipe.tp > 1 and bool(self.recipe.sp)

    @property
    def has_own_loss(self) -> bool:
        """Or else it is transformers' own, over whole logits."""
        return self.recipe.tp * self.recipe.cp > 1 or self.fused_loss

    @property
    def shards(self) -> int:
        if self.zero == 0:
            return 1
        return self.recipe.fsdp or self.recipe.dp * self.recipe.cp

    @property
    def expert_shards(self) -> int:
        if self.zero == 0:
            return 1
        return self.recipe.expert_fsdp or self.recipe.dp * self.recipe.cp * self.recipe.tp // self.recipe.ep


@lru_cache(maxsize=8)
def _layers_of(graph: Graph) -> tuple[str, list[str]]:
    """The module that lists the model's last layers, and the paths of all its layers."""
    paths = [layer.path for layer in structure_of(graph).layers]
    return paths[-1].rpartition(".")[0], paths
