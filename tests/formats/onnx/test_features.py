"""Support vector machines, tokens, hashes and maps, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper

import strop
from tests.formats.onnx.helpers import (
    Varying,
    assert_as_onnxruntime,
    assert_close,
    case,
    one_node,
    oracle,
    real,
    run,
    whole,
)

ROWS = Varying(real(30, 3))
TEXTS = Varying(np.array(["The cat, the hát; abcd", "", "a", "日本 語;;x  yz"], object))


def numbers(count):
    return real(count).tolist()


def kernel(name, vectors):
    return {"kernel_type": name, "kernel_params": [0.4, 0.3, 3.0], "support_vectors": numbers(3 * vectors)}


def svr(**attributes):
    return case("ai.onnx.ml.SVMRegressor", ROWS, opset=1, rho=[0.2], **attributes)


def svc(counts, name="RBF", *, probabilities=False, rows=ROWS, **attributes):
    classes, pairs = len(counts), len(counts) * (len(counts) - 1) // 2
    attributes |= {"rho": numbers(pairs), "coefficients": numbers((classes - 1) * sum(counts))}
    attributes |= kernel(name, sum(counts)) | {"vectors_per_class": counts}
    if probabilities:
        attributes |= {"prob_a": numbers(pairs), "prob_b": numbers(pairs)}
    if "classlabels_strings" not in attributes:
        attributes["classlabels_ints"] = list(range(5, 5 + classes))
    return case("ai.onnx.ml.SVMClassifier", rows, opset=1, outputs=2, **attributes)


def linear_svc(classes, **attributes):
    attributes |= {"classlabels_ints": list(range(classes)), "coefficients": numbers(3 * classes), "rho": [0.1]}
    return case("ai.onnx.ml.SVMClassifier", ROWS, opset=1, outputs=2, kernel_params=[0.0] * 3, **attributes)


def tokenizer(x=TEXTS, mark=0, mincharnum=1, **attributes):
    return case("com.microsoft.Tokenizer", x, mark=mark, mincharnum=mincharnum, pad_value="#", **attributes)


CASES = [
    *(svr(n_supports=5, coefficients=numbers(5), **kernel(name, 5)) for name in ("LINEAR", "POLY", "RBF", "SIGMOID")),
    svr(n_supports=5, coefficients=numbers(5), one_class=1, **kernel("RBF", 5)),
    svr(coefficients=numbers(3), kernel_params=[0.0] * 3),
    svc([3, 2]),
    svc([3, 2], probabilities=True, classlabels_strings=["no", "yes"]),
    svc([2, 0, 5, 1], "POLY", post_transform="SOFTMAX"),
    svc([2, 3, 5, 1, 4], probabilities=True),
    svc([2, 3, 1], "LINEAR", rows=whole(-3, 3, 3), post_transform="LOGISTIC"),
    linear_svc(2),
    linear_svc(3, post_transform="SOFTMAX_ZERO"),
    case("ai.onnx.ml.LinearRegressor", np.float32([[0.01], [0.3], [0.9]]), coefficients=[1.0], opset=1,
         intercepts=[0.0], post_transform="PROBIT"),
    case("ai.onnx.ml.FeatureVectorizer", ROWS, Varying(real(30, 2)), opset=1, inputdimensions=[2, 4]),
    case("com.microsoft.CDist", ROWS, real(4, 3), metric="euclidean"),
    case("com.microsoft.CDist", np.float64(real(2, 3)), np.float64(real(4, 3)), metric="sqeuclidean"),
    tokenizer(tokenexp="[a-zA-Z0-9_]+", mincharnum=2),
    tokenizer(tokenexp=r"\b\w\w+\b|\p{Han}", mark=1),
    tokenizer(tokenexp="a|ab|bcd", mincharnum=3),
    tokenizer(tokenexp=".", mark=1),
    tokenizer(TEXTS.array.reshape(2, 2), separators=[""]),
    tokenizer(separators=[" ", ";+", ","], mincharnum=2, mark=1),
    tokenizer(tokenexp="q", mark=1),
    *(case("com.microsoft.MurmurHash3", x, seed=7) for x in (TEXTS, real(2, 3), whole(-9, 9, 5))),
    case("com.microsoft.MurmurHash3", whole(-9, 9, 5, dtype=np.int32), positive=0),
]  # fmt: skip


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_as_onnxruntime(model, feeds, backend):
    assert_as_onnxruntime(model, feeds, backend)


@pytest.mark.parametrize(
    ("op", "given", "attributes"),
    [
        ("DictVectorizer", {"b": 2.5, "x": 1.0}, {"string_vocabulary": ["a", "b"]}),
        ("DictVectorizer", {7: 2.5}, {"int64_vocabulary": [7, 3]}),
        ("CastMap", {7: 2.5, 1: -1.5}, {"cast_to": "TO_INT64"}),
        ("CastMap", {3: 2.5, 1: -1.5}, {"map_form": "SPARSE", "max_map": 5}),
    ],
)
def test_a_map_is_fed_as_a_dictionary(op, given, attributes, backend):
    model = onnx.load_from_string(one_node(f"ai.onnx.ml.{op}", real(1), opset=1, **attributes)[0])
    keys = onnx.TensorProto.STRING if "b" in given else onnx.TensorProto.INT64
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(keys, helper.make_tensor_type_proto(1, [])))
    model = model.SerializeToString()
    assert_close(run(model, {"in0": given}, backend), oracle(model, {"in0": given}))
    with pytest.raises(strop.InputError, match="a map must be a dictionary"):
        run(model, {"in0": [1, 2]}, backend)
