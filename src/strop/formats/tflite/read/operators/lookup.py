"""Embeddings, and hash tables that are filled once."""

from typing import Any

from strop.builder import GraphBuilder
from strop.builder.quantized import signed
from strop.builder.selection import find
from strop.errors import ModelError, UnsupportedError
from strop.formats.tflite.read.operators.layers import plain
from strop.formats.tflite.read.registry import Handle, Node, lowers
from strop.ir.graph import Value
from strop.ir.types import F32, I64, OBJECT, U8, is_float
from strop.ops.selection import search_sorted


@lowers("EMBEDDING_LOOKUP", moves=True)
def _embedding_lookup(b: GraphBuilder, n: Node) -> Value:
    if is_float(n.output.dtype):
        return b.cast(b.dequantize(b.gather(signed(b, n[1]), n[0])), n.output.dtype)
    return b.gather(n[1], n[0])


@lowers("EMBEDDING_LOOKUP_SPARSE")
def _embedding_lookup_sparse(b: GraphBuilder, n: Node) -> Value:
    """The ids and weights are the entries of a sparse tensor, whose last axis is combined."""
    places, shape = n.ranked(1, 2)[:, :-1], n.dims(2)[:-1]
    rows = b.gather(n[4], n.ranked(0, 1))
    weights = b.along(n[3], 0, rows.rank)

    def summed(x: Value) -> Value:
        return b.scatter_nd(b.full([*shape, *x.shape[1:]], 0, F32), places, x, combine="add")

    total, power = summed(rows * weights), n.choice("combiner", {0: 0, 1: 1, 2: 2})
    if not power:
        return total
    divisor = summed(weights) if power == 1 else b.map("sqrt", summed(weights * weights))
    return total / b.where(summed(b.full(weights.shape, 1, F32)) > 0, divisor, 1)


def _found(b: GraphBuilder, keys: Value, values: Value, queries: Value, missing: Value) -> tuple[Value, Value]:
    """Each query's row of the values, and whether it has one. Keys that are no constants must be sorted."""
    if keys.data is None:
        place = search_sorted(b, keys, queries) - 1
        place = b.where(b.map("equal", b.gather(keys, place), queries), place, -1)
    else:
        place = find(b, queries, keys.data)
    return b.gather(b.concat([values, b.expand(missing, [1, *values.shape[1:]])]), place), place >= 0


@lowers("HASHTABLE_LOOKUP", moves=True)
def _hashtable_lookup(b: GraphBuilder, n: Node) -> list[Value]:
    values = plain(b, n[2])
    missing = b.constant("" if values.dtype == OBJECT else 0, values.dtype)
    rows, hits = _found(b, n.ranked(1, 1), values, n[0], missing)
    return [rows, b.cast(hits, U8)]


@lowers("HASHTABLE")
def _hashtable(b: GraphBuilder, n: Node) -> Handle:
    return Handle(f"table {n.options['tableId']}")


@lowers("HASHTABLE_IMPORT")
def _hashtable_import(b: GraphBuilder, n: Node) -> list[Value]:
    """Only a table's first import counts, and of equal keys the first."""
    if n[1].data is None or n[2].data is None:
        raise UnsupportedError("a hash table must be filled from constants")
    if n[1].shape != n[2].shape:
        raise ModelError(f"the keys {n[1].type} do not suit the values {n[2].type}")
    n.translation.tables.setdefault(n.item(0, Handle).name, (n[1], n[2]))
    return []


def _entries(b: GraphBuilder, n: Node) -> dict[Any, Any]:
    if (table := n.translation.tables.get(n.item(0, Handle).name)) is None:
        raise ModelError("the hash table is used before it is filled")
    keys, values = (b.array(x).ravel().tolist()[::-1] for x in table)
    return dict(zip(keys, values, strict=True))


@lowers("HASHTABLE_SIZE")
def _hashtable_size(b: GraphBuilder, n: Node) -> Value:
    return b.constant([len(_entries(b, n))], I64)


@lowers("HASHTABLE_FIND")
def _hashtable_find(b: GraphBuilder, n: Node) -> Value:
    entries, queries, missing = _entries(b, n), n[1], b.reshape(n[2], ())
    if queries.dtype != n.translation.tables[n.item(0, Handle).name][0].dtype:
        raise ModelError(f"the table has no keys of type {queries.dtype.name}")
    if not entries:
        return b.expand(missing, queries.shape)
    keys, values = b.constant(list(entries), queries.dtype), b.constant(list(entries.values()), missing.dtype)
    return _found(b, keys, values, queries, missing)[0]
