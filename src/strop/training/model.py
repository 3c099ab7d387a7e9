"""A model whose trained weights have become inputs."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from strop.builder.replay import Replayer
from strop.builder.substitution import substituted
from strop.errors import InputError, StropError, UnsupportedError
from strop.files.model_file import ModelFile, is_exported_program
from strop.formats import load, read
from strop.ir import dims
from strop.ir.axes import Order, inverse, permuted
from strop.ir.dims import Dim, Symbol
from strop.ir.graph import Graph, Node, Value
from strop.ir.structure import Uses, without_dead_code
from strop.ir.types import Array, TensorType
from strop.ops.movement import Transpose
from strop.passes.parameters import Parameter, folded, parameters_of, unfolded
from strop.session import open_graph
from strop.session.opening import failures_explained
from strop.session.options import Shapes

_MOST_LISTED = 8


@dataclass(frozen=True)
class Source:
    """A model as read. If its file fixes a batch of one, `saved_sizes` takes the graph's free batch back to that."""

    graph: Graph
    saved_sizes: Mapping[Symbol, Dim] = field(default_factory=dict)

    @staticmethod
    def of(model: object, shapes: Shapes | None, signature: str | None, *, frees_batch: bool) -> Source:
        if isinstance(model, Source):
            return model
        if isinstance(model, Graph):
            return Source(open_graph(model, shapes, signature))
        with failures_explained():
            opened = _reader(model, signature)
            graph = opened(shapes=shapes)
            if not frees_batch or graph.variables or not all(x.rank > 1 and x.shape[0] == 1 for x in graph.parameters):
                return Source(graph)
            with contextlib.suppress(StropError):  # it takes one item at a time, as it says
                free = opened(shapes={spec.name: ["batch", *(spec.shape or ())[1:]] for spec in graph.inputs})
                return Source(free, dict.fromkeys(dims.symbols(*(x.shape[0] for x in free.parameters)), 1))
            return Source(graph)


def _reader(model: Any, signature: str | None) -> Callable[..., Graph]:
    if is_exported_program(model):
        return partial(load, model)
    file = model if isinstance(model, ModelFile) else ModelFile.open(model)
    return partial(read, file, signature=signature, tracks_weights=True)


def _chosen(found: Mapping[str, Parameter], patterns: Sequence[str] | None) -> dict[str, Parameter]:
    """A pattern matches the weights that look learnt. Any other is trained only by its full name."""
    usual = [name for name, parameter in found.items() if parameter.looks_learnt]
    names = set(usual if patterns is None else ())
    for pattern in patterns or ():
        matches = [pattern] if pattern in found else [name for name in usual if fnmatchcase(name, pattern)]
        if not matches:
            shown = difflib.get_close_matches(pattern, usual, _MOST_LISTED) or usual[-_MOST_LISTED:]
            some = f"Among those that can be trained are {', '.join(map(repr, shown))}" if shown else "It has none"
            raise InputError(f"no float weight of the model matches {pattern!r}. {some}")
        names.update(matches)
    if not names:
        raise InputError("there is nothing to train: quantized weights and a norm's statistics stay as they are")
    return {name: parameter for name, parameter in found.items() if name in names}


class _Turner(Replayer):
    """Takes the parameters in `orders` already transposed."""

    def __init__(self, graph: Graph, orders: Mapping[Value, Order]) -> None:
        self._orders = orders
        super().__init__(graph)

    def new_type(self, old: Value) -> TensorType:
        return old.type.with_shape(permuted(old.shape, self._orders[old])) if old in self._orders else old.type

    def new_constant(self, old: Value) -> Value:
        return old

    def replay(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        return inputs if node.inputs and node.inputs[0] in self._orders else self.copied(node, inputs)


@dataclass(frozen=True)
class TrainableModel:
    """`graph` takes the model's inputs, and then the parameters as the file has them.

    A parameter that is only ever used transposed is held so while it is trained, which saves each step several passes
    over it. `orders` has that order of its axes, for every parameter.
    """

    graph: Graph
    orders: Mapping[str, Order]
    saved_sizes: Mapping[Symbol, Dim]

    @staticmethod
    def of(source: Source, patterns: Sequence[str] | None) -> tuple[TrainableModel, dict[str, Array]]:
        """The model, and the weights that it starts from."""
        graph = without_dead_code(source.graph)
        if growing := [v.name for v in graph.variables if dims.known(v.before.shape) is None]:
            raise UnsupportedError(f"a model cannot be trained while its variable {growing[0]!r} changes its size")
        trained = _chosen(parameters_of(graph), patterns)
        graph = unfolded(graph, trained)
        uses, orders = Uses.of(graph), {}
        for x in graph.parameters[-len(trained) :]:
            ops = [node.op for node in uses.readers(x)]
            orders[x.name] = tuple(range(x.rank))
            if (
                ops
                and isinstance(first := ops[0], Transpose)
                and all(op == first for op in ops)
                and x not in uses.sinks
            ):
                orders[x.name] = first.order
        weights = {name: parameter.data for name, parameter in trained.items()}
        return TrainableModel(graph, orders, source.saved_sizes), weights

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.graph.parameters[: -len(self.orders)]

    @property
    def parameters(self) -> dict[str, Value]:
        return dict(zip(self.orders, self.graph.parameters[-len(self.orders) :], strict=True))

    def held(self, name: str, array: Array) -> Array:
        """A view in the layout of training, of an array in the file's."""
        return array.transpose(self.orders[name])

    def as_in_file(self, name: str, array: Array) -> Array:
        return array.transpose(inverse(self.orders[name]))

    def for_training(self, sizes: Mapping[Symbol, Dim]) -> Graph:
        """The graph on the parameters as they are held, with `sizes` in the place of those symbols."""
        turned = {
            x: order for name, x in self.parameters.items() if (order := self.orders[name]) != tuple(range(x.rank))
        }
        graph = _Turner(self.graph, turned).run().closed()
        return substituted(graph, sizes) if sizes else graph

    def with_weights(self, weights: Mapping[str, Array], state: Mapping[str, Array]) -> Graph:
        """The model as it was given, with other weights. Its variables start at `state`."""
        graph = folded(self.graph, {x: weights[name] for name, x in self.parameters.items()})
        variables = (v if v.is_random_key else replace(v, initial=state[v.name]) for v in graph.variables)
        graph = replace(graph, variables=tuple(variables))
        return substituted(graph, self.saved_sizes) if self.saved_sizes else graph
