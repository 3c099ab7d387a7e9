"""Branches and loops."""

from collections.abc import Sequence

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.builder.movement import axis_of
from strop.errors import ModelError, UnsupportedError
from strop.formats.openvino.read.model import Body, Link, Port
from strop.formats.openvino.read.registry import Node, operator
from strop.formats.openvino.read.weights import carried, element_type
from strop.ir import dims
from strop.ir.dims import MAX_SIZE, Dim
from strop.ir.graph import Value
from strop.ops.base import replaced


def _body(n: Node, name: str) -> Body:
    if name not in n.layer.bodies:
        raise ModelError(f"it has no {name}")
    return n.layer.bodies[name]


def _given(body: Body, inputs: Sequence[Value]) -> dict[str, Value]:
    return {link.inner: inputs[link.outer] for link in body.inputs if link.outer >= 0}


@operator("If")
def branch(b: GraphBuilder, n: Node, condition: Value, *others: Value) -> list[Value]:
    then, otherwise = _body(n, "then_body"), _body(n, "else_body")

    def run(body: Body) -> list[Value]:
        results = n.translation.run(body.network, _given(body, (condition, *others)))
        return [results[link.inner] for link in body.outputs if link.outer >= 0]

    return b.branch(condition, lambda: run(then), lambda: run(otherwise))


def zeros_like(b: GraphBuilder, port: Port) -> Value:
    return b.full([max(size, 0) for size in port.shape], 0, carried(element_type(port.precision)))


def _is_sliced(link: Link) -> bool:
    """Legacy files say "no axis" with −1."""
    return link.has("axis") and (link.integer("axis") != -1 or link.has("part_size"))


def _span(link: Link, x: Value) -> tuple[int, Dim, Dim, int]:
    """The axis, where the first slice starts, how many there are, and the step. −1 stands for the axis's size."""
    axis, stride = axis_of(link.integer("axis"), x.rank), link.integer("stride", 1)
    if not stride or link.integer("part_size", abs(stride)) != abs(stride):
        raise UnsupportedError(f"slices must lie side by side, but their stride is {stride} and their size differs")
    ends = (max(-MAX_SIZE, min(at, MAX_SIZE)) for at in (link.wide("start", 0), link.wide("end", -1)))
    start, end = (dims.minimum(at, x.shape[axis]) if at >= 0 else x.shape[axis] + 1 + at for at in ends)
    if stride > 0:
        return axis, start, (end - start) // stride, stride
    return axis, start + stride, (start - end) // -stride, stride


def _joined(b: GraphBuilder, link: Link, stack: Value) -> Value:
    """The results of all iterations, side by side."""
    axis = axis_of(link.integer("axis"), stack.rank - 1)
    stack = b.flip(stack, 0) if link.integer("stride", 1) < 0 else stack
    trips, *shape = stack.shape
    return b.reshape(b.move_axis(stack, 0, axis), replaced(tuple(shape), axis, trips * shape[axis]))


def _iterated(b: GraphBuilder, n: Node, inputs: Sequence[Value], limit: Dim | None, go: Value | bool) -> list[Value]:
    body = _body(n, "body")
    given, sliced = _given(body, inputs), [link for link in body.inputs if _is_sliced(link)]
    if unfed := [key for key in (*body.back_edges, *(link.inner for link in sliced)) if key not in given]:
        raise ModelError(f"nothing is given for {body.network.parameters[unfed[0]].title}")
    spans = {link.inner: _span(link, given[link.inner]) for link in sliced}
    for _, _, count, _ in spans.values():
        limit = count if limit is None else dims.minimum(limit, count)
    outputs = [link for link in body.outputs if link.outer >= 0]
    stacked = [link for link in outputs if _is_sliced(link)]
    conditions = [link.inner for link in body.outputs if link.text("purpose", "") == "execution_condition"]
    # An output that no back edge carries is carried all the same, from zeros.
    extra = [link.inner for link in outputs if not _is_sliced(link) and link.inner not in body.back_edges.values()]
    sources = [*body.back_edges.values(), *extra]

    def step(iteration: Dim, *state: Value) -> Step:
        arguments = given | dict(zip(body.back_edges, state, strict=False))
        for key, (axis, start, _, stride) in spans.items():
            arguments[key] = b.narrow(given[key], axis, start + iteration * stride, abs(stride))
        for key in (link.inner for link in body.inputs if link.text("purpose", "") == "current_iteration"):
            like = zeros_like(b, body.network.parameters[key].outputs[0])
            arguments[key] = b.reshape(b.tensor(iteration, like.dtype), (1,) * like.rank)
        results = n.translation.run(body.network, arguments)
        again = results[conditions[0]] if conditions else True
        return Step([results[key] for key in sources], [results[link.inner] for link in stacked], again)

    initial = [*(given[key] for key in body.back_edges), *(zeros_like(b, body.network.results[x].port) for x in extra)]
    results = b.loop(step, initial, limit=limit, go=go)
    last, stacks = dict(zip(sources, results, strict=False)), iter(results[len(sources) :])
    return [_joined(b, link, next(stacks)) if _is_sliced(link) else last[link.inner] for link in outputs]


@operator("TensorIterator")
def tensor_iterator(b: GraphBuilder, n: Node, *inputs: Value) -> list[Value]:
    return _iterated(b, n, inputs, None if any(map(_is_sliced, _body(n, "body").inputs)) else 1, True)


@operator("Loop")
def loop(b: GraphBuilder, n: Node, trips: Value, go: Value, *others: Value) -> list[Value]:
    """A negative number of trips sets no limit."""
    count = n.size(trips)
    endless = isinstance(count, int) and not 0 <= count < MAX_SIZE
    limit = None if endless else dims.maximum(count, 0) + dims.positive(-count) * MAX_SIZE
    return _iterated(b, n, (trips, go, *others), limit, go)
