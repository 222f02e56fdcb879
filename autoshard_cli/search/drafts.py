"""Recipes with their microbatches and storage, thousands at a time, while some of their choices are still open."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from enum import Flag, auto
from typing import NamedTuple, Protocol, get_args

import numpy as np

from autoshard_cli.plan.options import ContextMethod
from autoshard_cli.search.pipeline import Partition
from autoshard_cli.search.pipeline_table import PipelineTable
from autoshard_cli.search.recompute import Amount
from autoshard_cli.sharding.layout import Ints
from autoshard_cli.sharding.matrices import distinct_rows
from autoshard_cli.sharding.recipe import Degrees
from autoshard_cli.sharding.storage import Storage

CONTEXTS: tuple[ContextMethod | None, ...] = (None, *get_args(ContextMethod))


class Setting(NamedTuple):
    """One plan."""

    degrees: Degrees
    storage: Storage
    passes: int
    partition: Partition
    amount: Amount


class RecipeSpace(Protocol):
    """The recipes to search. Every list has the plainest first."""

    def schedules(self) -> Iterable[tuple[int, int]]:
        """Counts of stages and of microbatches."""

    def most_interleave(self, stages: int) -> int: ...

    def table(self, stages: int) -> PipelineTable | None: ...

    def expert_grids(self, stages: int) -> Sequence[Degrees]:
        """For each `ep`, `etp` and `sp`, the recipe with the least `tp` and no `cp`."""

    def recipes(self, stages: int, sp: int, tp: int) -> Sequence[Degrees]:
        """Outside the experts: those that go with a grid of that `sp` and `tp`."""

    def replicas(self, stages: int, passes: int) -> Set[int]:
        """The values of `dp` that go with so many microbatches."""

    def most_passes(self, replicas: int, stages: int) -> int: ...

    def storages(self, stages: int) -> Sequence[Storage]: ...

    def shard_devices(self, stages: int, storage: Storage) -> Sequence[int]:
        """Over how many devices, fewer than a stage's, its shards may lie, to be mirrored across the rest."""

    def admits(self, degrees: Degrees, storage: Storage | None = None, accumulates: bool = False) -> bool: ...

    def admits_plan(self, setting: Setting) -> bool: ...

    def stage_memory(self, setting: Setting) -> Iterable[dict[str, int]] | None:
        """The framework's own count, if it has one."""


class Decided(Flag):
    """What is no longer open in a draft, beside its stages and microbatches."""

    GRID = auto()  # of experts, in a model that has any
    RECIPE = auto()  # outside them
    STORAGE = auto()


class Drafts(NamedTuple):
    """Each field has an element for each draft. The first eight are those of `Degrees`."""

    dp: Ints
    tp: Ints
    pp: Ints
    cp: Ints
    ep: Ints
    etp: Ints
    sp: Ints
    context: Ints  # in `CONTEXTS`
    passes: Ints
    storage: Ints  # in the list of the search's storages
    shard_devices: Ints  # `fsdp * tp`; 0 leaves the storage's groups as they are

    @classmethod
    def of_schedules(cls, devices: int, schedules: Iterable[tuple[int, int]]) -> "Drafts":
        stages, passes = np.array(list(schedules), np.int64).reshape(-1, 2).T
        one, none = np.ones_like(stages), np.zeros_like(stages)
        return cls(devices // stages, one, stages, one, one, one, one, none, passes, none, none)

    @classmethod
    def joined(cls, parts: Iterable["Drafts"]) -> "Drafts":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: Ints) -> "Drafts":
        return Drafts(*(field.take(rows) for field in self))

    def degrees(self) -> list[Degrees]:
        return degrees_of(np.array(self[: len(Degrees._fields)]).T)

    def divided(
        self, by: Sequence[Ints], fields: Sequence[str], options: Callable[..., Sequence[Sequence[int]] | Ints]
    ) -> tuple["Drafts", Ints]:
        """Each into one draft for each of the `options` that its values of `by` have; and the row that it came from."""
        first, sort = distinct_rows(*by)
        offered = [np.array(options(*key), np.int64).reshape(-1, len(fields)) for key in _rows(by, first)]
        sizes = np.array([len(each) for each in offered])
        parents = np.repeat(np.arange(len(sort)), sizes[sort])
        shifts = (sizes.cumsum() - sizes)[sort] - (sizes[sort].cumsum() - sizes[sort])
        chosen = np.concatenate(offered).take(np.arange(len(parents)) + shifts[parents], 0)
        values: Mapping[str, Ints] = dict(zip(fields, chosen.T, strict=True))
        return self.take(parents)._replace(**values), parents


def degrees_of(rows: Ints) -> list[Degrees]:
    return [Degrees._make((*row[:-1], CONTEXTS[row[-1]])) for row in rows.tolist()]


def _rows(columns: Sequence[Ints], rows: Ints) -> Iterable[tuple[int, ...]]:
    return zip(*(column.take(rows).tolist() for column in columns), strict=True)
