"""The memory that a shader uses: buffers of the device, and arrays of a workgroup or of one thread."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from strop.backends.gpu.codegen.function import Function
from strop.backends.gpu.codegen.scalars import Scalar, type_text
from strop.ir.dims import Dim
from strop.ir.types import BOOL, U32, DType

QUAD = 4  # words in the widest load or store


def remainder(dim: Dim, divisor: int) -> int | None:
    """dim % divisor, if that is the same for all values of its symbols."""
    if isinstance(dim, int):
        return dim % divisor
    return None if any(factor % divisor for factor in dim.terms.values()) else dim.constant % divisor


def is_run(offsets: Sequence[Dim]) -> bool:
    """Whether these are four neighbours, from a multiple of four on."""
    return len(offsets) == QUAD and remainder(offsets[0], QUAD) == 0 and list(offsets) == run_from(offsets[0])


def run_from(first: Dim, count: int = QUAD) -> list[Dim]:
    return [first + i for i in range(count)]


class Binding:
    """A buffer of words. It can have only one type in a shader, so that is chosen once all its uses are known."""

    def __init__(self, f: Function, name: str) -> None:
        self._f, self._name, self._uses = f, name, set[str]()

    @property
    def is_written(self) -> bool:
        return any(not use.startswith("load") for use in self._uses)

    def _access(self, use: str, *arguments: str) -> str:
        self._uses.add(use)
        return f"{use}_{self._name}({', '.join(arguments)})"

    def load(self, word: Dim, mask: Scalar | None = None) -> Scalar:
        """Where `mask` is false, it gives some other word of the buffer."""
        f, lane = self._f, None if isinstance(word, int) else remainder(word, QUAD)
        index = f.index(word if lane is None else (word - lane) // QUAD)
        index = index if mask is None else mask.select(index, 0)
        if lane is None:
            return f.pure(self._access("load", index.ref), U32)
        return Scalar(f, f"{f.pure(self._access('load4', index.ref), U32).ref}.{'xyzw'[lane]}", U32)

    def store(self, first: Dim, words: Sequence[Scalar]) -> None:
        f = self._f
        if is_run(run_from(first, len(words))):
            vector = f"vec4({', '.join(word.ref for word in words)})"
            f.statement(self._access("store4", f.index(first // QUAD).ref, vector) + ";")
            return
        for i, word in enumerate(words):
            f.statement(self._access("store", f.index(first + i).ref, word.ref) + ";")

    def store_bits(self, word: Dim, mask: Scalar, bits: Scalar) -> None:
        """Other threads may be writing the rest of the word."""
        self._f.statement(self._access("merge", self._f.index(word).ref, mask.ref, bits.ref) + ";")

    def exchange(self, word: int, value: Scalar) -> Scalar:
        return self._f.emit(self._access("exchange", self._f.index(word).ref, value.ref), U32)

    def declarations(self, number: int) -> Iterator[str]:
        name, uses = self._name, self._uses
        if not uses.isdisjoint(["merge", "exchange"]):
            element, load, store = "atomic<u32>", f"atomicLoad(&{name}[i])", f"atomicStore(&{name}[i], x)"
        elif "store" in uses or uses.isdisjoint(["load4", "store4"]):
            element, load, store = "u32", f"{name}[i]", f"{name}[i] = x"
        else:
            element, load, store = "vec4<u32>", f"{name}[i >> 2u][i & 3]", ""
        loads = ", ".join(f"load_{name}(4 * i + {i})" for i in range(QUAD))
        stores = " ".join(f"store_{name}(4 * i + {i}, x[{i}]);" for i in range(QUAD))
        in_words = bool(store)
        functions = {
            "load": f"(i: i32) -> u32 {{ return {load}; }}",
            "store": f"(i: i32, x: u32) {{ {store}; }}",
            "load4": f"(i: i32) -> vec4<u32> {{ return {f'vec4({loads})' if in_words else f'{name}[i]'}; }}",
            "store4": f"(i: i32, x: vec4<u32>) {{ {stores if in_words else f'{name}[i] = x;'} }}",
            "merge": f"(i: i32, mask: u32, x: u32) {{ atomicAnd(&{name}[i], ~mask); atomicOr(&{name}[i], x); }}",
            "exchange": f"(i: i32, x: u32) -> u32 {{ return atomicExchange(&{name}[i], x); }}",
        }
        access = "read_write" if self.is_written else "read"
        yield f"@group(0) @binding({number}) var<storage, {access}> {name}: array<{element}>;"
        for use, text in functions.items():
            if use in uses or (in_words and f"{use}4" in uses):
                yield f"fn {use}_{name}{text}"


@dataclass(frozen=True)
class Tensor:
    """Elements in a binding, from word `start` on. With `halved`, float32 is kept there as float16."""

    f: Function
    binding: Binding
    dtype: DType
    start: Dim = 0
    halved: bool = False

    @property
    def _bytes(self) -> int:
        return 2 if self.halved else self.dtype.itemsize

    def word(self, offset: Dim, mask: Scalar | None = None) -> Scalar:
        """The word that holds an element, or its lower half."""
        return self.binding.load(self.start + offset * self._bytes // 4, mask)

    def load(self, offset: Dim, mask: Scalar | None = None) -> Scalar:
        word, dtype = self.word(offset, mask), self.dtype
        if self._bytes == 8:
            return word.with_upper_word(self.binding.load(self.start + 2 * offset + 1, mask), dtype)
        if self._bytes == 4:
            return word.bitcast(dtype)
        lane = offset % (4 // self._bytes)
        if self.halved:
            return word.half(lane if isinstance(lane, int) else self.f.index(lane))
        bits = (word if lane == 0 else word >> self._shift(offset)).to(np.dtype(f"u{self._bytes}"))
        return bits.to(BOOL) if dtype == BOOL else bits.bitcast(dtype)

    def _shift(self, offset: Dim) -> Scalar | int:
        shift = offset % (4 // self._bytes) * 8 * self._bytes
        return shift if isinstance(shift, int) else self.f.index(shift).bitcast(U32)

    def bits(self, value: Scalar) -> Scalar:
        """Of an element that is narrower than a word."""
        if self.halved:
            return value.as_half()
        return (value if value.dtype == BOOL else value.bitcast(np.dtype(f"u{self._bytes}"))).to(U32)

    def store(self, offsets: Sequence[Dim], values: Sequence[Scalar]) -> None:
        """A run of four is stored in whole words."""
        if is_run(offsets) or (len(offsets) == 1 and self._bytes >= 4):
            self.binding.store(self.start + offsets[0] * self._bytes // 4, self._words(values))
        elif len(offsets) > 1:
            for offset, value in zip(offsets, values, strict=True):
                self.store([offset], [value])
        else:
            mask, shift = self.f.constant((1 << 8 * self._bytes) - 1, U32), self._shift(offsets[0])
            word = self.start + offsets[0] * self._bytes // 4
            self.binding.store_bits(word, mask << shift, self.bits(values[0]) << shift)

    def _words(self, values: Sequence[Scalar]) -> list[Scalar]:
        if self._bytes == 8:
            return [word for value in values for word in value.words()]
        if self._bytes == 4:
            return [value.bitcast(U32) for value in values]
        count = 4 // self._bytes
        return [packed([self.bits(x) for x in values[i : i + count]]) for i in range(0, len(values), count)]


def packed(fields: Sequence[Scalar]) -> Scalar:
    """One word, of which each field takes an equal part. The first lies lowest."""
    word = fields[0]
    for i, field in enumerate(fields[1:], 1):
        word = word | field << i * 32 // len(fields)
    return word


class Array:
    """Rows of `lanes` numbers: see `Shader.shared` and `Shader.private`."""

    def __init__(self, f: Function, name: str, dtype: DType, lanes: int) -> None:
        self._f, self._name, self._dtype, self._lanes = f, name, dtype, lanes

    def row(self, index: Dim) -> list[Scalar]:
        row = self._f.emit(f"{self._name}[{self._f.index(index).ref}]", self._dtype)
        if self._lanes == 1:
            return [row]
        return [Scalar(row.f, f"{row.ref}.{lane}", row.dtype) for lane in "xyzw"[: self._lanes]]

    def set_row(self, index: Dim, values: Sequence[Scalar]) -> None:
        row = f"{row_text(self._dtype, self._lanes)}({', '.join(x.ref for x in values)})"
        self._f.statement(f"{self._name}[{self._f.index(index).ref}] = {row};")

    def __getitem__(self, index: Dim) -> Scalar:
        return self.row(index)[0]

    def __setitem__(self, index: Dim, value: Scalar) -> None:
        self.set_row(index, [value])


def row_text(dtype: DType, lanes: int) -> str:
    return type_text(dtype) if lanes == 1 else f"vec{lanes}<{type_text(dtype)}>"
