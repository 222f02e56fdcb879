"""Scalar functions that numpy lacks or leaves undefined somewhere.

Verification feeds operators random numbers, and one NaN would hide every later error. So each function here agrees
with the usual one on its domain and stays finite outside it.
"""

import importlib
import math
from collections.abc import Callable
from functools import cache

from autoshard_cli.ops.arrays import plain, select
from autoshard_cli.ops.kernel import Array, np


def nonzero(x: Array) -> Array:
    return x + (plain(x) == 0)


def positive(x: Array) -> Array:
    return np.abs(nonzero(x))


def within_one(x: Array) -> Array:
    return select(np.abs(plain(x)) < 1, x, 0.5 / nonzero(x))


def power(base: Array, exponent: Array) -> Array:
    sign = np.where((plain(base) < 0) & (plain(exponent) % 2 == 1), -1.0, 1.0)
    return sign * np.power(positive(base) * 1.0, exponent) * ((plain(base) != 0) | (plain(exponent) == 0))


def sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def softplus(x: Array) -> Array:
    return np.logaddexp(0.0, x)


def erf(x: Array) -> Array:
    return _differentiable_erf()(x)


@cache
def _differentiable_erf() -> Callable[[Array], Array]:
    extend = importlib.import_module("autograd.extend")
    primitive: Callable[[Array], Array] = extend.primitive(np.vectorize(math.erf, otypes=[float]))
    extend.defvjp(primitive, lambda _, x: lambda grad: grad * 2 / math.sqrt(math.pi) * np.exp(-x * x))
    return primitive


def gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def scaled_bessel(x: Array, order: int) -> Array:
    """exp(-|x|) I(x), from its integral over half a turn; 128 midpoints give full precision up to |x| = 1000."""
    angles = (np.arange(128) + 0.5) * math.pi / 128
    column = np.expand_dims(x, -1)
    return np.mean(np.exp(column * np.cos(angles) - np.abs(column)) * np.cos(order * angles), axis=-1)
