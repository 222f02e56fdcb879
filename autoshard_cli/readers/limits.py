"""How large an input may be. Each limit lies well above real use; docs/limits.md lists them."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from autoshard_cli.errors import InputError


class FileLimits(NamedTuple):
    bytes: int = 64 * 2**20
    values: int = 3_000_000  # keys, scalars, lists and mappings of a YAML file, with aliases expanded
    aliased: int = 1_000_000  # the values that aliases stand for
    nesting: int = 64


FILE = FileLimits()
OPERATORS = 1_000_000  # with blocks expanded; parameters and copies of blocks have the same limit
RESULTS = 4_000_000
OPERANDS = 16_000_000  # inputs and attribute values, with blocks expanded
CONFIG_LAYERS = 10_000
BLOCK_NESTING = 32
NAME_LENGTH = 1_000
EXPRESSION_LENGTH = 200
RULE_LENGTH = 10_000
RANK = 16
DIMENSION = 2**40
ELEMENTS = 2**60
DEVICES = 2**20
LEVELS = 8
PROBLEMS = 50  # reported in one run
DIMS_THAT_MAY_BE_ZERO = ("images", "mtp_layers")  # a config may be planned without these parts


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) > RANK:
        raise InputError(f"a tensor of rank {len(shape)} is past the limit of {RANK} dimensions")
    if max(shape, default=1) > DIMENSION:
        raise InputError(f"a dimension of {max(shape):,} is past the limit of {DIMENSION:,}")
    if prod(shape) > ELEMENTS:
        raise InputError(f"a tensor of shape {list(shape)} is past the limit of {ELEMENTS:,} elements")
