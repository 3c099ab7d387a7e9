"""The Python side of one run that holds Python objects, or calls Python functions."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from strop.errors import InputError
from strop.ir.types import I64, OBJECT, Array, TensorType
from strop.runtime.memory import address_of, copied_from
from strop.runtime.program import Call, Program, PythonCall, Status

CallPython: TypeAlias = Callable[[PythonCall, Sequence[Array]], tuple[Array, ...]]

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))


class PythonSide:
    """Generated code moves indices into `objects`, and never the objects themselves."""

    def __init__(self, program: Program, call_python: CallPython, words: Any) -> None:
        self._calls, self._call_python, self._words = program.callbacks, call_python, words
        self._objects = list(program.objects)
        self._results: dict[int, list[Array]] = {}
        self.error: BaseException | None = None
        self._function = _Callback(self._serve)
        words[Call.CALLBACK] = ctypes.cast(self._function, ctypes.c_void_p).value

    def lowered(self, array: Array) -> Array:
        if array.dtype != OBJECT:
            return array
        self._objects += list(array.flat)
        return np.arange(len(self._objects) - array.size, len(self._objects), dtype=I64).reshape(array.shape)

    def raised(self, array: Array, type_: TensorType) -> Array:
        if type_.dtype != OBJECT:
            return array
        return np.fromiter((self._objects[i] for i in array.flat), OBJECT, array.size).reshape(array.shape)

    def _serve(self, number: int, words: Any) -> None:
        call = self._calls[number]
        try:
            self._results[number] = self._answer(call, words)
        except BaseException as error:  # it cannot pass through generated code, so the runner raises it afterwards
            self.error = InputError(f"{call.source}: {error}") if isinstance(error, InputError) else error
            self._words[Call.STATUS] = Status.CANCELLED

    def _answer(self, call: PythonCall, words: Any) -> list[Array]:
        inputs, at = [], 0
        for type_ in call.inputs:
            shape = tuple(words[at + 1 : at + 1 + type_.rank])
            inputs.append(
                self.raised(copied_from(words[at], I64 if type_.dtype == OBJECT else type_.dtype, shape), type_)
            )
            at += 1 + type_.rank
        results = self._call_python(call, inputs)
        kept = [np.array(self.lowered(result), order="C") for result in results]
        for array in kept:
            for word in (address_of(array), *array.shape):
                words[at] = word
                at += 1
        return kept
