"""A graph's own operator types: those that a user declares, and imported ones that have no rule."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from autoshard_cli.errors import InputError, did_you_mean
from autoshard_cli.ops.arrays import plain
from autoshard_cli.ops.call import Call, names, require, words
from autoshard_cli.ops.dtypes import parse_dtype
from autoshard_cli.ops.kernel import Array, Shard, np
from autoshard_cli.ops.library import apply, lookup
from autoshard_cli.ops.notation import parse
from autoshard_cli.ops.registry import Definition, Family
from autoshard_cli.ops.rule import INPUTS, Rule, Shape
from autoshard_cli.ops.whole import run_whole


def declare(
    name: str,
    notation: str,
    *,
    like: str | None = None,
    flops: float = 0,
    sizes: Mapping[str, int] | None = None,
    dtypes: Sequence[str] = (),
) -> Definition:
    """`flops` is per point of all the factors, and `sizes` fixes those that the inputs leave open."""
    parsed = parse(notation)
    sizes, dtypes = dict(sizes or {}), [parse_dtype(dtype) for dtype in dtypes]
    require(
        "~" not in notation,
        f"rule {notation!r} uses '~', which needs a built-in kernel to exchange data",
        "Mark the factor '+' if a cut leaves partial sums, or '^' if it cannot be cut.",
    )
    for factor, size in sizes.items():
        require(
            factor in parsed.marks, f"rule {notation!r} has no factor {factor!r}", did_you_mean(factor, parsed.marks)
        )
        require(size > 0, f"the size of {factor!r} must be positive, not {size}")
    require(len(dtypes) in (0, len(parsed.outputs)), f"rule {notation!r} needs one dtype for each output")
    require(0 <= flops < float("inf"), f"flops must be a number of at least 0, not {flops}")

    def rule(call: Call) -> Rule:
        return call.rule(notation, sizes=sizes, dtypes=dtypes, flops=flops, saved=INPUTS)

    given: dict[str, Any] = {"rule": notation, "like": like, "flops": flops, "sizes": sizes, "dtypes": dtypes}
    declaration = {key: value for key, value in given.items() if value}
    own = Definition(name, Family.OTHER, rule, None, arity=(len(parsed.inputs),) * 2, declaration=declaration)
    return own if like is None else _borrow(own, lookup(like, {}))


def _borrow(own: Definition, model: Definition) -> Definition:
    """Give a user's rule a built-in's kernel, which treats each device's slices as whole tensors."""

    def rule(call: Call) -> Rule:
        declared = own.rule(call)
        theirs, _ = apply(model, call.shapes, call.dtypes, call.attrs, call.float_dtype)
        ours, wanted = ([list(shape) for shape in each.output_shapes] for each in (declared, theirs))
        require(ours == wanted, f"its rule gives the shapes {ours}, but {model.name} gives {wanted}")
        require(not theirs.random, f"{model.name} draws random numbers, so its kernel cannot test a rule")
        rigid = not _shrinks_with(theirs, declared)
        factors = tuple(factor._replace(rigid=factor.rigid or rigid) for factor in declared.factors)
        return replace(declared, factors=factors, dtypes=theirs.dtypes, differentiable=theirs.differentiable)

    def kernel(shard: Shard, *inputs: Array) -> Any:
        shapes = tuple(np.shape(x) for x in inputs)
        dtypes = tuple({"f": "float64", "b": "bool"}.get(plain(x).dtype.kind, "int64") for x in inputs)
        try:
            whole, attrs = apply(model, shapes, dtypes, shard.attrs, "float64")
        except InputError as error:  # the rule allowed a wrong cut, which is a finding and not bad input
            raise ValueError(f"{model.name} refuses the slices: {error.problems[0].cause}") from None
        return run_whole(model, whole, attrs, inputs, shard.seed)

    return replace(own, family=model.family, rule=rule, kernel=kernel, kinds=model.kinds)


def _shrinks_with(theirs: Rule, declared: Rule) -> bool:
    """Whether the built-in accepts any sizes that the declared rule does."""
    their_dims, our_dims = ([dim for dims in rule.inputs + rule.outputs for dim in dims] for rule in (theirs, declared))
    given = {dim for dims in theirs.inputs for dim in dims}
    is_plain = all(not factor.rigid and (at,) in given for at, factor in enumerate(theirs.factors))
    is_tied_alike = len(set(zip(their_dims, our_dims, strict=True))) == len(set(their_dims))
    return is_plain and is_tied_alike and all(len(dim) < 2 for dim in their_dims)


def opaque(
    name: str, input_ranks: Sequence[int], output_shapes: Sequence[Shape], output_dtypes: Sequence[str]
) -> Definition:
    """An operator that is kept whole. Its `declaration` is the entry that a user starts from to give it a rule."""
    inputs = [names(rank, f"in{slot}_") for slot, rank in enumerate(input_ranks)]
    outputs = [names(len(shape), f"out{slot}_") for slot, shape in enumerate(output_shapes)]
    sizes = {dim: size for pair in zip(outputs, output_shapes, strict=True) for dim, size in zip(*pair, strict=True)}
    left, right = (", ".join(words(f"{dim}^" for dim in dims) for dims in side) for side in (inputs, outputs))
    return replace(declare(name, f"{left} -> {right}".strip(), sizes=sizes, dtypes=output_dtypes), opaque=True)
