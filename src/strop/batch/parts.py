"""One Parquet file of results: writing it, and bringing an earlier one to the job's present columns."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from strop.batch.chunks import SOURCE
from strop.batch.schemas import partition_column, storable
from strop.batch.tables import open_parquet
from strop.files.writing import replacing

KEY = b"strop.batch"


def write_part(path: Path, table: pa.Table, record: Mapping[str, Any]) -> None:
    """Categories are stored with their dictionary, which keeps their order, and those that no row has."""
    categories = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
    for name in categories:
        table = table.set_column(table.schema.get_field_index(name), name, table[name].unify_dictionaries())
    with replacing(path) as file, pq.ParquetWriter(file, table.schema, use_dictionary=[SOURCE, *categories]) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({KEY: json.dumps(record)})


def can_migrate(stored: pa.Schema, wanted: pa.Schema, partitions: Mapping[str, str]) -> bool:
    """Whether the two differ only in partition columns, which follow from `source`, and in what `storable` changes."""
    before = [(field.name, storable(field.type)) for field in stored if field.name not in partitions]
    return before == [(field.name, field.type) for field in wanted if field.name not in partitions]


def migrate(path: Path, schema: pa.Schema, partitions: Mapping[str, str], record: Mapping[str, Any]) -> None:
    """Rewrites a part with this schema. Readers need all the parts of a folder to have the same."""
    with open_parquet(path) as file:
        leaves = [file.schema.column(i).path for i in range(len(file.schema))]
        stored = file.schema_arrow
    # Asking for dictionaries reads them with 32-bit indices, even where they overflow the index that the part states.
    widened = [field.name for field in stored if not field.type.equals(storable(field.type))]
    dictionaries = [leaf for leaf in leaves if any(f"{leaf}.".startswith(f"{name}.") for name in widened)]
    with open_parquet(path, read_dictionary=dictionaries) as file:
        table = file.read(use_threads=False)
        sources = table[SOURCE].combine_chunks()
        columns = [
            partition_column(sources, partitions[field.name], field.type)
            if field.name in partitions
            else table[field.name].cast(field.type)
            for field in schema
        ]
    write_part(path, pa.table(columns, schema=schema), record)
