"""Products, attention, convolutions, pools, norms and losses."""

import math
from collections.abc import Sequence

from autoshard_cli.ops.call import require
from autoshard_cli.readers.imported.converters import Converter, Converters
from autoshard_cli.readers.imported.lowering import elementwise as ew
from autoshard_cli.readers.imported.lowering import products, slices, spatial
from autoshard_cli.readers.imported.lowering.draft import Value
from autoshard_cli.readers.imported.lowering.indexing import gather, negative_log_likelihood
from autoshard_cli.readers.imported.lowering.recurrent import recur, stacked_states, states_at
from autoshard_cli.readers.imported.lowering.spatial import Sliding
from autoshard_cli.readers.imported.lowering.views import repeat_each, reshape, swap, unsqueeze
from autoshard_cli.readers.imported.onnx_ops.node import OnnxNode

# How far each rounding of Resize's "nearest" mode lies from rounding down. Ties go down with the shorter step.
_ROUNDINGS = {"floor": 0.0, "round_prefer_ceil": 0.5, "round_prefer_floor": 0.5 - 1e-7, "ceil": 1 - 1e-7}
_CELLS = {"LSTM": ("lstm", [0, 2, 3, 1]), "GRU": ("gru", [1, 0, 2]), "RNN": ("tanh", [0])}


def _spans(node: OnnxNode, taps: Sequence[int]) -> list[int]:
    return [(n - 1) * step + 1 for n, step in zip(taps, node.get("dilations") or [1] * len(taps), strict=True)]


