"""`strop exec`."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from strop.compat import finder, watcher
from strop.errors import InputError

# Whatever follows the program's name is the program's own, `--help` too.
PARSING = {"allow_interspersed_args": False}

_STARTUP = Path(finder.__file__).resolve().parent / "startup"


def exec_(
    command: Annotated[list[str], typer.Argument(metavar="PROGRAM [ARGUMENT]...", help="Such as: python app.py")],
) -> None:
    """Run a program so that its imports of onnxruntime and LiteRT, and its workers', get strop."""
    if option := _isolating_option(command):
        raise InputError(f"Python would not switch under {option}: drop that, or call strop.compat.install() instead")
    # The second place serves an environment that is not activated.
    program = shutil.which(command[0]) or shutil.which(command[0], path=Path(sys.executable).parent)
    if program is None:
        raise InputError(f"there is no program {command[0]!r} that can be run")
    folders = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}
    if marker := _new_marker():
        environment[finder.MARKER_VARIABLE] = str(marker)
    try:
        _become([program, *command[1:]], environment, marker)
    except OSError as error:
        if marker:
            marker.unlink(missing_ok=True)
        raise InputError(f"cannot run {program}: {error.strerror}") from None


def _new_marker() -> Path | None:
    """The file in which the program will record that it used strop. None in a container with nowhere to write."""
    try:
        descriptor, name = tempfile.mkstemp(prefix="strop-exec-")
    except OSError:
        return None
    os.close(descriptor)
    Path(name).chmod(0o666)  # a server's workers may run as another user
    return Path(name)


def _isolating_option(command: list[str]) -> str | None:
    """The option, if any, that makes Python ignore PYTHONPATH or sitecustomize."""
    if not re.fullmatch(r"(?i)py(thon)?[\d.]*[tw]?(\.exe)?", Path(command[0]).name):
        return None
    arguments = iter(command[1:])
    for argument in arguments:
        if not (options := re.fullmatch(r"-([^cmWX-]*)([cmWX]?)(.*)", argument)) or argument in ("-", "--"):
            break
        flags, with_value, value = options.groups()
        if isolating := re.search("[IES]", flags):
            return f"-{isolating[0]}"
        if with_value in ("c", "m"):
            break
        if with_value and not value:
            next(arguments, None)
    return None


def _become(command: list[str], environment: dict[str, str], marker: Path | None) -> None:
    """The program takes this process's place, with its streams, its signals and its exit status."""
    if sys.platform == "win32":
        # Windows cannot replace a process. The console sends Ctrl-C to the program too, which decides what it means.
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)
        status = subprocess.call(command, env=environment)
        if marker:
            watcher.report(marker)
        raise typer.Exit(status - 2**32 * (status >= 2**31))  # Python exits with a signed number
    if marker:
        reading, writing = os.pipe()
        subprocess.call(
            [sys.executable, "-I", "-S", watcher.__file__, marker], stdin=reading, stdout=subprocess.DEVNULL
        )
        os.set_inheritable(writing, True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], command, environment)
