"""Recognise attention, fused or spelled out."""

from math import isclose
from typing import Literal

from msgspec.structs import replace

from autoshard_cli.graph.architecture import UNSTATED_ROPE, Attention, Rope
from autoshard_cli.graph.recognition.walk import READ_ATTRIBUTES, MismatchError, Walk


def read_attention(walk: Walk, tensor: str) -> tuple[Attention, str]:
    output = walk.linear(tensor, "attention's output projection")
    is_fused = walk.type_of(output.input) == "Attention"
    core, inputs = _fused_core(walk, output.input) if is_fused else _unfused_core(walk, output.input)
    (q, rope, qk_norm), (k, *like_q) = (_query_or_key(walk, name) for name in inputs[:2])
    if like_q != [rope, qk_norm]:
        raise walk.mismatch(inputs[1], "keys that are normed and rotated as the queries are")
    projections = [walk.linear(name, "a projection onto heads") for name in (q, k, inputs[2])]
    normed = projections[0].input
    walk.require_same([each.input for each in projections], normed, "one input for queries, keys and values")
    sizes = [count * core.head_dim * walk.hidden for count in (core.heads, core.kv_heads, core.kv_heads)]
    if [each.size for each in projections] != sizes or len({each.bias for each in projections}) > 1:
        raise walk.mismatch(output.input, "queries, keys and values of one width, projected alike")
    return replace(core, rope=rope, qk_norm=qk_norm, qkv_bias=projections[0].bias, output_bias=output.bias), normed


def _fused_core(walk: Walk, tensor: str) -> tuple[Attention, list[str]]:
    op = walk.take(tensor, "attention", "Attention")
    if len(op.inputs) > 3:
        raise MismatchError(f"operator {op.name!r} is attention under a mask of its own")
    (_, heads, walk.seq, head_dim), (_, kv_heads, *_) = (walk.graph.tensors[name].shape for name in op.inputs[:2])
    attrs = op.attrs
    scale = None if attrs["scale"] is None or isclose(attrs["scale"], head_dim**-0.5, rel_tol=1e-6) else attrs["scale"]
    settings = {name: attrs[name] for name in ("causal", "window", "dropout")}
    return Attention(heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=scale, **settings), list(op.inputs)


def _unfused_core(walk: Walk, tensor: str) -> tuple[Attention, list[str]]:
    """Two products around a softmax. The file leaves out the scale and the causal mask, which cost nothing."""
    role, products = "attention", ("Einsum", "BatchMatMul", "MatMul")
    mixing = walk.take(tensor, role, *products)
    shares, dropout = walk.dropout(mixing.inputs[0])
    scoring = walk.take(walk.take(shares, "attention's softmax", "Softmax").inputs[0], role, *products)
    scores = walk.graph.tensors[scoring.outputs[0]]
    if len(scores.shape) != 4 or len(scoring.inputs) != 2 or len(mixing.inputs) != 2:
        raise walk.mismatch(tensor, "attention over [batch, heads, seq, seq]")
    batch, heads, walk.seq, _ = scores.shape
    head_dim = walk.graph.tensors[scoring.inputs[0]].elements // (batch * heads * walk.seq)
    core = Attention(heads=heads, kv_heads=heads, head_dim=head_dim, dropout=dropout)
    return core, [*scoring.inputs, mixing.inputs[1]]


def _query_or_key(walk: Walk, tensor: str) -> tuple[str, Rope | None, Literal["head"] | None]:
    rope = None
    if walk.type_of(tensor) == "RotaryEmbedding":
        op = walk.take(tensor, "", "RotaryEmbedding")
        tensor, rope = op.inputs[0], Rope(**{name: op.attrs[name] for name in READ_ATTRIBUTES[op.type]})
    elif walk.type_of(tensor) == "RotaryPositionEmbedding":
        tensor, rope = walk.take(tensor, "", "RotaryPositionEmbedding").inputs[0], UNSTATED_ROPE
    if walk.type_of(tensor) in ("RMSNorm", "LayerNorm"):
        return walk.norm(tensor, ""), rope, "head"
    return tensor, rope, None
