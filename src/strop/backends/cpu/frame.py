"""The function that runs a program's steps: its view of the call, its failures, and how it launches a kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from strop.backends.cpu.assembly import Assembly
from strop.backends.cpu.callbacks import poll_function, request_function
from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.codegen.vectors import ADDRESS, Vec
from strop.backends.cpu.kernels.kernel import THREADS
from strop.backends.cpu.packing import Packing
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Guard
from strop.ir.types import F64, I64, U8, DType
from strop.runtime.program import MOST_DETAILS, Call, Failure, Request, VariableWord
from strop.schedule.buffers import Buffer

_MOST_COMPARED = 8
_SHORT = 16  # such axes are within the margin below
_MOST_ELEMENTS = 1 << 46  # beyond any memory, and far from where sizes would wrap around


def _launch_function(target: Target, mode: DType, poll: str | None, *, stops: bool = True) -> Function:
    """Skips the kernel once the run has failed or was cancelled, which spares the caller a check at every step."""
    f = Function(target, [ADDRESS, ADDRESS, ADDRESS, I64, I64, I64, mode])
    words, kernel, arguments, tasks, chunks, number, callers_mode = f.parameters
    call = Pointer(words, I64)
    if poll:
        with f.when(chunks > 0):  # only a kernel that is worth sharing is worth a look at the clock
            f.perform(poll, words, callers_mode)
    with f.when((call + Call.STATUS).load_atomic().differs(0) | (tasks <= 0) if stops else tasks <= 0):
        f.leave()
    timed = call[Call.TICKS].differs(0)
    start = f.either(timed, f.ticks, lambda: f.index(0))
    shared = (chunks > 0) & (tasks > 1) & (call[Call.THREADS] > 1)
    with f.when(shared):
        f.perform(call.cast(ADDRESS)[Call.PARALLEL], call.cast(ADDRESS)[Call.POOL], kernel, arguments, tasks, chunks)
    with f.when(~shared):
        f.perform(kernel, arguments, 0, tasks, 0)
    with f.when(timed):
        counter = Pointer(call.cast(ADDRESS)[Call.TICKS], I64) + f.bind(number)
        counter.store(counter.load() + f.ticks() - start)
    return f


def _move_function(target: Target) -> Function:
    """Copies bytes from the front, so the destination may overlap the source from below."""
    f = Function(target, [ADDRESS, ADDRESS, I64])
    to, source, size, lanes = (
        Pointer(f.parameters[0], U8),
        Pointer(f.parameters[1], U8),
        f.bind(f.parameters[2], 0),
        target.vector_bytes,
    )
    for i in f.range(size // lanes):
        to[i * lanes + f.lane(lanes)] = source[i * lanes + f.lane(lanes)]
    for i in f.range(size // lanes * lanes, size):
        to[i] = source[i]
    return f


class Frame(Function):
    """`int64 steps(call, the caller's floating-point mode)`."""

    hot = False

    def __init__(self, assembly: Assembly, mode: Vec) -> None:
        super().__init__(assembly.module.target, [ADDRESS, mode.dtype], I64)
        self.assembly, self.words = assembly, Pointer(self.parameters[0], I64)
        self.pointers = self.words.cast(ADDRESS)
        self.threads = assembly.threads = self.bind(self.words[Call.THREADS], 1, 1 << 16)
        self.values[THREADS] = self.index(self.threads)
        self.addresses: dict[Buffer, Pointer] = {}
        self.growing: dict[Buffer, tuple[int, Pointer]] = {}  # the number and the words of each variable that grows
        self._weights = Pointer(self.pointers[Call.WEIGHTS], U8)
        exported = bool(self.target.machine.triple)  # a library has no Python to call
        self._poll = None if exported else assembly.module.add(poll_function(self.target, mode.dtype), "poll")
        self._launch = assembly.module.add(_launch_function(self.target, mode.dtype, self._poll), "launch")
        self._committed = False
        self._arguments, self._most_arguments = Pointer(Vec(self, "%arguments", ADDRESS, 1, 0), I64), 1

    @property
    def arena(self) -> Pointer:
        """Its latest block, which is large enough for all that was reserved. Earlier blocks last until the run ends."""
        return Pointer(self.pointers[Call.ARENA], U8)

    def address(self, buffer: Buffer, format_: Packing | None = None) -> Pointer:
        if buffer.data is None:
            return self.addresses[buffer]
        return self._weights + self.bind(self._weights.cast(I64)[self.assembly.weight_number(buffer, format_)])

    def words_for(self, count: int) -> Pointer:
        """Room on the stack, for one step at a time."""
        self._most_arguments = max(self._most_arguments, count)
        return self._arguments

    def body(self) -> str:
        return super().body().replace("\n", f"\n%arguments = alloca i64, i64 {self._most_arguments}, align 64\n", 1)

    def launch(self, kernel: str, arguments: Pointer, tasks: Dim, chunks: Dim, number: int) -> None:
        call, mode = self.parameters
        self.perform(self._launch, call, self.address_of(kernel), arguments.address, tasks, chunks, number, mode)

    def poll_signals(self) -> None:
        if self._poll:
            self.perform(self._poll, *self.parameters)

    def move(self, to: Pointer, source: Pointer, size: Dim) -> None:
        if size != 0:
            self.perform(
                self.assembly.module.add(_move_function(self.target), "move"), to.address, source.address, size
            )

    def stop_if_failed(self) -> None:
        """Before anything that acts on what kernels computed."""
        if self._committed:
            return
        with self.when((self.words + Call.STATUS).load_atomic().differs(0)):
            self.leave(self.words[Call.STATUS])

    def commit(self) -> None:
        """From here on the run goes to its end, even if it is cancelled: variables must not be left half changed."""
        if not self._committed:
            self.stop_if_failed()
            launch = _launch_function(self.target, self.parameters[1].dtype, None, stops=False)
            self._committed, self._poll, self._launch = True, None, self.assembly.module.add(launch, "launch")

    def fail_if(self, wrong: Vec, failure: Failure, details: Iterable[Dim | Vec] = ()) -> None:
        with self.when(wrong):
            for i, detail in zip(range(MOST_DETAILS), details, strict=False):
                self.words[Call.DETAILS + i] = detail
            self.words[Call.STATUS] = self.assembly.status(failure)
            self.leave(self.words[Call.STATUS])

    def check(self, guard: Guard) -> None:
        value = self.index(guard.dim)
        failure = Failure(guard.source, guard.message, guard.question)
        self.fail_if(value.differs(0) if guard.exact else value < 0, failure, guard.details)

    def check_size(self, shape: Shape) -> None:
        key = ("size", frozenset(Counter(dim for dim in shape if not dims.at_least(_SHORT, dim)).items()))
        if dims.bounds(dims.product(shape))[1] > 1 << 58 and self.recall(key) is None:
            size = self.constant(1, F64)
            for dim in shape:
                size = size * dim
            self.fail_if(size > _MOST_ELEMENTS, Failure("the model", "a tensor would be too large for any memory"))
            self.remember(key, size)

    def reserve(self, top: Dim) -> None:
        """Makes the arena reach this far. If no Python is there to ask, it returns to the caller for a larger one."""
        if top == 0:
            return
        self.assembly.arena_tops.append(top)
        with self.when(self.words[Call.CAPACITY] < top):
            self.words[Call.NEEDED] = top
            self._request(Request.ARENA, 0)

    def reserve_variable(self, buffer: Buffer, size: Dim) -> None:
        """Gives a variable that grows this many bytes. It may move, with its contents."""
        number, words = self.growing[buffer]
        with self.when(words[VariableWord.CAPACITY] < size):
            self.words[Call.NEEDED] = size
            self._request(Request.VARIABLE, number)
        self.addresses[buffer] = Pointer(words.cast(ADDRESS)[VariableWord.ADDRESS], U8)

    def _request(self, request: Request, number: int) -> None:
        function = self.assembly.module.add(request_function(self.target, self.parameters[1].dtype), "request")
        with self.when(self.call(function, *self.parameters, request, number, result=I64).differs(0)):
            self.leave(self.words[Call.STATUS])

    def largest(self, sizes: Iterable[Dim]) -> Dim:
        """Their maximum. It is computed at once if it does not simplify, so that formulas stay short."""
        rivals: list[Dim] = []
        for size in dict.fromkeys(sizes):
            if len(rivals) > _MOST_COMPARED:
                rivals.append(size)
            elif not any(dims.at_least(rival, size, 0) for rival in rivals):
                rivals = [*(rival for rival in rivals if not dims.at_least(size, rival, 0)), size]
        if len(rivals) == 1 and (isinstance(rivals[0], int) or len(rivals[0].terms) < 4):
            return rivals[0]
        value = self.index(rivals[0])
        for rival in rivals[1:]:
            value = value.maximum(rival)
        self.assembly.maxima[maximum := self.bind(value, 0)] = rivals
        return maximum
