"""Gives new input shapes to a model that was saved static.

Such a model has its sizes written into constant Reshape targets. It is read once as saved and once with the new
shapes, and comparing the two tells which axis of each target must follow which axis of its source.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Self

import numpy.typing as npt

from strop.builder import GraphBuilder
from strop.builder.core import Operand
from strop.builder.movement import axis_of
from strop.builder.sizes import as_shape
from strop.builder.symbolic import MOST_ELEMENTS
from strop.errors import InputError, ModelError, StropError
from strop.formats.common.budget import FileBudget
from strop.formats.common.reshape_targets import Changes, adapted_target
from strop.ir.case import Case
from strop.ir.dims import Dim, Shape, symbols
from strop.ir.graph import Graph, Node, Value
from strop.ir.types import F32, Quantization, show_shape
from strop.ops.base import Op
from strop.ops.linear import MatMul
from strop.ops.movement import Reshape, Transpose


@dataclass(frozen=True)
class _Merge:
    """Why a tensor's first axis holds more than the batch. It was `swallowed` if, as saved, it held the batch alone."""

    fault: str
    batch: Dim
    swallowed: bool


def _keeps_rows_apart(node: Node, x: Value) -> bool:
    """Whether a node treats each index of the first axis of `x` on its own."""
    op = node.op
    if isinstance(op, Transpose):
        return op.order[0] == 0
    if isinstance(op, MatMul) and x.rank == 2 and node.inputs[1] is x:
        return False
    across = 0 in getattr(op, "axes", ()) or getattr(op, "axis", None) == 0
    return isinstance(op, Reshape) or not (across or op.graphs or any(y.shape[:1] != x.shape[:1] for y in node.outputs))


