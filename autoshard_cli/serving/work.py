"""What one device does and holds for each part of a model, read off the recipe's layout of the decode graph.

A size is for one token, so that any mix of prompts and decoding can be costed from the one graph.
"""

from collections import Counter
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from autoshard_cli.cost.model import forward_bytes, forward_group
from autoshard_cli.cost.profile import profile_of
from autoshard_cli.graph.architecture import Attention, Experts, LatentAttention
from autoshard_cli.graph.model import Op
from autoshard_cli.graph.structure import structure_of
from autoshard_cli.ops.dtypes import WIDTHS
from autoshard_cli.ops.registry import Family
from autoshard_cli.serving.layouts import Stage
from autoshard_cli.serving.model import ServedModel
from autoshard_cli.sharding.candidates import Candidates
from autoshard_cli.sharding.collectives import forward_steps
from autoshard_cli.sharding.moves import steps
from autoshard_cli.sharding.recipe import Degree, RecipeLayout
from autoshard_cli.sharding.site import Use

_REARRANGING = (Family.SHAPE, Family.RESHAPE, Family.TILE)  # the next kernel reads by strides instead


class Product(NamedTuple):
    columns: float
    depth: float
    width: float | None  # of a quantised weight
    experts: float = 0  # on this device, if it is grouped over them


class Collective(NamedTuple):
    kind: str
    axes: int  # of the stage's device matrix, as a mask
    bytes: float
    routed: bool = False  # it carries the tokens of every data-parallel rank


class Lookback(NamedTuple):
    """Attention over a cache."""

    heads: float
    key_bytes: float  # of the cache, for each token
    key_flops: float  # in decode
    head_dim: float  # in prefill
    window: int | None
    chunk: int | None


class PartWork(Struct):
    products: dict[object, Product] = field(default_factory=dict)  # those of one input are one kernel
    small_kernels: int = 0
    moved_bytes: float = 0.0  # by those
    routed_bytes: float = 0.0  # the same among the experts, for each row
    lookback: Lookback | None = None
    state_bytes: float = 0.0  # of a recurrent layer, for each request
    state_flops: float = 0.0
    experts: Experts | None = None
    collectives: Counter[Collective] = field(default_factory=Counter)
    weight_bytes: float = 0.0
    cache_bytes: float = 0.0  # for each request
    working_bytes: float = 0.0  # the most that a kernel reads and writes


