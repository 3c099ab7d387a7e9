"""The `strop` command. Each subcommand is a function in a module of its own."""

import io
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import typer

from strop import __version__
from strop.cli.batch import BatchCommand, batch
from strop.cli.bench import bench
from strop.cli.cache import cache
from strop.cli.chat import chat
from strop.cli.compare import compare
from strop.cli.convert import convert
from strop.cli.devices import devices
from strop.cli.exec import PARSING, exec_
from strop.cli.export import export
from strop.cli.generate import generate
from strop.cli.groups import expanded
from strop.cli.inspect import inspect
from strop.cli.output import say, warn
from strop.cli.profile import profile
from strop.cli.quantize import quantize
from strop.cli.run import run
from strop.cli.serve import serve
from strop.cli.train import train
from strop.errors import StropError

app = typer.Typer(help="Compiles neural networks for this CPU or a GPU, and runs them.", pretty_exceptions_enable=False)
for command in (
    run,
    generate,
    chat,
    serve,
    inspect,
    bench,
    convert,
    quantize,
    train,
    profile,
    compare,
    export,
    devices,
):
    app.command()(expanded(command))
app.command(cls=BatchCommand)(expanded(batch))
app.command("exec", context_settings=PARSING)(exec_)
app.add_typer(cache, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"strop {__version__}")
        raise typer.Exit


@app.callback()
def _before_the_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declares the options that belong to no command."""


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 1 after a mistake in a model or an input, and 2 after one in the command line."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    try:
        status = app(list(arguments) or ["--help"], prog_name="strop", standalone_mode=False) or 0
        print(end="", flush=True)
        return status
    except typer.TyperException as error:
        return _fail(error.format_message(), error.exit_code)
    except StropError as error:
        return _fail(str(error), 1)
    except MemoryError:
        return _fail("there is not enough memory", 1)
    except OSError as error:  # standard output is a full disk, say, or a `head` that has had enough
        with suppress(OSError):
            sys.stdout.close()  # or Python would try again as it exits
        return 1 if isinstance(error, BrokenPipeError) else _fail(str(error), 1)


def _fail(message: str, status: int) -> int:
    warn(message)
    return status
