"""One rank of an export at full size, on fake tensors and a fake process group, under PyTorch's memory tracker."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes


class Tracker(MemTracker):
    """Only the totals. Its figures by module cannot follow several microbatches."""

    def __enter__(self):
        with mock.patch.object(self, "_mod_tracker"):
            return super().__enter__()

    def __exit__(self, *error):
        with mock.patch.object(self, "_mod_tracker"):
            return super().__exit__(*error)

    @property
    def peak(self):
        return self.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def _untracked(*args, infer=ShardingPropagator._propagate_tensor_meta_non_cached):
    """DTensor infers shapes on whole fake tensors, which a real run does not allocate."""
    with _disable_current_modes():
        return infer(*args)


@contextlib.contextmanager
def fake_rank(rank, devices):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=devices)
    try:
        with mock.patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", _untracked):
            yield
    finally:
        dist.destroy_process_group()


def stepped_adamw(model):
    """As on a GPU, and with the state that it has from its second step."""
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], foreach=True)
    for x in optimizer.param_groups[0]["params"]:
        x.grad = torch.zeros_like(x)
    optimizer._init_group(optimizer.param_groups[0], [], [], [], [], [], [])
    optimizer.zero_grad()
    return optimizer


def tracking(model, optimizer):
    tracker, states = Tracker(), [each[key] for each in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    tracker.track_external(*(x.detach().to_local() for x in [*model.parameters(), *states]))
    return tracker


def native_peak(plan, config, rank, is_masked):
    """On fake tensors transformers cannot see that a mask is needless, and builds one as for a packed batch."""
    unmasked = mock.patch.multiple(
        transformers.masking_utils, is_tracing=lambda *_: False, find_packed_sequence_indices=lambda *_: None
    )
    with fake_rank(rank, plan.PP * plan.STAGE_RANKS), contextlib.nullcontext() if is_masked else unmasked:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        with mock.patch.object(model, "to_empty"):
            plan.parallelize(model)
        with FakeTensorMode(allow_non_fake_inputs=True):
            optimizer = stepped_adamw(model.to_empty(device="cpu"))
            ids = torch.zeros(plan.MICROBATCH * plan.MICROBATCHES, plan.SEQUENCE, dtype=torch.long)
            with tracking(model, optimizer) as tracker:
                plan.train_step(model, {"input_ids": ids, "labels": ids}, optimizer)
    return tracker.peak


class _FusedRmsNorm(torch.autograd.Function):
    """What CUDA's kernel keeps. On the CPU it is written out, and keeps float32 copies."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, gradient):
        return tuple(map(torch.empty_like, ctx.saved_tensors[:2]))


def operator_peak(plan, rank):
    """With float32 weights, and a sum for a loss where the graph has none."""
    fused = mock.patch.object(torch, "rms_norm", lambda x, shape, gain, epsilon: _FusedRmsNorm.apply(x, gain))
    with fake_rank(rank, plan.STAGES * plan.STAGE_RANKS), fused:
        types = {name: getattr(torch, each.dtype) for name, each in plan.PARAMETERS.items()}
        state = {name: torch.empty(each.shape, device="meta") for name, each in plan.PARAMETERS.items()}
        state = {name: x if types[name].is_floating_point else x.to(types[name]) for name, x in state.items()}
        model = plan.parallelize(state)
        with FakeTensorMode(allow_non_fake_inputs=True):
            optimizer = stepped_adamw(model.to_empty(device="cpu"))
            batch = {name: torch.zeros(x.shape, dtype=getattr(torch, x.dtype)) for name, x in plan.INPUTS.items()}
            tracker = tracking(model, optimizer)
            tracker.track_external(*(x.to_local() for x in model.buffers()))
            with tracker:
                results = model(**batch)
                loss = (results[0] if isinstance(results, tuple) else results).to_local().sum()
                if not plan.FILL_DRAIN:
                    del results
                loss.backward()
                optimizer.step()
    return tracker.peak
