import json
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from autoshard_cli import api
from autoshard_cli.report.document import Facts, ReportTable, Section
from autoshard_cli.report.html.page import render_html
from autoshard_cli.report.html.plan_page import render_plan_page
from autoshard_cli.report.markdown import render_markdown
from autoshard_cli.report.terminal import render_terminal

NAMES = [
    "[bold red]x[/]", "[/nonsense]", "a|b", "a\\|b", "*a* _b_ __c__ ~~d~~", "`a`", "<img src=x>", "</script><b>",
    "&lt;", "[a](b)", "![a](b)", "{{ 1 + 1 }}", '"onload="', "- item", "12. item", "# title", "> quote",
    "注意 :smile:", "a\\",
]  # fmt: skip


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.structure, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.structure.append((tag, [name for name, _ in attrs]))

    def handle_data(self, data):
        self.texts.append(data.strip())


def report(name):
    return [Section(name, [name, Facts([("label", name)]), ReportTable(["heading", "other"], [[name, "x"]])])]


def from_markdown(sections):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(render_markdown(sections))


@pytest.mark.parametrize("render", [render_html, from_markdown])
def test_a_table_is_drawn_as_one(render):
    tags = [tag for tag, _ in Page(render(report("plain"))).structure]
    assert (tags.count("table"), tags.count("th"), tags.count("td")) == (1, 2, 2)


@pytest.mark.parametrize("name", NAMES)
def test_in_each_format(name):
    assert render_terminal(report(name)).count(name) == 4
    for render in (render_html, from_markdown):
        page = Page(render(report(name)))
        assert page.structure == Page(render(report("plain"))).structure
        assert page.texts.count(name) >= 4


@pytest.mark.parametrize("render", [render_terminal, render_markdown, render_html])
def test_control_characters_are_spelled_out(render):
    shown = render(report("a\x1b[2J\n\r\t\u202e\x9b\ud800b"))
    assert all(line.isprintable() for line in shown.split("\n"))
    assert shown.count("\n") == render(report("plain")).count("\n")
    assert "x1b" in shown


def test_json_refuses_what_is_not_unicode(lesson):
    lesson.model.name = "\udcff"
    with pytest.raises(api.InputError, match="not valid Unicode"):
        api.to_json(lesson)


def test_on_the_page_of_a_plan(tmp_path):
    def page(name):
        graph = {
            "name": name,
            "notes": [name],
            "parameters": {f"w{name}": {"shape": [4, 4]}},
            "ops": [
                {"name": name, "type": "ReLU", "inputs": [f"w{name}"], "strategy": [[2, 1]], "dim_names": [name, None]}
            ],
        }
        (tmp_path / "graph.json").write_text(json.dumps(graph))
        return Page(render_plan_page(api.plan(api.load(tmp_path / "graph.json"), devices=4)))

    assert page('"></script><img src=x onerror="1"><!--').structure == page("plain").structure
