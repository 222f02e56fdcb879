"""Vision towers, and the placing of their features among a sample's tokens.

Images are square and arrive cut into patches. Each sample says which of its tokens are images' (`image_mask`), and
which of the features each of those takes (`image_index`).
"""

from collections.abc import Callable, Sequence
from math import isqrt

from msgspec.structs import replace

from autoshard_cli.graph.architecture import Attention, Layer, ModuleNames, Norm, Rope, VisionTower
from autoshard_cli.models.layer import layer
from autoshard_cli.models.mlp import mlp
from autoshard_cli.models.scope import Scope

Tower = Callable[[Scope, VisionTower, int, tuple[int, int]], list[str]]
"""From the text's width, and the batch and its images: features that replace embeddings, then any added later."""

_SWAP_TILES = [0, 1, 3, 2, 4, 5]


def with_images(top: Scope, x: str, tower: VisionTower) -> tuple[str, list[str]]:
    """The embeddings with the images in place, and the features to add after each of the first layers."""
    text = top.stack
    scope = top.within(text.names.wrapper).with_stack(
        dims={}, batch=text.batch * tower.images, seq=tower.patches, hidden=tower.hidden, norm=tower.norm,
        names=_NAMES[tower.kind], idle=not tower.images, cache=None,
    )  # fmt: skip
    found = _TOWERS[tower.kind](scope, tower, text.hidden, (text.batch, top.size("images", tower.images)))
    if not tower.images:
        return x, []
    top.input("image_mask", text.batch, text.seq, 1, dtype="bool")
    top.input("image_index", text.batch, text.seq, dtype="int64")
    features = [
        top.reshape(f"image_features_{at}", each, text.batch, tower.images * tower.tokens, text.hidden)
        for at, each in enumerate(found)
    ]
    return top.op("with_images", "Select", "image_mask", _by_token(top, features[0]), x), features[1:]


def add_features(scope: Scope, x: str, features: str) -> str:
    return scope.op("with_images", "Add", x, scope.op("image_masked", "Mul", _by_token(scope, features), "image_mask"))


def _by_token(scope: Scope, features: str) -> str:
    return scope.op("image_tokens", "Gather", features, "image_index", axis=1, batch_dims=1)


def _embed_patches(scope: Scope, name: str, samples: tuple[int, int], patch: Sequence[int], bias: bool) -> str:
    stack, letters = scope.stack, "ctpq"[: len(patch)]
    pixels = scope.input("pixel_values", *samples, stack.seq, *patch)
    weight = scope.weight(f"{name}.weight", stack.hidden, *patch)
    x = scope.op(name, "Einsum", pixels, weight, equation=f"bis{letters},n{letters}->bisn")
    x = scope.reshape(f"{name}_by_image", x, stack.batch, stack.seq, stack.hidden)
    return scope.op(f"{name}_biased", "Add", x, scope.weight(f"{name}.bias", stack.hidden)) if bias else x


def _attention(tower: VisionTower, bias: bool, style: str | None = None, tiles: Sequence[int] = ()) -> Attention:
    grid = {"side": isqrt(tower.patches), "tiles": list(tiles), "style": style}
    rope = Rope(theta=tower.settings["rope_theta"], scaling={"rope_type": "axial", "grid": grid}) if style else None
    return Attention(
        heads=tower.heads, kv_heads=tower.heads, head_dim=tower.hidden // tower.heads, rope=rope, causal=False,
        qkv_bias=bias, output_bias=bias, fused_qkv="stacked" if style == "qwen" else None,
    )  # fmt: skip


def _encode(scope: Scope, x: str, tower: VisionTower, mixers: Sequence[Attention]) -> list[str]:
    """Each layer's output."""
    outputs = []
    for index, mixer in enumerate(mixers):
        x = layer(scope.within(str(index)), x, Layer(mixer=mixer, mlp=tower.mlp))
        outputs.append(x)
    return outputs


def _tiled(scope: Scope, name: str, x: str, tiles: int, tile: int, width: int, perm: list[int] = _SWAP_TILES) -> str:
    """A grid of `tiles * tile` a side, tile by tile."""
    x = scope.reshape(f"{name}_grid", x, scope.stack.batch, tiles, tile, tiles, tile, width)
    return scope.op(f"{name}_tiles", "Transpose", x, perm=perm)


