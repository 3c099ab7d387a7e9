"""Ensembles of decision trees. All rows walk all trees together, a level at a time, by looking up tables."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.errors import ModelError
from strop.formats.onnx.read.operators.classical import POST_TRANSFORMS, classified, listed
from strop.formats.onnx.read.registry import Node, operator
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F32, F64, I32

# Whether a test holds when the feature is below, at, or above the threshold. Opset 5 numbers them in this order.
_TESTS = {"LEQ": (1, 1, 0), "LT": (1, 0, 0), "GTE": (0, 1, 1), "GT": (0, 0, 1), "EQ": (0, 1, 0), "NEQ": (1, 0, 1)}
_MEMBERSHIP = len(_TESTS)
_AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]


@dataclass
class _Forest:
    """`following` is each node's successor for a feature below, at, above the threshold, or NaN. Leaves stay put."""

    roots: list[int]
    features: list[int] = field(default_factory=list)
    thresholds: list[float] = field(default_factory=list)
    following: list[list[int]] = field(default_factory=list)
    votes: list[tuple[int, int, float]] = field(default_factory=list)  # leaf, target, weight

    def add(self, feature: int, threshold: float, test: str, yes: int, no: int, missing_is_true: object) -> int:
        if test not in _TESTS:
            raise ModelError(f"there is no test {test!r}")
        self.features.append(feature)
        self.thresholds.append(threshold)
        self.following.append([yes if holds else no for holds in (*_TESTS[test], missing_is_true or test == "NEQ")])
        return len(self.features) - 1

    def add_leaf(self) -> None:
        self.add(0, 0, "EQ", len(self.features), len(self.features), False)

    def depth(self, b: GraphBuilder) -> int:
        level = set(self.roots)
        if not all(0 <= at < len(self.features) for at in itertools.chain(level, *self.following)):
            raise ModelError("its trees lead to a node that it does not have")
        for depth in range(len(self.features) + 1):
            b.afford(256 * len(level), "the levels of its trees")
            if not (level := {after for at in level for after in self.following[at] if after != at}):
                return depth
        raise ModelError("its trees have a cycle")


def _numbers(node: Node, name: str) -> Any:
    return node.get(f"{name}_as_tensor", node.get(name, []))


def _rows(*columns: Sequence[Any]) -> list[tuple[Any, ...]]:
    if len(lengths := sorted(set(map(len, columns)))) > 1:
        raise ModelError(f"the attributes that describe its trees have different lengths, {lengths}")
    return list(zip(*columns, strict=True))


def _by_identifiers(node: Node, prefix: str) -> _Forest:
    """Before opset 5, a node is named by its tree and a number within that."""
    names = _rows(node["nodes_treeids"], node["nodes_nodeids"])
    index = defaultdict(lambda: -1, {name: at for at, name in enumerate(names)})
    forest = _Forest(list({tree: index[tree, number] for tree, number in reversed(names)}.values()))
    columns = [node[f"nodes_{name}"] for name in ("modes", "featureids", "truenodeids", "falsenodeids")]
    missing = node.get("nodes_missing_value_tracks_true") or [0] * len(names)
    rows = _rows(names, *columns, _numbers(node, "nodes_values"), missing)
    for (tree, _), mode, feature, yes, no, threshold, if_missing in rows:
        if mode == "LEAF":
            forest.add_leaf()
        else:
            forest.add(feature, threshold, mode.removeprefix("BRANCH_"), index[tree, yes], index[tree, no], if_missing)
    leaves = [index[name] for name in _rows(node[f"{prefix}_treeids"], node[f"{prefix}_nodeids"])]
    forest.votes = _rows(leaves, node[f"{prefix}_ids"], _numbers(node, f"{prefix}_weights"))
    return forest


def _by_positions(node: Node) -> _Forest:
    """The leaves come first, then the branches, then a chain of tests for each set of members."""
    leaves, modes = len(node["leaf_weights"]), node["nodes_modes"].tolist()
    forest = _Forest([leaves + root for root in node["tree_roots"]])
    forest.votes = _rows(range(leaves), node["leaf_targetids"], node["leaf_weights"])
    for _ in range(leaves):
        forest.add_leaf()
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
            forest.add(feature, first, "EQ", yes, no, if_missing)
        else:
            forest.add(feature, split, dict(enumerate(_TESTS)).get(mode, mode), yes, no, if_missing)
    for test in chains:
        forest.add(*test)
    return forest


def _scores(b: GraphBuilder, forest: _Forest, x: Value, targets: int, aggregate: str) -> Value:
    depth = forest.depth(b)
    if not all(leaf >= 0 and target < targets for leaf, target, _ in forest.votes):
        raise ModelError("a weight is for a leaf or a target that it does not have")
    b.afford(8 * len(forest.features) * targets, "the weights of its leaves")
    rows = b.cast(x if x.rank > 1 else x[None], F64 if x.dtype == F64 else F32)
    features, following = b.constant(forest.features, I32), b.constant(np.ravel(forest.following), I32)
    thresholds = b.constant(forest.thresholds, rows.dtype)

    def descend(_: Dim, at: Value) -> Step:
        value, threshold = b.gather_elements(rows, b.gather(features, at), 1), b.gather(thresholds, at)
        order = b.cast(value >= threshold, I32) + b.cast(value > threshold, I32)
        return Step([b.gather(following, at * 4 + b.where(b.map("equal", value, value), order, 3))])

    start = b.expand(b.constant(forest.roots, I32), [rows.shape[0], len(forest.roots)])
    (leaves,) = b.loop(descend, [start], limit=depth)
    nothing = {"MIN": math.inf, "MAX": -math.inf}.get(aggregate, 0.0)
    weights = np.full((len(forest.features), targets), nothing)
    for leaf, target, weight in forest.votes:
        weights[leaf, target] = weight if nothing else weights[leaf, target] + weight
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
    if classes == 2 and {target for _, target, _ in forest.votes} == {0}:
        # The one score speaks for the second class: as a probability if no weight is negative, else as a margin.
        score = b.narrow(scores, 1, 0, 1)
        probability = node.get("post_transform") != "LOGISTIC" and all(weight >= 0 for *_, weight in forest.votes)
        scores = b.concat([1 - score if probability else -score, score], 1)
    return classified(b, node, scores)
