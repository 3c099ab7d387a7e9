"""The losses, each a mean over the batch, as PyTorch defines them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from strop.builder import GraphBuilder
from strop.builder.replay import Replayer
from strop.errors import InputError
from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.ir.graph import Graph, Value
from strop.ir.types import I64, DType, TensorType, is_float, is_integer, show_shape
from strop.ops.base import Op, replaced
from strop.ops.elementwise import Cast, Map
from strop.ops.movement import Reshape, Transpose
from strop.ops.quantized import Dequantize, Quantize, Reinterpret
from strop.ops.reduction import LogSoftmax, Softmax
from strop.passes.gradients.preparing import softplus
from strop.passes.matching import PRODUCTS

Loss: TypeAlias = str | Callable[[GraphBuilder, Any, Any], Value]

IGNORED = -100  # a class index that counts for nothing
_LEAST_LOG = -100.0


@dataclass(frozen=True)
class Target:
    """What the first batch shows of a target. `output` is None for one that was given as a bare array.

    With no `shape`, it has the one that the loss asks for.
    """

    output: str | None
    dtype: DType
    shape: tuple[int, ...] | None

    @property
    def name(self) -> str:
        return "target" if self.output is None else f"target of {self.output}"


def last_operator(y: Value) -> tuple[Value, list[Op]]:
    """The value that an output is, but for its type and layout; and the views that lead from there to the output."""
    views: list[Op] = []
    while isinstance(y.op, Reshape | Transpose | Cast | Quantize | Dequantize | Reinterpret) and y.operands[0].node:
        if isinstance(y.op, Reshape | Transpose):
            views.insert(0, y.op)
        y = y.operands[0]
    return y, views


def _viewed(b: GraphBuilder, x: Value, views: Sequence[Op]) -> Value:
    for view in views:
        x = b.add(view, x)
    return x


def _ends_channels_last(x: Value | None) -> bool:
    """Whether the last axis is that of the last layer's channels."""
    while x and not isinstance(x.op, (*PRODUCTS, Transpose)):
        x = next((y for y in x.operands if y.node and y.rank > 1 and y.shape[-1] == x.shape[-1]), None)
    return x is not None and isinstance(x.op, PRODUCTS)


def _class_axis(y: Value, target: Target) -> int:
    """Images have their classes first or last. The shape of the indices may tell, and else the last layer does."""
    axes = [axis for axis in range(y.rank) if y.shape[axis] != 1 and (axis or y.rank == 1)]
    if not axes:
        raise InputError(f"cross-entropy needs two or more classes, got {y.type}: use binary_cross_entropy for one")
    fitting = [axis for axis in axes if tuple(map(dims.typical, replaced(y.shape, axis))) == target.shape]
    if len(axes) == 1 or len(fitting) == 1:
        return (fitting or axes)[0]
    if y.op == Transpose((0, y.rank - 1, *range(1, y.rank - 1))):
        return 1
    if _ends_channels_last(y):
        return y.rank - 1
    raise InputError(f"it is unclear which axis of {y.type} has the classes: give the loss as a function")


def _log_probabilities(b: GraphBuilder, y: Value, target: Target) -> tuple[Value, int]:
    """With the axis of the classes. A final softmax is computed again from its logits."""
    last, views = last_operator(y)
    if isinstance(last.op, Softmax | LogSoftmax):
        scores, classes = _viewed(b, b.log_softmax(last.operands[0], last.op.axis), views), last.shape[last.op.axis]
        axis = last.op.axis
        for view in views:
            if isinstance(view, Transpose):
                axis = view.order.index(axis)
            elif isinstance(view, Reshape):
                axis = max((i for i, size in enumerate(view.shape) if size == classes), default=len(view.shape) - 1)
        return scores, axis
    axis = _class_axis(y, target)
    return b.log_softmax(y, axis), axis


class _Builder(Replayer):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.keeps_composites, self.targets = True, list[Value]()

    def output_for(self, target: Target) -> Value:
        outputs = dict(zip(self.old.result_names, self.old.results, strict=True))
        listed = ", ".join(map(repr, outputs))
        if target.output is None and len(outputs) > 1:
            raise InputError(f"give the targets as a dict by output, since the model has several: {listed}")
        if target.output is not None and target.output not in outputs:
            raise InputError(f"there is a target for {target.output!r}, but the model's outputs are {listed}")
        return self.real(self.old.results[0] if target.output is None else outputs[target.output])

    def real(self, old: Value) -> Value:
        x = self.new[old]
        if isinstance(x.op, Cast) and is_float(x.dtype) and x.operands[0].dtype == "float32" and x.dtype.itemsize < 4:
            return x.operands[0]
        return self.widened(self.dequantize(x)) if is_float(x.dtype) or x.quantization else x

    def target(self, target: Target, dtype: DType, shape: Sequence[Dim]) -> Value:
        """A new input of this shape. The caller's may lack axes of size 1."""
        given = shape if target.shape is None else target.shape
        kept = list(shape) if len(given) == len(shape) else [size for size in shape if size != 1]
        if len(given) == len(kept) + 1 and 1 in shape[:1]:  # a batch of one
            kept.insert(0, 1)
        if len(given) != len(kept):
            raise InputError(f"the {target.name} must have shape {show_shape(shape)}, got {show_shape(given)}")
        sizes = [size if self.is_given(size) else self.free_size(target, axis) for axis, size in enumerate(kept)]
        with self.at(f"the {target.name}"), self.rules() as rules:
            for pair in zip(sizes, kept, strict=True):
                rules.equal(*pair, "its shape and the output's")
            return self.reshape(self.new_target(target, dtype, sizes), shape)

    def is_given(self, size: Dim) -> bool:
        """Whether an input may have this size: a formula will not do, nor what a run computes."""
        return isinstance(size, int) or any(size in x.shape for x in self.old.parameters)

    def free_size(self, target: Target, axis: int) -> Dim:
        return Symbol(f"{target.name}.{axis}", typical=target.shape[axis] if target.shape else 64).dim

    def new_target(self, target: Target, dtype: DType, shape: Sequence[Dim]) -> Value:
        self.targets.append(self.parameter(TensorType(dtype, tuple(shape)), target.name))
        return self.targets[-1]


