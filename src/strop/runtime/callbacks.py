"""The Python side of one run that holds Python objects, or calls Python functions."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from strop.errors import InputError
from strop.ir.types import I64, OBJECT, Array, TensorType
from strop.runtime.memory import address_of, copied_from
from strop.runtime.program import Program, PythonCall

CallPython: TypeAlias = Callable[[PythonCall, Sequence[Array]], tuple[Array, ...]]

_MOST_RECORDED = 1 << 28  # bytes, or an endless loop would fill the memory
_RECORD_OVERHEAD = 256  # bytes


class PythonContext:
    """Generated code moves indices into `objects`, and never the objects themselves.

    A run starts again if its arena was short. A user's function may have effects, so its answers are then replayed.
    """

    def __init__(self, program: Program, call_python: CallPython) -> None:
        self._calls, self._call_python = program.callbacks, call_python
        self._objects = list(program.objects)
        self._latest: dict[int, list[Array]] = {}  # generated code reads these in place
        self._record: list[tuple[int, list[Array]]] = []
        self._played, self._room = 0, _MOST_RECORDED

    def rewind(self) -> None:
        self._played = 0

    def to_handles(self, array: Array) -> Array:
        if array.dtype != OBJECT:
            return array
        self._objects += list(array.flat)
        return np.arange(len(self._objects) - array.size, len(self._objects), dtype=I64).reshape(array.shape)

    def from_handles(self, array: Array, type_: TensorType) -> Array:
        if type_.dtype != OBJECT:
            return array
        return np.fromiter((self._objects[i] for i in array.flat), OBJECT, array.size).reshape(array.shape)

    def handle_call(self, words: Any) -> None:
        """The words hold the call's number, each input's address and shape, and room for the same of each result."""
        call = self._calls[number := words[0]]
        self._latest[number] = results = self._once(number, words) if call.is_users else self._results(call, words)
        at = 1 + sum(1 + type_.rank for type_ in call.inputs)
        for i, word in enumerate((word for array in results for word in (address_of(array), *array.shape)), at):
            words[i] = word

    def _once(self, number: int, words: Any) -> list[Array]:
        if self._played == len(self._record) or self._record[self._played][0] != number:
            results = self._results(self._calls[number], words)
            self._room -= sum(array.nbytes + _RECORD_OVERHEAD for array in results)
            if self._room < 0:
                return results
            self._record[self._played :] = [(number, results)]
        self._played += 1
        return [array.copy() for array in self._record[self._played - 1][1]]  # a kernel may work in place

    def _results(self, call: PythonCall, words: Any) -> list[Array]:
        inputs, at = [], 1
        for type_ in call.inputs:
            shape, dtype = tuple(words[at + 1 : at + 1 + type_.rank]), I64 if type_.dtype == OBJECT else type_.dtype
            inputs.append(self.from_handles(copied_from(words[at], dtype, shape), type_))
            at += 1 + type_.rank
        try:
            results = self._call_python(call, inputs)
        except InputError as error:
            raise InputError(f"{call.source}: {error}") from None
        return [np.array(self.to_handles(result), order="C") for result in results]
