"""What makes a stage's parameters clip as the whole model's do."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from autoshard_cli.frameworks.torch.operator_runtime.network import _count, _wide, stage
from autoshard_cli.frameworks.torch.operator_runtime.settings import PARAMETERS, PLACEMENTS

OTHER_STAGES = "_other_stages"  # a scalar parameter that nothing reads, and that no state_dict holds


def _share_norms(parameters: Mapping[str, DTensor]) -> None:
    """Give OTHER_STAGES the 2-norm of all gradients that this stage lacks.

    `clip_grad_norm_` then finds the whole norm on every stage.
    """
    stand_in, holders = parameters[OTHER_STAGES], sorted({each.stages for each in PARAMETERS.values()})
    squares = stand_in.to_local().new_zeros(len(holders))
    for name, x in parameters.items():
        if name in PARAMETERS and x.grad is not None:
            stages, local = PARAMETERS[name].stages, x.grad.to_local()
            copies = len(stages) * _count(axis for axis, each in enumerate(PLACEMENTS[name]) if each.is_replicate())
            squares[holders.index(stages)] += torch.linalg.vector_norm(local, dtype=_wide(local.dtype)) ** 2 / copies
    dist.all_reduce(squares)
    lacked = [at for at, stages in enumerate(holders) if stage() not in stages]
    stand_in.grad = DTensor.from_local(squares[lacked].sum().sqrt(), stand_in.device_mesh, stand_in.placements)
