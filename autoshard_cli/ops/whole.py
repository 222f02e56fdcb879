"""Run a kernel on one device that holds every tensor whole."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any

from autoshard_cli.ops.kernel import Array, Shard
from autoshard_cli.ops.registry import Definition
from autoshard_cli.ops.rule import Rule
from autoshard_cli.ops.slicing import pad


def run_whole(
    definition: Definition, rule: Rule, attrs: Mapping[str, Any], inputs: Sequence[Array], seed: int = 0
) -> tuple[Array, ...]:
    """With nobody to exchange with, a device gets back what it gave, and a halo is all edge."""
    assert definition.kernel is not None
    sizes = tuple(factor.size for factor in rule.factors)
    result = definition.kernel(Shard(rule, attrs, sizes, (0,) * len(sizes), seed), *inputs)
    if isinstance(result, Generator):
        steps, reply = result, None
        try:
            for exchange in rule.exchanges:
                share = steps.send(reply)
                reply = pad(share.value, exchange.dim or 0, *exchange.halo, share.fill)
            steps.send(reply)
        except StopIteration as stop:
            result = stop.value
    return result if isinstance(result, tuple) else (result,)
