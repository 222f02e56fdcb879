"""How long an operator takes on one device, forward and backward, as a framework runs it."""

from functools import cache, cached_property, lru_cache
from math import sqrt

import numpy as np
from msgspec import Struct

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.cost.habits import Habits
from autoshard_cli.cost.kernels import Kernels
from autoshard_cli.cost.profile import Profile
from autoshard_cli.ops.dtypes import WIDTHS, is_float
from autoshard_cli.ops.rule import Work
from autoshard_cli.sharding.candidates import Candidates
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.matrices import while_alive
from autoshard_cli.sharding.site import Site

ATTENTION_BACKWARD = 2.5  # fused attention recomputes its scores: five products in backward against two in forward


class KernelHabits(Struct, frozen=True):
    """Those of `Habits` that the time of a kernel depends on."""

    attention_speed: float
    balances_context: bool
    cast_bytes: float
    elementwise_passes: float
    expert_bias_passes: float
    expert_seconds: float
    fuses_elementwise: bool
    gradient_bytes: float
    host_power: float
    operator_seconds: float
    routing_passes: float
    routing_seconds: float


def roofline_of(topology: Topology, habits: Habits, profile: Profile) -> "Roofline":
    """Frameworks whose kernels are alike share one, and with it the times that it has worked out."""
    own = KernelHabits(*(getattr(habits, name) for name in KernelHabits.__struct_fields__))
    return _roofline(topology, own, profile)


