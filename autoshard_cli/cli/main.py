"""The `autoshard` command, and its exit codes."""

import gc
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from autoshard_cli.cli import calibrate, file_commands, model_commands, serve_command
from autoshard_cli.cli.flags import Command
from autoshard_cli.cli.output import remark
from autoshard_cli.errors import InputError, NoPlanFitsError

NO, BAD_INPUT, BUG, INTERRUPTED, CLOSED_PIPE = 1, 2, 3, 130, 141

_CONTEXT: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

_COMMANDS: dict[str, Command] = {
    "plan": model_commands.plan,
    "verify": model_commands.verify,
    "explain": model_commands.explain,
    "check": model_commands.check,
    "diff": file_commands.diff,
    "import": model_commands.import_model,
    "export": model_commands.export,
    "calibrate": calibrate.calibrate,
    "serve": serve_command.serve,
    "ops": file_commands.ops,
    "topologies": file_commands.topologies,
    "schema": file_commands.schema,
}


def _app_of(names: Iterable[str], **settings: Any) -> typer.Typer:
    made = typer.Typer(rich_markup_mode=None, **settings)  # rich's help takes longer to import than all the rest
    for name in names:
        made.command(name)(_COMMANDS[name])
    return made


app = _app_of(_COMMANDS, no_args_is_help=True, context_settings=_CONTEXT)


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
        # Only the command that is named is built: the flags of the others would double the time of its --help.
        if arguments and arguments[0] in _COMMANDS:
            command = typer.main.get_command(_app_of(arguments[:1], add_completion=False))
            command.main(arguments[1:], prog_name=f"autoshard {arguments[0]}", **_CONTEXT)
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
    # Results are flushed as they are written, so what remains failed to be. Python's own exit would complain of that,
    # and then free every object, one by one.
    os._exit(code)
