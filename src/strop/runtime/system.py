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
_RESET = 0x80000
_CPU_RATE_CONTROL, _HARD_CAP, _MIN_MAX_RATE = 15, 0x04, 0x10
_EXTENDED_LIMITS, _PROCESS_MEMORY, _SET_QUOTA_AND_TERMINATE = 9, 0x100, 0x101
_SPANS_PROCESSOR_GROUPS = 20348  # the first build in which a process's threads may use more than 64 cores
_PF_ARM_V82_DP, _PF_ARM_SVE_I8MM, _PF_ARM_V82_I8MM = 43, 57, 66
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


def discard_pages(start: int, stop: int) -> None:
    """Gives the whole pages between two addresses back to the system. They stay usable, but lose their contents."""
    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    if start >= stop:
        return
    address, size = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.VirtualAlloc(address, size, _RESET, _READ_WRITE)
        kernel.VirtualUnlock(address, size)  # of pages that are not locked, it takes them out of the working set
    else:
        _libc().madvise(address, size, mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED)


def limit_memory(process: int, size: int) -> None:
    """Makes a child's allocations fail beyond this many bytes. macOS has no way to."""
    if sys.platform == "linux":
        import resource

        limits = resource.prlimit(process, resource.RLIMIT_AS)
        size = min(limit for limit in (size, *limits) if limit != resource.RLIM_INFINITY)
        resource.prlimit(process, resource.RLIMIT_AS, (size, size))
    elif sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        child = ctypes.c_void_p(kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, process))
        limits = (ctypes.c_uint64 * 18)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[2], limits[14] = _PROCESS_MEMORY, size  # LimitFlags and ProcessMemoryLimit
        try:
            limited = kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
            if not (limited and kernel.AssignProcessToJobObject(job, child)):
                raise ctypes.WinError(ctypes.get_last_error())
        finally:
            kernel.CloseHandle(child)
            kernel.CloseHandle(job)  # it lasts as long as its process


def allowed_cores() -> int:
    """How many threads can run at once: the affinity mask, and a container's quota, both count."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        cores, quota = _windows_affinity(kernel, sys.getwindowsversion().build), _windows_quota(kernel)
    elif sys.platform == "linux":
        cores, quota = len(os.sched_getaffinity(0)), cpu_quota(Path("/"))
    else:
        cores, quota = os.cpu_count() or 1, math.inf
    return max(1, math.floor(min(cores, quota)))


def _windows_affinity(kernel: ctypes.CDLL, build: int) -> int:
    """The number of cores in the process's affinity mask. A mask covers only one processor group, of up to 64."""
    allowed, group = ctypes.c_size_t(), ctypes.c_size_t()
    kernel.GetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.pointer(allowed), ctypes.pointer(group))
    in_several_groups = not allowed.value
    unrestricted = allowed.value == group.value and build >= _SPANS_PROCESSOR_GROUPS
    return (os.cpu_count() or 1) if in_several_groups or unrestricted else allowed.value.bit_count()


def _windows_quota(kernel: ctypes.CDLL) -> float:
    """The limit, in cores, of this process's job object. That is where `docker run --cpus` puts it."""
    control = (ctypes.c_uint32 * 2)()  # stays zero if there is no job
    kernel.QueryInformationJobObject(None, _CPU_RATE_CONTROL, control, ctypes.sizeof(control), None)
    flags, rate = map(int, control)
    if not flags & (_HARD_CAP | _MIN_MAX_RATE):
        return math.inf
    if flags & _MIN_MAX_RATE:
        rate >>= 16  # the maximum
    # The rate is in ten-thousandths of the machine, rounded down: 2 cores of 12 are 1,666.
    return (rate + 1) * (os.cpu_count() or 1) / 10_000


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
    name = {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)
    if sys.maxsize < 2**32:  # a 64-bit kernel gives its own name to a 32-bit process too, as on Raspberry Pi OS
        return {"x86_64": "i686", "aarch64": "armv7l"}.get(name, name)
    return name


def arm_features() -> list[str]:
    """Which of "dotprod" and "i8mm" every core of this AArch64 CPU has. Only the system knows."""
    dotprod = i8mm = False
    if sys.platform == "win32":
        has = ctypes.WinDLL("kernel32").IsProcessorFeaturePresent
        # Some releases of Windows 11 name only SVE's matrix instructions, which imply NEON's.
        dotprod, i8mm = has(_PF_ARM_V82_DP), has(_PF_ARM_V82_I8MM) or has(_PF_ARM_SVE_I8MM)
    elif sys.platform == "darwin":
        answer, size = ctypes.c_int(), ctypes.c_size_t(4)
        name = b"hw.optional.arm.FEAT_I8MM"
        _libc().sysctlbyname(name, ctypes.pointer(answer), ctypes.pointer(size), None, ctypes.c_size_t(0))
        dotprod, i8mm = True, bool(answer.value)  # every Apple CPU in a Mac has dot products
    elif hasattr(_libc(), "getauxval"):  # Linux and Android
        word = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", _libc()))
        dotprod, i8mm = word(_HWCAP) >> 20 & 1, word(_HWCAP2) >> 13 & 1
    return [name for name, present in (("dotprod", dotprod), ("i8mm", i8mm)) if present]


def user() -> int | None:
    """The owner of this process's files. On Windows, a folder's access list keeps others out instead."""
    if sys.platform == "win32":
        return None
    return os.geteuid()


def at_fork(**hooks: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**hooks)
