"""Which recipes and settings Megatron-LM 0.20 and Transformer Engine accept for a model."""

from collections.abc import Iterator

from autoshard_cli.frameworks.megatron.cluster import Cluster
from autoshard_cli.frameworks.megatron.model import MegatronModel
from autoshard_cli.plan.options import ContextMethod, Recipe
from autoshard_cli.plan.schema import Configuration

_FP8_ALIGNMENT = 16  # of both sides of an 8-bit product's weight


def recipe_needs(megatron: MegatronModel, recipe: Recipe) -> Iterator[str]:
    """What Megatron-LM needs and the recipe lacks. Each follows "Megatron-LM needs"."""
    tp, cp, experts = recipe.tp, recipe.cp, megatron.experts
    for divisor, named, size, what in _divisions(megatron, recipe):
        if size % divisor:
            yield f"{named} to divide {what.format(size)}"
    if megatron.kv_heads % tp and tp % megatron.kv_heads:
        yield f"tp={tp} to divide the {megatron.kv_heads} key-value heads, or be a multiple of them"
    if recipe.pp > len(megatron.model.layers):
        yield f"pp={recipe.pp} to be at most the {len(megatron.model.layers)} layers"
    if not experts and recipe.ep * recipe.etp > 1:
        yield "a model with experts for ep and etp"
    if experts and tp > 1 and not recipe.sp:
        yield "sequence parallelism where a model with experts has tp"
    if experts and megatron.has_biases and recipe.etp > 1:
        yield "etp=1 for experts with biases"
    if megatron.mamba and (megatron.mamba.groups // tp) % cp and cp % max(megatron.mamba.groups // tp, 1):
        yield f"tp={tp} * cp={cp} to divide Mamba-2's {megatron.mamba.groups} groups, or be a multiple of them"


def _divisions(megatron: MegatronModel, recipe: Recipe) -> Iterator[tuple[int, str, int, str]]:
    tp, cp = recipe.tp, recipe.cp
    by_tp, by_both = (tp, f"tp={tp}"), (tp * cp, f"tp={tp} * cp={cp}")
    yield *by_tp, megatron.heads, "the {} attention heads"
    if megatron.attention:
        heads = megatron.heads * (2 if megatron.attention.output_gate else 1) + 2 * megatron.kv_heads
        yield *by_tp, heads * megatron.attention.head_dim, "the width of queries, keys and values, {}"
    if megatron.dense:
        yield *by_tp, megatron.dense.width, "the MLP's width of {}"
    if cp > 1:
        yield 2 * cp, f"2 * cp={cp}", megatron.seq, "the sequence of {}"
    if recipe.sp:
        yield *by_both, megatron.seq, "the sequence of {}"
    if experts := megatron.experts:
        yield recipe.ep, f"ep={recipe.ep}", experts.count, "the {} experts"
        yield recipe.etp, f"etp={recipe.etp}", experts.expert.width, "an expert's width of {}"
        yield recipe.ep * recipe.etp, f"ep={recipe.ep} * etp={recipe.etp}", recipe.dp * tp * cp, "a stage's {} devices"
        if experts.shared:
            yield *by_tp, experts.shared.width, "the shared expert's width of {}"
    if megatron.delta_net:
        yield *by_both, megatron.delta_net.key_heads, "gated DeltaNet's {} key heads"
    if megatron.mamba:
        yield *by_both, megatron.mamba.heads, "Mamba-2's {} heads"
        yield *by_tp, megatron.mamba.groups, "Mamba-2's {} groups"
    if recipe.fsdp:
        yield recipe.fsdp, f"fsdp={recipe.fsdp}", recipe.dp * cp, "the {} replicas"
        if experts:
            mirrors = max(recipe.dp * cp // recipe.fsdp, 1)
            replicas = recipe.dp * tp * cp // (recipe.ep * recipe.etp)
            yield mirrors, f"the {mirrors} mirrors of fsdp={recipe.fsdp}", replicas, "an expert's {} replicas"


def configuration_needs(megatron: MegatronModel, configuration: Configuration) -> Iterator[str]:
    """The same for the settings beside the recipe. Those that are still open lack nothing."""
    recipe, zero, interleave = configuration.recipe or Recipe(), configuration.zero, configuration.interleave
    stages = max(recipe.pp, configuration.stages)
    if zero in (2, 3) and stages > 1:
        yield f"pp=1 for ZeRO {zero}, which is Megatron-FSDP"
    if configuration.precision in (None, "bf16-true"):
        yield "float32 master weights: --precision bf16-mixed, fp16-mixed, fp8-mixed or fp32"
    if configuration.precision == "fp8-mixed":
        yield from _fp8_needs(megatron, recipe)
    if interleave > 1 and configuration.microbatches > 1 and configuration.microbatches % stages:
        yield f"pp={stages} to divide the {configuration.microbatches} microbatches of an interleaved pipeline"
    if configuration.context and (need := _context_need(megatron, recipe, configuration.context)):
        yield need
    yield from _switch_needs(megatron, recipe, configuration)


def cluster_needs(megatron: MegatronModel, configuration: Configuration, cluster: Cluster) -> Iterator[str]:
    recipe = configuration.recipe or Recipe()
    if configuration.switches.tp_overlap and not cluster.is_within_a_node(recipe.tp):
        yield f"tp={recipe.tp} to lie within a node of {cluster.node} devices, or --set tp_overlap=false"
    if recipe.cp > 1 and not (cluster.fuses_attention and megatron.fused_attention):
        yield f"fused attention for cp={recipe.cp}, and so 16-bit numbers on Ampere or later"
    if megatron.experts and cluster.is_before_ampere:
        yield "Ampere or later for the experts' grouped products"


def _context_need(megatron: MegatronModel, recipe: Recipe, method: ContextMethod) -> str | None:
    if method == "heads":
        if (heads := megatron.kv_heads) % (recipe.tp * recipe.cp):
            return f"tp={recipe.tp} * cp={recipe.cp} to divide the {heads} key-value heads, to move cp onto them"
    elif megatron.windows or (megatron.attention and megatron.attention.sinks):
        return "cp on the heads for attention with a window or sinks: its ring has neither"
    return None


def _fp8_needs(megatron: MegatronModel, recipe: Recipe) -> Iterator[str]:
    widths = {"the hidden size": megatron.model.hidden}
    if megatron.attention:
        widths["a device's heads"] = megatron.heads * megatron.attention.head_dim // recipe.tp
    if megatron.dense:
        widths["a device's part of the MLP"] = megatron.dense.width // recipe.tp
    if megatron.experts:
        widths["a device's part of an expert"] = megatron.experts.expert.width // recipe.etp
    for name, width in widths.items():
        if width % _FP8_ALIGNMENT:
            yield f"{name}, {width} wide, to be a multiple of {_FP8_ALIGNMENT} for 8-bit products"


def _switch_needs(megatron: MegatronModel, recipe: Recipe, configuration: Configuration) -> Iterator[str]:
    switches, precision = configuration.switches, configuration.precision
    narrow = {"fp32": "float32", "fp16-mixed": "float16"}.get(precision or "", "bfloat16")
    if switches.grad_dtype not in (None, "float32", narrow):
        yield f"grad_dtype={' or '.join(dict.fromkeys(['float32', narrow]))} under {precision}"
    if switches.tp_overlap and recipe.tp > 1 and not recipe.sp:
        yield "sequence parallelism for tp_overlap"
    if switches.ep_overlap and recipe.ep > 1:
        if recipe.pp > 1 and configuration.layers and configuration.interleave == 1:
            yield "an interleaved pipeline, or none, for ep_overlap"
        if configuration.recompute == "full":
            yield "ep_overlap=false under full recomputation"
        if precision == "fp32":
            yield "16-bit numbers for ep_overlap"
        if megatron.is_hybrid or len(megatron.model.prediction_layers) > 1:
            yield "ep_overlap=false for a hybrid model, or one with several prediction layers"
