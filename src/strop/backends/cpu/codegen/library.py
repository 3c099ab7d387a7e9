"""A module for someone else's linker: it holds its own data, and parts of it may be for an older CPU."""

import hashlib

import llvmlite.binding as llvm

from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.module import Module
from strop.backends.cpu.codegen.target import Target
from strop.ir.types import Array

_LOADED_SECTIONS = (b".text", b".rodata", b".rdata", b"__text", b"__const", b"__literal", b"CODE", b"DATA")


class LibraryModule(Module):
    """A function that was generated for `baseline` uses only its instructions. Of the exported functions, only those
    whose names start with `prefix` are seen from outside."""

    def __init__(self, target: Target, baseline: Target, prefix: str) -> None:
        super().__init__(target)
        self.baseline, self._prefix = baseline, prefix
        self._data: dict[bytes, Array] = {}
        self._globals: list[str] = []

    @property
    def function_count(self) -> int:
        return len(self._definitions)

    def add(self, function: Function, stem: str, *, exported: bool = False) -> str:
        count, name = self.function_count, super().add(function, stem, exported=exported)
        if self.function_count > count:
            head, _, body = self._definitions[-1].partition(" #0 ")
            attributes = "#0" if function.target == self.target else "#1"
            if not (exported and name.startswith(self._prefix)):
                head = head.replace("dso_local", "internal", 1)
            elif self.target.machine.architecture == "wasm32":  # so that the object is a module, without a linker
                attributes += f' "wasm-export-name"="{name}"'
            self._definitions[-1] = f"{head} {attributes} {body}"
        return name

    def add_instructions(self, code: bytes) -> str:
        """A function, already assembled, that returns an int64. llvmlite can assemble only for its own machine."""
        name, text = f"instructions.{len(self._globals)}", "\\" + code.hex("\\")
        self._globals.append(
            f'define internal i64 @{name}() naked #1 prologue [{len(code)} x i8] c"{text}" {{ unreachable }}'
        )
        return name

    def add_data(self, data: Array, stem: str, alignment: int) -> str:
        """Read-only bytes. Parsing them as text would take long, so LLVM only leaves room, which starts with a mark."""
        name = f"{stem}.{len(self._globals)}"
        mark = hashlib.sha256(name.encode()).digest()
        self._data[mark] = data
        head, rest = f"[{len(mark)} x i8]", f"[{max(data.size - len(mark), 0)} x i8]"
        text = "\\" + mark.hex("\\")
        self._globals.append(
            f'@{name} = internal constant <{{{head}, {rest}}}> <{{{head} c"{text}", {rest} zeroinitializer}}>, '
            f"align {alignment}"
        )
        return name

    @property
    def text(self) -> str:
        machine = self.baseline.machine
        older = f'"target-cpu"="{machine.cpu}" "target-features"="{machine.llvm_features}"'
        return "\n".join([super().text, *self._globals, f"attributes #1 = {{ {self.attributes} {older} }}\n"])

    def finished(self) -> tuple[bytearray, int]:
        """The object file with its data in place, and how many of its bytes a program loads."""
        blank = self.object_code()
        sections = llvm.ObjectFileRef.from_data(blank).sections()
        loaded = sum(section.size() for section in sections if (section.name() or b"").startswith(_LOADED_SECTIONS))
        code = bytearray(blank)
        for mark, data in self._data.items():
            start = blank.index(mark)
            memoryview(code)[start : start + data.size] = data.data
        return code, loaded
