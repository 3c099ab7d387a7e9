"""What the builder makes of its calls, and the verifier and the printer of graphs."""

from dataclasses import replace

import pytest

from strop import ModelError
from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.ir.graph import Node, Value
from strop.ir.types import Quantization, TensorType
from strop.ops.interpreter import verify
from strop.ops.sizes import Bind


@pytest.fixture
def graph():
    b = GraphBuilder()
    x = b.input("x", ["n", 2])
    count = b.symbol("n")
    b.emit(Bind(count), [b.input("count", [], "int64")])
    with b.at("the head"):
        head = b.narrow(b.map("exp", x), 0, 0, count.dim)
    b.output("y", *b.loop(lambda i, y: Step([y * [1.0, 2.0]]), [head], limit=3))
    return b.graph()


def test_the_printer_shows_types_guards_and_subgraphs(graph):
    lines = str(graph).splitlines()
    assert lines[0] == "graph(%0: float32[n, 2], %1: int64[]):"
    assert lines[1].startswith("  require ") and lines[1].endswith(" >= 0")
    assert "  %2: float32[n, 2] = exp(%0)" in lines
    assert lines[-4:] == [
        "    body(%5: float32[n1, 2]):",
        "      %6: float32[n1, 2] = mul(%5, [1.0, 2.0])",
        "      return True, %6",
        "  return %4",
    ]


def test_equal_nodes_are_shared_and_constants_and_shape_arithmetic_fold():
    b = GraphBuilder()
    x = b.input("x", ["n", 6])
    halved = b.dims(b.tensor(x.shape) * b.constant([4, 2]) // (b.tensor(2) + [0, 2]))  # noqa: RUF005
    b.output("y", b.reshape(x * x + x * x, halved))
    graph = b.graph()
    assert graph.outputs[0].shape == ("2*n", 3)
    assert [node.op.name for node in graph.nodes if node.op.name != "Dims"] == ["mul", "add", "Reshape"]


def test_the_verifier_passes_a_built_graph_and_finds_each_kind_of_damage(graph):
    verify(graph)
    bind, exp, *others = graph.nodes

    def only(op, x, type_):
        node = Node(op, (x,), "the forged node")
        node.outputs = (Value(x.owner, type_, node=node),)
        return replace(graph, parameters=(x,), nodes=(node,), results=node.outputs, guards=())

    x = graph.parameters[0]
    quantized = Value(x.owner, TensorType(graph.parameters[1].dtype, (), Quantization.of(1)))
    damaged = {
        "the head uses <.*> before it is defined": replace(graph, nodes=(bind, *others, exp)),
        "the head uses the size n1 before it is known": replace(graph, nodes=(exp, *others, bind)),
        "belongs to another node": replace(graph, nodes=(bind, exp, exp, *others)),
        "an output uses": replace(graph, nodes=(bind, exp)),
        "the forged node: exp gives": only(exp.op, x, x.type.with_shape([2])),
        "cannot take a quantized input": only(exp.op, quantized, quantized.type),
    }
    for message, wrong in damaged.items():
        with pytest.raises(ModelError, match=message):
            verify(wrong)
