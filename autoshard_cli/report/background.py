"""What lies behind a plan's answer: the model, the search and the baselines."""

from autoshard_cli import figures
from autoshard_cli.figures import counted, duration, percent, size
from autoshard_cli.plan.schema import Baseline, Plan
from autoshard_cli.report.cautions import cautions
from autoshard_cli.report.document import Block, Cell, Facts, ReportTable, Section, Toned
from autoshard_cli.report.phrases import configuration_flags, hardware_text

_SAME = 1e-9


def fits(plan: Plan) -> bool:
    return plan.cost.memory_limit is None or plan.cost.memory_bytes <= plan.cost.memory_limit


def model_and_search(plan: Plan) -> Section:
    model, cost = plan.model, plan.cost
    parameters = counted(model.parameters, "parameter")
    if model.total_parameters not in (None, model.parameters):
        parameters = f"{model.total_parameters:,} parameters, {model.parameters:,} trained"
    if dtypes := sorted({each.dtype for each in plan.parameters if each.trainable}):
        parameters += f" in {' and '.join(dtypes)}"
    by_bytes = plan.origin.options.cost_model == "bytes"
    facts = [
        (
            "Model",
            f"{counted(model.operators, 'operator')}, {parameters}, {figures.flops(model.forward_flops)} forward",
        ),
        ("Sizes", " ".join(f"{name}={extent}" for name, extent in model.dims.items())),
        *(("Note", note) for note in model.notes),
        ("Hardware", hardware_text(plan.hardware)),
        ("Switches", _switches(plan)),
        ("Searched", plan.space),
        ("Gap", _gap(plan)),
        ("Objective", f"{cost.objective:,.0f} in MindSpore's byte cost" if by_bytes else ""),
        ("Recipe", _recipe(plan)),
        ("Gain", ", ".join(_gain(plan, baseline) for baseline in plan.baselines)),
    ]
    return Section("Model and search", [Facts([fact for fact in facts if fact[1]]), *cautions(plan)])


def _switches(plan: Plan) -> str:
    switches = plan.configuration.switches if plan.configuration else ()
    return " ".join(f"{name}={str(value).lower()}" for name, value in switches if value is not None)


def _gap(plan: Plan) -> str:
    if 1 + plan.cost.gap >= figures.MANY_TIMES:
        return f"{figures.change(1, 1 + plan.cost.gap)} the proven lower bound"
    if plan.cost.gap > _SAME:
        return f"{percent(plan.cost.gap)} above the proven lower bound"
    return "0%: proven the best of those searched"


def _recipe(plan: Plan) -> str:
    if plan.recipe is None:
        return ""
    times = [each.step_seconds for each in plan.baselines if each.recipe == plan.recipe]
    same = plan.origin.options.recipe or any(abs(time / plan.cost.step_seconds - 1) < _SAME for time in times if time)
    return f"this plan is {'' if same else 'within 1% of '}the plain recipe {plan.recipe}"


def _name(baseline: Baseline) -> str:
    """The plain baselines keep a pipeline that the user asked for, which their names alone would hide."""
    stages = baseline.configuration.stages if baseline.configuration else 1
    return f"{baseline.name} in {stages} stages" if stages > 1 and baseline.name != "best recipe" else baseline.name


def _gain(plan: Plan, baseline: Baseline) -> str:
    name = _name(baseline)
    if not baseline.fits:
        return f"{name} does not fit"
    speed = baseline.step_seconds / plan.cost.step_seconds if baseline.step_seconds and plan.cost.step_seconds else 1
    if round(speed, 2) == 1:
        return f"level with {name}"
    return f"{max(speed, 1 / speed):.2f}x {'faster' if speed > 1 else 'slower'} than {name}"


def baselines(plan: Plan) -> Section:
    if not plan.baselines:
        return Section("Baselines", [])
    own = Baseline(
        name="this plan", step_seconds=plan.cost.step_seconds, memory_bytes=plan.cost.memory_bytes, fits=fits(plan)
    )
    rows: list[list[Cell]] = [
        [
            Toned(each.name, "strong") if each is own else _name(each),
            duration(each.step_seconds),
            size(each.memory_bytes),
            Toned("yes", "good") if each.fits else Toned("no", "bad"),
            "" if each is own else _baseline_flags(plan, each),
        ]
        for each in (own, *plan.baselines)
    ]
    blocks: list[Block] = [ReportTable(["Plan", ">Step time", ">Memory", "Fits", "Options"], rows)]
    if any(op.pinned for op in plan.ops):
        blocks.append(Toned("The plain baselines, data parallel and FSDP, ignore the graph's pins.", "faint"))
    if plan.origin.options.mesh or plan.origin.options.search != "dp":
        blocks.append(Toned("Give these options in place of --mesh and --search.", "faint"))
    return Section("Baselines", blocks)


def _baseline_flags(plan: Plan, baseline: Baseline) -> str:
    """What to add to the command for these figures."""
    if baseline.configuration is None:
        return f"--recipe {baseline.recipe}" if baseline.recipe else ""
    if baseline.configuration.recipe is None:
        return "none: the batch does not divide among the devices"
    flags = [f"--target {plan.target}", configuration_flags(baseline.configuration)]
    if baseline.name == "FSDP" and baseline.configuration.zero is None:
        flags.append("--optimizer-shard")
    if not baseline.fits:
        flags.append("--memory none")
    return " ".join(flags)


def refusals(plan: Plan) -> Section:
    facts = [(each.target, each.reason) for each in plan.alternatives if each.reason]
    return Section("Frameworks without a plan", [Facts(facts)] if facts else [])
