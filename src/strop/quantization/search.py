"""Finds the fewest layers to keep in floats for the error to stay within a bound."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np

from strop.display.progress import tracked
from strop.errors import InputError
from strop.ir.graph import Node, Value
from strop.ir.types import BOOL, TensorType
from strop.quantization.layers import Layer
from strop.quantization.plan import Plan, Planner
from strop.quantization.rounding import Rounding, quantized
from strop.quantization.trials import Trials
from strop.session import Session

_RANKING_SAMPLES = 8  # each is run once for every layer
_SWITCHES = "\0switches"  # no model has such an input


class _Switchable(Rounding):
    """The float graph with one more input, which turns on the rounding of each layer. So one compilation tries all."""

    def __init__(self, planner: Planner, plan: Plan) -> None:
        super().__init__(planner, plan)
        self.extras = [self.parameter(TensorType(BOOL, (len(self.layers),)), _SWITCHES)]
        self._positions = {layer: position for position, layer in enumerate(self.layers.values())}
        self._layer_inputs = {layer.input for layer in self.layers.values()}
        self._makers: dict[Value, Layer] = {}  # a rounding that no layer reads counts against the layer before it

    def _switched(self, layer: Layer, rounded: Value, real: Value) -> Value:
        return self.where(self.extras[0][self._positions[layer]], rounded, real)

    def replay(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        results = self.copied(node, inputs)
        if not (layer := self.layers.get(node)) and node not in self.placement.integer:
            return results
        (old,), (y,) = node.outputs, results
        if layer:
            scaled = self.layer(layer, self.divided(layer.input, self.new[layer.input]))
            y = self._switched(layer, self.restored(old, scaled), y)
        if maker := layer or next(filter(None, map(self._makers.get, node.inputs)), None):
            self._makers[old] = maker
            if old in self.placement.rounded and old not in self._layer_inputs:
                scaled = self.dequantize(self.stored(old, self.divided(old, y)))
                y = self._switched(maker, self.restored(old, scaled), y)
        return [y]


def _worst_first(planner: Planner, trials: Trials) -> list[Layer]:
    """The relative error breaks the ties of a coarse metric, such as a count of wrong labels."""
    switchable = _Switchable(planner, planner.plan()).run()
    layers = list(switchable.layers.values())
    with Session(switchable.closed(), seed=0, cache=False) as session:
        losses = {
            layer: trials.errors(session, _RANKING_SAMPLES, {_SWITCHES: np.arange(len(layers)) == position})
            for position, layer in enumerate(tracked(layers, "finding the layers that lose the most"))
        }
    return sorted(layers, key=losses.__getitem__, reverse=True)


def measured(planner: Planner, plan: Plan, trials: Trials) -> float:
    with Session(quantized(planner, plan, {}), seed=0, cache=False) as session:
        return trials.errors(session)[0]


def within(planner: Planner, trials: Trials, bound: float) -> Plan:
    """For when the first plan's error was too large. Each trial compiles, so they double, then bisect."""
    ranked = _worst_first(planner, trials)

    @functools.cache
    def error_with(count: int) -> float:
        return measured(planner, planner.plan(ranked[:count]), trials)

    too_few, enough = 0, min(1, len(ranked))
    while error_with(enough) > bound:
        if enough == len(ranked):
            raise InputError(
                f"the error cannot be {bound:g}: it is {error_with(enough):.3g} with every layer in floats"
            )
        too_few, enough = enough, min(2 * enough, len(ranked))
    count = bisect.bisect_left(range(enough), True, too_few + 1, key=lambda count: error_with(count) <= bound)
    return planner.plan(ranked[:count])
