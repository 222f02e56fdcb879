"""The HTML report in headless Chromium, used as a reviewer would use it."""

import json
import re
from math import prod
from pathlib import Path

import pytest

from autoshard_cli import api
from autoshard_cli.readers.units import parse_duration
from autoshard_cli.report.html.plan_page import render_plan_page
from tests.frameworks.browser import chromium

SAMPLES = Path(__file__).parents[2] / "samples"
CONFIGS = Path(__file__).parents[1] / "data/configs"
FIXED = {"target": "megatron", "zero": 1, "microbatch": 1, "interleave": 1, "recompute": "none"}
COMMAND = "autoshard export 'my model.json' --devices 64 --to megatron"


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(60_000)
        yield page


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a plan's page, which must raise no error and fetch nothing."""
    faults = []

    def on_error(error):
        faults.append(error)

    def on_request(request):
        if not request.is_navigation_request():
            faults.append(request.url)

    def open_page(plan, width=1280):
        path = tmp_path / "plan.html"
        path.write_text(render_plan_page(plan, COMMAND), encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(color_scheme="light")
        tab.goto(path.as_uri())
        return tab

    tab.on("pageerror", on_error)
    tab.on("request", on_request)
    yield open_page
    tab.remove_listener("pageerror", on_error)
    tab.remove_listener("request", on_request)
    assert faults == []


@pytest.fixture(scope="module")
def lesson():
    return api.plan(api.load(SAMPLES / "lesson.yaml"))


@pytest.fixture(scope="module")
def mixtral():
    graph = api.load(CONFIGS / "mixtral-8x7b.json", dims={"batch": 256, "seq": 1024, "layers": 8})
    return api.plan(graph, devices=64, recipe="dp=16,pp=4,ep=8", set={"stage_layers": [2] * 4}, **FIXED)


@pytest.fixture(scope="module")
def large():
    """1,024 microbatches on 16,384 devices."""
    graph = api.load(CONFIGS / "llama-3.1-405b.json", dims={"batch": 131072, "seq": 2048, "layers": 32})
    return api.plan(graph, devices=16384, recipe="dp=128,tp=8,pp=16", rank=4321, **FIXED)


def caption(page):
    return page.text_content("#caption")


def cells(page, state, within="#map"):
    """The ranks of the cells in a state."""
    script = "(cells) => cells.map((each) => [+each.dataset.first, +each.dataset.end])"
    return [rank for ends in page.eval_on_selector_all(f"{within} .cell.{state}", script) for rank in range(*ends)]


def box(page, title):
    return page.locator(".box").filter(has=page.locator("b", has_text=re.compile(f"{re.escape(title)}$"))).first


def table(page, title):
    rows = page.locator(f"section:has(h2:text-is('{title}')) tbody tr")
    return rows.evaluate_all("(rows) => rows.map((row) => [...row.cells].map((each) => each.textContent))")


def expert_operator(plan):
    """The end of the name of an operator that holds experts' weights."""
    return next(op.name for op in plan.ops if "experts.down" in op.name).split(".", 3)[3]


def test_choosing_a_slice_a_group_or_a_device(visit, lesson):
    page = visit(lesson)
    page.fill("#rank", "6")
    box(page, "first").click()
    assert "holds the slice [batch 32:64, hidden 64:96]" in caption(page)
    assert cells(page, "member") == [6]
    box(page, "AllReduce").click()
    assert cells(page, "member") == [6, 7]
    page.click("#map .cell[data-first='3']")
    assert (cells(page, "member"), page.input_value("#rank")) == ([2, 3], "3")


def test_a_folded_operator_runs_on_every_stage(visit, mixtral):
    page = visit(mixtral)
    box(page, expert_operator(mixtral)).click()
    page.fill("#rank", "63")
    assert "This runs on every stage. Rank 63 is on stage 3." in caption(page)
    assert (cells(page, "idle"), cells(page, "member")) == ([], [63])
    box(page, "embed_tokens").click()
    assert "This runs on stage 0. Rank 63 is on stage 3, so rank 15 is shown in its place." in caption(page)
    assert cells(page, "idle") == list(range(16, 64))


def test_a_folded_send_crosses_every_boundary(visit, mixtral):
    page = visit(mixtral)
    page.locator("tr[data-view]", has_text="Send").first.click()
    page.fill("#rank", "63")
    assert "Rank 63 receives from rank 47." in caption(page)
    assert (cells(page, "idle"), cells(page, "member")) == ([], [47, 63])
    page.fill("#rank", "20")
    assert "Rank 20 receives from rank 4, and sends to rank 36." in caption(page)


def test_a_partial_sum_is_not_called_a_slice(visit):
    plan = api.plan(api.load(SAMPLES / "mlp.yaml"), devices=4, recipe="tp=4", target="any")
    op = next(op for op in plan.ops if op.outputs[0].partial)
    page = visit(plan)
    box(page, op.name.rpartition(".")[2]).click()
    assert "holds a partial sum of the slice" in caption(page)
    assert "one of 4 still to be added" in caption(page)


def test_a_zero_3_shard_is_not_called_a_slice(visit):
    plan = api.plan(api.load(SAMPLES / "mlp.yaml", dims={"depth": 1}), devices=4, recipe="dp=4", zero=3, target="any")
    page, weight = visit(plan), plan.parameters[0]
    page.select_option("#view", label=weight.name)
    whole = prod(weight.shape)
    assert "gathers for each use the slice" in caption(page)
    assert f"ZeRO 3 it stores only a shard between uses: {whole // 4:,} of {whole:,} elements" in caption(page)


def test_slices_and_sizes_say_what_they_cover(visit, mixtral):
    page = visit(mixtral)
    box(page, "q_proj").click()
    assert "[batch 0:16," in caption(page)
    assert "cover a whole step, which runs as 16 microbatches" in caption(page)
    headings = page.locator("#operators th").all_text_contents()
    assert headings[-2:] == ["Output slice of a whole step", "Compute, saved of a microbatch"]
    page.locator("tr[data-view]", has_text="Send").first.click()
    assert "8.00 MiB on each device, once a microbatch" in caption(page)  # 1,024 tokens of 4,096 two-byte numbers


@pytest.mark.parametrize("name", ["mixtral", "large"])
def test_the_timeline_is_a_whole_step_with_its_true_bubble(visit, request, name):
    plan = request.getfixturevalue(name)
    page, step = visit(plan), plan.cost.step_seconds
    strip = page.locator(".strip").first
    assert parse_duration(strip.locator(".ticks span").last.text_content()) == pytest.approx(step, rel=0.006)
    strokes = strip.locator("path").evaluate_all(
        "(paths) => paths.map((each) => [each.getAttribute('d'), +each.getAttribute('stroke-width')])"
    )
    inked, ends = [0.0] * plan.schedule.stages, []
    for path, width in strokes:
        for start, stage, end in re.findall(r"M([\d.]+) (\d+)\.5H([\d.]+)", path):
            inked[int(stage)] += (float(end) - float(start)) * width / 0.84 / 1000
            ends.append(float(end))
    assert max(ends) == 1000
    assert 1 - max(inked) == pytest.approx(plan.cost.time["bubble"] / step, abs=0.02)


def test_memory_bars_are_shares_of_the_limit(visit, mixtral):
    bars = visit(mixtral).locator("section:has(h2:text('Memory')) .bar")
    shares = bars.evaluate_all("(bars) => bars.map((bar) => bar.firstChild.offsetWidth / bar.offsetWidth)")
    fullest = mixtral.cost.memory_bytes / mixtral.cost.memory_limit
    assert max(shares) == pytest.approx(fullest, abs=0.01)
    assert fullest < 0.8


def test_the_page_opens_with_the_answer_and_a_command_to_copy(visit, mixtral):
    page = visit(mixtral)
    answer = page.locator("section").first
    for part in (mixtral.target, "data 16 x pipeline 4", "ZeRO 1", "(likely ", "8 devices per node, 8 nodes"):
        assert part in answer.text_content()
    assert sum(answer.bounding_box()[key] for key in ("y", "height")) < 800
    answer.get_by_role("button", name="Copy").click()
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == COMMAND


def test_layers_lie_on_their_stages(visit, mixtral):
    found = table(visit(mixtral), "Pipeline stages")
    assert [row[:3] for row in found] == [[f"{s}", f"{16 * s}-{16 * s + 15}", f"{2 * s}-{2 * s + 1}"] for s in range(4)]
    assert ("embed_tokens" in found[0][3], "lm_head" in found[3][3]) == (True, True)


def test_the_graph_has_its_inputs_loss_and_stage_boundaries(visit, mixtral):
    page = visit(mixtral)
    assert page.locator(".box.input b").all_text_contents() == ["input_ids", "labels"]
    assert page.locator(".box b").last.text_content() == "Loss"
    assert page.locator(".boundary b").all_text_contents() == ["Stage 0", "Stages 0-3", "Stage 3"]
    assert "at 3 stage boundaries" in box(page, "Send").text_content()


def test_a_large_cluster_is_drawn_by_stage_and_node_with_a_legend(visit, large):
    page = visit(large)
    assert page.locator("#map .stage small").all_text_contents() == [f"stage {stage}" for stage in range(16)]
    sides = page.eval_on_selector_all("#map .cell", "(all) => all.map((each) => [each.offsetWidth, each.offsetHeight])")
    assert (len(sides), min(map(min, sides)) >= 8) == (2048, True)
    assert page.locator("#node .cell").all_text_contents() == list(map(str, range(4320, 4328)))
    assert all(text in page.text_content("#legend") for text in ("rank 4321", "other groups", "a node of 8 devices"))
    assert len(render_plan_page(large)) < 500_000


def test_the_picture_lights_the_nodes_of_the_plans_own_groups(visit, large):
    lit = visit(large).evaluate("""() => [...document.querySelectorAll("tr[data-view]:not([data-names])")]
        .filter((row) => !row.textContent.includes("Send")).map((row) => {
          row.click();
          return [...document.querySelectorAll("#map :is(.member, .some)")].map((each) => each.dataset.first / 8);
        })""")
    groups = [sorted({rank // 8 for rank in group}) for group in large.groups.values()]
    assert len(lit) > 10
    assert all(nodes in groups for nodes in lit)


def test_focus_does_not_choose_but_enter_does(visit, mixtral):
    page = visit(mixtral)
    box(page, "q_proj").click()
    chosen = caption(page)
    for _ in range(5):
        page.keyboard.press("Tab")
    assert caption(page) == chosen
    page.keyboard.press("Enter")
    assert caption(page) != chosen


def test_operator_rows_can_be_chosen(visit, mixtral):
    page = visit(mixtral)
    page.locator("#operators tr", has_text="o_proj").click()
    page.keyboard.press("Tab")
    assert page.text_content("#caption b") == "model.layers.{0-7}.self_attn.o_proj"
    page.keyboard.press("Enter")
    assert page.text_content("#caption b") in page.text_content("#operators tr:focus")
    assert "o_proj" not in page.text_content("#caption b")


def test_the_filter_finds_folded_operators(visit, large):
    page = visit(large)

    def shown(text):
        page.fill("#filter", text)
        return [row.split()[0] for row in page.locator("#operators tbody tr:visible").all_text_contents()]

    assert shown("LAYERS.17.mlp.up_proj") == ["model.layers.{0-31}.mlp.up_proj"]
    assert shown("dense q_proj") == ["model.layers.{0-31}.self_attn.q_proj"]
    assert shown("absent") == []
    assert {"lm_head", "loss"} < set(shown(""))


@pytest.mark.parametrize("width", [400, 900, 1280])
def test_the_devices_stay_in_view_and_names_keep_their_ends(visit, mixtral, width):
    page = visit(mixtral, width)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    chosen = box(page, "post_attention_layernorm")
    chosen.click()
    page.fill("#rank", "63")
    for selector in ("#caption", "#map .chosen"):
        assert page.locator(selector).evaluate("""(each) => {
            const place = each.getBoundingClientRect();
            return each.contains(document.elementFromPoint(place.x + place.width / 2, place.y + place.height / 2));
        }"""), selector
    assert chosen.locator("b").evaluate("""(name) => {
        const [frame, text] = [name, name.firstChild].map((each) => each.getBoundingClientRect());
        return frame.width > 150 && text.right <= frame.right + 1;
    }""")


def test_long_names_of_operators_wrap_within_the_table_of_stages(visit):
    plan = api.plan(api.load(CONFIGS.parent / "models/t5_base_2l.pt2"), devices=2, pipeline=2, target="torch")
    assert visit(plan, 400).locator("#stages .scroll").evaluate("(each) => each.scrollWidth <= each.clientWidth")


def test_back_and_reload_restore_controls_and_picture_alike(visit, mixtral, tmp_path):
    def state():
        values = [page.input_value(name) for name in ("#view", "#rank", "#filter")]
        return values, caption(page), cells(page, "member"), page.locator("#operators tr:visible").count()

    page = visit(mixtral)
    box(page, "q_proj").click()
    page.fill("#rank", "41")
    page.fill("#filter", "proj")
    before = state()
    (tmp_path / "other.html").write_text("<p>Elsewhere")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    assert state() == before
    page.reload()
    assert state() == before
    assert before[2] == [41]


def luminance(colour):
    """WCAG 2's, of three channels from 0 to 255."""
    linear = [c / 255 / 12.92 if c / 255 <= 0.04045 else ((c / 255 + 0.055) / 1.055) ** 2.4 for c in colour]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_the_devices_stay_readable_when_the_scheme_changes(visit, mixtral):
    page = visit(mixtral)
    box(page, "embed_tokens").click()
    script = """() => [...document.querySelectorAll("#map .cell")].map((each) =>
        [getComputedStyle(each).color, ...[each, byId("devices")].map((it) => getComputedStyle(it).backgroundColor)])"""
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        for colours in page.evaluate(script):
            text, fill, card = ([*map(float, re.findall(r"[\d.]+", each)), 1][:4] for each in colours)
            behind = [fill[3] * own + (1 - fill[3]) * under for own, under in zip(fill[:3], card, strict=False)]
            darker, lighter = sorted([luminance(text[:3]), luminance(behind)])
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5
            assert (luminance(card[:3]) < 0.5) == (scheme == "dark")


def test_names_stay_text(visit, tmp_path):
    name = '</script><img src=x onerror="fail()">\'${x}'
    op = {"name": name, "type": "ReLU", "inputs": ["w"], "strategy": [[2]], "dim_names": [name]}
    (tmp_path / "graph.json").write_text(json.dumps({"name": name, "parameters": {"w": {"shape": [4]}}, "ops": [op]}))
    page = visit(api.plan(api.load(tmp_path / "graph.json"), devices=2))
    page.click("#operators tbody tr")
    assert page.locator("img").count() == 0
    assert all(name in text for text in (page.title(), caption(page), page.text_content("#operators td")))