class Roofline:
    def __init__(self, topology: Topology, habits: KernelHabits, profile: Profile) -> None:
        self.habits = habits
        self.profile = profile
        self.tuning = topology.tuning
        self.kernels = Kernels(topology.device, topology.tuning)
        self.bandwidth = self.kernels.bandwidth
        self.peak = self.kernels.peak
        self._traffic = cache(self._count_traffic)
        self.seconds = while_alive(self._seconds)
        self.launch_seconds = cache(self._launch_seconds)
        self.matmul_rate = cache(self._matmul_rate)

    def _seconds(self, candidates: Candidates) -> tuple[Floats, Floats]:
        """Forward and backward, for each candidate."""
        site, rule = candidates.site, candidates.site.rule
        moved, inputs = candidates.slice_bytes, len(rule.inputs)
        if rule.lookup:
            moved = np.vstack([np.minimum(moved[0], moved[inputs]), moved[1:]])
        seconds = self._traffic(site) @ moved
        if rule.work:
            arithmetic = self._products if rule.work.unit == "matmul" else self._attention
            seconds = self.kernels.overlapped(arithmetic(rule.work, candidates), seconds)
            if rule.work.dtype:
                seconds = seconds + self._casts(site, moved)
        if self.habits.operator_seconds:
            # The host launches while the device works, so the slower of the two sets the pace. Neither keeps an even
            # pace, so near a tie each waits for the other at times.
            power = self.habits.host_power
            seconds = (seconds**power + self._host_seconds(candidates) ** power) ** (1 / power)
        return seconds[0], seconds[1]

    def _launch_seconds(self, site: Site) -> tuple[float, float]:
        if self._is_fused(site):
            return 0.0, 0.0
        launch = self.tuning.kernel_seconds + self.habits.routing_seconds * site.rule.routes_tokens
        return launch, launch * min(_operands(site), 2 if site.rule.work else 1)

    def _matmul_rate(self, site: Site) -> float:
        """FLOPs a second."""
        return self.kernels.rate(_dtype(site))

    def _is_fused(self, site: Site) -> bool:
        return self.habits.fuses_elementwise and site in self.profile.chained

    def _count_traffic(self, site: Site) -> Floats:
        """[forward or backward, port]: seconds for each byte of a slice."""
        saved, inputs, operands = site.rule.saved, len(site.rule.inputs), _operands(site)
        times = np.ones((2, len(site.ports)))
        for port, has_gradient in enumerate(site.gradients):
            if port >= inputs:
                times[1, port] = has_gradient * (operands if site.rule.work else 1) + (port - inputs in saved.outputs)
                continue
            # A weight's gradient is added to its buffer, which is read and written at its own width.
            written = 2 * max(1, self.habits.gradient_bytes / WIDTHS[site.dtypes[port]]) if site.weights[port] else 1
            times[1, port] = has_gradient * written + (saved.inputs is None or port in saved.inputs)
        times[1] *= operands > 0
        if self._is_fused(site):
            times[:, [0, inputs]] = 0  # the next kernel reads this one's first input in place of its output
        if not site.rule.work:
            times *= self._passes(site)
        return times / self.bandwidth

    def _passes(self, site: Site) -> float:
        if site.expert is None:
            return self.habits.elementwise_passes
        return self.habits.expert_bias_passes if any(site.weights) else self.habits.routing_passes

    def _products(self, work: Work, candidates: Candidates) -> Floats:
        """Backward has one for each operand that gets a gradient, whose result has that operand's shape."""
        site, inputs = candidates.site, len(candidates.site.rule.inputs)
        flops = candidates.local_sizes[list(work.factors)].prod(0) * (work.flops * work.density)
        if site.expert is not None:
            flops = flops / self.tuning.expert_efficiency
        ports = [inputs, *[port for port in range(inputs) if site.gradients[port]][:2]]
        elements = candidates.slice_bytes[ports] / np.array([[WIDTHS[site.dtypes[port]]] for port in ports])
        seconds = np.asarray(self.kernels.product_arithmetic(flops, elements, _dtype(site)))
        return np.array([seconds[0], seconds[1:].sum(0)])

    def _attention(self, work: Work, candidates: Candidates) -> Floats:
        site, sizes = candidates.site, candidates.local_sizes
        points = sizes[list(work.factors)].prod(0)
        *row_dims, _ = site.rule.outputs[0]
        rows = sizes[[factor for dim in row_dims for factor in dim]].prod(0)
        density: Floats | float = work.density
        if work.density <= 0.5 and not self.habits.balances_context:
            # Under a causal mask the last queries see the most keys, and all wait for the device that has them.
            fullest = 1 - sqrt(1 - 2 * work.density)
            density = fullest - (fullest - work.density) / candidates.cuts[list(row_dims[-1])].prod(0)
        points_are_scores = not set(work.factors) <= {factor for dim in site.rule.outputs[0] for factor in dim}
        flops = points * density * work.flops
        if points_are_scores:
            seconds = self.kernels.attention_arithmetic(flops, rows, points * density / rows, _dtype(site))
        else:  # a scan, in which each row meets one state
            seconds = flops / (self.matmul_rate(site) * self.tuning.attention_efficiency)
        return np.multiply.outer((1, ATTENTION_BACKWARD * (_operands(site) > 0)), seconds / self.habits.attention_speed)

    def _casts(self, site: Site, moved: Floats) -> Floats:
        """The input is scaled and cast in forward, and the output's gradient in backward. Weights are once a step."""
        given, made = next((port for port, weight in enumerate(site.weights) if not weight), 0), len(site.rule.inputs)
        elements = (
            moved[given] / WIDTHS[site.dtypes[given]],
            moved[made] / WIDTHS[site.dtypes[made]] * site.gradients[made],
        )
        seconds: Floats = np.array(elements) * (self.habits.cast_bytes / self.bandwidth)
        return seconds

    def _host_seconds(self, candidates: Candidates) -> Floats:
        """The host runs ahead, so its time for a whole pass is shared out in proportion to the device's."""
        site, habits = candidates.site, self.habits
        seconds: Floats | float = self._host_pace * self._plain_seconds(site)
        if site.expert is not None and site.rule.work:
            seconds = seconds + candidates.local_sizes[site.expert] * habits.expert_seconds * self._launches(site)
        both: Floats = np.array([[1], [2 * (_operands(site) > 0)]]) * seconds
        return both

    @cached_property
    def _host_pace(self) -> float:
        kernels = self.profile.kernels.items()
        launches = sum(count * self._launches(site) for site, count in kernels)
        total = sum(count * self._plain_seconds(site) for site, count in kernels)
        return self.habits.operator_seconds * launches / total if total else 0.0

    def _launches(self, site: Site) -> float:
        if self._is_fused(site):
            return 0
        return self.tuning.float8_launches if site.rule.work and site.rule.work.dtype else 1

    def _plain_seconds(self, site: Site) -> float:
        """Roughly, the forward kernel on the whole batch and one device."""
        rule, sizes = site.rule, site.port_bytes(1)
        if rule.work:
            return rule.flops * rule.work.density / self.matmul_rate(site)
        return float(self._traffic(site)[0] @ (sizes[-1:] * len(sizes) if rule.lookup else sizes))


_roofline = lru_cache(maxsize=4)(Roofline)


def _dtype(site: Site) -> str:
    """In which it computes."""
    cast = site.rule.work.dtype if site.rule.work else None
    return cast or next(filter(is_float, site.dtypes), site.dtypes[0])


def _operands(site: Site) -> int:
    """Those that get a gradient, up to the two of a product."""
    return min(sum(site.gradients[: len(site.rule.inputs)]), 2)
