"""strop itself on Linux for AArch64, under QEMU. Exports for it are tested in tests/aot."""

import pytest

from tests.platforms.guests import assert_tests_pass

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("cpu", "page_bytes", "best", "tests"),
    [
        ("cortex-a53", 4096, "neon", "best_target or kws_int8"),
        ("neoverse-n1", 16384, "neon-dotprod", "best_target or kws_int8 or timeout or calls_python or threads_give"),
        # Without pointer authentication, which QEMU is slow at.
        ("max,pauth=off", 4096, "neon-i8mm", "best_target or kws_int8 or mnist or from_the_cache"),
    ],
    ids=["neon", "dotprod", "i8mm"],
)
def test_sessions_use_all_that_the_cpu_has(cpu, page_bytes, best, tests):
    """QEMU stops at an instruction that its CPU lacks, so a target that is too good fails too.

    Compiling is slow under it, so the models are few. tests/aot runs the same kernels on many more.
    """
    arguments = ["tests/platforms/test_everywhere.py", "-k", tests]
    machine = {"QEMU_CPU": cpu, "QEMU_PAGESIZE": str(page_bytes)}  # a Raspberry Pi 5 has pages of 16 kB
    assert_tests_pass("python-aarch64", *arguments, **machine, STROP_TEST_BEST_TARGET=best)
