"""A model as Megatron-LM describes one: each kind of part once, and patterns that say which layers have it."""

from functools import cached_property
from typing import TypeVar

from msgspec import Struct

from autoshard_cli.graph.architecture import (
    Architecture,
    Attention,
    Experts,
    GatedDeltaNet,
    LatentAttention,
    Layer,
    Mamba2,
    Mlp,
    Rope,
)

Part = TypeVar("Part")


class MegatronModel(Struct, frozen=True, eq=False, dict=True):
    model: Architecture
    seq: int
    fused_attention: bool = True  # a graph may spell out the scores instead

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.model.layers + self.model.prediction_layers

    def every(self, kind: type[Part]) -> list[Part]:
        return [part for layer in self.layers for part in (layer.mixer, layer.mlp) if isinstance(part, kind)]

    def _first(self, kind: type[Part]) -> Part | None:
        return next(iter(self.every(kind)), None)

    @cached_property
    def attention(self) -> Attention | None:
        return self._first(Attention)

    @cached_property
    def latent(self) -> LatentAttention | None:
        return self._first(LatentAttention)

    @cached_property
    def delta_net(self) -> GatedDeltaNet | None:
        return self._first(GatedDeltaNet)

    @cached_property
    def mamba(self) -> Mamba2 | None:
        return self._first(Mamba2)

    @cached_property
    def dense(self) -> Mlp | None:
        return self._first(Mlp)

    @cached_property
    def experts(self) -> Experts | None:
        return self._first(Experts)

    @cached_property
    def mlps(self) -> list[Mlp]:
        """The dense MLP, a routed expert and the shared one, where the model has them."""
        routed = (self.experts.expert, self.experts.shared) if self.experts else ()
        return [mlp for mlp in (self.dense, *routed) if mlp]

    @cached_property
    def ropes(self) -> list[Rope]:
        latent = [each.rope for each in self.every(LatentAttention)]
        return latent + [each.rope for each in self.every(Attention) if each.rope]

    @cached_property
    def windows(self) -> set[int]:
        return {each.window for each in self.every(Attention) if each.window}

    @property
    def heads(self) -> int:
        mixer = self.attention or self.latent
        return mixer.heads if mixer else 1

    @property
    def kv_heads(self) -> int:
        return self.attention.kv_heads if self.attention else self.heads

    @property
    def has_biases(self) -> bool:
        return any(mlp.bias for mlp in self.mlps)

    @cached_property
    def is_hybrid(self) -> bool:
        """Its layers are a mixer or an MLP, not both, and pretrain_hybrid.py trains it."""
        return bool(self.mamba) or any(layer.mixer is None or layer.mlp is None for layer in self.layers)
