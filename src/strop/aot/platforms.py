"""What a model can be exported for: an instruction set, a system, and the CPUs that get better code."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from strop.backends.cpu.targets import ARM_CPUS, CROSS_TARGETS, TARGETS, X86_CPUS, Target, host_target, levels
from strop.errors import InputError
from strop.runtime.system import cache_sizes


@dataclass(frozen=True)
class Platform:
    """`cpus` starts with the baseline. `compiler` is the usual one for a shared library, if the system has such."""

    name: str
    triple: str
    cpus: Mapping[str, Target] = field(repr=False)
    compiler: str | None = None
    library: str = "lib{}.so"
    link_options: tuple[str, ...] = ("-fPIC", "-pthread")

    @property
    def baseline(self) -> str:
        return next(iter(self.cpus))

    def target(self, cpu: str | None = None) -> Target:
        chosen = self.cpus.get(self.baseline if cpu is None else cpu)
        if cpu == "native" and (chosen := host_target()) not in self.cpus.values():
            raise InputError(f"this machine's CPU is not one for {self.name}, so the CPU cannot be 'native'")
        if chosen is None:
            raise InputError(f"{self.name} has no CPU {cpu!r}. Its CPUs are: {', '.join(self.cpus)}")
        caches: dict[str, Any] = cache_sizes() if cpu == "native" else {}
        return replace(chosen, machine=replace(chosen.machine, triple=self.triple), **caches)


PLATFORMS = {
    platform.name: platform
    for platform in [
        Platform("x86_64-linux", "x86_64-unknown-linux-gnu", levels(X86_CPUS), "x86_64-linux-gnu-gcc"),
        Platform("aarch64-linux", "aarch64-unknown-linux-gnu", levels(ARM_CPUS), "aarch64-linux-gnu-gcc"),
        Platform(
            "armv7-linux",
            "armv7a-unknown-linux-gnueabihf",
            {"armv7-a": CROSS_TARGETS["armv7-neon"]},
            "arm-linux-gnueabihf-gcc",
        ),
        Platform(
            "riscv64-linux", "riscv64-unknown-linux-gnu", {"rv64gc": CROSS_TARGETS["rv64gc"]}, "riscv64-linux-gnu-gcc"
        ),
        Platform(
            "aarch64-android", "aarch64-unknown-linux-android21", levels(ARM_CPUS), "aarch64-linux-android21-clang"
        ),
        Platform(
            "aarch64-macos", "arm64-apple-macosx11.0.0", {"apple-m1": TARGETS["neon-dotprod"]}, "clang", "lib{}.dylib"
        ),
        Platform("x86_64-windows", "x86_64-pc-windows-gnu", levels(X86_CPUS), "x86_64-w64-mingw32-gcc", "{}.dll", ()),
        Platform("wasm32", "wasm32-unknown-unknown", {"simd128": CROSS_TARGETS["wasm-simd"]}),
        Platform("cortex-m4", "thumbv7em-unknown-none-eabihf", {"cortex-m4": CROSS_TARGETS["cortex-m4"]}),
    ]
}


def platform_named(name: str) -> Platform:
    if name not in PLATFORMS:
        raise InputError(f"there is no target {name!r}. The targets are: {', '.join(PLATFORMS)}, webgpu")
    return PLATFORMS[name]
