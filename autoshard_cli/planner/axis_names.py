"""What a plan calls the axes of its mesh."""

from collections import Counter
from collections.abc import Mapping

from autoshard_cli.plan.schema import REPEAT_AXIS
from autoshard_cli.sharding.placement import REPEAT, Placement
from autoshard_cli.sharding.site import Site


def mesh_axis_names(sites: Mapping[int, Site], placements: Mapping[int, Placement], axes: int) -> list[str]:
    """By what each axis of a mesh cuts in most of the arithmetic, and also whether it cuts the experts."""
    votes: list[Counter[str]] = [Counter() for _ in range(axes)]
    of_experts = [False] * axes
    for variable, site in sites.items():
        factors = placements[variable].factors
        for axis, factor in enumerate(factors) if len(factors) == axes else ():
            if factor == site.expert:
                of_experts[axis] |= bool(site.rule.work)
            else:
                votes[axis][_axis_name(site, factor)] += site.rule.flops + 1
    names = [tally.most_common(1)[0][0] if tally else "data" for tally in votes]
    return [f"{name}+expert" if cuts else name for name, cuts in zip(names, of_experts, strict=True)]


def _axis_name(site: Site, factor: int) -> str:
    if factor == REPEAT:
        return REPEAT_AXIS
    names = {site.sequence: "context", site.batch: "data"}
    name = names.get(factor, "tensor")
    is_feature = name == "context" and any(site.incidence[factor, port] for port, w in enumerate(site.weights) if w)
    return "tensor" if is_feature else name
