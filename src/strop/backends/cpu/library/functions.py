"""The C API's functions, which wrap the program's entry. They use the baseline CPU's instructions alone."""

import functools
import math
import re
from collections.abc import Sequence

import numpy as np

from strop.backends.cpu.assembly import Assembly
from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.library import LibraryModule
from strop.backends.cpu.codegen.memory import Pointer, stack_array
from strop.backends.cpu.codegen.vectors import ADDRESS, Vec
from strop.backends.cpu.library.arena import SLACK, planned_arena
from strop.backends.cpu.library.interface import (
    MESSAGES,
    POOL_ALIGNMENT,
    Code,
    call_layout,
    most_axes,
    state_bytes,
    state_offsets,
)
from strop.backends.cpu.pool import add_pool
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.types import BOOL, F64, I32, I64, U8, U32, Array, DType
from strop.runtime.memory import ALIGNMENT
from strop.runtime.pool import PoolWord
from strop.runtime.program import SEED_MASK, Call, Status


def add_api(assembly: Assembly, step: Assembly | None, module: LibraryModule, name: str, weights: Array) -> None:
    """A training `step` has functions of its own. It shares the model's weights, state and threads."""
    pool_prefix = f"{name}_private_" if module.target.machine.threaded else None
    if pool_prefix:
        add_pool(module, module.baseline, pool_prefix)
    stored = module.add_data(weights, "weights", ALIGNMENT)
    module.add(_reset(assembly, module), f"{name}_reset", exported=True)
    for prefix, program in {name: assembly, **({f"{name}_train": step} if step else {})}.items():
        prepare = module.add(_prepare(_Wrapper(program, module, [ADDRESS, ADDRESS])), "prepare")
        functions = {
            "plan": _plan(_Wrapper(program, module, [ADDRESS]), prepare, stored),
            "run": _run(_Wrapper(program, module, [ADDRESS]), prepare, stored, pool_prefix),
            "message": _message(program, module),
        }
        for suffix, function in functions.items():
            module.add(function, f"{prefix}_{suffix}", exported=True)


class _Wrapper(Function):
    """A function whose first parameter is a net_call, and which returns a Code."""

    def __init__(self, assembly: Assembly, module: LibraryModule, parameters: Sequence[DType]) -> None:
        super().__init__(module.baseline, parameters, I32)
        self.assembly, self.module, self.graph = assembly, module, assembly.graph
        self._fields, _ = call_layout(assembly)
        self.most_bytes = 1 << 46 if self.target.machine.pointer_bytes == 8 else dims.MAX_SIZE
        # The entry's words: see `Call`.
        self.outputs_at = Call.TENSORS + len(self.graph.parameters)
        self.sizes_at = self.outputs_at + len(self.graph.results)
        self.shapes_at = self.sizes_at + len(assembly.sizes)
        late_axes = sum(value.rank for value, late in zip(self.graph.results, assembly.late, strict=True) if late)
        self.word_count = self.shapes_at + late_axes

    def point_at_tables(self, words: Pointer, weights: str) -> None:
        """Gives the entry the weights, and the address of each variable in the caller's block of state."""
        pointers, offsets = words.cast(ADDRESS), state_offsets(self.assembly)[:-1]
        pointers[Call.WEIGHTS] = self.address_of(weights)
        if offsets:
            block, table = Pointer(self.pointer("state").load(), U8), stack_array(self, ADDRESS, len(offsets))
            for i, offset in enumerate(offsets):
                table[i] = (block + offset).address
            pointers[Call.STATE] = table.address

    def _member(self, name: str, index: int, dtype: DType | None = None) -> Pointer:
        offset, stride = self._fields[name]
        return Pointer(self.parameters[0], U8, offset + index * stride).cast(dtype or (I64 if stride == 8 else U32))

    def number(self, name: str, index: int = 0) -> Vec:
        return self._member(name, index).load().to(I64)

    def set_number(self, name: str, index: int, value: Vec) -> None:
        member = self._member(name, index)
        member.store(value.to(member.dtype))

    def pointer(self, name: str, index: int = 0) -> Pointer:
        return self._member(name, index, ADDRESS)

    def aligned(self, name: str, alignment: int) -> Pointer:
        """The first aligned address from where a member points."""
        return Pointer(self.pointer(name).load(), U8, self.bind(-self.number(name) & alignment - 1, 0, alignment - 1))

    def refuse_if(self, wrong: Vec, code: Code) -> None:
        with self.when(wrong):
            self.leave(self.constant(code, I32))

    def describe(self, kind: str, index: int, dtype: DType, shape: Sequence[Vec]) -> None:
        """Fills in the bytes of a tensor, and the shape of an output."""
        size = functools.reduce(Vec.__mul__, shape, self.index(dtype.itemsize))
        known = [axis.constant for axis in shape if axis.constant is not None]
        if len(known) < len(shape) or math.prod(known) * dtype.itemsize > self.most_bytes:  # `size` may have wrapped
            estimate = functools.reduce(Vec.__mul__, [axis.to(F64) for axis in shape]) * dtype.itemsize
            self.refuse_if(estimate > self.most_bytes, Code.BAD_SIZE)
        self.set_number(f"{kind}_bytes", index, size)
        for i, axis in enumerate(shape if kind == "output" else (), index * most_axes(self.assembly)):
            self.set_number("output_shapes", i, axis)

    def need_arena(self, size: Vec) -> None:
        self.refuse_if((size < 0) | (size > self.most_bytes), Code.BAD_SIZE)
        self.set_number("arena_needed", 0, size)

    def prepared(self, prepare: str) -> Pointer:
        """The entry's words, with the sizes and the number of threads."""
        words = stack_array(self, I64, self.word_count)
        code = self.call(prepare, self.parameters[0], words.address, result=I32)
        with self.when(code.differs(0)):
            self.leave(code)
        return words

    def enter(self, words: Pointer) -> Vec:
        """Calls the entry, and returns from here if the model failed."""
        status = self.call(self.assembly.entry, words.address, result=I64)
        with self.when(status >= Status.FIRST_FAILURE):
            self.leave((status + (Code.BAD_INPUT - Status.FIRST_FAILURE)).to(I32))
        return status


