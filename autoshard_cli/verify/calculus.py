"""Vector-Jacobian products, by autograd."""

import warnings
from collections.abc import Callable, Mapping, Sequence

import autograd
import numpy
from autograd.builtins import tuple as traced_tuple

from autoshard_cli.ops.kernel import Array

PullBack = Callable[[Mapping[int, Array]], dict[int, Array]]
"""From the gradients of some outputs to those of the chosen inputs, both by slot."""


def linearise(
    function: Callable[[list[Array]], Sequence[Array]],
    inputs: Sequence[Array],
    slots: Sequence[int],
    output_slots: Sequence[int],
) -> PullBack:
    def traced(chosen: Sequence[Array]) -> Array:
        outputs = function([chosen[slots.index(slot)] if slot in slots else v for slot, v in enumerate(inputs)])
        return traced_tuple([outputs[slot] for slot in output_slots])

    with warnings.catch_warnings(action="ignore"):  # autograd warns of an output that no input moves
        product, outputs = autograd.make_vjp(traced)(tuple(numpy.asarray(inputs[slot]) for slot in slots))

    def pull_back(gradients: Mapping[int, Array]) -> dict[int, Array]:
        given = zip(output_slots, outputs, strict=True)
        seeds = tuple(gradients[slot] if slot in gradients else numpy.zeros(numpy.shape(v)) for slot, v in given)
        return dict(zip(slots, product(seeds), strict=True))

    return pull_back


def slots_among(names: Sequence[str], wanted: frozenset[str]) -> list[int]:
    return [slot for slot, name in enumerate(names) if name in wanted]
