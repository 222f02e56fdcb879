"""Recurrent layers, over [time, batch, features] and with PyTorch's order of gates."""

from collections.abc import Sequence

from autoshard_cli.readers.imported.lowering.constants import full
from autoshard_cli.readers.imported.lowering.draft import Value
from autoshard_cli.readers.imported.lowering.products import linear
from autoshard_cli.readers.imported.lowering.slices import pick, stack


def recur(
    cell: str, x: Value, weights: Sequence[Value], biases: Sequence[Value], states: Sequence[Value], reverse: bool
) -> list[Value]:
    """One direction of one layer: every step's output, then the last states. The input's weight and bias come first."""
    draft, width = x.draft, weights[1].shape[1]
    projected = linear(x, weights[0], biases[0] if biases else None)
    bias = biases[1] if biases else full(draft, projected.shape[2:], 0, x.dtype)
    count = 2 if cell == "lstm" else 1
    initial = [*states, *[full(draft, (x.shape[1], width), 0, x.dtype)] * count][:count]
    outputs = draft.add("Recurrent", projected, weights[1], bias, *initial, cell=cell, reverse=reverse)
    return [draft.output(outputs, slot) for slot in range(1 + count)]


def states_at(states: Sequence[Value | None], index: int) -> list[Value]:
    return [pick(state, 0, index) for state in states if state]


def stacked_states(runs: Sequence[Sequence[Value]]) -> list[Value]:
    return [stack(states, 0) for states in list(zip(*runs, strict=True))[1:]]
