"""What the compact form leaves out of operators and steps because the rest implies it, and how it is put back."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from autoshard_cli.plan.schema import TensorUse
from autoshard_cli.plan.series import read_series, write_series

Line = dict[str, Any]

_LAYER_PATH = re.compile(r"(?:.*?\.)??[0-9]+(?=\.)")
_USE_KEYS = list(TensorUse.model_fields)
_BY_OPERATOR = ("stage", "chunk", "recomputed")
_LAYER_PARTS = ("run", "copy", "place")


@lru_cache(maxsize=16)  # an operator's is asked for once for each of its tensors
def layer_path(name: str) -> str:
    """Up to the first number between dots, as in `model.layers.3`; else nothing."""
    found = _LAYER_PATH.match(name)
    return found[0] if found else ""


def _relative(name: str, op: str) -> str:
    """`=` stands for the operator and `~` for its layer. A name that starts with either gets a `~` before it."""
    if name == op or name.startswith((f"{op}.", f"{op}:")):
        return f"={name.removeprefix(op)}"
    if (path := layer_path(op)) and name.startswith(f"{path}."):
        return f"~{name.removeprefix(path)}"
    return f"~{name}" if name.startswith(("~", "=")) else name


def _absolute(name: str, op: str) -> str:
    if name.startswith("="):
        return op + name[1:]
    return layer_path(op) + name[1:] if name.startswith("~.") else name.removeprefix("~")


def take_positions(ops: Sequence[Line]) -> dict[str, str]:
    """Where each operator lies, as one series for each key, so that moving a stage's end changes one line."""
    columns = {key: [int(op.pop(key)) for op in ops] for key in _BY_OPERATOR}
    layers = [op.pop("layer") for op in ops]
    for part, key in enumerate(_LAYER_PARTS):
        columns[key] = [layer[part] + 1 if layer else 0 for layer in layers]
    return {key: write_series(numbers) for key, numbers in columns.items()}


def restore_positions(ops: Sequence[Line], positions: Mapping[str, str]) -> None:
    for key in (*_BY_OPERATOR, *_LAYER_PARTS):
        for op, number in zip(ops, read_series(positions[key], len(ops)), strict=True):
            op[key] = number
    for op in ops:
        layer = [op.pop(key) - 1 for key in _LAYER_PARTS]
        op["layer"] = layer if layer[0] >= 0 else None


def shorten_tensors(ops: Sequence[Line]) -> None:
    """A tensor is a list of its fields, or only its name where it is as it last was."""
    last: dict[str, Line] = {}
    for op in ops:
        for uses in (op["inputs"], op["outputs"]):
            for slot, use in enumerate(uses):
                name = _relative(use["tensor"], op["name"])
                fields = [name, *(use[key] for key in _USE_KEYS[1:])]
                if not fields[-1]:
                    fields.pop()
                uses[slot] = name if last.get(use["tensor"]) == use else fields
                last[use["tensor"]] = use


def restore_tensors(ops: Sequence[Line]) -> None:
    last: dict[str, Line] = {}
    for op in ops:
        for uses in (op["inputs"], op["outputs"]):
            for slot, short in enumerate(uses):
                name = _absolute(short if isinstance(short, str) else short[0], op["name"])
                if not isinstance(short, str):
                    last[name] = dict(zip(_USE_KEYS, [name, *short[1:]], strict=False))
                uses[slot] = last[name]


def shorten_steps(steps: Sequence[Line], ops: Sequence[Line], groups: Mapping[str, list[int]]) -> None:
    """A group goes by its place in `groups`, which also gives the ranks of a step with the reuse tag."""
    numbers = {name: number for number, name in enumerate(groups)}
    stages = {op["name"]: op["stage"] for op in ops}
    for step in steps:
        step["tensor"] = _relative(step["tensor"], step["op"])
        # Under another key, since an absent `stage` would be the default's.
        if (stage := step.pop("stage")) != stages.get(step["op"]):
            step["on_stage"] = stage
        if step["group"] is not None:
            if step["reuse"]:
                step["rank_list"] = None
            step["group"] = numbers[step["group"]]


def restore_steps(steps: Sequence[Line], ops: Sequence[Line], groups: Mapping[str, list[int]]) -> None:
    names = list(groups)
    stages = {op["name"]: op["stage"] for op in ops}
    for step in steps:
        step["tensor"] = _absolute(step["tensor"], step["op"])
        step["stage"] = step.pop("on_stage") if "on_stage" in step else stages[step["op"]]
        if "group" in step:
            step["group"] = names[int(step["group"])]
            if step.get("reuse"):
                step["rank_list"] = groups[step["group"]]
