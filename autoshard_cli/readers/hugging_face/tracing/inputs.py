"""The inputs of one training step, by the kind of data that a model takes."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from msgspec import Struct

from autoshard_cli.readers.hugging_face.tracing.building import EXPORT_IT, text_section
from autoshard_cli.readers.hugging_face.tracing.request import UntraceableError

LONGEST_DEFAULT_SEQ = 4096  # as for the built-in families, but stated here: the cache's key covers only this folder
SEQ_STEP = 64
_LONGEST_SEQ_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "context_length")


class TracedInput(Struct, frozen=True):
    dims: tuple[str | int, ...]  # a name stands for one of the sizes
    is_tokens: bool = False


def default_seq(config: Any) -> int:
    """The longest that the model takes, in whole steps, so that it can be cut."""
    stated = (getattr(text_section(config), key, None) for key in _LONGEST_SEQ_KEYS)
    longest = min([LONGEST_DEFAULT_SEQ, *[each for each in stated if isinstance(each, int) and each > 0][:1]])
    return longest // SEQ_STEP * SEQ_STEP or longest


def inputs_of(model: Any, has_images: bool) -> dict[str, TracedInput]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    tokens = TracedInput(("batch", "seq"), is_tokens=True)
    found = {}
    if "input_ids" in accepted:
        found["input_ids"] = tokens
    elif model.main_input_name == "pixel_values" and hasattr(config, "image_size"):
        found["pixel_values"] = TracedInput(("batch", *image_shape(config)))
    elif model.main_input_name == "input_features" and hasattr(config, "max_source_positions"):
        found["input_features"] = TracedInput(("batch", config.num_mel_bins, 2 * config.max_source_positions))
    elif model.main_input_name == "input_values":
        found["input_values"] = TracedInput(("batch", "seq"))
    else:
        cause = f"{type(model).__name__} takes {model.main_input_name!r}, whose shape the config does not give"
        raise UntraceableError(cause, EXPORT_IT)
    if has_images:
        found["pixel_values"] = TracedInput(("batch", "images", *image_shape(config.vision_config)))
    if "decoder_input_ids" in accepted:
        found["decoder_input_ids"] = tokens
    return found


def image_shape(config: Any) -> tuple[int, ...]:
    size = config.image_size
    return (getattr(config, "num_channels", 3), *([size, size] if isinstance(size, int) else size))


def shape_of(given: TracedInput, sizes: Mapping[str, int]) -> list[int]:
    return [sizes[each] if isinstance(each, str) else each for each in given.dims]


def sample_tokens(config: Any, shape: list[int]) -> Any:
    """For the branches that look at the tokens: text with no padding and no special token."""
    settings = vars(config) | vars(text_section(config))
    special = [value for key, value in settings.items() if key.endswith(("_id", "_index"))]
    return torch.tensor(next(token for token in range(3, 1000) if token not in special), device="cpu").expand(shape)
