"""How a model's inputs and outputs are described to its user."""

from __future__ import annotations

from dataclasses import dataclass

import numpy.typing as npt

from strop.errors import InputError
from strop.ir.dims import Dim, length
from strop.ir.types import Array, DType, Quantization, TensorType, show_shape

_LONGEST_SHOWN = 12  # symbols, quotients, minima and maxima


def _shown(dim: Dim, name: str) -> int | str:
    if isinstance(dim, int):
        return dim
    return str(dim) if length(dim) <= _LONGEST_SHOWN else name


@dataclass(frozen=True)
class Spec:
    """An input or an output. A dimension that varies is a string: its name, or a short formula over such names.

    `shape` is None only for an output whose rank an input decides.
    """

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None
    quantization: Quantization | None = None

    @staticmethod
    def of(name: str, type_: TensorType) -> Spec:
        shape = tuple(_shown(dim, f"{name}.{axis}") for axis, dim in enumerate(type_.shape))
        return Spec(name, type_.dtype, shape, type_.quantization)

    def quantize(self, real: npt.ArrayLike) -> Array:
        """The integers that stand for these real numbers."""
        return self._quantization().quantize(real, self.dtype)

    def dequantize(self, stored: npt.ArrayLike) -> Array:
        """The real numbers that these integers stand for."""
        return self._quantization().dequantize(stored)

    def _quantization(self) -> Quantization:
        if self.quantization is None:
            raise InputError(f"{self.name!r} is not quantized")
        return self.quantization

    def __repr__(self) -> str:
        shape = "[...]" if self.shape is None else show_shape(self.shape)
        return f"{self.name}: {self.dtype.name}{shape}" + (f" ({self.quantization})" if self.quantization else "")
