"""Any report as a page."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from autoshard_cli.report.document import Bar, Code, Facts, Report, ReportTable, visible

MOST_ROWS = 2000


def render_html(report: Report) -> str:
    return render_template("page.html", report=report)


def render_template(name: str, **values: Any) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["visible"] = visible
    for test, kind in {"bar": Bar, "code": Code, "facts": Facts, "table": ReportTable}.items():
        environment.tests[test] = lambda value, kind=kind: isinstance(value, kind)
    environment.globals["most_rows"] = MOST_ROWS
    return environment.get_template(name).render(**values)
