"""A plan as tables, JSON, Markdown or HTML."""
