"""Opens the model, and decides how items share a run."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from strop.builder.cases import NeedsInputs
from strop.builder.substitution import substituted
from strop.errors import InputError, StropError
from strop.files.model_file import ModelFile
from strop.formats import read
from strop.ir.dims import Dim, Symbol, as_symbol
from strop.ir.graph import Graph
from strop.ir.spec import Spec
from strop.ir.structure import without_dead_code
from strop.ir.types import Array
from strop.passes.composites import expand_composites
from strop.passes.independence import Rows, Tracer
from strop.session.options import Shapes

_RUN_BYTES, _RUN_ROWS = 256 << 10, 64  # a large item fills the kernels' tiles, and the CPU's caches, by itself


def rows_for(feeds: Mapping[str, Array]) -> int:
    """How many such items are worth running at once."""
    return min(max(_RUN_BYTES // (sum(array.nbytes for array in feeds.values()) or 1), 1), _RUN_ROWS)


@dataclass(frozen=True)
class Plan:
    """The batch axis of each input that has one, and of each output. `size` is that of a fixed batch."""

    shapes: Shapes
    inputs: dict[str, int]
    outputs: tuple[int | None, ...]
    size: int | None = None
    why_alone: str | None = None


class Model:
    def __init__(self, file: ModelFile, shapes: Shapes, signature: str | None) -> None:
        self.file, self._shapes, self._signature = file, shapes, signature
        self._graph: Graph | None
        try:
            self._graph = self._read(shapes)
            self.inputs, self.outputs, self.metadata = self._graph.inputs, self._graph.outputs, self._graph.metadata
        except NeedsInputs as need:
            self._graph, self.inputs, self.outputs, self.metadata = None, need.inputs, need.outputs, need.metadata
        digests = sorted(hashlib.sha256(x.data).digest() for x in self.file.side_files.values() if x.size)
        self.digest = hashlib.sha256(b"".join([hashlib.sha256(self.file.data).digest(), *digests])).hexdigest()

    def _read(self, shapes: Shapes) -> Graph:
        return without_dead_code(read(self.file, shapes=shapes, signature=self._signature))

    def plan(self, samples: Sequence[Mapping[str, Array]], batch_size: int | None) -> Plan:
        """A file does not say whether a first axis counts items, or the frames of one, so some items must."""
        axes, batch = _batch_axes(self.inputs, samples)
        outputs = tuple(_named_axis(spec, batch) for spec in self.outputs)
        plan = Plan(self._shapes, axes, outputs, batch if isinstance(batch, int) else None)
        if not axes:
            return replace(plan, why_alone="the inputs have no batch axis")
        if self._graph is None:
            return replace(plan, why_alone="the model is built anew for the values of its inputs")
        if batch != 1:
            return _proved(self._graph, plan)
        if not self._shapes and (batch_size or min(map(rows_for, samples), default=1)) > 1:
            return self._widened(plan) or plan
        return plan

    def _widened(self, plan: Plan) -> Plan | None:
        """The same model with a batch of any size, where the reader can trace a batch of one through it."""
        shapes = {x.name: ["batch", *x.shape[1:]] for x in self.inputs if x.name in plan.inputs and x.shape}
        try:
            graph = self._read(shapes)
        except StropError:
            return None
        wide = _proved(graph, replace(plan, shapes=shapes, size=None))
        before, after = map(_row_shape, self.outputs, plan.outputs), map(_row_shape, graph.outputs, wide.outputs)
        return wide if wide.why_alone is None and list(before) == list(after) else None


def _row_shape(spec: Spec, axis: int | None) -> list[int | str]:
    return [size for at, size in enumerate(spec.shape or ()) if at != axis]


def _batch_axes(
    specs: Sequence[Spec], samples: Sequence[Mapping[str, Array]]
) -> tuple[dict[str, int], int | str | None]:
    """The axes along which most samples are one item long, and the batch's size or name."""
    axes: dict[str, int] = {}
    batch: int | str | None = None
    for spec in sorted(specs, key=lambda spec: not (spec.shape and isinstance(spec.shape[0], str))):
        if not (shape := spec.shape):
            continue
        axis = 0
        if isinstance(batch, str):  # a recurrent state has it second, and often under another name
            varying = [at for at, size in enumerate(shape) if isinstance(size, str)]
            axis = shape.index(batch) if batch in shape else min(varying, default=0)
        arrays = [sample[spec.name] for sample in samples]
        singles = sum(x.ndim == len(shape) - 1 or (x.ndim == len(shape) and x.shape[axis] == 1) for x in arrays)
        wholes = sum(x.ndim == len(shape) and x.shape[axis] != 1 for x in arrays)
        agrees = batch in (None, shape[axis]) or (isinstance(batch, str) and isinstance(shape[axis], str))
        if singles >= wholes and agrees and shape[axis]:
            axes[spec.name], batch = axis, batch or shape[axis]
    return axes, batch


def _named_axis(spec: Spec, batch: int | str | None) -> int | None:
    """An output's batch axis, as far as its shape tells."""
    shape = spec.shape or ()
    if isinstance(batch, str):
        return shape.index(batch) if batch in shape else None
    return 0 if shape[:1] == (batch,) else None


def _proved(graph: Graph, plan: Plan) -> Plan:
    batch: Dim = plan.size or Symbol("batch", low=1).dim
    sizes = [as_symbol(value.shape[plan.inputs[value.name]]) for value in graph.parameters if value.name in plan.inputs]
    try:
        graph = substituted(graph, {symbol: batch for symbol in sizes if symbol})
    except InputError as error:
        return replace(plan, why_alone=str(error))
    tracer = Tracer(batch)
    given = {name: Rows(axis) for name, axis in plan.inputs.items()}
    found = tracer.trace(expand_composites(graph), [given.get(x.name) for x in graph.parameters])
    why = tracer.mixer and f"{tracer.mixer} may mix the items of a batch"
    if graph.variables:
        why = "the model keeps state, or draws random numbers"
    if not plan.size and any(x.shape.count(batch) > (x.name in plan.inputs) for x in graph.parameters):
        why = "an input has the batch's size on another axis"
    axes: list[int | None] = []
    for name, value, rows in zip(graph.result_names, graph.results, found, strict=True):
        if rows and value.shape[rows.axis] == batch:
            axes.append(rows.axis)
        else:
            axes.append(value.shape.index(batch) if not plan.size and batch in value.shape else None)
            if rows and not why:
                why = f"the output {name!r} has no axis that only counts items"
    return replace(plan, outputs=tuple(axes), why_alone=why)
