"""How many images a sample has, and how large they are."""

from collections.abc import Mapping

from msgspec.structs import replace

from autoshard_cli.errors import InputError
from autoshard_cli.graph.architecture import VisionTower
from autoshard_cli.readers.hugging_face.families.decoder import Decoder
from autoshard_cli.readers.hugging_face.families.wrapper import Multimodal


def size_tower(
    wrapper: Multimodal, text: Decoder, given: Mapping[str, int], seq: int
) -> tuple[VisionTower, dict[str, int], list[str]]:
    """The tower, its dims, and the notes on what was assumed."""
    if wrapper.hidden_size % wrapper.num_attention_heads:
        raise InputError(f"{wrapper.num_attention_heads} vision heads do not divide {wrapper.hidden_size} features")
    dims = {}
    if step := wrapper.size_step():
        dims["image_size"] = given.get("image_size", max(wrapper.image_size // step, 1) * step)
        if dims["image_size"] % step:
            raise InputError(f"--dim image_size: {dims['image_size']} is not a multiple of {step}")
        wrapper = wrapper.with_image_size(dims["image_size"])
    tower, images = wrapper.tower(text), given.get("images", 1)
    obstacle = wrapper.misfit(text)
    if obstacle is None and images * tower.tokens > seq:
        obstacle = f"they take {images * tower.tokens:,} tokens, and seq is {seq:,}"
    notes = []
    if obstacle and given.get("images"):
        raise InputError(f"--dim images: the model cannot take the images: {obstacle}")
    if obstacle and images:
        images = 0
        notes.append(f"samples have no images, since {obstacle}; the vision tower is held but not run")
    elif "images" not in given:
        size = f"{wrapper.image_size} pixels square{' (--dim image_size=N)' if step else ''}"
        notes.append(f"assumed --dim images=1: an image is {size} and takes {tower.tokens:,} tokens")
    return replace(tower, images=images), {"images": images, **dims}, notes
