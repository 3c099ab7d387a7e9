"""Where a loop keeps the values that it carries from one iteration to the next.

Those of fixed size have buffers in the memory plan. The others lie at the arena's tail, under the body's own memory:
first those that are appended to, each with room to spare, and then those that are resized in some other way.
"""

from collections.abc import Sequence

from strop.backends.cpu.codegen.blocks import Variable
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.frame import Frame
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.types import U8
from strop.runtime.memory import ALIGNMENT
from strop.schedule.steps import Carry, Repeat


class CarriedValues:
    def __init__(self, f: Frame, step: Repeat, tail: Dim) -> None:
        self._f, self._step, self._tail = f, step, tail
        self._of = {how: [i for i, x in enumerate(step.carried) if x.how is how] for how in Carry}
        self._now = [f.variable(f.address(step.inputs[1 + i]).address) for i in range(len(step.carried))]
        self._spares = {i: f.variable(f.address(x.spare).address) for i, x in enumerate(step.carried) if x.spare}
        sizes = [x.size * x.dtype.itemsize for x in step.node.inputs[1:]]
        for i in (*self._of[Carry.IN_PLACE], *self._of[Carry.SWAP]):
            self._move(i, f.address(step.outputs[i]), sizes[i])
        self._room = {i: f.variable(sizes[i]) for i in self._of[Carry.APPEND]}
        self._middle = f.variable(self._pack(Carry.APPEND, tail, sizes))
        self._top = f.variable(self._pack(Carry.RESIZE, self._size(self._middle), sizes))

    def begin_iteration(self) -> Dim:
        """Gives the body its addresses. Returns where the free part of the arena starts."""
        for i, (carried, source) in enumerate(zip(self._step.carried, self._step.body.sources, strict=False)):
            self._f.addresses[source] = self._address(i)
            if carried.spare:
                self._f.addresses[carried.results[0]] = Pointer(self._spares[i].value, U8)
        return self._free()

    def end_iteration(self, end: Dim) -> None:
        """`end` lies above all that the body has used. Values go there first, so that none overwrites another."""
        f, carried, appended = self._f, self._step.carried, self._of[Carry.APPEND]
        for i, spare in self._spares.items():
            self._now[i].value, spare.value = spare.value, self._now[i].value
        old = [source.size for source in self._step.body.sources]
        new = [dims.total(result.size for result in x.results) for x in carried]
        for i in self._of[Carry.RESIZE]:
            self._now[i].value = f.address(carried[i].results[0]).address
        if not appended:
            self._pack(Carry.RESIZE, end, new)
            self._top.value = f.index(self._pack(Carry.RESIZE, self._tail, new))
            return
        above = f.variable(self._pack(Carry.RESIZE, end, new))
        full = ~f.holds(*(self._size(self._room[i]) - old[i] - new[i] for i in appended))
        with f.when(full):
            for i in appended:
                self._room[i].value = self._room[i].value.maximum(2 * (old[i] + new[i]))
            self._pack(Carry.APPEND, self._size(above), old)
        for i in appended:
            for part in carried[i].results:
                f.move(self._address(i) + old[i], f.address(part), part.size)
                old[i] += part.size
        with f.when(full):
            # The resized values may lie where the larger rooms go, so they make way once more.
            rooms = dims.total(dims.round_up(self._size(room), ALIGNMENT) for room in self._room.values())
            self._pack(Carry.RESIZE, self._size(above) + rooms, new)
            self._middle.value = f.index(self._pack(Carry.APPEND, self._tail, old))
        self._top.value = f.index(self._pack(Carry.RESIZE, self._size(self._middle), new))

    def finish(self) -> Dim:
        """Gives the loop's results their values or their addresses. Returns the new tail."""
        for i, result in enumerate(self._step.outputs[: len(self._now)]):
            if i in self._spares:
                self._f.move(self._f.address(result), self._address(i), result.size)
            elif result in self._step.placed_later:
                self._f.addresses[result] = self._address(i)
        return self._free()

    def _free(self) -> Dim:
        return self._size(self._top) if self._of[Carry.APPEND] or self._of[Carry.RESIZE] else self._tail

    def _size(self, variable: Variable) -> Dim:
        return self._f.bind(variable.value, 0)

    def _address(self, i: int) -> Pointer:
        return Pointer(self._now[i].value, U8)

    def _move(self, i: int, to: Pointer, size: Dim) -> None:
        self._f.move(to, self._address(i), size)
        self._now[i].value = to.address

    def _pack(self, how: Carry, start: Dim, sizes: Sequence[Dim]) -> Dim:
        """Moves the values of one kind into the arena, one after another from `start`. Returns where they end."""
        if not self._of[how]:
            return start
        rooms = {i: self._size(self._room[i]) if how is Carry.APPEND else sizes[i] for i in self._of[how]}
        self._f.reserve(start + dims.total(dims.round_up(room, ALIGNMENT) for room in rooms.values()))
        arena = self._f.arena
        for i, room in rooms.items():
            self._move(i, arena + start, sizes[i])
            start += dims.round_up(room, ALIGNMENT)
        return start
