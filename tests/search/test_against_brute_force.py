"""The search against every combination of choices, each costed by the evaluator alone."""

from collections import defaultdict
from itertools import chain, product
from math import prod

import pytest
from msgspec.structs import replace

from autoshard_cli import api
from autoshard_cli.factoring import divisors
from autoshard_cli.plan.options import Options
from autoshard_cli.planner.request import Request, workload_of
from autoshard_cli.planner.schedules import Schedules
from autoshard_cli.planner.setup import Setup
from autoshard_cli.readers.topology_file import read_topology
from autoshard_cli.search import problem, screening
from autoshard_cli.search.agenda import BUDGET, Agenda
from autoshard_cli.search.branch import Goal
from autoshard_cli.search.joint import JointSearch
from autoshard_cli.search.least_memory import smallest
from autoshard_cli.search.pipeline import whole
from autoshard_cli.search.recompute import Amount
from autoshard_cli.search.solution import Solution
from autoshard_cli.search.tasks import MeshTask, UnboundedMesh
from autoshard_cli.sharding.mesh import AxisUse, Mesh
from autoshard_cli.sharding.storage import Storage
from tests.graphs import document, every_strategy, load, op, random_document

ONE_PASS = {"target": "any", "recompute": "none", "pipeline": 1, "set": {"grad_accumulation_step": 1}}


def every_outcome(graph, devices, phase):
    context = Setup(Request.of(workload_of(graph, read_topology(None, devices), Options(phase=phase)), "any")).timed
    costs, evaluator = (
        context.problem(Mesh.of((devices, AxisUse.FREE)), devices, 1),
        context.evaluator(whole(graph), Amount("none")),
    )
    if prod(costs.domains) > 6000:
        return []
    return [Solution.of(None, costs, evaluator, picks).outcome for picks in product(*map(range, costs.domains))]


@pytest.mark.parametrize("seed", range(24))
def test_the_plan_is_the_best_that_fits_under_any_limit(seed):
    devices, phase = (2, 3)[seed % 2], "inference" if seed % 4 == 3 else "training"
    graphs = (load(random_document(100 * seed + attempt, 3 + seed % 2)) for attempt in range(100))
    graph, outcomes = next((each, found) for each in graphs if (found := every_outcome(each, devices, phase)))
    fastest = min(outcomes, key=lambda outcome: outcome.seconds)
    least = min(outcome.memory for outcome in outcomes)
    for share in (1, 0.7, 0.3, 0.05, 0):
        limit = int(least + share * (fastest.memory - least)) + 1
        best = min(outcome.seconds for outcome in outcomes if outcome.memory <= limit)
        cost = api.plan(graph, devices=devices, memory=limit, phase=phase, **ONE_PASS).cost
        assert cost.memory_bytes <= limit
        assert cost.lower_bound <= best * (1 + 1e-9)
        assert cost.objective == pytest.approx(best, rel=1e-9)
        assert cost.gap == 0
    with pytest.raises(api.NoPlanFitsError) as refusal:
        api.plan(graph, devices=devices, memory=int(least) - 1, phase=phase, **ONE_PASS)
    assert refusal.value.least == round(least)


def every_scheduled_outcome(setup, schedules):
    for schedule in schedules:
        for space, (partition, series) in product(schedule.spaces, schedule.pipelines()):
            costs = schedule.problem(setup.timed, space)
            for amount in chain(*series) if partition.schedule(schedule.passes).is_valid else ():
                evaluator = setup.timed.evaluator(partition, amount)
                every = product(*map(range, costs.domains))
                yield schedule, space, [Solution.of(space, costs, evaluator, picks).outcome for picks in every]


@pytest.mark.parametrize(("widths", "batch"), [([12288, 768, 12288], 4), ([768, 3072, 768], 24576)])
def test_pipelines_microbatches_and_recomputation_with_every_bound_on_the_way(widths, batch, monkeypatch):
    """On meshes with a data axis, which are the ones that are bounded together."""
    products = op("a", "MatMul", "x", "w0"), op("b", "MatMul", "a", "w1")
    graph = load(document({"x": [batch, widths[0]]}, {"w0": widths[:2], "w1": widths[1:]}, *products, loss="b"))
    request = Request.of(workload_of(graph, read_topology(None, 4), Options()), "any")
    setup = Setup(request, storages=lambda _: (Storage(), Storage(3)))

    def meshes(devices):
        return [Mesh.of((n, AxisUse.DATA), (devices // n, AxisUse.MODEL)) for n in divisors(devices)]

    offered = Schedules(request, setup.timed).of(meshes, [1, 2])
    schedules = [replace(each, recut=None) for each in offered if each.passes <= 4]
    outcomes = defaultdict(list)
    for schedule, space, found in every_scheduled_outcome(setup, schedules):
        outcomes[schedule, space] += found
    everything = list(chain(*outcomes.values()))
    assert {schedule.stages for schedule, _ in outcomes} == {1, 2}

    monkeypatch.setattr(screening, "_FEW", 0)
    queued, add = [], Agenda.add
    monkeypatch.setattr(Agenda, "add", lambda self, *entry: (queued.append(entry[1:]), add(self, *entry)))
    least, roomy = min(each.memory for each in everything), min(everything, key=lambda each: each.seconds).memory
    for share in (0, 0.2, 0.6, 1):
        goal = Goal(least + share * (roomy - least), tolerance=1e-10)
        queued.clear()
        bound = JointSearch(setup.timed, schedules, goal).run(BUDGET)
        best = min(each.seconds for each in everything if each.memory <= goal.limit)
        assert (goal.best.outcome.seconds, bound) == pytest.approx((best, best), rel=1e-9)
        of_meshes = [(bound, task) for bound, task in queued if isinstance(task, UnboundedMesh | MeshTask)]
        assert of_meshes
        for bound, (schedule, mesh, *_) in of_meshes:
            assert all(
                bound <= each.seconds * (1 + 1e-9) for each in outcomes[schedule, mesh] if goal.limit >= each.memory
            )
    assert smallest(setup.timed, schedules, BUDGET).outcome.memory == pytest.approx(least, rel=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_no_combination_of_pins_beats_the_search(seed):
    drawn = random_document(seed, 2)
    graph, costs = load(drawn), []
    for strategies in product(*(every_strategy(each.rule, 4) for each in graph.ops)):
        ops = [each | {"strategy": strategy} for each, strategy in zip(drawn["ops"], strategies, strict=True)]
        costs.append(api.plan(load(drawn | {"ops": ops}), devices=4).cost.objective)
    assert api.plan(graph, devices=4, zero=0, target="any").cost.objective <= min(costs) * (1 + 1e-9)


def test_terms_that_are_alike_are_looked_up_once_with_the_same_result(monkeypatch):
    graph = load(random_document(5, 40))
    one_by_one = api.plan(graph, devices=6, search="recursive")
    monkeypatch.setattr(problem, "_MANY_TERMS", 0)
    assert api.plan(graph, devices=6, search="recursive") == one_by_one
