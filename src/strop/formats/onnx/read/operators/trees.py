"""Ensembles of decision trees. All rows walk all trees together, a level at a time, by looking up tables."""

import itertools
import math
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.errors import ModelError
from strop.formats.onnx.read.operators.classical import POST_TRANSFORMS, classified, listed
from strop.formats.onnx.read.registry import Node, operator
from strop.ir.dims import MAX_SIZE, Dim
from strop.ir.graph import Value
from strop.ir.types import BOOL, F32, F64, I32, I64, Array
from strop.ops.base import PYTHON_STEP
from strop.ops.selection import Find

# Whether a test holds when the feature is below, at, or above the threshold. Opset 5 numbers them in this order.
_TESTS = {"LEQ": (1, 1, 0), "LT": (1, 0, 0), "GTE": (0, 1, 1), "GT": (0, 0, 1), "EQ": (0, 1, 0), "NEQ": (1, 0, 1)}
_MEMBERSHIP = len(_TESTS)
_AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]


@dataclass
class _Forest:
    """`following` is each node's successor for a feature below, at, above the threshold, or NaN. Leaves stay put.

    A vote is a weight that a leaf gives to a target.
    """

    roots: Array
    features: Array
    thresholds: Array
    following: Array
    leaves: Array
    targets: Array
    weights: Array

    def depth(self, b: GraphBuilder) -> int:
        level = np.unique(self.roots)
        if not all(((at >= 0) & (at < self.features.size)).all() for at in (level, self.following)):
            raise ModelError("its trees lead to a node that it does not have")
        for depth in range(self.features.size + 1):
            b.afford(256 * level.size + 4 * PYTHON_STEP, "the levels of its trees")
            after = self.following[level]
            if not (level := np.unique(after[after != level[:, None]])).size:
                return depth
        raise ModelError("its trees have a cycle")


def _following(tests: Sequence[str], yes: Array, no: Array, missing_is_true: Array) -> Array:
    """A leaf must have a test too, and lead to itself either way."""
    if unknown := set(tests).difference(_TESTS):
        raise ModelError(f"there is no test {unknown.pop()!r}")
    numbers = np.fromiter(map({test: i for i, test in enumerate(_TESTS)}.get, tests), I64, len(tests))
    holds = np.array([(*sides, test == "NEQ") for test, sides in _TESTS.items()], BOOL)[numbers]
    holds[:, 3] |= missing_is_true != 0
    return np.where(holds, yes[:, None], no[:, None])


def _numbers(node: Node, name: str) -> Any:
    return node.get(f"{name}_as_tensor", node.get(name, []))


def _check_lengths(*columns: Sized) -> None:
    if len(lengths := sorted(set(map(len, columns)))) > 1:
        raise ModelError(f"the attributes that describe its trees have different lengths, {lengths}")


def _rows(*columns: Sequence[Any]) -> list[tuple[Any, ...]]:
    _check_lengths(*columns)
    return list(zip(*columns, strict=True))


def _by_identifiers(node: Node, prefix: str) -> _Forest:
    """Before opset 5, a node is named by its tree and a number within that. A tree's first node is its root."""
    names = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    trees, numbers, features, yes, no = (np.array(node[f"nodes_{name}"], I64) for name in names)
    voting_trees, voting_nodes, targets = (np.array(node[f"{prefix}_{x}"], I64) for x in ("treeids", "nodeids", "ids"))
    thresholds, weights = (np.array(_numbers(node, name), F64) for name in ("nodes_values", f"{prefix}_weights"))
    modes, missing = node["nodes_modes"], np.array(node.get("nodes_missing_value_tracks_true") or [0] * trees.size)
    _check_lengths(trees, numbers, features, yes, no, thresholds, modes, missing)
    _check_lengths(voting_trees, voting_nodes, targets, weights)
    if not trees.size:
        raise ModelError("it has no trees")
    (tree_names, roots), number_names = np.unique(trees, return_index=True), np.unique(numbers)

    def joint_name(tree: Array, number: Array) -> Array:
        major, minor = Find().evaluate(tree, tree_names).astype(I64), Find().evaluate(number, number_names)
        return np.where((major < 0) | (minor < 0), -1, major * number_names.size + minor)

    joint_names = joint_name(trees, numbers)
    is_leaf = np.fromiter(map("LEAF".__eq__, modes), BOOL, trees.size)
    yes, no = (
        np.where(is_leaf, np.arange(trees.size), Find().evaluate(joint_name(trees, x), joint_names)) for x in (yes, no)
    )
    tests = {mode: "EQ" if mode == "LEAF" else mode.removeprefix("BRANCH_") for mode in set(modes)}
    following = _following(list(map(tests.__getitem__, modes)), yes, no, missing)
    leaves = Find().evaluate(joint_name(voting_trees, voting_nodes), joint_names)
    return _Forest(roots, np.where(is_leaf, 0, features), thresholds, following, leaves, targets, weights)


