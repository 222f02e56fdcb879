"""Fit to whole steps what no table of kernels can give: sustained rates, and the habits of frameworks.

Logarithms of step times are fitted by Gauss-Newton steps. A run that is far off counts less, and a weak prior keeps
each constant near its first value where the runs say nothing of it.
"""

from collections import Counter
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np

from autoshard_cli.calibration.regression import Loss, Regression, Unknowns
from autoshard_cli.readers.topology_file import fitted, presets

UNLIKE_ANY_PLAN = {
    *("megatron-2021-table2", "mt-nlg-530b", "alpa-2022"),  # ZeRO 3 and other stacks, as they were in 2021 and 2022
    *("torchtitan-2024-12", "torchtitan-2025-06"),  # on a power-capped H100 with no published peak
}
NOT_FITTED = {
    *("simumax-b200-405b", "mpt-fsdp-h100", "mpt-fsdp-a100", "mpt-fsdp-a100-40gb", "mpt-fsdp-small"),  # kept as a check
    *UNLIKE_ANY_PLAN,
}
# Its devices are fitted to it, but it is a port, so no framework is.
PORT = "mindspeed-llm-rc3"
SUSTAINED = 0.85  # first value for the share of a lone product's rate that a step sustains under its power limit
NOISE = 0.04  # between runs that should be alike; past this an error counts in proportion, not by its square
EVERY_DEVICE = "every device"
_STEPS = 3
_SAME_CHIP = {"h200-sxm": "h100-sxm", "b200-sxm": "gb200-nvl72"}


class Constant(NamedTuple):
    section: str  # of fitted.json
    group: str
    key: str
    first: float
    spread: float  # of the prior, as a logarithm
    low: float = 1e-9
    high: float = np.inf


def constants_to_fit(tables):
    """`tables` has each device's constants from its kernels alone."""
    found = []
    for device in ("a100-sxm-80gb", "h100-sxm", "b200-sxm", "gb200-nvl72", "tpu-v5p", "ascend-910b"):
        alone, is_known = tables.get(device, tables["a100-sxm-80gb"]), device in tables
        found += [
            Constant("kernels", device, "matmul_efficiency", alone["matmul_efficiency"] * SUSTAINED, 0.2, high=1),
            Constant(
                "kernels",
                device,
                "attention_efficiency",
                alone["attention_efficiency"],
                0.2 if is_known else 0.4,
                high=1,
            ),
        ]
        if "float8_speed" in alone:
            found.append(Constant("kernels", device, "float8_speed", alone["float8_speed"], 0.15))
    found += [
        *(Constant("relative", device, "matmul_efficiency", 1, 0.06) for device in ("tpu-v4", "tpu-v5e")),
        # Hopper scales each tensor, and each expert's, by kernels of their own. Blackwell scales blocks as it casts.
        *(Constant("kernels", device, "float8_launches", 2, 0.5, 1) for device in _SAME_CHIP.values()),
        Constant("kernels", EVERY_DEVICE, "softmax_width", 64, 0.5),
        Constant("kernels", "ascend-910b", "attention_ramp_keys", 500, 1.5),
    ]
    habits = [
        ("all", "activation_overlap", 0.25, 0.3, 0.01, 0.6),
        ("all", "pipelined_overlap", 0.7, 0.3, 0.01, 1),
        ("all", "parameter_overlap", 0.8, 0.2, 0.01, 1),
        ("all", "pipeline_overlap", 0.5, 0.5, 0.01, 1),
        ("all", "cast_bytes", 4, 0.5, 1),
        ("layers", "elementwise_passes", 1.2, 0.4, 1),
        ("layers", "optimizer_passes", 1.2, 0.4, 1),
        ("layers", "routing_passes", 2, 0.7, 1),
        ("layers", "expert_bias_passes", 7, 0.4, 1),  # counted in Megatron-Core's _apply_bias
        ("layers", "routing_seconds", 1e-4, 1),
        ("megatron", "operator_seconds", 7e-5, 0.7),
        ("megatron", "expert_seconds", 2e-5, 1),
        ("torch", "attention_speed", 0.85, 0.15, 0.1, 1),
        ("torch", "parameter_overlap", 0.8, 0.2, 0.01, 1),
        ("uncompiled torch", "elementwise_passes", 2, 0.5, 1),
        ("xla", "pipelined_overlap", 0.7, 0.4, 0.01, 1),
        ("xla", "parameter_overlap", 0.9, 0.2, 0.01, 1),
        ("xla", "elementwise_passes", 1, 0.4, 1),
    ]
    return found + [Constant("frameworks", *each) for each in habits]


