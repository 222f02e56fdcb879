"""How long kernels take on one device."""

import numpy as np

from autoshard_cli.cluster.topology import Topology
from autoshard_cli.errors import InputError
from autoshard_cli.ops.dtypes import WIDTHS, is_float
from autoshard_cli.ops.rule import Work
from autoshard_cli.sharding.candidates import Candidates
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.site import Site

_STAND_INS = {"float16": "bfloat16", "bfloat16": "float16", "float8": "bfloat16", "float64": "float32"}


class Roofline:
    def __init__(self, topology: Topology) -> None:
        self.device = topology.device
        self.tuning = topology.tuning
        self.bandwidth = self.device.memory_bandwidth * self.tuning.memory_efficiency

    def seconds(self, candidates: Candidates) -> tuple[Floats, Floats]:
        """Forward and backward, for each candidate: the slower of arithmetic and memory traffic."""
        site, rule = candidates.site, candidates.site.rule
        inputs = len(rule.inputs)
        if rule.view:
            return np.zeros(candidates.count), np.zeros(candidates.count)
        moved = candidates.slice_bytes
        if rule.lookup:
            moved = np.vstack([np.minimum(moved[0], moved[inputs]), moved[1:]])
        gradients = sum(site.gradients[:inputs])
        read_again = [port for port in range(inputs) if rule.saved.inputs is None or port in rule.saved.inputs]
        backward_ports = [port for port, has in enumerate(site.gradients) if has] + read_again
        forward = moved.sum(0) / self.bandwidth
        backward = moved[backward_ports].sum(0) / self.bandwidth
        if rule.work:
            arithmetic = self._arithmetic(rule.work, candidates)
            # Fused attention recomputes its scores: five products in backward against two in forward.
            products = 2.5 if rule.work.unit == "attention" else min(gradients, 2)
            forward, backward = np.maximum(forward, arithmetic), np.maximum(backward, arithmetic * products)
        return forward, backward * (gradients > 0)

    def launch_seconds(self, site: Site) -> tuple[float, float]:
        launch = 0.0 if site.rule.view else self.tuning.kernel_seconds
        return launch, launch * any(site.gradients[: len(site.rule.inputs)])

    def update_seconds(self, elements: Floats, width: int) -> Floats:
        """The optimizer reads the gradient, and reads and writes its state and the weights."""
        state = self.tuning.optimizer_bytes + max(width, 4)
        return elements * (self.tuning.gradient_bytes + 2 * state + width) / self.bandwidth

    def peak(self, dtype: str) -> float:
        """A type that the device has no figure for runs at the rate of its nearest neighbour."""
        flops = self.device.flops
        if not flops:
            raise InputError(f"device {self.device.name!r} has no flops figure")
        found = flops.get(dtype) or flops.get(_STAND_INS.get(dtype, dtype))
        widest = max(flops, key=WIDTHS.__getitem__)
        return found or flops[widest] * min(1.0, WIDTHS[widest] / WIDTHS[dtype])

    def _arithmetic(self, work: Work, candidates: Candidates) -> Floats:
        site = candidates.site
        dtype = next(filter(is_float, site.dtypes), site.dtypes[0])
        efficiency = self.tuning.attention_efficiency if work.unit == "attention" else self.tuning.matmul_efficiency
        points: Floats = candidates.local_sizes[list(work.factors)].prod(0)
        return points * (work.flops * work.density / (self.peak(dtype) * efficiency))
