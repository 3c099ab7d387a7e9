"""Decides each layer's precision."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from strop.errors import InputError
from strop.ir.graph import Graph, Value
from strop.ir.types import I16
from strop.quantization import weights
from strop.quantization.calibration import JOINING, Calibrated
from strop.quantization.layers import Layer, layers_of, named_sources
from strop.quantization.placement import Placement, place
from strop.quantization.preparing import prepared
from strop.quantization.samples import Sample
from strop.quantization.schemes import Options, Precision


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

    def calibrate(self, samples: Iterable[Sample]) -> None:
        others = self._place(self._outermost, lambda _: True).rounded if self.options.activations else {}
        self.calibrated = Calibrated(self.graph, self._outermost, others, samples, self.options)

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
        if not self._excluded.isdisjoint((layer.node.source, layer.end.source)):
            return Choice("float", "it is excluded")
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
            means = self.calibrated.means(layer.input) if self.calibrated and self.options.bias_correction else None
            per_channel = self.options.per_channel
            made = weights.rounded(layer, precision, per_channel=per_channel, input_step=input_step, means=means)
            self._weights[layer] = input_step, made
        return self._weights[layer][1]
