"""The HTML report in headless Chromium."""

import html
import json
import re
from pathlib import Path

import pytest

from autoshard_cli import api
from autoshard_cli.report.html.plan_page import render_plan_page
from tests.frameworks.browser import chromium

SAMPLES = Path(__file__).parents[2] / "samples"

HELPERS = """
const caption = () => document.getElementById("caption").textContent;
const type = (id, value) => {
  const field = document.getElementById(id);
  field.value = value;
  field.dispatchEvent(new Event("input"));
};
const box = (title) => [...document.querySelectorAll(".box")].find((each) => each.firstChild.textContent === title);
const shown = () => [...document.querySelectorAll("#operators tbody tr")].filter((row) => row.offsetHeight)
  .map((row) => row.cells[0].textContent);
const solid = (rank) => canvas.getContext("2d").getImageData((rank % columns) * pitch + 1,
  Math.floor(rank / columns) * pitch + 1, 1, 1).data.join() === "37,99,201,255";
"""


def evaluate(tmp_path, plan, script, width=1300):
    """What `script` returns in the plan's page, which must raise no error and fetch nothing."""
    watch = "<script>errors = []; onerror = (text) => errors.push(text);</script>"
    probe = f"""<script>{HELPERS}
        const found = [(() => {{ {script} }})(), errors, performance.getEntriesByType("resource").length];
        document.body.textContent = JSON.stringify(found);</script>"""
    page = tmp_path / "page.html"
    text = render_plan_page(plan).replace("<body>", f"<body>{watch}").replace("</body>", f"{probe}</body>")
    page.write_text(text, encoding="utf-8")
    dom = chromium(page, "--dump-dom", f"--window-size={width},900")
    result, errors, fetched = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert (errors, fetched) == ([], 0)
    return result


@pytest.fixture(scope="module")
def lesson():
    return api.plan(api.load(SAMPLES / "lesson.yaml"))


@pytest.fixture(scope="module")
def large():
    sizes = {"layers": 126, "hidden": 16384, "ffn": 53248, "heads": 128, "batch": 2048, "seq": 8192}
    graph = api.load(SAMPLES / "llama3-8b.yaml", dims=sizes)
    return api.plan(graph, devices=16384, recipe="dp=128,tp=8,pp=16", microbatch=1, rank=4321)


def test_choosing_a_slice_or_a_group(tmp_path, lesson):
    script = """
        const lit = () => [0, 1, 2, 3, 4, 5, 6, 7].filter(solid);
        type("rank", 6);
        box("first").click();
        const slice = [caption(), lit()];
        box("AllReduce").click();
        const group = lit();
        const frame = canvas.getBoundingClientRect();
        const point = {clientX: frame.left + frame.width * 3.5 / 8, clientY: frame.top + 5};
        canvas.dispatchEvent(new MouseEvent("click", point));
        return [slice, group, lit()];
    """
    (caption, holders), group, clicked = evaluate(tmp_path, lesson, script)
    assert "[batch 32:64, hidden 64:96]" in caption
    assert (holders, group, clicked) == ([6], [6, 7], [2, 3])


def test_the_picture_lights_the_plans_own_groups_at_scale(tmp_path, large):
    script = """
        const steps = [...document.querySelectorAll("tr[data-view]")];
        const groups = steps.map((row) => {
          row.click();
          const data = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
          const at = (rank) => (Math.floor(rank / columns) * pitch + 1) * canvas.width + (rank % columns) * pitch + 1;
          const lit = (rank) => data[4 * at(rank)] === 37 && data[4 * at(rank) + 3] === 255;
          return [...Array(devices.count).keys()].filter(lit);
        });
        return [groups, document.querySelectorAll("*").length];
    """
    groups, elements = evaluate(tmp_path, large, script)
    assert len(groups) > 10
    assert all(group in large.groups.values() for group in groups)
    assert elements < 4000
    assert len(render_plan_page(large)) < 500_000


def test_the_filter_finds_folded_operators(tmp_path, large):
    script = (
        "return ['LAYERS.17.up_proj', 'dense q_proj', 'absent', ''].map((text) => (type('filter', text), shown()));"
    )
    by_name, by_two_words, absent, every = evaluate(tmp_path, large, script)
    assert (by_name, by_two_words, absent) == (["layers.{0-125}.up_proj"], ["layers.{0-125}.q_proj"], [])
    assert {"embed", "loss"} < set(every)


@pytest.mark.parametrize("width", [500, 1300])
def test_nothing_sticks_out_of_the_window(tmp_path, large, width):
    assert evaluate(tmp_path, large, "return document.documentElement.scrollWidth <= innerWidth;", width)


def test_names_stay_text(tmp_path):
    name = '</script><img src=x onerror="errors.push(1)">\'${x}'
    op = {"name": name, "type": "ReLU", "inputs": ["w"], "strategy": [[2]], "dim_names": [name]}
    (tmp_path / "graph.json").write_text(json.dumps({"name": name, "parameters": {"w": {"shape": [4]}}, "ops": [op]}))
    plan = api.plan(api.load(tmp_path / "graph.json"), devices=2)
    images, title, caption, rows = evaluate(
        tmp_path, plan, "return [document.images.length, document.title, caption(), shown()];"
    )
    assert (images, rows) == (0, [name])
    assert name in title
    assert name in caption
