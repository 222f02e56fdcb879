"""The recipes under which an engine can serve a model."""

from collections.abc import Iterator
from math import isqrt
from typing import NamedTuple

from autoshard_cli.errors import InputError
from autoshard_cli.factoring import divisors
from autoshard_cli.graph.architecture import Attention, Experts, GatedDeltaNet, LatentAttention, Layer, Mlp
from autoshard_cli.plan.options import Recipe
from autoshard_cli.serving.model import VOCABULARY_MULTIPLE, ServedModel
from autoshard_cli.serving.weights import checkpoint_format

SERVER_DEVICES = 8
_MOST_STAGES = 16  # that are searched
_WIDEST_STAGE = 512


class Stage(NamedTuple):
    """The layout of one stage of one replica. Its experts are spread over all of its devices."""

    tp: int
    attention_dp: int  # ranks that have requests of their own, and share the experts
    ep: int
    etp: int

    @property
    def devices(self) -> int:
        return self.tp * self.attention_dp

    @property
    def sends_tokens(self) -> bool:
        """Tokens go to their experts by an AllToAll. Inside a server, engines gather all tokens everywhere instead."""
        return self.attention_dp > 1 and self.etp == 1 and self.ep > SERVER_DEVICES

    def recipe(self, pp: int = 1, replicas: int = 1) -> Recipe:
        return Recipe(dp=replicas * self.attention_dp, tp=self.tp, pp=pp, ep=self.ep, etp=self.etp)


class ServingLayout(NamedTuple):
    stage: Stage
    pp: int
    replicas: int

    @property
    def recipe(self) -> Recipe:
        return self.stage.recipe(self.pp, self.replicas)


def layout_of(recipe: Recipe, model: ServedModel, devices: int) -> ServingLayout:
    """Engines never repeat experts inside a replica, so the part of `tp` that `ep` leaves cuts each expert."""
    if recipe.cp > 1 or recipe.fsdp:
        raise InputError(f"recipe {recipe}: cp and fsdp are for training", "Serving has dp, tp, pp, ep and etp.")
    if recipe.devices != devices:
        fix = f"Give --devices {recipe.devices}, or make dp * tp * pp equal {devices}: dp counts the replicas."
        raise InputError(f"recipe {recipe} takes {recipe.devices} devices, not {devices}", fix)
    ep, etp = recipe.ep, recipe.etp
    if ep * etp > 1 and not model.experts:
        raise InputError(f"recipe {recipe}: the model has no experts for ep and etp to cut")
    if model.experts and etp == 1 and recipe.tp % ep == 0:
        etp = recipe.tp // ep
    ranks, spare = divmod(ep * etp, recipe.tp) if model.experts else (1, 0)
    if spare or recipe.dp % ranks:
        raise InputError(f"recipe {recipe}: ep * etp must be a multiple of tp, and divide dp * tp")
    layout = ServingLayout(Stage(recipe.tp, ranks, ep, etp), recipe.pp, recipe.dp // ranks)
    if recipe.pp > len(model.architecture.layers):
        raise InputError(f"recipe {recipe}: pp is more than the {len(model.architecture.layers)} layers")
    if cause := next(_obstacles(layout.stage, model), None):
        raise InputError(f"recipe {recipe}: {cause}")
    return layout


def every_layout(model: ServedModel, devices: int) -> Iterator[ServingLayout]:
    """The simplest first. Experts are shared out whole or each is cut, never both."""
    for width in (each for each in divisors(devices) if each <= _WIDEST_STAGE):
        stages = [Stage(width, 1, 1, width if model.experts else 1)]
        if model.experts and width > 1:
            stages += [Stage(tp, width // tp, width, 1) for tp in reversed(divisors(width))]
        for stage in stages:
            if next(_obstacles(stage, model), None) is None:
                for pp in divisors(devices // width):
                    if pp <= min(_MOST_STAGES, len(model.architecture.layers)):
                        yield ServingLayout(stage, pp, devices // width // pp)


def _obstacles(stage: Stage, model: ServedModel) -> Iterator[str]:
    vocab = model.architecture.vocab
    sizes = [each for kind in model.kinds for each in _cut_sizes(kind, _scale_block(model))]
    for degree, subject, size in [*sizes, ("tp", "the padded vocabulary", vocab + -vocab % VOCABULARY_MULTIPLE)]:
        if size % getattr(stage, degree):
            yield f"{degree}={getattr(stage, degree)} does not divide {subject} ({size})"
    for mixer in (kind.mixer for kind in model.kinds):
        if isinstance(mixer, Attention) and mixer.kv_heads % stage.tp and stage.tp % mixer.kv_heads:
            yield f"tp={stage.tp} neither divides the key-value heads ({mixer.kv_heads}) nor is a multiple of them"


def _scale_block(model: ServedModel) -> int:
    """The features that share a scale in the checkpoint, which a cut may not part."""
    stored = model.architecture.quantization
    if not stored or not stored.group_size or model.format != checkpoint_format(model.architecture):
        return 1
    if model.format == "fp8":
        return isqrt(stored.group_size)
    return stored.group_size if model.format.startswith("int") else 1


def _cut_sizes(kind: Layer, block: int) -> Iterator[tuple[str, str, int]]:
    """Each degree, with what it must divide."""

    def width(degree: str, subject: str, mlp: Mlp) -> tuple[str, str, int]:
        if block > 1 and mlp.width % block == 0:
            return degree, f"the blocks of {block} quantised features in {subject}", mlp.width // block
        return degree, f"the width of {subject}", mlp.width

    if isinstance(kind.mixer, Attention | LatentAttention):
        yield "tp", "the heads", kind.mixer.heads
    elif kind.mixer:
        groups = kind.mixer.key_heads if isinstance(kind.mixer, GatedDeltaNet) else kind.mixer.groups
        yield "tp", "the groups of a recurrent layer's heads", groups
    if isinstance(kind.mlp, Experts):
        yield "ep", "the number of experts", kind.mlp.count
        yield width("etp", "an expert", kind.mlp.expert)
        if kind.mlp.shared:
            yield width("tp", "the shared expert", kind.mlp.shared)
    elif kind.mlp:
        yield width("tp", "an MLP", kind.mlp)
