"""A cost graph: the skeleton with candidates for its variables and tables for its terms."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autoshard_cli.cost.channels import Channel
from autoshard_cli.cost.tables import Table, Tabulator
from autoshard_cli.search.ordering import Scope
from autoshard_cli.search.skeleton import Skeleton, Term
from autoshard_cli.search.solver import Answer, minimise
from autoshard_cli.sharding.candidates import Candidates
from autoshard_cli.sharding.layout import Floats
from autoshard_cli.sharding.site import Site, Stored


class Ban(NamedTuple):
    """A branch of the search: the variable must take, or must not take, one choice."""

    variable: int
    choice: int
    required: bool


class Problem:
    def __init__(
        self, skeleton: Skeleton, tabulator: Tabulator, passes: int, candidates: Sequence[Candidates | None]
    ) -> None:
        """`candidates` has one entry for each variable, and None for a parameter's storage."""
        self.skeleton = skeleton
        self.tabulator = tabulator
        self.passes = passes
        self._candidates = candidates
        self.domains = [
            len(subject.storages) if isinstance(subject, Stored) else self.candidates(variable).count
            for variable, subject in enumerate(skeleton.variables)
        ]

    def candidates(self, variable: int) -> Candidates:
        found = self._candidates[variable]
        assert found is not None
        return found

    def under(self, tabulator: Tabulator) -> "Problem":
        return Problem(self.skeleton, tabulator, self.passes, self._candidates)

    @cached_property
    def tables(self) -> list[Table]:
        return [self._table(term) for term in self.skeleton.terms]

    def weighted(self, weights: Floats) -> tuple[list[Scope], list[Floats]]:
        """Each term as plain numbers, given a weight for each of its channels. Terms of no weight are left out."""
        weights = weights.copy()
        weights[:, Channel.BARRED] = 1
        done: dict[tuple[Table, bytes], Floats | None] = {}
        scopes, arrays = [], []
        for term, table, row in zip(self.skeleton.terms, self.tables, weights, strict=True):
            key = (table, row.tobytes())
            if key not in done:
                own = row[table.channels]
                done[key] = (own @ table.values)[table.index] if len(term.scope) > 1 or own.any() else None
            if (array := done[key]) is not None:
                scopes.append(term.scope)
                arrays.append(array)
        return scopes, arrays

    def solve(self, weights: Floats, bans: Sequence[Ban] = ()) -> Answer:
        scopes, arrays = self.weighted(weights)
        for variable, choice, required in bans:
            scopes.append((variable,))
            arrays.append(np.where((np.arange(self.domains[variable]) == choice) == required, 0.0, np.inf))
        return minimise(self.domains, scopes, arrays)

    def values(self, picks: Sequence[int]) -> Floats:
        """[term, channel]"""
        values = np.zeros((len(self.tables), len(Channel)))
        for row, (_, scope), table in zip(values, self.skeleton.terms, self.tables, strict=True):
            entry = table.index[picks[scope[0]]] if len(scope) == 1 else table.index[picks[scope[0]], picks[scope[1]]]
            row[table.channels] = table.values[:, entry]
        return values

    def _table(self, term: Term) -> Table:
        subject, scope = term
        if isinstance(subject, Site):
            return self.tabulator.operator(self.candidates(scope[0]))
        if isinstance(subject, Stored):
            return self.tabulator.parameter(subject, self.candidates(scope[1]))
        if len(scope) == 1:
            return self.tabulator.arrival(subject, self.candidates(scope[0]))
        return self.tabulator.edge(subject, self.candidates(scope[0]), self.candidates(scope[1]))
