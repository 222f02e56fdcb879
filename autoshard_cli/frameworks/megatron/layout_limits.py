"""Which recipes and settings Megatron-LM 0.20 and Transformer Engine accept for a model."""

from collections.abc import Iterator

from autoshard_cli.frameworks.megatron.cluster import Cluster
from autoshard_cli.frameworks.megatron.stack import MegatronModel
from autoshard_cli.plan.options import ContextMethod, Recipe
from autoshard_cli.plan.schema import Configuration

_FP8_ALIGNMENT = 16  # of both sides of an 8-bit product's weight


def recipe_needs(stack: MegatronModel, recipe: Recipe) -> Iterator[str]:
    """What Megatron-LM needs and the recipe lacks. Each follows "Megatron-LM needs"."""
    tp, cp, experts = recipe.tp, recipe.cp, stack.experts
    for divisor, named, size, what in _divisions(stack, recipe):
        if size % divisor:
            yield f"{named} to divide {what.format(size)}"
    if stack.kv_heads % tp and tp % stack.kv_heads:
        yield f"tp={tp} to divide the {stack.kv_heads} key-value heads, or be a multiple of them"
    if recipe.pp > len(stack.model.layers):
        yield f"pp={recipe.pp} to be at most the {len(stack.model.layers)} layers"
    if not experts and recipe.ep * recipe.etp > 1:
        yield "a model with experts for ep and etp"
    if experts and tp > 1 and not recipe.sp:
        yield "sequence parallelism where a model with experts has tp"
    if experts and stack.has_biases and recipe.etp > 1:
        yield "etp=1 for experts with biases"
    if stack.mamba and (stack.mamba.groups // tp) % cp and cp % max(stack.mamba.groups // tp, 1):
        yield f"tp={tp} * cp={cp} to divide Mamba-2's {stack.mamba.groups} groups, or be a multiple of them"


def _divisions(stack: MegatronModel, recipe: Recipe) -> Iterator[tuple[int, str, int, str]]:
    tp, cp = recipe.tp, recipe.cp
    by_tp, by_both = (tp, f"tp={tp}"), (tp * cp, f"tp={tp} * cp={cp}")
    yield *by_tp, stack.heads, "the {} attention heads"
    if stack.attention:
        heads = stack.heads * (2 if stack.attention.output_gate else 1) + 2 * stack.kv_heads
        yield *by_tp, heads * stack.attention.head_dim, "the width of queries, keys and values, {}"
    if stack.dense:
        yield *by_tp, stack.dense.width, "the MLP's width of {}"
    if cp > 1:
        yield 2 * cp, f"2 * cp={cp}", stack.seq, "the sequence of {}"
    if recipe.sp:
        yield *by_both, stack.seq, "the sequence of {}"
    if experts := stack.experts:
        yield recipe.ep, f"ep={recipe.ep}", experts.count, "the {} experts"
        yield recipe.etp, f"etp={recipe.etp}", experts.expert.width, "an expert's width of {}"
        yield recipe.ep * recipe.etp, f"ep={recipe.ep} * etp={recipe.etp}", recipe.dp * tp * cp, "a stage's {} devices"
        if experts.shared:
            yield *by_tp, experts.shared.width, "the shared expert's width of {}"
    if stack.delta_net:
        yield *by_both, stack.delta_net.key_heads, "gated DeltaNet's {} key heads"
    if stack.mamba:
        yield *by_both, stack.mamba.heads, "Mamba-2's {} heads"
        yield *by_tp, stack.mamba.groups, "Mamba-2's {} groups"
    if recipe.fsdp:
        yield recipe.fsdp, f"fsdp={recipe.fsdp}", recipe.dp * cp, "the {} replicas"
        if experts:
            mirrors = max(recipe.dp * cp // recipe.fsdp, 1)
            replicas = recipe.dp * tp * cp // (recipe.ep * recipe.etp)
            yield mirrors, f"the {mirrors} mirrors of fsdp={recipe.fsdp}", replicas, "an expert's {} replicas"


def configuration_needs(stack: MegatronModel, configuration: Configuration) -> Iterator[str]:
    """The same for the settings beside the recipe. Those that are still open lack nothing."""
    recipe, zero, interleave = configuration.recipe or Recipe(), configuration.zero, configuration.interleave
    stages = max(recipe.pp, configuration.stages)
    if zero in (2, 3) and stages > 1:
        yield f"pp=1 for ZeRO {zero}, which is Megatron-FSDP"
    if configuration.precision in (None, "bf16-true"):
        yield "float32 master weights: --precision bf16-mixed, fp16-mixed, fp8-mixed or fp32"
    if configuration.precision == "fp8-mixed":
        yield from _fp8_needs(stack, recipe)
    if interleave > 1 and configuration.microbatches > 1 and configuration.microbatches % stages:
        yield f"pp={stages} to divide the {configuration.microbatches} microbatches of an interleaved pipeline"
    if configuration.context and (need := _context_need(stack, recipe, configuration.context)):
        yield need
    yield from _switch_needs(stack, recipe, configuration)


def cluster_needs(stack: MegatronModel, configuration: Configuration, cluster: Cluster) -> Iterator[str]:
    recipe = configuration.recipe or Recipe()
    if configuration.switches.tp_overlap and not cluster.is_within_a_node(recipe.tp):
        yield f"tp={recipe.tp} to lie within a node of {cluster.node} devices, or --set tp_overlap=false"
    if recipe.cp > 1 and not (cluster.fuses_attention and stack.fused_attention):
        yield f"fused attention for cp={recipe.cp}, and so 16-bit numbers on Ampere or later"
    if stack.experts and cluster.is_before_ampere:
        yield "Ampere or later for the experts' grouped products"


def _context_need(stack: MegatronModel, recipe: Recipe, method: ContextMethod) -> str | None:
    if method == "heads":
        if stack.kv_heads % (recipe.tp * recipe.cp):
            return (
                f"tp={recipe.tp} * cp={recipe.cp} to divide the {stack.kv_heads} key-value heads, to move cp onto them"
            )
    elif stack.windows or (stack.attention and stack.attention.sinks):
        return "cp on the heads for attention with a window or sinks: its ring has neither"
    return None


def _fp8_needs(stack: MegatronModel, recipe: Recipe) -> Iterator[str]:
    widths = {"the hidden size": stack.model.hidden}
    if stack.attention:
        widths["a device's heads"] = stack.heads * stack.attention.head_dim // recipe.tp
    if stack.dense:
        widths["a device's part of the MLP"] = stack.dense.width // recipe.tp
    if stack.experts:
        widths["a device's part of an expert"] = stack.experts.expert.width // recipe.etp
    for name, width in widths.items():
        if width % _FP8_ALIGNMENT:
            yield f"{name}, {width} wide, to be a multiple of {_FP8_ALIGNMENT} for 8-bit products"


def _switch_needs(stack: MegatronModel, recipe: Recipe, configuration: Configuration) -> Iterator[str]:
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
        if stack.is_hybrid or len(stack.model.prediction_layers) > 1:
            yield "ep_overlap=false for a hybrid model, or one with several prediction layers"
