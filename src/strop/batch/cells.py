"""Reads the cells of an Arrow column as arrays, or as the content of files."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from strop.batch.chunks import Cell
from strop.batch.files import content_of
from strop.errors import InputError
from strop.ir.types import Array, show_shape

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType
_BINARY = pa.binary(), pa.large_binary(), pa.binary_view()


def holds_tensors(type_: pa.DataType) -> bool:
    """Whether a cell is more than one number or text."""
    type_ = getattr(type_, "storage_type", type_)
    return isinstance(type_, (*_LISTS, pa.StructType, pa.FixedSizeBinaryType)) or type_ in _BINARY


def cells(column: pa.Array, field: pa.Field, folder: Path) -> list[Cell]:
    """Paths in the column are relative to `folder`."""
    layout = _layout(field)
    column = getattr(column, "storage", column)
    try:
        return _all(column, layout, folder)
    except InputError:
        return [_one(column.slice(row, 1), layout, folder, field.name) for row in range(len(column))]


def _one(cell: pa.Array, layout: dict[str, Any], folder: Path, name: str) -> Cell:
    try:
        return _all(cell, layout, folder)[0]
    except InputError as error:
        return InputError(f"column {name!r}: {error}")


def _layout(field: pa.Field) -> dict[str, Any]:
    """The shape and permutation of a tensor type: Arrow's, or Ray's, whether or not Ray has registered it."""
    if isinstance(field.type, pa.FixedShapeTensorType):
        return {"shape": field.type.shape, "permutation": field.type.permutation}
    if isinstance(field.type, pa.ExtensionType):
        text = field.type.__arrow_ext_serialize__()
    else:
        text = (field.metadata or {}).get(b"ARROW:extension:metadata", b"")
    try:
        layout = json.loads(text)
    except ValueError:
        return {}
    if isinstance(layout, list) and all(isinstance(size, int) for size in layout):
        return {"shape": layout}
    return layout if isinstance(layout, dict) else {}


def _all(column: pa.Array, layout: dict[str, Any], folder: Path) -> list[Cell]:
    """Every cell, if they are all sound and of one shape."""
    if column.null_count:
        raise InputError("it is null")
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in _BINARY or pa.types.is_fixed_size_binary(column.type):
        return list(column.to_pylist())
    if not pa.types.is_struct(column.type):
        array = _dense(column)
        return [_shaped(array[row, ...], layout.get("shape"), layout) for row in range(len(array))]
    parts = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
    if {"data", "shape"} <= parts.keys():  # a tensor of varying shape
        pairs = zip(_dense(parts["data"]), _dense(parts["shape"]).tolist(), strict=True)
        return [_shaped(data, shape, layout) for data, shape in pairs]
    if parts.keys() & {"bytes", "path"}:  # Hugging Face's pictures and sounds
        return [_file(cell.get("bytes"), cell.get("path"), folder) for cell in column.to_pylist()]
    raise InputError(f"its type {column.type} is neither a tensor nor a file")


def _file(content: object, path: object, folder: Path) -> bytes:
    if isinstance(content, bytes):
        return content
    if isinstance(path, str):
        return content_of(folder / path)
    raise InputError("it has neither bytes nor a path")


def _dense(column: pa.Array) -> Array:
    shape = [len(column)]
    while isinstance(column.type, _LISTS) and not column.null_count:
        lengths = pc.list_value_length(column).unique().to_pylist() or [0]
        if len(lengths) > 1:
            raise InputError("its lists differ in length")
        shape += lengths
        column = column.flatten()
    if column.null_count:
        raise InputError("it holds a null")
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    array: Array = column.to_numpy(zero_copy_only=False)
    return array.reshape(shape)


def _shaped(array: Array, shape: list[int] | None, layout: dict[str, Any]) -> Array:
    try:
        array = array if shape is None else array.reshape(shape)
        return np.transpose(array, layout["permutation"]) if layout.get("permutation") else array
    except (ValueError, TypeError):
        raise InputError(f"its {array.size} values do not make a tensor of {show_shape(shape or ())}") from None
