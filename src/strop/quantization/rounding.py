"""Builds the quantized graph that a plan describes."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from strop.builder.quantized import block_gather, block_matmul, hybrid
from strop.builder.replay import Replayer
from strop.ir.graph import Graph, Node, Value
from strop.ir.types import F32, I32, Quantization, TensorType
from strop.ops.base import Op
from strop.ops.linear import MatMul
from strop.ops.quantized import Dequantize
from strop.passes.engine import CHANNELS_LAST
from strop.passes.matching import PRODUCTS
from strop.quantization.layers import Layer
from strop.quantization.plan import Plan, Planner


class Rounding(Replayer):
    """Knows how to round a tensor and a layer."""

    def __init__(self, planner: Planner, plan: Plan) -> None:
        super().__init__(planner.graph)
        self.planner, self.plan, self.placement = planner, plan, plan.placement
        self.layers = {layer.end: layer for layer, choice in plan.choices.items() if choice.precision != "float"}

    def stored_type(self, old: Value) -> TensorType:
        assert self.planner.calibrated
        dtype, quantization = self.planner.calibrated.type_of(self.placement.rounded[old])
        return TensorType(dtype, old.shape, quantization)

    def stored(self, old: Value, real: Value) -> Value:
        type_ = self.stored_type(old)
        assert type_.quantization
        if isinstance(real.op, Dequantize) and real.operands[0].type == type_:
            return real.operands[0]
        return self.quantize(real, type_.dtype, type_.quantization)

    def layer(self, layer: Layer, x: Value) -> Value:
        """From its input as floats, to its result with the bias."""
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
                return self.add(op, self.dequantize(self.constant(rounded.stored.T, quantization=moved)), x)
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
    """`new[old]` is a tensor as most nodes see it: rounded, if an integer node made it."""

    def __init__(self, planner: Planner, plan: Plan) -> None:
        super().__init__(planner, plan)
        self._unrounded: dict[Value, Value] = {}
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

    def _rounded(self, old: Value, real: Value) -> Value:
        return self.dequantize(self.stored(old, real)) if old in self.placement.rounded else real

    def replay(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        is_integer = node in self.placement.integer
        if layer := self.layers.get(node):
            results: Sequence[Value] = [self.layer(layer, self.new[layer.input])]
        elif is_integer:
            results = self.copied(node, map(self._rounded, node.inputs, inputs))
        elif isinstance(node.op, PRODUCTS):  # a layer that stays float is spared its input's rounding too
            results = self.copied(node, map(self._unrounded.get, node.inputs, inputs))
        else:
            results = self.copied(node, inputs)
        if not is_integer:
            return results
        self._unrounded[node.outputs[0]] = results[0]
        return [self._rounded(node.outputs[0], results[0])]


def quantized(planner: Planner, plan: Plan, named: Mapping[str, Value]) -> Graph:
    """The tensors of `named`, which are the original graph's, keep their names as far as they still exist."""
    replayer, old = _Quantized(planner, plan).run(), planner.graph
    outputs = dict(zip(old.result_names, map(replayer.result, old.results), strict=True))
    graph = replayer.closed(replayer.inputs, outputs)
    live = {x.name: x for node in graph.nodes for x in node.outputs}
    count = len(replayer.nodes)
    for name in named:
        if name not in live and (image := live.get(name + CHANNELS_LAST)):
            live[name] = replayer.move_axis(image, -1, 1)
    kept = {name: live[name] for name in named if name in live} | {x.name: x for x in replayer.inputs} | outputs
    return replace(graph, nodes=(*graph.nodes, *replayer.nodes[count:]), named=kept)
