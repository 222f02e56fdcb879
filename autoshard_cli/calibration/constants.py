"""The constants that calibration may move, and how far each is expected to."""

from collections.abc import Mapping, Sequence
from math import exp, inf, log
from typing import Literal, NamedTuple

from msgspec.structs import replace

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.cost.habits import Habits


class Constant(NamedTuple):
    """The fit moves the logarithm of its value plus `offset`. With an offset it can leave zero, and reach it."""

    holder: Literal["tuning", "stack"] | int  # or the index of a level
    name: str
    first: float
    spread: float = 0.0  # of the prior on that logarithm: 0.2 is about 20%
    least: float = 0.0
    most: float = inf
    offset: float = 0.0

    def value(self, change: float) -> float:
        return min(max((self.first + self.offset) * exp(change) - self.offset, self.least), self.most)

    def change(self, value: float) -> float:
        return log((value + self.offset) / (self.first + self.offset)) if value + self.offset else -inf


# It is true or false, so the fit tries it both ways.
BALANCED_STAGES = Constant("stack", "balances_stages", first=False)


def constants_of(topology: Topology, habits: Sequence[Habits]) -> list[Constant]:
    """`habits` are the runs'. Clusters differ most in their networks' delays, which no data sheet states."""
    found = []
    for index, level in enumerate(topology.levels):
        found.append(Constant(index, "bandwidth", level.bandwidth, 0.5 if index else 0.3))
        found.append(Constant(index, "latency", level.latency, 2.0 if index and not habits else 0.8))

    def of_hardware(name: str, spread: float, **limits: float) -> None:
        found.append(Constant("tuning", name, getattr(topology.tuning, name), spread, **limits))

    def of_software(name: str, spread: float, **limits: float) -> None:
        # A topology states one figure for every framework, so runs whose frameworks differ in it leave it alone.
        if len(values := {getattr(each, name) for each in habits}) == 1:
            found.append(Constant("stack", name, values.pop(), spread, **limits))

    of_hardware("matmul_efficiency", 0.15, most=1)
    of_hardware("attention_efficiency", 0.25, most=1)
    of_hardware("memory_efficiency", 0.15, most=1)
    of_hardware("collective_seconds", 0.5)
    if habits:  # a log has one size of group, and so cannot tell this from the latency
        of_hardware("network_post_seconds", 2.5, most=1e-4, offset=2e-6)  # NCCL itself assumes 1 to 6 us
    of_hardware("switch_reduction", 0.3, most=1)
    of_software("operator_seconds", 0.4)
    of_software("host_power", 0.4, least=1, most=16)
    of_software("routing_seconds", 0.6)
    of_software("elementwise_passes", 0.3)
    of_software("parameter_overlap", 0.25, most=1, offset=1)
    of_software("pipeline_overlap", 0.25, most=1, offset=1)
    return [each for each in found if each.first + each.offset > 0]


def with_values(topology: Topology, values: Mapping[Constant, float]) -> Topology:
    def of(holder: str | int) -> dict[str, float]:
        return {constant.name: value for constant, value in values.items() if constant.holder == holder}

    # A preset's links can depend on its size, as a torus's do, so a level keeps its proportion to the first value.
    levels = list(topology.levels)
    for constant, value in values.items():
        if isinstance(constant.holder, int):
            level = levels[constant.holder]
            scaled = {constant.name: getattr(level, constant.name) * value / constant.first}
            levels[constant.holder] = replace(level, **scaled)
    tuning = replace(topology.tuning, **of("tuning"))
    return replace(topology, levels=tuple(levels), tuning=tuning, stack={**topology.stack, **of("stack")})
