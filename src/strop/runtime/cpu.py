"""What this CPU can run, found without LLVM. The features have LLVM's names."""

import ctypes
import functools
import sys

from strop.runtime import cpuid
from strop.runtime.system import Executable, architecture, arm_features


@functools.cache
def features() -> frozenset[str]:
    """Those that any target uses."""
    if architecture() == "x86_64":
        return frozenset({"sse2", *_x86_features()})
    return frozenset({"neon", *arm_features()} if architecture() == "aarch64" else ())


def convention() -> str:
    """Code from another of these cannot be called here, whatever the CPU's features."""
    return f"{sys.platform}-{architecture()}"


@functools.cache
def identity() -> str:
    """Differs between CPUs that may get different code. Their model counts, since tiles follow its cache sizes."""
    model = _execute(cpuid.question(1, 0, cpuid.EAX)) if architecture() == "x86_64" else None
    return f"{convention()} {model} {sorted(features())}"


def _execute(instructions: bytes) -> int:
    code = Executable(instructions)
    answer: int = ctypes.CFUNCTYPE(ctypes.c_uint32)(code.address)()
    return answer


def _x86_features() -> set[str]:
    """The CPU itself is asked: under an emulator, /proc/cpuinfo describes another."""
    if _execute(cpuid.question(0, 0, cpuid.EAX)) < 7:
        return set()
    if not _execute(cpuid.question(1, 0, cpuid.ECX)) & cpuid.SYSTEM_SAVES_REGISTERS:
        return set()
    saved, found = _execute(cpuid.XGETBV), set()
    if sys.platform == "darwin":  # it keeps the AVX-512 registers from their first use on
        saved |= cpuid.AVX512_REGISTERS
    for question, bits in cpuid.FEATURE_BITS.items():
        answer = _execute(cpuid.question(*question))
        for name, bit in bits.items():
            registers = cpuid.AVX512_REGISTERS if name.startswith("avx512") else cpuid.AVX_REGISTERS
            if answer >> bit & 1 and saved & registers == registers:
                found.add(name)
    return found
