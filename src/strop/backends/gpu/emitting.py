"""*Emit*: one shader, for the kernels that share a dispatch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from strop.backends.gpu.kernels.kernel import CONSTANTS, Argument, Constants, Kernel, Placed
from strop.backends.gpu.variants import Described, Tuning, Variant
from strop.ir import dims
from strop.ir.dims import Dim
from strop.runtime.gpu.program import ShaderText
from strop.schedule.kernels import Stored

_SMALL = 1 << 16  # bytes of a constant that shares its binding


@dataclass(frozen=True)
class Part:
    """One of those kernels. The dispatch numbers its buffers, and `numbers` has that of each of the kernel's slots."""

    described: Described
    variant: Variant
    tuning: Tuning
    numbers: tuple[int, ...]


@dataclass(frozen=True)
class KernelCode:
    text: str
    arguments: tuple[Argument, ...]
    writes: tuple[bool, ...]
    sizes: tuple[Dim, ...]
    groups: Dim
    work: Dim
    turns: Dim
    checks: tuple[tuple[int, int, str], ...]  # the part, the term and the message of each way to fail
    shared_bytes: Counter[tuple[str, int]] = field(compare=False)  # as a Shader's

    def shader(self, name: str) -> ShaderText:
        return ShaderText(name, self.text, self.writes)


def emit(parts: Sequence[Part]) -> KernelCode:
    """The parts have workgroups of one size, and apply to the same sizes."""
    k, checks = Kernel(parts[0].tuning.threads), list[tuple[int, int, str]]()
    turns: Dim = 0
    for number, part in enumerate(parts):
        request, graph = part.described.request, part.described.graph
        constants = [term for term in request.spec.terms if isinstance(term, Stored) and term.content]
        sizes = {x.slot: dims.evaluate(x.type.size, {}) * x.type.dtype.itemsize for x in constants}
        small = {slot: size for slot, size in sizes.items() if size <= _SMALL}
        k.start_part({x: Placed(part.numbers[i], small.get(i), i in request.halved) for i, x in graph.slots.items()})
        k.turns = 0
        part.variant.write(k, part.tuning)
        turns = dims.maximum(turns, k.turns)
        checks += [(number, graph.numbers[check.node], check.message) for check in k.checks[len(checks) :]]
    joined = Constants(tuple(k.constants))
    return KernelCode(
        text=k.text(),
        arguments=tuple(joined if key == CONSTANTS else key for key in k.bindings),  # type: ignore[misc]
        writes=tuple(binding.is_written for binding in k.bindings.values()),
        sizes=tuple(k.parameters),
        groups=k.groups * parts[0].variant.applies,
        work=k.work,
        turns=turns,
        checks=tuple(checks),
        shared_bytes=k.shared_bytes,
    )
