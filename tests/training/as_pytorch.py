"""Runs one of strop's graphs with PyTorch's own operators, so that autograd can give its gradients."""

import functools
import math

import numpy as np
import torch
from torch.nn import functional

from strop.ir.dims import evaluate
from strop.ir.graph import Node, Weight
from strop.ir.shapes import bind_shapes
from strop.ops import attention, composites, control, elementwise, indexing, linear, movement, reduction, spatial
from strop.ops.interpreter import compute

FUNCTIONS = {
    "gelu": functional.gelu,
    "rem": torch.fmod,
    "mod": torch.remainder,
    "min": torch.minimum,
    "max": torch.maximum,
    "floor_div": lambda x, y: torch.floor(x / y),
}
COMBINES = {"add": "sum", "mul": "prod", "min": "amin", "max": "amax"}


def numpy(x):
    return x.detach().numpy()


def positions(op, x, *others):
    """For an operator that only moves elements: where in the flattened x each one comes from."""
    return torch.from_numpy(op.evaluate(np.arange(x.numel()).reshape(x.shape), *map(numpy, others)).copy())


def padded(x, windows, fill=0.0):
    """Channels-first. Negative amounts crop."""
    return functional.pad(x.movedim(-1, 1), [n for w in reversed(windows) for n in (w.before, w.after)], value=fill)


def steps(op):
    return {"stride": [w.stride for w in op.windows], "dilation": [w.dilation for w in op.windows]}


def convolved(op, x, weights):
    function = getattr(functional, f"conv{len(op.windows)}d")
    filters = weights.permute(-1, -2, *range(len(op.windows))).clone(memory_format=torch.contiguous_format)
    return function(padded(x, op.windows), filters, groups=op.groups, **steps(op)).movedim(1, -1)


def transposed(op, x, weights):
    function = getattr(functional, f"conv_transpose{len(op.windows)}d")
    filters = torch.cat(weights.chunk(op.groups, -1), -2).permute(-2, -1, *range(len(op.windows)))
    filters = filters.clone(memory_format=torch.contiguous_format)
    y = function(x.movedim(-1, 1), filters, groups=op.groups, **steps(op))
    for axis, w in enumerate(op.windows, 2):
        y = functional.pad(y.movedim(axis, -1), [max(-w.before, 0), max(-w.after, 0)]).movedim(-1, axis)
        y = y.narrow(axis, max(w.before, 0), y.shape[axis] - max(w.before, 0) - max(w.after, 0))
    return y.movedim(1, -1)


def pooled(op, x):
    sizes = [w.size for w in op.windows]
    if op.combine == "max":
        function = getattr(functional, f"max_pool{len(sizes)}d")
        return function(padded(x, op.windows, -math.inf), sizes, **steps(op)).movedim(1, -1)
    total = convolved(spatial.Conv(op.windows, x.shape[-1]), x, x.new_ones(*sizes, 1, x.shape[-1]))
    if op.combine == "add":
        return total
    ones = np.ones(x.shape)
    return total * torch.from_numpy(op.evaluate(ones) / spatial.Pool("add", op.windows).evaluate(ones)).to(x.dtype)


def attended(op, q, k, v, offset, *extras):
    sink, masks = op.sink_and_masks(extras)
    k, v = (x.repeat_interleave(op.group, 1) for x in (k, v))
    scores = q @ k.mT * (op.scale or q.shape[-1] ** -0.5)
    scores = torch.tanh(scores / op.cap) * op.cap if op.cap else scores
    for mask in (*masks, *[torch.ones(scores.shape[-2:], dtype=torch.bool).tril()] * (op.ahead == 0)):
        scores = scores.masked_fill(~mask, op.hidden) if mask.dtype == torch.bool else scores + mask
    if sink is not None:
        return torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ v
    return torch.ops.aten._safe_softmax(scores, -1) @ v


def mapped(op, x, *others):
    if op.function in ("min", "max") and not all(y.requires_grad for y in (x, *others)):  # as ReLU and ReLU6 have it
        x, bound = (x, *others) if x.requires_grad else (*others, x)
        return torch.where(x < bound if op.function == "min" else x > bound, x, bound)
    return (FUNCTIONS.get(op.function) or getattr(torch, op.function))(x, *others)


def scattered(op, x, indices, updates):
    places = positions(indexing.GatherND(), x, indices).ravel()
    if op.combine:
        return x.ravel().scatter_reduce(0, places, updates.ravel(), COMBINES[op.combine]).reshape(x.shape)
    flat = x.ravel().clone()
    for place, update in zip(places, updates.ravel(), strict=True):
        flat[place] = update
    return flat.reshape(x.shape)


