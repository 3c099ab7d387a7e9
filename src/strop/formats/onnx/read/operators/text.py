"""Strings, n-grams and encoded images, all through Python functions."""

from itertools import pairwise

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.onnx.read.registry import Node, counted, operator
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


@operator("TfIdfVectorizer", python="always", ranks="1|2")
def tf_idf(b: GraphBuilder, node: Node, x: Value) -> Value:
    pool, starts, columns = node.get("pool_strings") or node["pool_int64s"], node["ngram_counts"], node["ngram_indexes"]
    if not starts or sorted(ends := [*starts, len(pool)]) != ends:
        raise ModelError(f"ngram_counts {starts} do not divide a pool of {len(pool)}")
    spans = enumerate(pairwise(ends), 1)
    grams = [pool[i : i + n] for n, (start, end) in spans for i in range(start, end, n)]
    lengths = list(range(node["min_gram_length"], min(node["max_gram_length"], len(starts)) + 1))
    counted(columns, len(grams), "ngram_indexes")
    attributes = {"grams": grams, "lengths": lengths, "most_skipped": node["max_skip_count"]}
    (counts,) = b.callback("count_grams", [x], [(F32, [*x.shape[:-1], len(grams)])], attributes)
    if (mode := node.keyword("mode", "TF", "IDF", "TFIDF")) == "IDF":
        counts = b.clip(counts, high=1)
    zeros = b.full([*x.shape[:-1], max(columns, default=-1) + 1], 0, F32)
    result = b.scatter_elements(zeros, b.expand(b.tensor(columns, I64), counts.shape), counts, -1, combine="add")
    return result * node["weights"] if mode != "TF" and node.get("weights") else result


@operator("ImageDecoder", python="always", ranks="1")
def image_decoder(b: GraphBuilder, node: Node, encoded: Value) -> Value:
    layout = node.keyword("pixel_format", "RGB", "BGR", "Grayscale")
    channels = 1 if layout == "Grayscale" else 3
    (image,) = b.callback("decode_image", [encoded], [(U8, [None, None, channels])], {"channels": channels})
    return b.flip(image, -1) if layout == "BGR" else image