class FileBuilder(GraphBuilder):
    """The builder that readers get."""

    def __init__(
        self,
        *,
        shapes: Mapping[str, Sequence[int | str | None]] | None = None,
        case: Case | None = None,
        tracks_weights: bool = False,
    ) -> None:
        super().__init__(shapes=shapes, case=case, keeps_composites=True, tracks_weights=tracks_weights)
        self._keeps_saved_sizes = self._retracing = False
        self._saved_inputs: dict[str, Shape] = {}
        self._saved_reshapes: dict[tuple[str, str, int], tuple[Shape, Shape]] = {}
        self._visits: Counter[tuple[str, str]] = Counter()
        self._saved_lengths: defaultdict[tuple[str, int, int], set[Dim]] = defaultdict(set)  # of axes that were cut
        self._consulted: dict[str, Value] = {}  # by source, the last named constant that gave sizes or positions
        self._changes = Changes()
        self._merged: dict[Value, _Merge] = {}

    @classmethod
    def from_reader(
        cls,
        read: Callable[[Self], object],
        shapes: Mapping[str, Sequence[int | str | None]] | None,
        case: Case | None,
        stored: Callable[[], int] = lambda: 0,
        *,
        tracks_weights: bool = False,
    ) -> Graph:
        """The graph that `read` builds, within the limits for files of `stored()` bytes.

        It is called a second time only if `shapes` changes a static size.
        """
        first, second = (cls(shapes=shapes, case=case, tracks_weights=tracks_weights) for _ in range(2))
        first.budget, second.budget = FileBudget(stored), FileBudget(stored)
        first._keeps_saved_sizes = True
        try:
            read(first)
        except StropError:
            if not first._saved_inputs:
                raise
        if not first._saved_inputs:
            return first.graph()
        second._saved_inputs, second._saved_reshapes = first._saved_inputs, first._saved_reshapes
        second._saved_lengths = first._saved_lengths
        second._symbols = {s.name: s for x in first._inputs.values() for s in symbols(*x.shape)}
        second._retracing = True
        try:
            read(second)
            graph = second.graph()
            second._check_merged(graph)
        except ModelError as error:
            saved = ", ".join(f"{name!r} as {show_shape(shape)}" for name, shape in first._saved_inputs.items())
            raise InputError(f"it was saved with {saved}, and that cannot be changed: {error}") from None
        return graph

    def input(
        self,
        name: str,
        shape: Sequence[Dim | str | None],
        dtype: npt.DTypeLike = F32,
        *,
        quantization: Quantization | None = None,
    ) -> Value:
        wanted = self._shapes.get(name, ())
        differs = False
        if self._keeps_saved_sizes and len(wanted) == len(shape) > 0:
            kept = [old if isinstance(old, int) and old >= 0 else new for old, new in zip(shape, wanted, strict=True)]
            differs, self._shapes[name] = kept != list(wanted), kept
        value = super().input(name, shape, dtype, quantization=quantization)
        if differs:
            self._saved_inputs[name] = value.shape
        elif self._retracing and (saved := self._saved_inputs.get(name)):
            self._changes.batches += [(saved[0], value.shape[0])] * (saved[0] != value.shape[0])
            self._changes.sizes.update(old for old, new in zip(saved[1:], value.shape[1:], strict=True) if old != new)
        return value

    def reshape_as_saved(self, x: Value, shape: Sequence[Dim], constant_name: str) -> Value:
        self._visits[self.source, constant_name] += 1
        key = (self.source, constant_name, self._visits[self.source, constant_name])
        if not self._retracing:
            result = self.reshape(x, shape)
            self._saved_reshapes[key] = (x.shape, result.shape)
            return result
        source, target = self._saved_reshapes.get(key, (x.shape, ()))
        if source == x.shape or (len(source), len(target)) != (x.rank, len(shape)):
            return self.reshape(x, shape)
        adapted = adapted_target(source, target, as_shape(shape), x.shape, self._changes)
        fault = f"the constant {constant_name!r} fixes the shape {show_shape(shape)}"
        if adapted is None:
            raise ModelError(f"{fault}, and it is unclear what that should be for {show_shape(x.shape)}")
        try:
            result = self.reshape(x, adapted)
        except ModelError:
            raise ModelError(f"{fault}, which does not suit {show_shape(x.shape)}") from None
        if source and target and result.shape[0] != x.shape[0]:
            swallowed = source[0] == target[0] and not self.was_batch(target[0], result.shape[0])
            if swallowed or self.was_batch(source[0], x.shape[0]):
                self._merged[result] = _Merge(f"{self.source}: {fault}", x.shape[0], swallowed)
        return result

    def was_batch(self, size: Dim, now: Dim) -> bool:
        return (size, now) in self._changes.batches

    def narrow(self, x: Value, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Value:
        """A slice that took the whole batch as saved still does."""
        length = x.shape[axis := axis_of(axis, x.rank)]
        key = (self.source, axis, x.rank)
        if self._keeps_saved_sizes:
            self._saved_lengths[key].add(length)
        elif (start, step) == (0, 1) and self.was_batch(count, length) and self._saved_lengths.get(key) == {count}:
            return x
        return super().narrow(x, axis, start, count, step)

    def dims(self, x: Value, *, low: int | None = None) -> Shape:
        return super().dims(self._noted(x), low=low)

    def gather(self, x: Value, indices: Operand, axis: int = 0) -> Value:
        return super().gather(x, self._noted(self.tensor(indices)), axis)

    def _noted(self, x: Value) -> Value:
        if self._retracing and x.name and x.data is not None and x.data.size <= MOST_ELEMENTS:
            self._consulted[self.source] = x
        return x

    def at(self, source: str) -> AbstractContextManager[None]:
        return self._at_naming_constants(source) if self._retracing else self._at(source)

    @contextmanager
    def _at_naming_constants(self, source: str) -> Iterator[None]:
        with self._at(source):
            try:
                yield
            except ModelError as error:
                x = self._consulted.get(self.source)
                if x and x.data is not None and "the constant " not in str(error):
                    error.args = (f"{error}; the constant {x.name!r} holds {x.data.tolist()}",)
                raise

    def emit(self, op: Op, inputs: Sequence[Value]) -> tuple[Value, ...]:
        if not self._retracing:
            return super().emit(op, inputs)
        fixed = next((x for x in inputs if x.data is not None and x.name and x.rank), None)
        try:
            results = super().emit(op, inputs)
        except ModelError as error:
            if fixed:
                error.args = (f"{error}; the constant {fixed.name!r} has shape {show_shape(fixed.shape)}",)
            raise
        for result in results:
            if fixed and result.data is not None:  # so that transposed weights are still named in errors
                result.name = result.name or fixed.name
        return results

    def _check_merged(self, graph: Graph) -> None:
        """A batch that shares an axis with something else is safe only while nothing works along that axis."""
        for node in graph.walk():
            for x in filter(self._merged.__contains__, node.inputs):
                merge = self._merged[x]
                if not _keeps_rows_apart(node, x):
                    raise ModelError(f"{merge.fault}, so {node.source} would mix the items of a batch")
                for y in node.outputs:
                    if y.shape[:1] in ((), (merge.batch,)):
                        self._merged.pop(y, None)
                    else:
                        self._merged[y] = merge
        for name, x in zip(graph.result_names, graph.results, strict=True):
            if x in self._merged and (merge := self._merged[x]).swallowed:
                raise ModelError(
                    f"{merge.fault}, so {name!r} would have {x.shape[0]} items for a batch of {merge.batch}"
                )
