"""Builds the quantized graph that a plan describes."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from strop.builder.quantized import block_gather, block_matmul, hybrid
from strop.builder.replay import Replayer
from strop.ir.graph import Graph, Node, Value
from strop.ir.types import F32, I32, Array, Quantization, TensorType, integer_range
from strop.ops.base import Op
from strop.ops.elementwise import Map
from strop.ops.linear import MatMul
from strop.ops.quantized import Dequantize
from strop.passes.engine import CHANNELS_LAST
from strop.passes.matching import PRODUCTS, with_constant
from strop.quantization.channels import carriers, gated
from strop.quantization.layers import Layer
from strop.quantization.plan import Plan, Planner


class Rounding(Replayer):
    """Knows how to round a tensor and a layer."""

    def __init__(self, planner: Planner, plan: Plan) -> None:
        super().__init__(planner.graph)
        self.planner, self.plan, self.placement = planner, plan, plan.placement
        self.scales = planner.equalized.scales
        self.layers = {layer.end: layer for layer, choice in plan.choices.items() if choice.precision != "float"}

    def stored_type(self, old: Value) -> TensorType:
        assert self.planner.calibrated
        dtype, quantization = self.planner.calibrated.type_of(self.placement.rounded[old])
        return TensorType(dtype, old.shape, quantization)

    def stored(self, old: Value, scaled: Value) -> Value:
        type_ = self.stored_type(old)
        assert type_.quantization
        if isinstance(scaled.op, Dequantize) and scaled.operands[0].type == type_:
            return scaled.operands[0]
        return self.quantize(scaled, type_.dtype, type_.quantization)

    def divided(self, old: Value, real: Value) -> Value:
        """A tensor over its scales, which is how it is rounded, and how layers read and give it."""
        return self._times(real, 1 / self.scales[old]) if old in self.scales else real

    def restored(self, old: Value, scaled: Value) -> Value:
        return self._times(scaled, self.scales[old]) if old in self.scales else scaled

    def _times(self, x: Value, factors: Array) -> Value:
        """Always a new node: the builder would share one that is dead, and has left the graph."""
        return self._create(Map("mul"), (x, self.constant(factors)), (x.type,))[0]

    def layer(self, layer: Layer, x: Value) -> Value:
        """From its input as floats, to its result with the bias. Both are divided by their scales."""
        op, precision = layer.node.op, self.plan.choices[layer].precision
        assert isinstance(op, Op)
        if blocks := self.planner.blocks.get(layer):
            with self.at(layer.node.source):
                total = (block_gather if layer.is_table else block_matmul)(self, x, *blocks.packed)
            return total + self.planner.bias_beside_blocks(layer) if layer.has_bias else total
        step = 0.0
        if layer.node in self.placement.integer:
            stored = self.stored(layer.input, x)
            assert stored.quantization
            x, step = self.dequantize(stored), float(stored.quantization.scale)
        rounded = self.planner.weights(layer, precision, step)
        q = rounded.quantization
        weights = self.constant(rounded.stored, quantization=q)
        with self.at(layer.node.source):
            if layer.is_table:
                moved = q.transposed((1, 0))
                rows = self.add(op, self.dequantize(self.constant(rounded.stored.T, quantization=moved)), x)
                return self.divided(layer.output, rows)
            if precision == "dynamic":  # in LiteRT's steps, where a convolution with one scale has no zero point
                axes, asymmetric = ([-1], True) if isinstance(op, MatMul) else (range(1, x.rank), bool(np.ptp(q.scale)))
                total = hybrid(self, functools.partial(self.add, op), x, weights, axes, asymmetric=asymmetric)
            else:
                total = self.add(op, x, weights)
        if not step:
            return total + rounded.bias.astype(F32) if rounded.bias.any() else total
        steps = Quantization.of(q.scale * F32.type(step), 0, 0)
        return total + self.constant(steps.quantize(rounded.bias, I32), quantization=steps)


class _Quantized(Rounding):
    """`new[old]` is a tensor as most nodes see it: rounded, if an integer node made it.

    It is never divided by scales, so a name keeps its meaning. The multiplication that restores it is dead code where
    all its readers take the scaled form.
    """

    def __init__(self, planner: Planner, plan: Plan) -> None:
        super().__init__(planner, plan)
        self._unrounded: dict[Value, Value] = {}
        self.scaled: dict[Value, Value] = {}
        self._divided: dict[Value, Value] = {}
        self.inputs = list(map(self._input, planner.graph.parameters))

    def _has_integer_end(self, old: Value) -> bool:
        return self.planner.options.integer_io and old in self.placement.rounded

    def _input(self, old: Value) -> Value:
        if not self._has_integer_end(old):
            return self.new[old]
        stored = self.parameter(self.stored_type(old), old.name)
        self.new[old] = self.dequantize(stored)
        return stored

    def result(self, old: Value) -> Value:
        if self._has_integer_end(old):
            return self.stored(old, self.new[old])
        return self._unrounded.get(old, self.new[old])

    def _rounded(self, old: Value, scaled: Value) -> Value:
        return self.dequantize(self.stored(old, scaled)) if old in self.placement.rounded else scaled

    def _scaled(self, old: Value) -> Value:
        if old not in self.scales:
            return self.new[old]
        if old not in self._divided:
            self._divided[old] = self.scaled.get(old) or self.divided(old, self.new[old])
        return self._divided[old]

    def _gated(self, node: Node) -> Value | None:
        """The scaled result of a float product with a gate, which is often small, and so cheap to multiply."""
        if not (found := gated(node)) or not any(x in self.scales for x in (found[0], *node.outputs)):
            return None
        (x, gate), (result,) = found, node.outputs
        factors = self.scales.get(x, F32.type(1)) / self.scales.get(result, F32.type(1))
        return self._scaled(x) * (self.new[gate] * factors)

    def _operand(self, old: Value, node: Node, *, scaled: bool) -> Value:
        x = self._scaled(old)
        if node in self.placement.integer and old in self.placement.rounded:
            x = self._rounded(old, x)
        elif not scaled:
            return self.new[old]
        return x if scaled else self.restored(old, x)

    def _on_scaled(self, node: Node) -> Value:
        """For a node that the scales pass through. What it adds, or clips to, is divided by them too."""
        carried, scales = carriers(node), self.scales[node.outputs[0]]
        operands = [self._operand(x, node, scaled=x in carried) for x in node.inputs]
        for i, x in enumerate(node.inputs):
            if node.op.name in ("add", "sub", "min", "max") and x.data is not None and x.data.any():
                operands[i] = self.constant(x.data / scales)
        return self.copied(node, operands)[0]

    def _without_needless_clip(self, old: Value, scaled: Value) -> Value:
        """Scales give ReLU6 a bound for each channel, which kernels lack. Rounding saturates before any is reached."""
        if old in self.scales and old in self.placement.rounded and (found := with_constant(scaled, "min")):
            type_ = self.stored_type(old)
            assert type_.quantization
            if (type_.quantization.quantize(found[1], type_.dtype) == integer_range(type_.dtype)[1]).all():
                return found[0]
        return scaled

    def replay(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        is_integer, layer = node in self.placement.integer, self.layers.get(node)
        if layer or (is_integer and node in self.planner.equalized.passing):
            scaled = self.layer(layer, self._scaled(layer.input)) if layer else self._on_scaled(node)
            real = self.restored(node.outputs[0], scaled)
        elif is_integer:
            (real,) = self.copied(node, [self._operand(x, node, scaled=False) for x in node.inputs])
            scaled = self.divided(node.outputs[0], real)
        elif product := self._gated(node):
            scaled, real = product, self.restored(node.outputs[0], product)
        elif isinstance(node.op, PRODUCTS):  # a layer that stays float is spared its input's rounding too
            return self.copied(node, map(self._unrounded.get, node.inputs, inputs))
        else:
            return self.copied(node, inputs)
        (old,) = node.outputs
        if is_integer:
            self._unrounded[old] = real
            if old in self.placement.rounded:
                scaled = self._rounded(old, self._without_needless_clip(old, scaled))
                real = self.restored(old, scaled)
        if old in self.scales:
            self.scaled[old] = scaled
        return [real]


def quantized(planner: Planner, plan: Plan, named: Mapping[str, Value]) -> Graph:
    """The tensors of `named`, which are the original graph's, keep their names as far as they still exist."""
    replayer, old = _Quantized(planner, plan).run(), planner.graph
    outputs = dict(zip(old.result_names, map(replayer.result, old.results), strict=True))
    graph = replayer.closed(replayer.inputs, outputs)
    values = dict.fromkeys(x for node in graph.nodes for x in node.outputs)
    count = len(replayer.nodes)
    live = {x.name: replayer.restored(x, scaled) for x, scaled in replayer.scaled.items() if scaled in values}
    live |= {x.name: x for x in values}
    for name in named:
        if name not in live and (image := live.get(name + CHANNELS_LAST)):
            live[name] = replayer.move_axis(image, -1, 1)
    kept = {name: live[name] for name in named if name in live} | {x.name: x for x in replayer.inputs} | outputs
    return replace(graph, nodes=(*graph.nodes, *replayer.nodes[count:]), named=kept)
