"""Let a twin shrink the long sizes that attributes hold in place, such as the height of an upsampled image.

An operator that computes such a size whole on every device moves no data along it. The plan is therefore tested just as
well by any function along that size, provided that one device runs the same function.
"""

from functools import cache
from itertools import chain

import numpy
from msgspec.structs import replace

from autoshard_cli.errors import InputError
from autoshard_cli.graph.model import Graph, Op
from autoshard_cli.ops.arrays import conform
from autoshard_cli.ops.rule import Rule
from autoshard_cli.verify.executable import Executable, Instruction
from autoshard_cli.verify.reference import run_op

_WIDEST_WINDOW = 16


def without_fixed_sizes(graph: Graph, executable: Executable, longest: int) -> tuple[Graph, set[str]]:
    """The graph with fixed sizes above `longest` free to shrink, and the operators that had some."""
    freed = cache(_freed)
    names = {op.name for op in graph.ops if _can_be_cropped(op, executable.instructions[op.name], longest)}
    ops = tuple(replace(op, rule=freed(op.rule, longest)) if op.name in names else op for op in graph.ops)
    return replace(graph, ops=ops), names


def _can_be_cropped(op: Op, instruction: Instruction, longest: int) -> bool:
    rule = op.rule
    long = [at for at, factor in enumerate(rule.factors) if factor.rigid and factor.size > longest]
    exchanged = [at for exchange in rule.exchanges for at in exchange.over]
    if any(instruction.factors[at] for at in long + exchanged) or any(instruction.exchanges):
        return False
    if any(each.layout.partial for each in instruction.inputs):  # a term of a sum needs the real, linear kernel
        return False
    # A window's taps are a whole dimension that no output has. They make nothing else large.
    alone = {dim[0] for dims in rule.inputs for dim in dims if len(dim) == 1}
    taps = alone.difference(*chain(*rule.outputs))
    return any(at not in taps or rule.factors[at].size > _WIDEST_WINDOW for at in long)


def _freed(rule: Rule, longest: int) -> Rule:
    return replace(rule, factors=tuple(f._replace(rigid=f.rigid and f.size <= longest) for f in rule.factors))


def with_stand_ins(twin: Graph, executable: Executable, cropped: set[str]) -> tuple[Graph, Executable, list[str]]:
    """Replace each cropped operator's kernel that cannot work at the twin's sizes, and name those operators."""
    ops, instructions, replaced = [], dict(executable.instructions), []
    for op in twin.ops:
        if op.name in cropped and not _kernel_works(twin, op):
            replaced.append(op.name)
            instructions[op.name] = instructions[op.name]._replace(exchanges=())
            rule = replace(op.rule, exchanges=(), linear=False)
            ops.append(replace(op, definition=replace(op.definition, kernel=None), rule=rule))
        else:
            ops.append(op)
    return replace(twin, ops=tuple(ops)), replace(executable, instructions=instructions), replaced


def _kernel_works(twin: Graph, op: Op) -> bool:
    if op.rule.exchanges:  # whether it asks for a halo depends on its sizes
        return False
    random, tensors = numpy.random.default_rng(0), [twin.tensors[name] for name in op.inputs]
    try:
        outputs = run_op(op, [conform(random.uniform(1, 9, each.shape), each.dtype) for each in tensors])
    except (InputError, ValueError, IndexError, TypeError, AttributeError):
        return False
    is_telling = all(numpy.size(value) == 1 or numpy.ptp(value * 1.0) > 0 for value in outputs)  # not padding alone
    return is_telling and tuple(map(numpy.shape, outputs)) == op.rule.output_shapes
