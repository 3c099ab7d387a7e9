"""Strings, n-grams and encoded images, all through Python functions."""

from itertools import pairwise
from typing import Any

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.selection import find
from strop.errors import ModelError
from strop.formats.onnx.read.registry import Node, counted, operator
from strop.ir.dims import minimum, product
from strop.ir.graph import Value
from strop.ir.types import BOOL, F32, I64, OBJECT, U8
from strop.ops.objects import compiled_pattern


@operator("StringConcat", python="always")
def string_concat(b: GraphBuilder, node: Node, x: Value, y: Value) -> tuple[Value, ...]:
    return b.callback("string_concat", [x, y], [(OBJECT, b.broadcast_shape(x.shape, y.shape))])


@operator("StringSplit", python="always")
def string_split(b: GraphBuilder, node: Node, x: Value) -> tuple[Value, ...]:
    attributes = {"delimiter": node.get("delimiter") or None, "limit": node.get("maxsplit", -1)}
    return b.callback("string_split", [x], [(OBJECT, [*x.shape, None]), (I64, x.shape)], attributes)


@operator("StringNormalizer", python="always", ranks="1|2")
def string_normalizer(b: GraphBuilder, node: Node, x: Value) -> Value:
    attributes = {
        "stop_words": node.get("stopwords", []),
        "match_case": bool(node.get("is_case_sensitive")),
        "case": node.keyword("case_change_action", "NONE", "LOWER", "UPPER").lower(),
    }
    (words,) = b.callback("string_normalize", [b.squeeze(x, range(x.rank - 1))], [(OBJECT, [None])], attributes)
    return b.along(words, -1, x.rank)


@operator("RegexFullMatch", python="always")
def regex_full_match(b: GraphBuilder, node: Node, x: Value) -> tuple[Value, ...]:
    compiled_pattern(pattern := node.get("pattern", ""))  # so that a bad one is refused now
    return b.callback("string_matches", [x], [(BOOL, x.shape)], {"pattern": pattern})


def _gram_counts(
    b: GraphBuilder, x: Value, columns: dict[tuple[Any, ...], int], width: int, most_skipped: int
) -> Value:
    """How often each n-gram occurs along the last axis, with equal gaps between its items.

    An n-gram is found an item at a time, from the number of its beginning and that of the next item.
    """
    rows, length = product(x.shape[:-1]), x.shape[-1]
    items = {item: number for number, item in enumerate(dict.fromkeys(item for gram in columns for item in gram))}
    keys = np.array(list(items), OBJECT if any(isinstance(item, str) for item in items) else I64)
    numbers = find(b, b.reshape(x if x.dtype == OBJECT else b.cast(x, I64), [rows, length]), keys)
    gaps = b.iota(minimum(most_skipped + 1, length))[:, None] + 1
    found, beginnings = numbers[:, None], {(item,): number for item, number in items.items()}
    counts = b.full([rows * width + 1], 0, F32)  # with a spare place for what is no n-gram
    for size in range(1, max(map(len, columns), default=0) + 1):
        if size > 1:
            longer = list(dict.fromkeys(gram[:size] for gram in columns if len(gram) >= size))
            codes = np.array([beginnings[gram[:-1]] << 32 | items[gram[-1]] for gram in longer], I64)
            ahead = b.map("min", b.iota(length) + gaps * (size - 1), length)
            following = b.cast(b.gather(b.pad(numbers, [0, 0], [0, 1], fill=-1), ahead, 1), I64)
            found = find(b, b.where(following < 0, -1, b.cast(found, I64) * (1 << 32) + following), codes)
            beginnings = {gram: number for number, gram in enumerate(longer)}
        column = b.gather(b.constant([*(columns.get(gram, -1) for gram in beginnings), -1], I64), found)
        places = b.where(column < 0, rows * width, b.positions(found.shape, 0) * width + column)
        counts = b.scatter_nd(counts, places[..., None], b.full(places.shape, 1, F32), combine="add")
    return b.reshape(b.narrow(counts, 0, 0, rows * width), [*x.shape[:-1], width])


@operator("TfIdfVectorizer", python="on strings", ranks="1|2")
def tf_idf(b: GraphBuilder, node: Node, x: Value) -> Value:
    pool, starts, columns = node.get("pool_strings") or node["pool_int64s"], node["ngram_counts"], node["ngram_indexes"]
    if not starts or sorted(ends := [*starts, len(pool)]) != ends:
        raise ModelError(f"ngram_counts {starts} do not divide a pool of {len(pool)}")
    spans = enumerate(pairwise(ends), 1)
    grams = [pool[i : i + n] for n, (start, end) in spans for i in range(start, end, n)]
    wanted = range(node["min_gram_length"], node["max_gram_length"] + 1)
    pairs = zip(grams, counted(columns, len(grams), "ngram_indexes"), strict=True)
    if min(columns, default=0) < 0 or node["max_skip_count"] < 0:
        raise ModelError("ngram_indexes and max_skip_count must not be negative")
    places = {tuple(gram): column for gram, column in pairs if len(gram) in wanted}
    result = _gram_counts(b, x, places, max(columns, default=-1) + 1, node["max_skip_count"])
    if (mode := node.keyword("mode", "TF", "IDF", "TFIDF")) == "IDF":
        result = b.clip(result, high=1)
    return result * node["weights"] if mode != "TF" and node.get("weights") else result


@operator("ImageDecoder", python="always", ranks="1")
def image_decoder(b: GraphBuilder, node: Node, encoded: Value) -> Value:
    layout = node.keyword("pixel_format", "RGB", "BGR", "Grayscale")
    channels = 1 if layout == "Grayscale" else 3
    (image,) = b.callback("decode_image", [encoded], [(U8, [None, None, channels])], {"channels": channels})
    return b.flip(image, -1) if layout == "BGR" else image
