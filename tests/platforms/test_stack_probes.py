"""Code for a Windows process never skips the guard page of its stack, on either architecture."""

import subprocess
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.link import link
from strop.backends.cpu.codegen.memory import stack_array
from strop.backends.cpu.codegen.module import Module
from strop.backends.cpu.targets import TARGETS
from strop.ir.types import I64
from tests.aot.devices import shell
from tests.required import require

SKIPPED_THE_GUARD_PAGE = 3


@pytest.fixture(scope="module", params=["sse2", "neon"])
def call_on(request, tmp_path_factory):
    """Compiles nested functions with frames of the given sizes for a system, and runs them on a growing stack."""
    target, folder = TARGETS[request.param], tmp_path_factory.mktemp("stack")
    architecture = target.machine.architecture
    require(compiler := f"{architecture}-linux-gnu-gcc", emulator := f"qemu-{architecture}")
    shell(compiler, "-static", Path(__file__).with_name("growing_stack.c"), "-o", folder / "driver")

    def call(system, frames):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(llvm, "get_process_triple", lambda: f"{architecture}-{system}")
            module = Module(target)
            name = nested_functions(module, frames)
            image, offsets = link(module.object_code())
        (folder / "image").write_bytes(image)
        return subprocess.run([emulator, "./driver", "image", str(offsets[name])], cwd=folder, capture_output=True)

    return call


def nested_functions(module, frames):
    """The outermost's name. Each passes its arguments on through the far end of its frame, and the last joins them."""
    inner = None
    for size in reversed(frames):
        f = Function(module.target, [I64] * 4, I64)
        room = stack_array(f, I64, size // 8)
        for i, parameter in enumerate(f.parameters):
            (room + i).store_atomic(parameter)
        a, b, c, d = ((room + i).load_atomic() for i in range(4))
        f.leave(f.call(inner, a, b, c, d, result=I64) if inner else a * 1000 + b * 100 + c * 10 + d)
        inner = module.add(f, f"frame{size}")
    return inner


@pytest.mark.parametrize("frames", [[64], [4000, 4096], [8192], [5000, 4090, 12345], [300_000, 3000, 70_000]], ids=str)
def test_every_page_is_touched_in_turn(call_on, frames):
    done = call_on("pc-windows-msvc", frames)
    assert (done.returncode, done.stdout) == (0, b"1234\n")


def test_the_stack_notices_code_without_probes(call_on):
    assert call_on("unknown-linux-gnu", [300_000]).returncode == SKIPPED_THE_GUARD_PAGE
