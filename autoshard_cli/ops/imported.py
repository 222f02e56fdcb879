"""Operators that only exported models need."""

from autoshard_cli.ops.arrays import conform, plain, select
from autoshard_cli.ops.attributes import COUNT, INTEGER, NUMBER, choice
from autoshard_cli.ops.call import Call, changed, names, require, words
from autoshard_cli.ops.kernel import Array, Shard, np
from autoshard_cli.ops.registry import define, on
from autoshard_cli.ops.rule import Rule, Saved


def _rotary(call: Call) -> Rule:
    """Unlike RotaryEmbedding, it is given its cosines and sines."""
    saved = Saved(inputs=(0, 1, 2), crosswise=True)
    return call.rule("... (two! d^), ... (two d), ... (two d) -> ... (two d)", sizes={"two": 2}, saved=saved)


def _rotary_kernel(shard: Shard, x: Array, cos: Array, sin: Array) -> Array:
    half = shard.size("d")
    return x * cos + np.concatenate([-x[..., half:], x[..., :half]], axis=x.ndim - 1) * sin


def _resample(call: Call) -> Rule:
    dims, axis = names(call.rank), [call.axis(call.attrs["axis"])]
    text = f"{words(changed(dims, axis, 'old!'))} -> {words(changed(dims, axis, 'new!'))}"
    return call.rule(text, sizes={"new": call.attrs["size"]}, dtypes=[call.real_dtype], linear=True)


def _resample_weights(shard: Shard) -> Array:
    """A matrix of outputs by inputs. Output i lies at `start + i * step`; "area" averages adaptive pooling's bins."""
    old, new, mode = shard.size("old"), shard.size("new"), shard.attrs["mode"]
    inputs, outputs = np.arange(old), np.arange(new)[:, None]
    if mode == "area":
        inside = (inputs >= outputs * old // new) & (inputs < -(-(outputs + 1) * old // new))
        return inside / np.sum(inside, axis=1, keepdims=True)
    points = shard.attrs["start"] + outputs * shard.attrs["step"]
    taps = np.floor(points + 1e-9) + np.array({"floor": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode])
    gap, a = np.abs(points - taps), shard.attrs["cubic_coefficient"]
    cubic = np.where(gap <= 1, ((a + 2) * gap - a - 3) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4))
    weights = {"floor": np.ones_like(gap), "linear": 1 - gap, "cubic": cubic}[mode]
    return np.sum(weights[..., None] * (np.clip(taps, 0, old - 1)[..., None] == inputs), axis=1)


def _resample_kernel(shard: Shard, x: Array) -> Array:
    axis = shard.attrs["axis"]
    return np.swapaxes(np.dot(np.swapaxes(x, axis, -1), _resample_weights(shard).T), axis, -1)


def _scatter_elements(call: Call) -> Rule:
    call.require_indices(1)
    require(len(call.shapes[1]) == call.rank, "the indices need the table's rank")
    dims, axis = names(call.rank), [call.axis(call.attrs["axis"])]
    table, updates = words(changed(dims, axis, "v^")), words(changed(dims, axis, "i^"))
    return call.rule(f"{table}, {updates}, {updates} -> {table}", dtypes=call.dtypes[:1], saved=Saved(inputs=(1,)))


def _scatter_elements_kernel(shard: Shard, table: Array, indices: Array, updates: Array) -> Array:
    """Where an index repeats, the last update holds unless they are added."""
    axis = shard.attrs["axis"]
    table, indices, updates = (np.swapaxes(each, axis, -1) for each in (table, plain(indices), updates))
    hits = (indices % shard.size("v"))[..., None] == np.arange(shard.size("v"))
    adds = shard.attrs["reduction"] == "add"
    if not adds:
        hits = hits & (np.cumsum(hits, axis=-2) == np.sum(hits, axis=-2, keepdims=True))
    written = np.sum(select(hits, np.expand_dims(updates, -1), 0), axis=table.ndim - 1)
    result = table + written if adds else select(np.any(hits, axis=-2), written, table)
    return conform(np.swapaxes(result, axis, -1), shard.rule.dtypes[0])


define("RotaryPositionEmbedding", "other", _rotary, _rotary_kernel, on("2 3 12 4, 1 12 4, 1 12 4"))
define(
    "Resample", "pool", _resample, _resample_kernel,
    on("12 4 3", size=6, start=-0.25, step=0.5), on("6 5 4", axis=1, size=3, mode="area"),
    on("12 4", size=7, step=0.5, mode="cubic"), on("4 6", axis=0, size=3, step=1.4, mode="floor"),
    axis=INTEGER(-1), size=COUNT, mode=choice("linear", "cubic", "floor", "area"), start=NUMBER(0.0), step=NUMBER(1.0),
    cubic_coefficient=NUMBER(-0.75),
)  # fmt: skip
define(
    "TensorScatterElements", "gather", _scatter_elements, _scatter_elements_kernel,
    on("12 4, 12 3:int32, 12 3", axis=1), on("3 6, 4 6:int32, 4 6", reduction="add"),
    axis=INTEGER(0), reduction=choice("none", "add"),
)  # fmt: skip
