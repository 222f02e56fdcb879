"""Run exported modules under torchrun, on gloo over loopback. One launch takes many jobs, since starting is slow."""

import os
import subprocess
import sys
import traceback
import types
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.utils._python_dispatch import TorchDispatchMode

from samples.torch import model as sample

ROOT = Path(__file__).parents[2]
KINDS = {
    "allreduce_": "AllReduce",
    "_allgather_base_": "AllGather",
    "_reduce_scatter_base_": "ReduceScatter",
    "alltoall_base_": "AllToAll",
    "send": "Send",
    "recv_": "Receive",
    "broadcast_": "Broadcast",
}
BY_NAME = StateDictOptions(flatten_optimizer_state_dict=True)  # each stage has its own groups of parameters
_MESHES = {}  # jobs share process groups, each of which keeps threads busy


class Collectives(TorchDispatchMode):
    """The kind, the group and the bytes of every collective that PyTorch dispatches, but for taking in the batch."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, kinds, args=(), kwargs=None):
        if "c10d" in function.namespace:
            flat = torch.utils._pytree.tree_leaves(args)
            group = next(dist.ProcessGroup.unbox(each) for each in flat if isinstance(each, torch.ScriptObject))
            size = max(each.nbytes for each in flat if isinstance(each, torch.Tensor))
            if not any(
                frame.f_code.co_name in ("require_agreement", "_arrive") for frame, _ in traceback.walk_stack(None)
            ):
                self.seen.append((KINDS[function._opname], dist.get_process_group_ranks(group), size))
        return function(*args, **kwargs or {})


def planned_collectives(plan):
    """In one forward pass."""
    kinds = {"Permute": "AllToAll"}
    steps = [step for step in plan.comm if step.group and step.role != "mirror"]
    return [(kinds.get(step.kind, step.kind), plan.groups[step.group], step.bytes) for step in steps]


class Predictor(torch.nn.Module):
    """The sample's Llama, with a second input and optional dropout."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.llama, self.dropout = sample.build(), dropout

    def forward(self, input_ids, target):
        hidden = torch.nn.functional.dropout(self.llama.model(input_ids).last_hidden_state, self.dropout)
        return (self.llama.lm_head(hidden) - target).square().mean()


def weighted_sum(results):
    """A scalar that every element of every float result moves in its own way."""
    floats = [x for x in results if x.is_floating_point()]
    return sum((x * torch.arange(x.numel(), dtype=x.dtype).cos().view(x.shape)).sum() for x in floats)


def first(results):
    return results[0]


def module_of(source):
    module = sys.modules["plan"] = types.ModuleType("plan")
    exec(source, vars(module))
    return module


def _fed(module, name, x, feed):
    """What this rank passes of a whole input. The feeds "by rank" are mistakes."""
    if "by rank" in feed and name in module.BATCH_DIMS:
        x = x.roll(dist.get_rank(), 0)
    if "own" in feed and name in module.BATCH_DIMS:
        x = x.chunk(module.REPLICAS, module.BATCH_DIMS[name])[module.replica()]
    return x


def _of_every_rank(own):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, own)
    return found


def _call(module, sharded, batch, feed):
    results = sharded(**{name: _fed(module, name, x, feed) for name, x in batch.items()})
    return results if isinstance(results, tuple) else [results]


def _adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def resumed(sharded, optimizer, fresh, make_optimizer, folder):
    """The `fresh` model and a new optimizer, from a checkpoint of the others."""
    dcp.save(dict(enumerate(get_state_dict(sharded, optimizer, options=BY_NAME))), checkpoint_id=folder)
    optimizer = make_optimizer(fresh)
    state = dict(enumerate(get_state_dict(fresh, optimizer, options=BY_NAME)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(fresh, optimizer, model_state_dict=state[0], optim_state_dict=state[1], options=BY_NAME)
    return fresh, optimizer


def _train(source, model, batches, criterion=weighted_sum, feed="whole", max_norm=None, checkpoint=None):
    """With several batches, an optimizer step for each. Results, gradients and collectives are the first's."""
    torch.manual_seed(dist.get_rank())
    module = module_of(source)
    shape = (module.STAGES, *module.MESH.values())
    _MESHES[shape] = _MESHES.get(shape) or module.make_mesh()
    sharded = module.parallelize(torch.export.load(model) if isinstance(model, Path) else model, _MESHES[shape])
    parameters = dict(sharded.named_parameters())
    optimizer = len(batches) > 1 and _adamw(sharded)
    parameters.pop(module.OTHER_STAGES, None)
    report = {"losses": [], "norms": [], "stored": {name: list(x.to_local().shape) for name, x in parameters.items()}}
    report |= {"replicas": module.REPLICAS, "held": _of_every_rank(set(sharded.state_dict()))}
    for batch in batches:
        if checkpoint and batch is batches[-1]:
            fresh = module.parallelize(model, _MESHES[shape])
            sharded, optimizer = resumed(sharded, optimizer, fresh, _adamw, checkpoint)
        with Collectives() as collectives:
            results = _call(module, sharded, batch, feed)
        results = [x.full_tensor() for x in results]
        loss = torch.as_tensor(criterion(results))
        with Collectives() as in_backward:
            if loss.requires_grad:
                loss.backward()
        gradients = {name: x.grad for name, x in parameters.items() if x.grad is not None}
        assert all(x.placements == module.PLACEMENTS[name] for name, x in gradients.items())
        report["losses"].append(loss.item())
        whole = {name: x.full_tensor().clone() for name, x in gradients.items()}
        if module.STAGES > 1:
            whole = {name: x for each in _of_every_rank(whole) for name, x in each.items()}
        if max_norm:
            norm = torch.nn.utils.clip_grad_norm_(sharded.parameters(), max_norm)
            report["norms"].append(_of_every_rank(norm.full_tensor().item()))
        report = {"results": [x.detach() for x in results], "gradients": whole} | report
        report = {"seen by rank": _of_every_rank(collectives.seen + in_backward.seen)} | report
        report = {"seen": collectives.seen, "seen in backward": in_backward.seen} | report
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
    if max_norm:
        with torch.no_grad():
            results = [x.full_tensor() for x in _call(module, sharded, batches[0], feed)]
        report["evaluated"] = _of_every_rank(float(criterion(results)))
    return report | {"state": sharded.full_state_dict() if isinstance(model, torch.nn.Module) else {}}


def torchrun(ranks, *arguments, cwd=ROOT):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def run_jobs(jobs, folder, ranks=4):
    """Each job's report from rank 0, by the job's key. A job that fails has an `error`."""
    torch.save(jobs, folder / "jobs.pt")
    torchrun(ranks, "-m", "tests.frameworks.torch_ranks", folder)
    return torch.load(folder / "reports.pt", weights_only=False)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    reports = {}
    for key, job in torch.load(Path(sys.argv[1]) / "jobs.pt", weights_only=False).items():
        try:
            reports[key] = _train(**job)
        except Exception:
            reports[key] = {"error": traceback.format_exc()}
    if dist.get_rank() == 0:
        torch.save(reports, Path(sys.argv[1]) / "reports.pt")
    dist.destroy_process_group()
