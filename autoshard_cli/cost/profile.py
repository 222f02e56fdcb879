"""What the time of one operator or collective needs to know of the whole graph."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct, field

from autoshard_cli.graph.model import Graph
from autoshard_cli.graph.structure import structure_of
from autoshard_cli.ops.registry import Family
from autoshard_cli.sharding.site import Site

_ELEMENTWISE = (Family.ACTIVATION, Family.ARITHMETIC, Family.DROPOUT)


class Profile(Struct, frozen=True, eq=False):
    kernels: Counter[Site] = field(default_factory=Counter)  # how many of the operators that compute have each site
    chained: frozenset[Site] = frozenset()  # elementwise, and read only by an elementwise operator of the same shape
    layer_flops: float = 0.0  # forward, in the products of an average layer, over the whole batch
    top_k: int = 1  # the experts that a token is sent to


def profile_of(graph: Graph, sites: Sequence[Site]) -> Profile:
    """`sites` has one entry for each operator."""
    kernels = Counter(site for at, site in enumerate(sites) if not site.rule.view and at not in graph.constant_ops)
    elementwise = {site for site in kernels if _is_elementwise(site)}
    unchained = set()
    for op, site in zip(graph.ops, sites, strict=True):
        if site in elementwise and site not in unchained:
            readers = [sites[at] for at, _ in graph.consumers[op.outputs[0]]]
            alone = len(readers) == 1 and readers[0] in elementwise and op.outputs[0] not in graph.outputs
            if not alone or readers[0].rule.output_shapes != site.rule.output_shapes:
                unchained.add(site)

    layers = structure_of(graph).layers
    inside = Counter(sites[layers[0].first : layers[-1].last + 1] if layers else ())
    flops = sum(site.rule.flops * count for site, count in inside.items() if site.rule.work and not site.mixes)
    top_k = max((site.rule.shape(site.rule.inputs[1])[-1] for site in kernels if site.rule.routes_tokens), default=1)
    return Profile(kernels, frozenset(elementwise - unchained), flops / (len(layers) or 1), top_k)


def _is_elementwise(site: Site) -> bool:
    """Outside the experts, where rows of unequal counts keep kernels apart."""
    rule = site.rule
    return (
        site.family in _ELEMENTWISE
        and site.expert is None
        and not rule.work
        and rule.output_shapes == (rule.shape(rule.inputs[0]),)
    )