def _prepare(f: _Wrapper) -> Function:
    """Checks the CPU and the sizes, and fills in all that follows from them."""
    module, words = f.module, Pointer(f.parameters[1], I64)
    f.refuse_if(f.pure(f"icmp eq {f.parameters[0].typed}, null", BOOL, 1, f.parameters[0]), Code.BAD_POINTER)
    if module.target.machine != module.baseline.machine:
        with f.when(f.number("private_checked").equals(0)):  # asking takes microseconds in a virtual machine
            present = module.target.machine.is_present(f, lambda x: f.call(module.add_instructions(x), result=I64))
            f.refuse_if(~present, Code.WRONG_CPU)
            f.set_number("private_checked", 0, f.index(1))
    for i in f.range(f.word_count):
        words[i] = 0
    for i, symbol in enumerate(f.assembly.sizes):
        words[f.sizes_at + i] = f.values[symbol] = size = f.number("sizes", i)
        f.refuse_if((size < int(symbol.low)) | (size > int(symbol.high)), Code.BAD_SIZE)

    def axis(dim: Dim) -> Vec:
        return f.index(dims.maximum(dim, 0))  # a negative one fails a guard later

    for i, value in enumerate(f.graph.parameters):
        f.describe("input", i, value.dtype, list(map(axis, value.shape)))
    for i, (value, late) in enumerate(zip(f.graph.results, f.assembly.late, strict=True)):
        if not late:
            f.describe("output", i, value.dtype, list(map(axis, value.shape)))
            continue
        f.set_number("output_bytes", i, f.index(0))
        for at, dim in enumerate(value.shape, i * most_axes(f.assembly)):
            f.set_number("output_shapes", at, axis(dim) if dims.symbols(dim) <= f.values.keys() else f.index(-1))
    threads = f.index(1)
    if f.target.machine.threaded:
        threads = f.either(
            f.number("pool").differs(0),
            lambda: f.aligned("pool", POOL_ALIGNMENT).cast(I64)[PoolWord.THREADS].maximum(1),
            lambda: f.index(1),
        )
    words[Call.THREADS] = threads
    f.need_arena(planned_arena(f, f.assembly, threads))
    f.leave(f.constant(Code.OK, I32))
    return f


def _plan(f: _Wrapper, prepare: str, weights: str) -> Function:
    words = f.prepared(prepare)
    f.point_at_tables(words, weights)
    words[Call.STATUS] = Status.CANCELLED  # so the entry checks its guards, and touches no tensor
    f.enter(words)
    f.leave(f.constant(Code.OK, I32))
    return f


