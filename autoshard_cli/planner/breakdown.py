"""Where a solution's time and memory go."""

import numpy as np

from autoshard_cli.cost.channels import BACKWARD, COMPUTE, EXCHANGE, FORWARD, MOVE, PARAMETER, REDONE, Channel
from autoshard_cli.plan.schema import StageCost
from autoshard_cli.search.solution import Solution

_MEMORY_KINDS = {
    "weights": [Channel.WEIGHTS],
    "gradients": [Channel.GRADIENTS, Channel.LATE],
    "optimizer": [Channel.OPTIMIZER],
    "activations": [Channel.SAVED, Channel.HELD],
    "temporaries": [Channel.WORKING, Channel.BUFFERS, Channel.SEND_BUFFERS],
}


def time_by_kind(solution: Solution) -> dict[str, float]:
    """On the slowest stage. Communication counts only where compute does not hide it."""
    evaluator, values, passes = solution.evaluator, solution.values, solution.problem.passes
    each, once = solution.outcome.focus
    in_passes, in_step = passes * evaluator.counts[each] @ values, evaluator.counts[once] @ values
    stage_seconds = evaluator.stage_seconds(values)[0]
    seconds = {
        "compute": in_passes[COMPUTE].sum(),
        "recomputation": passes * (evaluator.redone[each] @ values[:, REDONE]).sum(),
        "operator_collectives": in_passes[EXCHANGE].sum(),
        "redistribution": in_passes[MOVE].sum(),
        "parameter_traffic": in_passes[PARAMETER].sum(),
        "gradient_sync": in_step[Channel.SYNC] + evaluator.ties[once] @ values[:, Channel.TIE],
        "pipeline_sends": passes * (1 + evaluator.training) * evaluator.sends[each] @ values[:, Channel.SEND],
        "bubble": evaluator.partition.turns(passes, each) @ stage_seconds - passes * stage_seconds[each],
        "optimizer": in_step[Channel.UPDATE],
    }
    return {kind: float(figure) for kind, figure in seconds.items()}


def memory_by_kind(solution: Solution, place: int) -> dict[str, int]:
    totals = (solution.evaluator.memory_weights(solution.problem.passes, place) * solution.values).sum(0)
    return {kind: round(totals[channels].sum()) for kind, channels in _MEMORY_KINDS.items()}


def stage_costs(solution: Solution) -> list[StageCost]:
    evaluator, values = solution.evaluator, solution.values
    memory = evaluator.memory_by_place(values, solution.problem.passes)
    sends = evaluator.sends @ values[:, Channel.SEND]
    forward = evaluator.counts @ values[:, FORWARD].sum(1) + sends
    backward = evaluator.counts @ values[:, BACKWARD].sum(1) + evaluator.redone @ values[:, REDONE].sum(1)
    starts = [0, *(evaluator.stage_ends[:-1] + 1)]
    by_kind = solution.stage_memory or [
        memory_by_kind(solution, start + int(memory[start : end + 1].argmax()))
        for start, end in zip(starts, evaluator.stage_ends, strict=True)
    ]
    return [
        StageCost(
            forward_seconds=forward[stage],
            backward_seconds=backward[stage] + sends[stage] * evaluator.training,
            memory=kinds,
        )
        for stage, kinds in enumerate(by_kind)
    ]


def live_at_peak(solution: Solution) -> list[str]:
    evaluator, cost_graph = solution.evaluator, solution.problem.cost_graph
    alive = evaluator.alive_at(solution.outcome.peak)
    occurrences = np.sort(evaluator.spans.occurrences[alive[solution.values.ravel()[evaluator.spans.cells[alive]] > 0]])
    return list(dict.fromkeys(cost_graph.occurring_tensors[each] for each in occurrences.tolist()))
