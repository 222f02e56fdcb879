"""Shrink a graph's sizes as far as its plan allows.

A size is a row of primes, and a dimension's row is its factors' rows end to end. Lining up every use of every tensor
ties these slots into classes. Whichever classes are kept, all shapes still agree; a cut keeps the leading slots that
it divides, so it still divides.
"""

from collections.abc import Iterator, Sequence
from math import inf, prod

from msgspec.structs import replace

from autoshard_cli.factoring import primes
from autoshard_cli.graph.model import Graph
from autoshard_cli.ops.rule import Rule
from autoshard_cli.verify.executable import Cuts, Executable, Transfers, count

_SMALLEST = 3  # a normalisation over two elements has almost no gradient

_Slots = list[int]


def every_cut(graph: Graph, executable: Executable) -> Iterator[tuple[str, Cuts]]:
    """Each tensor, once for each array that holds it on its way through the plan."""
    latest: dict[str, Cuts] = {}

    def along(name: str, cuts: Cuts, transfers: Transfers) -> list[tuple[str, Cuts]]:
        states = [cuts]
        for transfer in transfers:
            states.append(states[-1] if transfer.flat else transfer.cuts_after(states[-1]))
        return [(name, each) for each in states]

    for name, leaf in executable.leaves.items():
        for stage, gathers in leaf.gathers.items():
            if name in graph.parameters:
                syncs = tuple(transfer for stages, transfer in leaf.syncs if stage in stages)
                yield from along(name, leaf.layout.cuts, (*(m.undone() for m in reversed(gathers)), *syncs))[1:]
        yield from (states := along(name, leaf.layout.cuts, leaf.shared))
        latest[name] = states[-1][1]
    for op in graph.ops:
        instruction = executable.instructions[op.name]
        for name, each in zip(op.inputs, instruction.inputs, strict=True):
            yield from along(name, latest[name], each.transfers)[1:]
        for name, output in zip(op.outputs, instruction.outputs, strict=True):
            yield from (states := along(name, output.computed.cuts, output.transfers + output.shared))
            latest[name] = states[-1][1]


class TiedSizes:
    """Which of a graph's sizes must change together."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._prime: list[int] = []
        self._parent: list[int] = []
        dims = {name: [self._new(extent) for extent in tensor.shape] for name, tensor in graph.tensors.items()}
        factors = [[self._new(factor.size) for factor in op.rule.factors] for op in graph.ops]
        for op, own in zip(graph.ops, factors, strict=True):
            for name, members in zip(op.inputs + op.outputs, op.rule.inputs + op.rule.outputs, strict=True):
                for slots, dim in zip(dims[name], members, strict=True):
                    lined_up = sorted((slot for factor in dim for slot in own[factor]), key=self._prime.__getitem__)
                    for first, second in zip(slots, lined_up, strict=False):  # an empty dimension has no slots
                        self._parent[self._class(second)] = self._class(first)
        self._dims = {name: [list(map(self._class, slots)) for slots in each] for name, each in dims.items()}
        self._factors = [[list(map(self._class, slots)) for slots in each] for each in factors]

    def _new(self, size: int) -> _Slots:
        slots = list(range(len(self._prime), len(self._prime) + len(primes(size))))
        self._prime += primes(size)
        self._parent += slots
        return slots

    def _class(self, slot: int) -> int:
        while self._parent[slot] != slot:
            self._parent[slot] = self._parent[self._parent[slot]]
            slot = self._parent[slot]
        return slot

    def _leading(self, slots: _Slots, cut: int) -> _Slots:
        """The slots that a cut divides."""
        left, found = list(primes(cut)), []
        for slot in slots:
            if self._prime[slot] in left:
                left.remove(self._prime[slot])
                found.append(slot)
        return found

    def twin(self, executable: Executable, smallest_slice: int, large: float = inf) -> Graph | None:
        """The graph at the least sizes that keep every cut. None if shrunken axes make their demands clash.

        An operator that has `large` points through its cuts and rigid factors alone gets nothing beyond them.
        """
        kept: dict[int, int] = {}  # the value that each class takes
        closed: set[int] = set()  # a factor above a cut one must stay fully cut
        needs, wishes = set(), set()
        for name, cuts in set(every_cut(self.graph, executable)):
            for slots, cut in zip(self._dims[name], cuts, strict=True):
                kept.update((slot, self._prime[slot]) for slot in self._leading(slots, cut))
        for op, own in zip(self.graph.ops, self._factors, strict=True):
            cuts = tuple(map(count, executable.instructions[op.name].factors))
            for factor, slots, cut in zip(op.rule.factors, own, cuts, strict=True):
                kept.update((s, self._prime[s]) for s in (slots if factor.rigid else self._leading(slots, cut)))
                needs.add((factor.size, cut * factor.least, tuple(slots)))
                wishes.add((factor.size, max(_SMALLEST, cut * smallest_slice), tuple(slots)))
            for major in {major for major, minor in op.rule.nested_factors if cuts[minor] > 1}:
                closed.update(set(own[major]).difference(self._leading(own[major], cuts[major])))
        if not closed.isdisjoint(kept) or not self._grow(kept, closed, needs):
            return None
        for own in self._factors:
            if prod(kept.get(slot, 1) for slots in own for slot in slots) >= large:
                closed.update(slot for slots in own for slot in slots if slot not in kept)
        self._grow(kept, closed, wishes)
        return self._resized(kept)

    def _grow(self, kept: dict[int, int], closed: set[int], wishes: set[tuple[int, int, tuple[int, ...]]]) -> bool:
        """Raise factors, the smallest first, to the sizes wished for, and say whether all got there.

        A slot that no cut divides may take any value up to its prime.
        """
        granted = True
        for _, wish, row in sorted(wishes):
            for slot in row:
                size = prod(kept.get(each, 1) for each in row)
                if size < wish and slot not in closed:
                    kept[slot] = min(self._prime[slot], max(_SMALLEST, -(-wish * kept.get(slot, 1) // size)))
            granted &= prod(kept.get(each, 1) for each in row) >= wish
        return granted

    def _resized(self, kept: dict[int, int]) -> Graph:
        def sizes(real: Sequence[int], rows: list[_Slots]) -> tuple[int, ...]:
            return tuple(size and prod(kept.get(slot, 1) for slot in row) for size, row in zip(real, rows, strict=True))

        rules: dict[tuple[Rule, tuple[int, ...]], Rule] = {}
        ops = []
        for op, rows in zip(self.graph.ops, self._factors, strict=True):
            key = op.rule, sizes([factor.size for factor in op.rule.factors], rows)
            if key not in rules:
                factors = zip(op.rule.factors, key[1], strict=True)
                rules[key] = replace(op.rule, factors=tuple(factor._replace(size=size) for factor, size in factors))
            ops.append(replace(op, rule=rules[key]))
        tensors = {n: replace(t, shape=sizes(t.shape, self._dims[n])) for n, t in self.graph.tensors.items()}
        return replace(self.graph, tensors=tensors, ops=tuple(ops))
