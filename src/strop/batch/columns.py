"""A model's outputs as columns: numbers and text, in plain lists that every reader of Parquet knows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from strop.errors import InputError
from strop.ir.spec import Spec
from strop.ir.types import F32, I32, I64, OBJECT, DType, category, working_type


@dataclass(frozen=True)
class Column:
    """`axis` is the output's batch axis, which a row's value lacks."""

    spec: Spec
    axis: int | None
    dequantize: bool

    @property
    def _is_json(self) -> bool:
        """A sequence, a map, an optional or a tensor of varying rank has no one type in Parquet."""
        return self.spec.shape is None or (self.spec.dtype == OBJECT and not self.spec.shape)

    @property
    def _is_complex(self) -> bool:
        return category(self.spec.dtype) == "complex"

    @property
    def _dtype(self) -> DType:
        if self.dequantize and self.spec.quantization:
            return F32
        return np.finfo(self.spec.dtype).dtype if self._is_complex else working_type(self.spec.dtype)

    @property
    def _rank(self) -> int:
        return len(self.spec.shape or ()) - (self.axis is not None) + self._is_complex

    @property
    def _element(self) -> pa.DataType:
        return pa.string() if self._dtype == OBJECT else pa.from_numpy_dtype(self._dtype)

    @property
    def type(self) -> pa.DataType:
        if self._is_json:
            return pa.string()
        type_ = self._element
        for _ in range(self._rank):
            type_ = pa.list_(type_)
        return type_

    def split(self, output: Any, count: int) -> list[Any]:
        """The values of the first `count` rows of a run."""
        if self.dequantize and self.spec.quantization:
            output = self.spec.dequantize(output)
        if self._is_json:
            return [json.dumps(output, default=self._for_json)] * count
        if self._is_complex:
            output = np.stack([output.real, output.imag], -1)
        if self._dtype == OBJECT:
            output = np.frompyfunc(self._text, 1, 1)(output)
        output = output.astype(self._dtype, copy=False)
        if self.axis is None:
            return [output] * count
        output = np.moveaxis(output, self.axis, 0)
        return [output[row, ...] for row in range(count)]

    def _for_json(self, value: Any) -> Any:
        return self._text(value) if isinstance(value, bytes) else value.tolist()

    def _text(self, string: str | bytes) -> str:
        """A model's strings may be any bytes, and Parquet's may not."""
        try:
            return (string if isinstance(string, bytes) else str(string).encode()).decode()
        except UnicodeError:
            raise InputError(f"output {self.spec.name!r} holds a string that is not UTF-8") from None

    def joined(self, values: Sequence[Any]) -> pa.Array:
        if self._is_json or not values:
            return pa.array(values, self.type)
        column = pa.array(np.concatenate([value.ravel() for value in values]), self._element)
        shapes = np.array([value.shape for value in values], I64)
        for axis in reversed(range(self._rank)):
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(1))
            column = pa.ListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]).astype(I32), column)
        return column
