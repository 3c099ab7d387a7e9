"""A replayer copies a graph, and can change its types, inputs and outputs."""

from dataclasses import replace

import numpy as np

import strop
from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.builder.replay import Replayer
from strop.ir.structure import Uses, check_structure
from strop.ir.types import F32, F64, TensorType

X = np.array([0.1, 0.2, 0.3], F32)


def tripled_in_a_loop():
    """y = 27 x and square = x²."""
    b = GraphBuilder()
    x = b.input("x", ["n"])
    b.output("y", *b.loop(lambda i, y: Step([y * 3]), [x], limit=3))
    b.output("square", x * x)
    return b.graph()


def run(graph, **feeds):
    check_structure(graph)
    return strop.Session(graph, cache=False).run(feeds)


def test_a_copy_is_the_same_graph_in_new_nodes():
    graph = tripled_in_a_loop()
    copy = Replayer(graph).run().whole()
    assert str(copy) == str(graph)
    assert set(copy.walk()).isdisjoint(graph.walk())
    assert copy.named["square"] is copy.results[1]


def test_types_change_inside_loops_too():
    class InFloat64(Replayer):
        def new_type(self, old):
            return replace(old.type, dtype=F64) if old.dtype == F32 else old.type

        def new_constant(self, old):
            return self.constant(old.data, self.new_type(old).dtype)

    x = X.astype(F64) + 1e-12
    np.testing.assert_allclose(run(InFloat64(tripled_in_a_loop()).run().closed(), x=x)["y"], x * 27, rtol=1e-14)


def test_an_extra_input_reaches_every_subgraph():
    class Shifted(Replayer):
        def replay(self, node, inputs):
            results = self.copied(node, inputs)
            return [results[0] + self.extras[0]] if node.op.name == "mul" else results

    replayer = Shifted(tripled_in_a_loop())
    replayer.extras.append(replayer.parameter(TensorType(F32, ()), "shift"))
    got = run(replayer.run().closed(), x=X, shift=np.float32(1))
    np.testing.assert_allclose(got["y"], X * 27 + 13, rtol=1e-6)
    np.testing.assert_allclose(got["square"], X * X + 1, rtol=1e-6)


def test_other_outputs_keep_only_what_they_need():
    graph = tripled_in_a_loop()
    replayer = Replayer(graph).run()
    part = replayer.closed(outputs={"negative": -replayer.new[graph.named["square"]]})
    assert [node.op.name for node in part.walk()] == ["mul", "neg"]
    np.testing.assert_array_equal(run(part, x=X)["negative"], -X * X)


def test_uses_count_each_operand_and_each_output():
    b = GraphBuilder()
    x = b.input("x", [3])
    square = x * x
    negative = -square
    result = abs(negative)
    b.output("square", square)
    b.output("result", result)
    uses = Uses.of(b.graph())
    assert [uses.count(value) for value in (x, square, negative, result)] == [2, 2, 1, 1]
    assert [uses.only_reader(value) for value in (x, square, negative, result)] == [None, None, result.node, None]
    assert uses.only_read_by(x, lambda node: node.op.name == "mul")
    assert not uses.only_read_by(square, lambda node: node.op.name == "neg")
