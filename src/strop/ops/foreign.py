"""Operators that run in Python: a user's own, and those on strings and sequences."""

import functools
import json
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from strop.errors import InputError, UnsupportedError
from strop.ir.dims import Symbol
from strop.ir.graph import Role
from strop.ir.records import record
from strop.ir.types import Array, TensorType
from strop.ops.base import Op, Rules

# Functions by name. A cached program holds only the name and the attributes.
PYTHON_FUNCTIONS: dict[str, Callable[..., Any]] = {}
# strop's own never change their attributes. Those may hold a whole vocabulary, so they are parsed once.
OWN_FUNCTIONS: set[Callable[..., Any]] = set()
_parsed_once = functools.lru_cache(1024)(json.loads)


@record
class Callback(Op):
    """Calls `PYTHON_FUNCTIONS[function](*inputs, **attributes)`, whose results bind the `sizes` in `types`."""

    function: str
    attributes_json: str
    types: tuple[TensorType, ...]
    sizes: tuple[Symbol, ...]
    role = Role.CONTROL

    @property
    def name(self) -> str:
        return f"Callback[{self.function}]"

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.sizes

    def infer(self, rules: Rules, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.types

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        results = call_python(self.function, self.attributes_json, inputs)
        if len(results) != len(self.types) or not all(map(_fits, results, self.types)):
            got = ", ".join(str(TensorType(x.dtype, x.shape)) for x in results)
            raise InputError(f"{self.function} must return {', '.join(map(str, self.types))}, got {got}")
        return results


def _fits(array: Array, type_: TensorType) -> bool:
    sizes = zip(type_.shape, array.shape, strict=True)
    same_kind = array.dtype == type_.dtype and array.ndim == type_.rank
    return same_kind and all(a == b or not isinstance(a, int) for a, b in sizes)


def call_python(function: str, attributes_json: str, inputs: Sequence[Array]) -> tuple[Array, ...]:
    if function not in PYTHON_FUNCTIONS:
        raise UnsupportedError(f"the operator {function!r} is not registered")
    called = PYTHON_FUNCTIONS[function]
    is_own = isinstance(called, FunctionType) and called in OWN_FUNCTIONS
    results = called(*inputs, **(_parsed_once if is_own else json.loads)(attributes_json))
    return tuple(map(np.asarray, results if isinstance(results, tuple | list) else [results]))
