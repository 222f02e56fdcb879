"""The closed forms of Korthikanti et al. 2022, on a graph that matches their assumptions."""

from functools import cache

import pytest
from msgspec.structs import replace

from autoshard_cli import api
from tests.cost.planning import PUBLISHED, RUNS

S, B, H, A, T = 256, 2, 512, 8, 4
FIGURE = PUBLISHED["activation_formulas"]["figure_1"]
BYTES_PER_LAYER = {
    "serial": S * B * H * (34 + 5 * A * S / H),
    "tp": S * B * H * (10 + 24 / T + 5 * A * S / (H * T)),
    "tp_sp": S * B * H * (34 / T + 5 * A * S / (H * T)),
    "tp_selective": S * B * H * (10 + 24 / T),
    "tp_sp_selective": S * B * H * 34 / T,
    "full_recompute": 2 * S * B * H,
}


def gpt(**dims):
    return api.load(RUNS / "unfused-gpt.yaml", dims=dims)


def without_sequence_parallelism(graph, t):
    """Megatron's tensor parallelism, with every operator between its products pinned to run whole."""
    whole, by_head = (1, 1, 1), (1, t, 1, 1)
    pins = {
        **dict.fromkeys(["attn_norm", "mlp_norm"], (whole, (1,))),
        **dict.fromkeys(["out_drop", "down_drop"], (whole,)),
        **dict.fromkeys(["attn_add", "mlp_add"], (whole, whole)),
        **dict.fromkeys(["out", "down"], ((1, 1, t), (1, t))),
        **dict.fromkeys(["shares", "shares_drop"], (by_head,)),
        "embed": ((t, 1), (1, 1)),
        "qkv": (whole, (1, 1, t)),
        "up": (whole, (t, 1)),
    }
    return replace(graph, ops=tuple(replace(op, strategy=pins.get(op.name.split(".")[-1])) for op in graph.ops))


def first_stage(graph, **options):
    plan = api.plan(graph, topology="a100-sxm-80gb", target="any", memory="none", zero=0, **options)
    return plan.cost.stages[0].memory


@pytest.mark.parametrize("name", BYTES_PER_LAYER)
def test_what_one_more_layer_keeps(name):
    t = T if name.startswith("tp") else 1
    recompute = "selective" if "selective" in name else "full" if "full" in name else "none"

    def activations(layers):
        graph = gpt(batch=B, seq=S, hidden=H, heads=A, vocab=64, layers=layers)
        graph = graph if "sp" in name or t == 1 else without_sequence_parallelism(graph, t)
        return first_stage(graph, devices=t, recipe=f"tp={t}", microbatch=B, recompute=recompute)["activations"]

    assert activations(4) - activations(3) == BYTES_PER_LAYER[name]


@cache
def figure_stage(row, sequence_parallel):
    case = FIGURE[row]
    sizes = {name: PUBLISHED["models"][case["model"]][name] for name in ("layers", "hidden", "heads")}
    graph = gpt(batch=case["global_batch"], vocab=8, **sizes)  # the figure leaves out the vocabulary
    return first_stage(
        graph if sequence_parallel else without_sequence_parallelism(graph, case["tp"]),
        devices=case["gpus"],
        recipe=f"tp={case['tp']},pp={case['pp']}",
        microbatch=case["microbatch"],
        interleave=case["interleave"],
        recompute="selective" if sequence_parallel else "none",
    )


@pytest.mark.parametrize("row", range(len(FIGURE)), ids=lambda row: FIGURE[row]["model"])
class TestFigure1:
    def test_eighteen_bytes_a_parameter(self, row):
        memory = figure_stage(row, True)
        held = memory["weights"] + memory["gradients"] + memory["optimizer"]
        assert held / 2**30 == pytest.approx(FIGURE[row]["weights_grads_optimizer_gib"], rel=1e-3)

    def test_tensor_parallel_activations(self, row):
        assert figure_stage(row, False)["activations"] / 2**30 == pytest.approx(
            FIGURE[row]["activations_gib"]["tp"], rel=0.005
        )

    def test_sequence_parallel_activations_with_selective_recomputation(self, row):
        """The figure leaves out the scores of the layer that is being recomputed, and the stage's outputs."""
        case, sizes = FIGURE[row], PUBLISHED["models"][FIGURE[row]["model"]]
        scores = 5 * sizes["heads"] * 2048**2 * case["microbatch"] / case["tp"] / 2**30
        outputs = 2 * 2048 * sizes["hidden"] * case["microbatch"] / case["tp"] * 2 * case["pp"] / 2**30
        figure = case["activations_gib"]["tp_sp_selective"]
        assert figure * 0.98 <= figure_stage(row, True)["activations"] / 2**30 <= figure + scores + outputs
