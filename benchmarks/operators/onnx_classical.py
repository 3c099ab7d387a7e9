"""Cases for the ai.onnx.ml domain. `n` is the scale."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import numpy_helper

from benchmarks.operators.onnx_models import OnnxCase, node
from benchmarks.operators.operands import Operand, real, whole, words

_FEATURES = 30


def _classical(name: str, *operands: Any, **attributes: Any) -> OnnxCase:
    return node(f"ai.onnx.ml.{name}", *operands, **attributes)


def _numbers(count: int) -> list[float]:
    return np.random.default_rng(count).standard_normal(count).tolist()


def _forest(prefix: str, trees: int, leaves: int, targets: int, *, boosted: bool) -> dict[str, Any]:
    """Trees that grow by splitting random leaves, so they are uneven. A boosted one votes for one target only."""
    rng = np.random.default_rng(0)
    size, children, votes = 2 * leaves - 1, [], []
    for tree in range(trees):
        first_child, open_ = [0] * size, [0]
        for child in range(1, size, 2):
            first_child[open_.pop(rng.integers(len(open_)))] = child
            open_ += [child, child + 1]
        children += first_child
        votes += [
            (tree, leaf, target)
            for leaf in sorted(open_)
            for target in ([tree % targets] if boosted else range(targets))
        ]
    columns = {
        "nodes_treeids": np.repeat(range(trees), size).tolist(),
        "nodes_nodeids": list(range(size)) * trees,
        "nodes_modes": ["BRANCH_LEQ" if child else "LEAF" for child in children],
        "nodes_truenodeids": children,
        "nodes_falsenodeids": [child and child + 1 for child in children],
        "nodes_featureids": rng.integers(0, _FEATURES, len(children)).tolist(),
        "nodes_values": (rng.standard_normal(len(children)) / 2).tolist(),
        f"{prefix}_weights": (rng.random(len(votes)) / trees).tolist(),
    }
    names = (f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids"))
    return columns | dict(zip(names, map(list, zip(*votes, strict=True)), strict=True))


def _full_trees(trees: int, depth: int) -> dict[str, Any]:
    """In the form of opset 5."""
    branches, rng = 2**depth - 1, np.random.default_rng(0)
    tree, place = np.divmod(np.arange(trees * branches), branches)
    is_last = 2 * place + 1 >= branches
    left = np.where(is_last, tree * (branches + 1) + 2 * place + 1 - branches, tree * branches + 2 * place + 1)
    return {
        "tree_roots": list(range(0, tree.size, branches)),
        "nodes_modes": numpy_helper.from_array(np.zeros(tree.size, "uint8")),
        "nodes_featureids": rng.integers(0, _FEATURES, tree.size).tolist(),
        "nodes_splits": numpy_helper.from_array(rng.standard_normal(tree.size, "float32")),
        "nodes_truenodeids": left.tolist(),
        "nodes_falsenodeids": (left + 1).tolist(),
        **dict.fromkeys(["nodes_trueleafs", "nodes_falseleafs"], is_last.astype(int).tolist()),
        "leaf_targetids": [0] * (tree.size + trees),
        "leaf_weights": numpy_helper.from_array(rng.random(tree.size + trees, "float32")),
    }


def cases(n: int) -> Iterator[OnnxCase]:
    rows, names = real(1000 * n, _FEATURES), [f"word{i}" for i in range(1000)]
    yield _classical("Scaler", rows, offset=_numbers(_FEATURES), scale=_numbers(_FEATURES))
    yield from (_classical("Normalizer", rows, norm=norm) for norm in ("L1", "L2"))
    yield _classical("Binarizer", rows, threshold=0.5)
    yield _classical("Imputer", rows, imputed_value_floats=_numbers(_FEATURES), replaced_value_float=np.nan)
    yield _classical("ArrayFeatureExtractor", rows, [3, 7, 8, 20])
    for count in (10, 1000, 100_000):
        keys = np.random.default_rng(0).choice(10**9, count, replace=False)
        known = Operand((1000 * n,), "int64", lambda rng, keys=keys: rng.choice(keys, 1000 * n))
        yield _classical(
            "LabelEncoder", known, keys_int64s=keys.tolist, values_int64s=np.arange(count).tolist, default_int64=count
        )
    yield _classical(
        "LabelEncoder",
        whole(0, 99, 1000 * n, dtype="float32"),
        keys_floats=np.arange(90.0).tolist(),
        values_floats=_numbers(90),
    )
    yield _classical("LabelEncoder", words(1200, 1000 * n), keys_strings=names, values_int64s=list(range(1000)))
    for x in (words(1200, 1000 * n), whole(0, 1200, 1000 * n)):
        yield _classical("CategoryMapper", x, cats_strings=names, cats_int64s=list(range(1000)))
    yield from (
        _classical("OneHotEncoder", whole(0, size, 1000 * n, 1), cats_int64s=list(range(size))) for size in (8, 200)
    )
    yield _classical("OneHotEncoder", words(20, 1000 * n, 1), cats_strings=names[:20])
    yield _classical("LinearRegressor", rows, coefficients=_numbers(_FEATURES), intercepts=[0.5])
    linear = {"coefficients": _numbers(10 * _FEATURES), "intercepts": _numbers(10), "classlabels_ints": list(range(10))}
    yield _classical("LinearClassifier", rows, outputs=2, post_transform="SOFTMAX", **linear)
    yield _classical("ZipMap", real(100 * n, 10), classlabels_int64s=list(range(10)))
    for x in (real(n, _FEATURES), real(200 * n, _FEATURES)):
        yield _classical("TreeEnsembleRegressor", x, n_targets=1, **_forest("target", 100, 31, 1, boosted=True))
        for leaves, boosted in ((31, True), (300, False)):
            forest = _forest("class", 100, leaves, 5, boosted=boosted)
            yield _classical("TreeEnsembleClassifier", x, outputs=2, classlabels_int64s=list(range(5)), **forest)
        yield _classical("TreeEnsemble", x, opset=5, n_targets=1, **_full_trees(100, 6))
    yield _classical("FeatureVectorizer", rows, rows, inputdimensions=[_FEATURES] * 2)
    for x in (real(n, _FEATURES), real(100 * n, _FEATURES)):
        kernel = {"kernel_type": "RBF", "kernel_params": [0.03, 0.0, 3.0], "support_vectors": _numbers(600 * _FEATURES)}
        yield _classical("SVMRegressor", x, n_supports=600, coefficients=_numbers(600), rho=[0.2], **kernel)
        pairs = {"rho": _numbers(3), "coefficients": _numbers(1200), "vectors_per_class": [200] * 3}
        for chances in ({}, {"prob_a": [-1.0] * 3, "prob_b": [0.1] * 3}):
            yield _classical("SVMClassifier", x, outputs=2, classlabels_ints=[0, 1, 2], **kernel, **pairs, **chances)