def first_values(curves):
    """Devices without tables start from the A100's curves."""
    borrowed = {device: dict(curves["kernels"]["a100-sxm-80gb"]) for device in ("tpu-v5p", "ascend-910b")}
    return {"kernels": curves["kernels"] | borrowed, "links": curves["links"], "frameworks": {}}


def with_values(base, constants, values):
    """The contents of fitted.json. A device without runs sustains what its relative does."""
    data = deepcopy(base) | {"relative": {}}
    for constant, value in zip(constants, values, strict=True):
        for group in data["kernels"] if constant.group == EVERY_DEVICE else [constant.group]:
            data[constant.section].setdefault(group, {})[constant.key] = float(value)
    for key in ("matmul_efficiency", "attention_efficiency", "float8_speed"):
        data["kernels"]["h200-sxm"][key] *= data["kernels"]["h100-sxm"][key] / base["kernels"]["h100-sxm"][key]
    for device, relative in _SAME_CHIP.items():
        data["kernels"][device]["float8_launches"] = data["kernels"][relative]["float8_launches"]
    for device, ratios in data.pop("relative").items():
        newest = data["kernels"]["tpu-v5p"]
        data["kernels"][device] = newest | {key: min(1, newest[key] * ratio) for key, ratio in ratios.items()}
    groups = data["frameworks"]
    groups["torch"] |= groups["megatron"]  # the host's times, which no measured run of PyTorch was bound by
    return data


@contextmanager
def under(data):
    """The product reads `data` in place of fitted.json."""
    held = fitted()
    before = dict(held)
    held.__dict__.update(data)
    try:
        yield
    finally:
        held.__dict__.update(before)


class Fit:
    """A point holds the logarithm of each constant over its first value."""

    def __init__(self, base, constants):
        self.base, self.constants = base, constants
        self.first = np.zeros(len(constants))
        self._kernels_of = {name: preset.kernels_of for name, preset in presets().items()}

    def values(self, point):
        return np.array([each.first for each in self.constants]) * np.exp(point)

    def data(self, point):
        return with_values(self.base, self.constants, self.values(point))

    def errors(self, point, runs):
        with under(self.data(point)):
            return np.log([run.predicted() / run.seconds for run in runs])

    def solve(self, runs):
        self.runs = [run for run in runs if run.source not in NOT_FITTED]
        # Many runs differ only in their count of replicas, so n runs of one family count as the root of n.
        counts = Counter(run.family for run in self.runs)
        self._weights = 1 / np.sqrt([counts[run.family] for run in self.runs])
        limits = [(each.spread, *np.log([each.low / each.first, each.high / each.first])) for each in self.constants]
        self._regression = Regression(
            lambda point, rows: self.errors(point, [self.runs[row] for row in rows]),
            Unknowns(*np.array(limits).T),
            np.array([[self._bears_on(each, run) for each in self.constants] for run in self.runs], float),
        )
        self.point, self._errors = self._regression.solve(partial(_loss, weights=self._weights), self.first, _STEPS)
        return self.point

    def without(self, left_out):
        """The constants that the other runs give. Only the slopes are those of the whole fit."""
        kept = np.array([run not in left_out for run in self.runs])
        if kept.all():
            return self.point
        regression, loss = self._regression, partial(_loss, weights=self._weights * kept)
        point = self.point + regression.step(loss, self.point, self._errors)
        errors = self._errors + regression.slopes @ (point - self.point)
        moved = np.flatnonzero(kept & (np.abs(errors - self._errors) > NOISE / 4))
        errors[moved] = regression.errors_at(point, moved)
        return point + regression.step(loss, point, errors)

    def _bears_on(self, constant, run):
        if constant.key.startswith(("routing", "expert")) and not run.replay.request.workload.structure.experts.factors:
            return False
        if constant.key.startswith(("cast", "float8")) and run.options.precision != "fp8-mixed":
            return False
        if constant.section != "frameworks":
            device = self._kernels_of[run.topology]
            relative = "tpu-v5p" if device.startswith("tpu") else _SAME_CHIP.get(device)
            return constant.group in (device, relative, EVERY_DEVICE)
        if run.source == PORT:
            return False
        own = {"megatron": ["megatron"], "jax": ["xla"], "torch": ["torch", "uncompiled torch"]}
        return constant.group in ("all", "layers", *own[run.options.target])


def _loss(errors, weights):
    """Pseudo-Huber's."""
    length = np.hypot(1, errors / NOISE)
    return Loss(2 * weights * (length - 1), weights / length / NOISE**2)
