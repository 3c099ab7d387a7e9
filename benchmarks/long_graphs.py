"""How the time to load and compile grows with the number of nodes, for graphs of several shapes."""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper

import strop
from benchmarks.networks import Network

IMAGE, TOKENS = (1, 8, 8, 8), (1, "tokens", 16)


def activations(net: Network, x: str) -> str:
    return net.node("Tanh", net.node("Add", x, net.constant(net.random.random())))


def residual(net: Network, x: str) -> str:
    return net.relu(net.node("Add", x, net.conv(net.relu(net.conv(x, 8, 3)), 8, 1)))


def attention(net: Network, x: str) -> str:
    q, k, v = (net.node("MatMul", x, net.constant(net.random.random((16, 16)))) for _ in range(3))
    scores = net.node("Softmax", net.node("MatMul", q, net.node("Transpose", k, perm=[0, 2, 1])))
    mixed = net.node("Add", x, net.node("MatMul", scores, v))
    return net.node("LayerNormalization", mixed, net.constant(net.random.random(16)))


def branches(net: Network, x: str) -> str:
    def side(op: str) -> onnx.GraphProto:
        result = helper.make_tensor_value_info(f"{x}/{op}", TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op, [x], [result.name])], op, [], [result])

    positive = net.node("Greater", net.node("ReduceSum", x, keepdims=0), net.constant(0))
    return net.node("If", positive, then_branch=side("Sin"), else_branch=side("Cos"))


def deep(layer: Callable[[Network, str], str], shape: tuple[int | str, ...]) -> Callable[[int], onnx.ModelProto]:
    def build(nodes: int) -> onnx.ModelProto:
        net, x = Network(shape), "input"
        while len(net.nodes) < nodes:
            x = layer(net, x)
        return net.model(x, shape)

    return build


def wide(join: str, **attributes: int) -> Callable[[int], onnx.ModelProto]:
    def build(nodes: int) -> onnx.ModelProto:
        net = Network(IMAGE)
        parts = [net.relu(net.conv("input", 8, 1)) for _ in range(nodes // 2)]
        return net.model(net.node(join, *parts, **attributes), (None,) * 4)

    return build


def nested_skips(nodes: int) -> onnx.ModelProto:
    net, way_down = Network(IMAGE), ["input"]
    for _ in range(nodes // 3):
        way_down.append(net.node("Softmax", way_down[-1], axis=-1))
    x = way_down.pop()
    for skipped in reversed(way_down):
        x = net.node("Add", net.node("Softmax", x, axis=-1), skipped)
    return net.model(x, IMAGE)


GRAPHS = {
    "elementwise chain": deep(activations, IMAGE),
    "residual convolutions": deep(residual, IMAGE),
    "attention, any length": deep(attention, TOKENS),
    "branches": deep(branches, IMAGE),
    "nested skips": nested_skips,
    "wide concatenation": wide("Concat", axis=1),
    "wide sum": wide("Sum"),
}


def seconds(model: bytes) -> float:
    start = time.process_time()
    strop.Session(model, cache=False)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.long_graphs", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--nodes", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    few, many = arguments.nodes, 10 * arguments.nodes
    print(f"| graph | {few:,} nodes, CPU s | {many:,} nodes, CPU s | ratio |\n|---|---|---|---|")
    seconds(GRAPHS["residual convolutions"](10).SerializeToString())  # imports are no part of either
    for name, build in GRAPHS.items():
        if arguments.pattern in name:
            small, large = (build(nodes).SerializeToString() for nodes in (few, many))
            turns = [(seconds(small), seconds(large), seconds(small)) for _ in range(arguments.rounds)]
            before, long, after = np.transpose(turns)
            short = (before + after) / 2
            figures = map(statistics.median, (short, long, long / short))
            print("| {} | {:.1f} | {:.1f} | {:.1f}× |".format(name, *figures), flush=True)


if __name__ == "__main__":
    main()
