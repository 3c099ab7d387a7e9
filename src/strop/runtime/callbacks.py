"""The Python side of one run that holds Python objects, or calls Python functions."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from strop.errors import InputError
from strop.ir.types import I64, OBJECT, Array, TensorType
from strop.runtime.memory import address_of, copied_from
from strop.runtime.program import Program, PythonCall

CallPython: TypeAlias = Callable[[PythonCall, Sequence[Array]], tuple[Array, ...]]


class PythonContext:
    """Generated code moves the numbers of objects, and never the objects themselves."""

    def __init__(self, program: Program, constants: Array, call_python: CallPython) -> None:
        self._calls, self._call_python = program.callbacks, call_python
        # The program's own objects come first. They may be many, so a run does not copy them.
        self._constants, self._others, self._count = constants, constants[:0], 0
        self._latest: dict[int, list[Array]] = {}  # generated code reads these in place

    def to_handles(self, array: Array) -> Array:
        if array.dtype != OBJECT:
            return array
        start, self._count = self._count, self._count + array.size
        if self._count > self._others.size:
            self._others = np.concatenate([self._others[:start], array.ravel(), np.empty(start, OBJECT)])
        else:
            self._others[start : self._count] = array.ravel()
        first = self._constants.size + start
        return np.arange(first, first + array.size, dtype=I64).reshape(array.shape)

    def from_handles(self, array: Array, type_: TensorType) -> Array:
        if type_.dtype != OBJECT:
            return array
        handles, known = array.ravel(), self._constants.size
        if not (self._count and known):
            return (self._constants if known else self._others).take(handles).reshape(array.shape)
        constants, others = self._constants.take(handles, mode="clip"), self._others.take(handles - known, mode="clip")
        return np.where(handles < known, constants, others).reshape(array.shape)

    def handle_call(self, words: Any) -> None:
        """The words hold the call's number, each input's address and shape, and room for the same of each result."""
        call = self._calls[number := words[0]]
        self._latest[number] = results = self._results(call, words)
        at = 1 + sum(1 + type_.rank for type_ in call.inputs)
        for i, word in enumerate((word for array in results for word in (address_of(array), *array.shape)), at):
            words[i] = word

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
