"""Decides each layer's precision."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from strop.errors import InputError
from strop.ir.graph import Graph, Value
from strop.ir.types import F32, I16, Array
from strop.quantization import mixing, weights
from strop.quantization.calibration import JOINING, Calibrated
from strop.quantization.compensating import Blocks, loss
from strop.quantization.equalizing import Equalized
from strop.quantization.layers import Layer, layers_of, named_sources
from strop.quantization.placement import Placement, place
from strop.quantization.preparing import prepared
from strop.quantization.samples import Sample
from strop.quantization.schemes import Options, Precision
from strop.quantization.sensitivity import Sensitivities


@dataclass(frozen=True)
class Choice:
    """`reason` says why a layer does not have the precision that was asked for."""

    precision: Precision
    reason: str = ""


@dataclass(frozen=True)
class Plan:
    choices: dict[Layer, Choice]
    placement: Placement


class Planner:
    """Holds what all the plans for one graph share."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self.options = options
        self._excluded = named_sources(graph, options.exclude)
        self.graph = prepared(graph)
        self.layers = list(layers_of(self.graph))
        if not self.layers:
            raise InputError(
                "there is nothing to quantize: no convolution, matrix product or embedding of the model has finite "
                "float weights. It may be quantized already"
            )
        nodes = set(self.graph.nodes)
        self._outermost = [layer for layer in self.layers if layer.node in nodes and not layer.is_table]
        self._weights: dict[Layer, tuple[float, weights.Rounded]] = {}
        self.calibrated: Calibrated | None = None
        in_blocks = options.scheme == "weights-int4"
        self._in_blocks = [x for x in self.layers if in_blocks and mixing.suits(x) and not self._is_excluded(x)]
        self._sensitivities: Sensitivities | None = None

    def calibrate(self, samples: Iterable[Sample]) -> None:
        placement = self._place(self._outermost, lambda _: True) if self.options.activations else Placement()
        if self._in_blocks:
            self._sensitivities = Sensitivities(self.graph, self._in_blocks)
            samples = self._sensitivities.observing(samples)
        layers = [layer for layer in self._outermost if layer not in self._in_blocks or layer.has_bias]
        self.calibrated = Calibrated(self.graph, layers, placement, samples, self.options)

    @cached_property
    def blocks(self) -> dict[Layer, Blocks]:
        """The weights of the layers that the block kernels run. It must not be read before calibration."""
        seen, self._sensitivities = self._sensitivities, None  # they take about as much memory as the weights
        return mixing.mixed(self._in_blocks, int(self.options.block_size), self.options.bits, seen)

    @property
    def equalized(self) -> Equalized:
        return self.calibrated.equalized if self.calibrated else Equalized()

    def _is_excluded(self, layer: Layer) -> bool:
        return not self._excluded.isdisjoint((layer.node.source, layer.end.source))

    def why_not_rounded(self, x: Value) -> str:
        return self.calibrated.why_not_rounded(x) if self.calibrated and self.options.activations else ""

    def _place(self, layers: Iterable[Layer], suits: Callable[[Value], bool]) -> Placement:
        nodes = {layer.node for layer in layers}
        return place(self.graph, nodes, self._excluded, suits, to_ends=self.options.integer_io)

    def plan(self, lossy: Collection[Layer] = ()) -> Plan:
        """The `lossy` layers stay float."""
        choices = {x: Choice("float", "it loses too much") if x in lossy else self._choice(x) for x in self.layers}
        if not self.options.activations:
            return Plan(choices, Placement())
        in_integers = [layer for layer, choice in choices.items() if choice.precision == self.options.scheme]
        return Plan(choices, self._place(in_integers, lambda x: not self.why_not_rounded(x)))

    def _choice(self, layer: Layer) -> Choice:
        scheme = self.options.scheme
        if self._is_excluded(layer):
            return Choice("float", "it is excluded")
        if layer in self.blocks:
            return Choice("weights-int4" if self.blocks[layer].bits == 4 else "weights-int8")
        if scheme.startswith("weights"):
            return Choice(scheme if weights.block_of(layer) else "weights-int8")
        if layer.is_table or (scheme == "dynamic" and not layer.is_dense):
            return Choice("weights-int8")
        if not (reason := self.why_not_rounded(layer.input)):
            return Choice(scheme)
        if reason == JOINING:  # then the weights make up for it, and would suffer as much
            return Choice("float", f"its input {reason}")
        unseen = layer not in self._outermost and layer.is_dense and self.options.activations != I16
        return Choice("dynamic" if unseen else "weights-int8", f"its input {reason}")

    def weights(self, layer: Layer, precision: Precision, input_step: float) -> weights.Rounded:
        """Kept, since a search builds the graph many times."""
        if layer not in self._weights or self._weights[layer][0] != input_step:
            before, after = map(self.equalized.scales.get, (layer.input, layer.output))
            made = weights.rounded(
                layer.rescaled(before, after),
                precision,
                per_channel=self.options.per_channel,
                input_step=input_step,
                means=self._means(layer),
                covariance=self.calibrated.covariances.get(layer) if self.calibrated else None,
                scales=before,
            )
            self._weights[layer] = input_step, made
        return self._weights[layer][1]

    def bias_beside_blocks(self, layer: Layer) -> Array:
        """A layer that has none gets none: that would be one more step, and its rounding is compensated already."""
        means = self._means(layer) if layer.has_bias else None
        if means is None:
            return layer.bias
        lost = layer.weights - self.blocks[layer].real()
        return np.asarray(layer.bias + np.broadcast_to(means, len(lost)) @ lost, F32)

    def _means(self, layer: Layer) -> Array | None:
        return self.calibrated.means(layer.input) if self.calibrated and self.options.bias_correction else None

    def weight_error(self, plan: Plan) -> float:
        """‖rounded − float‖ / ‖float‖ over the weights that a plan rounds, once its graph has been built."""
        error = size = 0.0
        for layer, choice in plan.choices.items():
            if choice.precision != "float":
                if blocks := self.blocks.get(layer):
                    error += loss(layer.weights, blocks, [])
                    size += weights.sum_of_squares(layer.weights)
                else:
                    error += self._weights[layer][1].squared_error
                    size += self._weights[layer][1].squared_size
        return math.sqrt(error / (size or 1))
