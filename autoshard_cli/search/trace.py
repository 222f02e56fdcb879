"""The solver's eliminations, under the names that the literature on cost graphs gives their shapes."""

from collections import Counter
from typing import Literal

from msgspec import Struct

from autoshard_cli.search.problem import Problem
from autoshard_cli.search.solver import choose_order, free_scopes
from autoshard_cli.sharding.site import Stored

Kind = Literal["operator", "edge", "merge", "contract", "triangle", "star", "source", "final", "fixed", "messages"]


class Elimination(Struct, frozen=True):
    """`fixed` has one candidate; `final` is the last of its part of the graph; `messages` is in a core too wide."""

    kind: Kind
    node: str
    neighbours: list[str]
    candidates: int


def eliminations(problem: Problem) -> list[Elimination]:
    cost_graph, domains = problem.cost_graph, problem.domains
    names = {v: f"{name} (arrival)" for name, v in cost_graph.input_variables.items()}
    names |= {v: f"{name} (storage)" for name, v in reversed(cost_graph.storage_variables.items())}
    names |= {v: f"{name} (shared layout)" for name, v in reversed(cost_graph.fan_variables.items())}
    names |= {v: cost_graph.graph.ops[at].name for at, v in reversed(cost_graph.operator_variables.items())}
    is_storage = [isinstance(subject, Stored) for subject in cost_graph.variables]

    def note(kind: Kind, variable: int, *neighbours: int) -> None:
        found.append(Elimination(kind, names[variable], [names[each] for each in neighbours], domains[variable]))

    found: list[Elimination] = []
    for variable, size in enumerate(domains):
        if size == 1 and not is_storage[variable]:
            note("fixed", variable)
    scopes = free_scopes(tuple(term.scope for term in cost_graph.terms), tuple(size == 1 for size in domains))
    edges = Counter(tuple(sorted(scope)) for scope in scopes if len(scope) == 2)
    for pair, count in edges.items():
        if count > 1:
            note("edge", *pair)
    order = choose_order(scopes, domains)
    for bucket in order.buckets:
        variable, neighbours = bucket.variable, bucket.neighbours
        feeding = sum(is_storage[each] or (each < variable and not is_storage[variable]) for each in neighbours)
        note(_name(feeding, len(neighbours) - feeding, neighbours in edges), variable, *neighbours)
        if len(neighbours) == 2 and neighbours in edges:
            note("edge", *neighbours)
        edges[neighbours] += 1
    for variable in sorted({variable for scope, _ in order.rest for variable in scope}):
        note("messages", variable)
    return found


def _name(inputs: int, outputs: int, joined: bool) -> Kind:
    by_shape: dict[tuple[int, int], Kind] = {(0, 0): "final", (0, 1): "merge", (1, 0): "contract", (1, 1): "operator"}
    if (inputs, outputs) in by_shape:
        return by_shape[inputs, outputs]
    if inputs + outputs == 2 and joined:
        return "triangle"
    return "source" if inputs > 1 else "star"
