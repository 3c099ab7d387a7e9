"""Everything that differs between Linux, macOS and Windows."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

_COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x8000, 0x04, 0x20  # Windows
_HWCAP, _HWCAP2 = 16, 26  # Linux


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


class Executable:
    """Machine code in memory that is never writable and executable at once."""

    def __init__(self, image: bytes) -> None:
        size = ctypes.c_size_t(len(image))
        if sys.platform == "win32":
            kernel = ctypes.WinDLL("kernel32", use_last_error=True)
            kernel.VirtualAlloc.restype = ctypes.c_void_p
            start = ctypes.c_void_p(kernel.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _READ_WRITE))
            if not start.value:
                raise ctypes.WinError(ctypes.get_last_error())
            weakref.finalize(self, kernel.VirtualFree, start, ctypes.c_size_t(0), _RELEASE).atexit = False
            ctypes.memmove(start, image, len(image))
            if not kernel.VirtualProtect(start, size, _EXECUTE_READ, ctypes.byref(ctypes.c_ulong())):
                raise ctypes.WinError(ctypes.get_last_error())
            kernel.FlushInstructionCache(ctypes.c_void_p(-1), start, size)
        else:
            self._memory = mmap.mmap(-1, len(image), flags=mmap.MAP_PRIVATE)
            self._memory.write(image)
            start = ctypes.c_void_p(np.frombuffer(self._memory, np.uint8).ctypes.data)
            if _libc().mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
                raise OSError(ctypes.get_errno(), "this system does not let the process run generated code")
            if sys.platform == "darwin":
                _libc().sys_icache_invalidate(start, size)
        self.address = start.value or 0


def allowed_cores() -> int:
    """How many threads can run at once: the affinity mask, and a container's quota, both count."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return max(1, min(len(os.sched_getaffinity(0)), math.floor(min(cpu_quota(Path("/")), 1 << 20))))


def cpu_quota(root: Path) -> float:
    """The tightest limit, in cores, of this process's control groups and their parents."""

    def text(path: Path) -> str:
        try:
            return os.fsdecode(path.read_bytes())
        except OSError:
            return ""

    limits = [math.inf]
    for line in text(root / "proc/self/cgroup").splitlines():
        group = Path(line.split(":", 2)[-1].lstrip("/"))  # containerd's names hold colons too
        for folder in (group, *group.parents):
            unified, legacy = root / "sys/fs/cgroup" / folder, root / "sys/fs/cgroup/cpu" / folder
            for limit in (
                text(unified / "cpu.max").split(),
                text(legacy / "cpu.cfs_quota_us").split() + text(legacy / "cpu.cfs_period_us").split(),
            ):
                if len(limit) == 2 and limit[0].isdigit():
                    limits.append(int(limit[0]) / int(limit[1]))
    return min(limits)


def cache_sizes(folder: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> dict[str, int]:
    """The bytes of a core's "level1" and "level2" data caches, as far as the system tells them."""
    sizes = {}
    for cache in folder.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if level in ("1", "2") and kind != "Instruction":  # one that several cores share counts as 2 MB at most
                sizes[f"level{level}"] = min(int(size.removesuffix("K")) << 10, 2 << 20)
    return {level: size for level, size in sizes.items() if size}


@functools.cache
def architecture() -> str:
    """This process's, which under emulation is not the machine's."""
    if sys.platform == "win32":
        import sysconfig

        name = sysconfig.get_platform().rpartition("-")[2]
    else:
        name = os.uname().machine
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def arm_features() -> list[str]:
    """Only the system knows them."""
    if sys.platform == "win32":
        present = [ctypes.WinDLL("kernel32").IsProcessorFeaturePresent(number) for number in (43, 66)]
    elif sys.platform == "darwin":
        present = []
        for name in (b"hw.optional.arm.FEAT_DotProd", b"hw.optional.arm.FEAT_I8MM"):
            answer, size = ctypes.c_int(), ctypes.c_size_t(4)
            _libc().sysctlbyname(name, ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0))
            present.append(answer.value)
    else:
        word = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", _libc()))
        present = [word(_HWCAP) >> 20 & 1, word(_HWCAP2) >> 13 & 1]
    return [name for name, there in zip(("dotprod", "i8mm"), present, strict=True) if there]


def user() -> int | None:
    """The owner of this process's files. On Windows, a folder's access list keeps others out instead."""
    return None if sys.platform == "win32" else os.geteuid()


def at_fork(**hooks: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**hooks)
