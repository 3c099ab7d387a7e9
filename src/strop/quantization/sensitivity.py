"""Learns from samples how much an error in each weight would change the model's outputs.

To second order, errors e in the weights of one of a layer's outputs cost eᵀ H e. Here H = Σ g² x xᵀ over the rows x of
its inputs, where g² is the mean square of the gradient at that row's results. The gradient is that of the outputs in a
random direction, so one backward pass measures every layer, in units that they all share.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import UnsupportedError
from strop.ir.graph import Graph, Value
from strop.ir.types import F32, U32, Array, is_float
from strop.passes import gradients
from strop.passes.gradients.engine import Differentiator
from strop.quantization import decoders
from strop.quantization.layers import Layer, layers_of
from strop.quantization.samples import Sample
from strop.session import Session

_LONGEST_SPAN = 2048  # inputs. Correlations between spans are left out, so that time and memory follow the weights


def place_of(layer: Layer) -> Hashable:
    """Equal for layers that read the same memory in the same way, in any rewritten form of the graph."""
    return layer.is_table, layer.weights.ctypes.data, layer.weights.shape, layer.weights.strides


class Sensitivities:
    """`hessians` has those of each span, by `place_of` a layer. If they are not `comparable`, g² was taken as 1."""

    def __init__(self, graph: Graph, layers: Iterable[Layer]) -> None:
        self._graph, wanted = gradients.prepared(graph), set(map(place_of, layers))
        outermost = set(self._graph.nodes)
        self._layers = [x for x in layers_of(self._graph) if x.node in outermost and place_of(x) in wanted]
        self._is_decoder = decoders.is_decoder(graph)
        self.hessians: dict[Hashable, list[Array]] = {}
        self.comparable = True

    def observing(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Passes the samples on."""
        if not self._layers:
            yield from samples
            return
        try:
            probe = self._probe()
        except UnsupportedError:  # an operator has no gradient
            self.comparable = False
            probe = self._probe()
        with Session(probe, seed=0, cache=False) as session:
            for sample in samples:
                results = sample.run(session)
                for i, layer in enumerate(self._layers):
                    self._add(layer, results.get(f"x{i}"), results[f"g{i}"])
                yield sample

    def _probe(self) -> Graph:
        """Gives each layer's g², and each product's input."""
        graph, results = self._graph, [layer.node.outputs[0] for layer in self._layers]
        b = Differentiator(graph)
        tape = b.record(graph, b.new, results if self.comparable else [])
        ends = dict(zip(graph.result_names, graph.results, strict=True))
        if self._is_decoder:
            seeds = [(ends["logits"], _divergent_direction(b, b.new[ends["logits"]]))]
        else:
            seeds = [(y, _relative_direction(b, b.new[y])) for y in ends.values() if is_float(y.dtype)]
        sums, outputs = b.backward(tape, seeds), {}
        for i, (layer, y) in enumerate(zip(self._layers, results, strict=True)):
            g = sums.total(y) if self.comparable else None
            self.comparable &= g is not None
            outputs[f"g{i}"] = b.full(y.shape[:-1], 1, F32) if g is None else b.mean(g * g, -1)
            if not layer.is_table:
                outputs[f"x{i}"] = b.new[layer.input]
        return b.closed(outputs=outputs)

    def _add(self, layer: Layer, x: Array | None, squares: Array) -> None:
        """Rows that are not finite count for nothing."""
        depth, channels = layer.weights.shape
        spans, squares = _spans(depth), np.nan_to_num(squares.reshape(-1, 1), posinf=0)
        totals = self.hessians.setdefault(place_of(layer), [np.zeros((x.stop - x.start,) * 2, F32) for x in spans])
        if x is None:  # of a table, any row is taken to be as likely
            for total in totals:
                total[np.diag_indices_from(total)] += squares.sum() / channels
            return
        with np.errstate(all="ignore"):
            rows = x.reshape(-1, depth) * np.sqrt(squares)
            rows = rows[np.isfinite(np.einsum("ij,ij->i", rows, rows))]
            for total, span in zip(totals, spans, strict=True):
                part = rows[:, span]
                total += part.T @ part


def _spans(depth: int) -> Sequence[slice]:
    length = math.ceil(depth / math.ceil(depth / _LONGEST_SPAN))
    return [slice(start, min(start + length, depth)) for start in range(0, depth, length)]


def _random_signs(b: GraphBuilder, y: Value) -> Value:
    """±1 for each element, from a hash of its place and its bits."""
    bits = b.reshape(b.cast(b.iota(y.size), U32), y.shape) * 0x9E3779B1 + b.bitcast(y, U32)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * factor
    return b.cast(bits >> 31, F32) * 2 - 1


def _relative_direction(b: GraphBuilder, output: Value) -> Value:
    """A change's part in this direction has, on average, the square of its relative size."""
    y = b.cast(output, F32)
    y = b.where(abs(y) < 1e18, y, 0)  # a mask does not count
    return b.cast(_random_signs(b, y) / b.clip(b.map("sqrt", b.sum(y * y)), low=1e-12), output.dtype)


def _divergent_direction(b: GraphBuilder, logits: Value) -> Value:
    """Likewise, twice the Kullback-Leibler divergence that it causes: the covariance is diag(p) − p pᵀ."""
    p = b.softmax(b.cast(logits, F32))
    noise = b.map("sqrt", p) * _random_signs(b, b.cast(logits, F32))
    return b.cast(noise - p * b.sum(noise, -1, keep=True), logits.dtype)
