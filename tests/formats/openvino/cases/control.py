import numpy as np

from tests.formats.openvino.nets import Const, Net, floats
from tests.formats.openvino.oracle import Case


def link(outer, inner, **more):
    return {"external_port_id": outer, "internal_layer_id": getattr(inner, "layer", inner), **more}


def back(result, parameter):
    return {"from-layer": result, "to-layer": parameter.layer}


def _branch(condition):
    net, x, y = Net(), floats(2, 3), floats(3)
    outs = net.add("If-8", np.array(condition), x, y, outputs=2)
    for prefix, operator in (("then_", "Add"), ("else_", "Multiply")):
        body = Net(inside=net)
        second, first = body.input(y), body.input(x)
        results = body.result(body.add(operator, first, second), second if condition else body.add("Abs", second))
        net.attach(body, [link(1, first), link(2, second)], [link(4, results[1]), link(3, results[0])], prefix=prefix)
    net.result(*outs)
    return Case("If", net)


def _iterator(part, **span):
    """A running sum over slices, with outputs that are joined, carried, and neither."""
    net, x, start = Net(), floats(2, 6, 3), floats(2, part, 3)
    body = Net(inside=net)
    piece, total = body.input(start), body.input(start)
    summed = body.add("Add", body.add("Multiply", total, 0.5), piece)
    carried, other = body.result(summed, body.add("Abs", piece))
    outs, span = net.add("TensorIterator", x, start, outputs=3), {"axis": 1, "part_size": part, **span}
    whole = span | ({"start": 0, "end": -1} if span["stride"] > 0 else {"start": -1, "end": 0})
    outputs = [link(2, carried, **whole), link(3, carried), link(4, other)]
    net.attach(body, [link(0, piece, **span), link(1, total)], outputs, [back(carried, total)])
    net.result(*outs)
    return Case("TensorIterator", net)


def _loop(trips, bound, *, growing=False):
    """Adds the iteration's number until the sum reaches `bound`."""
    net, x = Net(), np.zeros((1, 2), np.float32)
    body = Net(inside=net)
    count, total = body.input(np.array([0])), body.input(x, shape=["?", 2] if growing else None)
    number = body.add("Convert", count, destination_type="f32")
    summed = body.add("Add", total, number)
    summed = body.add("Concat", summed, Const(floats(1, 2)), axis=0) if growing else summed
    go, carried = body.result(body.add("Less", body.add("ReduceMax", summed, [0, 1]), bound), summed)
    outs = net.add("Loop-5", trips, True, x, outputs=1 if growing else 2)
    joined = [] if growing else [link(4, carried, axis=0, start=0, end=-1, stride=1, part_size=1)]
    inputs = [link(2, total), link(-1, count, purpose="current_iteration")]
    net.attach(
        body, inputs, [link(3, carried), *joined, link(-1, go, purpose="execution_condition")], [back(carried, total)]
    )
    net.result(*([outs] if growing else outs))
    return Case("Loop", net)


CASES = [
    _branch(True),
    _branch(False),
    _iterator(1, start=0, end=-1, stride=1),
    _iterator(1, start=-1, end=0, stride=-1),
    _iterator(2, start=0, end=-1, stride=2),
    _loop(4, 99.0),
    _loop(-1, 7.0),
    _loop(np.array(3), 99.0),
    _loop(np.array(-1), 7.0),
    _loop(9, 7.0, growing=True),
]
