"""Compares two models, or one on two back ends, tensor by tensor."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from strop.analysis.comparing.layers import Layer, Probe, chunks
from strop.analysis.comparing.matching import Evidence, match_layers, match_outputs
from strop.analysis.comparing.measures import INCOMPARABLE, Difference, measure
from strop.analysis.comparing.sides import Side
from strop.analysis.comparing.similarity import Order, Similarity, arranged
from strop.ir.graph import Graph
from strop.ir.types import Array, show_shape

_FLOAT_SNR, _QUANTIZED_SNR = 50.0, 20.0
_RECOVERY = 20  # dB. Rounding noise seldom shrinks that much from one layer to the next.


@dataclass(frozen=True)
class Row:
    """A tensor of the first model against its counterpart. `recovers` is for one whose difference does not last."""

    name: str
    node: str
    shape: tuple[int, ...]
    other_name: str | None
    other_node: str
    other_shape: tuple[int, ...] | None
    matched_by: Evidence | None
    gap: Difference
    recovers: bool = False

    def __str__(self) -> str:
        other = f" (in B: {self.other_name!r})" * (self.other_name != self.name)
        return f"{self.name!r}{other}, from {self.node}, with {self.gap.snr:.1f} dB"


@dataclass(frozen=True)
class Comparison:
    """`layer_counts` are the numbers of layers in the two models, of which `layers` are those that matched."""

    min_snr: float
    outputs: list[Row]
    layers: list[Row]
    layer_counts: tuple[int, int] | None

    def diverges(self, row: Row) -> bool:
        return row.gap.snr < self.min_snr

    @property
    def agree(self) -> bool:
        return not any(map(self.diverges, self.outputs))

    def remark(self, row: Row) -> str:
        if row.other_shape is None:
            return "B has no such output"
        if math.prod(row.shape) != math.prod(row.other_shape):
            remarks = [f"B has {show_shape(row.other_shape)}"]
        else:
            remarks = [f"{row.gap.not_finite:,} not finite"] * bool(row.gap.not_finite)
        if self.diverges(row):
            remarks.insert(0, "differs, but recovers" if row.recovers else "diverges")
        return "; ".join(remarks)

    def coverage(self) -> str:
        if self.layer_counts is None:
            return "the layers were not compared"
        a, b = self.layer_counts
        return f"layers ({len(self.layers):,} matched, of {a:,} in A and {b:,} in B)"

    def verdict(self) -> list[str]:
        worst = min((row.gap.snr for row in self.outputs), default=math.inf)
        closeness = "they are equal" if worst == math.inf else f"the worst has {worst:.1f} dB"
        lines = [f"the outputs {'agree' if self.agree else 'diverge'}: {closeness}, and the bar is {self.min_snr:g} dB"]
        if first := self.first_diverging:
            lines.append(f"the first layer to diverge is {first}")
        elif self.layers:
            where = "where layers are fused, or in those that found no match"
            lines.append("no layer diverges" + f", so the difference arises {where}" * (not self.agree))
        if passing := [row for row in self.layers if row.recovers]:
            lines.append(f"layers that differ, though the next ones agree: {len(passing)}, starting with {passing[0]}")
        return lines

    @property
    def first_diverging(self) -> Row | None:
        return next((row for row in self.layers if self.diverges(row) and not row.recovers), None)


def compare(
    sides: tuple[Side, Side], feeds: Sequence[Mapping[str, Array]], min_snr: float | None, with_layers: bool
) -> Comparison:
    a, b = sides
    if min_snr is None:
        min_snr = _QUANTIZED_SNR if a.quantized or b.quantized else _FLOAT_SNR
    outputs = list(_output_rows(a.outputs(feeds[0]), b.outputs(feeds[1])))
    if not (with_layers and isinstance(a.known, Graph) and isinstance(b.known, Graph)):
        return Comparison(min_snr, outputs, [], None)
    first, second = Probe(a.known, feeds[0], a.opening), Probe(b.known, feeds[1], b.opening)
    rows = _layer_rows(first, second, same=a.known is b.known)
    layers = _with_recoveries(first.layers, rows, min_snr)
    return Comparison(min_snr, outputs, layers, (len(first.layers), len(second.layers)))


def _gap(a: Array, b: Array, order: Order) -> Difference:
    return measure(a, arranged(b, order).reshape(a.shape)) if a.size == b.size else INCOMPARABLE


def _output_rows(first: Mapping[str, Array], second: Mapping[str, Array]) -> Iterator[Row]:
    similarity, names = Similarity(first.values(), second.values()), list(second)
    matches = match_outputs(list(first), names, similarity)
    for number, (name, a) in enumerate(first.items()):
        if number not in matches:
            yield Row(name, "", a.shape, None, "", None, None, INCOMPARABLE)
            continue
        other, evidence = matches[number]
        b = second[names[other]]
        order = None if a.shape == b.shape else similarity.between(number, other)[1]
        yield Row(name, "", a.shape, names[other], "", b.shape, evidence, _gap(a, b, order))


def _layer_rows(first: Probe, second: Probe, same: bool) -> dict[Layer, Row]:
    pairs: list[tuple[Layer, Layer, Evidence, Order]]
    if same:
        pairs = [(a, b, "name", None) for a, b in zip(first.layers, second.layers, strict=True)]
    else:
        similarity = Similarity(first.all_arrays(), second.all_arrays())
        matches = sorted(match_layers(first.layers, second.layers, similarity).items())
        pairs = [(first.layers[a], second.layers[b], how, similarity.between(a, b)[1]) for a, (b, how) in matches]
    rows: dict[Layer, Row] = {}
    for part in chunks(first.bytes_of(pair[0]) for pair in pairs):
        rows |= _measured(first, second, pairs[part])
    return rows


def _measured(first: Probe, second: Probe, pairs: Sequence[tuple[Layer, Layer, Evidence, Order]]) -> dict[Layer, Row]:
    arrays = first.arrays([pair[0] for pair in pairs]), second.arrays([pair[1] for pair in pairs])
    rows = {}
    for (a, b, evidence, order), x, y in zip(pairs, *arrays, strict=True):
        shared = [name for name in a.names if name in b.names]
        name, other = (shared or a.names)[0], (shared or b.names)[0]
        rows[a] = Row(name, a.source, x.shape, other, b.source, y.shape, evidence, _gap(x, y, order))
    return rows


def _with_recoveries(layers: Sequence[Layer], rows: Mapping[Layer, Row], min_snr: float) -> list[Row]:
    """If all that follows a diverging layer agrees, a converter has most likely just moved a scale or a clamp."""
    worst_after: dict[Layer, list[float]] = defaultdict(list)
    kept = []
    for layer in reversed(layers):
        after = min(worst_after[layer], default=None)
        if row := rows.get(layer):
            snr = row.gap.snr
            recovers = after is not None and snr < min_snr <= after and after >= snr + _RECOVERY
            after = after if recovers else snr
            if not recovers or row.matched_by != "place":  # else the match was a wrong guess
                kept.append(replace(row, recovers=recovers))
        if after is not None:
            for parent in layer.parents:
                worst_after[parent].append(after)
    return kept[::-1]
