"""Renews docs/images/. From the repository root: `python -m tests.frameworks.screenshots`."""

import io
import tempfile
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from autoshard_cli import api
from autoshard_cli.report.html.plan_page import render_plan_page
from autoshard_cli.report.plan_tables import plan_report
from autoshard_cli.report.terminal import render_terminal
from tests.frameworks.browser import chromium

IMAGES = Path("docs/images")
TERMINAL = """<!DOCTYPE html><meta charset="utf-8"><body style="margin:16px;color:{foreground};background:#16181d">
<pre style="margin:0;font:13px/17px 'DejaVu Sans Mono',monospace">{code}</pre>"""
LINES = 52


def capture(name, html, width, height):
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "page.html"
        page.write_text(html, encoding="utf-8")
        chromium(
            page, "--hide-scrollbars", f"--window-size={width},{height}", f"--screenshot={IMAGES.resolve() / name}"
        )


def main():
    IMAGES.mkdir(exist_ok=True)
    graph = api.load("samples/llama3-8b.yaml")
    lines = render_terminal(plan_report(api.plan(graph, devices=8)), colour=True).splitlines()
    console = Console(record=True, width=100, file=io.StringIO())
    console.print(Text.from_ansi("\n".join(["$ autoshard plan samples/llama3-8b.yaml --devices 8", *lines[:LINES]])))
    capture(
        "terminal.png",
        console.export_html(theme=MONOKAI, code_format=TERMINAL, inline_styles=True),
        820,
        17 * LINES + 50,
    )
    sizes = {"layers": 80, "hidden": 8192, "ffn": 28672, "heads": 64, "batch": 64}
    larger = replace(api.load("samples/llama3-8b.yaml", dims=sizes), name="llama3-70b")
    capture("report.png", render_plan_page(api.plan(larger, devices=64, pipeline=4)), 1200, 1400)


if __name__ == "__main__":
    main()