def _sliding(node: OnnxNode, count: int, totals: Sequence[int] | None) -> Sliding:
    """`totals` is the padding of each dimension, where the node leaves it to be shared out."""
    pads = node.get("pads") or [0] * 2 * count
    margins = list(zip(pads[:count], pads[count:], strict=True))
    if totals is not None:
        step = 1 if node.get("auto_pad") == "SAME_UPPER" else -1
        margins = [(pair[0], pair[1]) for total in totals for pair in [[total // 2, total - total // 2][::step]]]
    return Sliding(node.get("strides") or [1] * count, margins, node.get("dilations") or [1] * count)


def _forward(node: OnnxNode, x: Value, taps: Sequence[int]) -> Sliding:
    dims = zip(x.shape[2:], _spans(node, taps), node.get("strides") or [1] * len(taps), strict=True)
    totals = [max(0, span - 1 - (extent - 1) % stride) for extent, span, stride in dims]
    return _sliding(node, len(taps), totals if node.get("auto_pad", "").startswith("SAME") else None)


def _pool(type_name: str) -> Converter:
    def convert(node: OnnxNode, x: Value) -> Value:
        taps = node.attrs["kernel_shape"]
        attrs = {"count_include_pad": bool(node.get("count_include_pad"))} if type_name == "AvgPool" else {}
        return spatial.pool(type_name, x, taps, _forward(node, x, taps), bool(node.get("ceil_mode")), **attrs)

    return convert


def _likelihood(are_logits: bool) -> Converter:
    return lambda node, x, labels, weight=None: negative_log_likelihood(
        x, labels, weight, node.get("reduction", "mean"), node.get("ignore_index"), are_logits
    )


def _normalised_rank(node: OnnxNode, x: Value) -> int:
    return x.rank - x.axis(node.get("axis", -1))


def _epsilon(node: OnnxNode) -> float:
    return float(node.get("epsilon", 1e-5))


def _recurrent(cell: str, gates: Sequence[int]) -> Converter:
    """`gates` is where ONNX keeps each gate of PyTorch's order."""

    def convert(node: OnnxNode, x: Value, weight: Value, recurrence: Value, *given: Value | None) -> list[Value]:
        bias, lengths, hidden, memory, peepholes = [*given, *[None] * 5][:5]
        functions = {name.decode().lower() for name in node.get("activations", [])}
        is_plain = not (
            lengths or peepholes or {"clip", "input_forget", "layout"} & {k for k, v in node.attrs.items() if v}
        )
        require(is_plain and functions <= {"tanh", "relu" if cell == "tanh" else "sigmoid"}, "this variant has no rule")
        require(cell != "gru" or node.get("linear_before_reset"), "a GRU that resets before its product has no rule")
        require(hidden or not memory, "a first cell state without a first hidden state has no rule")

        def reordered(packed: Value) -> Value:
            parts = slices.split(packed, 0, [packed.shape[0] // len(gates)] * len(gates))
            return slices.concat([parts[gate] for gate in gates], 0)

        runs = []
        for side in range(weight.shape[0]):
            weights = [reordered(each) for each in states_at([weight, recurrence], side)]
            biases = [
                reordered(half) for b in states_at([bias], side) for half in slices.split(b, 0, [b.size // 2] * 2)
            ]
            reverse = side == 1 or node.get("direction") == "reverse"
            kind = "relu" if "relu" in functions else cell
            runs.append(recur(kind, x, weights, biases, states_at([hidden, memory], side), reverse))
        return [slices.stack([run[0] for run in runs], 1), *stacked_states(runs)]

    return convert


LAYERS = Converters(
    {
        **{name: _recurrent(*row) for name, row in _CELLS.items()},
        "MatMul": lambda node, x, y: products.matmul(x, y),
        "Einsum": lambda node, x, *more: products.einsum(node.attrs["equation"], [x, *more]),
        "Gemm": lambda node, x, y, addend=None: products.gemm(
            swap(x) if node.get("transA") else x,
            swap(y) if node.get("transB") else y,
            addend,
            node.get("alpha", 1),
            node.get("beta", 1),
        ),
        "Conv": lambda node, x, weight, bias=None: spatial.convolve(
            x, weight, bias, _forward(node, x, weight.shape[2:]), node.get("group", 1)
        ),
        "Col2Im": lambda node, x, space, taps: spatial.sum_patches(
            x, node.numbers("image_shape", space), node.numbers("block_shape", taps), _sliding(node, taps.size, None)
        ),
        "MaxPool": _pool("MaxPool"),
        "AveragePool": _pool("AvgPool"),
        "GlobalMaxPool": lambda node, x: spatial.pool_to("MaxPool", x, [1] * (x.rank - 2)),
        "GlobalAveragePool": lambda node, x: spatial.pool_to("AvgPool", x, [1] * (x.rank - 2)),
        "LayerNormalization": lambda node, x, gain, bias=None: ew.layer_norm(
            x, _normalised_rank(node, x), gain, bias, _epsilon(node)
        ),
        "RMSNormalization": lambda node, x, gain: ew.rms_norm(x, _normalised_rank(node, x), gain, _epsilon(node)),
        "BatchNormalization": lambda node, x, gain, bias, *moving: spatial.batch_norm(
            x,
            gain,
            bias,
            moving,
            bool(node.get("training_mode", node.outputs > 1)),
            _epsilon(node),
            round(1 - node.get("momentum", 0.9), 7),
        ),
        "InstanceNormalization": lambda node, x, gain, bias: spatial.group_norm(
            x, x.shape[1], gain, bias, _epsilon(node)
        ),
        "GroupNormalization": lambda node, x, *vectors: spatial.group_norm(
            x,
            node.attrs["num_groups"],
            repeat_each(vectors[0], 0, x.shape[1] // vectors[0].size),
            repeat_each(vectors[1], 0, x.shape[1] // vectors[1].size),
            _epsilon(node),
        ),
        "LpNormalization": lambda node, x: ew.divide(x, ew.norm(x, node.get("p", 2), node.get("axis", -1), True)),
        "LRN": lambda node, x: spatial.local_response_norm(
            x, node.attrs["size"], node.get("alpha", 1e-4), node.get("beta", 0.75), node.get("bias", 1.0)
        ),
        "SoftmaxCrossEntropyLoss": _likelihood(True),
        "NegativeLogLikelihoodLoss": _likelihood(False),
    }
)


@LAYERS.of("ConvTranspose")
def _transposed(node: OnnxNode, x: Value, weight: Value, bias: Value | None = None) -> Value:
    count = x.rank - 2
    strides, extra = node.get("strides") or [1] * count, list(node.get("output_padding") or [0] * count)
    wanted, totals = node.get("output_shape", [])[-count:], None
    if not wanted and node.get("auto_pad", "").startswith("SAME"):
        wanted = [extent * stride for extent, stride in zip(x.shape[2:], strides, strict=True)]
    if wanted:
        spans = _spans(node, weight.shape[2:])
        surplus = [strides[at] * (x.shape[at + 2] - 1) + extra[at] + spans[at] - wanted[at] for at in range(count)]
        totals, extra = [max(n, 0) for n in surplus], [own - min(n, 0) for own, n in zip(extra, surplus, strict=True)]
    return spatial.convolve_transposed(x, weight, bias, _sliding(node, count, totals), node.get("group", 1), extra)


@LAYERS.of("Resize Upsample")
def _resize(node: OnnxNode, x: Value, *given: Value | None) -> Value:
    require(not node.get("antialias") and not node.get("exclude_outside"), "antialiasing has no rule")
    require(node.get("keep_aspect_ratio_policy", "stretch") == "stretch", "keep_aspect_ratio_policy has no rule")
    is_early = node.opset < 11
    given_scales, given_sizes = [*given[0 if is_early else 1 :], None, None][:2]
    scales, sizes = node.numbers("scales", given_scales), node.numbers("sizes", given_sizes)
    mode, placing = node.get("mode", "nearest"), node.get("coordinate_transformation_mode", "half_pixel")
    for at, axis in enumerate(node.get("axes") or range(x.rank)):
        old = x.shape[axis]
        new = sizes[at] if sizes else math.floor(old * scales[at])
        step = old / new if sizes else 1 / scales[at]
        placings = {
            "asymmetric": (0, step),
            "half_pixel": (step / 2 - 0.5, step),
            "pytorch_half_pixel": (step / 2 - 0.5 if new > 1 else 0, step),
            "half_pixel_symmetric": ((old - new * step + step - 1) / 2, step),
            "align_corners": (0, (old - 1) / (new - 1) if new > 1 else 1),
        }
        require(placing in placings, f"the coordinate mode {placing!r} has no rule")
        start, step = placings["asymmetric" if is_early else placing]
        if (new, step) != (old, 1):
            if mode == "nearest" and not is_early:
                start += _ROUNDINGS[node.get("nearest_mode", "round_prefer_floor")]
            x = spatial.resample(
                x, axis, new, mode.replace("nearest", "floor"), start, step, node.get("cubic_coeff_a", -0.75)
            )
    return x


def _by_head(x: Value, heads: int | None) -> Value:
    return x if x.rank == 4 else swap(reshape(x, (*x.shape[:2], heads or 0, -1)), 1, 2)


def _like(y: Value, x: Value) -> Value:
    """With its heads merged again, if those of `x` were."""
    return y if x.rank == 4 else reshape(swap(y, 1, 2), (*x.shape[:2], -1))


@LAYERS.of("Attention")
def _attention(
    node: OnnxNode, q: Value, k: Value, v: Value, mask: Value | None = None, *cache: Value | None
) -> list[Value]:
    windows = [node.get(f"{side}_window_size", -1) for side in ("left", "right")]
    require(
        not any(cache) and not node.get("softcap") and windows == [-1, -1], "caches, windows and softcap have no rule"
    )
    k, v = (_by_head(x, node.get("kv_num_heads")) for x in (k, v))
    masks, is_causal = [mask] if mask else [], bool(node.get("is_causal"))
    return [
        _like(products.attention(_by_head(q, node.get("q_num_heads")), k, v, masks, node.get("scale"), is_causal), q),
        k,
        v,
    ]


@LAYERS.of("RotaryEmbedding")
def _rotary(node: OnnxNode, x: Value, cos: Value, sin: Value, positions: Value | None = None) -> Value:
    heads = _by_head(x, node.get("num_heads"))
    width = node.get("rotary_embedding_dim") or heads.shape[3]
    turned, rest = slices.take(heads, 3, 0, width), slices.take(heads, 3, width, None)
    tables = [unsqueeze(gather(table, 0, positions) if positions else table, 1) for table in (cos, sin)]
    pairs = (*turned.shape[:3], -1, 2), (*turned.shape[:3], 2, -1)
    if node.get("interleaved"):
        turned = reshape(swap(reshape(turned, pairs[0])), turned.shape)
    turned = node.draft.add("RotaryPositionEmbedding", turned, *(slices.concat([each, each], 3) for each in tables))
    if node.get("interleaved"):
        turned = reshape(swap(reshape(turned, pairs[1])), turned.shape)
    return _like(slices.concat([turned, rest], 3), x)
