"""Builds an export's example for each target that can run here, and runs it on arrays."""

import json
import platform
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import strop
from tests.required import require

HERE = Path(__file__).parent
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
BOARD = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
MPS2 = (
    "qemu-system-arm",
    "-M",
    "mps2-an386",
    "-display",
    "none",
    "-serial",
    "none",
    "-monitor",
    "none",
    "-semihosting",
)
HOST = f"{platform.machine()}-{platform.system().lower()}"

_COPIES = {"memcpy", "memmove", "memset"}
_ARITHMETIC = r"__aeabi_(u?[il]\w+|[df]\w+)|__\w+[sdt][fi]\d?|__stack_pointer|__indirect_function_table"


def shell(*command, cwd=None):
    done = subprocess.run(
        command, cwd=cwd, capture_output=True, encoding="utf-8", timeout=900, stdin=subprocess.DEVNULL
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} gave {done.returncode}: {done.stderr}{done.stdout}")
    return done.stdout


def symbols(path, *options):
    """Each one's kind, by name."""
    require("llvm-nm")
    return {line.split()[-1]: line.split()[-2] for line in shell("llvm-nm", *options, path).splitlines()}


def assert_stands_alone(path):
    found = symbols(path)
    imports = {name for name, kind in found.items() if kind in "Uw"} - _COPIES
    assert not [name for name in imports if not re.fullmatch(_ARITHMETIC, name)]


@dataclass(frozen=True)
class Device:
    target: str
    cpu: str | None
    compiler: str | None
    emulator: tuple[str, ...] = ()

    @property
    def threaded(self):
        return self.target.endswith(("linux", "android"))

    def require(self):
        if not self.emulator and self.target != HOST:
            pytest.skip(f"this is not {self.target}")
        require(*filter(None, [self.compiler, *self.emulator[:1]]))

    def build(self, folder, *sources, options=(), program="example"):
        """Links C files against net.o."""
        options = [*options, *(["-static"] if self.emulator else [])]
        if self.target == "cortex-m4":
            options += [*BOARD, "--specs=rdimon.specs", "-T", HERE / "board.ld", HERE / "board.c"]
        shell(self.compiler, "-std=c99", *STRICT, "-I.", *options, *sources, "net.o", "-o", program, cwd=folder)

    def run(self, folder, *arguments, program="example"):
        if self.target == "cortex-m4":
            return shell(*self.emulator, "-kernel", program, "-append", " ".join(arguments), cwd=folder)
        if self.target == "wasm32":
            return shell(*self.emulator, *arguments, cwd=folder)
        return shell(*self.emulator, f"./{program}", *arguments, cwd=folder)


def _arm(cpu, emulated, target="aarch64-linux"):
    return Device(target, cpu, "aarch64-linux-gnu-gcc", ("qemu-aarch64", "-cpu", emulated))


DEVICES = {
    "host": Device(HOST, "native", "cc"),
    "x86-64": Device("x86_64-linux", None, "x86_64-linux-gnu-gcc", ("qemu-x86_64", "-cpu", "qemu64")),
    "cortex-a53": _arm(None, "cortex-a53"),
    "dotprod": _arm("cortex-a76", "cortex-a76"),
    "i8mm": _arm("neoverse-v1", "max"),
    "armv7": Device("armv7-linux", None, "arm-linux-gnueabihf-gcc", ("qemu-arm", "-cpu", "cortex-a8")),
    "riscv64": Device("riscv64-linux", None, "riscv64-linux-gnu-gcc", ("qemu-riscv64",)),
    "cortex-m4": Device("cortex-m4", None, "arm-none-eabi-gcc", MPS2),
    "wasm32": Device("wasm32", None, None, ("node", str(HERE / "example.mjs"))),
}


class Deployed:
    """A model, exported and built. `threads` are the counts to build it for, where the device has threads."""

    def __init__(self, model, folder, device, threads=(1,), **options):
        device.require()
        self.device, self.folder = device, folder
        self.sizes = strop.export(model, folder, target=device.target, cpu=device.cpu, **options)
        assert_stands_alone(folder / "net.o")
        self.header = (folder / "net.h").read_text(encoding="ascii")
        self.threads = threads if device.threaded else (1,)
        for count in self.threads if device.compiler else ():
            extras = [f"-DNET_THREADS={count}", "-pthread", "net_threads.c"] * (count > 1)
            device.build(folder, "example.c", options=extras, program=f"example{count}")

    def defined(self, pattern):
        """The strings of the header's macros."""
        return re.findall(rf'#define NET_{pattern} "(.*)"', self.header)

    def _size_arguments(self, inputs):
        shapes = re.findall(r'^/\* ".*\[(.*)\]" \*/\ntypedef \w+ net_input', self.header, re.MULTILINE)
        pairs = (pair for shape, x in zip(shapes, inputs, strict=True) for pair in zip(shape.split(", "), x.shape))  # noqa: B905
        return [f"{name}={size}" for name, size in dict(pairs).items() if not name.isdecimal()]

    def __call__(self, *inputs, threads=1):
        dtypes = self.defined(r"OUTPUT_\d+_TYPE")
        for i, x in enumerate(inputs):
            x.tofile(self.folder / f"x{i}")
        files = [*(f"x{i}" for i in range(len(inputs))), *(f"y{i}" for i in range(len(dtypes)))]
        sizes = self._size_arguments(inputs) if self.device.compiler else [json.dumps([x.shape for x in inputs])]
        printed = self.device.run(self.folder, *files, *sizes, program=f"example{threads}")
        shapes = map(json.loads, re.findall(r": (\[[\d, ]*\])$", printed, re.MULTILINE))
        return [
            np.fromfile(self.folder / f"y{i}", dtype).reshape(shape)
            for i, (dtype, shape) in enumerate(zip(dtypes, shapes, strict=True))
        ]
