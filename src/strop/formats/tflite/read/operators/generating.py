"""Operators that make numbers: ranges and random draws."""

from strop.builder import GraphBuilder
from strop.builder.random import joint_seed
from strop.formats.tflite.read.registry import Node, lower_all, lowers
from strop.ir.graph import Value
from strop.ir.types import I64, is_integer


def _seed(n: Node) -> int | None:
    return joint_seed(n.options["seed"], n.options["seed2"])


lower_all(
    {
        "MULTINOMIAL": lambda b, n: b.cast(
            b.random_choice(n.ranked(0, 2), n.dims(1, 1)[0], seed=_seed(n)), n.output.dtype
        ),
        "RANDOM_STANDARD_NORMAL": lambda b, n: b.draw("normal", n.dims(0), n.output.dtype, seed=_seed(n)),
        "RANDOM_UNIFORM": lambda b, n: b.draw("uniform", n.dims(0), n.output.dtype, seed=_seed(n)),
    }
)


@lowers("RANGE")
def _range(b: GraphBuilder, n: Node) -> Value:
    """For floats, the length is worked out in their own precision, and each value is the last plus the step."""
    start, stop, step = (b.reshape(n[i], ()) for i in range(3))
    if is_integer(start.dtype):
        return b.range(start, stop, step)
    step = b.require(step, ~b.map("equal", step, 0), "a range's step must not be zero")
    (count,) = b.dims(b.relu(b.cast(b.map("ceil", (stop - start) / step), I64)), low=0)
    return b.cumulate("add", b.where(b.iota(count) > 0, step, start), 0)
