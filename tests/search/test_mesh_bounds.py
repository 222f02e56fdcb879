"""The bounds on many meshes at once, against plans that the solver finds on each mesh alone."""

from collections import defaultdict
from random import Random

import numpy as np
import pytest

from autoshard_cli.plan.options import Options
from autoshard_cli.planner.request import Request, workload_of
from autoshard_cli.planner.schedules import Schedules
from autoshard_cli.planner.setup import Setup
from autoshard_cli.planner.spaces import choose_spaces
from autoshard_cli.readers.topology_file import read_topology
from autoshard_cli.search.branch import Branch, Goal
from autoshard_cli.search.fewer_passes import FewerPasses
from autoshard_cli.search.mean_stage import PRICES, MeanStages
from autoshard_cli.search.mesh_bounds import MeshBounds
from autoshard_cli.search.pipeline_table import table_of
from tests.graphs import load

MIXTRAL = {"model_type": "mixtral", "hidden_size": 1536, "intermediate_size": 6144, "num_attention_heads": 12}
MIXTRAL |= {"num_key_value_heads": 4, "num_hidden_layers": 17, "vocab_size": 30720, "max_position_embeddings": 3072}


def on_meshes(limit, count):
    """Some meshes of each sort, with their schedules and tables."""
    request = Request.of(workload_of(load(MIXTRAL, batch=24), read_topology(None, 48), Options()), "any")
    context = Setup(request).timed
    schedules, terms, alike = Schedules(request, context), MeanStages(context), defaultdict(list)
    offered = schedules.of(choose_spaces(request, context.cost_graph).of, [1, 2, 3, 6])
    for schedule, mesh in Random(0).sample([(each, mesh) for each in offered for mesh in each.spaces], count):
        table = table_of(context.cost_graph, schedule.pipelines())
        figures = context.ideal_figures(table, schedule.passes)
        seconds, memory = table.bounds(figures, schedule.passes)
        if (may_fit := (seconds < np.inf) & (memory <= limit)).any():
            alike[mesh.roles].append((schedule, table, mesh, terms.of(table, figures, may_fit, schedule.passes, limit)))
    for tasks in alike.values():
        *_, meshes, stages = zip(*tasks, strict=True)
        yield context, tasks, MeshBounds(context, Goal(limit, 0), terms, meshes, stages, None)


def plans(context, schedule, mesh, row):
    """The fastest, and others as memory gets dearer."""
    evaluator = context.evaluator(row.partition, row.amount)
    branch = Branch(Goal(np.inf, 0), mesh, schedule.problem(context, mesh), evaluator)
    plan = branch.solution([0] * len(branch.problem.domains))
    for share in (0, 0, 0.3):
        outcome, passes = plan.outcome, schedule.passes
        memory = share * outcome.seconds / outcome.memory * evaluator.memory_weights(passes, outcome.peak)
        weights = evaluator.time_weights(passes, outcome.focus) + memory
        yield (plan := branch.solve(weights)[0])


@pytest.mark.parametrize("limit", [np.inf, 5 * 2**30])
def test_no_plan_that_fits_is_under_its_rows_bound(limit):
    draw, ratios = Random(1), []
    for context, tasks, bounds in on_meshes(limit, 40):
        rough, prices = bounds.by_parameters()
        other_prices = [draw.randrange(len(PRICES)) for _ in tasks]
        by_row = map(np.maximum, bounds.by_elimination(prices)[0], bounds.by_elimination(other_prices)[0])
        for (schedule, table, mesh, _), least, rows in zip(tasks, rough, by_row, strict=True):
            for row in {int(rows.argmin()), draw.choice(np.flatnonzero(rows < np.inf))}:
                for plan in plans(context, schedule, mesh, table.rows[row]):
                    if plan.outcome.memory <= limit:
                        ratios.append(max(least, rows[row]) / plan.outcome.seconds)
    assert len(ratios) > 30
    assert 0.95 < max(ratios) <= 1 + 1e-9
    assert np.median(ratios) > 0.8


def test_a_bound_inherited_from_fewer_microbatches_is_under_the_meshs_own():
    inherited, own = [], []
    for context, tasks, bounds in on_meshes(np.inf, 300):
        fewer_passes, excesses = FewerPasses(context), bounds.by_elimination([0] * len(tasks))[1]
        for (schedule, _, mesh, stage), excess in sorted(
            zip(tasks, excesses, strict=True), key=lambda x: x[0][0].passes
        ):
            if least := fewer_passes.least(schedule, mesh, stage.stretch):
                inherited.append(least)
                own.append(stage.shared + excess)
            fewer_passes.note(schedule, mesh, stage.stretch, stage.shared + excess)
    assert len(own) > 100
    assert 0.9 < np.divide(inherited, own).max() <= 1 + 1e-9
