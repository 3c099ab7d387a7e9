"""Einstein sums, as one batched matrix product for each pair of operands."""

import re
from collections import Counter
from collections.abc import Sequence

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.ir.dims import product
from strop.ir.graph import Value

Labelled = tuple[Value, list[str]]

_TERM = r"[^\W\d]*+(\.\.\.)?[^\W\d]*+"


def _labels(term: str, spread: int) -> list[str]:
    """A label for each axis. An ellipsis covers `spread` axes, which are numbered from the last so as to broadcast."""
    before, ellipsis, after = term.partition("...")
    return [*before, *(f".{i}" for i in reversed(range(spread if ellipsis else 0))), *after]


def _arranged(b: GraphBuilder, operand: Labelled, labels: list[str]) -> Value:
    """With its axes in the order of `labels`, and size 1 for those that it lacks."""
    x, own = operand
    x = b.transpose(x, [own.index(label) for label in labels if label in own])
    return b.unsqueeze(x, [axis for axis, label in enumerate(labels) if label not in own])


def _diagonals(b: GraphBuilder, x: Value, labels: list[str]) -> Labelled:
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            first = labels.index(label)
            second = labels.index(label, first + 1)
            x = b.transpose(x, [*(axis for axis in range(x.rank) if axis not in (first, second)), first, second])
            with b.rules() as rules:
                size = rules.equal(x.shape[-1], x.shape[-2], f"the axes labelled {label!r}")
            x = b.narrow(b.reshape(x, [*x.shape[:-2], size * size]), -1, 0, size, size + 1)
            labels = [*(other for axis, other in enumerate(labels) if axis not in (first, second)), label]
    return x, labels


def _summed(b: GraphBuilder, operand: Labelled, needed: set[str]) -> Labelled:
    x, labels = operand
    unused = [axis for axis, label in enumerate(labels) if label not in needed]
    return b.sum(x, unused), [label for label in labels if label in needed]


def _contracted(b: GraphBuilder, left: Labelled, right: Labelled, needed: set[str]) -> Labelled:
    """One batched matrix product."""
    left, right = _summed(b, left, needed | set(right[1])), _summed(b, right, needed | set(left[1]))
    batch = [label for label in left[1] if label in right[1] and label in needed]
    inner = [label for label in left[1] if label not in needed]
    rows, columns = ([label for label in own if label not in batch + inner] for _, own in (left, right))
    labels, first, last = batch + rows + columns, len(batch), len(batch) + len(rows)
    if not inner:
        return _arranged(b, left, labels) * _arranged(b, right, labels), labels
    x, y = _arranged(b, left, batch + rows + inner), _arranged(b, right, batch + inner + columns)
    heights, widths = x.shape[first:last], y.shape[first + len(inner) :]
    depths = b.broadcast_shape(x.shape[last:], y.shape[first : first + len(inner)])
    x = b.reshape(b.expand(x, x.shape[:last] + depths), [*x.shape[:first], product(heights), product(depths)])
    y = b.reshape(b.expand(y, y.shape[:first] + depths + widths), [*y.shape[:first], product(depths), product(widths)])
    result = x @ y
    return b.reshape(result, result.shape[:first] + heights + widths), labels


def einsum(b: GraphBuilder, equation: str, inputs: Sequence[Value]) -> Value:
    if not re.fullmatch(rf"{_TERM}(,{_TERM})*(->{_TERM})?", equation.replace(" ", "")):
        raise ModelError(f"cannot read the equation {equation!r}")
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    spreads = [x.rank - len(term.replace("...", "")) for x, term in zip(inputs, terms, strict=False)]
    labelled = [_labels(term, spread) for term, spread in zip(terms, spreads, strict=False)]
    if len(terms) != len(inputs) or any(len(labels) != x.rank for x, labels in zip(inputs, labelled, strict=True)):
        raise ModelError(f"the equation {equation!r} does not suit {', '.join(str(x.type) for x in inputs)}")
    if not arrow:
        wanted = "..." + "".join(sorted(c for c, count in Counter(given).items() if count == 1 and c.isalpha()))
    output = _labels(wanted, max(spreads))
    if len(set(output)) < len(output) or not set(wanted.replace("...", "")) <= set(given):
        raise ModelError(f"the result of the equation {equation!r} has labels that repeat, or that no input has")
    result, *rest = (_diagonals(b, b.widened(x), labels) for x, labels in zip(inputs, labelled, strict=True))
    while rest:
        operand = rest.pop(0)
        result = _contracted(b, result, operand, set(output).union(*(labels for _, labels in rest)))
    return b.restore_type(_arranged(b, _summed(b, result, set(output)), output), inputs[0].dtype)
