"""Which meshes are searched: all of them for a small graph, and for a large one those with a data axis."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import gcd

from msgspec import Struct
from msgspec.structs import replace

from autoshard_cli.errors import InputError
from autoshard_cli.factoring import divisors
from autoshard_cli.planner.request import Request
from autoshard_cli.search.context import SearchContext
from autoshard_cli.search.cost_graph import CostGraph
from autoshard_cli.search.solution import Chosen
from autoshard_cli.sharding.candidates import cuttable
from autoshard_cli.sharding.fixed_order import BatchStrategy, FixedOrder
from autoshard_cli.sharding.layout import Matrix, common_matrix
from autoshard_cli.sharding.mesh import AxisUse, Mesh, Space, factorisations
from autoshard_cli.sharding.site import Site, Use

_FEW_DEVICES = 16
_HELD_BY_MESHES = 16  # on up to so many devices, meshes of up to four axes hold all of MindSpore's plans
_SMALL_AXIS = 8
_QUICK = 40_000  # terms, times the cube of the number of the device count's divisors
_FEW_CANDIDATES = 256  # of one operator
_BEARABLE = 2e8  # table entries, over all meshes


class Spaces(Struct, frozen=True):
    words: str
    of: Callable[[int], Sequence[Space | Chosen]]  # given the devices of one stage
    exact: bool = True  # small enough to be searched with no tolerance


def choose_spaces(request: Request, cost_graph: CostGraph) -> Spaces:
    options = request.options
    if request.framework.layouts == "fixed order":
        return Spaces(
            "MindSpore's candidates", lambda devices: [request.framework.fixed_order(request.workload, devices)]
        )
    by_replica = isinstance(options.microbatch, int) and not request.plain
    if mesh := options.mesh:
        if len([size for size in mesh if size > 1]) > request.framework.most_axes:
            raise InputError(
                f"--mesh may have at most {request.framework.most_axes} axes for target {request.framework.name}"
            )
        roles = [[AxisUse.DATA] * n + [AxisUse.MODEL] * (len(mesh) - n) for n in range(len(mesh) + 1)]
        meshes = [
            Mesh.of(*zip(mesh, each, strict=True)) for each in (roles if by_replica else [[AxisUse.FREE] * len(mesh)])
        ]
        small = _work(cost_graph, [meshes[0].matrix]) <= _BEARABLE and not cost_graph.tied
        return Spaces(f"the mesh {'x'.join(map(str, mesh))}", lambda _: meshes, small)

    # Each count of stages has the family that it would have if it were asked for, so `--pipeline` opens nothing new.
    family = cache(partial(_family, request, cost_graph, by_replica))
    first = family(request.devices // (1 if request.stages == "auto" else request.stages))
    loose = request.framework.fixed_order(request.workload, request.devices)
    meshes_suffice = request.devices <= _HELD_BY_MESHES or request.devices % 8 != 0
    if request.framework.one_mesh or request.plain or by_replica or meshes_suffice:
        return Spaces(first.words, lambda devices: family(devices).of(devices), first.exact)
    extra = [loose] if is_quickly_solved(cost_graph, loose) else []
    return Spaces(
        f"{first.words}, and a device matrix for each operator" if extra else first.words,
        lambda devices: [*family(devices).of(devices), *(extra if devices == request.devices else ())],
        first.exact,
    )


def is_quickly_solved(cost_graph: CostGraph, space: FixedOrder) -> bool:
    if len(cost_graph.terms) * len(divisors(space.devices)) ** 3 > _QUICK:
        return False
    sites = (site for site in set(cost_graph.analysis.sites) if site.pin is None)
    return all(space.candidates(site, 1).count <= _FEW_CANDIDATES for site in sites)


def _family(request: Request, cost_graph: CostGraph, by_replica: bool, devices: int) -> Spaces:
    analysis = cost_graph.analysis
    # Many layers mean many schedules, and often a binding limit: each mesh is solved over and over.
    bearable = _BEARABLE / (16 if cost_graph.tied and not request.plain and request.admits(recompute="full") else 1)
    for axes in range(0 if by_replica else request.framework.most_axes, 2, -1):
        if _work(cost_graph, list(factorisations(devices, axes))) <= bearable:
            return _free(axes, exact=not cost_graph.tied)
    traced = all(site.batch is not None for site in analysis.sites if site.rule.work)
    if not by_replica and (request.plain or not traced):
        return _free(2, exact=False)
    node = max(request.topology.levels[0].size, _SMALL_AXIS)
    meshes = _with_data_axis(cost_graph, devices, node)
    words = f"every mesh of a data axis and up to 2 more, of which the inner one has at most {node} devices"
    if devices // gcd(devices, analysis.batch.size) > node and analysis.batch.size <= node:
        deep = (matrix for matrix in factorisations(devices, 3) if len(matrix) == 3 and matrix[-1] <= node)
        meshes += [Mesh(matrix, (AxisUse.MODEL,) * 3) for matrix in deep]
        words += ", or of 3 such axes and no data axis"
    if request.devices <= _FEW_DEVICES and not by_replica:
        # Two free axes can do all that one can, or two that are held to their jobs.
        free = _free_meshes(2, devices)
        meshes = [*(free[1:] or free), *(mesh for mesh in meshes if len(mesh.matrix) > 2)]
        words = f"every mesh of up to 2 axes, and {words}"
    return Spaces(words, lambda _: meshes, exact=False)


def beside_pins(spaces: Spaces, request: Request, context: SearchContext) -> Spaces:
    """For a target with one mesh, the meshes on which the pins lie too. If there is none, export names the pin."""

    def fits(space: Space | Chosen, devices: int) -> bool:
        matrix: Matrix | None = space.matrix if isinstance(space, Mesh) else ()
        for site in context.pins:
            matrix = None if matrix is None else common_matrix(matrix, context.pinned(site, devices).matrix)
        return matrix is not None and len(matrix) <= request.framework.most_axes

    def meshes(devices: int) -> Sequence[Space | Chosen]:
        return [space for space in spaces.of(devices) if fits(space, devices)] or spaces.of(devices)

    return replace(spaces, of=meshes) if request.framework.one_mesh and context.pins else spaces


def by_heuristic(request: Request, context: SearchContext) -> Spaces:
    from autoshard_cli.search.propagation import propagate
    from autoshard_cli.search.recursive import Recursion

    @cache
    def chosen(devices: int) -> list[Chosen]:
        space = request.framework.fixed_order(request.workload, devices)
        if request.options.search == "recursive":
            return list(map(Chosen, Recursion(context, space).results()))
        return [Chosen(propagate(context.problem(space, devices, 1)))]

    return Spaces(f"strategies in MindSpore's order, by {request.options.search} search", chosen, exact=False)


def batch_only(request: Request, cost_graph: CostGraph) -> Spaces:
    if request.plain or request.framework.layouts == "fixed order":
        left = request.options.settings.repeat_axis == "left"
        return Spaces("the batch strategy", lambda devices: [BatchStrategy(devices, left)])

    def meshes(devices: int) -> list[Mesh]:
        replicas = gcd(devices, cost_graph.analysis.batch.size)
        return [Mesh.of((replicas, AxisUse.DATA), (devices // replicas, AxisUse.IDLE))]

    return Spaces("the batch strategy", meshes)


def _free(axes: int, exact: bool) -> Spaces:
    return Spaces(f"every mesh of up to {axes} axes", partial(_free_meshes, axes), exact)


def _free_meshes(axes: int, devices: int) -> list[Mesh]:
    return [Mesh(matrix, (AxisUse.FREE,) * len(matrix)) for matrix in sorted(factorisations(devices, axes), key=len)]


def _with_data_axis(cost_graph: CostGraph, devices: int, longest: int) -> list[Mesh]:
    analysis, meshes = cost_graph.analysis, []
    for replicas in reversed(divisors(gcd(devices, analysis.batch.size))):
        for rest in factorisations(devices // replicas, 2):
            if len(rest) == 2 and rest[1] > longest:
                continue
            data, models = (replicas, AxisUse.SHARED_DATA), [(size, AxisUse.MODEL) for size in rest]
            meshes.append(Mesh.of(data, *models))
            if rest and analysis.experts.size % rest[0] == 0:
                meshes.append(Mesh.of(data, (rest[0], AxisUse.EXPERT), *models[1:]))
    return sorted(meshes, key=lambda mesh: len(mesh.matrix))


def _work(cost_graph: CostGraph, matrices: Sequence[Matrix]) -> float:
    sites = {each for each in cost_graph.variables if isinstance(each, Site) and each.pin is None}
    edges = {frozenset(scope) for subject, scope in cost_graph.terms if isinstance(subject, Use) and len(scope) == 2}
    branches = len(edges) >= len(cost_graph.variables) - len(cost_graph.storage_variables)
    choices = [1 + len(cuttable(site.rule)) for site in sites]
    domains = [[count ** len(matrix) for count in choices] for matrix in matrices]
    return sum(60_000 * len(cost_graph.terms) + sum(60 * d**2 + branches * d**3 for d in each) for each in domains)
