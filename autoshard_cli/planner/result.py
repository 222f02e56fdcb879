"""What a search ends with."""

from msgspec import Struct

from autoshard_cli.search.solution import Solution


class Result(Struct, frozen=True):
    best: Solution
    bound: float
    recipe: Solution | None  # the best recipe, where recipes were searched
    baselines: dict[str, Solution] | None = None