def _run(f: _Wrapper, prepare: str, weights: str, pool_prefix: str | None) -> Function:
    words, graph = f.prepared(prepare), f.graph
    pointers = words.cast(ADDRESS)

    def take(word: int, name: str, index: int, size: Vec, alignment: int) -> None:
        address = f.number(name, index)
        f.refuse_if((size > 0) & (address.equals(0) | (address & alignment - 1).differs(0)), Code.BAD_POINTER)
        pointers[word] = f.pointer(name, index).load()

    for i, value in enumerate(graph.parameters):
        take(Call.TENSORS + i, "inputs", i, f.number("input_bytes", i), value.dtype.alignment)
    for i, value in enumerate(graph.results):
        take(f.outputs_at + i, "outputs", i, f.number("output_bytes", i), value.dtype.alignment)
    take(Call.STATE, "state", 0, f.index(state_bytes(f.assembly)), 8)
    f.point_at_tables(words, weights)
    capacity = f.number("arena_bytes")
    f.refuse_if(capacity < f.number("arena_needed"), Code.ARENA_SHORT)
    f.refuse_if((capacity > 0) & f.number("arena").equals(0), Code.BAD_POINTER)
    pointers[Call.ARENA] = f.aligned("arena", ALIGNMENT).address
    words[Call.CAPACITY] = (capacity.minimum(f.most_bytes) - SLACK).maximum(0)
    if pool_prefix:
        pointers[Call.POOL] = f.aligned("pool", POOL_ALIGNMENT).address
        pointers[Call.PARALLEL] = f.address_of(f"{pool_prefix}parallel")

    with f.when(f.enter(words).equals(Status.ARENA_SHORT)):
        f.need_arena(words[Call.NEEDED] + SLACK)
        f.leave(f.constant(Code.ARENA_SHORT, I32))
    at = f.shapes_at
    for i, value in enumerate(graph.results):
        if f.assembly.late[i]:
            f.pointer("outputs", i).store(pointers[f.outputs_at + i])
            f.describe("output", i, value.dtype, [words[at + axis] for axis in range(value.rank)])
            at += value.rank
    f.leave(f.constant(Code.OK, I32))
    return f


def _reset(assembly: Assembly, module: LibraryModule) -> Function:
    """Byte by byte, so that it asks nothing of the state's address."""
    f = Function(module.baseline, [ADDRESS, I64])
    state, seed = Pointer(f.parameters[0], U8), f.parameters[1] ^ SEED_MASK
    for i in f.range(state_bytes(assembly)):
        state[i] = 0
    for entry, offset in zip(assembly.state, state_offsets(assembly), strict=False):
        if entry.initial is None:
            for i in f.range(8):
                state[offset + i] = (seed >> 8 * i).to(U8)
        elif (initial := np.ravel(entry.initial).view(U8)).any():
            stored = Pointer(f.address_of(module.add_data(initial, "initial", 1)), U8)
            for i in f.range(initial.size):
                state[offset + i] = stored[i]
    return f


def _without_details(message: str) -> str:
    """A constant text cannot hold the numbers of one run."""
    return re.sub(r"\{\{|\}\}|\{\}", lambda match: "?" if match[0] == "{}" else match[0][0], message)


def _message(assembly: Assembly, module: LibraryModule) -> Function:
    """The texts follow each other, in the order of their codes. No table of addresses needs relocating."""
    unknown = "there is no such status"
    texts = [MESSAGES.get(code, unknown) for code in range(Code.BAD_INPUT)]
    texts += [f"{failure.source}: {_without_details(failure.message)}" for failure in assembly.failures]
    encoded = {text: text.replace("\0", "\\0").encode(errors="backslashreplace") + b"\0" for text in [unknown, *texts]}
    starts = dict(zip(encoded, np.cumsum([0, *map(len, encoded.values())]), strict=False))
    table = np.array([starts[text] for text in [*texts, unknown]], "<i4")
    data = np.frombuffer(b"".join([table.tobytes(), *encoded.values()]), U8)

    f = Function(module.baseline, [I32], ADDRESS)
    stored = f.address_of(module.add_data(data, "messages", 4))
    start = Pointer(stored, I32)[f.bind(f.parameters[0].bitcast(U32).minimum(len(texts)))]
    f.leave(Pointer(stored, U8, table.nbytes + f.bind(start)).address)
    return f
