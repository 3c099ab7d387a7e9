"""The ai.onnx.ml domain, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import load_from_string

from strop import onnx_backend
from tests.formats.onnx.helpers import Varying, assert_as_onnxruntime, case, floats, ints, one_node, oracle, real, whole

ROWS = Varying(np.where(whole(0, 9, 40, 3) == 0, np.nan, real(40, 3).round(1)).astype(np.float32))
CLEAN = Varying(real(6, 3))
WORDS = np.array(["b", "x", "a"], object)
NAMES = ["a", "b", "c"]


def classical(op, *operands, opset=3, **attributes):
    return case(f"ai.onnx.ml.{op}", *operands, opset=opset, **attributes)


def forest(prefix, targets, weights):
    """Three full trees of depth 2."""
    modes = [f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "NEQ", "EQ", "LT", "LEQ", "GT")]
    return {
        "nodes_treeids": [tree for tree in range(3) for _ in range(7)],
        "nodes_nodeids": list(range(7)) * 3,
        "nodes_modes": [mode for tree in range(3) for mode in [*modes[3 * tree :][:3], *["LEAF"] * 4]],
        "nodes_truenodeids": [1, 3, 5, 0, 0, 0, 0] * 3,
        "nodes_falsenodeids": [2, 4, 6, 0, 0, 0, 0] * 3,
        "nodes_featureids": whole(0, 3, 21).tolist(),
        "nodes_values": real(21, scale=0.4).round(1).tolist(),
        "nodes_missing_value_tracks_true": whole(0, 2, 21).tolist(),
        f"{prefix}_treeids": [tree for tree in range(3) for _ in range(4)],
        f"{prefix}_nodeids": [3, 4, 5, 6] * 3,
        f"{prefix}_ids": whole(0, targets, 12).tolist(),
        f"{prefix}_weights": weights.tolist(),
    }


def trees(targets, weights, **attributes):
    return classical("TreeEnsembleClassifier", ROWS, outputs=2, **forest("class", targets, weights), **attributes)


def linear(rows, **attributes):
    weights = {"coefficients": real(rows * 3).tolist(), "intercepts": real(rows).tolist()}
    return classical("LinearClassifier", CLEAN, outputs=2, **weights, **attributes)


CASES = [
    classical("Scaler", CLEAN, offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, 1.0]),
    *(classical("Normalizer", CLEAN, norm=norm) for norm in ("MAX", "L1", "L2")),
    classical("Imputer", ROWS, imputed_value_floats=[1.0, 2.0, 3.0], replaced_value_float=np.nan),
    classical("OneHotEncoder", WORDS, cats_strings=NAMES),
    classical("OneHotEncoder", floats(4, 2), cats_int64s=[2, 3, 4]),
    classical("CategoryMapper", ints(7, 0), cats_strings=NAMES, cats_int64s=[5, 6, 7], default_string="?"),
    classical("LabelEncoder", WORDS, opset=1, classes_strings=NAMES),
    classical("LabelEncoder", floats(np.nan, 1, 2), opset=4, keys_floats=[1, np.nan], values_int64s=[5, 6]),
    classical("LinearRegressor", CLEAN, coefficients=real(6).tolist(), intercepts=[1.0, 2.0], targets=2),
    linear(3, classlabels_strings=NAMES, post_transform="SOFTMAX"),
    linear(2, classlabels_ints=[3, 9], post_transform="LOGISTIC"),
    *(
        classical("TreeEnsembleRegressor", ROWS, **forest("target", 2, real(12)), n_targets=2, aggregate_function=how)
        for how in ("SUM", "AVERAGE", "MIN", "MAX")
    ),
    trees(3, abs(real(12)), classlabels_strings=NAMES, post_transform="SOFTMAX", base_values=[0.1, 0.2, 0.3]),
    trees(1, abs(real(12, scale=0.2)), classlabels_int64s=[0, 1]),
    trees(1, real(12), classlabels_int64s=[0, 1], post_transform="LOGISTIC", base_values=[0.3]),
]


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_as_onnxruntime(model, feeds, backend):
    assert_as_onnxruntime(model, feeds, backend)


def test_zip_map_gives_a_dictionary_for_each_row(backend):
    model, feeds = one_node("ai.onnx.ml.ZipMap", CLEAN, opset=1, classlabels_strings=NAMES)
    assert list(onnx_backend.run_model(load_from_string(model), feeds, backend=backend)) == oracle(model, feeds)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(
    ("shortest", "longest", "skips", "length"), [(1, 3, 0, 30), (2, 3, 4, 30), (3, 3, 50, 9), (1, 2, 1, 1)]
)
def test_n_grams_of_numbers(mode, shortest, longest, skips, length, backend):
    grams = [list(np.ndindex(*[4] * size))[::size] for size in (1, 2, 3)]
    count = sum(map(len, grams))
    pool = {
        "pool_int64s": [1000 * item for some in grams for gram in some for item in gram],
        "ngram_counts": [0, 4, 20],
    }
    pool |= {"ngram_indexes": list(range(count))[::-1], "weights": [2.0] * count, "mode": mode}
    sizes = {"min_gram_length": shortest, "max_gram_length": longest, "max_skip_count": skips}
    x = Varying(whole(0, 5, 3, length) * 1000, (0, 1))
    assert_as_onnxruntime(*one_node("TfIdfVectorizer", x, **pool, **sizes), backend)