def _by_positions(node: Node) -> _Forest:
    """The leaves come first, then the branches, then a chain of tests for each set of members."""
    leaves, modes = len(node["leaf_weights"]), node["nodes_modes"].tolist()
    _check_lengths(node["leaf_targetids"], node["leaf_weights"])
    rows: list[tuple[Any, ...]] = [(0, 0, "EQ", leaf, leaf, False) for leaf in range(leaves)]
    tests = dict(enumerate(_TESTS))
    members, chains = iter(node.get("membership_values", [])), list[tuple[Any, ...]]()
    missing = node.get("nodes_missing_value_tracks_true") or [0] * len(modes)
    sides = [
        [at + leaves * (not is_leaf) for at, is_leaf in _rows(node[f"nodes_{side}nodeids"], node[f"nodes_{side}leafs"])]
        for side in ("true", "false")
    ]
    for mode, feature, split, yes, no, if_missing in _rows(
        modes, node["nodes_featureids"], node["nodes_splits"], *sides, missing
    ):
        if mode == _MEMBERSHIP:
            first, *others = list(itertools.takewhile(lambda value: not math.isnan(value), members)) or [math.nan]
            for value in others:
                chains.append((feature, value, "EQ", yes, no, False))
                no = leaves + len(modes) + len(chains) - 1
            rows.append((feature, first, "EQ", yes, no, if_missing))
        else:
            rows.append((feature, split, tests.get(mode, mode), yes, no, if_missing))
    if not rows:
        raise ModelError("it has no trees")
    features, thresholds, names, *ways = zip(*rows, *chains, strict=True)
    following = _following(names, *(np.array(column, I64) for column in ways))
    votes = np.arange(leaves), np.array(node["leaf_targetids"], I64), np.array(node["leaf_weights"], F64)
    return _Forest(
        leaves + np.array(node["tree_roots"], I64), np.array(features), np.array(thresholds, F64), following, *votes
    )


def _scores(b: GraphBuilder, forest: _Forest, x: Value, targets: int, aggregate: str) -> Value:
    depth = forest.depth(b)
    if (forest.leaves < 0).any() or (forest.targets >= targets).any():
        raise ModelError("a weight is for a leaf or a target that it does not have")
    b.afford(8 * len(forest.features) * targets, "the weights of its leaves")
    rows = b.cast(x if x.rank > 1 else x[None], F64 if x.dtype == F64 else F32)
    # A node's code has its feature in the lowest bits, if there is room. That saves one look-up in four.
    bits = int(forest.features.max()).bit_length()
    bits = bits if forest.features.size << bits <= MAX_SIZE else 0
    codes = np.arange(forest.features.size) << bits | (forest.features if bits else 0)
    following, thresholds = b.constant(codes[forest.following].ravel(), I32), b.constant(forest.thresholds, rows.dtype)

    def descend(_: Dim, code: Value) -> Step:
        at = code >> bits
        feature = code - at * (1 << bits) if bits else b.gather(b.constant(forest.features, I32), at)
        value, threshold = b.gather_elements(rows, feature, 1), b.gather(thresholds, at)
        order = b.cast(value >= threshold, I32) + b.cast(value > threshold, I32)
        return Step([b.gather(following, at * 4 + b.where(b.map("equal", value, value), order, 3))])

    start = b.expand(b.constant(codes[forest.roots], I32), [rows.shape[0], len(forest.roots)])
    leaves = b.loop(descend, [start], limit=depth)[0] >> bits
    nothing = {"MIN": math.inf, "MAX": -math.inf}.get(aggregate, 0.0)
    weights = np.full((len(forest.features), targets), nothing)
    if nothing:
        weights[forest.leaves, forest.targets] = forest.weights
    else:
        np.add.at(weights, (forest.leaves, forest.targets), forest.weights)
    votes = b.gather(b.constant(weights, rows.dtype), leaves)
    if not nothing:
        return b.mean(votes, 1) if aggregate == "AVERAGE" else b.sum(votes, 1)
    extreme = b.reduce("min" if aggregate == "MIN" else "max", votes, 1)
    return b.where(b.map("equal", extreme, nothing), 0, extreme)


def _with_base(node: Node, scores: Value) -> Value:
    return scores + base if len(base := _numbers(node, "base_values")) else scores


@operator("ai.onnx.ml.TreeEnsemble", ranks="1|2")
def ensemble(b: GraphBuilder, node: Node, x: Value) -> Value:
    aggregate = node.choice("aggregate_function", 1, dict(enumerate(_AGGREGATES)))
    transform = node.choice("post_transform", 0, dict(enumerate(POST_TRANSFORMS.values())))
    return b.cast(transform(b, _scores(b, _by_positions(node), x, node["n_targets"], aggregate)), x.dtype)


@operator("ai.onnx.ml.TreeEnsembleRegressor", ranks="1|2")
def regressor(b: GraphBuilder, node: Node, x: Value) -> Value:
    aggregate = node.choice("aggregate_function", "SUM", {name: name for name in _AGGREGATES})
    scores = _with_base(node, _scores(b, _by_identifiers(node, "target"), x, node["n_targets"], aggregate))
    return b.cast(node.choice("post_transform", "NONE", POST_TRANSFORMS)(b, scores), F32)


@operator("ai.onnx.ml.TreeEnsembleClassifier", ranks="1|2")
def classifier(b: GraphBuilder, node: Node, x: Value) -> tuple[Value, Value]:
    forest, classes = _by_identifiers(node, "class"), listed(node, "classlabels").size
    scores = b.cast(_with_base(node, _scores(b, forest, x, classes, "SUM")), F32)
    if classes == 2 and forest.targets.size and not forest.targets.any():
        # The one score speaks for the second class: as a probability if no weight is negative, else as a margin.
        score = b.narrow(scores, 1, 0, 1)
        probability = node.get("post_transform") != "LOGISTIC" and (forest.weights >= 0).all()
        scores = b.concat([1 - score if probability else -score, score], 1)
    return classified(b, node, scores)
