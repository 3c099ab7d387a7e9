"""Runs an exported model under Bochs, the one emulator that has AVX-512. No operating system is booted."""

import math
import os
import re
import struct
import subprocess
from pathlib import Path

import numpy as np

import strop
from tests.aot.devices import shell
from tests.required import require

HERE = Path(__file__).parent
PROGRAM, HEAP, MEMORY = 4 << 20, 64 << 20, 256 << 20  # where the program starts, where it must end, and all memory
SECTOR, CYLINDER = 512, 16 * 63 * 512  # Bochs takes a disk of whole cylinders
SETTINGS = f"""
cpu: model={{cpu}}, reset_on_triple_fault=0
memory: guest={MEMORY >> 20}, host={MEMORY >> 20}
romimage: file=rom.bin
ata0-master: type=disk, path=disk.bin
display_library: term
sound: driver=dummy
port_e9_hack: enabled=1
log: bochs.log
panic: action=fatal
"""


class Refused(Exception):
    """The model gave this status."""


def run(model, inputs, folder, *, cpu, emulated):
    """The outputs of the model, exported for `cpu`, on the CPU that Bochs names `emulated`."""
    require("bochs", "x86_64-linux-gnu-gcc", "llvm-objcopy", "llvm-objdump")
    graph = model if isinstance(model, strop.Graph) else strop.load(model)
    shapes = {spec.name: x.shape for spec, x in zip(graph.inputs, inputs, strict=True) if tuple(spec.shape) != x.shape}
    strop.export(model, folder, target="x86_64-linux", cpu=cpu, shapes=shapes or None)
    (folder / "inputs.bin").write_bytes(b"".join(x.tobytes() + bytes(-x.nbytes % 64) for x in inputs))
    _build(folder)
    printed = _boot(folder, emulated)
    if status := int.from_bytes(printed["status"][0], "little"):
        raise Refused(re.search(rf"(NET_\w+) = {status}\b|$", (folder / "net.h").read_text())[1] or status)
    return [
        np.frombuffer(data, spec.dtype).reshape(np.frombuffer(shape, np.int64)[: len(spec.shape)])
        for spec, shape, data in zip(graph.outputs, printed["shape"], printed["output"], strict=True)
    ]


def _build(folder):
    compiler = ["x86_64-linux-gnu-gcc", f"-DPROGRAM={PROGRAM}", f"-DHEAP={HEAP}", f"-DMEMORY={MEMORY}"]
    options = ["-O1", "-I.", "-ffreestanding", "-fno-stack-protector", "-nostdlib", "-static"]
    options += [f"-Wl,--defsym=PROGRAM={PROGRAM}", "-T", HERE / "program.ld"]
    shell(*compiler, *options, HERE / "program.c", "net.o", "-lgcc", "-o", "program.o", cwd=folder)
    shell("llvm-objcopy", "-O", "binary", "program.o", "program.bin", cwd=folder)
    image = bytearray((folder / "program.bin").read_bytes())
    _avoid_short_vpextrw(image, shell("llvm-objdump", "-d", "program.o", cwd=folder))
    assert len(image) <= HEAP - PROGRAM
    (folder / "disk.bin").write_bytes(image + bytes(-len(image) % CYLINDER))
    shell(*compiler, f"-DSECTORS={math.ceil(len(image) / SECTOR)}", "-c", HERE / "rom.S", cwd=folder)
    shell("llvm-objcopy", "-O", "binary", "rom.o", "rom.bin", cwd=folder)


def _avoid_short_vpextrw(image, listing):
    """An AVX-512 `vpextrw` to memory counts a one-byte displacement in words, and Bochs 2.7 takes it for bytes. So each
    becomes a jump to the same instruction with a four-byte displacement, which counts bytes on any CPU."""

    def jump(start, target):
        return struct.pack("<Bi", 0xE9, target - start - 5)

    for address, text in re.findall(r"^ *(\w+): (62(?: \w\w)+)\s+vpextrw", listing, re.MULTILINE):
        at, code = int(address, 16) - PROGRAM, bytes.fromhex(text)
        prefix, modrm, sib, (displacement, lane) = code[:5], code[5], code[6:-2], struct.unpack("bB", code[-2:])
        if modrm >> 6 == 1:  # the form with one byte
            longer = prefix + bytes([modrm + 0x40]) + sib + struct.pack("<iB", 2 * displacement, lane)
            image[at : at + 5] = jump(at, len(image))
            image += longer
            image += jump(len(image), at + len(code))


def _boot(folder, cpu):
    """What the program printed, by label."""
    (folder / "bochsrc").write_text(SETTINGS.format(cpu=cpu))
    (folder / "commands").write_text("continue\nquit\n")  # Debian's build starts in its debugger
    done = subprocess.run(
        ["bochs", "-q", "-f", "bochsrc", "-rc", "commands"],
        cwd=folder,
        env=os.environ | {"TERM": "vt100"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="latin-1",
        timeout=600,
    )
    printed = {
        label: [bytes.fromhex(text) for text in re.findall(rf"{label}=(\w*);", done.stdout)]
        for label in ("status", "shape", "output")
    }
    assert printed["status"], f"the program did not finish: see {folder / 'bochs.log'}\n{done.stderr[-300:]}"
    return printed
