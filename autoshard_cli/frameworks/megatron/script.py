"""A plan as launch flags for Megatron-LM, in a file for bash to source."""

import shlex
from itertools import groupby

from autoshard_cli.frameworks.megatron.cluster import Cluster
from autoshard_cli.frameworks.megatron.layout_flags import environment, parallel_flags, precision_flags
from autoshard_cli.frameworks.megatron.model import MegatronModel
from autoshard_cli.frameworks.megatron.model_flags import Flags, model_flags
from autoshard_cli.frameworks.megatron.model_limits import departures
from autoshard_cli.frameworks.source import render
from autoshard_cli.plan.schema import Plan


def launch_script(megatron: MegatronModel, cluster: Cluster, batch: int, plan: Plan) -> str:
    configuration = plan.configuration
    assert configuration and configuration.recipe
    recipe = configuration.recipe
    vocab = plan.model.padded.get("vocabulary", megatron.model.vocab)
    return render(
        "megatron.sh.jinja",
        plan,
        recipe=recipe,
        script="pretrain_hybrid.py" if megatron.is_hybrid else "pretrain_gpt.py",
        environment=environment(recipe, configuration, cluster),
        notes=departures(megatron),
        parallel=spelled(parallel_flags(megatron, recipe, configuration, cluster, batch)),
        model=spelled(model_flags(megatron, vocab) | precision_flags(configuration)),
    )


def spelled(flags: Flags) -> list[str]:
    """A line of bash for each flag that is set."""
    return [
        shlex.join([flag, *_words(value)]) for flag, value in flags.items() if value is not False and value is not None
    ]


def _words(value: object) -> list[str]:
    if value is True:
        return []
    if isinstance(value, tuple):
        return list(value)
    return [_pattern(value) if isinstance(value, list) else str(value)]


def _pattern(layers: list[bool]) -> str:
    """As [0]*3+[1]*58, or ([1]*1+[0]*1)*18."""
    period = next(n for n in range(1, len(layers) + 1) if layers == layers[:n] * (len(layers) // n))
    runs = "+".join(f"[{int(value)}]*{len(list(run))}" for value, run in groupby(layers[:period]))
    return runs if period == len(layers) else f"({runs})*{len(layers) // period}"
