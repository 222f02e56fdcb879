"""What each rank does with a native PyTorch export, as a user's script would. One launch takes many jobs."""

import functools
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from tests.frameworks.torch_ranks import ROOT, module_of, resumed

MAX_NORM = 0.1
RANKS = 4
TIMEOUT = timedelta(seconds=60)


def adamw(model):
    """A large epsilon keeps the rounding errors of gradients near zero from becoming whole steps."""
    return torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0.01, eps=1e-4)


def own_samples(plan, batch):
    return {name: x.chunk(plan.REPLICAS)[plan.replica()] for name, x in batch.items()}


def trimmed(batch):
    """A collator pads only to its own longest sample."""
    length = int(batch["attention_mask"].any(0).nonzero().max()) + 1
    return {name: x[:, :length].contiguous() if x.ndim == 2 else x for name, x in batch.items()}


def blank(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return getattr(transformers, config.architectures[0])(config)


def loaded(folder):
    return type(blank(folder)).from_pretrained(folder)


def whole_gradients(model):
    own = {name: x.grad.full_tensor().float() for name, x in model.named_parameters() if x.grad is not None}
    stages = [None] * dist.get_world_size()
    dist.all_gather_object(stages, own)
    return {name: x for stage in stages for name, x in stage.items()}


def train(plan, folder, batches, output):
    """From the meta device and a checkpoint, with clipping. The run is stopped and resumed before its last step."""
    model = plan.parallelize(blank(folder), checkpoint=folder)
    optimizer, report = adamw(model), {"losses": []}
    for step, batch in enumerate(trimmed(own_samples(plan, each)) for each in batches):
        if step == 2 and output:
            model, optimizer = resumed(model, optimizer, plan.parallelize(blank(folder)), adamw, output / "dcp")
        if step > 0:
            report["losses"].append(plan.train_step(model, batch, optimizer, MAX_NORM).item())
            continue
        report["losses"].append(plan.train_step(model, batch).item())
        report["gradients"] = whole_gradients(model)
        report["norm"] = plan.clip_grad_norm_(model, MAX_NORM).item()
        optimizer.step()
        optimizer.zero_grad()
    if output:
        model.save_pretrained(output)
        with torch.no_grad():
            report["evaluated"] = plan.train_step(model, own_samples(plan, batches[0])).item()
    return report | {"dtypes": {str(x.dtype) for x in model.parameters() if x.requires_grad}}


def call(plan, folder, batches, output):
    """A loop of the user's own, around a model that is in memory and differs between ranks."""
    model = loaded(folder)
    if dist.get_rank() > 0:
        torch.nn.init.zeros_(list(model.parameters())[1])
    report = {"is_same": plan.parallelize(model) is model}
    padded, packed = (own_samples(plan, each) for each in batches)
    for name, batch in (("padded", trimmed(padded)), ("packed", packed)):
        (loss := model(**batch).loss).backward()
        report[name] = loss.item(), whole_gradients(model)
        model.zero_grad()
    logits = model(packed["input_ids"]).logits
    logits.square().mean().backward()
    report["logits"] = logits.detach(), whole_gradients(model)
    report["generated"] = model.eval().generate(packed["input_ids"][:, :3], max_new_tokens=3, min_new_tokens=3)
    return report


def tune(plan, folder, batches, output):
    """With the plan's own optimizer. It reports the weights that it starts from, for the one process to start there."""
    model = plan.parallelize(blank(folder), checkpoint=folder)
    optimizer, start = plan.make_optimizer(model, lr=0.01), plan.full_state_dict(model)
    losses = [plan.train_step(model, own_samples(plan, each), optimizer, MAX_NORM).item() for each in batches]
    model.save_pretrained(output)
    return {"start": start, "losses": losses, "optimizer": type(optimizer).__name__}


def disagree(plan, folder, batches, output):
    model = plan.parallelize(blank(folder))
    batch = {name: x.roll(dist.get_rank(), 1) for name, x in own_samples(plan, batches[0]).items()}
    try:
        plan.train_step(model, batch)
    except ValueError as error:
        return {"refusal": str(error)}
    return {"refusal": ""}


def initialize(plan, folder, batches, output):
    torch.manual_seed(dist.get_rank())
    model = plan.parallelize(blank(folder))
    loss = plan.train_step(model, own_samples(plan, batches[0])).item()
    model.save_pretrained(output)
    return {"loss": loss}


@functools.cache
def _shared_group(ranks):
    """Jobs share process groups, each of which keeps threads busy."""
    return dist.new_group(list(ranks), timeout=TIMEOUT)


def _run_rank(rank, folder, jobs):
    dist.init_process_group("gloo", (folder / "store").as_uri(), TIMEOUT, RANKS, rank)
    reports = dict.fromkeys(jobs, "an earlier job left the ranks out of step")
    for key, job in jobs.items():
        try:
            reports[key] = globals()[job.pop("script")](module_of(job.pop("source")), **job)
        except Exception as error:
            reports[key] = traceback.format_exc()
            print(key, reports[key], file=sys.stderr)
            if "gloo/transport" in str(error):
                break
    if rank == 0:
        torch.save(reports, folder / "reports.pt")
    dist.destroy_process_group()


def run_jobs(jobs, folder):
    """Each job's report from rank 0, or its traceback."""
    torch.save(jobs, folder / "jobs.pt")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", __spec__.name, folder], cwd=ROOT, env=environment, timeout=900, check=True)
    return torch.load(folder / "reports.pt", weights_only=False)


if __name__ == "__main__":
    torch.distributed.device_mesh.new_group = lambda ranks, **_: _shared_group(tuple(ranks))
    transformers.logging.disable_progress_bar()
    torch.compiler.set_stance(force_backend="eager")  # generating kernels would take minutes
    folder = Path(sys.argv[1])
    jobs = torch.load(folder / "jobs.pt", weights_only=False)
    # Forked ranks share one import of everything.
    for each in {job["folder"] for job in jobs.values()}:
        blank(each)
    for job in jobs.values():
        module_of(job["source"])
    torch.multiprocessing.start_processes(_run_rank, (folder, jobs), RANKS, start_method="fork")
