"""How far a predicted step time can be trusted, from the errors on measured runs that the fit had not seen."""

from typing import NamedTuple

from autoshard_cli.frameworks.base import Workload
from autoshard_cli.frameworks.registry import framework
from autoshard_cli.readers.topology_file import Checked, fitted

EVERY_RUN = "every run"


class Confidence(NamedTuple):
    low: float  # measured over predicted time: four comparable runs in five lie between these
    high: float
    unchecked: list[str]  # what the plan has that no comparable run had


def kind_of(workload: Workload, target: str) -> str:
    """Runs of one kind are comparable."""
    model = "with experts" if workload.structure.experts.factors else "dense"
    return f"{target} on {workload.topology.device.platform}, {model}"


def confidence(workload: Workload, target: str) -> Confidence:
    """Outside what was checked, the range also takes in that of every run, whatever its stack and its age."""
    kinds = fitted().checked
    own, every = kinds.get(kind_of(workload, target)), kinds[EVERY_RUN]
    unchecked = _unchecked(workload, target, own, kinds)
    ranges = [each.range for each in (own, every if unchecked else None) if each]
    return Confidence(min(1, *(low for low, _ in ranges)), max(1, *(high for _, high in ranges)), unchecked)


def _unchecked(workload: Workload, target: str, own: Checked | None, kinds: dict[str, Checked]) -> list[str]:
    topology, options, found = workload.topology, workload.options, []
    device, nearest = topology.device, own or kinds[EVERY_RUN]
    if not workload.structure.mixers:
        found.append("a model that is not a transformer")
    if not workload.training:
        found.append("inference")
    if device.name not in nearest.devices:
        found.append(f"the device {device.name}")
    if target == "any":
        found.append("a plan for no framework")
    elif own is None and f"{target} on {device.platform}, dense" in kinds:
        found.append(f"experts in {framework(target).title}")
    elif own is None and device.name in nearest.devices:
        found.append(f"{framework(target).title} on {device.name}")
    if workload.precision not in nearest.precisions:
        found.append(f"the precision {workload.precision or workload.graph.dtype}")
    if topology.devices > nearest.most_devices:
        found.append(f"over {nearest.most_devices:,} devices")
    if workload.structure.mixers and workload.structure.sequence.extent > nearest.longest_sequence:
        found.append(f"sequences over {nearest.longest_sequence:,}")
    if options.offload in ("optimizer", "parameters"):
        found.append("offloading")
    return found
