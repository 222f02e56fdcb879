"""Mixers for one step of generation. Each takes a state as its last inputs, and gives the next as its last outputs.

A cache of tokens holds the latest ones, the newest last. `start` is the position of the step's first token, so the
places that lie before position 0 are empty.
"""

from autoshard_cli.ops.attention import attend
from autoshard_cli.ops.attributes import COUNT, FLAG, NON_NEGATIVE, NUMBER, POSITIVE, choice
from autoshard_cli.ops.call import Call, require
from autoshard_cli.ops.kernel import Array, Shard, np
from autoshard_cli.ops.registry import Family, define, on
from autoshard_cli.ops.rule import INPUTS, Role, Rule
from autoshard_cli.ops.scans import convolve, scan_delta_rule, scan_mamba2

_ROLES = {"h": Role.HEADS, "kv": Role.HEADS, "g": Role.HEADS}
_SCAN_ROLES = {"h": Role.HEADS}


def _places(shard: Shard) -> tuple[Array, Array]:
    """The positions of the new tokens, and of the cache's followed by those."""
    held = shard.size("t")
    keys = shard.attrs["start"] + np.arange(-held, shard.size("s"))
    return keys[held:], keys


def _attention(call: Call) -> Rule:
    q, k, v = call.shapes[:3]
    require(len(q) == len(k) == len(v) == 4, "q, k and v need the shape [batch, heads, seq, head_dim]")
    require(len(call.shapes) == 5 + call.attrs["sinks"], "it takes q, k, v, with sinks: true the sinks, and two caches")
    sinks = "(kv g), " if call.attrs["sinks"] else ""
    caches = "b kv t^ d, b kv t e"
    return call.rule(
        f"b (kv g) s^ d^, b kv s d, b kv s e^, {sinks}{caches} -> b (kv g) s e, {caches}",
        dtypes=[call.real_dtype, *call.dtypes[-2:]],
        flops=2 * (q[3] + v[3]),
        flops_over="b kv g s t",
        unit="attention",
        roles=_ROLES,
        saved=INPUTS,
    )


def _attention_kernel(shard: Shard, q: Array, k: Array, v: Array, *others: Array) -> tuple[Array, ...]:
    *sinks, old_k, old_v = others
    k, v, new = np.concatenate([old_k, k], axis=2), np.concatenate([old_v, v], axis=2), shard.size("s")
    return attend(shard, *_places(shard), q, k, v, *sinks), k[:, :, new:], v[:, :, new:]


def _latent_attention(call: Call) -> Rule:
    """From q, the latent vector, the rotary key, the weight that expands the vector, and a cache of the two."""
    require([len(shape) for shape in call.shapes] == [4, 3, 4, 3, 3], "its inputs need 4, 3, 4, 3 and 3 dimensions")
    q, latent, position, weight, cache = call.shapes
    value = weight[1] - (q[3] - position[3])
    fits = cache[2] == latent[2] + position[3] and value > 0 and q[3] > position[3]
    require(fits, "the cache holds a vector and a rotary key, and the weight gives each head a key and a value")
    # Unmarked, heads would stay whole because the cache lacks them. Each device makes all of it, and exchanges nothing.
    return call.rule(
        "b h~ s^ d!, b s r!, b 1 s p!, h e! r, b t^ c! -> b h s v!, b t c",
        sizes={"v": value},
        dtypes=[call.real_dtype, call.dtypes[-1]],
        flops=2 * (cache[2] + latent[2]),
        flops_over="b h s t",
        unit="attention",
        roles=_ROLES,
        saved=INPUTS,
    )


def _latent_attention_kernel(
    shard: Shard, q: Array, latent: Array, position: Array, weight: Array, cache: Array
) -> tuple[Array, Array]:
    """The weight is applied to the queries and to the result, so that the cache is never expanded."""
    rank, content = shard.size("r"), shard.size("d") - shard.size("p")
    cache = np.concatenate([cache, np.concatenate([latent, position[:, 0]], axis=2)], axis=1)
    q = np.concatenate([np.einsum("bhsd,hdr->bhsr", q[..., :content], weight[:, :content]), q[..., content:]], axis=3)
    scale = shard.size("d") ** -0.5 if shard.attrs["scale"] is None else shard.attrs["scale"]
    queries, keys = _places(shard)
    hidden = (keys < 0) | (keys > queries[:, None])
    scores = np.einsum("bhsc,btc->bhst", q * scale, cache) + np.where(hidden, -np.inf, 0.0)
    shares = np.exp(scores - np.max(scores, axis=3, keepdims=True))
    mixed = np.einsum("bhst,btr->bhsr", shares / np.sum(shares, axis=3, keepdims=True), cache[..., :rank])
    return np.einsum("bhsr,hvr->bhsv", mixed, weight[:, content:]), cache[:, shard.size("s") :]


