"""The `autoshard export` command that writes out the plan which `autoshard plan` has just found."""

import os
import shlex

from autoshard_cli.cli.flags import Planning
from autoshard_cli.frameworks.registry import framework

_NOT_CARRIED = ("model", "target", "rank", "tokens", "price", "summary", "format", "output")


def export_line(flags: Planning, target: str) -> str | None:
    """The same model and options, so the same search, for the framework that won it."""
    if target == "any":
        return None
    model = f"./{flags.model}" if flags.model.startswith("-") and flags.model != "-" else flags.model
    words = ["autoshard", "export", model]
    for name, value in flags._asdict().items():
        if name in _NOT_CARRIED or value is None:
            continue
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [word for each in (value if isinstance(value, list) else [value]) for word in (f"--{flag}", each)]
    return " ".join(map(_quoted, [*words, "--to", target, "-o", framework(target).file_name]))


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # A report spells such characters out, which would change the word.
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"
