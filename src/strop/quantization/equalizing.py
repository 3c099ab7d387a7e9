"""Chooses a scale for each channel of the activations, so that narrow channels get more of the integers' steps.

A tensor is held divided by its scales, and the weights that read it are multiplied by them. That makes the weights less
even, so the scales are chosen by an estimate of the noise from both. Where layers absorb the scales, this is
cross-layer equalization (Nagel and others, 2019). Where a multiplication applies them, it is SmoothQuant (Xiao and
others, 2023).
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from strop.ir.graph import Graph, Node, Value
from strop.ir.types import F32, I8, Array, integer_range
from strop.ops.composites import Activation, Mean
from strop.ops.elementwise import Elementwise
from strop.ops.spatial import ConvTranspose
from strop.passes.matching import per_channel, with_constant
from strop.quantization.channels import Group, carriers, same_channels, upper_bound
from strop.quantization.layers import Layer
from strop.quantization.noise import Noise, least_noisy
from strop.quantization.ranges import Range, calibrated
from strop.quantization.schemes import Options
from strop.quantization.statistics import Statistics, channel_count

_MARGIN = 3  # standard deviations, by which other inputs may exceed a channel's range
_FEWEST_ROWS = 128  # fewer say too little of a channel's range
_WIDEST_RATIO = 2.0**12  # between two scales
_LEAST_GAIN = 1.25  # in the power of the noise
_WORTH_MULTIPLYING = 1e-4  # the share of the signal's power by which the noise must fall, where scales are not free
_LEAST_IMPORTANCE = 0.01  # of a channel, beside the mean, since the estimate is rough
_UNCORRECTED = 0.1  # the share of an input's power that bias correction misses, as its mean drifts
_PAIRED_REACH = 1.4  # about how much wider the steps are for weights whose neighbours must not saturate


@dataclass
class Equalized:
    """Tensors are divided by their `scales`, and then span their `ranges`. The scales pass through some nodes."""

    scales: dict[Value, Array] = field(default_factory=dict)
    ranges: dict[Value, Range] = field(default_factory=dict)
    passing: set[Node] = field(default_factory=set)


class Equalizer:
    """`seen` has the inputs of the layers, and the other tensors that are rounded. Noise is relative to the signal."""

    def __init__(
        self, graph: Graph, layers: Sequence[Layer], seen: Mapping[Value, Statistics], options: Options
    ) -> None:
        self._seen, self._options, self._dtype = seen, options, options.activations or I8
        self._makers = {layer.output: layer for layer in layers}
        self._readers: defaultdict[Value, list[Layer]] = defaultdict(list)
        for layer in layers:
            self._readers[layer.input].append(layer)
        least, most = integer_range(self._dtype)
        self._steps = most - least
        self._importance = _importance(graph, layers, seen)
        self._scales: dict[Value, Array] = {}

    def run(self, groups: Sequence[Group], rounded: Collection[Value]) -> Equalized:
        """Only the groups that gain are scaled."""
        spans: dict[Group, dict[Value, Array]] = {}
        for group in groups:
            tensors = [x for x in group.channels if x in rounded or self._readers[x]]
            is_known = any(self._seen[x].rows >= _FEWEST_ROWS for x in tensors)
            if is_known and not (group.multiplies and self._options.integer_io):
                spans[group] = {x: self._spans(x) for x in tensors}
        # With one step for all its weights, a layer ties the choice for its input to that for its result.
        for _ in range(1 if self._options.per_channel else 3):
            for group in spans:
                self._choose(group, spans[group])
        result = Equalized(self._scales)
        for group in [group for group in spans if not self._scales.keys().isdisjoint(group.channels)]:
            result.passing.update(group.passing)
            for x, own in spans[group].items():
                below, above = (own / self._scales[x]).max(1).tolist()
                result.ranges[x] = -below, above
        return result

    def _choose(self, group: Group, spans: Mapping[Value, Array]) -> None:
        self._scales = {x: scales for x, scales in self._scales.items() if x not in group.channels}
        noises = list(self._noises(group, spans))
        scales = _within_bounds(group, spans, least_noisy(noises, group.size, _WIDEST_RATIO))
        before, after = (sum(noise.power(trial) for noise in noises) for trial in (np.ones(group.size), scales))
        if after * _LEAST_GAIN < before and (not group.multiplies or before - after > _WORTH_MULTIPLYING):
            self._scales |= {x: scales[channels].astype(F32) for x, channels in group.channels.items()}

    def _noises(self, group: Group, spans: Mapping[Value, Array]) -> Iterator[Noise]:
        for x, own in spans.items():
            importance = self._importance_of(x)
            costs = importance / (importance @ self._seen[x].powers or 1)
            yield Noise(group.channels[x], own / self._steps, costs, -1, sides=True)
        for x, channels in group.channels.items():
            for layer in self._readers[x]:
                if self._options.per_channel:
                    yield from self._of_rows(layer, channels)
                else:
                    yield self._of_all_weights(layer, channels, 1)
            if x in self._makers and not self._options.per_channel:
                yield self._of_all_weights(self._makers[x], channels, -1)

    def _importance_of(self, x: Value) -> Array:
        return self._importance.get(x, np.ones(channel_count(x)))

    def _weight_costs(self, layer: Layer) -> tuple[Array, Array]:
        """An error in a weight costs the product of these: [groups, inputs] and [groups, outputs]."""
        seen, importance = self._seen[layer.input], self._importance_of(layer.output)
        # A bias cancels the effect of the input's mean, unless each position of the result has its own taps.
        is_centred = self._options.bias_correction and not isinstance(layer.node.op, ConvTranspose)
        powers = seen.variances + _UNCORRECTED * seen.powers if is_centred else seen.powers
        inputs = powers * math.prod(layer.weights.shape[:-2])
        outputs = importance / (importance @ layer.variances(seen.powers) or 1)
        return inputs.reshape(layer.groups, -1), outputs.reshape(layer.groups, -1)

    def _of_rows(self, layer: Layer, channels: Array) -> Iterator[Noise]:
        """For weights with a step for each output. Those of a depthwise layer absorb any scale at no cost."""
        if layer.weights.shape[-2] > 1:
            parts = zip(channels.reshape(layer.groups, -1), _steps(layer), *self._weight_costs(layer), strict=True)
            for own, steps, inputs, outputs in parts:
                yield Noise(own, (steps * np.sqrt(outputs)).T, inputs, 1)

    def _of_all_weights(self, layer: Layer, channels: Array, exponent: int) -> Noise:
        """For weights that share one step, by the scales of the input (1) or of the result (−1)."""
        inputs, outputs = self._weight_costs(layer)
        before = self._scales.get(layer.input, np.ones(inputs.size)).reshape(inputs.shape)
        after = self._scales.get(layer.output, np.ones(outputs.size)).reshape(outputs.shape)
        steps = _steps(layer) * before[..., None] / after[:, None]
        inputs, outputs = inputs / before**2, outputs * after**2
        if exponent > 0:
            return Noise(channels, steps.max(2).reshape(1, -1), (inputs * outputs.sum(1, keepdims=True)).ravel(), 1)
        return Noise(channels, steps.max(1).reshape(1, -1), (outputs * inputs.sum(1, keepdims=True)).ravel(), -1)

    def _spans(self, x: Value) -> Array:
        """How far each channel must be able to reach below zero, and above: as far as without scales, or else well
        beyond what the samples show. To saturate costs far more than to round coarsely."""
        seen = self._seen[x]
        low, high = calibrated(seen, self._options, self._dtype)
        wanted = np.stack([-seen.lows, seen.highs]).clip(0) + _MARGIN * self._deviations(x)
        return np.asarray(np.minimum(wanted, [[-low], [high]]))

    def _deviations(self, x: Value) -> Array:
        """Those before the activation function, where a channel that the samples hardly turned on varies as much."""
        own, factor = np.sqrt(self._seen[x].variances), np.ones(1)
        while x not in self._makers:
            varying = [operand for operand in x.operands if operand.data is None]
            if not isinstance(x.op, Elementwise) or [operand.shape for operand in varying] != [x.shape]:
                return own
            if (found := with_constant(x, "mul")) and (vector := per_channel(found[1])) is not None:
                factor = factor * np.abs(vector)
            x = varying[0]
        layer = self._makers[x]
        return np.asarray(np.maximum(own, factor * np.sqrt(layer.variances(self._seen[layer.input].variances))))


def _within_bounds(group: Group, spans: Mapping[Value, Array], scales: Array) -> Array:
    """After ReLU6, rounding must saturate before any channel reaches its bound. So those that may reach it get 1."""
    needs = np.zeros(group.size)
    for x, (_, above) in spans.items():
        if bound := upper_bound(x):
            np.maximum.at(needs, group.channels[x], above / bound)
    return np.asarray(np.minimum(scales * ((needs / scales).max() or 1), 1).clip(1 / _WIDEST_RATIO))


def _steps(layer: Layer) -> Array:
    """The step that each weight would need, as [groups, inputs, outputs]."""
    return layer.peaks() * ((_PAIRED_REACH if layer.weights.shape[-2] > 1 else 1) / 127)


def _importance(graph: Graph, layers: Sequence[Layer], seen: Mapping[Value, Statistics]) -> dict[Value, Array]:
    """What an error in each channel of a tensor costs, by the weights of the layers that follow, if there are any."""
    found: dict[Value, Array] = {}
    by_end = {layer.end: layer for layer in layers}
    for node in reversed(graph.nodes):
        after = found.get(node.outputs[0]) if node.outputs else None
        if layer := by_end.get(node):
            gains, powers = layer.gains(after), seen[layer.input].powers
            gains = gains / (gains @ powers or 1)
            gains += _LEAST_IMPORTANCE / (powers.sum() or 1)
            found[layer.input] = found.get(layer.input, 0) + gains
        elif after is not None and not isinstance(node.op, Mean):  # which averages the noise away
            carried = node.inputs[:1] if isinstance(node.op, Activation) else carriers(node)
            for x, own, results in same_channels(node, carried):
                found[x] = found.get(x, 0) + np.bincount(own, after[results], channel_count(x))
    return found
