"""What strop makes of each system's answers about the CPU. Systems that are not at hand are played by stand-ins."""

import ctypes
import math
import os
import sys
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest

from strop.backends.cpu.targets import host_target
from strop.runtime import cpu, cpuid, system


@pytest.mark.skipif(system.architecture() != "x86_64", reason="LLVM knows too little about other CPUs")
def test_llvm_finds_the_same_x86_features():
    reported = llvm.get_host_cpu_features()
    asked = {name for bits in cpuid.FEATURE_BITS.values() for name in bits}
    if reported["avx2"]:  # without it, no other feature counts
        assert cpu.features() == {name for name in {"sse2", *asked} if reported[name]}
    else:
        assert host_target().name == "sse2"


def windows(*features):
    return "win32", SimpleNamespace(IsProcessorFeaturePresent=lambda number: int(number in features))


def macos(**answers):
    def sysctlbyname(name, answer, *_):
        if (value := answers.get(name.decode().removeprefix("hw.optional.arm."))) is None:
            return -1
        answer.contents.value = value
        return 0

    return "darwin", SimpleNamespace(sysctlbyname=sysctlbyname)


@pytest.mark.parametrize(
    ("played", "best"),
    [
        pytest.param(windows(19, 29, 30, 31), "neon", id="Windows on Armv8.0"),
        pytest.param(windows(34, 43), "neon-dotprod", id="Windows with dot products"),
        pytest.param(windows(43, 66), "neon-i8mm", id="Windows with matrix instructions"),
        pytest.param(windows(43, 46, 57), "neon-i8mm", id="Windows that names only SVE's"),
        pytest.param(macos(), "neon-dotprod", id="macOS that gives no answer"),
        pytest.param(macos(FEAT_DotProd=1, FEAT_I8MM=0), "neon-dotprod", id="M1"),
        pytest.param(macos(FEAT_DotProd=1, FEAT_I8MM=1), "neon-i8mm", id="M2"),
        pytest.param(("freebsd14", SimpleNamespace()), "neon", id="a system that strop cannot ask"),
    ],
)
def test_the_best_arm_target_is_chosen(played, best):
    """Linux is asked for real, in test_aarch64.py."""
    platform, library = played
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(system, "sys", SimpleNamespace(platform=platform))
        patch.setattr(system, "_libc", lambda: library)
        patch.setattr(ctypes, "WinDLL", lambda _: library, raising=False)
        for module in (cpu, system):
            patch.setattr(module, "architecture", lambda: "aarch64")
        cpu.features.cache_clear()
        try:
            assert host_target().name == best
        finally:
            cpu.features.cache_clear()


def test_a_32_bit_process_is_not_taken_for_its_kernel(monkeypatch):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="linux", maxsize=2**31 - 1))
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine="aarch64"), raising=False)
    assert system.architecture.__wrapped__() == "armv7l"


WHOLE_GROUP, WINDOWS_10, WINDOWS_11 = sys.maxsize * 2 + 1, 19045, 22631


@pytest.mark.parametrize(
    ("cores", "masks", "build", "job", "wanted"),
    [
        (8, (0xFF, 0xFF), WINDOWS_11, None, 8),
        (8, (0b1010_0100, 0xFF), WINDOWS_11, None, 3),
        (128, (WHOLE_GROUP, WHOLE_GROUP), WINDOWS_11, None, 128),
        (128, (WHOLE_GROUP, WHOLE_GROUP), WINDOWS_10, None, 64),
        (128, (0, 0), WINDOWS_11, None, 128),
        (12, (0xFFF, 0xFFF), WINDOWS_11, (0x05, math.floor(2 / 12 * 10_000)), 2),
        (12, (0xFFF, 0xFFF), WINDOWS_11, (0x05, 100), 1),
        (12, (0x003, 0xFFF), WINDOWS_11, (0x05, 5000), 2),
        (12, (0xFFF, 0xFFF), WINDOWS_11, (0x11, 5000 << 16 | 100), 6),
        (12, (0xFFF, 0xFFF), WINDOWS_11, (0x03, 5), 12),  # a weight, which is no limit
    ],
)
def test_windows_masks_and_job_limits_count(cores, masks, build, job, wanted, monkeypatch):
    def affinity(_, allowed, group):
        allowed.contents.value, group.contents.value = masks

    def limits(_, kind, control, *rest):
        if job:
            control[:] = job

    kernel = SimpleNamespace(GetProcessAffinityMask=affinity, QueryInformationJobObject=limits)
    version = SimpleNamespace(build=build)
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="win32", getwindowsversion=lambda: version))
    monkeypatch.setattr(ctypes, "WinDLL", lambda _: kernel, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    assert system.allowed_cores() == wanted
