"""The types of what templates/torch_operators.py.jinja writes, where each is explained."""

from torch.distributed.tensor import Placement

from autoshard_cli.frameworks.torch.operator_runtime.records import Axes, Form, Input, Op, Parameter, Result, Route

STAGES: int
INTERLEAVE: int
FILL_DRAIN: bool
MESH: dict[str, int]
DATA_AXES: Axes
REPLICAS: int
MICROBATCHES: int
BATCH_BLOCKS: int
SUM_GRADIENTS_IN_FLOAT32: bool
FROM_CONFIG: bool
PLACEMENTS: dict[str, tuple[Placement, ...]]
PARAMETERS: dict[str, Parameter]
INPUTS: dict[str, Input]
RESULTS: dict[str, Result]
ROUTES: list[Route]
BATCH_DIMS: dict[str, int]
STATISTICS: dict[str, tuple[tuple[str, str], tuple[Placement, ...]]]
FORMS: dict[int, Form]
OPERATORS: list[Op]
