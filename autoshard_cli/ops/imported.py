"""Operators that only exported models need."""

from autoshard_cli.ops.arrays import conform, plain, select
from autoshard_cli.ops.attributes import COUNT, FLAG, INTEGER, NUMBER, choice
from autoshard_cli.ops.call import Call, changed, names, require, words
from autoshard_cli.ops.functions import sigmoid
from autoshard_cli.ops.kernel import Array, Shard, np
from autoshard_cli.ops.registry import define, on
from autoshard_cli.ops.rule import INPUTS_AND_OUTPUT, Rule, Saved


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


_GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


def _recurrent(call: Call) -> Rule:
    """Takes the projected input, the state's weight and bias, and the first states. Only the batch can be cut."""
    states = ", b h" * (2 if call.attrs["cell"] == "lstm" else 1)
    require(call.shapes[1][1:] == call.shapes[3][1:], "the weight must have a column for each feature of the state")
    return call.rule(
        f"t^ b (gates! h!), (gates h) k!, (gates h){states} -> t b h{states}",
        sizes={"gates": _GATES[call.attrs["cell"]]},
        flops=2,
        saved=INPUTS_AND_OUTPUT,
    )


def _recurrent_kernel(shard: Shard, x: Array, weight: Array, bias: Array, h: Array, c: Array = None) -> Array:
    cell, width, order = shard.attrs["cell"], shard.size("h"), -1 if shard.attrs["reverse"] else 1
    outputs = []
    for step in range(x.shape[0])[::order]:
        given, kept = (
            [each[:, at : at + width] for at in range(0, each.shape[1], width)]
            for each in (x[step], np.dot(h, weight.T) + bias)
        )
        gates = [a + b for a, b in zip(given, kept, strict=True)]
        if cell == "lstm":
            c = sigmoid(gates[1]) * c + sigmoid(gates[0]) * np.tanh(gates[2])
            h = sigmoid(gates[3]) * np.tanh(c)
        elif cell == "gru":
            new = np.tanh(given[2] + sigmoid(gates[0]) * kept[2])
            h = new + sigmoid(gates[1]) * (h - new)
        else:
            h = np.tanh(gates[0]) if cell == "tanh" else gates[0] * (gates[0] > 0)
        outputs.append(np.expand_dims(h, 0))
    return (np.concatenate(outputs[::order]), h, c)[: len(shard.rule.outputs)]


define(
    "Recurrent", "other", _recurrent, _recurrent_kernel,
    on("3 12 8, 8 2, 8, 12 2, 12 2"), on("2 6 6, 6 2, 6, 6 2", cell="gru", reverse=True),
    on("2 4 3, 3 3, 3, 4 3", cell="tanh"), cell=choice(*_GATES), reverse=FLAG(False),
)  # fmt: skip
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
