"""One step of an optimizer. Each takes a rate, the step's number, and then its tensors kind by kind."""

from collections.abc import Callable

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.onnx.read.registry import Node, operator
from strop.ir.graph import Value


def _adagrad(
    b: GraphBuilder, node: Node, rate: Value, step: Value, x: Value, gradient: Value, *state: Value
) -> list[Value]:
    squares = state[0] + gradient * gradient
    rate = rate / (1 + step * node.get("decay_factor", 0.0))
    return [x - rate * gradient / (b.map("sqrt", squares) + node.get("epsilon", 1e-6)), squares]


def _adam(
    b: GraphBuilder, node: Node, rate: Value, step: Value, x: Value, gradient: Value, *state: Value
) -> list[Value]:
    alpha, beta = node.get("alpha", 0.9), node.get("beta", 0.999)
    mean, squares = alpha * state[0] + (1 - alpha) * gradient, beta * state[1] + (1 - beta) * gradient * gradient
    correction = b.map("sqrt", 1 - b.map("pow", beta, step)) / (1 - b.map("pow", alpha, step))
    x = x - b.where(step > 0, rate * correction, rate) * mean / (b.map("sqrt", squares) + node.get("epsilon", 1e-6))
    return [x * (1 - node.get("norm_coefficient_post", 0.0)), mean, squares]


def _momentum(
    b: GraphBuilder, node: Node, rate: Value, step: Value, x: Value, gradient: Value, *state: Value
) -> list[Value]:
    velocity = node["alpha"] * state[0] + b.where(step > 0, gradient * node["beta"], gradient)
    nesterov = node.keyword("mode", "standard", "nesterov") == "nesterov"
    return [x - rate * (gradient + node["alpha"] * velocity if nesterov else velocity), velocity]


# The rule, and how many tensors it takes for each parameter: that, its gradient, and its state.
_RULES: dict[str, tuple[Callable[..., list[Value]], int]] = {
    "Adagrad": (_adagrad, 3),
    "Adam": (_adam, 4),
    "Momentum": (_momentum, 3),
}


@operator(*(f"ai.onnx.preview.training.{name}" for name in _RULES), ranks="one one")
def optimize(b: GraphBuilder, node: Node, rate: Value, step: Value, *tensors: Value) -> tuple[Value, ...]:
    rule, kinds = _RULES[node.op]
    count, extra = divmod(len(tensors), kinds)
    if extra or not count:
        raise ModelError(f"it needs {kinds} tensors for each parameter, got {len(tensors)} in all")
    results = []
    for x, gradient, *state in (tensors[i::count] for i in range(count)):
        scalars = (b.cast(b.reshape(scalar, ()), x.dtype) for scalar in (rate, step))
        results.append(rule(b, node, *scalars, x, gradient + x * node.get("norm_coefficient", 0.0), *state))
    return tuple(x for kind in zip(*results, strict=True) for x in kind)
