"""Runs AArch64 code under qemu. The code is `void entry(void *memory)`, and the result is what it leaves in memory."""

import functools
import subprocess
import tempfile
from pathlib import Path

from tests.required import require

_COMPILER, _EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
_DRIVER = Path(__file__).with_name("driver.c")


def require_tools():
    require(_COMPILER, _EMULATOR)


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


def _path(name):
    return Path(_folder().name, name)


def _build(name, *objects):
    require_tools()
    subprocess.run([_COMPILER, "-static", "-o", _path(name), _DRIVER, *objects], check=True)
    return _path(name)


@functools.cache
def _loader():
    return _build("loader")


def _emulate(program, memory, *arguments, cpu):
    command = [_EMULATOR, "-cpu", cpu, program, str(len(memory)), *arguments]
    return subprocess.run(command, input=memory, stdout=subprocess.PIPE, check=True, timeout=300).stdout


def run_object(object_code, memory, cpu="max"):
    """Linked by the system's linker."""
    _path("code.o").write_bytes(object_code)
    return _emulate(_build("linked", _path("code.o")), memory, cpu=cpu)


def run_image(image, offset, memory, cpu="max"):
    """An image that `link` made, mapped as the runtime maps it. `offset` is that of the entry."""
    _path("image").write_bytes(image)
    return _emulate(_loader(), memory, _path("image"), str(offset), cpu=cpu)
