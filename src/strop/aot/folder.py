"""Puts an export's files in place, all or none, and links its shared library."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from strop.aot.texts import MARK
from strop.errors import InputError, StropError

if TYPE_CHECKING:
    from strop.aot.platforms import Platform

_TEXT = (".c", ".h", ".txt", ".py", ".mjs")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files move to `folder` once all of them are whole."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".strop-", dir=folder) as scratch:
            yield Path(scratch)
            moves = {new: folder / new.name for new in Path(scratch).iterdir()}
            for old in filter(Path.exists, moves.values()):
                if not old.is_file() or (old.suffix in _TEXT and MARK.encode() not in old.read_bytes()):
                    raise InputError(f"{old} is in the way, and strop did not write it: export to another folder")
            for new in moves:
                with new.open("r+b") as file:
                    os.fsync(file.fileno())  # a full disk may show only now, and a crash must not leave an empty file
            for new, old in moves.items():
                new.replace(old)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror or error}") from None


def c_compiler(platform: Platform) -> list[str]:
    """The one that CC names, else the platform's usual one, else this machine's."""
    if platform.compiler is None:
        raise InputError(f"{platform.name} has no shared libraries")
    command = shlex.split(os.environ.get("CC", ""), posix=os.name != "nt")
    program, *options = command or [platform.compiler if shutil.which(platform.compiler) else "cc"]
    if not (found := shutil.which(program)):
        raise InputError(f"a shared library needs a C compiler, and there is no {program!r}. {_advice(platform)}")
    return [str(Path(found).absolute()), *options]


def _advice(platform: Platform) -> str:
    return f"Set CC to one for {platform.name}, such as {platform.compiler}"


def link_shared(compiler: list[str], platform: Platform, name: str, folder: Path) -> None:
    library = folder / platform.library.format(name)
    options = ["-shared", "-O2", *platform.link_options, "-o", library.name]
    command = [*compiler, *options, f"{name}_threads.c", f"{name}.o"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise StropError(
            f"{compiler[0]} could not link the library. {_advice(platform)}.\n{done.stderr[-2000:].strip()}"
        )
    if library.suffix == ".dll":  # Linux's linker reads Windows objects too, and makes a Linux library of them
        with library.open("rb") as file:
            if file.read(2) != b"MZ":
                raise StropError(f"{compiler[0]} does not write Windows libraries. {_advice(platform)}")
