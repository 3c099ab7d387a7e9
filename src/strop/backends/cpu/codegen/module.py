"""A set of functions, compiled to one object file."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

import llvmlite.binding as llvm

from strop.backends.cpu.codegen import probes
from strop.backends.cpu.codegen.emission import emit
from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.target import Machine, Target
from strop.backends.cpu.codegen.vectors import type_text

# Nothing becomes a library call, and vectors keep their full width.
_ATTRIBUTES = 'nounwind noinline "no-builtins" "min-legal-vector-width"="512" "prefer-vector-width"="512"'


def _for_windows(machine: Machine) -> bool:
    return "windows" in (machine.triple or llvm.get_process_triple())


def _triple(machine: Machine) -> str:
    """In this process it is always ELF, which `link` reads, with this system's calling convention."""
    if machine.triple:
        return machine.triple
    windows = _for_windows(machine) and machine.architecture == "x86_64"
    return f"{machine.architecture}-{'pc-windows-elf' if windows else 'unknown-linux-gnu'}"


_per_thread = threading.local()


def _target_machine(machine: Machine, optimized: bool) -> Any:
    """Each thread keeps its own: the first use of one builds tables, which takes as long as a small kernel."""
    known = vars(_per_thread).setdefault("machines", {})
    if (key := (machine, _triple(machine), optimized)) not in known:
        known[key] = _new_target_machine(machine, optimized)
    return known[key]


def _new_target_machine(machine: Machine, optimized: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(_triple(machine)).create_target_machine(
        cpu=machine.cpu,
        features=machine.llvm_features,
        opt=2 if optimized else 0,
        reloc="pic" if machine.threaded else "static",
        codemodel="small",
        abiname=machine.abi,
    )


class Module:
    def __init__(self, target: Target, *, optimized: bool = True) -> None:
        self.target, self._optimized = target, optimized
        self._names: dict[str, str] = {}
        self.subroutines: dict[Hashable, str] = {}
        self._definitions: list[str] = []
        self._declarations: dict[str, str] = {}
        self._probe = probes.WINDOWS[target.machine.architecture] if _for_windows(target.machine) else probes.NONE

    def add(self, function: Function, stem: str, *, exported: bool = False) -> str:
        """The function's name. An internal function is shared with an equal one that is already there."""
        text = function.signature_and_body()
        if exported or text not in self._names:
            self._names[text] = name = stem if exported else f"{stem}_{len(self._definitions)}"
            result = "void" if function.result is None else type_text(function.result)
            self._definitions.append(f"define {'dso_local' if exported else 'internal'} {result} @{name}{text}")
            self._declarations.update(function.declarations)
        return self._names[text]

    def subroutine(self, stem: str, build: Callable[..., Function], *arguments: Hashable) -> str:
        """The name of the function `build(target, *arguments)`, which is generated once for all its callers."""
        if (key := (build, arguments)) not in self.subroutines:
            self.subroutines[key] = self.add(build(self.target, *arguments), stem)
        return self.subroutines[key]

    @property
    def attributes(self) -> str:
        """The LLVM attributes that every function has."""
        return f"{_ATTRIBUTES} {self._probe.attributes}"

    @property
    def text(self) -> str:
        header = f'target triple = "{_triple(self.target.machine)}"'
        functions = [*self._definitions, self._probe.definition, *self._declarations.values()]
        return "\n".join([header, *functions, f"attributes #0 = {{ {self.attributes} }}\n"])

    def _emit(self, *, assembly: bool) -> bytes:
        machine = _target_machine(self.target.machine, self._optimized)
        machine.set_asm_verbosity(assembly)  # comments then mark the loops and the spills
        module = llvm.parse_assembly(self.text, llvm.create_context())
        module.data_layout = str(machine.target_data)
        module.verify()  # LLVM would abort the process on what this reports
        return emit(machine, module, assembly=assembly)

    def object_code(self) -> bytes:
        return self._emit(assembly=False)

    def assembly(self) -> str:
        return self._emit(assembly=True).decode()