def applied(op, x, *others):
    match op:
        case elementwise.Map():
            return mapped(op, x, *others)
        case composites.Activation(function="leaky_relu"):
            x, slope = torch.broadcast_tensors(x, *others)
            return functional.prelu(x.reshape(1, -1), slope.ravel()).reshape(x.shape)
        case composites.Activation():
            return functional.elu(x) if op.function == "elu" else functional.hardswish(x)
        case elementwise.Where():
            return torch.where(x, *others)
        case elementwise.Require():
            return x
        case elementwise.Cast():
            return x.to(getattr(torch, op.dtype.name))
        case movement.Pad():
            return torch.cat([x.ravel(), others[0].ravel()])[positions(op, x, torch.tensor(-1))]
        case movement.View() | indexing.Gather() | indexing.GatherElements() | indexing.GatherND():
            return x.ravel()[positions(op, x, *others)]
        case movement.Concat():
            return torch.cat([x, *others], op.axis)
        case indexing.ScatterND():
            return scattered(op, x, *others)
        case linear.MatMul():
            return x @ others[0]
        case spatial.Conv():
            return convolved(op, x, *others)
        case spatial.ConvTranspose():
            return transposed(op, x, *others)
        case spatial.Pool():
            return pooled(op, x)
        case spatial.Resize():
            for s in op.samplings:  # it is linear, so its matrix is what it makes of the identity
                along = spatial.Resize((spatial.Sampling(0, s.size, s.step, s.offset, s.unit),), op.linear)
                matrix = torch.from_numpy(along.evaluate(np.eye(x.shape[s.axis]))).to(x.dtype)
                x = (x.movedim(s.axis, -1) @ matrix.T).movedim(-1, s.axis)
            return x
        case reduction.Reduce(combine="mul"):
            return functools.reduce(lambda y, axis: y.prod(axis, True), op.axes, x)
        case reduction.Reduce():
            return getattr(torch, COMBINES.get(op.combine, op.combine))(x, op.axes, True)
        case reduction.Cumulate():
            y = getattr(torch, "cum" + COMBINES[op.combine].removeprefix("a"))(x, op.axis)
            return y if isinstance(y, torch.Tensor) else y.values
        case reduction.Softmax():
            return x.softmax(op.axis)
        case reduction.LogSoftmax():
            return x.log_softmax(op.axis)
        case reduction.Normalize():
            last, norm = tuple(range(-len(op.axes), 0)), functional.layer_norm if op.centre else functional.rms_norm
            return norm(x.movedim(op.axes, last), [x.shape[a] for a in op.axes], eps=op.epsilon).movedim(last, op.axes)
        case attention.Attention():
            return attended(op, x, *others)
        case attention.RotaryEmbedding(interleaved=False):
            (cos, sin), pairs = (y[:, None] for y in others), others[0].shape[-1]
            turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * torch.complex(cos, sin)
            return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1)
    raise AssertionError(op)


class Run:
    def __init__(self, sizes):
        self.sizes, self.weights = sizes, {}

    def constant(self, x):
        if isinstance(x.origin, Node):
            return self.node(x.origin.op, [self.constant(y) for y in x.origin.inputs], [x])[0]
        tensor = torch.from_numpy(x.data.copy()) if x.data.dtype.kind != "V" else x.data
        return (
            self.weights.setdefault(x.origin.name, tensor.requires_grad_()) if isinstance(x.origin, Weight) else tensor
        )

    def graph(self, graph, arguments):
        tensors = dict(zip(graph.parameters, arguments, strict=True))

        def read(values):
            return [tensors[x] if x.data is None else self.constant(x) for x in values]

        for node in graph.nodes:
            tensors.update(zip(node.outputs, self.node(node.op, read(node.inputs), node.outputs), strict=True))
        return read(graph.results)

    def node(self, op, inputs, outputs):
        if isinstance(op, control.If):
            return self.graph(op.then if inputs[0] else op.otherwise, inputs[1:])
        if isinstance(op, control.Loop):
            carried, items = inputs[1 : 1 + op.carried], []
            for self.sizes[op.iteration] in range(evaluate(op.limit, self.sizes)):  # noqa: B020
                _, *results = self.graph(op.body, [*carried, *inputs[1 + op.carried :]])
                carried, items = results[: op.carried], [*items, results[op.carried :]]
            return [*carried, *map(torch.stack, zip(*items, strict=True))]
        op = op.substituted(self.sizes)
        if outputs[0].dtype.kind == "f" and any(x.requires_grad for x in inputs):
            return [applied(op, *inputs)]
        return [torch.from_numpy(x.copy()) for x in compute(op, list(map(numpy, inputs)), [y.type for y in outputs])]


def gradients(graph, feeds, target):
    """Of the mean squared error, by the weights' names."""
    run = Run(bind_shapes((x.name, x.type, feeds[x.name].shape) for x in graph.parameters))
    (y,) = run.graph(graph, [torch.from_numpy(feeds[x.name]) for x in graph.parameters])
    functional.mse_loss(y, torch.from_numpy(target)).backward()
    return {name: numpy(x.grad) for name, x in run.weights.items() if x.grad is not None}
