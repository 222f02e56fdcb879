"""The one layout that a recipe means, derived from the roles of the model's axes."""

from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from functools import cache, lru_cache
from itertools import product, zip_longest
from math import gcd, prod
from typing import Literal, NamedTuple

import numpy as np

from autoshard_cli.plan.options import ContextMethod, Recipe
from autoshard_cli.sharding.candidates import Candidates, Placements, cuttable, first_valid, on_mesh
from autoshard_cli.sharding.layout import Bools, Ints, Matrix
from autoshard_cli.sharding.matrices import Matrices, MatrixList
from autoshard_cli.sharding.mesh import shares_out
from autoshard_cli.sharding.placement import REPEAT
from autoshard_cli.sharding.site import Site


class Degree(IntEnum):
    DP = auto()
    CP = auto()
    TP = auto()
    EP = auto()
    ETP = auto()


class Degrees(NamedTuple):
    """A recipe and its method for `cp`, as the search handles thousands of them."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    sp: Literal[0, 1] = 1
    context: ContextMethod | None = None

    @classmethod
    def of(cls, recipe: Recipe, context: ContextMethod | None) -> "Degrees":
        return cls(recipe.dp, recipe.tp, recipe.pp, recipe.cp, recipe.ep, recipe.etp, recipe.sp, context)

    def recipe(self, fsdp: int | None = None) -> Recipe:
        return _recipe(self._replace(context=None), fsdp)


@lru_cache(maxsize=4096)
def _recipe(degrees: Degrees, fsdp: int | None) -> Recipe:
    dp, tp, pp, cp, ep, etp, sp, _ = degrees
    return Recipe(dp=dp, tp=tp, pp=pp, cp=cp, ep=ep, etp=etp, sp=sp, fsdp=fsdp)


class RecipeAxis(NamedTuple):
    """Experts lie on a grid of their own over the same devices, so an axis is part of two degrees."""

    size: int
    dense: Degree
    expert: Degree | None = None  # None: among the experts too it shares out tokens


class AxisJob(NamedTuple):
    """All that decides what an axis cuts at an operator."""

    dense: Degree
    expert: Degree | None
    sequence_parallel: bool
    context: ContextMethod | None
    is_beside_ep: bool  # `ep` cuts the same dimension of the tokens, batch or sequence, as its dense degree does


class RecipeLayout(NamedTuple):
    axes: tuple[RecipeAxis, ...]  # outermost first
    sequence_parallel: bool
    context: ContextMethod | None

    @classmethod
    def of(cls, recipe: Recipe | Degrees, context: ContextMethod | None, head_groups: int) -> "RecipeLayout":
        """Ranks are in Megatron-LM's order: `tp` innermost, then `cp` and `dp`; for experts `etp`, then `ep`."""
        # Past the key-value heads, an inner axis shares out the query heads of each.
        repeats = recipe.tp // gcd(recipe.tp, head_groups)
        dense = [
            (repeats, Degree.TP),
            (recipe.tp // repeats, Degree.TP),
            (recipe.cp, Degree.CP),
            (recipe.dp, Degree.DP),
        ]
        left = {Degree.ETP: recipe.etp, Degree.EP: recipe.ep}
        axes = []
        for size, degree in dense:
            for expert in left:
                part = gcd(size, left[expert])
                axes.append(RecipeAxis(part, degree, expert))
                size, left[expert] = size // part, left[expert] // part
            axes.append(RecipeAxis(size, degree))
        used = tuple(axis for axis in reversed(axes) if axis.size > 1)
        return cls(used, bool(recipe.sp), context if recipe.cp > 1 else None)

    @property
    def matrix(self) -> Matrix:
        return tuple(axis.size for axis in self.axes)

    def degree(self, degree: Degree) -> int:
        return prod(axis.size for axis in self.axes if degree in (axis.dense, axis.expert))

    def candidates(self, site: Site, passes: int) -> Candidates:
        return _candidates(self, site, passes)


class RecipeLayouts:
    """Many recipes, each with its own count of microbatches. An operator has one candidate for each."""

    def __init__(self, distinct: Sequence[RecipeLayout], numbers: Ints, passes: Ints) -> None:
        """`numbers` says which layout each row has."""
        self._matrices, self._passes = Matrices(MatrixList([layout.matrix for layout in distinct]), numbers), passes
        jobs: dict[AxisJob | None, int] = {None: 0}  # of the axes that a shorter layout lacks
        table = np.zeros((len(distinct), self._matrices.listed.axes), np.int64)
        for row, layout in zip(table, distinct, strict=True):
            row[: len(layout.axes)] = [jobs.setdefault(job, len(jobs)) for job in _jobs(layout)]
        self._jobs, self._job_of = list(jobs), table.T.take(numbers, 1)
        self.candidates = cache(self._candidates)
        self.count = len(passes)

    def among(self, rows: Ints) -> Callable[[Site], Candidates]:
        """`candidates`, for some of the rows."""
        matrices, passes = self._matrices.take(rows), self._passes.take(rows)

        def candidates(site: Site) -> Candidates:
            (every,) = self.candidates(site).families
            some = Placements(matrices, every.factors.take(rows, 0), every.masks.take(rows, 0), every.finish)
            return Candidates(site, passes, [some])

        return cache(candidates)

    def _candidates(self, site: Site) -> Candidates:
        choices = [_choices(job, site) if job else () for job in self._jobs]
        table = np.array(list(zip_longest(*choices, fillvalue=REPEAT)), np.int64).reshape(-1, len(choices))
        by_axis = table.take(self._job_of, 1).swapaxes(0, 1)
        return Candidates(site, self._passes, [first_valid(site, self._passes, self._matrices, by_axis)])


def crosses(tp: int | Ints, cp: int | Ints, ep: int | Ints, etp: int | Ints) -> Bools:
    """Whether some group of the experts' grid and one of `tp` or `cp` overlap, with neither inside the other.

    No mesh then has both on consecutive ranks, and a `RecipeLayout` gives those to `tp` and `cp`.
    """
    pairs = product((tp, tp * cp), (etp, ep * etp))
    return np.asarray(sum((dense % grid) * (grid % dense) for dense, grid in pairs)) > 0


@lru_cache(maxsize=1 << 14)
def layout_of(degrees: Degrees, head_groups: int) -> RecipeLayout:
    return RecipeLayout.of(degrees, degrees.context, head_groups)


@lru_cache(maxsize=1 << 15)
def _candidates(layout: RecipeLayout, site: Site, passes: int) -> Candidates:
    choices = tuple([(*_choices(job, site), REPEAT) for job in _jobs(layout)])
    if layout.axes and choices[0][:1] == (site.batch,) and layout.axes[0].dense is Degree.DP:
        replicas = layout.axes[0].size
        guides_etp = site.expert is not None and layout.axes[0].expert is Degree.EP and layout.degree(Degree.ETP) > 1
        if shares_out(site, passes * replicas) and not guides_etp:
            return _candidates(layout._replace(axes=layout.axes[1:]), site, passes * replicas).replicated(replicas)
    return _first_valid(site, passes, layout.matrix, choices)


@lru_cache(maxsize=1 << 15)
def _first_valid(site: Site, passes: int, matrix: Matrix, choices: tuple[tuple[int, ...], ...]) -> Candidates:
    """Recipes that want the same of an operator share the result, and so its tables."""
    cuts_batch = any(site.batch in each for each in choices)
    if passes > 1 and not cuts_batch:
        return Candidates(site, passes, _first_valid(site, 1, matrix, choices).families)
    valid = on_mesh(site, passes, matrix, choices)
    valid.factors, valid.masks = valid.factors[:1], valid.masks[:1]
    return Candidates(site, passes, [valid])


@lru_cache(maxsize=1 << 14)
def _jobs(layout: RecipeLayout) -> list[AxisJob]:
    cut_by_ep = {axis.dense is Degree.DP for axis in layout.axes if axis.expert is Degree.EP}
    return [
        AxisJob(dense, expert, layout.sequence_parallel, layout.context, (dense is Degree.DP) in cut_by_ep)
        for _, dense, expert in layout.axes
    ]


@lru_cache(maxsize=1 << 15)
def _choices(job: AxisJob, site: Site) -> tuple[int, ...]:
    """What an axis cuts at an operator: the first of these that it divides. With none, it repeats the work."""
    return tuple(factor for factor in _wanted(job, site) if factor is not None and factor in cuttable(site.rule))


def _wanted(job: AxisJob, site: Site) -> tuple[int | None, ...]:
    tokens = site.batch if job.dense is Degree.DP else site.sequence
    if site.expert is not None:
        return _among_experts(job, site, tokens)
    if job.dense is Degree.DP:
        return (tokens,)
    if job.dense is Degree.CP:
        if not site.mixes:
            return (tokens,)
        return (*site.model, tokens) if job.context == "heads" else (tokens, *site.model)
    if site.model:
        return site.model
    # Every device of a tensor-parallel group is given the same ids and labels.
    if job.sequence_parallel and not site.gathers and not site.on_ids:
        return (tokens,)
    return ()


def _among_experts(job: AxisJob, site: Site, tokens: int | None) -> tuple[int | None, ...]:
    cuts_tokens = job.sequence_parallel or job.dense is not Degree.TP
    if site.rule.routes_tokens:
        # Dispatch and combine see the tokens as the layer does. Where `ep` and `etp` both cut one dimension of those,
        # `etp` moves to the features, so that it stays out of the way of the AllToAll.
        if job.expert is Degree.ETP and cuts_tokens and job.is_beside_ep:
            return (*site.rule.inputs[0][-1], tokens)
    elif job.expert is Degree.EP:
        return (site.expert,)
    elif job.expert is Degree.ETP:
        return site.model
    return (tokens,) if cuts_tokens else ()
