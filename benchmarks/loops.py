"""The innermost loops of a model's products, as assembly for any target."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import strop
from strop.backends.cpu.compiler import generate
from strop.backends.cpu.targets import TARGETS

# The instructions that do a product's multiplications.
_MULTIPLIES = re.compile(r"(vfmadd\d+ps|vpmaddwd|vpmaddubsw|vpdpbusd|vpdpwssd|fmla|sdot|smmla|smull2?|smlal2?)\b")
_ON_THE_STACK = re.compile(r"(16|32|64)-byte (Folded )?(Spill|Reload)")
_FEWEST_MULTIPLIES = 8


@dataclass(frozen=True)
class Loop:
    kernel: str
    lines: tuple[str, ...]

    @property
    def multiplies(self) -> list[str]:
        return [line for line in self.lines if _MULTIPLIES.match(line)]

    @property
    def spills(self) -> int:
        """How many instructions store or load a vector for want of registers."""
        return sum(bool(_ON_THE_STACK.search(line)) for line in self.lines)


def assembly(graph: strop.Graph, target_name: str) -> str:
    target = TARGETS[target_name]
    machine = replace(target.machine, triple=f"{target.machine.architecture}-unknown-linux-gnu")
    return generate(graph, replace(target, machine=machine)).module.assembly()


def product_loops(text: str) -> Iterator[Loop]:
    """Blocks that branch to their own start, and multiply without storing any result."""
    kernel, label, lines = "", "", list[str]()
    for line in map(str.strip, text.splitlines()):
        if found := re.match(r"(\.?\w+):", line):
            label, lines = found[1], []
            kernel = kernel if label.startswith(".") else label
        elif line and not line.startswith((".", "#", "//")):
            lines.append(line)
            loop = Loop(kernel, tuple(lines)) if line.split()[-1] == label else None
            if loop and len(loop.multiplies) >= _FEWEST_MULTIPLIES:
                yield loop