def _conv(call: Call) -> Rule:
    bias = "(h c), " if len(call.shapes) == 4 else ""
    return call.rule(
        f"b s^ h c^, (h c) 1 w!, {bias}b w h c -> b s h c, b w h c",
        dtypes=[call.real_dtype, call.dtypes[-1]],
        roles=_SCAN_ROLES,
        saved=INPUTS,
    )


def _conv_kernel(shard: Shard, x: Array, weight: Array, *others: Array) -> tuple[Array, Array]:
    widened = np.concatenate([others[-1], x], axis=1)
    bias = others[0] if len(others) == 2 else None
    return convolve(shard, widened[:, 1:], weight, bias), widened[:, shard.size("s") :]


def _scan(call: Call, inputs: str, flops: int) -> Rule:
    """Each head has a state of [k, v]."""
    return call.rule(
        f"{inputs}, b h g^ k^ v^ -> b s h (g v), b h g k v",
        dtypes=[call.real_dtype, call.dtypes[-1]],
        flops=flops,
        flops_over="b s h g k v",
        unit="attention",
        roles=_SCAN_ROLES,
        saved=INPUTS,
    )


def _delta_rule(call: Call) -> Rule:
    return _scan(call, "b s^ h k, b s h k, b s h (g v), b s h g, b s h g, (h g), (h g)", flops=6)


def _mamba2(call: Call) -> Rule:
    return _scan(call, "b s^ h (g v), b s h k, b s h k, b s h g, (h g), (h g), (h g)", flops=4)


def _delta_rule_kernel(shard: Shard, *inputs: Array) -> tuple[Array, Array]:
    return scan_delta_rule(shard, inputs[-1], *inputs[:-1])


def _mamba2_kernel(shard: Shard, *inputs: Array) -> tuple[Array, Array]:
    return scan_mamba2(shard, inputs[-1], *inputs[:-1])


define(
    "CachedAttention", Family.ATTENTION, _attention, _attention_kernel,
    on("2 12 2 4, 2 2 2 4, 2 2 2 4, 2 2 5 4, 2 2 5 4", start=3),
    on("2 6 1 2, 2 2 1 2, 2 2 1 2, 6, 2 2 3 2, 2 2 3 2", start=7, window=4, sinks=True),
    start=NON_NEGATIVE(0), scale=NUMBER(None), window=COUNT(None), chunk=COUNT(None), softcap=POSITIVE(None),
    sinks=FLAG(False),
)  # fmt: skip
define(
    "CachedLatentAttention", Family.ATTENTION, _latent_attention, _latent_attention_kernel,
    on("2 6 2 4, 2 2 3, 2 1 2 2, 6 5 3, 2 4 5", start=2), start=NON_NEGATIVE(0), scale=NUMBER(None),
)  # fmt: skip
define(
    "CachedConv", Family.OTHER, _conv, _conv_kernel,
    on("2 2 6 2, 12 1 3, 12, 2 3 6 2", activation="silu"), on("2 1 6 1, 6 1 4, 2 4 6 1"),
    activation=choice("none", "silu"),
)  # fmt: skip
define(
    "CachedDeltaRule", Family.OTHER, _delta_rule, _delta_rule_kernel,
    on("2 3 6 3, 2 3 6 3, 2 3 6 4, 2 3 6 2, 2 3 6 2, 12, 12, 2 6 2 3 2"),
)  # fmt: skip
define(
    "CachedMamba2Scan", Family.OTHER, _mamba2, _mamba2_kernel,
    on("2 3 6 4, 2 3 6 3, 2 3 6 3, 2 3 6 2, 12, 12, 12, 2 6 2 3 2"),
    min_step=NON_NEGATIVE(0.0), max_step=POSITIVE(None),
)  # fmt: skip
