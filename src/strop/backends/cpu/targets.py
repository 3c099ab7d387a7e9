"""Every target by name, and the choice of one for this machine."""

from collections.abc import Mapping
from dataclasses import fields

from strop.backends.cpu.codegen import arm, arm32, riscv, wasm, x86
from strop.backends.cpu.codegen.target import Machine
from strop.backends.cpu.codegen.target import Target as Target  # for those outside the back end
from strop.errors import InputError, UnsupportedError
from strop.runtime import system
from strop.runtime.cpu import features

TARGETS: dict[str, Target] = {target.name: target for target in (*x86.TARGETS, *arm.TARGETS)}
# These are only exported for: no process of strop runs on them.
CROSS_TARGETS: dict[str, Target] = {
    target.name: target for target in (arm32.NEON, arm32.CORTEX_M4, riscv.RV64GC, wasm.SIMD)
}
PORTABLE = "portable-"

# The CPUs and levels that each target serves, baseline first.
X86_CPUS = {
    "sse2": "x86-64 x86-64-v2",
    "avx2": "x86-64-v3 haswell znver2",
    "avx2-zen3": "znver3",
    "avx-vnni": "alderlake",
    "avx512": "x86-64-v4 skylake-avx512",
    "avx512-vnni": "cascadelake icelake-server sapphirerapids znver4 znver5",
}
ARM_CPUS = {
    "neon": "armv8-a cortex-a53 cortex-a72",
    "neon-dotprod": "armv8.4-a cortex-a55 cortex-a76 cortex-a78 neoverse-n1",
    "neon-i8mm": "armv8.6-a cortex-a510 cortex-a710 neoverse-n2 neoverse-v1 neoverse-v2",
}


def levels(table: Mapping[str, str]) -> dict[str, Target]:
    return {cpu: TARGETS[target] for target, cpus in table.items() for cpu in cpus.split()}


def runs_here(machine: Machine) -> bool:
    """The runtime is asked, and not LLVM, which does not report Arm's dot-product and matrix instructions."""
    return machine.architecture == system.architecture() and features().issuperset(machine.features)


def target_for_cpu(cpu: str) -> Target:
    """For a level, a CPU or a target of this machine's architecture. This CPU need not be able to run it."""
    known, here = levels(X86_CPUS | ARM_CPUS) | TARGETS, system.architecture()
    if cpu not in known:
        names = [name for name, target in known.items() if target.machine.architecture == here]
        raise InputError(f"there is no CPU {cpu!r}. Those of {here} are: {', '.join(names)}")
    if (architecture := known[cpu].machine.architecture) != here:
        raise InputError(f"{cpu!r} is {architecture} and this process is {here}: run it on the image's architecture")
    return known[cpu]


def host_target(name: str | None = None) -> Target:
    """The best target for this CPU, or the named one. "portable-NAME" is that target's tiling in plain instructions."""
    runnable = [target for target in TARGETS.values() if runs_here(target.machine)]
    if not runnable:
        raise UnsupportedError(
            f"strop cannot compile for {system.architecture()} CPUs; backend='reference' runs anywhere"
        )
    if not name:
        return runnable[0]
    target = TARGETS.get(name.removeprefix(PORTABLE))
    if target is None:
        raise InputError(f"there is no target {name!r}. The targets are: {', '.join(TARGETS)}")
    if name.startswith(PORTABLE):
        description = {field.name: getattr(target, field.name) for field in fields(Target)}
        return Target(**{**description, "name": name, "machine": runnable[0].machine})
    if target not in runnable:
        raise InputError(f"this CPU cannot run the target {name!r}. It can run: {', '.join(t.name for t in runnable)}")
    return target
