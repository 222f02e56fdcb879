"""Recursive search: fold the light operators away, then cut every heavy one again for each prime of the device count.

Work is proportional to the number of operators times the number of primes.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from math import gcd, inf, prod

from msgspec import Struct, field

from autoshard_cli.factoring import primes
from autoshard_cli.ops.registry import Family
from autoshard_cli.ops.rule import Cut
from autoshard_cli.search.context import SearchContext
from autoshard_cli.sharding.candidates import is_valid_cut
from autoshard_cli.sharding.fixed_order import FixedOrder
from autoshard_cli.sharding.placement import Placement, in_fixed_order
from autoshard_cli.sharding.site import Site, Use

Cuts = tuple[int, ...]
Origin = tuple[int, tuple[int | None, ...]]
"""A heavy operator's variable, and which of its factors leads each dimension of a tensor further on."""

_HEAVY_FAMILIES = (Family.NORM, Family.SOFTMAX, Family.LOSS, Family.ONEHOT, Family.POOL)
_MOST_ORIGINS = 8  # a residual stream descends from every layer; the latest few are the ones that matter


class Node(Struct):
    site: Site
    cuts: Cuts
    latest: int | None = None  # the factor cut in this round
    links: list[tuple["Node", Mapping[int, int], int]] = field(default_factory=list)  # with factor pairs and our port