class StageWork:
    def __init__(self, model: ServedModel, stage: Stage) -> None:
        self.model, self.stage = model, stage
        graph, cost_graph = model.graph, model.cost_graph
        recipe = stage.recipe().model_copy(update={"sp": 0})
        self.layout = RecipeLayout.of(recipe, None, structure_of(graph).head_groups)
        self.parts = [PartWork() for _ in range(model.head + 1)]
        self.tied_bytes = 0.0  # of the embedding, which a last stage holds again
        self._tokens = model.batch // stage.attention_dp  # of the graph, on one rank
        for part, kind in zip(self.parts[1:], model.kinds, strict=False):
            part.experts = kind.mlp if isinstance(kind.mlp, Experts) else None
        self.parts[0].weight_bytes = model.idle_bytes / stage.tp
        fused = profile_of(graph, cost_graph.analysis.sites).chained
        for (at, _), use in cost_graph.uses.items():
            self._add_move(self.parts[model.parts[at]], use)
        for name, use in cost_graph.fan_uses.items():
            self._add_move(self.parts[model.parts[graph.producers[name][0]]], use)
        for at in cost_graph.operator_variables:
            chosen = self.layout.candidates(cost_graph.analysis.sites[at], 1)
            self._add_held(at, chosen)
            self._add_exchanges(self.parts[model.parts[at]], chosen)
            if not (chosen.site.rule.view or chosen.site.family in _REARRANGING or chosen.site in fused):
                self._add_kernel(at, chosen)
        for part in self.parts:
            self._add_routing(part)
        vocab = graph.tensors[graph.outputs[0]].shape[-1]
        self.parts[-1].collectives[Collective("AllGather", self._axes(Degree.TP), vocab * WIDTHS[model.dtype])] += 1

    def _axes(self, *degrees: Degree) -> int:
        return sum(1 << at for at, axis in enumerate(self.layout.axes) if axis.dense in degrees)

    def _add_held(self, at: int, chosen: Candidates) -> None:
        model, graph = self.model, self.model.graph
        part = self.parts[model.parts[at]]
        for name, size in zip(graph.ops[at].inputs, chosen.slice_bytes[:, 0].tolist(), strict=False):
            if name in model.cache.states:
                part.cache_bytes += size / self._tokens
            elif name in graph.parameters and graph.consumers[name][0][0] == at:
                part.weight_bytes += size * model.widths.get(name, WIDTHS[model.dtype]) / WIDTHS[model.dtype]
            elif name in graph.parameters:
                self.tied_bytes += size

    def _add_move(self, part: PartWork, use: Use) -> None:
        if use.source is None or None not in (use.source.expert, use.target.expert):
            return
        ends = (use.source, use.source_port), (use.target, use.target_port)
        source, target = (self.layout.candidates(site, 1).placement(0).layout(site.rule, port) for site, port in ends)
        whole = use.target.port_bytes(1)[use.target_port]
        for move in steps(source, target) if source != target else ():
            if move.axes and not use.source.rule.routes_tokens:
                part.collectives[Collective(move.kind, move.axes, whole / move.pieces / self._tokens)] += 1

    def _add_exchanges(self, part: PartWork, chosen: Candidates) -> None:
        site, (family,) = chosen.site, chosen.families
        for step in forward_steps(site, family.finish) if site.expert is None else ():
            if (axes := int(forward_group(site, family, step)[0])) and step.kind != "RealDiv":
                size = float(forward_bytes(site, 1, family, step)[0])
                part.collectives[Collective(step.kind, axes, size / self._tokens)] += 1

    def _add_routing(self, part: PartWork) -> None:
        """The graph moves the experts' slots. Engines add up a token's experts first, so only an AllToAll does that."""
        if not part.experts:
            return
        stage, everywhere = self.stage, self._axes(Degree.DP, Degree.TP)
        token = (part.experts.latent or self.model.architecture.hidden) * WIDTHS[self.model.dtype]
        if stage.sends_tokens:
            part.collectives[Collective("AllToAll", everywhere, token * part.experts.top_k / stage.tp)] += 2
            part.collectives[Collective("AllGather", self._axes(Degree.TP), token)] += 1
            return
        for kind in ("AllGather", "ReduceScatter"):
            part.collectives[Collective(kind, self._axes(Degree.DP), token * stage.attention_dp, routed=True)] += 1
        if not part.experts.shared or part.experts.latent:  # else the shared expert's sum takes this one along
            part.collectives[Collective("AllReduce", self._axes(Degree.TP), token)] += 1

    def _add_kernel(self, at: int, chosen: Candidates) -> None:
        model, site = self.model, chosen.site
        op, part = model.graph.ops[at], self.parts[model.parts[at]]
        ports = dict(zip(op.inputs + op.outputs, chosen.slice_bytes[:, 0].tolist(), strict=True))
        states, weights = {*model.cache.states, *model.cache.states.values()}, model.cost_graph.analysis.weights
        moved = sum(size for name, size in ports.items() if name not in states and name not in weights)
        if site.expert is None:
            moved /= self._tokens
            part.working_bytes = max(part.working_bytes, moved)
        elif part.experts:
            # The graph has a slot at every expert for every token. A row is a slot that is filled.
            slots = [size for dims, size in zip(site.ports, ports.values(), strict=False) if (site.expert,) in dims]
            count = prod(float(chosen.local_sizes[f, 0]) for f in (site.expert, site.batch) if f is not None)
            moved = (sum(slots) if site.rule.routes_tokens else moved) / count
            rows = part.experts.top_k * self.stage.attention_dp / self.stage.ep
            part.working_bytes = max(part.working_bytes, moved * rows)
        held = sum(size for name, size in ports.items() if name in model.cache.states) / self._tokens
        if site.rule.work and site.rule.work.unit == "matmul":
            self._add_product(part, op, chosen)
        elif site.family is Family.ATTENTION:
            self._add_lookback(part, at, chosen, held)
        elif site.family is Family.ARITHMETIC and any(site.weights):
            return  # a bias is added as its product ends
        elif site.expert is None:
            part.small_kernels += not self._joins_a_norm(op)
            part.moved_bytes += moved
            part.state_bytes += held
            if work := site.rule.work:
                part.state_flops += work.flops * chosen.local_sizes[list(work.factors), 0].prod() / self._tokens
        else:
            part.small_kernels += 1
            part.routed_bytes += moved

    def _joins_a_norm(self, op: Op) -> bool:
        """A sum with the residual is part of the kernel of the norm that follows."""
        graph = self.model.graph
        readers = [graph.ops[at].definition.family for at, _ in graph.consumers[op.outputs[0]]]
        return op.definition.family is Family.ARITHMETIC and Family.NORM in readers

    def _add_product(self, part: PartWork, op: Op, chosen: Candidates) -> None:
        site, sizes = chosen.site, chosen.local_sizes[:, 0]
        given, weight = ({f for dim in dims for f in dim} for dims in site.rule.inputs[:2])
        columns, depth = (
            float(prod(sizes[f] for f in each - {site.expert})) for each in (weight - given, weight & given)
        )
        experts = 0.0 if site.expert is None else float(sizes[site.expert])
        product = Product(columns, depth, self.model.widths.get(op.inputs[1]), experts)
        key = op.inputs[0], product.width
        joined = part.products[key].columns if key in part.products else 0
        part.products[key] = product._replace(columns=columns + joined)

    def _add_lookback(self, part: PartWork, at: int, chosen: Candidates, held: float) -> None:
        rule, mixer = chosen.site.rule, self.model.kinds[self.model.parts[at] - 1].mixer
        assert rule.work
        heads = float(np.prod(chosen.local_sizes[list(chosen.site.model), 0]))
        # Of all that the work ranges over, the queries lack only the cache's tokens.
        (cached,) = set(rule.work.factors).difference(*rule.inputs[0])
        decode = heads, held / rule.factors[cached].size, heads * rule.work.flops
        part.small_kernels += 1  # writes the new tokens into the cache
        if isinstance(mixer, LatentAttention):
            features = mixer.nope_dim + mixer.value_dim
            part.products["expansion"] = Product(heads * features, mixer.kv_rank, None)
            part.lookback = Lookback(*decode, (features + mixer.rope_dim) / 2, None, None)
        elif isinstance(mixer, Attention):
            part.lookback = Lookback(*decode, mixer.head_dim, mixer.window, mixer.chunk)
