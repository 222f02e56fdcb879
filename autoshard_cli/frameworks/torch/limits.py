"""What the native runtime cannot do with a model. Each reason follows "PyTorch cannot express"."""

from collections.abc import Iterator
from functools import lru_cache
from math import gcd

from autoshard_cli.frameworks.torch import pipelining
from autoshard_cli.frameworks.torch.eager import is_unfused
from autoshard_cli.frameworks.torch.units import BLOCK, cut_of
from autoshard_cli.graph.architecture import Architecture, Attention, Experts, LatentAttention, Mlp
from autoshard_cli.graph.model import Graph
from autoshard_cli.plan.options import Recipe
from autoshard_cli.plan.schema import Configuration


def is_causal(model: Architecture) -> bool:
    return model.head == "language" and all(getattr(layer.mixer, "causal", True) for layer in model.layers)


@lru_cache(maxsize=8)
def limits_of(graph: Graph) -> "Limits":
    return Limits(graph)


class Limits:
    def __init__(self, graph: Graph) -> None:
        self.model = model = graph.architecture
        self.balances_load = bool((graph.config or {}).get("output_router_logits"))
        layers = set(model.layers) if model else set()
        self.mixers = model.distinct_mixers() if model else set()
        self.experts = [layer.mlp for layer in layers if isinstance(layer.mlp, Experts)]
        self.mlps = [layer.mlp for layer in layers if isinstance(layer.mlp, Mlp)]
        self.mlps += [each.shared for each in self.experts if each.shared]
        self.kv_heads = gcd(*(getattr(each, "kv_heads", getattr(each, "heads", 0)) for each in self.mixers))
        quantised = [name for name, each in graph.parameters.items() if each.stored_bytes]
        self.quantised_columns = {(graph.tensors[name].shape[-1], cut_of(name) == 1) for name in quantised}
        self.is_quantisable = not any(".experts." in name for name in quantised)
        self.is_quantisable &= not (quantised and model and model.names.transposed_linears)
        self.unusual = self._unusual()
        self.uncut = {"tp": self._against_tp(), "cp": self._against_cp(), "pp": self.unusual, "ep": self._against_ep()}

    def of_recipe(self, recipe: Recipe) -> Iterator[str]:
        for name, obstacle in self.uncut.items():
            if obstacle and getattr(recipe, name) > 1:
                yield f"{name}={getattr(recipe, name)} {obstacle}"
                return
        if self.kv_heads % (recipe.tp * recipe.cp):
            yield f"tp * cp = {recipe.tp * recipe.cp}, which does not divide the {self.kv_heads} key-value heads"
        if self.model and self.model.vocab % recipe.tp:
            yield f"tp={recipe.tp}, which does not divide the vocabulary of {self.model.vocab}"
        if any(columns % (BLOCK * (recipe.tp if is_cut else 1)) for columns, is_cut in self.quantised_columns):
            yield f"a quantised weight whose rows, on one device, are not whole blocks of {BLOCK}"
        if self.experts and recipe.tp > 1 and not recipe.sp:
            yield "sp=0 with experts, which take each token once"

    def of_schedule(self, configuration: Configuration) -> Iterator[str]:
        if configuration.recompute == "selective":
            yield "selective recomputation: it recomputes whole layers"
        if not self.is_quantisable:
            yield "quantised weights that are not those of plain linear modules"
        if configuration.context == "ring":
            yield "context=ring: it moves onto the heads"
        if self.unusual and configuration.switches.fused_loss:
            yield f"a fused loss {self.unusual}"
        if configuration.stages == 1:
            return
        if self.unusual:
            yield f"a pipeline {self.unusual}"
        if self.balances_load:
            yield "a pipeline with output_router_logits, whose loss needs every layer's router"
        yield from pipelining.of_stages(configuration)

    def _unusual(self) -> str | None:
        """Only a plain decoder's sequence, loss and layers are cut."""
        if self.model is None:
            return "for a model that is not of a built-in family"
        if self.model.vision:
            return "for a model with a vision tower"
        return None if is_causal(self.model) else "for a model that does not predict the next token"

    def _against_sequences(self) -> str | None:
        if not all(isinstance(each, Attention | LatentAttention) for each in self.mixers):
            return self.unusual or "for layers that scan the sequence"
        return self.unusual or self._against_ep()

    def _against_tp(self) -> str | None:
        attentions = [each for each in self.mixers if isinstance(each, Attention)]
        if any(each.fused_qkv == "stacked" for each in attentions) or any(each.fused for each in self.mlps):
            return "for weights that hold several projections one after another"
        if any(each.qk_norm == "projection" for each in attentions):
            return "with a norm over all heads"
        return self._against_sequences()

    def _against_cp(self) -> str | None:
        if self.model and any(is_unfused(self.model, each) for each in self.mixers):
            return "for attention with sinks or a cap, which has no fused kernel"
        return self._against_sequences()

    def _against_ep(self) -> str | None:
        if self.model is None:
            return self.unusual
        if any(each.router.scales_input for each in self.experts):
            return "for Llama 4, whose experts each run on every token"
        return None
