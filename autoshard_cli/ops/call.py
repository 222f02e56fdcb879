"""What a rule function is given, and how it states its rule."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from autoshard_cli.errors import InputError
from autoshard_cli.ops.attributes import listed
from autoshard_cli.ops.dtypes import is_float
from autoshard_cli.ops.notation import Binding, bind
from autoshard_cli.ops.rule import Exchange, Role, Rule, Shape, Work


def names(count: int, prefix: str = "d") -> list[str]:
    """A factor for each dimension, where `...` will not do."""
    return [f"{prefix}{position}" for position in range(count)]


def words(*parts: Iterable[str]) -> str:
    """Dimensions joined into one tensor of the notation."""
    return " ".join(dim for part in parts for dim in part) or "()"


def changed(dims: Sequence[str], axes: Iterable[int], form: str) -> list[str]:
    """`dims` with those at `axes` rewritten by a format such as "{}+" or "1", or dropped if it is empty."""
    chosen = set(axes)
    return [form.format(dim) if at in chosen else dim for at, dim in enumerate(dims) if form or at not in chosen]


def require(condition: object, cause: str, fix: str | None = None) -> None:
    if not condition:
        raise InputError(cause, fix)


class ExchangeSpec(NamedTuple):
    """An `Exchange` with its factors written in the notation."""

    kind: Any
    over: str
    payload: str
    reduce: Any = None
    dtype: str | None = None
    dim: int | None = None
    halo: tuple[int, int] = (0, 0)
    differentiable: bool = True

    def bound(self, binding: Binding) -> Exchange:
        fields: dict[str, Any] = self._asdict() | {
            "over": binding.indices(self.over),
            "payload": binding.dims(self.payload),
        }
        return Exchange(**fields)


class Call(NamedTuple):
    """One use of an operator type."""

    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    attrs: Mapping[str, Any]  # with defaults filled in
    float_dtype: str  # the graph's, for results that take no type from an input

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    @property
    def real_dtype(self) -> str:
        """The type of a result that is a float whatever the inputs are."""
        return next(filter(is_float, self.dtypes), self.float_dtype)

    def axis(self, axis: int, rank: int | None = None) -> int:
        rank = self.rank if rank is None else rank
        if not -rank <= axis < rank:
            raise InputError(f"axis {axis} is outside a tensor of rank {rank}")
        return axis % rank

    def axes(self, axes: int | Sequence[int], rank: int | None = None) -> list[int]:
        found = [self.axis(axis, rank) for axis in listed(axes)]
        require(len(set(found)) == len(found), f"the axes {listed(axes)} name a dimension twice")
        return found

    def require_rank(self, least: int) -> None:
        require(self.rank >= least, f"input 0 has shape {list(self.shapes[0])}, but needs at least {least} dimensions")

    def require_indices(self, slot: int) -> None:
        dtype = self.dtypes[slot]
        require("int" in dtype, f"input {slot} holds indices, but its dtype is {dtype}", "Give it dtype: int32.")

    def rule(
        self,
        text: str,
        *,
        sizes: Mapping[str, int] | None = None,
        order: str = "",
        dtypes: Sequence[str] | None = None,
        described: Sequence[str] | None = None,
        exchanges: Sequence[ExchangeSpec] = (),
        least: Mapping[str, int] | None = None,
        roles: Mapping[str, Role] | None = None,
        flops: float = 0,
        flops_over: str | None = None,
        unit: Any = "matmul",
        density: float = 1.0,
        cross_batch: str | None = None,
        **traits: Any,
    ) -> Rule:
        """Bind the notation to this call's shapes. `traits` are further fields of `Rule`."""
        binding = bind(text, self.shapes, sizes or {}, order)
        dtype = next(filter(is_float, self.dtypes), self.dtypes[0] if self.dtypes else self.float_dtype)
        points = tuple(range(len(binding.factors))) if flops_over is None else binding.indices(flops_over)
        least, roles = least or {}, roles or {}
        return Rule(
            factors=tuple(f._replace(least=least.get(f.name, 1), role=roles.get(f.name)) for f in binding.factors),
            inputs=binding.inputs,
            outputs=binding.outputs,
            dtypes=tuple(dtypes or [dtype] * len(binding.outputs)),
            described=binding.inputs if described is None else tuple(map(binding.dims, described)),
            exchanges=tuple(each.bound(binding) for each in exchanges),
            work=Work(flops, points, unit, density) if flops else None,
            cross_batch=None if cross_batch is None else binding.indices(cross_batch)[0],
            **traits,
        )
