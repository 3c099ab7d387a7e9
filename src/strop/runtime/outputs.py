"""The caller's own arrays for a run's outputs: `run(feeds, out=...)`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from strop.errors import InputError
from strop.ir.spec import Spec
from strop.ir.types import Array, DType, show_shape

Out: TypeAlias = Mapping[int, Array]  # by the output's position


def by_position(out: Any, outputs: Sequence[Spec]) -> Out:
    if not isinstance(out, Mapping):
        raise InputError(f"out must map the names of outputs to arrays, got {type(out).__name__}")
    positions = {spec.name: i for i, spec in enumerate(outputs)}
    for name, array in out.items():
        if name not in positions:
            raise InputError(f"out names {name!r}, but the model gives: {', '.join(map(repr, positions))}")
        if not isinstance(array, np.ndarray) or not array.flags.writeable:
            raise InputError(f"out[{name!r}] must be a NumPy array that can be written")
        if array.dtype != (dtype := outputs[positions[name]].dtype):
            raise InputError(f"out[{name!r}] must be {dtype}, got {array.dtype}")
    return {positions[name]: array for name, array in out.items()}


def check_shape(name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise InputError(f"out[{name!r}] must have shape {show_shape(shape)}, got {show_shape(array.shape)}")


def is_direct(array: Array, dtype: DType, others: Sequence[Array]) -> bool:
    """Whether kernels can write into the array, while they read and write the others."""
    plain = array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
    return plain and not any(np.may_share_memory(array, other) for other in others)


def fill(out: Out, results: list[Array], outputs: Sequence[Spec]) -> None:
    """Copies the results that were not written in place. Afterwards `results` holds the caller's arrays."""
    for i, array in out.items():
        if results[i] is not array:
            check_shape(outputs[i].name, array, np.shape(results[i]))
            array[...] = results[i]
            results[i] = array
