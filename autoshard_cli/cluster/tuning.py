"""The constants of the time and memory models. A topology file may override each under `tuning:`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    matmul_efficiency: float = 0.72  # of peak, for a large product
    attention_efficiency: float = 0.5  # of peak, for fused attention
    memory_efficiency: float = 0.85  # of memory bandwidth
    link_efficiency: float = 0.82  # of link bandwidth, for a large message
    kernel_seconds: float = 5e-6  # the least that a kernel takes
    activation_overlap: float = 0.0  # the share of activation traffic hidden behind compute
    parameter_overlap: float = 0.9  # the share of gradient and parameter traffic that compute can hide
    pipeline_overlap: float = 0.5  # the share of sends between stages hidden behind compute
    gradient_bytes: float = 4  # per element: gradients accumulate in float32
    optimizer_bytes: float = 8  # per element: Adam's two moments
