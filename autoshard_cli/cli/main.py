"""The `autoshard` command, and its exit codes."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from autoshard_cli.cli import calibrate, file_commands, model_commands, serve_command
from autoshard_cli.cli.output import remark
from autoshard_cli.errors import InputError, NoPlanFitsError

NO, BAD_INPUT, BUG, INTERRUPTED, CLOSED_PIPE = 1, 2, 3, 130, 141

_CONTEXT: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

# Plain help, because rich's takes longer to import than all the rest.
app = typer.Typer(rich_markup_mode=None, no_args_is_help=True, context_settings=_CONTEXT)
for command in (
    model_commands.plan,
    model_commands.verify,
    model_commands.explain,
    model_commands.check,
    file_commands.diff,
    model_commands.import_model,
    model_commands.export,
    calibrate.calibrate,
    serve_command.serve,
    file_commands.ops,
    file_commands.topologies,
    file_commands.schema,
):
    app.command(command.__name__.removesuffix("_model"))(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"autoshard {version('autoshard')}")
        raise typer.Exit


@app.callback()
def autoshard(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Plan how to shard a model over many devices, prove the plan by running it, and export it.

    \b
    Examples:
      autoshard plan config.json --devices 64 --dim batch=128,seq=8192 --summary
      autoshard plan config.json --devices 64 --target megatron -o plan.json
      autoshard verify config.json --plan plan.json
      autoshard export config.json --plan plan.json --to megatron -o flags.sh

    Exit codes: 0 done, 1 the answer is no, 2 bad input or usage, 3 a bug in autoshard.
    """


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit code."""
    try:
        group = typer.main.get_group(app)
        # Reading the group's own flags would double the time of --help.
        if arguments and arguments[0] in group.commands:
            group.commands[arguments[0]].main(arguments[1:], prog_name=f"autoshard {arguments[0]}", **_CONTEXT)
        else:
            typer.main.get_command(app).main(arguments, prog_name="autoshard")
    except SystemExit as stop:
        # Typer turns a closed pipe into exit code 1, which here would mean "no".
        return CLOSED_PIPE if isinstance(stop.__context__, BrokenPipeError) else int(stop.code or 0)
    except KeyboardInterrupt:
        return INTERRUPTED
    except InputError as error:
        return _fail(str(error), BAD_INPUT)
    except NoPlanFitsError as error:
        return _fail(str(error), NO)
    except OSError as error:
        return _fail(f"{error.filename or 'autoshard'}: error: {error.strerror or error}", BAD_INPUT)
    except MemoryError:
        return _fail("error: this machine has too little memory for the job", BAD_INPUT)
    except Exception as error:
        if os.environ.get("AUTOSHARD_DEBUG"):
            sys.excepthook(type(error), error, error.__traceback__)
        return _fail(f"error: a bug in autoshard: {error!r}\n  Set AUTOSHARD_DEBUG=1 to see where, and report it.", BUG)
    return 0


def _fail(message: str, code: int) -> int:
    remark(message)
    return code


def main() -> None:
    # Start-up time: no BLAS threads for small arrays, no scan for plug-ins, and no collection of live graphs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    gc.disable()
    # Opened anew, since under PYTHONUNBUFFERED a write that a full disk cuts short passes silently. A stream that the
    # shell closed is None; one that reads nothing and refuses writes takes its place.
    closed = os.open(os.devnull, os.O_RDONLY)
    sys.stdin = sys.stdin or open(closed, closefd=False)  # noqa: SIM115
    sys.stderr = sys.stderr or open(closed, "w", closefd=False)  # noqa: SIM115
    sys.stdout = open(1 if sys.stdout else closed, "w", encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
    code = run(sys.argv[1:])
    # Results are flushed as they are written. What remains failed to be, and Python would complain of it at exit.
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    gc.freeze()
    sys.exit(code)
