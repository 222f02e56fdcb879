"""Pins, as lists or as MindSpore prints them."""

import re
import reprlib
from typing import Any

from autoshard_cli.errors import InputError
from autoshard_cli.graph.model import Strategy
from autoshard_cli.readers import limits

_CUTS = r"\((?:-?[0-9]{1,20}(?:,-?[0-9]{1,20})*,?)?\)"
_PRINTED = re.compile(rf"\((?:{_CUTS}(?:,{_CUTS})*,?)?\)")


def parse_strategy(value: Any) -> Strategy:
    """Whether the cuts suit the operator is for the planner to say."""
    if isinstance(value, str):
        text = re.sub(r" ?([(),]) ?", r"\1", " ".join(value.replace("[", "(").replace("]", ")").split()))
        if _PRINTED.fullmatch(text):
            value = [list(map(int, re.findall(r"-?[0-9]+", cuts))) for cuts in re.findall(_CUTS, text[1:-1])]
    if not (isinstance(value, list) and all(isinstance(cuts, list) and all(map(_is_whole, cuts)) for cuts in value)):
        fix = 'Give a list of cuts for each input: [[2, 4], [4, 1]], or in quotes "((2, 4), (4, 1))".'
        raise InputError(f"cannot read the strategy {reprlib.repr(value)}", fix)
    for cut in (cut for cuts in value for cut in cuts):
        if not 1 <= cut <= limits.DEVICES:
            raise InputError(f"a cut must be from 1 to {limits.DEVICES:,}, not {cut}", "1 leaves a dimension whole.")
    return tuple(tuple(map(int, cuts)) for cuts in value)


def _is_whole(cut: Any) -> bool:
    return type(cut) is int or (type(cut) is float and cut.is_integer())
