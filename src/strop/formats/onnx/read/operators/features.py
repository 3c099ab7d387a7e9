"""Text and dictionaries as features: what scikit-learn's vectorizers and hashers are exported as."""

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.errors import ModelError
from strop.formats.onnx.read.containers import Boxed, Item
from strop.formats.onnx.read.registry import Node, counted, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F32, I32, I64, OBJECT, U8, DType, dtype_named
from strop.ops.objects import compiled_pattern

_U32, _U64 = dtype_named("uint32"), dtype_named("uint64")


@operator("com.microsoft.Tokenizer", python="always", ranks="1|2")
def tokenizer(b: GraphBuilder, node: Node, x: Value) -> tuple[Value, ...]:
    separators = node.get("separators", [])
    pattern = "" if separators else node["tokenexp"]
    if x.dtype != OBJECT or not (pattern or separators):
        raise ModelError("it needs strings, and separators or a pattern that is not empty")
    for expression in (pattern, *separators):
        compiled_pattern(expression, longest=True)  # so that a bad one is refused now
    attributes = {"pattern": pattern, "separators": separators, "shortest": node["mincharnum"]}
    attributes |= {"mark": bool(node["mark"]), "padding": node["pad_value"]}
    return b.callback("tokenize", [x], [(OBJECT, [*x.shape, None])], attributes)


def _values(b: GraphBuilder, x: Item, keys: list[int] | list[str] | None, dtype: DType | None = None) -> Value:
    if not isinstance(x, Boxed) or x.kind.values is None:
        raise ModelError("its input must be a map")
    dtype = x.kind.values if dtype is None else dtype
    shape = [1, None if keys is None else len(keys)]
    return b.callback("map_values", [x.value], [(dtype, shape)], {"keys": keys, "dtype": dtype.name})[0]


@operator("ai.onnx.ml.DictVectorizer", python="always", containers=True)
def dictionary_vectorizer(b: GraphBuilder, node: Node, x: Item) -> Value:
    return _values(b, x, node.get("string_vocabulary") or node["int64_vocabulary"])


@operator("ai.onnx.ml.CastMap", python="always", containers=True)
def cast_map(b: GraphBuilder, node: Node, x: Item) -> Value:
    dtype: DType = node.choice("cast_to", "TO_FLOAT", {"TO_FLOAT": F32, "TO_INT64": I64})
    if node.keyword("map_form", "DENSE", "SPARSE") == "DENSE":
        return _values(b, x, None, dtype)
    b.afford(64 * node.get("max_map", 1), "the keys of its map")
    return _values(b, x, list(range(node.get("max_map", 1))), dtype)


@operator("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(b: GraphBuilder, node: Node, first: Value, *others: Value) -> Value:
    """Each input is cut or padded to its width."""
    parts = []
    for x, width in zip((first, *others), counted(node["inputdimensions"], 1 + len(others), "widths"), strict=True):
        rows = b.cast(b.flatten(x) if x.rank > 1 else b.reshape(x, [1, x.size]), F32)
        parts.append(b.pad(rows, [0, 0], [0, width - rows.shape[1]]))
    return b.concat(parts, 1)


def _rotated(x: Value, bits: int) -> Value:
    return x << bits | x >> 32 - bits


def _words(b: GraphBuilder, x: Value) -> tuple[Value, Value]:
    """The bytes of each element as 32-bit words along a new last axis, ending in a partial one, and their number."""
    if x.dtype == OBJECT:
        held, lengths = b.callback("string_bytes", [x], [(U8, [*x.shape, None]), (_U32, x.shape)])
        fours = b.reshape(b.cast(held, _U32), [*x.shape, dims.floordiv(held.shape[-1], 4), 4])
        return b.sum(fours << [0, 8, 16, 24], -1), lengths
    if x.dtype.itemsize not in (4, 8):
        raise ModelError(f"it hashes strings and numbers of 32 or 64 bits, not {x.dtype.name}")
    bits = b.bitcast(x, _U32 if x.dtype.itemsize == 4 else _U64)
    words = [b.cast(bits >> shift, _U32) for shift in range(0, 8 * x.dtype.itemsize, 32)]
    return b.stack([*words, b.full(x.shape, 0, _U32)], -1), b.tensor(x.dtype.itemsize, _U32)


@operator("com.microsoft.MurmurHash3", python="on strings")
def murmur_hash(b: GraphBuilder, node: Node, x: Value) -> Value:
    """Austin Appleby's MurmurHash3, in its 32-bit form."""
    words, lengths = _words(b, x)
    words = _rotated(words * 0xCC9E2D51, 15) * 0x1B873593

    def mix(i: Dim, state: Value) -> Step:
        state = state ^ words[..., i]  # a word of padding is zero
        return Step([b.where(b.tensor(i, _U32) < lengths >> 2, _rotated(state, 13) * 5 + 0xE6546B64, state)])

    (state,) = b.loop(mix, [b.full(x.shape, int(node.get("seed", 0)) % 2**32, _U32)], limit=words.shape[-1])
    state = state ^ lengths
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor
    return state if node.get("positive", 1) == 1 else b.bitcast(state, I32)
