"""The ai.onnx.ml domain: feature preparation and linear models."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.selection import find
from strop.errors import ModelError
from strop.formats.onnx.read.containers import BOX, Boxed, Kind
from strop.formats.onnx.read.registry import Node, counted, operator
from strop.ir.graph import Value
from strop.ir.types import F32, I64, OBJECT, Array, DType, is_float

_LISTS: dict[str, tuple[DType | None, Any]] = {  # the type that a suffix means, and the default for a missing key
    "strings": (OBJECT, "_Unused"),
    "int64s": (I64, -1),
    "ints": (I64, -1),
    "floats": (F32, -0.0),
    "tensor": (None, None),
}


def listed(node: Node, stem: str) -> Array:
    """An attribute whose name ends in its type."""
    for suffix, (dtype, _) in _LISTS.items():
        if isinstance(given := node.get(f"{stem}_{suffix}"), list | np.ndarray) and len(given):
            return np.asarray(given, dtype)
    raise ModelError(f"it has no {stem}")


def as_rows(b: GraphBuilder, x: Value) -> Value:
    return b.cast(x if x.rank > 1 else x[None], F32)


def _softmax_of_nonzero(b: GraphBuilder, x: Value) -> Value:
    return b.where(abs(x) > 1e-7, b.softmax(b.where(abs(x) > 1e-7, x, -math.inf)), 0)


def _probit(b: GraphBuilder, x: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, as in ONNX Runtime."""
    a, centred = 0.147, 2 * x - 1
    logarithm = b.map("log", (1 - centred) * (1 + centred))
    middle = logarithm / 2 + 2 / (math.pi * a)
    return b.map("sign", centred) * b.map("sqrt", 2 * (b.map("sqrt", middle * middle - logarithm / a) - middle))


POST_TRANSFORMS: dict[str, Callable[[GraphBuilder, Value], Value]] = {
    "NONE": lambda b, x: x,
    "SOFTMAX": GraphBuilder.softmax,
    "LOGISTIC": lambda b, x: b.map("sigmoid", x),
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


def classified(b: GraphBuilder, node: Node, scores: Value) -> tuple[Value, Value]:
    """The best label of each row, and the transformed scores."""
    names = listed(node, "classlabels")
    with b.rules() as rules:
        rules.equal(scores.shape[1], names.size, "the numbers of scores and of labels")
    labels = b.gather(b.constant(names), b.arg_reduce("max", scores, 1))
    return labels, node.choice("post_transform", "NONE", POST_TRANSFORMS)(b, scores)


def _mapped(b: GraphBuilder, node: Node, x: Value, keys: Array, values: Array) -> Value:
    suffix = "strings" if values.dtype == OBJECT else "floats" if is_float(values.dtype) else "int64s"
    default = node.get("default_tensor", node.get(f"default_{suffix[:-1]}", _LISTS[suffix][1]))
    counted(values.tolist(), keys.size, "values for the keys")
    last = b.reshape(b.constant(default, values.dtype), [1])
    return b.gather(b.concat([b.constant(values), last]), find(b, x, keys))


@operator("ai.onnx.ml.LabelEncoder", python="on strings")
def label_encoder(b: GraphBuilder, node: Node, x: Value) -> Value:
    if node.version >= 2:
        return _mapped(b, node, x, listed(node, "keys"), listed(node, "values"))
    names = listed(node, "classes")
    return _between_names_and_numbers(b, node, x, names, np.arange(names.size))


@operator("ai.onnx.ml.CategoryMapper", python="always")
def category_mapper(b: GraphBuilder, node: Node, x: Value) -> Value:
    return _between_names_and_numbers(b, node, x, listed(node, "cats"), np.array(node["cats_int64s"], I64))


def _between_names_and_numbers(b: GraphBuilder, node: Node, x: Value, names: Array, numbers: Array) -> Value:
    return _mapped(b, node, x, names, numbers) if x.dtype == OBJECT else _mapped(b, node, x, numbers, names)


@operator("ai.onnx.ml.OneHotEncoder", python="on strings")
def one_hot_encoder(b: GraphBuilder, node: Node, x: Value) -> Value:
    categories = listed(node, "cats")
    places = find(b, x if x.dtype == OBJECT else b.cast(x, I64), categories)
    if not node.get("zeros", 1):
        places = b.require(places, places >= 0, "a value is in no category")
    return b.cast(b.map("equal", places[..., None], b.iota(categories.size, places.dtype)), F32)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def feature_extractor(b: GraphBuilder, node: Node, x: Value, indices: Value) -> Value:
    return b.gather(x if x.rank > 1 else x[None], b.reshape(indices, [indices.size]), -1)


@operator("ai.onnx.ml.Binarizer")
def binarizer(b: GraphBuilder, node: Node, x: Value) -> Value:
    return b.cast((x if is_float(x.dtype) else b.cast(x, F32)) > node.get("threshold", 0.0), x.dtype)


@operator("ai.onnx.ml.Imputer")
def imputer(b: GraphBuilder, node: Node, x: Value) -> Value:
    missing = node.get("replaced_value_float" if is_float(x.dtype) else "replaced_value_int64", 0)
    return b.where(find(b, x, np.array([missing])) >= 0, b.constant(listed(node, "imputed_value"), x.dtype), x)


@operator("ai.onnx.ml.Scaler")
def scaler(b: GraphBuilder, node: Node, x: Value) -> Value:
    return (b.cast(x, F32) - b.constant(node.get("offset", 0), F32)) * b.constant(node.get("scale", 1), F32)


@operator("ai.onnx.ml.Normalizer")
def normalizer(b: GraphBuilder, node: Node, x: Value) -> Value:
    x = b.cast(x, F32)
    sizes = {
        "MAX": b.reduce("max", x, -1, keep=True),
        "L1": b.sum(abs(x), -1, keep=True),
        "L2": b.map("sqrt", b.sum(x * x, -1, keep=True)),
    }
    size = node.choice("norm", "MAX", sizes)
    return x / b.where(b.map("equal", size, 0), 1, size)


@operator("ai.onnx.ml.LinearRegressor", "ai.onnx.ml.LinearClassifier", ranks="1|2")
def linear_model(b: GraphBuilder, node: Node, x: Value) -> Value | tuple[Value, Value]:
    rows, regression = as_rows(b, x), node.op == "LinearRegressor"
    count = node.get("targets", 1) if regression else len(node["intercepts"])
    weights = b.reshape(b.constant(node["coefficients"], F32), [count, -1])
    scores = rows @ b.transpose(weights, [1, 0]) + node.get("intercepts", 0)
    if regression:
        return node.choice("post_transform", "NONE", POST_TRANSFORMS)(b, scores)
    if count > 1:
        return classified(b, node, scores)
    # One score is a margin for the second class. If nothing transforms it, ONNX Runtime gives the first the rest of 1.
    labels, transformed = classified(b, node, b.concat([-scores, scores], 1))
    return labels, b.concat([1 - scores, scores], 1) if node.get("post_transform", "NONE") == "NONE" else transformed


@operator("ai.onnx.ml.ZipMap", python="always", ranks="1|2")
def zip_map(b: GraphBuilder, node: Node, x: Value) -> Boxed:
    (maps,) = b.callback("rows_as_maps", [as_rows(b, x)], [BOX], {"keys": listed(node, "classlabels").tolist()})
    return Boxed(maps, Kind(sequence=True))