class Recursion:
    def __init__(self, context: SearchContext, space: FixedOrder) -> None:
        self.context, self.space = context, space
        self.sites = {v: each for v, each in enumerate(context.cost_graph.variables) if isinstance(each, Site)}
        self.inputs: defaultdict[int, list[tuple[int, Use]]] = defaultdict(list)
        self.outputs: defaultdict[int, list[tuple[int, Use]]] = defaultdict(list)
        for use, scope in context.cost_graph.terms:
            if isinstance(use, Use) and len(set(scope)) == 2:
                self.inputs[scope[1]].append((scope[0], use))
                self.outputs[scope[0]].append((scope[1], use))
        self._options = cache(self._find_options)
        self._follow = cache(self._find_following)
        self._place = cache(self._placement)
        self._pinned_cuts = cache(self._find_pinned_cuts)
        self.nodes = {
            variable: Node(site, (1,) * len(site.rule.factors))
            for variable, site in self.sites.items()
            if site.rule.work or site.pin is not None or site.family in _HEAVY_FAMILIES
        }

    def results(self) -> Iterator[dict[int, Placement]]:
        """The cuts as the rounds leave them, then with each matrix product cut along its longest side, or its rows."""
        self._link()
        for prime in primes(self.space.devices):
            self._round(prime)
        cut = {
            v: node.cuts if node.site.pin is None else self._pinned_cuts(node.site) for v, node in self.nodes.items()
        }
        unmixed = cache(self._unmixed)
        reset = {v: unmixed(self.sites[v], cuts, by_rows=False) for v, cuts in cut.items()}
        # Here norms and softmaxes follow the products, like light operators.
        leading = [v for v in cut if self.sites[v].rule.work or self.sites[v].pin is not None]
        by_rows = {v: unmixed(self.sites[v], cut[v], by_rows=True) for v in leading}
        seen: list[dict[int, Cuts]] = []
        for heavy in (cut, reset, by_rows):
            if heavy not in seen and (unfolded := self._unfold(heavy)) not in seen:
                seen += [heavy, unfolded]
                yield {v: self._place(self.sites[v], cuts) for v, cuts in unfolded.items()}

    def _link(self) -> None:
        """Join heavy operators that only light ones separate, pairing the factors that meet."""
        origins: dict[tuple[int, int], list[Origin]] = {}
        for variable, site in self.sites.items():
            arriving = [
                (use.target_port, origin)
                for source, use in self.inputs[variable]
                for origin in origins.get((source, use.source_port), ())
            ]
            if node := self.nodes.get(variable):
                for port, (other, leads) in arriving:
                    pairs = {dim[0]: f for dim, f in zip(site.ports[port], leads, strict=True) if dim and f is not None}
                    node.links.append((self.nodes[other], pairs, port))
                    self.nodes[other].links.append(
                        (node, {f: g for g, f in pairs.items()}, len(self.sites[other].ports) - 1)
                    )
            for port, dims in enumerate(site.ports):
                if node:
                    origins[variable, port] = [(variable, tuple(dim[0] if dim else None for dim in dims))]
                    continue
                passed = []
                for own, (other, leads) in arriving:
                    by_factor = {dim[0]: f for dim, f in zip(site.ports[own], leads, strict=True) if dim}
                    passed.append((other, tuple(by_factor.get(dim[0]) if dim else None for dim in dims)))
                origins[variable, port] = sorted(set(passed), key=lambda each: (each[0], str(each[1])))[-_MOST_ORIGINS:]

    def _round(self, prime: int) -> None:
        def weight(node: Node) -> float:
            options = self._options(node.site, node.cuts, prime)
            heaviest = node.site.pin is not None or not node.site.rule.work
            return inf if heaviest else min((own for own, _ in options.values()), default=0)

        for node in self.nodes.values():
            node.latest = None
        for node in sorted(self.nodes.values(), key=weight)[::-1]:
            costs = {}
            links = [link for link in node.links if link[0].latest is not None and node.site.rule.work]
            decided = [(other.latest, pairs, _local_elements(node.site, node.cuts, at)) for other, pairs, at in links]
            for factor, (own, _) in self._options(node.site, node.cuts, prime).items():
                moved = sum([size for latest, pairs, size in decided if latest != pairs.get(factor)]) / 4
                costs[factor] = own + moved if node.site.rule.work else 0.0
            if costs:
                node.latest = min(costs, key=costs.__getitem__)
                node.cuts = self._options(node.site, node.cuts, prime)[node.latest][1]

    def _find_options(self, site: Site, cuts: Cuts, prime: int) -> dict[int, tuple[float, Cuts]]:
        """For each factor that can be cut once more: half of the tensors that this leaves whole, and the new cuts."""
        found = {}
        pinned = None if site.pin is None else self._pinned_cuts(site)
        summed_last = sorted(range(len(cuts)), key=lambda factor: site.rule.factors[factor].cut is not Cut.FREE)
        for factor in summed_last:
            more = (*cuts[:factor], cuts[factor] * prime, *cuts[factor + 1 :])
            if pinned[factor] % more[factor] == 0 if pinned else self._allows(site, more):
                whole = [port for port in range(len(site.ports)) if not site.incidence[factor, port]]
                found[factor] = (sum(_local_elements(site, cuts, port) for port in whole) / 2, more)
        return found

    def _unmixed(self, site: Site, cuts: Cuts, by_rows: bool) -> Cuts:
        if site.family is not Family.MATMUL or site.pin is not None:
            return cuts
        devices, factors = self.space.devices, site.rule.factors
        outer = [factor for factor, each in enumerate(factors) if each.cut is Cut.FREE]
        outer = outer if by_rows else sorted(outer, key=lambda factor: -factors[factor].size)
        pure = [tuple(devices if f == chosen else 1 for f in range(len(cuts))) for chosen in outer]
        return cuts if cuts in pure and not by_rows else next((each for each in pure if self._allows(site, each)), cuts)

    def _unfold(self, heavy: Mapping[int, Cuts]) -> dict[int, Cuts]:
        """A light operator follows its first decided producer, or else its first decided consumer."""
        cuts = dict(heavy)
        waiting = [variable for variable in self.sites if variable not in cuts]
        while waiting:
            for variable in waiting:
                for source, use in self.inputs[variable]:
                    if source in cuts and variable not in cuts:
                        theirs = _dim_cuts(self.sites[source], cuts[source], use.source_port)
                        cuts[variable] = self._follow(use.target, use.target_port, theirs)
            for variable in reversed(waiting):
                for target, use in self.outputs[variable]:
                    if target in cuts and variable not in cuts:
                        theirs = _dim_cuts(use.target, cuts[target], use.target_port)
                        cuts[variable] = self._follow(self.sites[variable], use.source_port, theirs)
            left = [variable for variable in waiting if variable not in cuts]
            if len(left) == len(waiting):
                # No heavy operator is near: one that is alone in its part of the graph cuts its rows.
                alone = [v for v in left if not (self.inputs[v] or self.outputs[v])] or left[:1]
                cuts |= {v: self._follow(self.sites[v], 0, (self.space.devices,)) for v in alone}
            waiting = [variable for variable in left if variable not in cuts]
        return cuts

    def _find_following(self, site: Site, port: int, dim_cuts: Cuts) -> Cuts:
        """As much of a neighbour's cuts as this operator can take."""
        cuts = (1,) * len(site.rule.factors)
        for dim, count in zip(site.ports[port], dim_cuts, strict=False):
            for factor in dim:
                more = (*cuts[:factor], gcd(count, site.rule.factors[factor].size), *cuts[factor + 1 :])
                if self._allows(site, more):
                    cuts, count = more, count // more[factor]
        return cuts

    def _allows(self, site: Site, cuts: Cuts) -> bool:
        may_cut = self.space.factors(site)
        return (
            self.space.devices % prod(cuts) == 0
            and all(count == 1 or factor in may_cut for factor, count in enumerate(cuts))
            and is_valid_cut(site.rule, cuts)
            and self.space.allows(site, 1, self._placement(site, cuts))
        )

    def _placement(self, site: Site, cuts: Cuts) -> Placement:
        return in_fixed_order(site.rule, cuts, self.space.devices, self.space.repeat_left)

    def _find_pinned_cuts(self, site: Site) -> Cuts:
        placement = self.context.pinned(site, self.space.devices)
        return tuple(placement.cut([factor]) for factor in range(len(site.rule.factors)))


@lru_cache(maxsize=1 << 16)
def _dim_cuts(site: Site, cuts: Cuts, port: int) -> Cuts:
    return tuple(prod(cuts[factor] for factor in dim) for dim in site.ports[port])


@lru_cache(maxsize=1 << 16)
def _local_elements(site: Site, cuts: Cuts, port: int) -> float:
    return site.elements(site.ports[port], 1) / prod(_dim_cuts(site, cuts, port))
