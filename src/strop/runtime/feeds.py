"""Checks a caller's arrays against a model's inputs, the same way for every back end."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.ir.boxes import boxed
from strop.ir.types import OBJECT, Array, TensorType, is_float

NO_MEMORY = "there is not enough memory for these inputs"


def in_order(feeds: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    if type(feeds) is not dict and not hasattr(feeds, "keys"):
        raise InputError(f"inputs are given as a dict from names to arrays, got {type(feeds).__name__}")
    if len(feeds) == len(names):
        try:
            return [*map(feeds.__getitem__, names)]
        except KeyError:
            pass
    missing, problems = [repr(name) for name in names if name not in feeds], []
    if missing:
        problems.append(f"inputs {', '.join(missing)} are missing" if missing[1:] else f"input {missing[0]} is missing")
    problems += [f"there is no input {name!r}" for name in feeds if name not in names]
    if missing:
        raise InputError("; ".join(problems))
    raise InputError(f"{'; '.join(problems)}. The model takes: {', '.join(map(repr, names)) or 'nothing'}")


def as_input(name: str, type_: TensorType, given: Any) -> Array:
    """A plain, contiguous array. Python numbers and lists take the input's type; arrays must already have it."""
    if type_.dtype == OBJECT:
        if not type_.shape and not (isinstance(given, np.ndarray) and given.shape == () and given.dtype.kind in "OU"):
            return boxed(given)
        if (array := as_array(name, given)).size and array.dtype.kind not in "OSUT":
            raise InputError(f"input {name!r} must hold strings, got {array.dtype.name}")
        return array.astype(OBJECT, copy=False)
    if type(given) is np.ndarray and given.dtype == type_.dtype and given.flags.c_contiguous and given.flags.aligned:
        return given
    array = as_array(name, given)
    if (
        isinstance(given, list | tuple | int | float)
        and not isinstance(given, np.generic)
        and array.dtype.kind in "biuf"
    ):
        with np.errstate(all="ignore"):
            converted = array.astype(type_.dtype)
        if is_float(type_.dtype) or np.array_equal(converted, array):
            array = converted
    if array.dtype.name != type_.dtype.name:
        hint = " (it is quantized: the `quantize` method of its spec converts real numbers)" * bool(type_.quantization)
        raise InputError(f"input {name!r} must be {type_.dtype.name}, got {array.dtype.name}{hint}")
    return np.require(array, type_.dtype, ["C", "A", "E"])


def as_array(name: str, given: Any) -> Array:
    """A view, where `given` allows one."""
    try:
        if hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray):
            from strop.runtime.dlpack import view_of

            return view_of(name, given)
        return np.asarray(given)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"input {name!r} is not an array that NumPy can read: {error}") from None
