"""Walks a network or a body, and hands each layer to what lowers it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.common import custom
from strop.formats.openvino.read.model import Layer, Network, Source
from strop.formats.openvino.read.registry import Node, lowering_of
from strop.formats.openvino.read.weights import Weights
from strop.ir.graph import Value


def in_order(network: Network) -> Iterator[Layer]:
    """The layers that the results and the state need, each after what feeds it. State is read before it is written."""
    state = [layer for layer in network.layers if layer.type in ("ReadValue", "Assign", "Memory")]
    reads = [layer for layer in state if layer.type == "ReadValue" or not layer.inputs]
    pending = [*reads, *(source.layer for source in network.results.values()), *state][::-1]
    started: set[Layer] = set()
    done = set(network.parameters.values())
    while pending:
        if (layer := pending[-1]) in done:
            pending.pop()
        elif layer in started:
            done.add(layer)
            yield layer
        else:
            started.add(layer)
            earlier = [source.layer for source in reversed(layer.sources) if source.layer not in done]
            if not started.isdisjoint(earlier):
                raise ModelError(f"{layer.title}: it depends on its own result")
            pending += earlier


def missing(network: Network) -> set[str]:
    """The operators that nothing can lower, in the network and its bodies."""
    found: set[str] = set()
    for layer in in_order(network):
        found.update(*(missing(body.network) for body in layer.bodies.values()))
        if not lowering_of(layer) and not custom.is_registered(layer.type):
            found.add(layer.type + (" (an extension)" if layer.opset is None else ""))
    return found


@dataclass
class Translation:
    b: GraphBuilder
    weights: Weights
    version: int
    variables: dict[str, Value] = field(default_factory=dict)  # what ReadValue gives
    next_values: dict[str, Layer] = field(default_factory=dict)  # what feeds each variable's Assign

    def run(self, network: Network, arguments: Mapping[str, Value], *, named: bool = False) -> dict[str, Value]:
        """The results by their keys. With `named`, `Session(outputs=...)` can ask for each tensor."""
        if unfed := [layer for key, layer in network.parameters.items() if key not in arguments]:
            raise ModelError(f"nothing is given for {unfed[0].title}")
        values = {Source(layer): arguments[key] for key, layer in network.parameters.items()}
        assigns = [layer for layer in network.layers if layer.type == "Assign" and layer.sources]
        self.next_values |= {x.attributes.get("variable_id", ""): x.sources[0].layer for x in assigns}
        around = f"{self.b.source}, " if self.b.source else ""
        for layer in in_order(network):
            with self.b.at(around + layer.title):
                results = self._lower(layer, [values[source] for source in layer.sources])
            for position, value in enumerate(results):
                values[source := Source(layer, position)] = value
                for name in (source.port.names or [source.default_name]) if named else ():
                    self.b.name(value, name)
        return {key: values[source] for key, source in network.results.items()}

    def _lower(self, layer: Layer, inputs: list[Value]) -> Sequence[Value]:
        if operator := lowering_of(layer):
            node = Node(layer.attributes, layer.type, layer.opset or 0, layer, self)
            operator.check(filter(node.has, layer.attributes), [x.default_name for x in layer.sources], node.opset)
            results = operator.apply(self.b, node, inputs)
        else:
            results = list(custom.call(self.b, layer.type, inputs, layer.attributes))
        if len(results) <= max(layer.read if layer.opset else range(len(layer.outputs)), default=-1):
            raise ModelError(f"it has {len(layer.outputs)} outputs, but can give only {len(results)}")
        results = results[: len(layer.outputs)]
        return self._as_declared(layer, inputs, results) if layer.opset == 0 else results

    def _as_declared(self, layer: Layer, inputs: Iterable[Value], results: Sequence[Value]) -> Sequence[Value]:
        """A legacy file's shapes are part of its meaning: they alone say, for one, that a scalar has shape [1]."""
        if any(x.shape != port.shape for x, port in zip(inputs, layer.inputs, strict=True)):
            return results  # `shapes` has changed them
        for x, port in zip(results, layer.outputs, strict=True):
            if [size for size in x.shape if size != 1] != [size for size in port.shape if size != 1]:
                raise ModelError(f"it gives {x.type}, but the file declares the shape {list(port.shape)}")
        return [self.b.reshape(x, port.shape) for x, port in zip(results, layer.outputs, strict=True)]