def _siglip(top: Scope, tower: VisionTower, width: int, samples: tuple[int, int]) -> list[str]:
    scope, hidden, images = top.within("vision_tower"), tower.hidden, top.stack.batch
    patch = (tower.channels, tower.patch_size, tower.patch_size)
    x = _embed_patches(scope, "embeddings.patch_embedding", samples, patch, bias=True)
    x = scope.op(
        "embeddings.placed", "Add", x, scope.weight("embeddings.position_embedding.weight", tower.patches, hidden)
    )
    x = _encode(scope.within("encoder.layers"), x, tower, [_attention(tower, bias=True)] * tower.layers)[-1]
    x = scope.norm("post_layernorm", x)
    if tower.settings["vision_use_head"]:  # Gemma never reads this head's result
        head = scope.within("head").with_stack(idle=True)
        head.weight("probe", 1, 1, hidden)
        head.weight("attention.in_proj_weight", 3 * hidden, hidden)
        head.weight("attention.in_proj_bias", 3 * hidden)
        mlp(
            head.within("mlp"),
            head.norm("layernorm", head.linear("attention.out_proj", x, hidden, hidden, bias=True)),
            tower.mlp,
        )

    scope, side = top.within("multi_modal_projector"), isqrt(tower.tokens)
    pool = isqrt(tower.patches) // side
    x = scope.op(
        "avg_pool", "ReduceMean", scope.reshape("grid", x, images, side, pool, side, pool, hidden), axis=[2, 4]
    )
    x = scope.norm("mm_soft_emb_norm", x, norm=Norm(epsilon=tower.norm.epsilon))
    return [
        scope.op("projected", "Dense", x, scope.weight("mm_input_projection_weight", hidden, width), transpose_b=False)
    ]


def _pixtral(top: Scope, tower: VisionTower, width: int, samples: tuple[int, int]) -> list[str]:
    scope, hidden, settings = top.within("vision_tower"), tower.hidden, tower.settings
    x = _embed_patches(scope, "patch_conv", samples, (tower.channels, tower.patch_size, tower.patch_size), bias=False)
    mixers = [_attention(tower, bias=False, style="pixtral")] * tower.layers
    x = _encode(scope.within("transformer.layers"), scope.norm("ln_pre", x), tower, mixers)[-1]

    scope, merge, bias = top.within("multi_modal_projector"), settings["spatial_merge_size"], settings["projector_bias"]
    x = scope.norm("norm", x, norm=Norm(epsilon=settings["projector_epsilon"]))
    x = _tiled(scope, "patch_merger", x, isqrt(tower.tokens), merge, hidden, perm=[0, 1, 3, 5, 2, 4])
    x = scope.reshape("merged", x, top.stack.batch, tower.tokens, hidden * merge**2)
    x = scope.linear("patch_merger.merging_layer", x, hidden, hidden * merge**2, bias=False)
    x = scope.activation("act", scope.linear("linear_1", x, width, hidden, bias), settings["projector_hidden_act"])
    return [scope.linear("linear_2", x, width, width, bias)]


