"""The constants that the export writes above this code."""

from typing import Any

FAMILY: str
VOCAB: int
HIDDEN: int
EPSILON: float
INITIAL_STD: float
TIED: bool
LAYERS: int
QK_NORM: bool
ROPE: dict[str, Any]
ATTENTION: dict[str, Any]
WINDOW: int | None
WINDOWED_LAYERS: tuple[int, ...]
MLP_WIDTH: int
EXPERT_LAYERS: tuple[int, ...]
EXPERTS: dict[str, Any]
ROUTER: dict[str, Any]
LORA: dict[str, Any]
TRAINING: dict[str, Any]
PARALLELISM: dict[str, Any]
COMPILE: dict[str, Any]
CHUNKS: tuple[int, ...]
RECOMPUTED_LAYERS: int
LOSS_CHUNKS: int | None