def _squared_error(b: _Builder, y: Value, target: Target) -> Value:
    error = y - b.target(target, y.dtype, y.shape)
    return b.mean(error * error)


def _cross_entropy(b: _Builder, y: Value, target: Target) -> Value:
    scores, axis = _log_probabilities(b, y, target)
    if is_float(target.dtype):
        shares = b.target(target, y.dtype, y.shape)
        return -b.mean(b.sum(b.where(b.map("equal", shares, 0), 0, shares * scores), axis))
    if not is_integer(target.dtype):
        raise InputError(f"the {target.name} must hold class indices or probabilities, got {target.dtype.name}")
    classes = y.shape[axis]
    keeps_axis = target.shape is not None and len(target.shape) == y.rank
    if target.shape and keeps_axis and target.shape[axis] != 1:
        raise InputError(f"the {target.name} has integers for each class: give class indices, or floats")
    shape = replaced(y.shape, axis, 1)
    indices = b.reshape(b.target(target, I64, shape if keeps_axis else replaced(shape, axis)), shape)
    counts = ~b.map("equal", indices, IGNORED)
    with b.at(f"the {target.name}"):
        known = ~counts | ((indices >= 0) & (indices < classes))
        indices = b.require(
            indices, known, f"a class index must be from 0 to {classes - 1}, or {IGNORED} to be ignored"
        )
    chosen = b.map("equal", indices, b.positions(y.shape, axis))
    return -b.sum(b.where(chosen, scores, 0)) / b.sum(b.cast(counts, y.dtype))


def _binary_cross_entropy(b: _Builder, y: Value, target: Target) -> Value:
    wanted, (last, views) = b.target(target, y.dtype, y.shape), last_operator(y)
    if isinstance(last.op, Softmax):
        yes, no = (b.clip(b.map("log", x), _LEAST_LOG) for x in (y, 1 - y))
        return -b.mean(wanted * yes + (1 - wanted) * no)
    logits = _viewed(b, last.operands[0], views) if last.op == Map("sigmoid") else y
    return b.mean(softplus(b, logits) - wanted * logits)


LOSSES = {"mse": _squared_error, "cross_entropy": _cross_entropy, "binary_cross_entropy": _binary_cross_entropy}


def check_loss(loss: object) -> None:
    if not callable(loss) and not (isinstance(loss, str) and loss in LOSSES):
        raise InputError(f"the loss must be {', '.join(map(repr, LOSSES))} or a function, got {loss!r}")


def _custom(b: _Builder, loss: Callable[..., Any], targets: Sequence[Target]) -> Value:
    """A target has its output's batch and fixed sizes, where the first batch shows them equal. Its other sizes vary."""
    outputs = {name: b.real(x) for name, x in zip(b.old.result_names, b.old.results, strict=True)}
    given: dict[str | None, Value] = {}
    for target in targets:
        y = outputs.get(target.output or "") or next(iter(outputs.values()))
        if target.shape is None:
            given[target.output] = b.target(target, y.dtype, y.shape)
            continue
        shape = [b.free_size(target, axis) for axis in range(len(target.shape))]
        for axis, (size, own) in enumerate(zip(target.shape, y.shape, strict=False)):
            if own == size or (axis == 0 and b.is_given(own) and dims.typical(own) == size):
                shape[axis] = own
        given[target.output] = b.new_target(target, y.dtype if is_float(target.dtype) else target.dtype, shape)
    with b.at("the loss"):
        result = loss(b, outputs if len(outputs) > 1 or None not in given else y, given.get(None, given))
        if not isinstance(result, Value) or not is_float(result.dtype):
            raise InputError(f"the loss function must give a float value of the builder, got {result!r}")
        return b.mean(result)


def with_loss(graph: Graph, loss: Loss, targets: Sequence[Target]) -> Graph:
    """A graph that also takes the targets, and gives the loss alone: the sum of those of the outputs with a target."""
    b = _Builder(graph).run()
    b.source = "the loss"
    if callable(loss):
        total = _custom(b, loss, targets)
    else:
        pairs = [(b.output_for(target), target) for target in targets]
        if integers := [target for y, target in pairs if not is_float(y.dtype)]:
            raise InputError(
                f"the output for the {integers[0].name} is not made of real numbers, so it has no gradient"
            )
        first, *others = (LOSSES[loss](b, y, target) for y, target in pairs)
        total = sum((b.cast(x, first.dtype) for x in others), first)
    return b.closed([*(b.new[x] for x in graph.parameters), *b.targets], {"loss": total})