def _llama4(top: Scope, tower: VisionTower, width: int, samples: tuple[int, int]) -> list[str]:
    scope, hidden, images, settings = top.within("vision_model"), tower.hidden, top.stack.batch, tower.settings
    x = _embed_patches(scope, "patch_embedding.linear", samples, [tower.channels * tower.patch_size**2], bias=False)
    extra = scope.op("class_token", "BroadcastTo", scope.weight("class_embedding", hidden), shape=[images, 1, hidden])
    x = scope.op("with_class", "Concat", x, extra, axis=1)
    x = scope.op("placed", "Add", x, scope.weight("positional_embedding_vlm", tower.patches + 1, hidden))
    layers = scope.within("model.layers").with_stack(seq=tower.patches + 1)
    x = _encode(
        layers, scope.norm("layernorm_pre", x), tower, [_attention(tower, bias=True, style="llama4")] * tower.layers
    )[-1]
    x = scope.op("patches", "Slice", scope.norm("layernorm_post", x), begin=[0, 0, 0], size=[-1, tower.patches, -1])

    scope, side = scope.within("vision_adapter.mlp"), isqrt(tower.tokens)
    x = _tiled(scope, "shuffle", x, side, isqrt(tower.patches) // side, hidden)
    x = scope.reshape("shuffled", x, images, tower.tokens, tower.mlp.width)
    x = scope.activation(
        "act1", scope.linear("fc1", x, settings["projector_input_dim"], tower.mlp.width, bias=False), "gelu"
    )
    x = scope.dropout("dropout", x, settings["projector_dropout"])
    projected = settings["projector_output_dim"]
    x = scope.activation("act2", scope.linear("fc2", x, projected, projected, bias=False), "gelu")
    return [top.linear("multi_modal_projector.linear_1", x, width, settings["vision_output_dim"], bias=False)]


def _qwen_patch(tower: VisionTower) -> tuple[int, ...]:
    return tower.channels, tower.settings["temporal_patch_size"], tower.patch_size, tower.patch_size


def _qwen_merger(scope: Scope, x: str, tower: VisionTower, names: Sequence[str], norm_last: bool = False) -> str:
    """The patches of one token are neighbours in the sequence."""
    norm, first, second = names
    width = tower.hidden * tower.patches // tower.tokens
    x = scope.reshape("merged", x if norm_last else scope.norm(norm, x), scope.stack.batch, tower.tokens, width)
    x = scope.linear(first, scope.norm(norm, x, width) if norm_last else x, width, width, bias=True)
    return scope.linear(
        second, scope.activation("act_fn", x, "gelu"), tower.settings["out_hidden_size"], width, bias=True
    )


def _qwen2_5(top: Scope, tower: VisionTower, _: int, samples: tuple[int, int]) -> list[str]:
    """Patches arrive, and features leave, window by window."""
    scope, merge = top.within("visual"), tower.settings["spatial_merge_size"]
    window = tower.settings["window_tokens"] * merge  # patches a side
    x = _embed_patches(scope, "patch_embed.proj", samples, _qwen_patch(tower), bias=False)
    full = _attention(tower, bias=True, style="qwen", tiles=[window, merge])
    windowed = replace(full, chunk=window**2)
    mixers = [full if at in tower.settings["fullatt_block_indexes"] else windowed for at in range(tower.layers)]
    x = _encode(scope.within("blocks"), x, tower, mixers)[-1]
    return [_qwen_merger(scope.within("merger"), x, tower, ("ln_q", "mlp.0", "mlp.2"))]


def _qwen3(top: Scope, tower: VisionTower, _: int, samples: tuple[int, int]) -> list[str]:
    scope, merge = top.within("visual"), tower.settings["spatial_merge_size"]
    x = _embed_patches(scope, "patch_embed.proj", samples, _qwen_patch(tower), bias=True)
    x = scope.op("placed", "Add", x, _qwen3_positions(scope.with_stack(batch=1), tower))
    outputs = _encode(
        scope.within("blocks"), x, tower, [_attention(tower, bias=True, style="qwen", tiles=[merge])] * tower.layers
    )
    names = ("norm", "linear_fc1", "linear_fc2")
    deep = [
        _qwen_merger(
            scope.within(f"deepstack_merger_list.{at}"), outputs[index % tower.layers], tower, names, norm_last=True
        )
        for at, index in enumerate(tower.settings["deepstack_visual_indexes"])
    ]
    return [_qwen_merger(scope.within("merger"), outputs[-1], tower, names), *deep]


def _qwen3_positions(scope: Scope, tower: VisionTower) -> str:
    """The learned grid of positions, interpolated to the image's."""
    count, merge = tower.settings["num_position_embeddings"], tower.settings["spatial_merge_size"]
    learned, side = isqrt(count), isqrt(tower.patches)
    x = scope.reshape(
        "pos_embed.grid", scope.weight("pos_embed.weight", count, tower.hidden), learned, -1, tower.hidden
    )
    for axis, name in enumerate(["pos_embed.rows", "pos_embed.columns"]):
        x = scope.op(name, "Resample", x, axis=axis, size=side, step=(learned - 1) / max(side - 1, 1))
    x = _tiled(scope, "pos_embed.merge", x, side // merge, merge, tower.hidden)
    return scope.reshape("pos_embed", x, tower.patches, tower.hidden)


def _branches(first: str, second: str) -> ModuleNames:
    return ModuleNames(mixer_branch=(first, "", "", "attn_residual"), mlp_branch=(second, "", "", "mlp_residual"))


_QWEN = replace(_branches("norm1", "norm2"), attention="attn", attention_output="attn.proj", fused_qkv="qkv")
_NAMES = {
    "siglip": replace(
        _branches("layer_norm1", "layer_norm2"), attention_output="self_attn.out_proj", up="fc1", down="fc2"
    ),
    "pixtral": replace(
        _branches("attention_norm", "ffn_norm"),
        attention="attention",
        attention_output="attention.o_proj",
        mlp="feed_forward",
    ),
    "llama4": ModuleNames(up="fc1", down="fc2"),
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": replace(_QWEN, up="linear_fc1", down="linear_fc2"),
}
_TOWERS: dict[str, Tower] = {
    "siglip": _siglip, "pixtral": _pixtral, "llama4": _llama4, "qwen2_5_vl": _qwen2_5, "qwen3_vl": _qwen3,
}  # fmt: skip
