"""The columns that are carried from Parquet inputs into the results: their types, and those of Hive's partitions."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

import pyarrow as pa

from strop.errors import InputError

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_WITHOUT_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}  # Arrow cannot take rows of a view


def storable(type_: pa.DataType) -> pa.DataType:
    """The type that holds the values of many files' columns of this type, and that any reader can read back.

    A part joins the categories of many files, so they may outnumber a narrow index. Extension types go, since most
    exist only once pandas or Ray is imported.
    """
    if isinstance(type_, pa.ExtensionType):
        return storable(type_.storage_type)
    if pa.types.is_dictionary(type_):
        return pa.dictionary(pa.int32(), storable(type_.value_type), type_.ordered)
    if pa.types.is_map(type_):
        return pa.map_(_storable_field(type_.key_field), _storable_field(type_.item_field), type_.keys_sorted)
    if pa.types.is_struct(type_):
        return pa.struct(map(_storable_field, type_))
    if pa.types.is_list(type_):
        return pa.list_(_storable_field(type_.value_field))
    if pa.types.is_large_list(type_):
        return pa.large_list(_storable_field(type_.value_field))
    if pa.types.is_fixed_size_list(type_):
        return pa.list_(_storable_field(type_.value_field), type_.list_size)
    return next((plain for view, plain in _WITHOUT_VIEWS.items() if type_ == view), type_)


def _storable_field(field: pa.Field) -> pa.Field:
    return field.with_type(storable(field.type))


def common_type(column: str, types: list[pa.DataType]) -> pa.DataType:
    """For a column that has these types in different files."""
    if not all(pa.types.is_dictionary(x) or pa.types.is_null(x) for x in types):
        types = [x.value_type if pa.types.is_dictionary(x) else x for x in types]
    try:
        return pa.unify_schemas([pa.schema([(column, x)]) for x in types], promote_options="permissive").types[0]
    except pa.ArrowException:
        raise InputError(
            f"the column {column!r} is {' and '.join(map(str, types))} in different files: name the others with --keep"
        ) from None


def partition_values(source: str) -> dict[str, str | None]:
    """The columns that a file has by its folders: "year=2024/city=New%20York/0.parquet" has two."""
    pairs = (folder.split("=", 1) for folder in source.split("/")[:-1] if "=" in folder[1:])
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def partition_types(sources: Iterable[str]) -> dict[str, pa.DataType]:
    """As Arrow infers them: int32 if that holds every value, and text otherwise."""
    numeric: dict[str, bool] = {}
    for source in sources:
        for key, value in partition_values(source).items():
            numeric[key] = numeric.get(key, True) and (value is None or _is_int32(value))
    return {key: pa.int32() if is_numeric else pa.string() for key, is_numeric in numeric.items()}


def _is_int32(text: str) -> bool:
    return bool(re.fullmatch("-?[0-9]{1,10}", text)) and -(2**31) <= int(text) < 2**31


def partition_column(sources: pa.Array, key: str, type_: pa.DataType) -> pa.Array:
    """A partition's value for each of these rows' sources."""
    distinct = sources.dictionary_encode()
    values = [partition_values(source).get(key) for source in distinct.dictionary.to_pylist()]
    return pa.array(values, pa.string()).cast(type_).take(distinct.indices)
