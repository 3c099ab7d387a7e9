"""Gives each launch of a schedule its tunings and its code. Equal launches share that work."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from strop.backends.gpu.bundling import Job
from strop.backends.gpu.emitting import KernelCode, Part, emit
from strop.backends.gpu.variants import Described, Request, Tuning, Variant
from strop.ir.types import F32
from strop.ops.decoding import BlockMatMul
from strop.ops.linear import MatMul
from strop.ops.spatial import Conv
from strop.schedule.buffers import Buffer
from strop.schedule.kernels import COPIES, Computed, KernelSpec, Stored
from strop.schedule.steps import Checkpoint, Launch, Phase, Region

# It is given the code that the variant has with each tuning.
Choose = Callable[[Variant, Launch, Callable[[Tuning], KernelCode]], Tuning]


def by_default(variant: Variant, launch: Launch, code: Callable[[Tuning], KernelCode]) -> Tuning:
    return variant.tunings[0]


class Jobs:
    """With `halves`, the operands of products are stored as float16."""

    def __init__(self, most_bindings: int, choose: Choose, *, halves: bool) -> None:
        self.most_bindings, self._choose, self._halves = most_bindings, choose, halves
        self.code: Callable[[tuple[Part, ...]], KernelCode] = functools.cache(emit)
        self._known: dict[Request, tuple[Described, list[Tuning], list[KernelCode]]] = {}

    def halved(self, region: Region) -> set[Buffer]:
        """The buffers that keep float32 as float16. The host sees none of them."""
        launches = [x for phase in region.phases for x in phase.steps if isinstance(x, Launch) and self._halves]
        operands = {launch.buffers[slot] for launch in launches for slot in _operands_of_products(launch.kernel)}
        transferred = [x for phase in region.phases if phase.end for x in phase.end.buffers]
        return operands.difference(region.sources, region.sinks, transferred)

    def of(self, phase: Phase, halved: set[Buffer]) -> Iterator[Job]:
        for before, launch in zip([None, *phase.steps], phase.steps, strict=False):
            if isinstance(launch, Launch):
                checkpoint = before if isinstance(before, Checkpoint) else None
                slots = frozenset(slot for slot, buffer in enumerate(launch.buffers) if buffer in halved)
                request = Request(launch.kernel, slots, self._halves, checkpoint is not None)
                if request not in self._known:
                    self._known[request] = self._tuned(Described(request, self.most_bindings), launch)
                yield Job(launch, *self._known[request], checkpoint)

    def _tuned(self, described: Described, launch: Launch) -> tuple[Described, list[Tuning], list[KernelCode]]:
        def alone(variant: Variant, tuning: Tuning) -> KernelCode:
            return self.code((Part(described, variant, tuning, tuple(range(len(launch.buffers)))),))

        tunings = [self._choose(x, launch, functools.partial(alone, x)) for x in described.variants]
        return described, tunings, list(map(alone, described.variants, tunings))


def _operands_of_products(spec: KernelSpec) -> Iterator[int]:
    """The slots of those in float32 that are no constants."""
    anchors = [spec.terms[stage.terms[0]] for stage in spec.stages if spec.form != COPIES]
    products = [x for x in anchors if isinstance(x, Computed) and isinstance(x.op, Conv | MatMul | BlockMatMul)]
    pending = [number for x in products for number in x.operands]
    for number in pending:
        if isinstance(term := spec.terms[number], Computed):
            pending += [operand for operand in term.operands if operand not in pending]
        elif isinstance(term, Stored) and term.type.dtype == F32 and not term.content:
            yield term.slot
