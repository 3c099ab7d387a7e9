"""A model's variables. Each has memory of its own, so that several programs can share it and it can grow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from strop.ir.types import I64, Array
from strop.runtime.memory import address_of, aligned
from strop.runtime.program import State, VariableWord


class Away(Protocol):
    """A variable's value on another device."""

    def read(self, size: int) -> Array:
        """At most so many of its bytes."""


class Variable:
    """While it is `away`, only its shape is kept here."""

    def __init__(self, value: Array) -> None:
        self.away: Away | None = None
        self.words, self._dtype = np.zeros(VariableWord.SHAPE + value.ndim, I64), value.dtype
        self._memory = aligned(0)
        self.reserve(value.nbytes)
        self.assign(value)

    @property
    def array(self) -> Array:
        """A view, which lasts until the variable grows."""
        self.come_home()
        return self._memory[: self._size].view(self._dtype).reshape(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.words[VariableWord.SHAPE :].tolist())

    @shape.setter
    def shape(self, shape: tuple[int, ...]) -> None:
        self.words[VariableWord.SHAPE :] = shape

    @property
    def _size(self) -> int:
        return math.prod(self.shape) * self._dtype.itemsize

    def come_home(self) -> None:
        if self.away:
            data = self.away.read(self._size)
            if self._size > self._memory.size:
                self.reserve(self._size)
            self._memory[: data.size], self.away = data, None

    def assign(self, value: Array) -> None:
        self.away = None
        if value.nbytes > self._memory.size:
            self.reserve(value.nbytes)
        self.shape = value.shape
        self.array[...] = value

    def lengthen(self, rows: int) -> None:
        """Along its first axis. The new rows hold anything."""
        size = rows * math.prod(self.shape[1:]) * self._dtype.itemsize
        if size > self._memory.size and not self.away:
            self.reserve(size)
        self.words[VariableWord.SHAPE] = rows

    def reserve(self, size: int) -> None:
        """Moves it to more memory. That doubles, so appending costs no more than what is appended."""
        memory = aligned(max(size, 2 * self._memory.size))
        memory[: self._memory.size] = self._memory
        self._memory = memory
        self.words[: VariableWord.SHAPE] = address_of(memory), memory.size

    def suits(self, state: State) -> bool:
        array, wanted = self.array, state.type
        sizes = zip(array.shape, wanted.shape, strict=False)
        same_kind = array.dtype == wanted.dtype and array.ndim == wanted.rank
        return same_kind and all(size == dim or not isinstance(dim, int) for size, dim in sizes)


def _initial(state: State, seed: int | None) -> Array:
    if state.initial is not None:
        return state.initial
    from strop.ir.graph import random_key  # few models need it, and a cached start need not load the graph

    return random_key(seed)


class Variables:
    """Those that one program uses, in its order. They are taken from `shared` by name, or else made and put there."""

    def __init__(self, declared: Sequence[State], shared: dict[str, Variable], seed: int | None) -> None:
        for state in declared:
            if state.name not in shared or not shared[state.name].suits(state):
                shared[state.name] = Variable(_initial(state, seed))
            shared[state.name].come_home()
        self.each = [shared[state.name] for state in declared]
        self._table = np.array(
            [
                address_of(variable.words) if state.grows else variable.words[VariableWord.ADDRESS]
                for state, variable in zip(declared, self.each, strict=True)
            ],
            I64,
        )
        self.address = address_of(self._table)
