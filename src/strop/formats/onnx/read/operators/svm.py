"""Support vector machines, as libsvm computes them, and distances between rows."""

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.errors import ModelError
from strop.formats.onnx.read.operators.classical import POST_TRANSFORMS, as_rows, listed
from strop.formats.onnx.read.registry import Node, counted, operator
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import BOOL, F32, I32, Array

_LEAST_PROBABILITY = 1e-7
_MOST_SWEEPS = 100


def _table(node: Node, name: str, rows: int) -> Array:
    numbers = np.array(node[name], F32)
    if not numbers.size or numbers.size % rows:
        raise ModelError(f"{numbers.size} {name} do not fill {rows} rows")
    return numbers.reshape(rows, -1)


def _squared_distances(b: GraphBuilder, x: Value, y: Value) -> Value:
    """Between each row of x and each of y. As x² − 2xy + y², they would cancel for rows far from the origin."""
    with b.rules() as rules:
        rules.equal(x.shape[1], y.shape[1], "the numbers of features")
    differences = x[:, :, None] - b.transpose(y, [1, 0])
    return b.sum(differences * differences, 1)


@operator("com.microsoft.CDist", ranks="2 2")
def distances(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value:
    squares = _squared_distances(b, x, y)
    return b.map("sqrt", squares) if node.keyword("metric", "sqeuclidean", "euclidean") == "euclidean" else squares


def _similarities(b: GraphBuilder, node: Node, rows: Value, count: int) -> Value:
    """The kernel function of each row and each of the `count` support vectors."""
    vectors = _table(node, "support_vectors", count)
    gamma, offset, degree = counted(node.get("kernel_params") or [0.0] * 3, 3, "kernel_params")
    kernel = node.keyword("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    if kernel == "RBF":
        return b.map("exp", _squared_distances(b, rows, b.constant(vectors)) * -gamma)
    products = rows @ vectors.T
    if kernel == "LINEAR":
        return products
    return b.tanh(products * gamma + offset) if kernel == "SIGMOID" else (products * gamma + offset) ** degree


def _intercepts(node: Node, count: int) -> list[float]:
    """A converter may write more than are used."""
    return list(counted(node["rho"][:count], count, "rho"))


@operator("ai.onnx.ml.SVMRegressor", ranks="1|2")
def regressor(b: GraphBuilder, node: Node, x: Value) -> Value:
    node.keyword("post_transform", "NONE")  # ONNX Runtime would ignore any other
    rows, count = as_rows(b, x), node.get("n_supports", 0)
    features = _similarities(b, node, rows, count) if count else rows
    y = features @ _table(node, "coefficients", 1).T + _intercepts(node, 1)
    return b.where(y > 0, b.tensor(1.0), -1.0) if node.get("one_class") else y


def _pair_scores(b: GraphBuilder, node: Node, rows: Value, counts: Array) -> Value:
    """For each pair of classes i < j, a score that is positive where i wins.

    Each support vector has a coefficient against every class but its own. The vectors of each class are padded to one
    number, so that a single batched product weighs them all.
    """
    classes, total, most = counts.size, int(counts.sum()), int(counts.max())
    similarities = _similarities(b, node, rows, total)
    coefficients = _table(node, "coefficients", classes - 1)
    counted(coefficients[0].tolist(), total, "coefficients against each class")
    b.afford(8 * classes * classes * most, "the coefficients of its classes")
    places = np.minimum((np.cumsum(counts) - counts)[:, None] + np.arange(most), total - 1)
    weights = np.where((np.arange(most) < counts[:, None])[..., None], coefficients.T[places], 0)
    by_class = b.move_axis(b.gather(similarities, places, 1), 1, 0) @ weights
    against = b.flatten(b.move_axis(by_class, 0, 1))
    i, j = np.triu_indices(classes, 1)
    first, second = (b.gather(against, at, 1) for at in (i * (classes - 1) + j - 1, j * (classes - 1) + i))
    return first + second + _intercepts(node, i.size)


def _as_matrices(b: GraphBuilder, wins: Value, classes: int) -> Value:
    """From each pair's share for its first class, [row, i, j]: the share of i against j, and 0 where they are equal."""
    i, j = np.triu_indices(classes, 1)
    places = np.full((classes, classes), 2 * i.size)
    places[i, j], places[j, i] = np.arange(i.size), np.arange(i.size) + i.size
    return b.gather(b.pad(b.concat([wins, 1 - wins], 1), [0, 0], [0, 1]), places, 1)


def _coupled(b: GraphBuilder, pairwise: Value, classes: int) -> Value:
    """Each class's probability from those within pairs, by the second method of Wu, Lin and Weng (2004).

    It minimizes p·Qp one coordinate at a time. libsvm stops at a coarse tolerance, so each row must stop where it does.
    """
    pairwise = b.transpose(pairwise, [1, 2, 0])  # the rows fill a vector's lanes
    index, count = b.iota(classes)[:, None], pairwise.shape[2]
    diagonal = b.sum(pairwise * pairwise, 0)
    q = b.where(np.eye(classes, dtype=BOOL)[..., None], diagonal, -pairwise * b.transpose(pairwise, [1, 0, 2]))

    def sweep(_: Dim, p: Value) -> Step:
        gradient = b.sum(q * p, 1)
        unsettled = b.reduce("max", abs(gradient - b.sum(p * gradient, 0)), 0) >= 0.005 / classes

        def improve(i: Dim, p: Value, gradient: Value) -> Step:
            change = b.where(unsettled, (b.sum(p * gradient, 0) - gradient[i]) / diagonal[i], 0)
            p = p + b.where(b.map("equal", index, i), change, 0)
            return Step([p / (1 + change), (gradient + change * q[i]) / (1 + change)])

        return Step(b.loop(improve, [p, gradient], limit=classes)[:1], go=b.reduce("max", unsettled))

    (p,) = b.loop(sweep, [b.full([classes, count], 1 / classes)], limit=_MOST_SWEEPS)
    return b.transpose(p, [1, 0])


@operator("ai.onnx.ml.SVMClassifier", ranks="1|2")
def classifier(b: GraphBuilder, node: Node, x: Value) -> tuple[Value, Value]:
    rows, names = as_rows(b, x), b.constant(listed(node, "classlabels"))
    classes, counts = len(b.array(names)), np.array(node.get("vectors_per_class", []), int)
    transform = node.choice("post_transform", "NONE", POST_TRANSFORMS)
    if not counts.any():  # a linear model, with a row of coefficients for each class
        coefficients = _table(node, "coefficients", classes)
        scores = rows @ coefficients.T + _intercepts(node, 1)
        best = b.arg_reduce("max", scores, 1)
        if classes == 2 and not node.get("prob_a"):  # ONNX Runtime takes either score as one for the second class
            top = b.reduce("max", scores, 1)
            best = b.where(top >= 0.5 if (coefficients >= 0).all() else top > 0, 1, best)
        return b.gather(names, best), transform(b, scores)

    if classes < 2:
        raise ModelError("it needs at least two classes")
    counted(counts.tolist(), classes, "vectors_per_class")
    scores = _pair_scores(b, node, rows, counts)
    votes = b.sum(_as_matrices(b, b.cast(scores > 0, I32), classes), 2)
    labels = b.gather(names, b.arg_reduce("max", votes, 1))
    if node.get("prob_a"):
        pairs = classes * (classes - 1) // 2
        slope, offset = (counted(node[name][:pairs], pairs, name) for name in ("prob_a", "prob_b"))
        wins = b.clip(b.sigmoid(-(scores * slope + offset)), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return labels, transform(b, _coupled(b, _as_matrices(b, wins, classes), classes))
    if classes > 2:
        return labels, transform(b, scores)
    return labels, transform(b, b.concat([-scores, scores], 1))
